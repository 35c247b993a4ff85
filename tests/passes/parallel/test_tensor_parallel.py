"""An op that the ranks divide fails on all of them or on none, and a merged sum keeps its strides."""

import parity
import plain_models as plain
import pytest
import torch
from parity import CP2, TP2, pair
from torch import nn


class Picker(nn.Module):
    """Each hidden feature picks its own tokens, so the ranks divide the index."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x, index):
        return self.down(self.up(x).relu().gather(1, index.expand(len(x), -1, -1))).square().mean()


def _bad_index(mesh, backend):
    dense, model = pair(Picker, mesh, backend=backend)
    torch.manual_seed(0)
    for tokens in 5, 7:
        batch = {"x": torch.randn(2, tokens, 8), "index": torch.randint(tokens, (1, 3, 16))}
        for feature, bad in (0, tokens), (15, -1):
            index = batch["index"].clone()
            index[0, 2, feature] = bad
            with pytest.raises(RuntimeError, match="An index is out of bounds"):
                model(batch["x"], index)
        step = parity.compare_step(mesh, dense, model, batch, loss_of=lambda each, batch: each(**batch))
        assert step.forward.sized(2 * 3 * 8) == 1 and not step.forward.sized(2 * tokens * 8, "all_gather")
        assert step.forward.work == 2 * (tokens + 3) * 8 * 16 // 2


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.wide)])
def test_index_out_of_bounds_in_one_ranks_part_raises_on_all(ranks, backend):
    ranks.run(_bad_index, TP2, backend)


def _transposed_sum(mesh):
    def forward(m, x):
        return (x.mT.contiguous().mT + m.first(x) - m.second(x)).sin()

    def build():
        mlps = {name: nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)) for name in ("first", "second")}
        return plain.Function(forward, **mlps)

    (dense, model), x = pair(build, mesh), torch.arange(80.0).sin().view(2, 5, 8)
    step = parity.compare_step(mesh, dense, model, {"x": x}, loss_of=lambda each, batch: each(**batch).sum())
    assert step.forward.counts == {"all_reduce": 1} and model(x).stride() == dense(x).stride()


def test_merged_all_reduce_keeps_the_strides_that_later_regions_are_compiled_for(ranks):
    ranks.run(_transposed_sum, TP2)


def _pooled(mesh, dtype):
    def build():
        return plain.Function(lambda m, x: (x + m.mlp(x)).sum(1), mlp=plain.mlp(nn.Tanh()))

    (dense, model), x = pair(build, mesh), plain.batch()["x"] + 30_000
    with torch.autocast("cpu", dtype):
        parity.assert_close(model(x).detach(), dense(x).detach(), tolerance=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sum_in_fp32_is_sent_in_fp32(ranks, dtype):
    ranks.run(_pooled, TP2, dtype)


class Computed(nn.Module):
    """It computes its index from split values, so no rank has it whole. Only the last token and feature go too far."""

    def __init__(self, use):
        super().__init__()
        self.up, self.down, self.table, self.use = nn.Linear(8, 16), nn.Linear(16, 8), nn.Embedding(2, 8), use

    def forward(self, x, shift):
        hidden = self.up(x)
        if self.use in ("features", "sorted"):
            index = hidden.argsort(1) if self.use == "sorted" else (hidden > 0) + shift * (torch.arange(16) == 15)
            return self.down(hidden.gather(1, index)).square().mean()
        stream = self.down(hidden.relu())
        index = (stream.amax(-1, keepdim=True) > 0) + shift
        if self.use == "labels":
            return nn.functional.cross_entropy(stream.flatten(0, 1), index.flatten())
        return (
            (stream.gather(-1, index) if self.use == "tokens" else stream * self.table(index[..., 0])).square().mean()
        )


def _computed_index(mesh, use):
    dense, model = pair(lambda: Computed(use), mesh, sequence_parallel=use == "tokens")
    x, last = torch.randn(1, 6, 8, generator=torch.Generator().manual_seed(0)), (torch.arange(6) == 5)[:, None]
    if use != "sorted":
        with pytest.raises(RuntimeError, match="out of bounds"):
            model(x, 9 * last)
    step = parity.compare_step(mesh, dense, model, {"x": x, "shift": 0 * last})
    assert step.work_share == 0.5
    return step.forward.sized(1)


@pytest.mark.parametrize(
    ("shape", "use", "checks"),
    [
        (TP2, "features", 1),
        (TP2, "sorted", 0),
        (TP2, "tokens", 1),
        (CP2, "tokens", 1),
        (CP2, "ids", 1),
        (CP2, "labels", 0),
    ],
    ids=parity.mesh_id,
)
def test_index_that_no_rank_has_whole_raises_on_all(ranks, shape, use, checks):
    assert ranks.run(_computed_index, shape, use) == [checks] * 2
