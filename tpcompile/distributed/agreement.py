"""Checks that ranks have what they must have in common. Each raises on every rank that takes part."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch.distributed.checkpoint.api import CheckpointException

from tpcompile.distributed.axes import Axes
from tpcompile.distributed.hosts import Hosts

Result = TypeVar("Result")


def together(ranks: Axes | Hosts, doing: str, work: Callable[[], Result]) -> Result:
    """Run `work`. If it fails on one rank it fails on all, so that none waits in vain."""
    failure: BaseException | None = None
    try:
        result = work()
    except CheckpointException as error:
        failure = next(iter(error.failures.values()))[0]
    except Exception as error:
        failure = error
    hosts = ranks if isinstance(ranks, Hosts) else Hosts(ranks, doing)
    reports = hosts.distinct(failure and f"{type(failure).__name__}: {failure}")
    if failure is not None:
        raise failure
    require_no_failure(reports, doing)
    return result


def require_no_failure(reports: Mapping[int, Any], doing: str) -> None:
    """Raise for the first rank whose report is a text."""
    for rank, report in reports.items():
        if isinstance(report, str):
            raise RuntimeError(f"{doing} failed on rank {rank} of the mesh: {report}")


def require_agreement(facts: Mapping[str, Any], axes: Axes) -> None:
    """Raise on every rank unless all have the same facts."""
    (_, first), *others = Hosts(axes).distinct({key: repr(value) for key, value in facts.items()}).items()
    for rank, theirs in others:
        for key in (*first, *theirs):
            if first.get(key) != theirs.get(key):
                raise ValueError(
                    f"Ranks disagree on {key}: {first.get(key, 'missing')} on the mesh's rank 0, but "
                    f"{theirs.get(key, 'missing')} on its rank {rank}. Give every rank the same model and options."
                )
        if list(first) != list(theirs):
            raise ValueError(f"Rank {rank} of the mesh has its parameters in another order than rank 0.")
