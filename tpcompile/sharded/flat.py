"""Flat sharding at run time: a block's weights are gathered over dp for its forward, and again for its backward.

Autograd saves the gathered tensors, so they are freed by shrinking their storage and refilled in place. A hook on the
block's results refills them. Autograd runs nodes in reverse order of creation, so by then every later block is done.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tpcompile import collectives, scope
from tpcompile.layout import Axis
from tpcompile.ops import first_order, require_first_order
from tpcompile.sharded import ShardedTensor, identifiers
from tpcompile.sharded.averaging import Averaging

_order = itertools.count()
#: Blocks that the backward in progress has refilled or begun to refill.
_refilled: list[Block] = []


@dataclass(frozen=True)
class BlockSpec:
    axis: Axis
    #: The dtype in which each weight is gathered.
    dtypes: tuple[torch.dtype, ...]
    #: Whether each is freed after forward and gathered again. The others live as long as autograd holds them.
    regathered: tuple[bool, ...]
    #: A weight that is most of the block, such as a table. It travels by itself, and so needs no staging copies.
    alone: int | None = None


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class Block:
    """One run of one block. Making it starts its all-gather."""

    def __init__(self, spec: BlockSpec, previous: Block | None, *parameters: ShardedTensor) -> None:
        self.spec, self.previous, self.order = spec, previous, next(_order)
        self.shards = [parameter.shard for parameter in parameters]
        self.writes = [shard.writes for shard in self.shards]
        self.averaging = Averaging(parameters, spec.alone)
        self.link: Tensor | None = self.averaging.link()
        self.buffers: dict[int, Tensor] = {}
        self.pending: list[collectives.Pending] = []
        self.joined: list[int] = []
        self.filled = self.has_backward = False
        if spec.axis.size > 1:
            self.names = tuple(shard.name for shard in self.shards)
            self._start(range(len(parameters)))

    def _rows(self, index: int) -> Tensor:
        """A weight's buffer as `[dp, bytes]`, with memory behind it."""
        piece, ranks = self.shards[index].piece, self.spec.axis.size
        if index not in self.buffers:
            self.buffers[index] = piece.new_empty(ranks * len(piece), dtype=self.spec.dtypes[index])
        elif not self.buffers[index].untyped_storage().nbytes():
            self.buffers[index].untyped_storage().resize_(self.buffers[index].nbytes)
        # Through `.data`, because autograd has saved the buffer and must not see a write.
        return _bytes(self.buffers[index].data).view(ranks, -1)

    def _start(self, wanted: Sequence[int]) -> None:
        axis, alone = self.spec.axis, self.spec.alone
        parts = {index: _bytes(self.shards[index].piece.to(self.spec.dtypes[index])) for index in wanted}
        self.joined = [index for index in wanted if index != alone]
        identifier = identifiers.as_bytes(self.names, self.shards[0].piece.device)
        sent = torch.cat([identifier, *(parts[index] for index in self.joined)])
        self.pending = [collectives.start_gather(sent, sent.new_empty(axis.size, len(sent)), axis)]
        if alone in parts:
            self.pending.append(collectives.start_gather(parts[alone], self._rows(alone), axis, large=True))

    def _finish(self) -> None:
        (joined, *others), self.pending, axis = self.pending, [], self.spec.axis
        received = joined()
        rows = [received.new_empty(axis.size, identifiers.BYTES), *map(self._rows, self.joined)]
        torch.split_with_sizes_copy(received, [row.shape[1] for row in rows], dim=1, out=rows)
        identifiers.check_gathered(received, self.names, axis)
        for finish in others:
            finish()
        self.filled = True

    def _free(self) -> None:
        for finish in self.pending:
            finish()
        self.pending, self.filled = [], False
        for buffer in self.buffers.values():
            buffer.untyped_storage().resize_(0)

    def slices(self) -> list[Tensor]:
        """Each weight's tp slice."""
        if self.spec.axis.size == 1:
            flat = [shard.piece.detach().to(dtype) for shard, dtype in zip(self.shards, self.spec.dtypes, strict=True)]
        else:
            self._finish()
            flat = [self.buffers[index] for index in range(len(self.shards))]
        layouts = [shard.layout for shard in self.shards]
        return [t[: at.slice_numel].view(at.slice_shape()).detach() for t, at in zip(flat, layouts, strict=True)]

    def release(self, results: Sequence[Tensor]) -> None:
        # In backward a checkpoint recomputes, and hands these very buffers to the first run's nodes.
        recomputing = scope.in_backward()
        self.buffers = {
            at: buffer for at, buffer in self.buffers.items() if self.spec.regathered[at] and not recomputing
        }
        self._free()
        # A later write to a view would detach a hook on the view itself, so its base is hooked too.
        for tensor in (*results, *(result._base for result in results)) if self.buffers else ():
            if tensor is not None and tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._refill)
                self.has_backward = True

    def _request(self) -> None:
        if not self.filled and not self.pending:
            self._start(sorted(self.buffers))
            _refilled.append(self)

    @torch.compiler.disable
    def _refill(self, grads: Any) -> None:
        if self.filled:
            return
        require_first_order()
        self.check_unchanged()
        _free_from(self.order + 1)
        torch.autograd.Variable._execution_engine.queue_callback(lambda: _free_from(self.order, self.previous))
        self._request()
        self._finish()
        if self.previous is not None and self.previous.has_backward:
            self.previous._request()

    def check_unchanged(self) -> None:
        for shard, writes in zip(self.shards, self.writes, strict=True):
            if shard.writes != writes:
                raise RuntimeError(
                    f"{shard.name} was modified by an inplace operation between forward and backward. "
                    "Call backward before optimizer.step(), or run the forward again."
                )


def _free_from(order: int, also: Block | None = None) -> None:
    for block in [block for block in _refilled if block.order >= order or block is also]:
        block._free()
        _refilled.remove(block)


class _Gather(Function):
    """Forward: finish the block's all-gather over dp. Backward: start its reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, block: Block, link: Tensor, trainable: list[bool]) -> tuple[Tensor, ...]:
        ctx.block, ctx.trainable, ctx.device = block, trainable, link.device
        ctx.set_materialize_grads(False)
        slices = block.slices()
        ctx.mark_non_differentiable(*(t for t, trains in zip(slices, trainable, strict=True) if not trains))
        return tuple(slices)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.block.check_unchanged()
        _free_from(ctx.block.order)
        ctx.block.averaging.start([g if trains else None for g, trains in zip(grads, ctx.trainable, strict=True)])
        return None, torch.empty(0, device=ctx.device), None  # so that the wait runs in this device's thread


def prefetch(spec: BlockSpec, previous: Block | None, *parameters: ShardedTensor) -> Block:
    return Block(spec, previous, *parameters)


def flat_gather(block: Block, *parameters: Tensor) -> tuple[Tensor, ...]:
    link, block.link = block.link, None
    return _Gather.apply(block, link, [parameter.requires_grad for parameter in parameters])


def release(block: Block, *results: Tensor) -> None:
    block.release(results)
