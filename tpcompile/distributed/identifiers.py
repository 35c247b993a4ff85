"""A hash of the weights' names, which travels with them over the data axes.

Blocks have equal sizes, so data ranks on different branches would otherwise mix weights or gradients and not notice.
"""

from __future__ import annotations

import functools
import hashlib

import torch
from torch import Tensor

from tpcompile.compat.dispatch import assert_async
from tpcompile.distributed.axes import Axis
from tpcompile.distributed.collectives import CollectiveError

Names = tuple[str, ...]
#: Its length in a gather, and in a mean.
BYTES, BITS = 16, 64
#: CUDA refuses an assert with a longer message, even one that holds.
_CUDA_MESSAGE_LENGTH = 254


@functools.cache
def as_bytes(names: Names, device: torch.device) -> Tensor:
    return torch.tensor(list(hashlib.sha256(repr(names).encode()).digest()[:BYTES]), dtype=torch.uint8, device=device)


@functools.cache
def _repeated(names: Names, ranks: int, device: torch.device) -> Tensor:
    return as_bytes(names, device).repeat(ranks)


@functools.cache
def as_bits(names: Names, rows: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`rows` times the `BITS`, as a vector. A mean of bits, in any dtype, still tells zero from one."""
    code = as_bytes(names, device)
    return (torch.cat([code & (1 << shift) for shift in range(BITS // BYTES)]) != 0).to(dtype).repeat(rows)


class Checks:
    """Compares the identifiers that arrive over one axis with this rank's own.

    On an accelerator a comparison costs more launches than the collective, so those of a run of equal collectives are
    made together. The run ends before a collective of another size, in which ranks that had parted would hang.
    The owner calls `run` before any result reaches the user.
    """

    def __init__(self, axis: Axis) -> None:
        self.axis = axis
        self._sizes: dict[str, int] = {}
        #: What arrived, what should have, and what this rank was doing.
        self._waiting: list[tuple[Tensor, Tensor, str]] = []

    def before(self, kind: str, size: int) -> None:
        """Call this before starting a collective."""
        if self._sizes.get(kind) != size:
            self.run()
        self._sizes[kind] = size

    def gathered(self, rows: Tensor, names: Names) -> None:
        """`rows` is `[ranks, BYTES]`."""
        expected = _repeated(names, self.axis.size, rows.device)
        self._add(rows.reshape(-1), expected, f"gathers {names[0] or 'a tensor'}")

    def averaged(self, mean: Tensor, names: Names) -> None:
        """`mean` ends with the mean of the ranks' bits."""
        if self.axis.size > 1:
            expected = as_bits(names, 1, torch.uint8, mean.device)
            bits = (mean[-BITS:] != 0).view(torch.uint8)
            self._add(bits, expected, f"averages the gradient of {names[0] or 'a weight'}")

    def _add(self, arrived: Tensor, expected: Tensor, doing: str) -> None:
        self._waiting.append((arrived, expected, doing))
        if _is_free_to_check(arrived):
            self.run()

    def run(self) -> None:
        if self._waiting:
            arrived, expected, doings = zip(*self._waiting, strict=True)
            self._waiting = []
            same = arrived[0] == expected[0] if len(doings) == 1 else torch.cat(arrived) == torch.cat(expected)
            _require(same.all(), self.axis, doings[0] + ", or soon after" * (len(doings) > 1))


def check_gathered(rows: Tensor, names: Names, axis: Axis) -> None:
    """`Checks.gathered`, at once."""
    checks = Checks(axis)
    checks.gathered(rows, names)
    checks.run()


def check_averaged(mean: Tensor, names: Names, axis: Axis) -> None:
    """`Checks.averaged`, at once."""
    checks = Checks(axis)
    checks.averaged(mean, names)
    checks.run()


def _is_free_to_check(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _require(same: Tensor, axis: Axis, doing: str) -> None:
    """On an accelerator the host does not wait to find out."""
    error = CollectiveError(axis, f"another rank has a different block while this one {doing}")
    if not same.is_cpu:
        assert_async(same, ascii(str(error))[1:-1][:_CUDA_MESSAGE_LENGTH])
    elif not same:
        raise error
