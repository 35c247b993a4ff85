"""Real numbers through the branches that only NCCL takes, on collectives that finish as late as they may.

On a GPU a collective runs at any time between its start and its wait, and backward has a thread of its own. Here an
asynchronous collective fills its result with NaN, and runs only when it is waited for.
"""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parity import BOTH, CP3, DP2, mesh_id, own_rows, pair
from torch import nn
from torch.utils.checkpoint import checkpoint

import tpcompile
from tpcompile.distributed import collectives, identifiers
from tpcompile.ops import chunks
from tpcompile.passes.schedule import flat_shard


class _Late:
    """Stands for the `Work` of `run(output, source)`."""

    def __init__(self, started, run, output, source):
        self.run, self.output, self.source, self.sent, self.done = run, output, source, source.clone(), False
        output.view(torch.uint8).fill_(255)  # NaN in every dtype
        self.expected = source.clone().view(torch.uint8)
        started.append(self)

    def wait(self):
        assert self.source.untyped_storage().nbytes() and self.output.untyped_storage().nbytes(), "freed in flight"
        assert torch.equal(self.source.view(torch.uint8), self.expected), "written in flight"
        self.run(self.output, self.sent)
        self.done = True


@contextlib.contextmanager
def _as_on_a_gpu():
    """Gives the list of the asynchronous collectives."""
    started, gather, all_reduce = [], dist.ProcessGroup._allgather_base, dist.all_reduce
    scatter = collectives.reduce_scatter

    def late_gather(group, output, part):
        return _Late(started, lambda output, sent: gather(group, output, sent).wait(), output, part)

    def late_scatter(output, rows, op, group, async_op):
        return _Late(started, functools.partial(scatter, op=op, group=group), output, rows)

    def late_all_reduce(tensor, op, group, async_op):
        return _Late(started, lambda output, sent: all_reduce(output.copy_(sent), op, group), tensor, tensor)

    with (
        mock.patch.object(dist.ProcessGroup, "_allgather_base", late_gather),
        mock.patch.object(dist, "all_reduce", late_all_reduce),
        mock.patch.multiple(collectives, reduce_scatter=late_scatter, _is_gloo=lambda tensor, axis: False),
        mock.patch.object(identifiers, "_is_free_to_check", lambda tensor: False),
        mock.patch.object(chunks, "_width_multiple", lambda device: 8),
        mock.patch.object(flat_shard, "_LARGE_PIECE", 1),  # a table goes straight into the buffer that is resized
    ):
        yield started


class _Model(nn.Module):
    def __init__(self, recomputes=False, keeps_logits=False):
        super().__init__()
        self.recomputes, self.keeps_logits = recomputes, keeps_logits
        self.table, self.head = nn.Embedding(131, plain.WIDTH), nn.Linear(plain.WIDTH, 131)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(plain.WIDTH), plain.gated()) for _ in range(3))

    def forward(self, x, y):
        x = self.table(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        logits = self.head(x)
        loss = F.cross_entropy(logits.flatten(0, 1), y.flatten())
        return loss + logits.square().mean() if self.keeps_logits else loss


def _two_micro_batches(mesh, no_sync=False, recomputes=False, keeps_logits=False, **options):
    with _as_on_a_gpu() as started, ThreadPoolExecutor(1) as device_thread:
        dense, model = pair(lambda: _Model(recomputes, keeps_logits).double(), mesh, **options)
        for seed in range(2):
            batch = plain.text_batch(seed, rows=mesh.size())
            dense(**batch).backward()
            with tpcompile.no_sync(model) if no_sync and not seed else contextlib.nullcontext():
                loss = model(**own_rows(batch, mesh))
            device_thread.submit(loss.backward).result()
        parity.assert_same_gradients(model, dense, 1e-12)
    assert all(each.done for each in started)
    return len(started)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (DP2, {"no_sync": True}),
        (DP2, {"recomputes": True, "keeps_logits": True}),
        (BOTH, {"sequence_parallel": True}),
        ((2, 2, 1), {"keeps_logits": True}),
        ((2, 1, 2), {"no_sync": True}),
        (CP3, {"no_sync": True}),
        pytest.param((2, 2, 1), {"no_sync": True, "recomputes": True}, marks=pytest.mark.wide),
        pytest.param((3, 1), {"keep_weights": True}, marks=pytest.mark.wide),
    ],
    ids=lambda value: mesh_id(value) or "-".join(value),
)
def test_gradients_are_dense_and_every_collective_is_waited_for(ranks, shape, options):
    assert min(ranks.run(_two_micro_batches, shape, **options)) >= 5  # one for each block, the table and the head


def _without_waits(mesh):
    with mock.patch.object(_Late, "wait"), pytest.raises(tpcompile.CollectiveError, match="different block"):
        _two_micro_batches(mesh)


def test_a_dropped_wait_is_noticed(ranks):
    ranks.run(_without_waits, DP2)


def _one_block_of_four_differs(mesh, phase):
    def forward(m, x):
        return m.layers[4](m.layers[3](m.layers[1 + dist.get_rank()](m.layers[0](x))))

    def build():
        return plain.Function(forward, layers=nn.ModuleList(plain.gated() for _ in range(5)))

    refused = pytest.raises(tpcompile.CollectiveError, match=r"different block.*or soon after")
    with _as_on_a_gpu():
        _, model = pair(build, mesh, same_path=True)
        with refused if phase == "forward" else contextlib.nullcontext():
            output = model(plain.batch()["x"])
        if phase == "backward":
            with refused:
                output.sum().backward()


@pytest.mark.parametrize(("shape", "phase"), [(DP2, "forward"), ((2, 1, 1), "backward")], ids=mesh_id)
def test_identifiers_that_are_compared_together_stop_the_same_call(ranks, shape, phase):
    ranks.run(_one_block_of_four_differs, shape, phase)
