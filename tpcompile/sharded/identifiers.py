"""A hash of the weights' names, which travels with them over the data axes.

Blocks have equal sizes, so data ranks on different branches would otherwise mix weights or gradients and not notice.
"""

from __future__ import annotations

import functools
import hashlib

import torch
from torch import Tensor

from tpcompile.collectives import CollectiveError
from tpcompile.layout import Axis

Names = tuple[str, ...]
#: Its length in a gather, and in a mean.
BYTES, BITS = 16, 64
#: CUDA refuses an assert with a longer message, even one that holds.
_CUDA_MESSAGE_LENGTH = 254


@functools.cache
def as_bytes(names: Names, device: torch.device) -> Tensor:
    return torch.tensor(list(hashlib.sha256(repr(names).encode()).digest()[:BYTES]), dtype=torch.uint8, device=device)


@functools.cache
def as_bits(names: Names, rows: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[rows, BITS]`. A mean of bits, in any dtype, still tells zero from one."""
    code = as_bytes(names, device)
    return (torch.cat([code & (1 << shift) for shift in range(BITS // BYTES)]) != 0).to(dtype).repeat(rows, 1)


def check_gathered(rows: Tensor, names: Names, axis: Axis) -> None:
    """Each of `rows` starts with a rank's bytes."""
    _require((rows[:, :BYTES] == as_bytes(names, rows.device)).all(), axis, f"gathers {names[0] or 'a tensor'}")


def check_averaged(mean: Tensor, names: Names, axis: Axis) -> None:
    """`mean` ends with the mean of the ranks' bits."""
    if axis.size > 1:
        same = (mean[-BITS:] != 0) == as_bits(names, 1, torch.bool, mean.device)
        _require(same.all(), axis, f"averages the gradient of {names[0] or 'a weight'}")


def _require(same: Tensor, axis: Axis, doing: str) -> None:
    """On an accelerator the host does not wait to find out."""
    error = CollectiveError(axis, f"another rank has a different block while this one {doing}")
    if not same.is_cpu:
        torch._assert_async(same, ascii(str(error))[1:-1][:_CUDA_MESSAGE_LENGTH])
    elif not same:
        raise error
