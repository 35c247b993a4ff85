"""The ops that change a value's placement on one axis. Each is a *pair*: a forward and its transpose.

`copy` and `reduce` are Megatron's f and g. The passes and the verifier read a pair's placements, and the inspection
tool runs it on fake tensors to see what it sends. Axes and cuts arrive in an op's arguments through `name_of`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile.compat.dispatch import OpOverload
from tpcompile.distributed import Axis, Placement, collectives
from tpcompile.distributed.collectives import place, take
from tpcompile.distributed.layout import Cut, length, named, ranges_of
from tpcompile.tensors import with_backward

REPLICATED, SPLIT, PARTIAL = Placement


@dataclass(frozen=True)
class Pair:
    axis: Axis
    #: The operand's placement, or `None` if it has several operands, and the result's.
    takes: Placement | None
    gives: Placement
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    #: Whether forward returns its operand's memory, on some rank at least.
    aliases: bool = False
    #: Whether backward runs, on zeros, for a result that got no gradient.
    fills_unused: bool = True


_library = torch.library.Library("tpcompile", "FRAGMENT")
_pairs: dict[Any, Callable[..., Pair]] = {}


def define(schema: str, kernel: Callable[..., Any]) -> OpOverload:
    """Define an op whose only kernel applies an `autograd.Function`.

    AOTAutograd traces through it, so Inductor sees functional collectives, and yet graphs that hold it can be cached.
    """
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeImplicitAutograd")
    return getattr(torch.ops.tpcompile, name).default


def describe(op: Any, args: Sequence[Any]) -> Pair | None:
    """Return the pair that a call runs, if `op` is one of this module's."""
    return _pairs[op](*(named(arg) if isinstance(arg, str) else arg for arg in args[1:])) if op in _pairs else None


def _pair(schema: str) -> Callable[[Callable[..., Pair]], OpOverload]:
    """Define an op from a function of all its arguments but the first."""

    def register(description: Callable[..., Pair]) -> OpOverload:
        def kernel(*args: Any) -> Any:
            pair: Any = describe(op, args)
            tensors = args[0] if isinstance(args[0], list) else args[:1]
            return with_backward(pair.forward, pair.backward, *tensors, fills_unused=pair.fills_unused)

        _pairs[op := define(description.__name__ + schema, kernel)] = description
        return op

    return register


@_pair("(Tensor tensor, str cut, str axis) -> Tensor")
def copy(cut: Cut | None, axis: Axis) -> Pair:
    """Identity, and all-reduce in backward. With a cut the tensor is split already, and shared elements are summed."""
    takes = REPLICATED if cut is None else SPLIT
    return Pair(axis, takes, SPLIT, _unchanged, lambda grad: _summed([grad], [cut], axis), True, fills_unused=False)


@_pair("(Tensor[] tensors, str cuts, str axis) -> Tensor[]")
def copy_bucket(cuts: Sequence[Cut | None], axis: Axis) -> Pair:
    """`copy` for several tensors, with one all-reduce."""
    forward, backward = lambda *tensors: tuple(map(_unchanged, tensors)), lambda *grads: _summed(grads, cuts, axis)
    return Pair(axis, None, SPLIT, forward, backward, aliases=True, fills_unused=False)


@_pair("(Tensor tensor, str axis) -> Tensor")
def reduce(axis: Axis) -> Pair:
    """All-reduce, and identity in backward."""
    return Pair(axis, PARTIAL, REPLICATED, lambda term: collectives.all_reduce(term, axis), lambda grad: grad)


@_pair("(Tensor tensor, str axis) -> Tensor")
def reduce_gathered(axis: Axis) -> Pair:
    """`reduce`, as an all-gather and a sum."""
    forward, backward = lambda term: collectives.all_gather(term, axis).sum(0, dtype=term.dtype), lambda grad: grad
    return Pair(axis, PARTIAL, REPLICATED, forward, backward)


@_pair("(Tensor tensor, str cut, str axis) -> Tensor")
def gather(cut: Cut, axis: Axis) -> Pair:
    """All-gather, and take this rank's part in backward."""

    def backward(grad: Tensor) -> Tensor:
        return _on_primary(take(grad, cut.dim, cut.ranges[axis.rank]), cut, axis)

    return Pair(axis, SPLIT, REPLICATED, lambda part: collectives.join(part, cut, axis), backward)


@_pair("(Tensor tensor, str cut, str axis) -> Tensor")
def leave(cut: Cut | None, axis: Axis) -> Pair:
    """Undo a `copy`, with no communication: identity, and in backward zero except on each element's first owner."""
    if cut is None:
        return Pair(axis, SPLIT, REPLICATED, _unchanged, lambda grad: _on_first(grad, axis), aliases=True)
    return Pair(axis, SPLIT, SPLIT, _unchanged, lambda grad: _on_primary(grad, cut, axis), aliases=True)


@_pair("(Tensor tensor, str axis) -> Tensor")
def once(axis: Axis) -> Pair:
    """Make a replicated addend a term of a sum: zero except on the first rank, and identity in backward."""
    return Pair(axis, REPLICATED, PARTIAL, lambda x: _on_first(_unchanged(x), axis), lambda grad: grad, aliases=True)


@_pair("(Tensor tensor, SymInt[] size, bool summed, str axis) -> Tensor")
def scatter_tokens(size: Sequence[int], summed: bool, axis: Axis) -> Pair:
    """Take this rank's rows or, from a partial value, reduce-scatter them. All-gather in backward."""
    forward, backward = lambda whole: _own_rows(whole, axis, summed, False), lambda grad: _all_rows(grad, size, axis)
    return Pair(axis, PARTIAL if summed else REPLICATED, SPLIT, forward, backward)


@_pair("(Tensor tensor, SymInt[] size, bool summed, str axis) -> Tensor")
def gather_tokens(size: Sequence[int], summed: bool, axis: Axis) -> Pair:
    """All-gather the rows. In backward take this rank's or, in place of a `copy` of the result, reduce-scatter."""
    forward, backward = lambda own: _all_rows(own, size, axis), lambda grad: _own_rows(grad, axis, summed, True)
    return Pair(axis, SPLIT, SPLIT if summed else REPLICATED, forward, backward)


@_pair("(Tensor tensor, SymInt[] counts, str axis) -> Tensor")
def exchange_tokens(counts: Sequence[int], axis: Axis) -> Pair:
    """All-to-all: `[own rows, all columns, n]` become `[all rows, own columns, n]`, whose four sizes are `counts`."""
    own_rows, columns, rows, own_columns = counts

    def forward(table: Tensor) -> Tensor:
        if not statically_known_true(own_columns * axis.size == columns):
            index = torch.arange(own_columns * axis.size, device=table.device)
            table = table.index_select(1, index.clamp(max=columns - 1))
        arrived = collectives.all_to_all(table.unflatten(1, (axis.size, own_columns)).transpose(0, 1), axis)
        return _unchanged(arrived.flatten(0, 1)[:rows])

    def backward(grad: Tensor) -> Tensor:
        if not statically_known_true(own_rows * axis.size == rows):
            grad = torch.nn.functional.pad(grad, (0, 0, 0, 0, 0, own_rows * axis.size - rows))
        arrived = collectives.all_to_all(grad.unflatten(0, (axis.size, own_rows)), axis)
        return arrived.transpose(0, 1).flatten(1, 2)[:, :columns]

    return Pair(axis, SPLIT, SPLIT, forward, backward)


def _unchanged(tensor: Tensor) -> Tensor:
    """Return the same values as no view, for an autograd function to return.

    Autograd forbids writes to a view that a function returns, and AOTAutograd would replay the view and so lose our
    backward. Traced tensors are cloned, and Inductor removes the clone.
    """
    return tensor.detach() if type(tensor) is Tensor else tensor.clone()


def _on_first(tensor: Tensor, axis: Axis) -> Tensor:
    return tensor if axis.rank == 0 else torch.zeros_like(tensor)


def _on_primary(grad: Tensor, cut: Cut, axis: Axis) -> Tensor:
    """Return this rank's part of a replicated gradient, with each shared element kept by its primary owner alone."""
    if not cut.is_shared:
        return grad
    mine = cut.local(axis.rank, cut.primary[axis.rank])
    return place(take(grad, cut.dim, mine), cut.dim, mine, grad.shape[cut.dim])


def _summed(grads: Sequence[Tensor | None], cuts: Sequence[Cut | None], axis: Axis) -> tuple[Tensor | None, ...]:
    """All-reduce the gradients that there are. Of one with a cut, only the elements that ranks share are sent."""
    used = {index: (grad, cuts[index]) for index, grad in enumerate(grads) if grad is not None}
    sent = [grad if cut is None else _shared_part(grad, cut, axis) for grad, cut in used.values()]
    results, sums = list(grads), collectives.in_buckets(sent, lambda flat: collectives.all_reduce(flat, axis))
    for (index, (grad, cut)), summed in zip(used.items(), sums, strict=True):
        results[index] = summed if cut is None else _with_shared_part(grad, summed, cut, axis)
    return tuple(results)


def _shared_part(grad: Tensor, cut: Cut, axis: Axis) -> Tensor:
    """Return all the elements that any ranks share: this rank's gradient for those it holds, else zero."""
    shared = cut.mask.sum(0) > 1
    slots = ranges_of(cut.mask[axis.rank][shared])
    return place(take(grad, cut.dim, cut.local(axis.rank, shared)), cut.dim, slots, int(shared.sum()))


def _with_shared_part(grad: Tensor, summed: Tensor, cut: Cut, axis: Axis) -> Tensor:
    shared, width = cut.mask.sum(0) > 1, grad.shape[cut.dim]
    own, common = cut.local(axis.rank, ~shared), cut.local(axis.rank, shared)
    summed = take(summed, cut.dim, ranges_of(cut.mask[axis.rank][shared]))
    if length(common) == width:
        return summed
    return place(take(grad, cut.dim, own), cut.dim, own, width) + place(summed, cut.dim, common, width)


def _own_rows(whole: Tensor, axis: Axis, summed: bool, is_gradient: bool) -> Tensor:
    """Return this rank's rows as `[1, ..., 1, rows, features]`. All leading dimensions count as rows.

    Ranks hold equally many. Padding repeats the last row, as zeros could turn into NaN in a norm, and gets no gradient.
    """
    count, width = math.prod(whole.shape[:-1]), whole.shape[-1]
    each, rows = (count + axis.size - 1) // axis.size, whole.reshape(count, width)
    if not statically_known_true(each * axis.size == count):
        index = torch.arange(each * axis.size, device=whole.device)
        rows = rows.index_select(0, index.clamp(max=count - 1))
        rows = torch.where((index < count)[:, None], rows, 0) if is_gradient else rows
    rows = rows.view(axis.size, each, width)
    own = collectives.sum_scatter(rows, axis) if summed else rows[axis.rank].clone()
    return _unchanged(own.view(*[1] * (whole.ndim - 2), each, width))


def _all_rows(own: Tensor, size: Sequence[int], axis: Axis) -> Tensor:
    rows = collectives.all_gather(own, axis).view(axis.size * own.shape[-2], own.shape[-1])
    return _unchanged(rows[: math.prod(size[:-1])].view(size))
