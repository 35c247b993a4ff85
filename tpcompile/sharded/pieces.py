"""Between a dense tensor and the flat piece of it that one rank stores."""

from __future__ import annotations

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcompile import collectives
from tpcompile.layout import Cut, Layout, named


def _flat_slice(dense: Tensor, layout: Layout) -> Tensor:
    if layout.cut is not None:
        dense = collectives.take(dense, layout.cut.dim, layout.cut.ranges[layout.axes.tp.rank])
    return dense.reshape(-1)


def padded_rows(flat: Tensor, layout: Layout) -> Tensor:
    """A flattened tp slice as `[dp, piece]`."""
    missing = layout.axes.dp.size * layout.piece_numel - flat.numel()
    return (F.pad(flat, (0, missing)) if missing else flat).view(layout.axes.dp.size, layout.piece_numel)


def piece_of(dense: Tensor, layout: Layout) -> Tensor:
    """This rank's piece, in memory of its own."""
    start, stop = layout.span
    piece = dense.new_zeros(layout.piece_numel)
    piece[: stop - start] = _flat_slice(dense, layout)[start:stop]
    return piece


def averaged(rows: Tensor, layout: Layout) -> Tensor:
    """This rank's piece of the mean, over the data axes, of a tp slice that is given as `[dp, piece]`."""
    return collectives.mean_over(collectives.start_average_scatter(rows, layout.axes.dp)(), layout.axes.dp_replicate)


def averaged_piece_of(dense: Tensor, layout: Layout) -> Tensor:
    """The same for a dense tensor that is equal on tp peers."""
    if not layout.axes.data:
        return piece_of(dense, layout)
    return averaged(padded_rows(_flat_slice(dense, layout), layout), layout)


@functools.cache
def _primary(cut: Cut, rank: int, device: torch.device) -> Tensor:
    return torch.tensor(cut.primary[rank][cut.mask[rank]], device=device)


def counted(piece: Tensor, layout: Layout) -> Tensor:
    """The elements of the piece that this rank counts in a sum over tp and dp."""
    (start, stop), cut, rank = layout.span, layout.cut, layout.axes.tp.rank
    real = piece[: stop - start]
    if cut is None:
        return real if rank == 0 else real[:0]
    if not cut.is_shared:
        return real
    primary = _primary(cut, rank, piece.device)
    index = torch.arange(start, stop, device=piece.device) // math.prod(layout.shape[cut.dim + 1 :]) % len(primary)
    return torch.where(primary[index], real, 0)


# An op of its own, so that Dynamo spends one fake call on each use of a weight.
@torch.library.custom_op("tpcompile::dense_of", mutates_args=())
def dense_of(piece: Tensor, layout_name: str) -> Tensor:
    """The dense tensor: one all-gather over dp, then one over tp."""
    layout: Layout = named(layout_name)
    shape = layout.slice_shape(padding=False)
    collectives.require_same_size(piece, layout.axes.dp)
    part = collectives.all_gather(piece, layout.axes.dp).reshape(-1)[: math.prod(shape)].view(shape)
    if layout.cut is not None:
        return collectives.join(part, layout.cut, layout.axes.tp)
    return part.clone()


@dense_of.register_fake
def _(piece: Tensor, layout_name: str) -> Tensor:
    return piece.new_empty(named(layout_name).shape)
