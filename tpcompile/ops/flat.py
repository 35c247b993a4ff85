"""FSDP-style sharding at run time: a block's weights are gathered over dp for its forward, and again for its backward.

Autograd saves the gathered tensors, so they are freed by shrinking their storage and refilled in place. A hook on the
block's results refills them. Autograd runs nodes in reverse order of creation, so by then every later block is done.

Offloaded pieces are fetched from the host one block before their gather starts.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tpcompile.compat.autograd import after_backward, base, in_backward
from tpcompile.distributed import Axis, collectives, context, identifiers, turns
from tpcompile.ops import keeping, scaling, wide
from tpcompile.ops.averaging import Averaging
from tpcompile.ops.staging import BlockSpec, Buffer, Group, fill, start_filling
from tpcompile.tensors import ShardedTensor, hosted
from tpcompile.tensors.backward import require_first_order
from tpcompile.tensors.coded import CODE
from tpcompile.tensors.transfers import Copy


class Block:
    """Gathers one block's weights before it runs, and reduces their gradients after its backward."""

    #: How many segments have been opened. Backward frees the blocks of those that came after the one that it is in.
    opened = 0

    def __init__(self, spec: BlockSpec, previous: Block | None, *parameters: ShardedTensor) -> None:
        if not in_backward():  # a backward may have failed, as for lack of memory, and the user goes on
            _free_from(0)
            hosted.release()
        if context.current.call is not None:
            context.current.call.stacks.clear()
        Block.opened += not spec.is_second
        self.spec, self.previous, self.order = spec, previous, Block.opened
        self.shards = [parameter.shard for parameter in parameters]
        self.keys, self.name = tuple(shard.key for shard in self.shards), self.shards[0].name
        #: As long as a backward can reach this block, the data ranks know that they may have parted before it.
        self.episode = turns.episode()
        #: For each data axis. The blocks of one graph share them.
        self.checks: dict[Axis, identifiers.Checks] = (
            previous.checks if previous else {axis: identifiers.Checks(axis) for axis in spec.axes.averaging}
        )
        self.averaging = Averaging(parameters, spec, self.checks)
        self.link: Tensor | None = None
        #: Those that this block frees and refills, once forward is over.
        self.buffers: list[Buffer] = []
        self.pending: collectives.Pending | None = None
        self.filled = self.has_backward = False
        #: Where its buffers stay after the call, if the memory budget has room for them.
        self.kept = context.current.kept.get(keeping.key_of(spec, self.shards)) if context.current.kept else None
        #: Those that an earlier call has left there.
        self.reused: list[Buffer] = []
        #: Its offloaded pieces, on their way to the device.
        self.fetching: list[Copy] = []
        #: Whether `gathered` holds its weights. A rank's own experts are not what that holds.
        self.is_held = spec.gathers and all(s.gathered and s.layout.axes == spec.axes for s in self.shards)
        if spec.is_offloaded and not self.is_held:
            found = self.kept.current(self.shards) if self.kept else {}
            self._fetch(group for group in spec.groups if group not in found)

    def _fetch(self, groups: Iterable[Group]) -> None:
        self.fetching = hosted.fetch(self._piece(at) for group in groups for at in group.indices)

    def _piece(self, at: int) -> Tensor:
        return scaling.piece_in(self.shards[at], self.spec.dtypes[at])

    def prefetch(self) -> None:
        """Start the all-gather."""
        self.writes = [shard.writes for shard in self.shards]
        self.link = self.averaging.link()
        if self.spec.gathers and not self.is_held:
            found, device = self.kept.current(self.shards) if self.kept else {}, self.shards[0].piece.device
            self.buffers = [Buffer(self.spec, group, device) for group in self.spec.groups if group not in found]
            self.reused = list(found.values())
            if self.buffers:
                self._start(again=False)

    def _start(self, again: bool) -> None:
        pieces, axis = list(map(self._piece, range(len(self.shards)))), self.spec.axes.dp
        if axis.size == 1:
            fill(self.buffers, pieces)
            self.pending = lambda: pieces[0]
        else:
            fields = self.spec.dtypes, self.spec.regathered, self.spec.alone
            turns.take(f"gathers {self.name}", "gather", self.shards[0], self.keys, again, *fields)
            self.pending = start_filling(self.buffers, pieces, self.keys, self.spec, self.checks[axis])
        self.fetching = []

    def _finish(self) -> None:
        finish, self.pending = self.pending, None
        if finish is not None:
            finish()
        self.filled = True

    def _free(self) -> None:
        self._finish()
        self.filled = False
        for buffer in self.buffers:
            buffer.free()

    def slices(self) -> list[Tensor]:
        """Return each weight's tp slice."""
        if not self.spec.gathers:
            pieces = map(hosted.on_device, map(self._piece, range(len(self.shards))))
            forms = zip(pieces, self.spec.shapes, self.spec.dtypes, strict=True)
            return [piece.view(shape).detach().to(dtype) for piece, shape, dtype in forms]
        if self.is_held:
            held = zip(self.shards, self.spec.dtypes, strict=True)
            return [shard.gathered.of(shard, dtype).detach() for shard, dtype in held]
        self._finish()
        if self.spec.is_last and self.spec.axes.dp.size > 1:
            self.checks[self.spec.axes.dp].run()
        if self.kept and self.writes == [shard.writes for shard in self.shards]:
            for buffer in self.buffers:
                self.kept.put(buffer, self.shards)
        slices = {
            index: weight for buffer in (*self.reused, *self.buffers) for index, weight in buffer.weights().items()
        }
        return [slices[index] for index in range(len(self.shards))]

    def release(self, *results: Tensor) -> None:
        # In backward a checkpoint recomputes, and hands these very buffers to the first run's nodes.
        keeps, self.kept, self.reused = in_backward() or self.kept, None, []
        self.buffers = [buffer for buffer in self.buffers if buffer.group.regathered and not keeps]
        self._free()
        # A later write to a view would detach a hook on the view itself, so its base is hooked too.
        for tensor in dict.fromkeys((*results, *map(base, results))) if self.buffers else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._refill)
                self.has_backward = True

    def _request(self) -> None:
        if not self.filled and not self.pending:
            self._start(again=True)
            context.current.regathered.append(self)

    @torch.compiler.disable
    def _refill(self, grads: Any) -> None:
        if self.filled:
            return
        require_first_order()
        self.check_unchanged()
        _free_from(self.order + 1)
        self.clean_up_after_backward()
        self._request()
        self._finish()
        if self.previous is not None and self.previous.has_backward:
            self.previous._request()
        if (far := self._far) is not None and far.spec.is_offloaded and far.has_backward and not far.filled:
            far._fetch(buffer.group for buffer in far.buffers)

    @property
    def _far(self) -> Block | None:
        """The block whose backward follows the next one's."""
        return self.previous and self.previous.previous

    def clean_up_after_backward(self) -> None:
        """When backward ends, which may be at this block, free it and the one before, and compare all identifiers."""

        def clean_up() -> None:
            _free_from(self.order, self.previous)
            if self._far is not None:
                self._far.fetching = []
            for checks in self.checks.values():
                checks.run()

        after_backward(clean_up)

    def check_unchanged(self) -> None:
        for shard, writes in zip(self.shards, self.writes, strict=True):
            if shard.writes != writes:
                raise RuntimeError(
                    f"{shard.name} was modified by an inplace operation between forward and backward. "
                    "Call backward before optimizer.step(), or run the forward again."
                )


def _free_from(order: int, also: Block | None = None) -> None:
    for block in [block for block in context.current.regathered if block.order >= order or block is also]:
        block._free()
        context.current.regathered.remove(block)


class _Gather(Function):
    """Forward: finish the block's all-gather over dp. Backward: start its reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, block: Block, link: Tensor, trainable: list[bool]) -> tuple[Tensor, ...]:
        ctx.block, ctx.trainable, ctx.device = block, trainable, link.device
        ctx.set_materialize_grads(False)
        slices, spec = block.slices(), block.spec
        scales = [scaling.codes_of(block.shards[at]).scales.detach() for at in spec.coded]
        fixed = (t for t, trains in zip(slices, trainable, strict=True) if not trains or t.dtype == CODE)
        ctx.mark_non_differentiable(*fixed, *scales)
        dtypes = ((at, spec.receiver_dtype(block.shards[at].piece.dtype)) for at in spec.received)
        return *slices, *(wide.receiver(spec.shapes[at], dtype, link.device) for at, dtype in dtypes), *scales

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        require_first_order()
        ctx.block.check_unchanged()
        _free_from(ctx.block.order)
        if ctx.block.checks:
            ctx.block.clean_up_after_backward()
        trained = [grad if trains else None for grad, trains in zip(grads, ctx.trainable, strict=False)]
        for at, grad in zip(ctx.block.spec.received, grads[len(trained) :], strict=False):
            trained[at] = grad if ctx.trainable[at] else None
        is_in_step = turns.are_in_step(f"ends the backward of {ctx.block.name}", ctx.block.keys[0])
        ctx.block.averaging.start(trained, at_once=not is_in_step)
        return None, torch.empty(0, device=ctx.device), None  # so that the wait runs in this device's thread


def flat_gather(block: Block, *parameters: Tensor) -> tuple[Tensor, ...]:
    link, block.link = block.link, None
    return _Gather.apply(block, link, [parameter.requires_grad for parameter in parameters])
