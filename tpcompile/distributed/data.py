"""Giving tp peers the same samples, and data ranks different ones."""

from __future__ import annotations

from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DistributedSampler, IterableDataset

from tpcompile.distributed.mesh import axes_of


def sampler(
    dataset: Any, mesh: DeviceMesh, *, shuffle: bool = True, seed: int = 0, drop_last: bool = False
) -> DistributedSampler[int]:
    """The `DistributedSampler` for this rank. Call its `set_epoch` before each epoch, for a new order.

    Every rank gets equally many samples, as it must: a few are repeated or, with `drop_last`, left out.
    """
    axes = axes_of(mesh)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"sampler needs a dataset with a length and indices, but got {type(dataset).__name__}. Split a stream "
            f"yourself: this rank takes part {axes.data_rank} of {axes.data_size}."
        )
    return DistributedSampler(dataset, axes.data_size, axes.data_rank, shuffle, seed, drop_last)
