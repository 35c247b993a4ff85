"""RNG state, as with Megatron's tracker: one that peers share, one per rank for split values, and one for the mesh.

Each is seeded from the default CPU generator, so there is no state of our own to save or to replay.
"""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import numpy as np
import torch

from tpcompile.compat.autograd import in_backward
from tpcompile.compat.checkpoints import in_checkpoint
from tpcompile.compat.dynamo import UncompiledMode, never_compile_frame
from tpcompile.distributed import collectives, context, turns
from tpcompile.distributed.axes import Axes
from tpcompile.distributed.hosts import Hosts

_SEEDS = 2**62
#: Our seeds are this and 40 random bits. A generator's state holds its seed, also when a checkpoint has restored it.
_MARK, _BITS = 0x5EED7B, 40
_RANK_STRIDE = 0x1E3779B97F4A7C15


def generators(device: torch.device) -> dict[str, torch.Generator]:
    """Return the default generators of the CPU and of the device, by device type."""
    own = (
        {} if device.type == "cpu" else {device.type: torch.get_device_module(device).default_generators[device.index]}
    )
    return {"cpu": torch.default_generator} | own


def next_seed() -> int:
    return int(torch.randint(_SEEDS, (), device="cpu"))


@contextlib.contextmanager
def seeded(seed: int, rank: int, device: torch.device) -> Iterator[None]:
    """Seed the default generators for one block of code, with another stream for each `rank`."""
    states = [(generator, generator.get_state()) for generator in generators(device).values()]
    for generator, _ in states:
        generator.manual_seed((_MARK << _BITS) + (seed + rank * _RANK_STRIDE) % 2**_BITS)
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def has_our_seed() -> bool:
    return torch.initial_seed() >> _BITS == _MARK


@contextlib.contextmanager
def shared(axes: Axes, device: torch.device) -> Iterator[None]:
    """Give peers one RNG state, whatever each was seeded with, and each data rank another. One tiny exchange."""
    if context.current.rng_is_shared or not axes:
        yield
        return
    if in_backward() and has_our_seed():  # a checkpoint has restored the state that forward shared
        with context.changed("rng_is_shared", True):
            yield
        return
    seed = _of_first_peer(next_seed(), axes.peers)
    with seeded(seed, axes.data.rank, device), context.changed("rng_is_shared", True):
        yield


@contextlib.contextmanager
def shared_if_used(axes: Axes, device: torch.device) -> Iterator[None]:
    """`shared`, for a call that is not expected to draw. If it does not, the RNG state stays as it was."""
    before = torch.get_rng_state()
    with shared(axes, device):
        states = [(generator, generator.get_state()) for generator in generators(device).values()]
        yield
        was_used = not all(generator.get_state().equal(state) for generator, state in states)
    if not was_used:
        torch.set_rng_state(before)


def with_rank_rng(rank: int, device: torch.device, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a random op on a split value. The shared state advances by one seed, whatever this rank's shapes are."""
    with seeded(next_seed(), rank + 1, device):
        return op(*args, **kwargs)


def agreed_on_mesh(value: torch.Tensor, axes: Axes, device: torch.device) -> torch.Tensor:
    """Return the first data rank's value. A single random number may steer control flow, as in LayerDrop."""
    if not turns.share_a_number():
        return value
    return collectives.broadcast(value.to(device), *axes.data).to(value.device)


class AgreeOnRandomScalars(UncompiledMode):
    """`agreed_on_mesh` for code that is not compiled, which is where a branch on a random number ends up.

    `entry` is the code that enters this mode. A checkpoint that begins after it is recomputed without the mode, so
    there each rank keeps its own number.
    """

    def __init__(self, axes: Axes, device: torch.device, entry: CodeType) -> None:
        super().__init__()
        self.axes, self.device, self.entry = axes, device, entry

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.rand and not torch.compiler.is_compiling() and result.shape in ((), (1,)):
            return self._agreed(result)
        return result

    @torch.compiler.disable
    def _agreed(self, value: torch.Tensor) -> torch.Tensor:
        return value if in_checkpoint(self.entry) else agreed_on_mesh(value, self.axes, self.device)


never_compile_frame(AgreeOnRandomScalars.__torch_function__)


def _python_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def _restore_python(state: bytes) -> None:
    python, numpy = pickle.loads(state)
    random.setstate(python)
    np.random.set_state(numpy)


@contextlib.contextmanager
def python_fixed() -> Iterator[Callable[[], bool]]:
    """Seed `random` and NumPy alike on every rank for a block, which gets a test of whether they were used."""
    before = _python_state()
    random.seed(0)
    np.random.seed(0)
    start = _python_state()
    try:
        yield lambda: _python_state() != start
    finally:
        _restore_python(before)


def share_python(peers: Axes) -> None:
    """Give peers the first one's state of `random` and NumPy, which a forward may use for masks or LayerDrop."""
    _restore_python(_of_first_peer(_python_state(), peers))


@contextlib.contextmanager
def python_shared_if_used(peers: Axes, note: Callable[[bool], None]) -> Iterator[None]:
    """`share_python`, for a call that is not expected to draw. `note` is told whether it has, on any peer."""
    before = _python_state()
    share_python(peers)
    start = _python_state()
    yield
    note(was_used := Hosts(peers).any(_python_state() != start))
    if not was_used:
        _restore_python(before)


def _of_first_peer(value: Any, peers: Axes) -> Any:
    return Hosts(peers, "RNG state").first(value)


def state_of(generator: Any) -> Any:
    """Return the state of a generator of torch, NumPy or `random`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def share(generator: Any, peers: Axes) -> None:
    """Give a generator the state that it has on the first peer."""
    set_state(generator, _of_first_peer(state_of(generator), peers))


class ShareGenerators(UncompiledMode):
    """Before each draw from a `torch.Generator` that an op is given, peers take the first one's state of it."""

    def __init__(self, peers: Axes) -> None:
        super().__init__()
        self.peers = peers

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and torch.Generator in map(type, (*args, *(kwargs or {}).values())):
            self._share(*args, *(kwargs or {}).values())
        return function(*args, **(kwargs or {}))

    @torch.compiler.disable
    def _share(self, *operands: Any) -> None:
        for generator in (each for each in operands if type(each) is torch.Generator):
            share(generator, self.peers)


never_compile_frame(ShareGenerators.__torch_function__)


def share_host(peers: Axes) -> None:
    """Give peers the first one's state of all the host's global generators, which shuffle and augment data."""
    if peers:
        share_python(peers)
        share(torch.default_generator, peers)
