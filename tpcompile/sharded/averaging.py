"""Averaging gradients over the data axes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tpcompile import collectives
from tpcompile.layout import Axes
from tpcompile.ops import first_order
from tpcompile.sharded import Shard, ShardedTensor, identifiers, pieces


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
        #: The parameters in each collective, and the names that its identifier stands for.
        self.pending: list[tuple[list[int], identifiers.Names, collectives.Pending]] = []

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
                self.shards[index] = Shard(
                    torch.zeros_like(piece), layout, unaveraged=rows.to(piece.dtype), gradient_of=parameter.shard.name
                )
            else:
                together[piece.dtype, index == self.alone][index] = _with_earlier_terms(rows, parameter)
        if together:
            self._send(sorted(((*key, parts) for key, parts in together.items()), key=lambda group: group[1]))

    def _send(self, groups: list[tuple[torch.dtype, bool, dict[int, Tensor]]]) -> None:
        """The first collective carries the identifier of all. It is not a lone weight's, which would be copied."""
        names = tuple(self.parameters[index].shard.name for *_, parts in groups for index in parts)
        axis, device = self.axes.dp, self.parameters[0].device
        for dtype, alone, parts in [(groups[0][0], False, {}), *groups] if groups[0][1] else groups:
            columns = list(parts.values())
            if names:
                columns.append(identifiers.as_bits(names, axis.size, columns[0].dtype if columns else dtype, device))
            joined = (torch.cat(columns, 1) if len(columns) > 1 else columns[0]).to(dtype)
            self.pending.append((list(parts), names, collectives.start_average_scatter(joined, axis, alone)))
            names = ()

    def finish(self) -> list[Tensor | None]:
        shards, pending, self.shards, self.pending = self.shards, self.pending, {}, []
        for indices, names, finish in pending:
            mean, start = pieces.over_replicas(finish(), self.axes, names), 0
            for index in indices:
                layout = self.parameters[index].shard.layout
                shards[index] = Shard(mean[start : start + layout.piece_numel], layout)
                start += layout.piece_numel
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


class _Wait(Function):
    @staticmethod
    def forward(ctx: Any, averaging: Averaging, *parameters: ShardedTensor) -> Tensor:
        ctx.averaging = averaging
        return torch.empty(0, device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.averaging.finish()


def whole_mean(grad: Tensor, axes: Axes, name: str) -> Tensor:
    """The mean gradient of a weight that is whole on every data rank."""
    flat = torch.cat([grad.reshape(-1), identifiers.as_bits((name,), 1, grad.dtype, grad.device)[0]])
    return pieces.over_replicas(collectives.mean_over(flat, axes.dp), axes, (name,))[: grad.numel()].view(grad.shape)


class _Average(Function):
    """Forward: identity. Backward: `whole_mean`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, axes: Axes, name: str) -> Tensor:
        ctx.axes, ctx.weight_name = axes, name
        return weight.view_as(weight)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return whole_mean(grad, ctx.axes, ctx.weight_name), None, None


def average_gradient(weight: Tensor, axes: Axes, name: str) -> Tensor:
    return _Average.apply(weight, axes, name)
