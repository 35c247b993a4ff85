"""Joining the job that a launcher has started, and leaving it."""

import atexit
import functools
import os
import re
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tpcompile.distributed import waiting
from tpcompile.distributed.links import meet

#: By device type. Beside NCCL, gloo carries the user's own tensors on the host.
BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}
#: NCCL's own default. With gloo beside it, torch would take gloo's 30 minutes for both.
_GPU_TIMEOUT = timedelta(minutes=10)
#: What launchers call torchrun's `WORLD_SIZE`, `RANK` and `LOCAL_RANK`. Inside Slurm, mpirun's processes have both.
_LAUNCHERS = {
    "mpirun": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "mpiexec": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    "srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
}


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(_variables()["WORLD_SIZE"])


def is_launched() -> bool:
    """Whether torchrun, srun or mpirun has started this process as a rank."""
    return "RANK" in _variables()


def _variables() -> dict[str, str]:
    """Return the variables that torchrun would have set, as far as another launcher gives them."""
    if "WORLD_SIZE" in os.environ:
        return dict(os.environ)
    for launcher, names in _LAUNCHERS.items():
        if all(name in os.environ for name in names) and int(os.environ[names[0]]) > 1:
            ranks = dict(zip(("WORLD_SIZE", "RANK", "LOCAL_RANK"), map(os.environ.__getitem__, names), strict=True))
            found = (_address_of_srun() if launcher == "srun" else {}) | dict(os.environ) | ranks
            if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in found]:
                raise ValueError(
                    f"{launcher} has started {ranks['WORLD_SIZE']} processes, which need {' and '.join(missing)} to "
                    "find the first one. Export those or, if each process is a job of its own, WORLD_SIZE=1."
                )
            return found
    return {"WORLD_SIZE": "1"}


def _address_of_srun() -> dict[str, str]:
    """Return the first node of a list such as `gpu[07-09,12],spare`, and a port that follows from the job's step."""
    if not (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        return {}
    step = 101 * int(os.environ.get("SLURM_JOB_ID", 0)) + int(os.environ.get("SLURM_STEP_ID", 0))
    first = re.sub(r"\[(\d+).*?\]", r"\1", nodes).partition(",")[0]
    return {"MASTER_ADDR": first, "MASTER_PORT": str(20000 + step % 10000)}


def join(timeout: timedelta | None) -> None:
    """Start the default process group."""
    backend, variables = BACKENDS["cuda" if torch.cuda.is_available() else "cpu"], _variables()
    if torch.cuda.is_available():
        torch.cuda.set_device(_gpu_of(int(variables.get("LOCAL_RANK", 0))))
    timeout = timeout or (_GPU_TIMEOUT if torch.cuda.is_available() else dist.default_pg_timeout)
    if int(variables["WORLD_SIZE"]) == 1:
        store, rank, ranks = dist.HashStore(), 0, 1
    else:
        os.environ.update(variables)  # accelerate and transformers read them too
        store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
    dist.init_process_group(backend, None, timeout, ranks, rank, meet(store, rank, ranks, timeout))
    atexit.register(_leave)


def _gpu_of(local_rank: int) -> int:
    if torch.cuda.device_count() == 1 and not dist.is_torchelastic_launched():  # as with `srun --gpus-per-task=1`
        return 0
    if local_rank >= torch.cuda.device_count():
        raise ValueError(
            f"Local rank {local_rank} has no GPU: this machine has {torch.cuda.device_count()}. Start one process "
            "per GPU, or hide the GPUs with CUDA_VISIBLE_DEVICES= to run on gloo."
        )
    return local_rank


def _leave() -> None:
    """Destroying NCCL's groups waits for the other ranks. After an exception the launcher must see this one die.

    A call of `sys.exit(1)` leaves no trace here, so the links close first. Ranks that still need this one then raise.
    """
    for _, ledger in waiting.watched.values():
        ledger.close()
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def ranks_of_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or min(dist.get_world_size(), torch.cuda.device_count() or 2**20))


def memory_of_rank(device: torch.device) -> int:
    """Return the bytes that this rank's tensors could take: what others leave of its GPU, or its share of RAM."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return _ram() // ranks_of_node()


@functools.cache
def _ram(proc: Path = Path("/proc/self/cgroup"), groups: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the machine's RAM, or the limit of a container or a Slurm job if that is less."""
    found = re.search("^0::/(.*)", proc.read_text(), re.MULTILINE) if proc.exists() else None
    own = Path(found[1] if found else "")
    files = (groups / group / "memory.max" for group in (own, *own.parents))
    limits = [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])
