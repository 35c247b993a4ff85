"""Between a dense tensor and the flat piece of it that one rank stores."""

from __future__ import annotations

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcompile import collectives
from tpcompile.layout import Axes, Cut, Layout, named
from tpcompile.sharded import identifiers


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


def over_replicas(piece: Tensor, axes: Axes, names: identifiers.Names) -> Tensor:
    """From a mean over dp to the mean over both data axes. With `names`, it ends with their identifier."""
    if names:
        identifiers.check_averaged(piece, names, axes.dp)
    mean = collectives.mean_over(piece, axes.dp_replicate)
    if names:
        identifiers.check_averaged(mean, names, axes.dp_replicate)
    return mean


def averaged(rows: Tensor, layout: Layout, name: str) -> Tensor:
    """This rank's piece of the mean, over the data axes, of a weight's gradient that is given as `[dp, piece]`."""
    sent = torch.cat([rows, identifiers.as_bits((name,), len(rows), rows.dtype, rows.device)], 1)
    mean = over_replicas(collectives.start_average_scatter(sent, layout.axes.dp)(), layout.axes, (name,))
    return mean[: layout.piece_numel]


def averaged_piece_of(dense: Tensor, layout: Layout, name: str) -> Tensor:
    """The same for a dense gradient that is equal on tp peers."""
    if not layout.axes.data:
        return piece_of(dense, layout)
    return averaged(padded_rows(_flat_slice(dense, layout), layout), layout, name)


def agreed_piece_of(dense: Tensor, layout: Layout, device: torch.device) -> Tensor:
    """`piece_of` a tensor that may differ between ranks, as noise does. Replicas of an element get the same value."""
    axes, cut = layout.axes, layout.cut
    if cut is not None and cut.is_shared:
        dense = collectives.broadcast(dense.to(device), axes.tp)
    piece = piece_of(dense, layout).to(device)
    return collectives.broadcast(piece, *([axes.tp] if cut is None else []), axes.dp_replicate)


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
def dense_of(piece: Tensor, layout_name: str, name: str) -> Tensor:
    """The dense tensor: one all-gather over dp, then one over tp."""
    layout: Layout = named(layout_name)
    shape, axis = layout.slice_shape(padding=False), layout.axes.dp
    if axis.size > 1:
        sent = torch.cat([identifiers.as_bytes((name,), piece.device), piece.contiguous().view(torch.uint8)])
        collectives.require_same_size(sent, axis)
        rows = collectives.all_gather(sent, axis)
        identifiers.check_gathered(rows, (name,), axis)
        piece = rows[:, identifiers.BYTES :].view(piece.dtype).reshape(-1)
    part = piece[: math.prod(shape)].view(shape)
    if layout.cut is not None:
        return collectives.join(part, layout.cut, layout.axes.tp)
    return part.clone()


@dense_of.register_fake
def _(piece: Tensor, layout_name: str, name: str) -> Tensor:
    return piece.new_empty(named(layout_name).shape)
