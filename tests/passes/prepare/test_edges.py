"""Rewrites keep the dense model's results at the edges of arithmetic: empty counts, odd scales, and unread values."""

import warnings

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
from parity import BOTH, CP2, TP2, assert_close, mesh_id, own_rows, pair
from torch import nn

DIVISIONS = {
    "plain": lambda total, count: total / count,
    "guarded": lambda total, count: torch.where(count > 0, total / count, 0),
}


def _nothing_counts(mesh, division):
    def forward(m, batch):
        logits, labels = m.body(batch["x"]).flatten(0, 1), batch["y"].flatten()
        return DIVISIONS[division](F.cross_entropy(logits, labels, reduction="sum"), (labels >= 0).sum())

    _, model = pair(lambda: plain.Function(forward, body=plain.LanguageModel(head_bias=True)), mesh)
    batch = own_rows(plain.text_batch(), mesh)
    model(batch | {"y": torch.full_like(batch["y"], -100)}).backward()
    assert any("head_loss" in str(node.target) for node in parity.rewritten_nodes(model))
    assert all((parameter.grad.full_tensor() == 0).all() for parameter in model.parameters())


@pytest.mark.parametrize(("shape", "division"), [(TP2, "plain"), (BOTH, "guarded"), (CP2, "plain")], ids=mesh_id)
def test_sum_over_a_count_of_zero_has_zero_gradients(ranks, shape, division):
    ranks.run(_nothing_counts, shape, division)


def _scaled_attention(mesh):
    def attend(m, x):
        q, places = m.q(x).unflatten(-1, (4, -1)).transpose(1, 2), torch.arange(x.shape[1])
        masks = places <= places[:, None], (places - places[:, None]).abs() < 3
        mixed = sum(F.scaled_dot_product_attention(q, q, q, mask, scale=s) for mask in masks for s in (0.0, -0.5))
        return m.out(mixed.transpose(1, 2).flatten(2))

    def build():
        return plain.WithLoss(plain.Function(attend, q=nn.Linear(24, 24), out=nn.Linear(24, 24)))

    assert parity.compare_step(mesh, *pair(build, mesh), plain.batch()).work_share < 0.6


def test_masked_attention_with_a_scale_of_zero_or_less(ranks):
    ranks.run(_scaled_attention, TP2)


def _first_token(m, x):
    x = m.first(x).clone()
    x[:, 0] = m.token
    return x


def _all_of_it(m, x):
    return torch.zeros_like(x).add_(m.first(x)).copy_(m.token)


def _none_of_it(m, x):
    x = m.first(x).clone()
    x[:, 1:] = m.token
    return x


def _overwriting(mesh):
    for write in (_first_token, _all_of_it, _none_of_it):

        def build(write=write):
            writing = plain.Function(write, first=nn.Linear(24, 24), token=plain.weight(24))
            return nn.Sequential(writing, plain.gated())

        dense, model = pair(build, mesh, strict=False)
        with warnings.catch_warnings(action="ignore"):
            for each in (dense, model):
                each(plain.batch(tokens=1)["x"]).square().mean().backward()
        assert any(not parameter.grad.any() for parameter in dense.parameters())
        parity.assert_same_gradients(model, dense)


@pytest.mark.parametrize("shape", [TP2, CP2], ids=mesh_id)
def test_value_that_a_write_leaves_unread_gets_zeros_and_not_none(ranks, shape):
    ranks.run(_overwriting, shape)


def _backward_twice(mesh):
    dense, model = pair(lambda: nn.Sequential(plain.gated(), plain.gated()), mesh, recompute="selective")
    for each in (dense, model):
        result = each(plain.batch()["x"])
        result.square().mean().backward(retain_graph=True)
        result.abs().mean().backward()
    parity.assert_same_gradients(model, dense)


def test_selective_recomputation_takes_a_second_backward(ranks):
    ranks.run(_backward_twice, TP2)


def _views_in_inference(mesh):
    def forward(m, x):
        for at, block in enumerate(m.blocks):
            torch._dynamo.graph_break()
            x = m.scales[at] * block(x) + m.scales.detach().unbind()[at]
        return x

    def build():
        return plain.Function(forward, scales=plain.weight(2), blocks=nn.ModuleList([plain.gated(), plain.gated()]))

    dense, model = pair(build, mesh, strict=False)
    with warnings.catch_warnings(action="ignore"), torch.inference_mode():
        assert_close(model(plain.batch()["x"]), dense(plain.batch()["x"]))
        assert_close(model.blocks[0].up.weight.T[1:], dense.blocks[0].up.weight.T[1:])


def test_views_of_weights_under_inference_mode(ranks):
    ranks.run(_views_in_inference, TP2)
