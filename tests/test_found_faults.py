"""Models in which the random ones found a fault, written out because a seed's model changes with the generator."""

import random
import warnings

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
from parity import TP2, TP4
from random_models import Job, compare
from random_steps import TextModel
from torch import nn
from torch.utils.checkpoint import checkpoint

import tpcompile


class Written(TextModel):
    """`steps(self, x)` stands between the table and the head."""

    def __init__(self, steps, words, width, tied=False, frozen=(), weighted=False, **parts):
        super().__init__()
        self.steps, self.table, self.head = steps, nn.Embedding(words, width), nn.Linear(width, words)
        self.register_buffer("classes", torch.linspace(0.5, 2, words) if weighted else None)
        for name, part in parts.items():
            setattr(self, name, part)
        if tied:
            self.head.weight = self.table.weight
        for name in frozen:
            self.get_parameter(name).requires_grad_(False)

    def hidden(self, x):
        return self.steps(self, x)


def _mlp(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width))


def _experts(width, hidden, **choices):
    return plain.Experts(width, hidden, random.Random(0), **choices)


def _attention(qkv, groups):
    q, k, v = qkv.unflatten(-1, (-1, 3)).transpose(1, 2).split([2 * groups, groups, groups], 1)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


def _loops_that_read_an_all_reduce():
    def steps(m, x):
        first = checkpoint(lambda a: F.relu(a + 0.1, inplace=True).clamp(max=2), x, use_reentrant=False)
        mixed = torch.einsum("bte,btf,efg->btg", m.router(first).softmax(-1), first, m.matrix)
        placed = mixed + m.places(torch.arange(x.shape[1]))
        last = checkpoint(lambda a, b: b + m.left(a) * 0.5 - m.right(a), placed, first, use_reentrant=False)
        return m.out(last), first

    parts = {"router": nn.Linear(6, 3), "matrix": plain.weight(3, 6, 6), "places": nn.Embedding(8, 6)}
    parts |= {"left": _mlp(6, 7), "right": _mlp(6, 9), "out": nn.Linear(6, 6), "cap": 3.0, "smoothing": 0.1}
    return Written(steps, 13, 6, frozen=["left.0.bias", "right.0.weight"], **parts)


def _share_that_ends_within_a_group():
    def steps(m, x):
        wide = m.second(m.first(x + m.mlp(x))) @ m.matrix[:, 1:-1]
        return m.out(m.norm(m.convolution(wide.mT)).mT), x

    parts = {"mlp": _mlp(6, 7), "first": nn.Linear(6, 7), "second": nn.Linear(7, 12), "matrix": plain.weight(12, 20)}
    parts |= {"convolution": nn.Conv1d(18, 18, 3, padding=1), "norm": nn.GroupNorm(1, 18, 1e-2)}
    return Written(steps, 13, 6, tied=True, frozen=["convolution.bias"], out=nn.Linear(18, 6), **parts)


def _batch_norm_with_a_transposed_gradient():
    def batched(m, x):
        hidden = (x.flatten(0, 1).expand(3, -1, -1).bmm(m.up) + m.bias).tanh()
        return x + (hidden @ m.down * m.router(x).softmax(-1).flatten(0, 1).T[..., None]).sum(0).view_as(x)

    def steps(m, x):
        value = x
        for block in m.blocks:
            x = block(x)
        return m.out(x), value

    stacks = {"up": plain.weight(3, 24, 12), "down": plain.weight(3, 12, 24), "bias": plain.weight(3, 1, 12)}
    normed = nn.Sequential(nn.Conv1d(24, 24, 3, padding=1, groups=24), nn.BatchNorm1d(24, 1e-2))
    blocks = [
        plain.Function(lambda m, x: m.wider(x.sin()), wider=nn.Linear(12, 24, bias=False)),
        plain.Function(batched, router=nn.Linear(24, 3), **stacks),
        plain.Function(lambda m, x: m.normed(x.mT).mT, normed=normed),
    ]
    parts = {"blocks": nn.ModuleList(blocks), "out": nn.Linear(24, 12), "smoothing": 0.1}
    return Written(steps, 13, 12, True, ["blocks.2.normed.1.weight"], True, **parts)


def _backward_that_begins_with_a_custom_op():
    def steps(m, x):
        v = m.norm(x + m.experts(x)) @ m.matrix[:, 1:-1]
        k = m.head_norm(m.linear(v).unflatten(-1, (-1, 3))).flatten(2) + v
        heads = (each.unflatten(-1, (-1, 3)).transpose(1, 2) for each in (k.flatten(0, 1).softmax(-1).view_as(k), k, v))
        return m.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)), x

    choices = {"count": 2, "top": 1, "gate": "apart", "bias": False, "transposed": False, "shared": True}
    parts = {"experts": _experts(12, 12, **choices, norm=False, unsort="add", weighs_first=True), "cap": 3.0}
    parts |= {"norm": nn.LayerNorm(12, 1e-2), "matrix": plain.weight(12, 14), "linear": nn.Linear(12, 12)}
    parts["head_norm"] = nn.LayerNorm(3, 1e-2)
    frozen = ["experts.stacks.0", "experts.stacks.2", "norm.weight", "linear.bias", "out.weight"]
    return Written(steps, 31, 12, frozen=frozen, weighted=True, out=nn.Linear(12, 12), **parts)


def _router_that_feeds_a_fused_kernel():
    def steps(m, x):
        wide = m.wider(x)
        routed = wide + m.experts(wide)
        attended = routed + m.joined(_attention(m.qkv(routed), 3))
        return m.out(checkpoint(m.narrower, attended, use_reentrant=False)), routed

    choices = {"count": 2, "top": 2, "gate": "interleaved", "bias": False, "transposed": True, "shared": True}
    parts = {
        "wider": nn.Linear(6, 24),
        "experts": _experts(24, 12, **choices, norm=True, unsort="put", weighs_first=False),
    }
    parts |= {"qkv": nn.Linear(24, 36), "joined": nn.Linear(18, 24), "narrower": nn.Linear(24, 6, bias=False)}
    return Written(steps, 13, 6, True, ["qkv.weight", "qkv.bias"], True, out=nn.Linear(6, 6), **parts)


HARD_ON_INDUCTOR = {
    _loops_that_read_an_all_reduce: (TP2, Job({"keep_weights": True}, resizes=True)),
    _share_that_ends_within_a_group: (TP2, Job({"sequence_parallel": True})),
    _batch_norm_with_a_transposed_gradient: (TP4, Job({"recompute": "full"}, 1, reads_logits=True, resizes=True)),
    _backward_that_begins_with_a_custom_op: (
        TP2,
        Job({"sequence_parallel": True}, reads_logits=True, reads_value=True),
    ),
    _router_that_feeds_a_fused_kernel: (TP2, Job({}, 1, outside=True, reads_value=True)),
}


def _is_split(mesh, build, job, mode):
    inner = (
        p for name, p in compare(mesh, build, job, mode).named_parameters() if not name.startswith(("table", "head"))
    )
    return any(parameter.shard.layout.cut for parameter in inner)


@pytest.mark.wide
@pytest.mark.parametrize("build", HARD_ON_INDUCTOR, ids=lambda build: build.__name__[1:])
def test_model_that_is_hard_on_inductor(ranks, build):
    shape, job = HARD_ON_INDUCTOR[build]
    assert all(ranks.run(_is_split, shape, build, job, "inductor"))


class Either(nn.Module):
    """One frame for modules that have different weights."""

    def __init__(self, hidden=None):
        super().__init__()
        self.hidden = hidden
        if hidden:
            self.up, self.down = plain.weight(6, hidden), plain.weight(hidden, 6)
        else:
            self.scale = plain.weight(6)

    def forward(self, a, b):
        return (a @ self.up).tanh() @ self.down + b if self.hidden else a * self.scale + b


def _aliased_inputs_behind_a_break():
    def steps(m, x):
        values = [x, x.tanh()]
        for step, (a, b) in zip(m.chain, [(0, 1), (2, 2), (3, 1)], strict=True):
            torch._dynamo.graph_break()
            values.append(step(values[a], values[b]))
        return values[-1], x

    return Written(steps, 31, 6, chain=nn.ModuleList([Either(12), Either(), Either(18)]))


def test_one_frame_meets_other_weights_and_aliased_inputs(ranks):
    assert all(ranks.run(_is_split, TP2, _aliased_inputs_behind_a_break, Job(), None))


def _dropped_shared_head(mesh):
    """Two ranks hold each KV head. The result must follow from the dropped values that the model returns."""

    def attend(m, x):
        q, k, v = (linear(x).unflatten(-1, (-1, 6)).transpose(1, 2) for linear in (m.q, m.k, m.v))
        v = F.dropout(v, 0.5)
        mixed = m.out(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))
        torch._dynamo.graph_break()
        return mixed, q, k, v

    def build():
        return plain.Function(
            attend, q=nn.Linear(24, 24), k=nn.Linear(24, 12), v=nn.Linear(24, 12), out=nn.Linear(24, 24)
        )

    with warnings.catch_warnings(action="ignore", category=tpcompile.FallbackWarning):
        dense, model = parity.pair(build, mesh, strict=False)
        mixed, *qkv = model(plain.batch()["x"])
        q, k, v = (each + 0 for each in qkv)
    assert model.q.weight.shard.layout.cut and 0.3 < (v == 0).float().mean() < 0.7
    expected = dense.out(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))
    parity.assert_close(mixed.detach(), expected.detach())


def test_ranks_that_share_features_drop_the_same_ones(ranks):
    ranks.run(_dropped_shared_head, TP4)
