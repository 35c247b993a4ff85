"""The state of the model call in progress, and the one warning in which it reports its fallbacks."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from tpcompile.compat.autograd import in_backward
from tpcompile.distributed.axes import Axes


class FallbackWarning(UserWarning):
    """Part of the model ran without being split or compiled. The numbers are right; time and memory are lost."""


class FallbackError(RuntimeError):
    """With `strict=True`, a weight that is split over tp had to be gathered."""


@dataclass
class Call:
    """One outermost call of a parallelized module."""

    axes: Axes
    device: torch.device
    strict: bool
    #: Raises if the model has gained parameters that are not sharded.
    check_parameters: Callable[[], None]
    notes: list[str] = field(default_factory=list)
    #: Parameters that uncompiled code has gathered.
    gathered: dict[str, None] = field(default_factory=dict)
    #: The `History` of each graph that has run.
    graphs: list[Any] = field(default_factory=list)
    compiled: bool = False

    def all_notes(self) -> list[str]:
        names = listed(list(self.gathered), 3)
        return self.notes + [f"Gathered {names}, because code that is not compiled reads them."] * bool(names)


# Global and not thread-local, because recomputation on a GPU runs in one of autograd's threads.
call: Call | None = None


def computing() -> bool:
    """Whether a forward or backward is running. Its operands may differ between dp ranks; an optimizer's do not."""
    return call is not None or in_backward()


def listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def warn(notes: list[str], most: int = 8) -> None:
    if notes:
        lines = notes[:most] + ([f"{len(notes) - most} more like these."] if len(notes) > most else [])
        heading = "tpcompile fell back to slower code. The numbers are still the dense model's."
        warnings.warn("\n- ".join([heading, *lines]), FallbackWarning, stacklevel=2)


def graph_break(where: str) -> str:
    return (
        f"A graph break {where}. Weights and split values are gathered where code that is not compiled reads them, "
        "and a mean loss there is averaged per dp rank."
    )


def note(notes: list[str]) -> None:
    """Report fallbacks: at the end of the call in progress, or else now."""
    if call is None:
        warn(list(dict.fromkeys(notes)))
    else:
        call.notes += notes


def note_gathered(name: str, split_over_tp: bool) -> None:
    if call is None:
        return
    if call.strict and split_over_tp:
        raise FallbackError(
            f"strict=True, but code that is not compiled reads {name}, which is split over tp. Remove the graph break "
            f"around that code, or keep the weight whole with overrides={{{name!r}: 'replicate'}}."
        )
    call.gathered[name] = None
