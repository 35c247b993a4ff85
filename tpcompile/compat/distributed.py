"""Process groups, functional collectives and distributed checkpoints."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch import _weights_only_unpickler
from torch.distributed import distributed_c10d as c10d
from torch.distributed.checkpoint import StorageWriter, _nested_dict, filesystem, state_dict_saver

#: The collectives that AOTAutograd and Inductor can trace. They take a group's name.
functional = torch.ops._c10d_functional
group_named: Any = c10d._resolve_process_group
store_of, store_of_world = c10d._get_process_group_store, c10d._get_default_store
#: torch 2.14 has the first name, and deprecates the second.
set_timeout = getattr(dist, "set_timeout", None) or c10d._set_pg_timeout
#: Where a checkpoint's item lies in its file.
StorageInfo = filesystem._StorageInfo
#: From nested dicts to a checkpoint's flat keys with their paths, and back.
flattened, unflattened = _nested_dict.flatten_state_dict, _nested_dict.unflatten_state_dict


def start_all_gather(output: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup) -> dist.Work:
    return group._allgather_base(output, part)


def start_all_gathers(outputs: list[torch.Tensor], parts: list[torch.Tensor], group: Any) -> dist.Work:
    """Start several all-gathers as one launch."""
    start = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
    return start(outputs, parts, c10d.AllgatherOptions())


def start_averaging_scatters(outputs: list[torch.Tensor], wholes: list[torch.Tensor], group: Any) -> dist.Work:
    """Start several reduce-scatters to the mean as one launch."""
    options = c10d.ReduceScatterOptions()
    options.reduceOp = dist.ReduceOp.AVG  # type: ignore[assignment]
    start = getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
    return start(outputs, wholes, options)


def timeout_of_world(device: torch.device) -> timedelta | None:
    """Return the default group's time-out, or `None` for a backend without one, such as torch's fake one."""
    backend = c10d._get_default_group()._get_backend(device)
    return backend.options._timeout if backend.name().startswith(("gloo", "nccl")) else None


def save_alone(state: dict[str, Any], writer: StorageWriter) -> None:
    """Do `dcp.save(no_dist=True)` without its warning, which a thread cannot silence for itself alone."""
    state_dict_saver._save_state_dict(state, writer, no_dist=True)


def safe_globals() -> dict[str, Any]:
    """Return what `torch.load` lets a pickle name under `weights_only=True`, with the user's additions."""
    return _weights_only_unpickler._get_allowed_globals() | _weights_only_unpickler._get_user_allowed_globals()
