"""Joining the job of a launcher, restarting it, dying, and waiting."""

import os
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from commands import run

import tpcompile
from tpcompile.distributed import job, links, waiting
from tpcompile.distributed.links import meet

SRUN = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_RANK": "9", "OMPI_COMM_WORLD_LOCAL_RANK": "3"}
NAMES = ("WORLD_SIZE", "RANK", "LOCAL_RANK", "MASTER_ADDR")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (SRUN | {"SLURM_STEP_NODELIST": "gpu[007-009,012],other"}, "8 5 1 gpu007"),
        (SRUN | {"SLURM_STEP_NODELIST": "a-3,b[1-2]"}, "8 5 1 a-3"),
        (SRUN | {"SLURM_STEP_NODELIST": "rack[2-3]n[4,6].ib"}, "8 5 1 rack2n4.ib"),
        (SRUN | {"SLURM_STEP_NODELIST": "n1", "MASTER_ADDR": "head"}, "8 5 1 head"),
        (SRUN | MPIRUN | {"SLURM_STEP_NODELIST": "n[2-9]", "MASTER_ADDR": "n1", "MASTER_PORT": "1"}, "16 9 3 n1"),
        (SRUN | dict(zip(NAMES, ("64", "41", "2", "head"), strict=True)), "64 41 2 head"),  # srun torchrun
        (SRUN | {"WORLD_SIZE": "1"}, "1"),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}, "1"),  # a batch script with no srun
    ],
)
def test_launchers_variables(given, expected):
    with mock.patch.dict(os.environ, given, clear=True):
        found = job._variables()
    assert " ".join(found[name] for name in NAMES if name in found) == expected


@pytest.mark.parametrize("given", [SRUN, MPIRUN, SRUN | MPIRUN | {"SLURM_STEP_NODELIST": "n[2-9]"}])
def test_tasks_that_cannot_find_each_other_are_refused(given):
    with mock.patch.dict(os.environ, given, clear=True), pytest.raises(ValueError, match=r"MASTER_ADDR.*WORLD_SIZE=1"):
        tpcompile.init_mesh(tp=1)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _tasks(script, count=2):
    """Start processes as srun does, and return how each has ended."""
    step = {"SLURM_STEP_NUM_TASKS": str(count), "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "OMP_NUM_THREADS": "1"}
    step["MASTER_PORT"] = str(_free_port())
    with ThreadPoolExecutor(count) as threads:
        ranks = map(str, range(count))
        return list(threads.map(lambda rank: run("-c", script, SLURM_PROCID=rank, SLURM_LOCALID=rank, **step), ranks))


WAITS = """
import sys, time, torch, tpcompile
from tpcompile.distributed import waiting
waiting._TICK_S = 0.1
mesh = tpcompile.init_mesh(dp=3)
model = tpcompile.parallelize(torch.nn.Linear(2, 2), mesh, backend="eager")
model(torch.ones(2))
print("compiled", file=sys.stderr)
time.sleep(3)
print("idled", file=sys.stderr)
torch.distributed.barrier()
if mesh.get_rank() == 1:
    time.sleep(6)
model(torch.ones(2))
"""


@pytest.mark.slow
def test_sruns_tasks_join_and_one_says_which_rank_it_waits_for():
    results = _tasks(WAITS, 3)
    assert [each.returncode for each in results] == [0] * 3, results
    idling, late = zip(*(each.stderr.partition("compiled")[2].split("idled") for each in results), strict=True)
    assert "has waited" not in "".join(idling)
    [line] = re.findall("tpcompile: .*", "".join(late))
    assert re.search(r"rank [02] has waited \d+ s on the dp axis, at <string>:14, where it starts a graph", line)
    assert line.endswith("These ranks have not come: 1. Rank 1 last stood still at <string>:13.")


@pytest.mark.parametrize(
    ("notes", "expected"),
    [
        ({0: 7, 2: 3, 3: 5, 4: 9}, "not come: 11-13. Rank 11 has not answered."),
        ({0: 7, 1: 7, 2: 7, 3: 7, 4: 8}, ""),
        ({0: 7, 1: 7, 2: 7, 3: 7, 4: 7}, "These ranks have started other collectives: 14."),
    ],
)
def test_what_a_waiting_rank_says(notes, expected):
    store = dist.HashStore()
    for rank, count in notes.items():
        store.set(str(rank), f'[{count}, {int(rank == 4)}, "train.py:1"]')
    first, second = (waiting._awaited([*range(10, 15)], store, waiting._Note(7, 0), True) for _ in range(2))
    assert first.endswith(expected) and bool(first) == bool(expected) and second == ""


def test_rank_that_goes_on_alone_does_not_take_the_silent_ones_for_late():
    assert waiting._awaited([0, 1], dist.HashStore(), waiting._Note(7), is_stuck=False) == ""


def test_rank_that_moves_on_takes_back_its_note():
    ledger, watcher = SimpleNamespace(count=3, checksum=0, rank=1, store=dist.HashStore()), waiting._Watcher()
    with mock.patch.multiple(waiting, watched={None: ("dp", ledger)}, collectives_started=lambda group: 0):
        for _ in range(waiting._WRITES + 1):
            watcher.tick()
        assert ledger.store.check(["waiting/1"])
        ledger.count += 1
        watcher.tick()
    assert not ledger.store.check(["waiting/1"])


@pytest.mark.parametrize(("rank", "absent"), [(0, "1-3"), (1, "0")])
def test_rank_that_waits_at_the_start_names_the_others(rank, absent, capsys):
    words = f"These of a group's 4 ranks have not come: {absent}"
    with mock.patch.object(links, "_PATIENCE_S", 0), pytest.raises(dist.DistStoreError, match=words):
        meet(dist.HashStore(), rank, 4, timedelta(seconds=0.5))
    assert capsys.readouterr().err.count(words) == 1


ENDS = """
import sys, time, tpcompile
from tpcompile.distributed import collectives, context, mesh
axis = mesh.axes_of(tpcompile.init_mesh(dp=3)).dp
time.sleep([0, 0.005, 1][axis.rank])
with context.changed("stage", context.Stage("runs backward")):
    collectives.announce("gather" + ":12345678" * 99, axis)
"""


@pytest.mark.slow
def test_hosts_may_finish_at_different_times_as_they_do_beside_gpus():
    results = _tasks(ENDS, 3)
    assert [each.returncode for each in results] == [0] * 3, results


EXITS = """
import torch.distributed as dist, tpcompile
tpcompile.init_mesh()
dist.destroy_process_group = lambda: print("destroying")
"""


@pytest.mark.slow
def test_rank_that_dies_of_an_exception_does_not_wait_for_the_others():
    assert [run("-c", EXITS + end).stdout for end in ("", "raise MemoryError")] == ["destroying\n", ""]


@pytest.mark.parametrize("came_before", [(0, 1, 2), (0, 1), (1,), ()])
@pytest.mark.parametrize("late", [0, 2])
def test_ranks_meet_in_a_fresh_part_of_a_store_that_a_dead_job_has_used(came_before, late):
    store = dist.HashStore()

    def attempt(ranks, seconds, late=None):
        def come(rank):
            time.sleep(0.2 * (rank == late))
            return meet(store, rank, 3, timedelta(seconds=seconds))

        with ThreadPoolExecutor(3) as threads:
            return [threads.submit(come, rank) for rank in ranks]

    for old in attempt(came_before, 60 if len(came_before) == 3 else 0.1):
        if len(came_before) == 3:
            old.result().set("address", "stale")
        else:
            assert "Not all ranks have met" in str(old.exception())
    parts = [each.result() for each in attempt(range(3), 60, late)]
    assert not parts[0].check(["address"]) and [part.add("one", 1) for part in parts] == [1, 2, 3]


@pytest.mark.parametrize(
    ("visible", "launcher", "expected"),
    [(8, {}, 3), (1, {}, 0), (2, {}, None), (1, {"TORCHELASTIC_RUN_ID": "a"}, None)],
)
def test_gpu_of_a_local_rank(visible, launcher, expected):
    with mock.patch.object(torch.cuda, "device_count", lambda: visible), mock.patch.dict(os.environ, launcher):
        if expected is not None:
            assert job._gpu_of(3) == expected
            return
        with pytest.raises(ValueError, match="Local rank 3 has no GPU"):
            job._gpu_of(3)
