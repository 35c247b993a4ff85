"""Random streams: one that tp peers share, one per rank for split values, and one for the whole mesh.

Every stream is seeded from the default CPU generator, so there is no state of our own to save or to replay.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tpcompile.distributed import collectives
from tpcompile.distributed.axes import Axes

_SEEDS = 2**62
_RANK_STRIDE = 0x1E3779B97F4A7C15
#: Whether the default generators now hold the stream that tp peers share.
is_shared = False


def _draw_seed() -> int:
    return int(torch.randint(_SEEDS, (), device="cpu"))


@contextlib.contextmanager
def _stream(seed: int, rank: int, device: torch.device) -> Iterator[None]:
    generators = [torch.default_generator]
    if device.type != "cpu":
        generators.append(torch.get_device_module(device).default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed((seed + rank * _RANK_STRIDE) % _SEEDS)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextlib.contextmanager
def marked_shared(value: bool) -> Iterator[None]:
    global is_shared
    before, is_shared = is_shared, value
    try:
        yield
    finally:
        is_shared = before


@contextlib.contextmanager
def shared_stream(axes: Axes, device: torch.device) -> Iterator[None]:
    """Give tp peers one stream, whatever each was seeded with, and each dp rank another. One tiny broadcast."""
    if is_shared or not axes:
        yield
        return
    seed = int(collectives.broadcast_from_host(torch.tensor(_draw_seed(), device="cpu"), axes.peers, device))
    with _stream(seed, axes.data.rank, device), marked_shared(True):
        yield


def on_own_stream(rank: int, device: torch.device, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a random op on a split value. The shared stream advances by one seed, whatever this rank's shapes are."""
    with _stream(_draw_seed(), rank + 1, device):
        return op(*args, **kwargs)


def agreed_on_mesh(value: torch.Tensor, axes: Axes, device: torch.device) -> torch.Tensor:
    """The first dp rank's draw. A single random number may steer control flow, as in LayerDrop."""
    return collectives.broadcast(value.to(device), *axes.data).to(value.device)


class AgreeOnScalarDraws(TorchFunctionMode):
    """`agreed_on_mesh` for code that is not compiled, which is where a branch on a draw ends up."""

    def __init__(self, axes: Axes, device: torch.device) -> None:
        super().__init__()
        self.axes, self.device = axes, device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.rand and not torch.compiler.is_compiling() and result.shape in ((), (1,)):
            return agreed_on_mesh(result, self.axes, self.device)
        return result
