"""File work that fails on one rank must fail on all, or the others would wait for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torch.distributed.checkpoint.api import CheckpointException

from tpcompile import collectives
from tpcompile.layout import Axes

Result = TypeVar("Result")


def is_first(axes: Axes) -> bool:
    return axes.rank == 0


def together(axes: Axes, doing: str, work: Callable[[], Result]) -> Result:
    """Run `work`, which has no collectives, and return once it has succeeded on every rank."""
    failure: BaseException | None = None
    try:
        result = work()
    except CheckpointException as error:
        failure = next(iter(error.failures.values()))[0]
    except Exception as error:
        failure = error
    reports = collectives.gather_objects(failure and f"{type(failure).__name__}: {failure}", axes)
    if failure is not None:
        raise failure
    for rank, report in enumerate(reports):
        if report:
            raise RuntimeError(f"{doing} failed on rank {rank} of the mesh: {report}")
    return result


def listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def require_same_tensors(where: str, missing: list[str], extra: list[str], misshapen: list[str]) -> None:
    problems = {"Missing": missing, "Not in the model": extra, "Of another shape": misshapen}
    if any(problems.values()):
        details = " ".join(f"{what}: {listed(names)}." for what, names in problems.items() if names)
        raise ValueError(f"The tensors in {where} do not fit the model, which is unchanged. {details}")
