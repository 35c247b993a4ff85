"""A bounds check of an index that the ranks divide. Else only the rank with a bad part raises, and the others wait."""

import torch
from torch import Tensor

from tpcompile.compat.dispatch import assert_async


@torch.library.custom_op("tpcompile::checked_index", mutates_args=())
def _checked_index(index: Tensor, size: int) -> Tensor:
    """Return a copy for the reader to depend on, because Inductor would move a bare assert behind a collective."""
    assert_async(((index >= 0) & (index < size)).all(), f"An index is out of bounds: it is not in [0, {size}).")
    return index.clone(memory_format=torch.contiguous_format)


_checked_index.register_fake(lambda index, size: index.new_empty(index.shape))
checked_index = torch.ops.tpcompile.checked_index.default
