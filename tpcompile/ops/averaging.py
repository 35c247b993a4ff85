"""Averaging gradients over the data axes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tpcompile.compat.autograd import accumulates_all
from tpcompile.distributed import Axes, Axis, collectives, context, identifiers, turns
from tpcompile.ops.staging import BlockSpec
from tpcompile.tensors import Shard, ShardedTensor, pieces, with_backward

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
        self.parameters, self.alone, self.axes, self.terms = parameters, spec.alone, spec.axes, spec.terms
        #: Whether the gradients are of this rank's own experts, and so are sums over the rows of all dp ranks.
        self.is_summed = spec.axes != parameters[0].shard.layout.axes
        #: One for each collective that a gradient goes through.
        self.checks = [checks[axis] for axis in self.axes.averaging]
        self.deferred = not self.is_summed and any(each.shard.plan in context.current.no_sync for each in parameters)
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
            turns.take(
                f"averages the gradient of {self.name}", service, self.parameters[0].shard, keys, used, self.alone
            )
        together: dict[tuple[torch.dtype, bool], dict[int, Tensor]] = defaultdict(dict)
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
                together[shard.piece.dtype, index == self.alone][index] = flat
        if together:
            self._send(sorted(((*key, parts) for key, parts in together.items()), key=lambda group: group[1]))
            if at_once and len(self.checks) > 1:
                self._pass_on()

    def _weighted(self, grad: Tensor, dtype: torch.dtype, copy: bool = False) -> Tensor:
        """Scale a gradient so that the mean over the ranks adds up its terms."""
        return grad.to(dtype, copy=copy) if self.terms == 1 else grad.to(dtype) * self.terms

    def _send(self, groups: list[tuple[torch.dtype, bool, dict[int, Tensor]]]) -> None:
        """Start the collectives. The first carries the identifier, and is no lone weight's, which would be copied."""
        keys = tuple(self.parameters[index].shard.key for *_, parts in groups for index in parts)
        axis, device = self.axes.dp, self.parameters[0].device
        for dtype, alone, parts in [(groups[0][0], False, {}), *groups] if groups[0][1] else groups:
            vectors = list(parts.values())
            if keys:
                narrow = max(vectors, key=Tensor.numel).dtype if vectors else dtype
                vectors.append(identifiers.as_bits(keys, axis.size, narrow, device))
            if alone:  # replicas average in place, and the gradient is autograd's
                layout = self.parameters[next(iter(parts))].shard.layout
                rows = self._weighted(pieces.padded_rows(vectors[0], layout), dtype, copy=axis.size == 1)
            else:
                rows = pieces.packed_rows(vectors, axis.size, dtype)
                if self.terms > 1:  # once for the block, and in place
                    rows.mul_(self.terms)
            if keys:
                self.checks[0].before("average", rows.nbytes)
            if axis.size > 1:
                pending = collectives.start_average_scatter(rows, axis, self.name)
            else:
                pending = collectives.start_average(rows[0], self.axes.dp_replicate, self.name)
            self.pending.append((list(parts), keys, pending))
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
        for indices, keys, mean in self._arrived(-1):
            layouts = [self.parameters[index].shard.layout for index in indices]
            parts = mean.split_with_sizes([*(layout.piece_numel for layout in layouts), identifiers.BITS * bool(keys)])
            shards.update(zip(indices, map(Shard, parts, layouts), strict=True))
        return [ShardedTensor(shards[index]) if index in shards else None for index in range(len(self.parameters))]


def sent(spec: BlockSpec, dtypes: Mapping[int, torch.dtype]) -> Iterator[tuple[str, Axis, int]]:
    """Give the kind, axis and bytes of each collective that averages the gradients with these indices and dtypes."""
    counts: Counter[tuple[torch.dtype, bool]] = Counter()
    for index, dtype in dtypes.items():
        counts[dtype, index == spec.alone] += spec.layouts[index].piece_numel
    if counts:
        counts[min(counts, key=lambda group: group[1])[0], False] += identifiers.BITS
    for ((dtype, _), count), axis in itertools.product(counts.items(), spec.axes.averaging):
        kind, parts = ("reduce-scatter", axis.size) if axis == spec.axes.dp else ("all-reduce", 1)
        yield kind, axis, parts * count * dtype.itemsize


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
