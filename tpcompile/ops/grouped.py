"""The experts' product: each run of rows times its own matrix of a stack.

`offsets[e]` is where expert `e`'s rows end. Rows past the last offset give zeros and get no gradient.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcompile.ops.pairs import define

#: The grouped kernel takes widths that are multiples of 16 bytes.
_GRAIN = 8


def _runs(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    """Return each expert with its rows. On a GPU the host waits here."""
    return enumerate(itertools.starmap(slice, itertools.pairwise([0, *offsets.tolist()])))


@torch.library.custom_op("tpcompile::looped_product", mutates_args=())
def looped_product(rows: Tensor, stack: Tensor, offsets: Tensor) -> Tensor:
    result, run = rows.new_empty(len(rows), stack.shape[2]), slice(0, 0)
    for expert, run in _runs(offsets):
        torch.mm(rows[run], stack[expert], out=result[run])
    result[run.stop :] = 0
    return result


@torch.library.custom_op("tpcompile::looped_outer", mutates_args=())
def _looped_outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    result = left.new_empty(len(offsets), left.shape[1], right.shape[1])
    for expert, run in _runs(offsets):
        torch.mm(left[run].T, right[run], out=result[expert])
    return result


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    rows, stack, offsets = inputs
    ctx.is_transposed = stack.stride(2) != 1
    ctx.save_for_backward(rows if stack.requires_grad else None, stack if rows.requires_grad else None, offsets)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    rows, stack, offsets = ctx.saved_tensors
    d_rows = None if stack is None else looped_product(grad, stack.mT, offsets)
    return d_rows, None if rows is None else stack_gradient(rows, grad, offsets, ctx.is_transposed), None


def stack_gradient(rows: Tensor, grad: Tensor, offsets: Tensor, is_transposed: bool) -> Tensor:
    """Return it in the stack's own strides, so that autograd need not copy it."""
    left, right = (grad, rows) if is_transposed else (rows, grad)
    if _has_kernel(rows):
        result = F.grouped_mm(left.contiguous().T, right.contiguous(), offs=offsets.int())
    else:
        result = _looped_outer(left, right, offsets)
    return result.mT if is_transposed else result


looped_product.register_fake(lambda rows, stack, offsets: rows.new_empty(rows.shape[0], stack.shape[2]))
_looped_outer.register_fake(lambda left, right, offsets: left.new_empty(len(offsets), left.shape[1], right.shape[1]))
looped_product.register_autograd(_backward, setup_context=_keep)


def _has_kernel(rows: Tensor) -> bool:
    return rows.is_cuda and rows.dtype == torch.bfloat16 and rows.shape[0] > 0


def covered(rows: Tensor, offsets: Tensor) -> Tensor:
    """Return, as a column, which rows belong to an expert."""
    return (torch.arange(rows.shape[0], device=rows.device) < offsets[-1])[:, None]


def _product(rows: Tensor, stack: Tensor, offsets: Tensor) -> Tensor:
    """Run torch's grouped kernel where there is one. It leaves the rows past the last offset unwritten, both ways."""
    if not _has_kernel(rows):
        return looped_product(rows, stack, offsets)
    width, (deeper, wider) = stack.shape[2], (-size % _GRAIN for size in stack.shape[1:])
    if deeper or wider:
        rows, stack = F.pad(rows, (0, deeper)), F.pad(stack, (0, wider, 0, deeper))
    if deeper or wider or not (stack.is_contiguous() or stack.mT.is_contiguous()):
        # Inductor keeps a copy's strides only if they are read.
        stack = (copy := stack.contiguous()).as_strided(copy.shape, copy.stride())
    has_expert = covered(rows, offsets)
    result = F.grouped_mm(torch.where(has_expert, rows, 0).contiguous(), stack, offs=offsets.int())
    return torch.where(has_expert, result, 0)[:, :width]


grouped_product = define("grouped_product(Tensor rows, Tensor stack, Tensor offsets) -> Tensor", _product)
