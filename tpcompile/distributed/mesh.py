"""Making a `DeviceMesh`, and what follows from one: its axes, its device and its sampler."""

import functools
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.data import DistributedSampler, IterableDataset

from tpcompile.compat.distributed import set_timeout, starting_groups, timeout_of
from tpcompile.distributed import job
from tpcompile.distributed.axes import ROLES, Axes, Axis
from tpcompile.distributed.hosts import Hosts

_ALIASES = {"dp_shard": "dp", "fsdp": "dp"}


def init_mesh(
    dp: int | None = None, tp: int | None = None, *, cp: int = 1, dp_replicate: int = 1, pp: int = 1,
    timeout: timedelta | None = None,
) -> DeviceMesh:  # fmt: skip
    """Start the process group, if need be, and return a `(dp, tp)` mesh over all its ranks.

    A size that is left out takes the remaining ranks; with neither, all ranks go to `tp`. The group uses NCCL and the
    GPU of the local rank where there are GPUs, else gloo. The ranks are those of torchrun, srun or mpirun. Without a
    launcher the mesh is 1×1.

    Args:
        cp: above 1, the mesh is `(dp, cp, tp)`: that many ranks share the tokens of one batch.
        dp_replicate: above 1, the mesh is `(dp_replicate, dp, tp)`: that many copies of the sharded model, each on
            neighbouring ranks, such as those of one node.
        pp: above 1, it is the mesh's first dimension: that many stages of a pipeline, which share one batch.
        timeout: bounds the wait in each collective. By default it is that of the process group, if you have started
            one, and else 10 minutes with GPUs and 30 without.
    """
    for name, size in (("dp", dp), ("tp", tp), ("cp", cp), ("dp_replicate", dp_replicate), ("pp", pp)):
        if (size is not None or name not in ("dp", "tp")) and (not isinstance(size, int) or size < 1):
            raise ValueError(f"init_mesh needs a positive integer for {name}, but got {name}={size!r}.")
    if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta()):
        raise ValueError(f"timeout must be a positive timedelta, such as timedelta(minutes=10), but is {timeout!r}.")
    world = job.size()
    left = world // pp // dp_replicate // cp
    dp = dp or max(1, left // (tp or world))
    tp = tp or max(1, left // dp)
    sizes = {"pp": pp, "dp_replicate": dp_replicate, "dp": dp, "cp": cp, "tp": tp}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name in ("dp", "tp")}
    if (ranks := pp * dp_replicate * dp * cp * tp) != world:
        raise ValueError(
            f"A mesh of {' × '.join(f'{name}={size}' for name, size in sizes.items())} needs {ranks} processes, but "
            f"this job has {world}. Start it with `torchrun --nproc-per-node {ranks}`, or choose sizes whose product "
            f"is {world}."
        )
    with starting_groups():
        if not dist.is_initialized():
            job.join(timeout)
        backend, names, shape = str(dist.get_backend_config()), tuple(sizes), tuple(sizes.values())
        # With an override an axis of all ranks gets a group of its own too. So the user's collectives on the default
        # group cannot pair with ours, and NCCL prints the axis's name when it aborts.
        is_real = "nccl" in backend or "gloo" in backend
        own: dict[int | str, Any] = dict.fromkeys(names if is_real else (), backend)
        device = "cuda" if "nccl" in backend else "cpu"
        mesh = init_device_mesh(device, shape, mesh_dim_names=names, backend_override=own)
    for group in mesh.get_all_groups() if is_real else ():  # torch gives new groups its own default
        set_timeout(timeout or timeout_of(dist.group.WORLD), group)
    # The first rank may host the store, so it must not finish before the others have what they need from there.
    Hosts(axes_of(mesh).storage).any(False)
    return mesh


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
        known = _ALIASES.get(name, name)
        if known not in ROLES or known in axes:
            raise ValueError(
                f"The mesh dimension {name!r} of size {mesh.size(dim)} has no role among {tuple(names)}. Use at most "
                "one dimension named 'tp', one named 'dp', 'dp_shard' or 'fsdp', one named 'cp', one named "
                "'pp' and one named 'dp_replicate', as in mesh['dp', 'tp']."
            )
        axes[known] = axis_of(known, mesh.get_group(dim))
    if axes.keys() >= {"dp", "cp"}:
        if mesh.size() != dist.get_world_size():
            raise ValueError("dp and cp together need a mesh of all ranks, which must all start their common group.")
        dims = [list(map(_ALIASES.get, names, names)).index(name) for name in ("dp", "cp")]
        ranks = mesh.mesh.movedim(dims, [-2, -1]).reshape(-1, axes["dp"].size * axes["cp"].size).tolist()
        group = _own_group(tuple(map(tuple, ranks)), mesh.get_group(dims[1]))
        axes["cp"] = replace(axes["cp"], with_dp=axis_of("dp", group))
    return Axes(*axes.values())


@functools.cache
def _own_group(ranks: tuple[tuple[int, ...], ...], like: dist.ProcessGroup) -> Any:
    """Start a group for each of these tuples, with the backends and the time-out of `like`, and return this rank's."""
    groups, backend = list(map(list, ranks)), str(dist.get_backend_config(like))
    with starting_groups():
        return dist.new_subgroups_by_enumeration(groups, timeout_of(like), backend, group_desc="mesh_dp_cp")[0]


def sampler(
    dataset: Any, mesh: DeviceMesh, *, shuffle: bool = True, seed: int = 0, drop_last: bool = False
) -> DistributedSampler[int]:
    """Return the `DistributedSampler` for this rank. Call its `set_epoch` before each epoch, for a new order.

    Every rank gets equally many samples, as it must: a few are repeated or, with `drop_last`, left out.
    """
    axes = axes_of(mesh)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"sampler needs a dataset with a length and indices, but got {type(dataset).__name__}. Split a stream "
            f"yourself: this rank takes part {axes.data.rank} of {axes.data.size}."
        )
    return DistributedSampler(dataset, axes.data.size, axes.data.rank, shuffle, seed, drop_last)


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())


@torch.compiler.assume_constant_result
def _lacks_bf16(device: torch.device) -> str:
    """Return the name of a GPU that can only emulate bf16, as those before Ampere do. Empty for any other device."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) >= (8, 0):
        return ""
    return torch.cuda.get_device_name(device)


def require_float8(device: torch.device) -> None:
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 9)):
        raise ValueError(
            f"float8=True needs products in e4m3, which this GPU ({torch.cuda.get_device_name(device)}) lacks: it "
            "needs NVIDIA's compute capability 8.9, as from the L40S and the H100 on. Leave float8 out."
        )


def has_grouped_float8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def require_native(dtype: torch.dtype | None, device: torch.device, what: str) -> None:
    """Refuse bf16 on a GPU without it. Inductor would not compile it, and cuBLAS has no bf16 product with fp32 sums."""
    if dtype == torch.bfloat16 and (name := _lacks_bf16(device)):
        raise ValueError(
            f"{what} is bfloat16, which this GPU ({name}) lacks: it needs compute capability 8.0, as from the A100 on. "
            "Keep the weights in float32, and use param_dtype=torch.float16 with a GradScaler."
        )
