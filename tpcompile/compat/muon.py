"""The parts of `torch.optim.Muon`."""

import contextlib
from collections.abc import Callable
from typing import Any

_parts: dict[str, Callable[..., Any]] = {}


def replace_step(step: Callable[..., None]) -> None:
    """Have Muon call `step`. On a torch that has renamed its parts it keeps its own, which gathers on every rank."""
    with contextlib.suppress(ImportError, AttributeError):
        from torch.optim import _muon

        _parts.update(orthogonalized=_muon._zeropower_via_newtonschulz, adjusted_lr=_muon._adjust_lr)
        _parts.setdefault("stock_step", _muon._single_tensor_muon)
        _muon._single_tensor_muon = step


def __getattr__(name: str) -> Callable[..., Any]:
    """Give `orthogonalized`, `adjusted_lr` and `stock_step`, once the step has been replaced."""
    if name not in _parts:
        raise AttributeError(name)
    return _parts[name]
