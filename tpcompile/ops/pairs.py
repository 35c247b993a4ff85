"""The differentiable ops that move a value between its three kinds.

A *replicated* value, and its gradient, are whole and equal on all tp ranks. A *split* value is rank-local: where ranks
share an element, its gradient is the sum of theirs. A *partial* value is one term of a sum, with a replicated gradient.

Each op is a `torch.library` op whose only kernel applies an `autograd.Function`. AOTAutograd traces through it, so
Inductor sees functional collectives, and yet graphs that hold it can be cached. Axes and cuts arrive through `name_of`.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tpcompile.compat.dispatch import OpOverload
from tpcompile.distributed import collectives
from tpcompile.distributed.axes import Axis
from tpcompile.distributed.collectives import place, take
from tpcompile.distributed.layout import Cut, length, named, ranges_of

_library = torch.library.Library("tpcompile", "FRAGMENT")


def define(schema: str, kernel: Callable[..., Any]) -> OpOverload:
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeImplicitAutograd")
    return getattr(torch.ops.tpcompile, name).default


def require_first_order() -> None:
    """Called in backward, where gradients are enabled only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "tpcompile does not support double backward (create_graph=True): its collectives and its loss have no "
            "second derivative, and would drop terms of the result. Compute gradient penalties on a dense model."
        )


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's `once_differentiable` fails only if the incoming gradient has a graph, which a loss's has not."""

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Any) -> Any:
        require_first_order()
        return backward(ctx, *grads)

    return checked


def unchanged(tensor: Tensor) -> Tensor:
    """The same values as no view, for an autograd function to return.

    Autograd forbids writes to a view that a function returns, and AOTAutograd would replay the view and so lose our
    backward. Traced tensors are cloned, and Inductor removes the clone.
    """
    return tensor.detach() if type(tensor) is Tensor else tensor.clone()


def _on_primary(grad: Tensor, cut: Cut, axis: Axis) -> Tensor:
    """This rank's part of a replicated gradient, with each shared element kept by its primary owner alone."""
    if not cut.is_shared:
        return grad
    mine = cut.local(axis.rank, cut.primary[axis.rank])
    return place(take(grad, cut.dim, mine), cut.dim, mine, grad.shape[cut.dim])


def _sum_together(tensors: list[Tensor], axis: Axis) -> list[Tensor]:
    """All-reduce every tensor, with one collective per dtype."""
    by_dtype = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_dtype[tensor.dtype].append(index)
    sums = list(tensors)
    for indices in by_dtype.values():
        if len(indices) == 1:
            sums[indices[0]] = collectives.all_reduce(tensors[indices[0]], axis)
            continue
        flat = collectives.all_reduce(torch.cat([tensors[index].reshape(-1) for index in indices]), axis)
        for index, part in zip(indices, flat.split([tensors[index].numel() for index in indices]), strict=True):
            sums[index] = part.view(tensors[index].shape)
    return sums


def _shared_part(grad: Tensor, cut: Cut, axis: Axis) -> Tensor:
    """All the elements that any ranks share: this rank's gradient for those it holds, else zero."""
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


class _Copy(Function):
    """Replicated to split. Forward: identity. Backward: all-reduce, one for all the tensors.

    A tensor with a cut is already split, and only the elements that ranks share are summed.
    """

    @staticmethod
    def forward(ctx: Any, axis: Axis, cuts: Sequence[Cut | None], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.axis, ctx.cuts = axis, cuts
        ctx.set_materialize_grads(False)
        return tuple(unchanged(tensor) for tensor in tensors)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        used = {index: (grad, ctx.cuts[index]) for index, grad in enumerate(grads) if grad is not None}
        sent = [grad if cut is None else _shared_part(grad, cut, ctx.axis) for grad, cut in used.values()]
        results = list(grads)
        for (index, (grad, cut)), summed in zip(used.items(), _sum_together(sent, ctx.axis), strict=True):
            results[index] = summed if cut is None else _with_shared_part(grad, summed, cut, ctx.axis)
        return None, None, *results


class _Reduce(Function):
    """Partial to replicated. Forward: all-reduce. Backward: identity."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis) -> Tensor:
        return collectives.all_reduce(tensor, axis)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Gather(Function):
    """Split to replicated. Forward: all-gather. Backward: take own slice."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cut: Cut, axis: Axis) -> Tensor:
        ctx.cut, ctx.axis = cut, axis
        return collectives.join(tensor, cut, axis)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cut, axis = ctx.cut, ctx.axis
        return _on_primary(take(grad, cut.dim, cut.ranges[axis.rank]), cut, axis), None, None


class _Leave(Function):
    """The inverse of `copy`, with no communication. Forward: identity. Backward: only the primary owner's."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cut: Cut | None, axis: Axis) -> Tensor:
        ctx.cut, ctx.axis = cut, axis
        return unchanged(tensor)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.cut is None:
            return grad if ctx.axis.rank == 0 else torch.zeros_like(grad), None, None
        return _on_primary(grad, ctx.cut, ctx.axis), None, None


class _Once(Function):
    """Replicated to partial, with no communication. Forward: zero except on the first rank. Backward: identity."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis) -> Tensor:
        return unchanged(tensor) if axis.rank == 0 else torch.zeros_like(tensor)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _WideEmbedding(Function):
    """A lookup in a table that was gathered in a narrow dtype. The rows, and the sums of their gradients, are wide."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, padding: int, by_frequency: bool, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.options, ctx.dtype = (table.shape[0], padding, by_frequency), table.dtype
        return torch.embedding(table, ids).to(dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        summed = torch.ops.aten.embedding_dense_backward(grad, *ctx.saved_tensors, *ctx.options)
        return summed.to(ctx.dtype), None, None, None, None


wide_embedding = define(
    "wide_embedding(Tensor table, Tensor ids, int padding, bool by_frequency, ScalarType dtype) -> Tensor",
    _WideEmbedding.apply,
)
copy = define(
    "copy(Tensor tensor, str cut, str axis) -> Tensor",
    lambda tensor, cut, axis: _Copy.apply(named(axis), [named(cut)], tensor)[0],
)
copy_bucket = define(
    "copy_bucket(Tensor[] tensors, str cuts, str axis) -> Tensor[]",
    lambda tensors, cuts, axis: list(_Copy.apply(named(axis), named(cuts), *tensors)),
)
reduce = define("reduce(Tensor tensor, str axis) -> Tensor", lambda tensor, axis: _Reduce.apply(tensor, named(axis)))
gather = define(
    "gather(Tensor tensor, str cut, str axis) -> Tensor",
    lambda tensor, cut, axis: _Gather.apply(tensor, named(cut), named(axis)),
)
leave = define(
    "leave(Tensor tensor, str cut, str axis) -> Tensor",
    lambda tensor, cut, axis: _Leave.apply(tensor, named(cut), named(axis)),
)
once = define("once(Tensor tensor, str axis) -> Tensor", lambda tensor, axis: _Once.apply(tensor, named(axis)))
