"""A rank's flat piece as a few boxes in dense coordinates, which is what checkpoints and weight files speak."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from tpcompile.distributed.layout import Layout, Ranges, ranges_of

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    offsets: Sizes
    sizes: Sizes
    #: Where its first element lies in the piece, and the strides there.
    start: int
    strides: Sizes

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(offset, offset + size) for offset, size in zip(self.offsets, self.sizes, strict=True))

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offsets), torch.Size(self.sizes))

    @property
    def stop(self) -> int:
        """Where its last element ends in the piece."""
        return self.start + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)) + 1

    def within(self, piece: Tensor, first: int = 0) -> Tensor:
        """Return its view of a piece, or of the part of one that starts at element `first`."""
        return piece.as_strided(self.sizes, self.strides, piece.storage_offset() + self.start - first)

    def cropped(self, index: tuple[slice, ...]) -> "Box | None":
        """Return the part of it that lies in a box of the dense tensor, if there is any."""
        spans = list(zip(self.index, index, strict=True))
        offsets = tuple(max(own.start, other.start) for own, other in spans)
        sizes = tuple(min(own.stop, other.stop) - low for (own, other), low in zip(spans, offsets, strict=True))
        skipped = sum((new - old) * step for new, old, step in zip(offsets, self.offsets, self.strides, strict=True))
        return Box(offsets, sizes, self.start + skipped, self.strides) if all(size > 0 for size in sizes) else None

    def index_in(self, outer: tuple[slice, ...]) -> tuple[slice, ...]:
        """Return its place in a box of the dense tensor that holds it."""
        return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(self.index, outer, strict=True))


def held(layout: Layout) -> list[Box]:
    """Return the boxes that this rank stores. Those that it writes are among them."""
    return _of(layout, primary=True) + _of(layout, primary=False)


def written(layout: Layout) -> list[Box]:
    """Return the boxes that this rank writes to files. Over the mesh they cover each element once."""
    return _of(layout, primary=True) if layout.axes.replicas.rank == 0 else []


@functools.lru_cache(maxsize=64)
def _of(layout: Layout, primary: bool) -> list[Box]:
    cut, rank = layout.cut, layout.axes.tp.rank
    if cut is None:
        return list(_boxes(layout, ())) if (rank == 0) == primary else []
    return list(_boxes(layout, ranges_of(cut.mask[rank] & (cut.primary[rank] == primary))))


def write_items(key: str, layout: Layout, dtype: torch.dtype) -> list[WriteItem]:
    return [
        WriteItem(
            MetadataIndex(key, box.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(box.chunk, TensorProperties(dtype), torch.Size(layout.shape)),
        )
        for box in written(layout)
    ]


def _boxes(layout: Layout, ranges: Ranges) -> Iterator[Box]:
    shape, cut = layout.slice_shape(), layout.cut
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))

    def box(local: Sizes, offsets: Sizes, sizes: Sizes) -> Box:
        return Box(offsets, sizes, sum(a * b for a, b in zip(local, strides, strict=True)) - layout.span[0], strides)

    for corner, sizes in _cover(shape, *layout.span):
        if cut is None:
            yield box(corner, corner, sizes)
        for start, stop in ranges:
            assert cut is not None
            dim, local = cut.dim, int(cut.mask[layout.axes.tp.rank, :start].sum())
            low, high = max(local, corner[dim]), min(local + stop - start, corner[dim] + sizes[dim])
            if low < high:
                changed = ((corner, low), (corner, start + low - local), (sizes, high - low))
                yield box(*((*values[:dim], new, *values[dim + 1 :]) for values, new in changed))


def _cover(shape: Sizes, start: int, stop: int) -> Iterator[tuple[Sizes, Sizes]]:
    """Give the corners and sizes of boxes that hold the elements `start:stop` of a flattened tensor."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    first, last = -(-start // row), stop // row
    partial = [(start, stop)] if first > last else [(start, first * row), (last * row, stop)]
    for low, high in partial:
        for corner, sizes in _cover(shape[1:], low % row, low % row + high - low):
            yield (low // row, *corner), (1, *sizes)
    if first < last:
        yield (first, *(0,) * len(shape[1:])), (last - first, *shape[1:])
