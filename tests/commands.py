"""Starting scripts as their users do."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist

ROOT = Path(__file__).parent.parent
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


def run(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400, env=os.environ | environment)


def as_under_torchrun():
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "OMP_NUM_THREADS": "1"}
    return mock.patch.dict(os.environ, names | {"MASTER_ADDR": "127.0.0.1"})
