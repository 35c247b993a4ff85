"""Generated cuts and layouts."""

import numpy as np
from hypothesis import strategies as st

from tpcompile.distributed.axes import Axes, Axis
from tpcompile.distributed.layout import Cut, Layout


def random_cut(random, dim, size, ranks, shared):
    """Uneven, with several ranges to a rank. Each rank holds something."""
    mask = np.arange(ranks)[:, None] == random.permutation(
        np.r_[np.arange(ranks), random.integers(ranks, size=size - ranks)]
    )
    return Cut.from_mask(dim, mask | (random.random(mask.shape) < 0.3 * shared))


@st.composite
def layouts(draw):
    """One tensor's layout on each rank of a mesh."""
    tp, dp = draw(st.integers(1, 3)), draw(st.integers(1, 5))
    shape, cut = tuple(draw(st.lists(st.integers(3, 6), max_size=3))), None
    if shape and tp > 1 and draw(st.booleans()):
        dim = draw(st.integers(0, len(shape) - 1))
        cut = random_cut(np.random.default_rng(draw(st.integers(0, 999))), dim, shape[dim], tp, draw(st.booleans()))
    return [Layout(shape, Axes(Axis("tp", tp, t), Axis("dp", dp, d)), cut) for t in range(tp) for d in range(dp)]
