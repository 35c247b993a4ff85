"""Real numbers through the branches that only NCCL takes, on collectives that finish as late as they may.

On a GPU a collective runs at any time between its start and its wait, and backward has a thread of its own. Here an
asynchronous collective fills its result with NaN, and runs only when it is waited for.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import zoo
from parity import BOTH, CP3, DP2, mesh_id, own_rows, pair
from torch import nn
from torch.utils.checkpoint import checkpoint

import tpcompile
from tpcompile.distributed import collectives, identifiers
from tpcompile.ops import chunks, flat
from tpcompile.passes.schedule import flat_shard


class _Late:
    """Stands for the `Work` of `run(outputs, sources)`."""

    def __init__(self, started, run, outputs, sources):
        self.run, self.outputs, self.sources, self.done = run, outputs, sources, False
        self.sent = [source.clone() for source in sources]
        for output in outputs:
            output.view(torch.uint8).fill_(255)  # NaN in every dtype
        self.expected = [source.clone().view(torch.uint8) for source in sources]
        started.append(self)

    def wait(self):
        assert all(each.untyped_storage().nbytes() for each in (*self.sources, *self.outputs)), "freed in flight"
        for source, expected in zip(self.sources, self.expected, strict=True):
            assert torch.equal(source.view(torch.uint8), expected), "written in flight"
        self.run(self.outputs, self.sent)
        self.done = True


@contextlib.contextmanager
def _as_on_a_gpu():
    """Gives the list of the asynchronous collectives."""
    started, all_reduce = [], dist.all_reduce

    def late(start):
        return lambda outputs, given, group: _Late(started, lambda *both: start(*both, group).wait(), outputs, given)

    def late_all_reduce(tensor, op, group, async_op):
        return _Late(started, lambda out, sent: all_reduce(out[0].copy_(sent[0]), op, group), [tensor], [tensor])

    launches = {name: late(getattr(collectives, name)) for name in ("start_all_gathers", "start_averaging_scatters")}
    with (
        mock.patch.object(dist, "all_reduce", late_all_reduce),
        mock.patch.multiple(collectives, **launches, _is_gloo=lambda tensor, axis: False),
        mock.patch.object(identifiers, "_is_free_to_check", lambda tensor: False),
        mock.patch.object(chunks, "_width_multiple", lambda device: 8),
        mock.patch.object(flat_shard, "LARGE", 100),  # matrices go straight into the buffer that is resized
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


def _mixed_precision(mesh, recomputes):
    with _as_on_a_gpu() as started:
        dense, model = pair(
            lambda: zoo.build("llama", layers=6), mesh, param_dtype=torch.bfloat16, recompute=recomputes
        )
        parity.assert_as_close_as_autocast(mesh, dense, model, zoo.batch(), torch.bfloat16)
    assert all(each.done for each in started)
    gathers = [node.args[0] for node in parity.rewritten_nodes(model) if node.target is flat.Block]
    assert [len(spec.received) for spec in gathers if spec.alone] == [1, *[7] * 6, 1]


@pytest.mark.parametrize(("shape", "recomputes"), [(DP2, None), (BOTH, "full")], ids=mesh_id)
def test_large_gradients_are_sent_from_where_they_are_made(ranks, shape, recomputes):
    ranks.run(_mixed_precision, shape, recomputes)
