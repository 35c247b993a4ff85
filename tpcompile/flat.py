"""Flat sharding at run time: a block's weights are gathered over dp for its forward, and again for its backward.

Autograd saves the gathered tensors, so they are freed by shrinking their storage and refilled in place. A hook on the
block's results refills them. Autograd runs nodes in reverse order of creation, so by then every later block is done.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from tpcompile import collectives, pieces, scope
from tpcompile.layout import Axis
from tpcompile.sharded import Shard, ShardedTensor

IDENTIFIER_BYTES = 16
_order = itertools.count()
#: Blocks that the backward in progress has refilled or begun to refill.
_refilled: list[Block] = []


@dataclass(frozen=True)
class BlockSpec:
    axis: Axis
    #: The dtype in which each weight is gathered.
    dtypes: tuple[torch.dtype, ...]
    #: Whether backward reads each weight.
    needed_in_backward: tuple[bool, ...]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


@functools.cache
def _identifier(names: tuple[str, ...], device: torch.device) -> Tensor:
    return torch.tensor(
        list(hashlib.sha256(repr(names).encode()).digest()[:IDENTIFIER_BYTES]), dtype=torch.uint8, device=device
    )


class Block:
    """One run of one block. Making it starts its all-gather."""

    def __init__(self, spec: BlockSpec, previous: Block | None, *parameters: ShardedTensor) -> None:
        self.spec, self.previous, self.order = spec, previous, next(_order)
        self.shards = [parameter.shard for parameter in parameters]
        self.writes = [shard.writes for shard in self.shards]
        self.buffers: list[Tensor] = []
        self.pending: tuple[Any, Tensor, list[int]] | None = None
        self.filled = self.has_backward = False
        if spec.axis.size > 1:
            self.identifier = _identifier(tuple(shard.name for shard in self.shards), parameters[0].device)
            self._start(list(range(len(parameters))))

    def _start(self, wanted: list[int]) -> None:
        axis = self.spec.axis
        parts = [_bytes(self.shards[index].piece.to(self.spec.dtypes[index])) for index in wanted]
        # Blocks have equal sizes, so ranks that took different branches would mix their weights without this tag.
        sent = torch.cat([self.identifier, *parts])
        received = sent.new_empty(axis.size * len(sent))
        with collectives.on_axis(axis):
            work = collectives.process_group(axis)._allgather_base(received, sent)
        self.pending = work, received.view(axis.size, -1), wanted

    def _finish(self) -> None:
        assert self.pending is not None
        (work, received, wanted), self.pending, axis = self.pending, None, self.spec.axis
        with collectives.on_axis(axis):
            work.wait()
        targets = [self.buffers[index] for index in wanted]
        for buffer in targets:
            buffer.untyped_storage().resize_(buffer.nbytes)
        tags = received.new_empty(axis.size, len(self.identifier))
        # Through `.data`, because autograd has saved these buffers and must not see a write.
        rows = [tags, *(_bytes(buffer.data).view(axis.size, -1) for buffer in targets)]
        torch.split_with_sizes_copy(received, [row.shape[1] for row in rows], dim=1, out=rows)
        self._check((tags == self.identifier).all())
        self.filled = True

    def _check(self, same_block: Tensor) -> None:
        if same_block.is_cpu and same_block:
            return
        error = collectives.CollectiveError(
            self.spec.axis, f"this rank gathers {self.shards[0].name} while another gathers a different block"
        )
        if same_block.is_cpu:
            raise error
        torch._assert_async(same_block, str(error))

    def _free(self) -> None:
        if self.pending is not None:
            self.pending[0].wait()
        self.pending, self.filled = None, False
        for buffer in self.buffers:
            buffer.untyped_storage().resize_(0)

    def slices(self) -> list[Tensor]:
        """Each weight's tp slice."""
        dtypes, ranks = self.spec.dtypes, self.spec.axis.size
        if ranks == 1:
            flat = [shard.piece.detach().to(dtype) for shard, dtype in zip(self.shards, dtypes, strict=True)]
        else:
            flat = self.buffers = [
                shard.piece.new_empty(ranks * len(shard.piece), dtype=dtype)
                for shard, dtype in zip(self.shards, dtypes, strict=True)
            ]
            self._finish()
        layouts = [shard.layout for shard in self.shards]
        return [t[: at.slice_numel].view(at.slice_shape()).detach() for t, at in zip(flat, layouts, strict=True)]

    def release(self, results: Sequence[Tensor]) -> None:
        if scope.in_backward():  # a checkpoint recomputes, and hands these very buffers to the first run's nodes
            self.buffers = []
            return
        self._free()
        if not any(self.spec.needed_in_backward):
            return
        # A later write to a view would detach a hook on the view itself, so its base is hooked too.
        for tensor in (*results, *(result._base for result in results)):
            if tensor is not None and tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._refill)
                self.has_backward = True

    def _request(self) -> None:
        if not self.filled and self.pending is None:
            self._start([index for index, needed in enumerate(self.spec.needed_in_backward) if needed])
            _refilled.append(self)

    @torch.compiler.disable
    def _refill(self, grads: Any) -> None:
        if self.filled:
            return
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

    def gradients(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Average the slices' gradients over dp and cut them: one reduce-scatter for each dtype."""
        results: list[Tensor | None] = [None] * len(grads)
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for index, (shard, grad) in enumerate(zip(self.shards, grads, strict=True)):
            if grad is not None:
                by_dtype[shard.piece.dtype][index] = pieces.padded_rows(grad.reshape(-1), shard.layout)
        for dtype, rows in by_dtype.items():
            if self.spec.axis.size == 1:
                parts: Sequence[Tensor] = [row[0].to(dtype) for row in rows.values()]
            else:
                joined = (torch.cat(list(rows.values()), 1) if len(rows) > 1 else next(iter(rows.values()))).to(dtype)
                mean = collectives.average_scatter(joined.contiguous(), self.spec.axis)
                parts = mean.split([row.shape[1] for row in rows.values()])
            for index, part in zip(rows, parts, strict=True):
                results[index] = ShardedTensor(Shard(part, self.shards[index].layout))
        return results


def _free_from(order: int, also: Block | None = None) -> None:
    for block in [block for block in _refilled if block.order >= order or block is also]:
        block._free()
        _refilled.remove(block)


class _Gather(Function):
    """Forward: finish the block's all-gather over dp. Backward: reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, block: Block, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.block = block
        ctx.set_materialize_grads(False)
        slices = block.slices()
        ctx.mark_non_differentiable(*(t for t, p in zip(slices, parameters, strict=True) if not p.requires_grad))
        return tuple(slices)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.block.check_unchanged()
        _free_from(ctx.block.order)
        return None, *ctx.block.gradients(
            [g if n else None for g, n in zip(grads, ctx.needs_input_grad[1:], strict=True)]
        )


class _Average(Function):
    """For weights that are whole on every dp rank. Forward: identity. Backward: all-reduce, to the mean."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return weight.view_as(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return collectives.all_reduce(grad, ctx.axis) / ctx.axis.size, None


def prefetch(spec: BlockSpec, previous: Block | None, *parameters: ShardedTensor) -> Block:
    return Block(spec, previous, *parameters)


def flat_gather(block: Block, *parameters: Tensor) -> tuple[Tensor, ...]:
    return _Gather.apply(block, *parameters)


def release(block: Block, *results: Tensor) -> None:
    block.release(results)


def average_gradient(weight: Tensor, axis: Axis) -> Tensor:
    return _Average.apply(weight, axis)
