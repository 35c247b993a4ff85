"""Buffers that forward changes, such as BatchNorm's statistics, behave as under DDP.

Each data rank updates them from its own batch, and all take the first one's before the next call. One on which no
result depends, such as a count of routed tokens, stays each rank's own.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from tpcompile.compat.modules import is_persistent
from tpcompile.distributed import Axes, collectives, turns


def kept_in_step(model: nn.Module, changed: set[str] | None) -> list[Tensor]:
    """Return the changed buffers but for non-persistent ones. Those are caches, which may follow a rank's length."""
    if changed is not None and not changed:
        return []
    return [
        buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(path, recurse=False)
        if is_persistent(module, name.rpartition(".")[2]) and (changed is None or name in changed)
    ]


def take_first_ranks(buffers: Sequence[Tensor], axes: Axes) -> None:
    """Give every data rank the first one's values, with one broadcast for each dtype and data axis."""
    if buffers and axes.data:
        turns.take("takes the first rank's buffers")
    stored = [buffer.data for buffer in buffers]  # an earlier forward may have saved a buffer, and must see no write
    firsts = collectives.in_buckets(stored, lambda flat: collectives.broadcast(flat, *axes.data)) if axes.data else ()
    for buffer, first in zip(stored, firsts, strict=False):
        buffer.copy_(first)
