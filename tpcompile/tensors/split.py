"""`SplitTensor`: a value that left a graph while split over tp, such as logits or a KV cache.

It has the dense shape, enters the next graph still split, and gathers when other code reads it. Outside graphs, ranks
that share an element all hold its whole gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat.autograd import in_backward
from tpcompile.compat.dispatch import OpOverload, is_fake, is_mutable, run_composite, tree_leaves, tree_map_only
from tpcompile.compat.subclasses import make_wrapper
from tpcompile.distributed import collectives, context
from tpcompile.distributed.layout import Split
from tpcompile.tensors import row_rules
from tpcompile.tensors.backward import with_backward
from tpcompile.tensors.wrapper import Args, Kwargs, Wrapper

aten = torch.ops.aten


@dataclass
class _Part:
    """What a split tensor shares with its aliases. `local` is never written to."""

    local: Tensor
    split: Split
    #: The dense tensor, once a dense view of it exists. From then on it is the truth, as the view may be written to.
    viewed: Tensor | None = None
    #: For a view that stayed split: what it is a view of, and how.
    base: tuple[_Part, Callable[[Tensor], Tensor]] | None = None
    strides: tuple[int, ...] | None = None

    @property
    def is_dense(self) -> bool:
        return self.base[0].is_dense if self.base else self.viewed is not None

    def dense(self, keep: bool = False) -> Tensor:
        if self.base and (keep or self.is_dense):
            return self.base[1](self.base[0].dense(keep))
        if self.viewed is not None:
            return self.viewed
        whole = collectives.join(self.local, self.split.cut, self.split.axis)
        if keep and self.strides not in (None, whole.stride()):
            whole = whole.new_empty_strided(whole.shape, self.strides or ()).copy_(whole)
        self.viewed = whole if keep else None
        return whole


def _part_of(dense: Tensor, split: Split) -> Tensor:
    return collectives.take(dense, split.cut.dim, split.cut.ranges[split.axis.rank])


class SplitTensor(Wrapper):
    part: _Part

    @staticmethod
    def __new__(
        cls, local: Tensor, split: Split, size: Any = None, stride: Any = None, offset: Any = None
    ) -> SplitTensor:
        dim = split.cut.dim
        size = size or (*local.shape[:dim], split.cut.size, *local.shape[dim + 1 :])
        self = make_wrapper(cls, size, stride, offset, dtype=local.dtype, device=local.device)
        self.part = _Part(local.contiguous() if offset is None else local, split)
        return self

    @property
    @torch.compiler.disable  # Dynamo's own code reads it for a symbolic size, and would compile it into calling itself
    def local(self) -> Tensor:
        return (_part_of(self.part.dense(), self.sharding) if self.part.is_dense else self.part.local).contiguous()

    @property
    def sharding(self) -> Split:
        return self.part.split

    def full_tensor(self) -> Tensor:
        """The dense tensor. A differentiable collective: every tp rank must call it."""
        return with_backward(lambda t: t.part.dense().clone() if t.part.is_dense else t.part.dense(), lambda g: g, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return SplitTensor(self.local.clone(), self.sharding)

    def describe(self) -> str:
        return f"cut on dim {self.sharding.cut.dim} over tp={self.sharding.axis.size}"

    def __tensor_flatten__(self) -> tuple[list[str], Split]:
        return ["local"], self.sharding

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], split: Split, size: Any, stride: Any) -> SplitTensor:
        return SplitTensor(inner["local"], split, size, stride)

    @staticmethod
    def run(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, SplitTensor)]
        first = operands[0]
        if op is aten.detach.default:
            alias = SplitTensor(first.part.local, first.sharding, first.shape, first.stride(), first.storage_offset())
            alias.part = first.part
            return alias
        if is_fake(first.part.local):
            args, kwargs = tree_map_only(SplitTensor, _blank, (args, kwargs))
            return op(*args, **kwargs)
        if (result := run_composite(op, args, kwargs)) is not NotImplemented:
            return result
        if all(not t.part.is_dense and t.sharding == first.sharding for t in operands):
            if op in _KEEPS_CUT and _KEEPS_CUT[op](first.sharding.cut.dim, first.ndim, *args):
                args = tree_map_only(SplitTensor, lambda t: t.part.local, args)
                return SplitTensor(op(*args, **kwargs), first.sharding)
            is_logits = (
                first.sharding.vocabulary and context.current.call is None and len(operands) == 1 and first is args[0]
            )
            if is_logits and (result := _on_logits(op, first, args[1:], kwargs)) is not None:
                return result
        return _on_dense(op, args, kwargs)


def _blank(tensor: SplitTensor) -> Tensor:
    return tensor.part.local.new_empty_strided(tensor.shape, tensor.stride())


def _on_dense(op: OpOverload, args: Any, kwargs: Any) -> Any:
    if context.current.call is not None:
        context.note([f"Gathered a split activation, because {op} reads it in code that is not compiled."])
    keep = op.is_view or is_mutable(op)
    plain_args, plain_kwargs = tree_map_only(SplitTensor, lambda tensor: tensor.part.dense(keep), (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    return args[0] if is_mutable(op) and result is plain_args[0] else result


def _on_logits(op: OpOverload, logits: SplitTensor, rest: Args, kwargs: Kwargs) -> Tensor | None:
    """What a training loop does to logits before its loss, and the backward of that, run on this rank's columns."""
    if op not in row_rules.RULES or kwargs.get("device") not in (None, logits.device):
        return None
    if any(isinstance(value, Tensor) for value in rest):
        return None
    before = torch.empty(logits.untyped_storage().nbytes() + logits.storage_offset(), dtype=logits.dtype, device="meta")
    before = before.as_strided(logits.shape, logits.stride(), logits.storage_offset())
    split, local = logits.sharding, logits.part.local
    like = op(before, *rest, **{name: value for name, value in kwargs.items() if name != "device"})
    dim = row_rules.RULES[op](split.cut.dim, before.shape, like.shape, *rest)
    if dim is None:
        return None
    sizes = [*like.shape[:dim], local.shape[split.cut.dim], *like.shape[dim + 1 :]]
    if op in row_rules.RESHAPES:
        local = local.reshape(sizes)
    else:
        local = op(local, *((sizes, *rest[1:]) if op in row_rules.SIZED else rest), **kwargs)
    split = replace(split, cut=replace(split.cut, dim=dim))
    result = SplitTensor(local, split, like.shape, like.stride(), like.storage_offset())
    result.part.strides = like.stride()
    result.part.base = (logits.part, lambda whole: op(whole, *rest, **kwargs)) if op.is_view else None
    return result


def _all_split(*values: Any) -> bool:
    return all(isinstance(value, SplitTensor) for value in values)


#: What caches and autograd do to split values, and when it can run on the parts: (cut dim, ndim, *args) -> bool.
_KEEPS_CUT: dict[OpOverload, Callable[..., bool]] = {
    aten.index_select.default: lambda cut, ndim, x, dim, index: _all_split(x) and dim % ndim != cut,
    aten.index.Tensor: lambda cut, ndim, x, index: len(index) == 1 and cut > 0 and index[0].ndim == 1 and _all_split(x),
    aten.cat.default: lambda cut, ndim, xs, dim=0: _all_split(*xs) and dim % ndim != cut,
    aten.add.Tensor: lambda cut, ndim, x, y: in_backward() and _all_split(x, y) and x.shape == y.shape,
}


def wrap(local: Tensor, split: Split) -> Tensor:
    """Return a rank's part as a `SplitTensor`. Differentiable."""

    def backward(grad: Tensor) -> Tensor:
        if isinstance(grad, SplitTensor) and grad.sharding == split:
            return grad.local
        return _part_of(grad, split)

    return with_backward(lambda part: SplitTensor(part.detach(), split), backward, local)


def unwrap(tensor: SplitTensor) -> Tensor:
    """Return this rank's part. Differentiable."""
    split = tensor.sharding
    return with_backward(lambda whole: whole.local.detach(), lambda grad: SplitTensor(grad, split), tensor)
