"""Process groups and functional collectives."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch.distributed import distributed_c10d as c10d
from torch.distributed.checkpoint import StorageWriter, state_dict_saver

#: The collectives that AOTAutograd and Inductor can trace. They take a group's name.
functional = torch.ops._c10d_functional
group_named: Any = c10d._resolve_process_group
store_of, store_of_world = c10d._get_process_group_store, c10d._get_default_store
#: torch 2.14 has the first name of each pair, and deprecates the second.
set_timeout = getattr(dist, "set_timeout", None) or c10d._set_pg_timeout
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def start_all_gather(output: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup) -> dist.Work:
    return group._allgather_base(output, part)


def timeout_of_world(device: torch.device) -> timedelta | None:
    """Return the default group's time-out, or `None` for a backend without one, such as torch's fake one."""
    backend = c10d._get_default_group()._get_backend(device)
    return backend.options._timeout if backend.name().startswith(("gloo", "nccl")) else None


def save_alone(state: dict[str, Any], writer: StorageWriter) -> None:
    """Do `dcp.save(no_dist=True)` without its warning, which a thread cannot silence for itself alone."""
    state_dict_saver._save_state_dict(state, writer, no_dist=True)
