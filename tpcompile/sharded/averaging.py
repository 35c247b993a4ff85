"""Averaging gradients over the data axes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tpcompile import collectives
from tpcompile.layout import Axes
from tpcompile.ops import first_order
from tpcompile.sharded import Shard, ShardedTensor, pieces

IDENTIFIER_BITS = 64


class Averaging:
    """One block's gradients, on their way from its backward to its parameters: one reduce-scatter for each dtype.

    The wait is an autograd node of its own, made when the block is prefetched. Autograd runs nodes in reverse order of
    creation, so the block before this one runs its backward meanwhile, whatever a rank's shapes or timings are.
    """

    def __init__(self, parameters: Sequence[ShardedTensor], alone: int | None) -> None:
        self.parameters, self.alone = parameters, alone
        self.axes = parameters[0].shard.layout.axes
        plans = (parameter.shard.plan for parameter in parameters)
        self.deferred = bool(self.axes.data) and any(plan is not None and plan.defers_averaging for plan in plans)
        self.shards: dict[int, Shard] = {}
        self.pending: list[tuple[list[int], collectives.Pending]] = []

    def link(self) -> Tensor:
        """An empty tensor. The node that calls `start` takes it as an input, and so runs before the wait."""
        return _Wait.apply(self, *self.parameters)

    def start(self, grads: Sequence[Tensor | None]) -> None:
        """`grads` are those of the tp slices."""
        self.shards, self.pending = {}, []
        together: dict[tuple[torch.dtype, bool], dict[int, Tensor]] = defaultdict(dict)
        for index, (parameter, grad) in enumerate(zip(self.parameters, grads, strict=True)):
            if grad is None:
                continue
            piece, layout = parameter.piece, parameter.shard.layout
            rows = pieces.padded_rows(grad.reshape(-1), layout)
            if not self.axes.data:
                self.shards[index] = Shard(rows[0].to(piece.dtype), layout)
            elif self.deferred:
                self.shards[index] = Shard(torch.zeros_like(piece), layout, unaveraged=rows.to(piece.dtype))
            else:
                together[piece.dtype, index == self.alone][index] = _with_earlier_terms(rows, parameter)
        for (dtype, alone), parts in together.items():
            joined = (torch.cat(list(parts.values()), 1) if len(parts) > 1 else next(iter(parts.values()))).to(dtype)
            self.pending.append((list(parts), collectives.start_average_scatter(joined, self.axes.dp, alone)))

    def finish(self) -> list[Tensor | None]:
        shards, pending, self.shards, self.pending = self.shards, self.pending, {}, []
        for indices, finish in pending:
            own = [self.parameters[index].shard for index in indices]
            mean = _over_replicas(finish(), tuple(shard.name for shard in own), self.axes)
            parts = mean.split([shard.layout.piece_numel for shard in own])
            shards |= {at: Shard(part, shard.layout) for at, part, shard in zip(indices, parts, own, strict=True)}
        return [ShardedTensor(shards[index]) if index in shards else None for index in range(len(self.parameters))]


def _with_earlier_terms(rows: Tensor, parameter: ShardedTensor) -> Tensor:
    """Take along what `no_sync` left in `.grad`, unless this backward may not be adding to `.grad`."""
    grad = parameter.grad if parameter.is_leaf else None
    if (
        not isinstance(grad, ShardedTensor)
        or grad.shard.unaveraged is None
        or not torch.autograd._is_checkpoint_valid()
    ):
        return rows
    earlier, grad.shard.unaveraged = grad.shard.unaveraged, None
    return earlier + rows


@functools.cache
def _identifier_bits(names: tuple[str, ...], device: torch.device) -> Tensor:
    """Sums of bits, in any dtype, still tell zero from one."""
    code = collectives.identifier(names, device)
    return torch.cat([code & (1 << shift) for shift in range(IDENTIFIER_BITS // len(code))]) != 0


def _over_replicas(piece: Tensor, names: tuple[str, ...], axes: Axes) -> Tensor:
    axis = axes.dp_replicate
    if axis.size == 1:
        return piece
    bits = _identifier_bits(names, piece.device)
    mean, marks = collectives.mean_over(torch.cat([piece, bits]), axis).split([len(piece), len(bits)])
    what = f"this rank averages the gradient of {names[0]} while another averages a different block's"
    collectives.require_same(((marks != 0) == bits).all(), axis, what)
    return mean


class _Wait(Function):
    @staticmethod
    def forward(ctx: Any, averaging: Averaging, *parameters: ShardedTensor) -> Tensor:
        ctx.averaging = averaging
        return torch.empty(0, device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.averaging.finish()


class _Average(Function):
    """For weights that are whole on every data rank. Forward: identity. Backward: all-reduce, to the mean."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, axes: Axes) -> Tensor:
        ctx.axes = axes
        return weight.view_as(weight)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return collectives.mean_over(grad, *ctx.axes.data), None


def average_gradient(weight: Tensor, axes: Axes) -> Tensor:
    return _Average.apply(weight, axes)
