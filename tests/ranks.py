"""Real ranks, started once and reused. `ranks.run(function, (dp, tp))` calls `function(mesh)` on each."""

import faulthandler
import functools
import gc
import math
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import pytest

TIMEOUT_S = int(os.environ.get("TPCOMPILE_TEST_TIMEOUT", 420))
#: Of the tests that `make test-gpu` runs. All others stay on the CPU.
DEVICE = os.environ.get("TPCOMPILE_TEST_DEVICE", "cpu")
#: Theirs. On the CPU other tests cover Inductor.
BACKEND = "eager" if DEVICE == "cpu" else "inductor"
os.environ.setdefault("TPCOMPILE_VERIFY_PASSES", "1")  # also for the ranks, and for the scripts that tests start
os.environ.setdefault("TPCOMPILE_QUIET", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL reports each trainer that is made


def wide(cases, but):
    """Parameters that `make test` leaves to `make test-wide`, to stay short."""
    return [case if case in but else pytest.param(case, marks=pytest.mark.wide) for case in cases]


def wide_rows(*rows):
    """The same for rows of several parameters, all of which are left."""
    return [pytest.param(*row, marks=pytest.mark.wide) for row in rows]


def names_of(shape):
    names = ("pp", "dp_replicate", "dp", "cp", "tp") if len(shape) > 3 else ("dp_replicate", "dp", "tp")
    return names[-len(shape) :]


def _take_gpu(rank, world):
    """NCCL refuses two ranks on one GPU of a host. So ranks that share one pose as hosts, and talk over loopback."""
    import torch

    if world > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.backends.cudnn.allow_tf32 = False


@functools.cache
def _group(*ranks):
    import torch.distributed as dist

    return dist.new_group(list(ranks))


@functools.cache
def _mesh(device, shape):
    """Meshes share the groups of equal ranks, as even an idle gloo group wakes a thread 100 times a second."""
    import torch
    from torch.distributed import device_mesh

    with mock.patch.object(device_mesh, "new_group", lambda ranks, **options: _group(*ranks)):
        return device_mesh.DeviceMesh(
            device, torch.arange(math.prod(shape)).view(shape), mesh_dim_names=names_of(shape)
        )


def _serve(rank, world, device, store, pipe):
    import warnings

    import torch
    import torch.distributed as dist
    from torch._dynamo import guards

    faulthandler.enable()
    torch.set_num_threads(1)
    if device == "cuda":
        _take_gpu(rank, world)
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=TIMEOUT_S), world, rank)
    gc.set_threshold(100_000, 50, 100)  # tracing makes millions of objects, and collections took much of its time
    guards.profile_guard_manager = lambda *args: 0.0  # it flushes the CPU's caches after each trace, to log a time
    pipe.send((True, None))
    while job := pipe.recv():
        function, shape, args, kwargs = job
        try:
            mesh, result = _mesh(device, shape), None
            if rank < math.prod(shape):
                import tpcompile.distributed.turns

                torch.compiler.reset()
                tpcompile.distributed.turns._turns.clear()  # a test that ends in an error may leave the ranks parted
                torch.manual_seed(1000 + rank)
                with warnings.catch_warnings():
                    warnings.simplefilter("error", tpcompile.FallbackWarning)  # a test that expects one must catch it
                    result = function(mesh, *args, **kwargs)
            pipe.send((True, result))
        except BaseException:
            pipe.send((False, f"rank {rank}:\n{traceback.format_exc()}"))


# CPython maps 16 KiB for its frames whenever calls go deeper, and unmaps them when they return. Tracing does so
# thousands of times a second. One huge frame makes it map a megabyte, half of which is left for the calls below.
_serve.__code__ = _serve.__code__.replace(co_stacksize=2**16)


class Ranks:
    def __init__(self, world=4, device="cpu"):
        self.world, self.device, self.processes, self.pipes = world, device, [], []

    def _start(self):
        self.folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("spawn")
        os.environ["KINETO_LOG_LEVEL"] = "6"
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"
        for rank in range(self.world):
            os.environ["PYTHONHASHSEED"] = str(rank + 1)  # no order may depend on hashes
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.world, self.device, f"{self.folder.name}/store", theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)
        del os.environ["PYTHONHASHSEED"]
        self._collect()

    def _collect(self):
        results, errors, deadline = {}, [], time.monotonic() + TIMEOUT_S
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            for pipe in ready:
                try:
                    ok, results[pipe] = pipe.recv()
                except EOFError:
                    ok, results[pipe] = False, f"rank {self.pipes.index(pipe)} died"
                if not ok:  # the others may now wait for it in vain
                    errors.append(results[pipe])
                    deadline = min(deadline, time.monotonic() + 3)
            if not ready:
                break
        if errors or waiting:
            if waiting or any(error.endswith("died") for error in errors) or len(errors) != self.active:
                self.stop()
            raise AssertionError(errors[0] if errors else "the ranks timed out")
        return [results[pipe] for pipe in self.pipes]

    def run(self, function, shape, *args, **kwargs):
        self.active = math.prod(shape)
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, shape, args, kwargs))
        return self._collect()[: self.active]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []
