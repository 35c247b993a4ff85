"""Between a dense tensor and the flat piece of it that one rank stores."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcompile.compat.dispatch import chunk_cat
from tpcompile.distributed import Axes, Cut, Layout, collectives, identifiers, named


def flat_slice(dense: Tensor, layout: Layout) -> Tensor:
    if layout.cut is not None:
        dense = collectives.take(dense, layout.cut.dim, layout.cut.ranges[layout.axes.tp.rank])
    return dense.reshape(-1)


def _as_rows(vector: Tensor, ranks: int, width: int) -> Tensor:
    missing = ranks * width - vector.numel()
    return (F.pad(vector, (0, missing)) if missing else vector).view(ranks, width)


def padded_rows(flat: Tensor, layout: Layout) -> Tensor:
    """Return a flattened tp slice as `[dp, piece]`."""
    return _as_rows(flat, layout.axes.dp.size, layout.piece_numel)


def piece_of(dense: Tensor, layout: Layout) -> Tensor:
    """Return this rank's piece, in memory of its own."""
    start, stop = layout.span
    piece = dense.new_zeros(layout.piece_numel)
    piece[: stop - start] = flat_slice(dense, layout)[start:stop]
    return piece


def packed_rows(vectors: Sequence[Tensor], ranks: int, dtype: torch.dtype) -> Tensor:
    """Pack vectors side by side into `[ranks, n]` of `dtype`, with one piece of each for each rank."""
    vectors = [vector for vector in vectors if vector.numel()]
    widths = [-(-vector.numel() // ranks) for vector in vectors]
    main = max(vectors, key=Tensor.numel)
    rows = main.new_empty(ranks, sum(widths), dtype=dtype)
    # One kernel pads, joins and casts vectors of one dtype. The others, such as norms' under autocast, follow.
    alike = [vector if vector.dtype == main.dtype else main.new_empty(vector.shape) for vector in vectors]
    chunk_cat(alike, 0, ranks, out=rows)
    for vector, start, width in zip(vectors, itertools.accumulate(widths, initial=0), widths, strict=False):
        if vector.dtype != main.dtype:
            rows.narrow(1, start, width).copy_(_as_rows(vector, ranks, width))
    return rows


def summed_in(stored: torch.dtype, reduce_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a weight's gradient is averaged. A wider or complex one keeps its own."""
    return reduce_dtype if stored in (torch.float32, torch.bfloat16, torch.float16) else stored


def averaged(rows: Tensor, axes: Axes, key: str) -> Tensor:
    """Return the mean of one weight's gradient over the data axes, at once.

    From `[dp, piece]` that is this rank's piece, and from a single row the whole.
    """
    dtype, name = summed_in(rows.dtype, torch.float32), identifiers.name_in(key)
    mean = torch.cat([rows, identifiers.as_bits((key,), len(rows), dtype, rows.device).view(len(rows), -1)], 1)
    for axis in axes.averaging:
        if len(mean) > 1:
            mean = collectives.start_average_scatter([mean], axis, name)()[None]
        else:
            mean = collectives.start_average(mean, axis, name)()
        identifiers.Checks(axis, at_once=True).averaged(mean[0], (key,))
    return mean[0, : rows.shape[1]].to(rows.dtype)


def whole_mean(grad: Tensor, axes: Axes, name: str) -> Tensor:
    return averaged(grad.reshape(1, -1), axes, name).view(grad.shape)


def averaged_piece_of(dense: Tensor, layout: Layout, key: str) -> Tensor:
    """Return this rank's piece of the mean of a dense gradient that is equal on peers."""
    if not (layout.axes.averaging and layout.is_here):
        return piece_of(dense, layout)
    return averaged(padded_rows(flat_slice(dense, layout), layout), layout.axes, key)


def agreed_piece_of(dense: Tensor, layout: Layout, device: torch.device) -> Tensor:
    """Return `piece_of` a tensor that may differ between ranks, as noise does. Replicas get the same values."""
    axes, cut = layout.axes, layout.cut
    if cut is not None and cut.is_shared:
        dense = collectives.broadcast(dense.to(device), axes.tp)
    piece = piece_of(dense, layout).to(device)
    return collectives.broadcast(piece, *([axes.tp] if cut is None else []), *axes.replicas)


@functools.cache
def _primary(cut: Cut, rank: int, device: torch.device) -> Tensor | bool:
    """Return which of its indices a rank counts: all, none, or those marked."""
    primary = cut.primary[rank][cut.mask[rank]]
    return torch.tensor(primary, device=device) if primary.any() and not primary.all() else bool(primary.all())


def counted(piece: Tensor, layout: Layout) -> Tensor | None:
    """Return the elements of the piece that this rank counts in a sum over the mesh, if there are any."""
    (start, stop), cut, rank = layout.span, layout.cut, layout.axes.tp.rank
    primary = rank == 0 if cut is None else not cut.is_shared or _primary(cut, rank, piece.device)
    if primary is False or start == stop:
        return None
    real = piece if stop - start == layout.piece_numel else piece[: stop - start]
    if primary is True:
        return real
    assert cut is not None
    index = torch.arange(start, stop, device=piece.device) // math.prod(layout.shape[cut.dim + 1 :]) % len(primary)
    return torch.where(primary[index], real, 0)


# An op of its own, so that Dynamo spends one fake call on each use of a weight.
@torch.library.custom_op("tpcompile::dense_of", mutates_args=())
def dense_of(piece: Tensor, layout_name: str, key: str) -> Tensor:
    """Return the dense tensor: one all-gather over dp, then one over tp, and a broadcast from its stage."""
    layout: Layout = named(layout_name)
    dense = _dense_on_stage(piece, layout, key) if layout.is_here else piece.new_empty(layout.shape)
    return collectives.broadcast(dense, layout.axes.pp, source=layout.stage)


def _dense_on_stage(piece: Tensor, layout: Layout, key: str) -> Tensor:
    if (axis := layout.axes.dp).size > 1:
        sent = torch.cat([identifiers.as_bytes((key,), piece.device), collectives.bytes_of(piece)])
        rows = collectives.start_gather(
            [sent], [sent.new_empty(axis.size, len(sent))], axis, identifiers.name_in(key)
        )()
        identifiers.Checks(axis, at_once=True).gathered(rows[:, : identifiers.BYTES], (key,))
        piece = rows[:, identifiers.BYTES :].view(piece.dtype).reshape(-1)
    return dense_of_slice(piece, layout)


def dense_of_slice(flat: Tensor, layout: Layout) -> Tensor:
    """Return the dense tensor in memory of its own, from a flattened tp slice that may be padded."""
    shape = layout.slice_shape(padding=False)
    part = flat[: math.prod(shape)].view(shape)
    if layout.cut is not None:
        return collectives.join(part, layout.cut, layout.axes.tp)
    return part.clone()


@dense_of.register_fake
def _(piece: Tensor, layout_name: str, key: str) -> Tensor:
    return piece.new_empty(named(layout_name).shape)
