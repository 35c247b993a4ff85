"""The global generators of `random` and NumPy, from which a forward may draw masks or the layers to skip."""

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
    """Draws that are the same on every rank and leave no trace. Gives a test of whether there have been any."""
    before = _state()
    random.seed(0)
    np.random.seed(0)
    start = _state()
    try:
        yield lambda: _state() != start
    finally:
        _restore(before)


def take_first_ranks(peers: Axes, device: torch.device) -> None:
    """tp peers go on from the first one's state, and so draw what the dense model would draw there."""
    state = torch.frombuffer(bytearray(_state().ljust(STATE_BYTES)), dtype=torch.uint8)
    _restore(collectives.broadcast_from_host(state, peers, device).numpy().tobytes())
