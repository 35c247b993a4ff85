"""Linears, MLPs, attention and embeddings written in plain `torch.nn` are split, with no example inputs."""

import contextlib

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
from parity import BOTH, ROWS, TOKENS, TP2, TP3, TP4, assert_close, compare_step, mesh_id, pair
from torch import nn

import tpcompile


def _step(mesh, name):
    return compare_step(mesh, *pair(lambda: plain.build(name), mesh), plain.batch())


@pytest.mark.parametrize("shape", [TP2, pytest.param(BOTH, marks=pytest.mark.wide)], ids=mesh_id)
@pytest.mark.parametrize("name", plain.BODIES)
def test_body_is_split(ranks, name, shape):
    reduces, size = plain.BODIES[name][1], ROWS // shape[0] * TOKENS * plain.WIDTH
    for step in ranks.run(_step, shape, name):
        assert step.work_share <= 0.52
        assert step.forward.sized(size) == reduces
        assert step.backward.sized(size) == reduces - 1  # the input needs no gradient
        assert shape[0] > 1 or "all_gather" not in step.forward.counts


@pytest.mark.parametrize("shape", [TP3, pytest.param(TP4, marks=pytest.mark.wide)], ids=mesh_id)
@pytest.mark.parametrize("name", ["glu", "encoder", "norm-inside-mlp"])
def test_uneven_cuts(ranks, name, shape):
    assert max(step.work_share for step in ranks.run(_step, shape, name)) <= 0.5


def _body(mesh, name):
    bodies = {
        "swiglu": lambda: plain.mlp(plain.swiglu_activation()),
        "single": lambda: nn.Linear(plain.WIDTH, 54),
        "softmax": lambda: plain.mlp(nn.Softmax(-1)),
        "flip": lambda: plain.mlp(plain.Function(lambda m, x: x * x.flip(-1))),
        "write-through-view": lambda: plain.mlp(plain.Function(lambda m, x: (x[..., :9].mul_(2), x)[1])),
    }
    gathers = pytest.warns(tpcompile.FallbackWarning, match="needs it whole")
    with gathers if name in ("flip", "write-through-view") else contextlib.nullcontext():
        return compare_step(mesh, *pair(lambda: plain.WithLoss(bodies[name]()), mesh), plain.batch())


@pytest.mark.parametrize("name", ["swiglu", "single", "softmax", "flip", "write-through-view"])
def test_lone_linears_and_activations_that_mix_channels(ranks, name):
    assert max(step.work_share for step in ranks.run(_body, TP2, name)) <= 0.6


def _row_bias(mesh):
    model = plain.mlp(nn.ReLU())
    nn.init.zeros_(model[2].weight), nn.init.ones_(model[2].bias)
    output = tpcompile.parallelize(model, mesh, backend="eager")(plain.batch()["x"])
    output.sum().backward()
    assert model[2].weight.piece.numel() < model[2].weight.numel()
    assert type(output) is torch.Tensor and (output == 1).all()
    assert (model[2].bias.grad.full_tensor() == ROWS * TOKENS).all()


def test_row_bias_is_added_once(ranks):
    ranks.run(_row_bias, TP3)


def _embeddings(mesh, options):
    dense, model = pair(lambda: plain.LanguageModel(padding_idx=100, **options), mesh)
    batch = plain.text_batch()
    batch["x"][:, :3] = torch.tensor([100, 1, 34])  # on tp=4, rows 1 and 34 have the padding row's local index
    step = compare_step(mesh, dense, model, batch)
    assert (model.head.weight is model.tokens.weight) == options["tied"]
    assert model.tokens.weight.piece.numel() <= 33 * plain.WIDTH
    assert model.positions.weight.piece.numel() == model.positions.weight.numel()
    assert options["tied"] or not model.tokens.weight.grad.full_tensor()[100].any()
    assert step.forward.counts == {"all_reduce": 3, "all_gather": 1}
    for wild in (131, -1):
        with pytest.raises(IndexError):
            model(torch.full((ROWS, TOKENS), wild), batch["y"])


@pytest.mark.parametrize(
    "options", [{"tied": True, "head_bias": True}, pytest.param({"tied": False}, marks=pytest.mark.wide)], ids=str
)
def test_vocabulary_of_131_on_four_ranks(ranks, options):
    ranks.run(_embeddings, TP4, options)


def _packed(mesh):
    batch = {key: value.flatten() for key, value in plain.text_batch().items()}
    batch["positions"] = torch.cat([torch.arange(length) for length in (9, 13, 22)])
    dense, model = pair(plain.LanguageModel, mesh)
    step = compare_step(mesh, dense, model, batch)
    assert model.positions.weight.shard.layout.cut is None
    return step


@pytest.mark.parametrize("shape", [TP2, BOTH], ids=mesh_id)
def test_packed_tokens(ranks, shape):
    assert all(step.sized(44 // shape[0] * plain.WIDTH) == 3 for step in (s.forward for s in ranks.run(_packed, shape)))


class TableInTwoRoles(plain.LanguageModel):
    def forward(self, x, y):
        hidden = (
            self.hidden(x)
            + self.tokens(torch.arange(x.shape[1]))
            + self.tokens.weight.mean(0)
            + self.types(x % 2).float()
        )
        return F.cross_entropy(self.head(hidden).flatten(0, 1), y.flatten())


def _two_roles(mesh):
    def build():
        model = TableInTwoRoles()
        model.types = nn.Embedding(2, plain.WIDTH, dtype=torch.float64)
        return model

    compare_step(mesh, *pair(build, mesh), plain.text_batch())


def test_table_in_two_roles_and_tables_of_two_dtypes(ranks):
    ranks.run(_two_roles, BOTH)


def _two_heads(mesh, backend):
    def build():
        parts = {"trunk": plain.gated(), "a": nn.Linear(plain.WIDTH, 3), "b": nn.Linear(plain.WIDTH, 3)}
        return plain.Function(lambda m, x: [each.tanh() for h in [m.trunk(x)] for each in (m.a(h), m.b(h))], **parts)

    dense, model = pair(build, mesh, backend=backend)
    for each in (dense, model):
        each(plain.batch()["x"])[1].sum().backward()
    parity.assert_same_gradients(model, dense)
    assert model.a.weight.grad is None


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.wide)])
def test_head_whose_result_is_unused_gets_no_gradient(ranks, backend):
    ranks.run(_two_heads, TP2, backend)


def _side_result_of_a_block(mesh):
    def build():
        blocks = [
            plain.Function(lambda m, x: (m.side(x).tanh(), m.mlp(x)), side=nn.Linear(plain.WIDTH, 3), mlp=plain.gated())
            for _ in range(2)
        ]
        return plain.Function(lambda m, x: [(y := m.blocks[0](x))[0], *m.blocks[1](y[1])], blocks=nn.ModuleList(blocks))

    dense, model = pair(build, mesh, backend="inductor")
    for each in (dense, model):
        each(plain.batch()["x"])[2].sum().backward()
    parity.assert_same_gradients(model, dense)
    assert model.blocks[1].side.weight.grad is None


def test_weight_in_a_block_that_serves_an_unused_result_gets_no_gradient(ranks):
    ranks.run(_side_result_of_a_block, TP2)


def _submodule(mesh):
    dense, model = pair(plain.LanguageModel, mesh, example_inputs=(plain.text_batch()["x"],))
    x = plain.batch()["x"]
    assert_close(model.qkv(x).detach(), dense.qkv(x).detach())
    assert type(model.qkv(x)) is torch.Tensor
    model.mlp(x)
    ours, theirs = parity.measure(lambda: model.mlp(x)), parity.measure(lambda: dense.mlp(x))
    assert_close(ours.result.detach(), theirs.result.detach())
    assert ours.counts == {"all_reduce": 1} and ours.work == theirs.work / 2


def test_submodule_called_by_itself(ranks):
    ranks.run(_submodule, TP2)
