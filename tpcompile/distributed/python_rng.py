"""The global generators of `random` and NumPy, which a forward may use for masks or for the layers to skip."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch

from tpcompile.distributed import collectives
from tpcompile.distributed.axes import Axes

#: Room for both generators' pickled states.
STATE_BYTES = 8192


def _state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def _restore(state: bytes) -> None:
    python, numpy = pickle.loads(state)
    random.setstate(python)
    np.random.set_state(numpy)


@contextlib.contextmanager
def fixed() -> Iterator[Callable[[], bool]]:
    """Seed both alike on every rank, and restore them afterwards. It gives a test of whether they have been used."""
    before = _state()
    random.seed(0)
    np.random.seed(0)
    start = _state()
    try:
        yield lambda: _state() != start
    finally:
        _restore(before)


def take_first_ranks(peers: Axes, device: torch.device) -> None:
    """Give peers the first one's state, so that they get the numbers that the dense model would get there."""
    state = torch.frombuffer(bytearray(_state().ljust(STATE_BYTES)), dtype=torch.uint8)
    _restore(collectives.broadcast_from_host(state, peers, device).numpy().tobytes())
