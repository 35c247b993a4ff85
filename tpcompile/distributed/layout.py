"""Who holds which elements of a tensor. Plain data: no process group, no device."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tpcompile.distributed.axes import Axes, Axis, Immutable

Ranges = tuple[tuple[int, int], ...]
#: Shares of `_WIDE` or more come in multiples of `_GRAIN`, which leaves ranks at most 3% apart.
_GRAIN, _WIDE = 8, 256


class Pattern(enum.StrEnum):
    MLP = "MLP"
    ATTENTION = "attention"
    EXPERTS = "experts"
    VOCABULARY = "vocabulary"
    LORA = "LoRA"
    #: A linear that no later product ends. Its result is gathered at once.
    LONE = "lone linear"


def even_widths(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def aligned_widths(total: int, parts: int) -> list[int]:
    """Return nearly equal widths. Wide ones are multiples of 8, all but the last, as a GPU's fast products need."""
    if total // parts < _WIDE:
        return even_widths(total, parts)
    *widths, last = (_GRAIN * count for count in even_widths(total // _GRAIN, parts))
    return [*widths, last + total % _GRAIN]


def experts_to_a_rank(experts: int, ranks: int) -> int:
    """Return how many whole experts each rank stores. The last ranks' may be padding."""
    return -(-experts // ranks)


def ranges_of(mask: np.ndarray) -> Ranges:
    """Return the runs of true values in a vector."""
    bordered = np.concatenate([[False], mask, [False]])
    edges = np.flatnonzero(bordered[1:] != bordered[:-1]).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def length(ranges: Iterable[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in ranges)


@dataclass(frozen=True)
class Cut(Immutable):
    """How one dimension is sharded: the ranges that each tp rank holds, in increasing order.

    Ranges may be uneven, several to a rank, or shared. Of the ranks that share an element, the lowest is its
    *primary* owner: the one that counts it in sums.
    """

    dim: int
    size: int
    ranges: tuple[Ranges, ...]

    @classmethod
    def from_mask(cls, dim: int, mask: np.ndarray) -> Cut:
        return cls(dim, mask.shape[1], tuple(ranges_of(row) for row in mask))

    @classmethod
    def from_widths(cls, dim: int, size: int, widths: Sequence[int]) -> Cut:
        """Give each rank one range. What lies beyond `size` belongs to nobody."""
        edges = [min(edge, size) for edge in itertools.accumulate(widths, initial=0)]
        return cls(dim, size, tuple(((a, b),) if a < b else () for a, b in itertools.pairwise(edges)))

    @classmethod
    def even(cls, dim: int, size: int, ranks: int) -> Cut:
        return cls.from_widths(dim, size, aligned_widths(size, ranks))

    @cached_property
    def mask(self) -> np.ndarray:
        """`[ranks, size]`, true where the rank holds the element."""
        mask = np.zeros((len(self.ranges), self.size), dtype=bool)
        for row, ranges in zip(mask, self.ranges, strict=True):
            for start, stop in ranges:
                row[start:stop] = True
        return mask

    @cached_property
    def primary(self) -> np.ndarray:
        return self.mask & (self.mask.cumsum(0) == 1)

    @cached_property
    def widths(self) -> tuple[int, ...]:
        return tuple(length(ranges) for ranges in self.ranges)

    @cached_property
    def is_shared(self) -> bool:
        return sum(self.widths) > self.size

    @cached_property
    def is_consecutive(self) -> bool:
        """Whether the ranks' parts, laid end to end in rank order, are the dense dimension."""
        return not self.is_shared and self.ranges == Cut.from_widths(self.dim, self.size, self.widths).ranges

    def local(self, rank: int, wanted: np.ndarray) -> Ranges:
        """Return where the dense elements marked in `wanted` lie in this rank's part."""
        return ranges_of(wanted[self.mask[rank]])

    @cached_property
    def sources(self) -> tuple[tuple[int, int, int], ...]:
        """`(rank, start, stop)` in the ranks' parts, which laid end to end are the dense dimension."""
        runs = sorted(
            (start, stop, rank) for rank, primary in enumerate(self.primary) for start, stop in ranges_of(primary)
        )
        offsets = self.mask.cumsum(1) - 1
        return tuple((rank, int(offsets[rank, a]), int(offsets[rank, a]) + b - a) for a, b, rank in runs)


@dataclass(frozen=True, init=False)
class VocabLayout(Immutable):
    """How many columns of the vocabulary each rank holds, in rank order.

    Columns from `size` on are padding. `size` defaults to the sum of the widths.
    """

    widths: tuple[int, ...]
    size: int

    def __init__(self, widths: Sequence[int], size: int | None = None) -> None:
        if not widths or any(not isinstance(width, int) or width < 1 for width in widths):
            raise ValueError(f"VocabLayout needs one positive integer width per rank, but got widths={list(widths)}.")
        size = sum(widths) if size is None else size
        if not isinstance(size, int) or not 0 < size <= sum(widths):
            raise ValueError(
                f"VocabLayout size={size} must be an integer from 1 to {sum(widths)}, the sum of widths={list(widths)}."
            )
        object.__setattr__(self, "widths", tuple(widths))
        object.__setattr__(self, "size", size)

    @classmethod
    def even(cls, size: int, ranks: int, multiple_of: int = 1) -> VocabLayout:
        """Make nearly equal widths or, with `multiple_of`, equal ones that are padded up to a multiple of it."""
        if multiple_of == 1 and size >= ranks:
            return cls(even_widths(size, ranks), size)
        return cls([math.ceil(size / ranks / multiple_of) * multiple_of] * ranks, size)

    def cut(self, dim: int) -> Cut:
        return Cut.from_widths(dim, self.size, self.widths)


@dataclass(frozen=True)
class Split(Immutable):
    """How an activation is split, between graphs."""

    cut: Cut
    axis: Axis
    #: Whether the cut dimension is a vocabulary.
    vocabulary: bool = False

    def along(self, dim: int) -> Split:
        return self if dim == self.cut.dim else replace(self, cut=replace(self.cut, dim=dim))


@dataclass(frozen=True)
class Layout(Immutable):
    """How a parameter is stored: `cut` gives each tp rank a slice, which is flattened and sharded evenly over dp."""

    shape: tuple[int, ...]
    axes: Axes
    cut: Cut | None = None
    #: With a padded vocabulary, the rows of each rank's slice, padding included. The cut is then on dimension 0.
    padded: tuple[int, ...] | None = None
    #: What the plan took this parameter to be part of.
    pattern: Pattern | None = None
    #: Whether the plan has yet to see this parameter.
    provisional: bool = False
    #: Whether each piece is whole experts, the indices of dimension 0. The last ranks' may be padding.
    by_experts: bool = False
    #: For a weight in float8, the shape of a block that shares a scale. It is all one, unless it came from a file.
    scale_block: tuple[int, ...] | None = None
    #: The pp rank that stores it. The pieces of the other stages are empty.
    stage: int = 0

    @property
    def is_here(self) -> bool:
        return self.stage == self.axes.pp.rank

    def slice_shape(self, padding: bool = True) -> tuple[int, ...]:
        if self.cut is None:
            return self.shape
        widths = self.padded if padding and self.padded else self.cut.widths
        return (*self.shape[: self.cut.dim], widths[self.axes.tp.rank], *self.shape[self.cut.dim + 1 :])

    def at(self, tp: int, dp: int = 0) -> Layout:
        """Return it as a rank of its own stage in this replica has it."""
        return replace(self, axes=Axes(replace(self.axes.tp, rank=tp), replace(self.axes.dp, rank=dp)), stage=0)

    def in_blocks(self, size: int) -> Layout | None:
        """Return the layout of one number for every `size` elements of a row, if no block would be cut."""
        cut, last = self.cut, len(self.shape) - 1
        edges = [edge for own in cut.ranges for each in own for edge in each] if cut and cut.dim == last else []
        if last < 0 or any(edge % size for edge in (*edges, self.shape[last])) or (edges and self.padded):
            return None
        if cut and edges:
            cut = Cut(
                last, cut.size // size, tuple(tuple((a // size, b // size) for a, b in own) for own in cut.ranges)
            )
        return replace(self, shape=(*self.shape[:last], self.shape[last] // size), cut=cut)

    @cached_property
    def piece_numel(self) -> int:
        if not self.is_here:
            return 0
        return math.prod(self.own_shape) if self.by_experts else -(-math.prod(self.slice_shape()) // self.axes.dp.size)

    @cached_property
    def own_shape(self) -> tuple[int, ...]:
        """The shape of a piece that is whole experts."""
        return (experts_to_a_rank(self.shape[0], self.axes.dp.size), *self.slice_shape()[1:])

    @cached_property
    def own_block(self) -> tuple[int, ...]:
        """The block that shares a scale in the tp slice. Where the cut divides the weight's blocks, it is smaller."""
        assert self.scale_block is not None
        block, cut = list(self.scale_block), self.cut
        if cut is not None and block[cut.dim] < cut.size:
            edges = (edge for own in cut.ranges for each in own for edge in each if edge < cut.size)
            block[cut.dim] = math.gcd(block[cut.dim], *edges)
        return tuple(map(min, block, self.slice_shape()))

    @cached_property
    def scales_shape(self) -> tuple[int, ...]:
        return tuple(-(-size // step) for size, step in zip(self.slice_shape(), self.own_block, strict=True))

    @cached_property
    def span(self) -> tuple[int, int]:
        """The part of the flattened slice that this rank's piece holds. The rest of the piece is padding."""
        real = math.prod(self.slice_shape(padding=False))
        start = self.axes.dp.rank * self.piece_numel
        return min(start, real), min(start + self.piece_numel, real)


_named: dict[str, Any] = {}


def name_of(value: Any) -> str:
    """Return a string that stands for `value` in an op's arguments. It spells it out, so compile caches stay right."""
    name = repr(value)
    _named.setdefault(name, value)
    return name


def named(name: str) -> Any:
    return _named[name]
