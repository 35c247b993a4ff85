"""The first rank of a job, alone: torch's fake process group, whose collectives send nothing."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

_OVERRIDES = torch.library.Library("_c10d_functional", "IMPL")


def start(ranks: int, device: str) -> None:
    """An all-gather repeats this rank's part, a reduce-scatter keeps it, and an all-to-all returns what was sent.

    torch 2.11 leaves the last two's results unwritten, and a GPU multiplies zeros and NaN faster than real values.
    """
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)

    def scattered(whole: Tensor, op: str, size: int, group: Any) -> Tensor:
        return whole.chunk(size)[0].clone()

    _OVERRIDES.impl("reduce_scatter_tensor", scattered, device.upper())
    _OVERRIDES.impl("all_to_all_single", lambda sent, *options: sent.clone(), device.upper())
    unwritten, unexchanged = dist.ProcessGroup._reduce_scatter_base, dist.ProcessGroup.alltoall_base

    def scatter(group: dist.ProcessGroup, part: Tensor, whole: Tensor, *options: Any) -> Any:
        part.copy_(whole.chunk(group.size())[0])
        return unwritten(group, part, whole, *options)

    def exchange(group: dist.ProcessGroup, received: Tensor, sent: Tensor, *options: Any) -> Any:
        received.copy_(sent)
        return unexchanged(group, received, sent, *options)

    dist.ProcessGroup._reduce_scatter_base, dist.ProcessGroup.alltoall_base = scatter, exchange
