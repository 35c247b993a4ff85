"""dp ranks that run different modules get the joined batch's gradients."""

import contextlib
import copy
import random
import warnings

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from parity import BOTH, DP2, assert_close, mesh_id, pair
from torch import nn

import tpcompile


def _data_rank(mesh):
    return torch.distributed.get_rank() // mesh["tp"].size(), mesh.size() // mesh["tp"].size()


class _Towers(nn.Module):
    """`path` names the blocks to run. `breaks` makes each a graph, and `plain` is read by code that is not compiled."""

    def __init__(self, breaks=False):
        super().__init__()
        self.breaks, self.plain = breaks, plain.weight(plain.WIDTH)
        self.blocks, self.head = nn.ModuleList(plain.gated() for _ in range(5)), nn.Linear(plain.WIDTH, plain.CLASSES)

    @torch.compiler.disable
    def scaled(self, x):
        return x * self.plain

    def forward(self, x, y, path):
        for index in path:
            x = self.scaled(x) if index is None else self.blocks[index](x)
            if self.breaks:
                torch._dynamo.graph_break()
        return F.cross_entropy(self.head(x).flatten(0, 1), y.flatten())


def _step(mesh, dense, model, paths, seed=0):
    rank, ranks = _data_rank(mesh)
    batches = [plain.batch(seed + at, rows=2) | {"path": paths[at % len(paths)]} for at in range(ranks)]
    expected = sum(dense(**batch) for batch in batches) / ranks  # they count equally many labels
    actual = model(**batches[rank])
    expected.backward()
    actual.backward()
    assert_close(actual.detach(), expected.detach(), "loss")


def _paths(mesh, breaks=False, no_sync=False, **options):
    dense, model = pair(lambda: _Towers(breaks), mesh, strict=False, **options)
    steps = [[(0, 1), (0, 1)], [(0, 2, 1), (0, 1)], [(1, 0), (None, 3, 3)], [(), (0, None)]]
    with warnings.catch_warnings(action="ignore", category=tpcompile.FallbackWarning):
        for seed, paths in enumerate(steps):
            with tpcompile.no_sync(model) if no_sync and seed < 2 else contextlib.nullcontext():
                _step(mesh, dense, model, paths, seed)
    assert model.blocks[4].up.weight.grad is None
    parity.assert_same_gradients(model, dense)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (DP2, {"no_sync": True}),
        (BOTH, {"recompute": "full", "sequence_parallel": True}),
        ((2, 2, 1), {"breaks": True}),
        pytest.param((3, 1), {"keep_weights": True}, marks=pytest.mark.wide),
        pytest.param(BOTH, {"breaks": True, "no_sync": True}, marks=pytest.mark.wide),
    ],
    ids=lambda value: mesh_id(value) or "-".join(value),
)
def test_any_paths_give_the_joined_gradients(ranks, shape, options):
    ranks.run(_paths, shape, **options)


def _detour(mesh):
    dense, model = pair(_Towers, mesh)
    for paths in ([(0, 1, 2, 3)], [(4, 0, 1, 2, 3), (0, 1, 2, 3)], [(0, 1, 2, 3), (4, 0, 1, 2, 3)]):
        _step(mesh, dense, model, paths)
    counts = parity.measure(lambda: _step(mesh, dense, model, paths)).counts
    parity.assert_same_gradients(model, dense)
    assert counts["all_to_all"] == 5 + 1, counts  # each block and the head once, though the ranks parted before them

    with pytest.raises(RuntimeError, match="plain backward"):
        torch.autograd.grad(model(**plain.batch(rows=2), path=paths[_data_rank(mesh)[0]]), model.blocks[0].up.weight)


def test_ranks_meet_again_after_a_detour(ranks):
    ranks.run(_detour, DP2)


def _only_a_detour_trains(mesh, joined_loss):
    def build():
        model = _Towers().requires_grad_(False)
        model.blocks[4].requires_grad_()
        return model

    (dense, model), rank = pair(build, mesh, joined_loss=joined_loss), _data_rank(mesh)[0]
    batches = [plain.batch(at, rows=2) | {"path": path} for at, path in enumerate([(4, 0), (0,)])]
    (sum(dense(**batch) for batch in batches) / 2).backward()
    model(**batches[rank]).backward()
    parity.assert_same_gradients(model, dense)


@pytest.mark.parametrize("joined_loss", [True, False])
def test_rank_that_runs_only_frozen_weights_gets_the_others_gradients(ranks, joined_loss):
    ranks.run(_only_a_detour_trains, DP2, joined_loss)


def _list_of_experts(mesh):
    def forward(m, x):
        for index in (x[:, 0, 0] * 1000).long().remainder(4).unique().tolist():
            x = m.experts[index](x)
        return x

    def build():
        return plain.WithLoss(plain.Function(forward, experts=nn.ModuleList(plain.gated() for _ in range(4))))

    (dense, model), (rank, ranks) = pair(build, mesh), _data_rank(mesh)
    batches = [plain.batch(seed, rows=2) for seed in random.Random(0).sample(range(99), ranks)]
    assert len({tuple((each["x"][:, 0, 0] * 1000).long().remainder(4).unique().tolist()) for each in batches}) > 1
    (sum(dense(**batch) for batch in batches) / ranks).backward()
    with pytest.warns(tpcompile.FallbackWarning, match="graph break"):
        model(**batches[rank]).backward()
    parity.assert_same_gradients(model, dense)


def test_ranks_loop_over_different_experts(ranks):
    ranks.run(_list_of_experts, DP2)


def _llava():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    vision, text = hf.CLIPVisionConfig(image_size=8, patch_size=4, **sizes), hf.LlamaConfig(vocab_size=128, **sizes)
    options = {"image_token_index": 127, "image_seq_length": 4, "vision_feature_layer": -1}
    return hf.LlavaForConditionalGeneration(hf.LlavaConfig(vision_config=vision, text_config=text, **options)).train()


def _with_and_without_images(mesh):
    (dense, model), rank = pair(_llava, mesh, strict=False), _data_rank(mesh)[0]
    generator = torch.Generator().manual_seed(0)
    for rows in ([], [0], [1], [0, 1]):
        ids, images = torch.randint(100, (2, 12), generator=generator), torch.randn(2, 3, 8, 8, generator=generator)
        ids[rows, 1:5] = 127
        labels, own = ids.masked_fill(ids == 127, -100), slice(rank, rank + 1)
        expected = dense(input_ids=ids, labels=labels, pixel_values=images[rows] if rows else None).loss
        with warnings.catch_warnings(action="ignore", category=tpcompile.FallbackWarning):
            actual = model(
                input_ids=ids[own], labels=labels[own], pixel_values=images[own] if rank in rows else None
            ).loss
        (expected + actual).backward()
        assert_close(actual.detach(), expected.detach(), "loss")
        parity.assert_same_gradients(model, dense)
    towers = model.model.vision_tower, model.model.language_model
    assert all(p.shard.layout.cut for tower in towers for name, p in tower.named_parameters() if "q_proj" in name)


@pytest.mark.wide
def test_vision_language_model_with_and_without_images(ranks):
    ranks.run(_with_and_without_images, BOTH)


def _other_losses(mesh):
    def forward(m, x):
        return F.cross_entropy(m.layer(x)[:, 0], x.new_zeros(len(x)).long()) if m.takes_mean else m.layer(x).sum()

    _, model = pair(lambda: plain.Function(forward, layer=plain.gated(), takes_mean=_data_rank(mesh)[0] == 0), mesh)
    with pytest.raises(
        tpcompile.CollectiveError, match="rank 0 joins a mean loss while rank 1 ends a call of Function"
    ):
        model(plain.batch()["x"])


def test_mean_that_one_rank_takes_alone_is_an_error_on_all(ranks):
    ranks.run(_other_losses, DP2)


class _Shifted(nn.Module):
    """Uncompiled code stands between blocks. Without its last token, only a batch of one row is contiguous."""

    def __init__(self):
        super().__init__()
        self.blocks, self.shift = nn.ModuleList(plain.gated() for _ in range(4)), nn.Linear(plain.WIDTH, plain.WIDTH)

    @torch.compiler.disable
    def shifted(self, x):
        return F.linear(x[:, :-1], self.shift.weight, self.shift.bias)

    def forward(self, x):
        x = self.shifted(self.blocks[1](self.blocks[0](x)))
        return self.blocks[3](self.blocks[2](x)).square().sum()


def _strides_differ(mesh, **options):
    (dense, model), (rank, ranks) = pair(_Shifted, mesh, strict=False, **options), _data_rank(mesh)
    run = torch.compile(model, backend="tpcompile_eager") if "backend" in options else model

    def step(rows):
        batches = [plain.batch(at, rows=rows[at % 2])["x"] for at in range(ranks)]
        (sum(map(dense, batches)) / ranks).backward()
        with warnings.catch_warnings(action="ignore", category=tpcompile.FallbackWarning):
            return parity.measure(run(batches[rank]).backward).counts

    with tpcompile.no_sync(model):
        assert step([2, 3])["all_to_all"] == 2  # the ranks are in step, so the blocks still defer theirs
        step([1, 2])
    step([2, 1])
    parity.assert_same_gradients(model, dense)


@pytest.mark.parametrize(
    ("shape", "options"),
    [(DP2, {}), (DP2, {"same_path": True}), (DP2, {"backend": None}), ((2, 2, 1), {})],
    ids=lambda value: mesh_id(value) or "-".join(value),
)
def test_equal_forwards_may_part_in_an_uncompiled_backward(ranks, shape, options):
    ranks.run(_strides_differ, shape, **options)


def _twin_models(mesh, copied):
    rank, ranks = _data_rank(mesh)
    batches = [plain.batch(at, rows=2) | {"path": (0, 1)} for at in range(ranks)]
    with pytest.raises(tpcompile.CollectiveError, match=r"first calls of different models.*example_inputs"):
        [pair(_Towers, mesh)[1] for _ in range(2)][rank](**batches[rank])
    (first, ours), (second, other) = (pair(_Towers, mesh, strict=False, example_inputs=batches[0]) for _ in range(2))
    if rank == 0:
        copy.deepcopy(ours)  # a snapshot
    other = copy.deepcopy(ours) if copied else other
    other.load_state_dict(parity.randomized(second, seed=1).state_dict())
    expected = (first(**batches[0]) + second(**batches[1])) / ranks
    actual = (ours, other)[rank](**batches[rank])
    expected.backward()
    actual.backward()
    assert_close(actual.detach(), expected.detach(), "loss")
    parity.assert_same_gradients(ours, first)
    parity.assert_same_gradients(other, second)
    with pytest.raises(tpcompile.CollectiveError, match="another rank has a different block"):
        (ours, other)[rank].head.weight.full_tensor()


@pytest.mark.parametrize(("shape", "copied"), [(BOTH, False), (DP2, True)], ids=mesh_id)
def test_ranks_in_two_models_of_one_shape_get_each_ones_numbers(ranks, shape, copied):
    ranks.run(_twin_models, shape, copied)


def _back_in_step(mesh):
    dense, model = pair(_Towers, mesh, strict=False)
    rank, same = _data_rank(mesh)[0], [(0, 1), (0, 1)]

    def counts():
        with tpcompile.no_sync(model), parity.exchanges() as asked:
            return parity.measure(lambda: _step(mesh, dense, model, same)).counts.get("all_to_all", 0), asked.call_count

    _step(mesh, dense, model, same)
    before = counts()
    _step(mesh, dense, model, [(0, 2, 1), (3,)])
    assert counts() > before and counts() == before == (0, 1)
    # While a backward can still reach the forward in which they differed, they stay parted.
    batches = [plain.batch(at, rows=2) | {"path": path} for at, path in enumerate([(4, 2), (3,)])]
    waiting = model(**batches[rank])
    assert counts() > before and counts() > before
    waiting.backward()
    (sum(dense(**batch) for batch in batches) / 2).backward()
    parity.assert_same_gradients(model, dense)


def test_ranks_come_back_into_step(ranks):
    ranks.run(_back_in_step, DP2)
