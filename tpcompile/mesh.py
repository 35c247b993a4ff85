"""Starting the process group, and reading a `DeviceMesh`."""

from __future__ import annotations

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tpcompile.layout import Axes, Axis

_ROLES = {"tp": "tp", "dp": "dp", "dp_shard": "dp", "fsdp": "dp"}


def init_mesh(dp: int | None = None, tp: int | None = None, *, timeout: timedelta | None = None) -> DeviceMesh:
    """Start the process group, if need be, and return a `(dp, tp)` mesh over all its ranks.

    A size that is left out takes the remaining ranks; with neither, all ranks go to `tp`. The group uses NCCL and the
    GPU of `LOCAL_RANK` where there are GPUs, else gloo. Without a launcher the mesh is 1×1. `timeout` bounds the wait
    in each collective.
    """
    for name, size in (("dp", dp), ("tp", tp)):
        if size is not None and (not isinstance(size, int) or size < 1):
            raise ValueError(f"init_mesh needs a positive integer for {name}, but got {name}={size!r}.")
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    dp = dp or max(1, world // (tp or world))
    tp = tp or max(1, world // dp)
    if dp * tp != world:
        raise ValueError(
            f"A mesh of dp={dp} × tp={tp} needs {dp * tp} processes, but this job has {world}. "
            f"Start it with `torchrun --nproc-per-node {dp * tp}`, or choose sizes whose product is {world}."
        )
    if not dist.is_initialized():
        _start_process_group(timeout)
    device = "cuda" if "nccl" in dist.get_backend() else "cpu"
    mesh = init_device_mesh(device, (dp, tp), mesh_dim_names=("dp", "tp"))
    if timeout is not None:
        for group in mesh.get_all_groups():
            dist.distributed_c10d._set_pg_timeout(timeout, group)
    return mesh


def _start_process_group(timeout: timedelta | None) -> None:
    backend, device = "gloo", None
    if torch.cuda.is_available():
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if local_rank >= torch.cuda.device_count():
            raise ValueError(
                f"Local rank {local_rank} has no GPU: this machine has {torch.cuda.device_count()}. Start one process "
                "per GPU, or hide the GPUs with CUDA_VISIBLE_DEVICES= to run on gloo."
            )
        backend, device = "nccl", torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend, timeout=timeout, device_id=device)
    else:
        dist.init_process_group(
            backend, timeout=timeout, device_id=device, store=dist.HashStore(), rank=0, world_size=1
        )
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def axis_of(name: str, group: dist.ProcessGroup | None) -> Axis:
    if group is None or group.size() == 1:
        return Axis(name)
    return Axis(name, group.size(), group.rank(), group.group_name)


def axes_of(mesh: DeviceMesh) -> Axes:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, such as tpcompile.init_mesh() returns, but is {mesh!r}.")
    names = mesh.mesh_dim_names or {1: ("tp",), 2: ("dp", "tp")}.get(mesh.ndim)
    if names is None:
        raise ValueError(f"An unnamed mesh must be (tp,) or (dp, tp), but this one has the shape {tuple(mesh.shape)}.")
    if mesh.get_coordinate() is None:
        raise ValueError(f"Rank {dist.get_rank()} is not part of {mesh}. Pass each rank a mesh that holds it.")
    axes: dict[str, Axis] = {}
    for dim, name in enumerate(names):
        if mesh.size(dim) == 1:
            continue
        role = _ROLES.get(name)
        if role is None or role in axes:
            raise ValueError(
                f"The mesh dimension {name!r} of size {mesh.size(dim)} has no role among {tuple(names)}. Use at most "
                "one dimension named 'tp' and one named 'dp', 'dp_shard' or 'fsdp', as in mesh['dp', 'tp']."
            )
        axes[role] = axis_of(role, mesh.get_group(dim))
    return Axes(**axes)


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())
