"""Ops that capture writes in terms of others, so that the rules need to know few spellings.

Each function returns the op's result, or `NotImplemented` to keep the op.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpcompile.capture import convolutions
from tpcompile.compat.dispatch import OpOverload, callers_autocast, without_modes
from tpcompile.ops.grouped import grouped_product

aten = torch.ops.aten

#: Composite ops that only rearrange, cast or rename. Torch's own definitions of these are taken apart.
_TAKEN_APART = {
    "to", "type_as", "contiguous", "view_as", "reshape_as", "expand_as", "broadcast_to", "flatten", "unflatten",
    "ravel", "narrow", "chunk", "tensor_split", "movedim", "moveaxis", "swapaxes", "swapdims", "numpy_T", "mT", "mH",
    "matrix_H", "adjoint", "tile", "concat", "concatenate", "hstack", "vstack", "repeat_interleave", "tensordot",
    "inner", "outer", "multiply", "divide", "true_divide", "subtract", "negative", "absolute", "clip", "conv1d",
    "conv2d", "conv3d", "dropout_", "detach_copy", "lift_fresh_copy", "resolve_conj", "resolve_neg",
}  # fmt: skip


def _split(tensor: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    parts, start = [], 0
    for size in sizes:
        parts.append(aten.slice.Tensor(tensor, dim, start, start + size))
        start = start + size
    return parts


def _split_evenly(tensor: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    total = tensor.shape[dim]
    count = max(1, int((total + size - 1) // size))
    return _split(tensor, [size] * (count - 1) + [total - size * (count - 1)], dim)


def _select(tensor: Tensor, dim: int, index: int) -> Any:
    size = tensor.shape[dim]
    if not isinstance(size, int) or not isinstance(index, int) or not -size <= index < size:
        return NotImplemented
    return aten.slice.Tensor(tensor, dim, index % size, index % size + 1).squeeze(dim)


def _known_number(tensor: Tensor) -> Any:
    """Return the one element of a tensor that the graph itself has made from a number. Else `None`."""
    constant = getattr(tensor, "constant", None)
    if constant is None or constant.numel() != 1:
        return None
    with without_modes():
        return constant.item()


def _to_copy(tensor: Tensor, *, dtype: torch.dtype | None = None, device: Any = None, **options: Any) -> Any:
    """Make a known number on the device. Copying it there, as a sliding-window cache does, makes the host wait."""
    if (
        device in (None, tensor.device)
        or dtype not in (None, tensor.dtype)
        or (number := _known_number(tensor)) is None
    ):
        return NotImplemented
    return aten.full.default(tensor.shape, number, dtype=tensor.dtype, device=device)


def _index(tensor: Tensor, indices: Sequence[Any]) -> Any:
    """Write `x[..., [k], :]` as a slice."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, index = given[0]
    position = _known_number(index)
    if len(given) > 1 or position is None or index.shape != (1,) or index.dtype != torch.int64:
        return NotImplemented
    if not -tensor.shape[dim] <= position < tensor.shape[dim]:  # it must raise when it runs
        return NotImplemented
    return tensor.select(dim, position).unsqueeze(dim).clone()


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Drop the empty vector from which a cache starts, as `cat` itself does. Its dtype still counts."""
    kept = [t for t in tensors if not (t.ndim == 1 and isinstance(t.shape[0], int) and t.shape[0] == 0)]
    if not kept or len(kept) == len(tensors):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, (t.dtype for t in tensors))
    return torch.cat([t.to(dtype) for t in kept], dim)


def _glu(tensor: Tensor, dim: int = -1) -> Tensor:
    value, gate = tensor.chunk(2, dim)
    return value * gate.sigmoid()


def _new_filled(fill: float | None) -> Callable[..., Any]:
    """Write `x.new_zeros(...)` and the like as `full`, which does not read `x`."""

    def new(like: Tensor, size: Sequence[int], value: float | None = fill, **options: Any) -> Any:
        if options.get("pin_memory") or (options.get("layout") or like.layout) != torch.strided:
            return NotImplemented
        dtype, device = options.get("dtype") or like.dtype, options.get("device") or like.device
        return aten.full.default(size, value, dtype=dtype, device=device)

    return new


def _dropout(tensor: Tensor, p: float, train: bool) -> Any:
    return NotImplemented if train and p else tensor


def _baddbmm(addend: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = left @ right if alpha == 1 else (left @ right) * alpha
    return product if beta == 0 else product + (addend if beta == 1 else addend * beta)


def _addmm(addend: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    return NotImplemented if beta == alpha == 1 else _baddbmm(addend, left, right, beta=beta, alpha=alpha)


def _embedding(table: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False) -> Any:
    """Drop `sparse=True`, because the pieces of a gradient are dense."""
    return aten.embedding.default(table, ids, padding, by_frequency) if sparse else NotImplemented


def _grouped(
    rows: Tensor, stack: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Any:
    """Write the experts' products as one op. Autocast passes over them, which would leave most of the work in fp32."""
    if (rows.ndim, stack.ndim) != (2, 3) or offs is None or bias is not None or out_dtype not in (None, rows.dtype):
        return NotImplemented
    if rows.dtype != stack.dtype or rows.shape[1] != stack.shape[1] or offs.shape != stack.shape[:1]:
        return NotImplemented  # it must raise
    dtype = rows.dtype if rows.dtype == torch.float64 else callers_autocast(rows.device.type) or rows.dtype
    return grouped_product(rows.to(dtype), stack.to(dtype), offs).to(rows.dtype)


_TABLE: dict[OpOverload, Callable[..., Any]] = {
    # Local tensors may have other strides than dense ones, so a view must be free to copy.
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.alias.default: lambda tensor: tensor.reshape(tensor.shape),
    aten.t.default: lambda tensor: tensor.transpose(0, -1),
    aten.split.Tensor: _split_evenly,
    aten.split.sizes: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: lambda tensor, dim=0: [tensor.select(dim, index) for index in range(tensor.shape[dim])],
    aten.select.int: _select,
    aten._to_copy.default: _to_copy,
    aten.index.Tensor: _index,
    aten.cat.default: _cat,
    aten.stack.default: lambda tensors, dim=0: torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim),
    aten.glu.default: _glu,
    aten.new_zeros.default: _new_filled(0),
    aten.new_empty.default: _new_filled(0),
    aten.new_ones.default: _new_filled(1),
    aten.new_full.default: _new_filled(None),
    aten.dropout.default: _dropout,
    aten.dropout_.default: lambda x, p, train: x.copy_(aten.dropout.default(x, p, train)) if train and p else x,
    aten.baddbmm.default: _baddbmm,
    aten.addmm.default: _addmm,
    aten.embedding.default: _embedding,
    aten.convolution.default: convolutions.convolution,
    aten.group_norm.default: convolutions.group_norm,
    aten.batch_norm.default: convolutions.batch_norm,
    aten.im2col.default: convolutions.im2col,
}
#: Ops that are private, or that exist only once their library is imported.
_BY_NAME = {"aten::_grouped_mm": _grouped, "transformers::grouped_mm_fallback": _grouped}


def decompose(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (function := _TABLE.get(op) or _BY_NAME.get(op.name())) is not None:
        return function(*args, **kwargs)
    if op.namespace == "aten" and op.overloadpacket.__name__ in _TAKEN_APART:
        return op.decompose(*args, **kwargs)
    return NotImplemented
