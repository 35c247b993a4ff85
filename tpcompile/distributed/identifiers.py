"""A hash of the weights' keys, which travels with them over the data axes.

Blocks have equal sizes, and so do two models of one shape. Data ranks on different branches, or in different models,
would otherwise mix weights or gradients and not notice.
"""

import functools
import hashlib

import torch
from torch import Tensor

from tpcompile.compat.dispatch import assert_async
from tpcompile.distributed.axes import Axis
from tpcompile.distributed.collectives import CollectiveError

Keys = tuple[str, ...]
#: Its length in a gather, and in a mean.
BYTES, BITS = 16, 64
#: CUDA refuses an assert with a longer message, even one that holds.
_CUDA_MESSAGE_LENGTH = 254


def key_of(name: str, model_id: str) -> str:
    return f"{name}@{model_id}" if name else ""


def name_in(key: str) -> str:
    return key.rpartition("@")[0] or key


@functools.cache
def as_bytes(keys: Keys, device: torch.device, rows: int = 1) -> Tensor:
    digest = hashlib.sha256(repr(keys).encode()).digest()[:BYTES]
    return torch.tensor(list(digest * rows), dtype=torch.uint8, device=device)


@functools.cache
def as_bits(keys: Keys, rows: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the identifier's `BITS`, `rows` times over. A mean of bits, in any dtype, still tells zero from one."""
    code = as_bytes(keys, device)
    return (torch.cat([code & (1 << shift) for shift in range(BITS // BYTES)]) != 0).to(dtype).repeat(rows)


class Checks:
    """Compares the identifiers that arrive over one axis with this rank's own.

    On an accelerator a comparison costs more launches than the collective, so those of a run of equal collectives are
    made together. The run ends before a collective of another size, in which ranks that had parted would hang.
    The owner calls `run` before any result reaches the user.
    """

    def __init__(self, axis: Axis, at_once: bool = False) -> None:
        self.axis, self.at_once = axis, at_once
        self._sizes: dict[str, object] = {}
        #: What arrived, what should have, and what this rank was doing.
        self._waiting: list[tuple[Tensor, Tensor, str]] = []

    def before(self, kind: str, size: object) -> None:
        """End the run of equal collectives, if the one that is about to start has another size."""
        if self._sizes.get(kind) != size:
            self.run()
        self._sizes[kind] = size

    def gathered(self, rows: Tensor, keys: Keys) -> None:
        """Check the `[ranks, BYTES]` that an all-gather has brought."""
        expected = as_bytes(keys, rows.device, self.axis.size)
        self._add(rows.reshape(-1), expected, f"gathers {name_in(keys[0]) or 'a tensor'}")

    def averaged(self, mean: Tensor, keys: Keys) -> None:
        """Check the bits at the end of a mean."""
        if self.axis.size > 1:
            expected = as_bits(keys, 1, torch.uint8, mean.device)
            bits = (mean[-BITS:] != 0).view(torch.uint8)
            self._add(bits, expected, f"averages the gradient of {name_in(keys[0]) or 'a weight'}")

    def _add(self, arrived: Tensor, expected: Tensor, doing: str) -> None:
        self._waiting.append((arrived, expected, doing))
        if self.at_once or _is_free_to_check(arrived):
            self.run()

    def run(self) -> None:
        if self._waiting:
            arrived, expected, doings = zip(*self._waiting, strict=True)
            self._waiting = []
            same = arrived[0] == expected[0] if len(doings) == 1 else torch.cat(arrived) == torch.cat(expected)
            _require(same.all(), self.axis, doings[0] + ", or soon after" * (len(doings) > 1))


def _is_free_to_check(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _require(same: Tensor, axis: Axis, doing: str) -> None:
    """Raise unless `same`. On an accelerator it is a device assert, so that the host does not wait."""
    error = CollectiveError(axis, f"another rank has a different block while this one {doing}")
    if not same.is_cpu:
        assert_async(same, ascii(str(error))[1:-1][:_CUDA_MESSAGE_LENGTH])
    elif not same:
        raise error
