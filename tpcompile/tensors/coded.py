"""Weights in float8: a piece's *codes* with their scales, and the piece of a frozen weight that stores nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcompile.compat.dispatch import OpOverload, tree_leaves, tree_map_only, written_arguments
from tpcompile.compat.subclasses import make_wrapper
from tpcompile.distributed import Layout
from tpcompile.tensors import hosted
from tpcompile.tensors.wrapper import Args, Kwargs, Wrapper

#: The dtype of weights and activations.
CODE = torch.float8_e4m3fn


def widened(
    codes: Tensor, scales: Tensor, shape: Sequence[int], block: Sequence[int], dtype: torch.dtype, start: int = 0
) -> Tensor:
    """Return the values of flat codes, which begin at element `start` of a tensor with a scale for each block."""
    values, width = codes.to(dtype), shape[-1]
    if scales.numel() == 1:
        return values.mul_(scales.view(1))
    for dim, step in enumerate(block[:-1]):
        scales = scales.repeat_interleave(step, dim).narrow(dim, 0, shape[dim])
    (first, before), after = divmod(start, width), -(start + len(codes)) % width
    rows = (F.pad(values, (before, after)) if before or after else values).view(-1, width)
    scales = scales.flatten(0, -2)[first : first + len(rows)]  # rows beyond the tensor's are padding
    if width % block[-1]:
        rows[: len(scales)].mul_(scales.repeat_interleave(block[-1], 1)[:, :width])
    else:
        rows[: len(scales)].unflatten(1, (-1, block[-1])).mul_(scales[..., None])
    return rows.view(-1)[before : before + len(codes)]


@dataclass(frozen=True, eq=False)
class Codes:
    """A piece in 8 bits. A value is its code times its block's scale. Nothing writes to either."""

    piece: Tensor
    #: In fp32, for the whole tp slice, in the layout's `scales_shape`.
    scales: Tensor
    layout: Layout

    def values(self, dtype: torch.dtype) -> Tensor:
        layout, codes = self.layout, hosted.on_device(self.piece)
        return widened(codes, self.scales, layout.slice_shape(), layout.own_block, dtype, layout.span[0])


@dataclass(eq=False)
class Frozen:
    """What a `CodedTensor` shares with its views."""

    codes: Codes
    dtype: torch.dtype
    #: After a write, the piece's values. They stand until `ops.scaling` next looks at the weight.
    written: Tensor | None = None

    @property
    def is_offloaded(self) -> bool:
        return isinstance(self.codes.piece, hosted.HostTensor)

    def values(self) -> Tensor:
        return self.codes.values(self.dtype) if self.written is None else self.written

    def open(self, on_host: bool = False) -> None:
        """Give it values that can be written to."""
        if self.written is None:
            with torch.inference_mode(False):
                self.written = hosted.placed(self.values().clone(), on_host or self.is_offloaded)


class CodedTensor(Wrapper):
    """A frozen weight's piece, or a view of it. It claims the weight's dtype, and an op that reads it widens it."""

    frozen: Frozen

    @staticmethod
    def __new__(cls, frozen: Frozen, like: Tensor | None = None) -> CodedTensor:
        """`like` has a view's shape, strides and dtype."""
        piece = frozen.codes.piece
        like = torch.empty(len(piece), dtype=frozen.dtype, device="meta") if like is None else like
        self = make_wrapper(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=piece.device
        )
        self.frozen = frozen
        return self

    def within(self, values: Tensor) -> Tensor:
        return values.view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def full_tensor(self) -> Tensor:
        return self.within(self.frozen.values()).clone()

    def describe(self) -> str:
        return "stored in float8"

    def in_dtype(self, dtype: torch.dtype) -> Tensor:
        """Return a copy of a whole piece, with the same codes."""
        if self.frozen.written is not None:
            return self.frozen.written.to(dtype, copy=True)
        return CodedTensor(replace(self.frozen, dtype=dtype))

    @property
    def stored(self) -> Tensor:
        return self.frozen.codes.piece if self.frozen.written is None else self.frozen.written

    @property
    def scales(self) -> Tensor:
        return self.frozen.codes.scales

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Layout, torch.dtype]]:
        return ["stored", "scales"], (self.frozen.codes.layout, self.frozen.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], known: Any, size: Any, stride: Any) -> CodedTensor:
        stored, (layout, dtype) = inner["stored"], known
        return CodedTensor(
            Frozen(Codes(stored, inner["scales"], layout), dtype, None if stored.itemsize == 1 else stored)
        )


def _run(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    first = args[0]
    if op.is_view and isinstance(first, CodedTensor):
        blank = first.within(torch.empty(len(first.stored), dtype=first.frozen.dtype, device="meta"))
        return tree_map_only(Tensor, lambda like: CodedTensor(first.frozen, like), op(blank, *args[1:], **kwargs))
    if op is torch.ops.aten.clone.default and first.shape == first.stored.shape and first.dtype == first.frozen.dtype:
        return first.in_dtype(first.dtype)
    written = tree_leaves(written_arguments(op, args, kwargs))
    tree_map_only(CodedTensor, lambda each: each.frozen.open(), written)
    plain_args, plain_kwargs = tree_map_only(CodedTensor, plain, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    return written[0] if len(written) == 1 and isinstance(result, Tensor) else result


CodedTensor.run = _run


def plain(tensor: Tensor) -> Tensor:
    """Return any piece's values. Those of one in 8 bits are a copy, unless it has been opened."""
    return tensor.within(tensor.frozen.values()) if isinstance(tensor, CodedTensor) else tensor


def blank(layout: Layout, dtype: torch.dtype, device: torch.device, is_offloaded: bool) -> CodedTensor:
    codes = hosted.placed(torch.zeros(layout.piece_numel, dtype=CODE, device=device), is_offloaded)
    return CodedTensor(Frozen(Codes(codes, torch.ones(layout.scales_shape, device=device).float(), layout), dtype))
