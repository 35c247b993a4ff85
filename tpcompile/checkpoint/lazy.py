"""Tensors that are computed only when read, and only in the part that is read.

transformers and PEFT load and save these in place of real ones. So their own code renames, casts, stacks and ties the
weights, and ours only moves the parts that a rank needs.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat import dispatch
from tpcompile.compat.dispatch import OpOverload, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from tpcompile.compat.subclasses import NO_TORCH_FUNCTION, over_one_element

aten = torch.ops.aten
#: A box of a tensor: one slice for each dimension, with a start and a stop.
Index = tuple[slice, ...]
Read = Callable[[Index], Tensor]
#: What a lazy tensor keeps in its `__dict__`.
ATTRIBUTES = ("first_read", "in_parts", "origin", "memory", "view_in", "is_weight")


@dataclass
class _Memory:
    """What a lazy tensor shares with its views."""

    #: Their storage, of one element, by which libraries see which tensors are tied.
    cell: Tensor
    read_all: Callable[[], Tensor]
    #: The real values, once an op has written to them.
    written: Tensor | None = None


class Lazy(Tensor):
    """A tensor whose values `read` gives. A write to it, or to a view of it, makes it whole."""

    #: It gives the values from before any write.
    first_read: Read
    #: Whether reading a part costs less than reading all.
    in_parts: bool
    #: What it was made of, as long as ops have only cast it. One with `unsqueezed` and `joined` outlasts those too.
    origin: Any
    memory: _Memory
    #: It returns this view of the memory's values.
    view_in: Callable[[Tensor], Tensor]
    #: Whether users' code may hold it. Only its views and casts are lazy then, and other ops read it at once.
    is_weight = False
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, read: Read, in_parts: bool = True, origin: Any = None,
        base: "Lazy | None" = None, device: torch.device | str = "cpu",
    ) -> "Lazy":  # fmt: skip
        """With a `base` it is a view of that, and its maker sets `view_in`."""
        self, cell = over_one_element(cls, shape, dtype, base.memory.cell if base is not None else None, device)
        self.first_read, self.in_parts, self.origin, self.view_in = read, in_parts, origin, lambda values: values
        self.memory = base.memory if base is not None else _Memory(cell, functools.partial(read, everything(shape)))
        return self

    def settled(self) -> Tensor:
        """Return the real tensor if it has been written to, and else itself."""
        return self if self.memory.written is None else self.view_in(self.memory.written)

    def read(self, index: Index) -> Tensor:
        return self.first_read(index) if self.memory.written is None else self.settled()[index]

    def whole(self) -> Tensor:
        return self.read(everything(self.shape)).contiguous()

    def made_whole(self) -> Tensor:
        """Read all its memory for good, and return the real tensor."""
        if self.memory.written is None:
            self.memory.written = self.memory.read_all().clone(memory_format=torch.contiguous_format)
        return self.settled()

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.made_whole().numpy(force=force)  # which may be written to

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._like_itself(weight(self) if self.memory.written is None else self.settled().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_itself(self.whole()).__reduce_ex__(protocol)

    def _like_itself(self, values: Tensor) -> Tensor:
        return torch.nn.Parameter(values, self.requires_grad) if isinstance(self, torch.nn.Parameter) else values

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, other := of(value.detach()))  # type: ignore[attr-defined]
        vars(self).update(vars(other))
        if self.is_weight and not isinstance(value, Lazy):
            self.memory.written = value.detach()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Lazy({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if written := tree_leaves(dispatch.written_arguments(op, args, kwargs)):
            tree_map_only(Lazy, Lazy.made_whole, written)
            result = _run(op, *tree_map_only(Lazy, Lazy.settled, (args, kwargs)))
            return written[0] if isinstance(result, Tensor) else result
        operands = [x for x in tree_leaves(args) if isinstance(x, Lazy)]
        is_weight = any(x.is_weight for x in operands)
        is_cast = op is aten._to_copy.default and str(kwargs.get("device")) != "meta"
        if not op.is_view and ((is_weight and not is_cast) or any(x.memory.written is not None for x in operands)):
            return _run(op, args, kwargs)
        if op not in _IN_PARTS or (result := _IN_PARTS[op](*args, **kwargs)) is None:
            result = _deferred_whole(op, args, kwargs)
        for each in tree_leaves(result) if is_weight else ():
            each.is_weight = True
        for at, view in enumerate(tree_leaves(result)) if op.is_view else ():
            view.view_in = functools.partial(_view_again, args[0].view_in, op, args[1:], kwargs, at)
        return result


def _run(op: OpOverload, args: Any, kwargs: Any) -> Any:
    return op(*real(args), **real(kwargs))


def _view_again(
    outer: Callable[[Tensor], Tensor], op: OpOverload, args: Any, kwargs: Any, at: int, values: Tensor
) -> Any:
    viewing = aten.reshape.default if op is aten.view.default else op  # a lazy tensor's strides allow any view
    return tree_leaves(viewing(outer(values), *args, **kwargs))[at]


def everything(shape: Sequence[int]) -> Index:
    return tuple(slice(0, size) for size in shape)


def of(tensor: Tensor) -> Lazy:
    if isinstance(tensor, Lazy):
        return tensor
    return Lazy(tensor.shape, tensor.dtype, tensor.__getitem__, device=tensor.device)


def weight(source: Lazy) -> Lazy:
    """Return a tensor for users' code that has the values of `source`, and a memory of its own."""
    read = source.first_read if source.memory.written is None else source.settled().__getitem__
    origin = source.origin if source.memory.written is None else None
    result = Lazy(source.shape, source.dtype, read, source.in_parts, origin, device=source.device)
    result.is_weight = True
    return result


def real(values: Any) -> Any:
    return tree_map_only(Lazy, Lazy.whole, values)


def _deferred_whole(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Put off an op that needs its whole operands. One whose result's shape depends on their values runs now."""
    operands = tree_map_only(Lazy, _copy, (args, kwargs))  # a later write to one must not show
    run = functools.partial(_run, op, *operands)
    given, options = tree_map_only(Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), operands)
    try:
        blanks, structure = tree_flatten(op(*given, **options))
    except RuntimeError:
        return run()
    if not all(isinstance(blank, Tensor) and blank.is_meta for blank in blanks):
        return run()

    def result(at: int, blank: Tensor) -> Lazy:
        base = args[0] if op.is_view else None
        return Lazy(blank.shape, blank.dtype, lambda index: tree_leaves(run())[at][index], False, base=base)

    return tree_unflatten(list(itertools.starmap(result, enumerate(blanks))), structure)


def _view(x: Lazy, shape: Sequence[int], read: Read) -> Lazy:
    return Lazy(shape, x.dtype, read, x.in_parts, base=x)


def _changed(values: Sequence[Any], dim: int, *new: Any) -> tuple[Any, ...]:
    return (*values[:dim], *new, *values[dim + 1 :])


def _alias(x: Lazy) -> Lazy:
    return Lazy(x.shape, x.dtype, x.first_read, x.in_parts, x.origin, x)


def _copy(x: Lazy, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any) -> Lazy | None:
    if device is not None and device.type != "cpu" and not x.is_weight:
        return None
    read, dtype, claimed = x.first_read, dtype or x.dtype, device or x.device
    return Lazy(x.shape, dtype, lambda index: read(index).to(device, dtype), x.in_parts, x.origin, device=claimed)


def _permute(x: Lazy, dims: Sequence[int]) -> Lazy:
    read, dims = x.first_read, [dim % x.ndim for dim in dims]
    back = [dims.index(dim) for dim in range(x.ndim)]
    return _view(x, [x.shape[dim] for dim in dims], lambda index: read(tuple(index[at] for at in back)).permute(dims))


def _transpose(x: Lazy, first: int, second: int) -> Lazy:
    dims = list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(x, dims)


def _slice(x: Lazy, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Lazy | None:
    read, dim, taken = x.first_read, dim % x.ndim, range(x.shape[dim])[start:stop]

    def read_part(index: Index) -> Tensor:
        return read(_changed(index, dim, slice(taken.start + index[dim].start, taken.start + index[dim].stop)))

    return _view(x, _changed(x.shape, dim, len(taken)), read_part) if step == 1 else None


def _split(x: Lazy, sizes: int | Sequence[int], dim: int = 0) -> list[Lazy | None]:
    ends = range(0, x.shape[dim] + sizes, sizes) if isinstance(sizes, int) else [0, *itertools.accumulate(sizes)]
    return [_slice(x, dim, start, stop) for start, stop in itertools.pairwise(ends)]


def _select(x: Lazy, dim: int, at: int) -> Lazy:
    read, dim, at = x.first_read, dim % x.ndim, at % x.shape[dim]
    return _view(
        x, _changed(x.shape, dim), lambda index: read((*index[:dim], slice(at, at + 1), *index[dim:])).squeeze(dim)
    )


def _unsqueeze(x: Lazy, dim: int) -> Lazy:
    read, dim = x.first_read, dim % (x.ndim + 1)
    view = _view(x, (*x.shape[:dim], 1, *x.shape[dim:]), lambda index: read(_changed(index, dim)).unsqueeze(dim))
    view.origin = x.origin.unsqueezed(dim) if hasattr(x.origin, "unsqueezed") else None
    return view


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Lazy | None:
    parts = list(map(of, tensors))
    first, dim = parts[0], dim % parts[0].ndim
    if len({(part.dtype, _changed(part.shape, dim)) for part in parts}) > 1:
        return None
    ends = [0, *itertools.accumulate(part.shape[dim] for part in parts)]

    def read(index: Index) -> Tensor:
        wanted, result = index[dim], torch.empty([span.stop - span.start for span in index], dtype=first.dtype)
        for part, (start, stop) in zip(parts, itertools.pairwise(ends), strict=True):
            if (low := max(start, wanted.start)) < (high := min(stop, wanted.stop)):
                values = part.first_read(_changed(index, dim, slice(low - start, high - start)))
                result.narrow(dim, low - wanted.start, high - low).copy_(values)
        return result

    origins = [part.origin for part in parts]
    origin = first.origin.joined(origins, dim) if all(hasattr(each, "joined") for each in origins) else None
    return Lazy(_changed(first.shape, dim, ends[-1]), first.dtype, read, all(part.in_parts for part in parts), origin)


#: The ops that read only a part of their operands for a part of their result. A rule may decline with `None`.
_IN_PARTS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.select.int: _select,
    aten.unbind.int: lambda x, dim=0: [_select(x, dim, at) for at in range(x.shape[dim])],
    aten.squeeze.dim: lambda x, dim: _select(x, dim, 0) if x.ndim and x.shape[dim] == 1 else _alias(x),
    aten.unsqueeze.default: _unsqueeze,
    aten.cat.default: _cat,
    aten.stack.default: lambda tensors, dim=0: _cat([_unsqueeze(of(each), dim) for each in tensors], dim),
}
