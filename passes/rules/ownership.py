"""Marks whose channels are the tp ranks, true where the rank holds the element.

A rank's local tensor is the dense one with each dimension narrowed to the indices that it holds, in increasing order.
"""

from collections.abc import Sequence

import numpy as np

from tpcompile.distributed import Cut
from tpcompile.passes.ir.facts import Size
from tpcompile.passes.rules.marks import Marks


def everywhere(ranks: int, shape: Sequence[Size]) -> Marks:
    return Marks(np.ones((ranks, *(1,) * len(shape)), dtype=bool), (1,) * len(shape), tuple(shape))


def of_cut(cut: Cut, shape: Sequence[Size]) -> Marks:
    return Marks.along(cut.dim, cut.mask, [cut.size if dim == cut.dim else size for dim, size in enumerate(shape)])


def held(owners: Marks, dim: int) -> np.ndarray:
    """Return which of a dimension's marks each rank holds, as `[ranks, n]`."""
    return np.asarray(owners.array.any(tuple(axis for axis in range(1, owners.array.ndim) if axis != dim + 1)))


def local_shape(owners: Marks, rank: int) -> list[Size]:
    sizes = list(owners.shape)
    for dim in owners.dims:
        mine = held(owners, dim)[rank]
        sizes[dim] = sizes[dim] // len(mine) * int(mine.sum())
    return sizes


def leaves_no_rank_empty(owners: Marks) -> bool:
    return all(mine.any() for dim in owners.dims for mine in held(owners, dim))


def is_boxes(owners: Marks) -> bool:
    """Whether some rank holds each element, and what each rank holds is a tensor."""
    counts = owners.array.reshape(len(owners.array), -1).sum(1)
    boxes = np.prod([held(owners, dim).sum(1) for dim in owners.dims] or [np.ones_like(counts)], axis=0)
    return bool(owners.array.any(0).all() and (counts == boxes).all())


def has_shared_part(owners: Marks) -> bool:
    return bool((owners.array.sum(0) > 1).any())


def has_idle_rank(owners: Marks) -> bool:
    return not owners.array.reshape(len(owners.array), -1).any(1).all()


def as_cut(owners: Marks) -> Cut | None:
    """Return the same ownership as a cut of one dimension of fixed size, if it is one."""
    if len(owners.dims) != 1 or (spread := owners.spread(owners.dims[0])) is None:
        return None
    return Cut.from_mask(owners.dims[0], held(spread, owners.dims[0]))
