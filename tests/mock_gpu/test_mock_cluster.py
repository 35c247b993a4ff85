"""What starting a mesh opens beside NCCL."""

import os
import sys

import plain_models as plain
import psutil
import pytest
import torch
import torch.distributed as dist
from commands import TORCHRUN, run
from rehearsal import as_first_rank, traced
from torch.distributed.device_mesh import init_device_mesh

import tpcompile
from tpcompile.compat import distributed as compat


@pytest.mark.parametrize("ranks", [8, 128])  # with more, NCCL's start waits for other ranks
def test_bound_device_takes_one_split_of_the_world_for_each_axis(ranks):
    with as_first_rank(ranks, device_id=torch.device("cuda", 0)):
        with traced() as plain_mesh:
            tpcompile.init_mesh(tp=1)
        with traced() as with_cp:
            tpcompile.init_mesh(tp=2, cp=2)
    assert (plain_mesh.counts["communicator"], with_cp.counts["communicator"]) == (2, 4)


def _nccl_came_first():
    """As after `TrainingArguments`. Only the hosts can tell the second rank that the first has more to run."""
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    mesh = tpcompile.init_mesh(dp=2)
    layers = torch.nn.ModuleList([plain.gated(), plain.gated()])
    model = plain.Function(lambda m, x: sum(each(x) for each in m.layers[m.first :]).sum(), layers=layers, first=0)
    tpcompile.parallelize(model, mesh, backend="eager")
    model.first = dist.get_rank()
    model(plain.batch()["x"].cuda()).backward()
    assert all(each.grad is not None for each in model.parameters())
    # Autograd's thread frees a backward's callbacks after it has returned, and aborts if Python is exiting by then.
    torch.ones(1, device="cuda", requires_grad=True).exp().backward()


def _gloo_beside_nccl():
    def sockets():
        return sum(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections("tcp"))

    compat._EAGER_RANKS = 1  # as in a large job
    mesh = tpcompile.init_mesh(dp=2)
    assert sockets() == 2, "one to the store, and one link"
    own = init_device_mesh("cuda", (2, 1), mesh_dim_names=("dp", "tp"))  # a newer torch splits the default group
    for group in (None, mesh.get_group("dp"), own.get_group("dp")):
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total == 2


@pytest.mark.parametrize("job", ["_nccl_came_first", "_gloo_beside_nccl"])
def test_two_ranks(job):
    result = run(*TORCHRUN, __file__, job, PYTHONPATH="tests")
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
