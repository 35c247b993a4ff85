"""The differentiable ops of sequence parallelism, which cut a `[..., features]` value by rows over tp.

All leading dimensions count as rows, so any batch and length work. Each rank holds equally many, as
`[1, ..., 1, rows, features]`. The padding repeats the last row, since zeros could turn into NaN in a norm, and gets no
gradient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile.distributed import collectives
from tpcompile.distributed.axes import Axis
from tpcompile.distributed.layout import named
from tpcompile.ops.pairs import define, first_order, unchanged


def _own_rows(whole: Tensor, axis: Axis, summed: bool, is_gradient: bool) -> Tensor:
    count, width = math.prod(whole.shape[:-1]), whole.shape[-1]
    each, rows = (count + axis.size - 1) // axis.size, whole.reshape(count, width)
    if not statically_known_true(each * axis.size == count):
        index = torch.arange(each * axis.size, device=whole.device)
        rows = rows.index_select(0, index.clamp(max=count - 1))
        rows = torch.where((index < count)[:, None], rows, 0) if is_gradient else rows
    rows = rows.view(axis.size, each, width)
    own = collectives.sum_scatter(rows, axis) if summed else rows[axis.rank].clone()
    return unchanged(own.view(*[1] * (whole.ndim - 2), each, width))


def _all_rows(own: Tensor, size: Sequence[int], axis: Axis) -> Tensor:
    rows = collectives.all_gather(own, axis).view(axis.size * own.shape[-2], own.shape[-1])
    return unchanged(rows[: math.prod(size[:-1])].view(size))


class _Scatter(Function):
    """Forward: take own rows or, from a partial value, reduce-scatter. Backward: all-gather."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, summed: bool, axis: Axis) -> Tensor:
        ctx.size, ctx.axis = whole.shape, axis
        return _own_rows(whole, axis, summed, is_gradient=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _all_rows(grad, ctx.size, ctx.axis), None, None


class _Gather(Function):
    """Forward: all-gather. Backward: take own rows or, in place of a `copy` of the result, reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, size: Sequence[int], summed: bool, axis: Axis) -> Tensor:
        ctx.summed, ctx.axis = summed, axis
        return _all_rows(own, size, axis)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _own_rows(grad, ctx.axis, ctx.summed, is_gradient=True), None, None, None


scatter_tokens = define(
    "scatter_tokens(Tensor tensor, bool summed, str axis) -> Tensor",
    lambda tensor, summed, axis: _Scatter.apply(tensor, summed, named(axis)),
)
gather_tokens = define(
    "gather_tokens(Tensor tensor, SymInt[] size, bool summed, str axis) -> Tensor",
    lambda tensor, size, summed, axis: _Gather.apply(tensor, size, summed, named(axis)),
)
