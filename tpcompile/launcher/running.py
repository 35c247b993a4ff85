"""Starting the ranks, and running the script on each."""

import importlib.util
import math
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch

from tpcompile.distributed import job
from tpcompile.launcher.choosing import Launch, tell
from tpcompile.launcher.helping import helping_to_export
from tpcompile.launcher.taking_over import taken_over


@dataclass(frozen=True)
class Script:
    #: A path, or the name of a module.
    name: str
    is_module: bool
    arguments: Sequence[str]

    @staticmethod
    def found(name: str, is_module: bool, arguments: Sequence[str]) -> "Script":
        """Raise unless it exists. TRL's command stands for the script that it would start ranks of."""
        if name in ("trl", "trl.cli") and not Path(name).is_file() and arguments:
            name, is_module, arguments = f"trl.scripts.{arguments[0]}", True, arguments[1:]
        sys.path.insert(0, os.getcwd() if is_module else str(Path(name).resolve().parent))
        if is_module and not _is_module(name):
            raise ValueError(f"There is no module {name}.")
        if not is_module and not Path(name).is_file():
            raise ValueError(f"There is no file {name}. Name a Python script, or a module after -m.")
        return Script(name, is_module, arguments)

    def run(self) -> None:
        sys.argv = [self.name, *self.arguments]
        if self.is_module:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(self.name, run_name="__main__")


def _is_module(name: str) -> bool:
    """It imports no package, whose code may need the ranks."""
    first, *parts = name.split(".")
    spec = importlib.util.find_spec(first)
    for part in parts:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec is not None


def ranks_to_start(sizes: Mapping[str, int], ranks: int | None) -> int:
    """Return how many processes this one must start, or 0 if it is to be a rank itself."""
    if job.is_launched():
        if ranks not in (None, job.size()):
            raise ValueError(f"--ranks is {ranks}, but this process is one of a job of {job.size()}. Leave it out.")
        ranks = job.size()
    gpus, least = torch.cuda.device_count(), math.prod(sizes.values())
    ranks = ranks or (least if sizes.keys() >= {"dp", "tp"} else gpus or least)
    if ranks % least or (sizes.keys() >= {"dp", "tp"} and ranks != least):
        raise ValueError(f"{' × '.join(f'{name}={size}' for name, size in sizes.items())} does not fit {ranks} ranks.")
    if not job.is_launched() and 0 < gpus < ranks:
        raise ValueError(f"{ranks} ranks need as many GPUs, and this machine has {gpus}.")
    return 0 if job.is_launched() or ranks == 1 else ranks


def start(ranks: int, arguments: Sequence[str]) -> int:
    """Run `tpcompile` with these arguments on each of some local ranks, under torchrun. Return the exit status."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    try:
        run.run(run.parse_args([*local, f"--nproc-per-node={ranks}", "-m", "--", "tpcompile", *arguments]))
    except ChildFailedError as error:  # that rank has said why
        return max(1, error.get_first_failure()[1].exitcode)
    except SignalException as error:
        return 128 + error.sigval
    return 0


def run_on_rank(script: Script, sizes: Mapping[str, int], options: Mapping[str, Any], minutes: int | None) -> None:
    job.join(timedelta(minutes=minutes) if minutes else None)
    if not torch.cuda.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"  # without which the Trainer takes several CPU ranks for one
    if sizes and not sizes.keys() & {"dp", "tp"}:
        sizes = {**sizes, "tp": 1}
    launch = Launch(sizes, options)
    with taken_over(launch), helping_to_export(launch):
        script.run()
    if not launch.has_loop:
        tell("the script has made no trainer or accelerator, so there was nothing to take over")
