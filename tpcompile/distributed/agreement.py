"""Checks that ranks have what they must have in common. Each raises on every rank that takes part."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch.distributed.checkpoint.api import CheckpointException

from tpcompile.distributed import collectives
from tpcompile.distributed.axes import Axes

Result = TypeVar("Result")
#: Returns every rank's value.
Gather = Callable[[Any, Axes], list[Any]]


def together(axes: Axes, doing: str, work: Callable[[], Result], gather: Gather = collectives.gather_objects) -> Result:
    """Run `work`, which has no collectives. If it fails on one rank it fails on all, so that none waits in vain."""
    failure: BaseException | None = None
    try:
        result = work()
    except CheckpointException as error:
        failure = next(iter(error.failures.values()))[0]
    except Exception as error:
        failure = error
    reports = gather(failure and f"{type(failure).__name__}: {failure}", axes)
    if failure is not None:
        raise failure
    for rank, report in enumerate(reports):
        if report:
            raise RuntimeError(f"{doing} failed on rank {rank} of the mesh: {report}")
    return result


def require_agreement(facts: Mapping[str, Any], axes: Axes) -> None:
    """Raise on every rank unless all have the same facts."""
    first, *others = collectives.gather_objects({key: repr(value) for key, value in facts.items()}, axes)
    for rank, theirs in enumerate(others, start=1):
        for key in (*first, *theirs):
            if first.get(key) != theirs.get(key):
                raise ValueError(
                    f"Ranks disagree on {key}: {first.get(key, 'missing')} on the mesh's rank 0, but "
                    f"{theirs.get(key, 'missing')} on its rank {rank}. Give every rank the same model and options."
                )
        if list(first) != list(theirs):
            raise ValueError(f"Rank {rank} of the mesh has its parameters in another order than rank 0.")
