"""`SplitTensor`: a value that left a graph while split over tp, such as logits or a KV cache.

It has the dense shape, enters the next graph still split, and gathers when other code reads it. Outside graphs, ranks
that share an element all hold its whole gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat.subclasses import make_wrapper
from tpcompile.distributed import Split, collectives, context
from tpcompile.distributed.fallbacks import KEEP_IT_WHOLE, Fallback, report
from tpcompile.tensors.backward import with_backward
from tpcompile.tensors.wrapper import Wrapper


@dataclass
class _Part:
    """What a split tensor shares with its aliases. Only a static cache's `local` is written to."""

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
        with context.reading():
            whole = collectives.join(self.local, self.split.cut, self.split.axis)
        if self.strides not in (None, whole.stride()):  # only a view needs the gaps of a slice too
            like = torch.empty_strided(whole.shape, self.strides or (), device="meta")
            whole = whole.new_empty_strided(whole.shape, (like if keep else like.clone()).stride()).copy_(whole)
        self.viewed = whole if keep else None
        return whole


def part_of(dense: Tensor, split: Split) -> Tensor:
    return collectives.take(dense, split.cut.dim, split.cut.ranges[split.axis.rank])


class SplitTensor(Wrapper):
    """`runtime.outputs` gives it its `run`."""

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
        return (part_of(self.part.dense(), self.sharding) if self.part.is_dense else self.part.local).contiguous()

    @property
    def sharding(self) -> Split:
        return self.part.split

    def full_tensor(self) -> Tensor:
        """Return the dense tensor. A differentiable collective: every tp rank must call it."""
        return with_backward(lambda t: t.part.dense().clone() if t.part.is_dense else t.part.dense(), lambda g: g, self)

    def for_kernel(self) -> Tensor:
        if context.current.call is not None and not self.part.is_dense:
            what = "Gathered a split activation, because a custom kernel reads it outside a graph."
            report(Fallback(what, KEEP_IT_WHOLE))
        return self.part.dense(keep=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return SplitTensor(self.local.clone(), self.sharding)

    def describe(self) -> str:
        return f"split on dim {self.sharding.cut.dim} over tp={self.sharding.axis.size}"

    def __tensor_flatten__(self) -> tuple[list[str], Split]:
        return ["local"], self.sharding

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], split: Split, size: Any, stride: Any) -> SplitTensor:
        return SplitTensor(inner["local"], split, size, stride)


def gives_copies(tensor: Tensor) -> bool:
    """Whether it is a split tensor that a write to its `local` would not reach."""
    return isinstance(tensor, SplitTensor) and (tensor.part.is_dense or not tensor.part.local.is_contiguous())


def wrap(local: Tensor, split: Split, order: Sequence[int] | None = None) -> Tensor:
    """Return a rank's part as a `SplitTensor`, whose dimensions lie in memory in `order`. Differentiable."""

    def forward(part: Tensor) -> Tensor:
        if order is None or list(order) == sorted(order):
            return SplitTensor(part.detach(), split)
        size = [split.cut.size if dim == split.cut.dim else size for dim, size in enumerate(part.shape)]
        strides = torch.empty_permuted(size, list(order), device="meta").stride()
        tensor = SplitTensor(part.detach(), split, size, strides)
        tensor.part.strides = strides
        return tensor

    def backward(grad: Tensor) -> Tensor:
        if isinstance(grad, SplitTensor) and grad.sharding == split:
            return grad.local
        return part_of(grad, split)

    return with_backward(forward, backward, local) if local.requires_grad else forward(local)


def unwrap(tensor: SplitTensor) -> Tensor:
    """Return this rank's part. Differentiable."""
    if not tensor.requires_grad:
        return tensor.local
    split = tensor.sharding
    return with_backward(lambda whole: whole.local.detach(), lambda grad: SplitTensor(grad, split), tensor)
