"""Averaging gradients over the data axes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tpcompile.compat.autograd import accumulates_all
from tpcompile.distributed import Axes, Axis, collectives, context, identifiers, turns
from tpcompile.ops.staging import BlockSpec
from tpcompile.tensors import Shard, ShardedTensor, hosted, pieces, streaming, with_backward
from tpcompile.tensors.transfers import Copy

#: The parameters in a collective, the keys that its identifier stands for, if it has one, and the wait for it.
_Sent = tuple[list[int], identifiers.Keys, collectives.Pending]


class Averaging:
    """One block's gradients, on their way from its backward to its parameters.

    For each dtype that takes a reduce-scatter over dp, and then an all-reduce over dp_replicate. Each wait is an
    autograd node of its own. Autograd runs nodes in reverse order of creation, so whatever forward ran since a wait was
    made runs its backward beside the collective, whatever a rank's shapes or timings are.
    """

    def __init__(
        self, parameters: Sequence[ShardedTensor], spec: BlockSpec, checks: Mapping[Axis, identifiers.Checks]
    ) -> None:
        """Make the wait for the last collective."""
        self.parameters, self.spec, self.axes, self.terms = parameters, spec, spec.axes, spec.terms
        #: Whether the gradients are of this rank's own experts, and so are sums over the rows of all dp ranks.
        self.is_summed = spec.axes != parameters[0].shard.layout.axes
        #: One for each collective that a gradient goes through.
        self.checks = [checks[axis] for axis in self.axes.averaging]
        self.is_offloaded = any(each.shard.is_offloaded for each in parameters)
        # Under `no_sync` whole gradients would wait on the device, which offloading is to leave free.
        may_wait = not (self.is_summed or self.is_offloaded)
        self.deferred = may_wait and any(each.shard.plan in context.current.no_sync for each in parameters)
        #: The offloaded gradients of earlier micro-batches, on their way to the device to be added to.
        self.fetching: list[Copy] = []
        self.shards: dict[int, Shard] = {}
        self.pending: list[_Sent] = []
        self.is_passed_on = False
        #: A weight of the block, for errors.
        self.name = parameters[0].shard.name
        self._link: Tensor | None = None
        if len(self.checks) > 1:
            self._link = _waiting(self.finish, *parameters)

    def link(self) -> Tensor:
        """Make the wait for the first collective. The node that calls `start` takes this empty tensor as an input."""
        last, self._link = self._link, None
        return _waiting(self.finish, *self.parameters) if last is None else _waiting(self._pass_on_in_turn, last)

    def start(self, grads: Sequence[Tensor | None], at_once: bool) -> None:
        """Start averaging the gradients of the tp slices. With `at_once` all its collectives start now, in one turn."""
        self.shards, self.pending, self.is_passed_on = {}, [], False
        if at_once and self.checks and (used := tuple(at for at, grad in enumerate(grads) if grad is not None)):
            keys = tuple(parameter.shard.key for parameter in self.parameters)
            service = "" if self.is_summed else "average"
            fields = keys, used, self.spec.alone, self.spec.reduce_dtype, self.terms
            turns.take(f"averages the gradient of {self.name}", service, self.parameters[0].shard, *fields)
        if self.is_offloaded and accumulates_all():
            earlier = (p.grad for p, grad in zip(self.parameters, grads, strict=True) if grad is not None and p.is_leaf)
            stored = (each.piece for each in earlier if isinstance(each, ShardedTensor))
            self.fetching = hosted.fetch((each for each in stored if each.nbytes <= streaming.FETCHED_EARLY), True)
        together: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for index, (parameter, grad) in enumerate(zip(self.parameters, grads, strict=True)):
            if grad is None:
                continue
            shard, flat = parameter.shard, grad.reshape(-1)
            if self.is_summed:
                ranks = shard.layout.axes.dp.size
                flat = flat / ranks if flat.dtype == shard.piece.dtype else flat.to(shard.piece.dtype).div_(ranks)
            elif shard.layout.by_experts:
                flat = pieces.padded_rows(flat, shard.layout).view(-1)
            if not self.checks:
                self.shards[index] = Shard(self._weighted(flat, shard.piece.dtype), shard.layout)
            elif self.deferred and not at_once:
                rows = self._weighted(pieces.padded_rows(flat, shard.layout), shard.piece.dtype)
                self.shards[index] = Shard(
                    torch.zeros_like(shard.piece), shard.layout, unaveraged=rows, gradient_of=shard.key
                )
            else:
                flat = flat if self.is_summed else _with_earlier_terms(flat, parameter, self.terms)
                together[pieces.summed_in(shard.piece.dtype, self.spec.reduce_dtype)][index] = flat
        if together:
            self._send(together)
            if at_once and len(self.checks) > 1:
                self._pass_on()

    def _weighted(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        """Scale a gradient so that the mean over the ranks adds up its terms."""
        return grad.to(dtype) if self.terms == 1 else grad.to(dtype) * self.terms

    def _send(self, by_dtype: dict[torch.dtype, dict[int, Tensor]]) -> None:
        """Start one launch for each dtype. Large gradients go from where they are, and the rest are packed.

        The first launch ends in the identifier.
        """
        keys = tuple(self.parameters[index].shard.key for parts in by_dtype.values() for index in parts)
        axis, device = self.axes.dp, self.parameters[0].device
        for dtype, parts in by_dtype.items():
            alone = [index for index in parts if index in self.spec.alone]
            packed = [index for index in parts if index not in alone]
            wholes = [pieces.padded_rows(parts[at].to(dtype), self.parameters[at].shard.layout) for at in alone]
            vectors = [parts[index] for index in packed]
            if keys:
                narrow = max(vectors, key=Tensor.numel).dtype if vectors else dtype
                vectors.append(identifiers.as_bits(keys, axis.size, narrow, device))
            wholes += [pieces.packed_rows(vectors, axis.size, dtype)] if vectors else []
            if keys:
                self.checks[0].before("average", tuple(rows.nbytes for rows in wholes))
            if axis.size > 1:
                pending = collectives.start_average_scatter(wholes, axis, self.name)
            else:
                pending = collectives.start_average(wholes[0][0], self.axes.dp_replicate, self.name)
            self.pending.append((alone + packed, keys, pending))
            keys = ()

    def _arrived(self, stage: int) -> Iterator[tuple[list[int], identifiers.Keys, Tensor]]:
        pending, self.pending = self.pending, []
        for indices, keys, wait in pending:
            mean = wait()
            if keys:
                self.checks[stage].averaged(mean, keys)
            yield indices, keys, mean

    def _pass_on(self) -> None:
        """Wait for the means over dp, and start those over dp_replicate."""
        for indices, keys, mean in self._arrived(0):
            if keys:
                self.checks[1].before("average", mean.nbytes)
            self.pending.append((indices, keys, collectives.start_average(mean, self.axes.dp_replicate, self.name)))
        self.is_passed_on = True

    def _pass_on_in_turn(self) -> list[Tensor | None]:
        if self.pending and not self.is_passed_on:  # all ranks started it, but may have parted since
            turns.take(f"averages the gradient of {self.name} over dp_replicate")
            self._pass_on()
        return [torch.empty(0, device=self.parameters[0].device)]

    def finish(self) -> list[Tensor | None]:
        """Wait for the last collective, and return each parameter's gradient."""
        shards, self.shards = self.shards, {}
        for indices, _, mean in self._arrived(-1):
            own = [self.parameters[index].shard for index in indices]
            mean = mean if self.terms == 1 else mean.mul_(self.terms)  # the mean over cp peers is to be their sum
            typed = {dtype: mean.to(dtype) for dtype in {shard.piece.dtype for shard in own}}
            starts = itertools.accumulate((shard.layout.piece_numel for shard in own), initial=0)
            for index, shard, (start, stop) in zip(indices, own, itertools.pairwise(starts), strict=True):
                shards[index] = Shard(typed[shard.piece.dtype][start:stop], shard.layout)
        if self.is_offloaded and shards:
            self._offload(shards)
        return [ShardedTensor(shards[index]) if index in shards else None for index in range(len(self.parameters))]

    def _offload(self, shards: dict[int, Shard]) -> None:
        """Send the gradients to the host, beside the next block's backward. Those of the last block have arrived."""
        hosted.release()
        hosted.hold(self.fetching)
        self.fetching = []
        for index, shard in shards.items():
            if self.parameters[index].shard.is_offloaded:
                shard.piece = hosted.sent(shard.piece)


def sent(spec: BlockSpec, dtypes: Mapping[int, torch.dtype]) -> Iterator[tuple[str, Axis, int]]:
    """Give the kind, axis and bytes of each collective that averages the gradients with these indices and dtypes."""
    counts: dict[torch.dtype, Counter[int]] = defaultdict(Counter)
    for index, dtype in sorted(dtypes.items(), key=lambda item: (item[0] not in spec.alone, item[0])):
        own = counts[pieces.summed_in(dtype, spec.reduce_dtype)]
        own[index if index in spec.alone else -1] += spec.layouts[index].piece_numel
    if dtypes:
        counts[pieces.summed_in(dtypes[min(dtypes)], spec.reduce_dtype)][-1] += identifiers.BITS
    for (dtype, own), axis in itertools.product(counts.items(), spec.axes.averaging):
        if axis == spec.axes.dp:
            yield from (("reduce-scatter", axis, axis.size * count * dtype.itemsize) for count in own.values())
        else:
            yield "all-reduce", axis, own.total() * dtype.itemsize


def _with_earlier_terms(flat: Tensor, parameter: ShardedTensor, terms: int) -> Tensor:
    """Take along what `no_sync` left in `.grad`, unless this backward may not be adding to `.grad`.

    That has been scaled by its `terms`, and the sum will be.
    """
    grad = parameter.grad if parameter.is_leaf else None
    if not isinstance(grad, ShardedTensor) or grad.shard.unaveraged is None or not accumulates_all():
        return flat
    earlier, grad.shard.unaveraged = grad.shard.unaveraged, None
    return pieces.padded_rows(flat, parameter.shard.layout).add(earlier, alpha=1 / terms).view(-1)


def _waiting(wait: Callable[[], list[Tensor | None]], *inputs: Tensor) -> Tensor:
    """Return an empty tensor, whose backward is `wait`. That gives the gradients of `inputs`."""
    return with_backward(lambda first, *_: torch.empty(0, device=first.device), lambda _: tuple(wait()), *inputs)


def average_gradient(weight: Tensor, axes: Axes, name: str) -> Tensor:
    """Identity for a weight that is whole on every data rank. Backward averages its gradient."""
    return with_backward(lambda same: same.view_as(same), lambda grad: pieces.whole_mean(grad, axes, name), weight)
