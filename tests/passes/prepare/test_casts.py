"""Autocast's casts hide nothing from the passes."""

import parity
import plain_models as plain
import torch
import torch.nn.functional as F
import zoo
from parity import DP2, TP2, assert_close, measure, own_rows, pair
from torch import nn

import tpcompile
from tpcompile.distributed import identifiers
from tpcompile.passes.ir.facts import shape
from tpcompile.passes.ir.graph import arg, aten
from tpcompile.runtime.call.model import runtime_of

#: bf16 has 8 bits.
BF16 = 0.08


def _compare_in_bf16(mesh, build, batch, **options):
    """Against the dense model under autocast. Returns the parallel model, and its measured forward and backward."""
    dense, model = pair(build, mesh, param_dtype=torch.bfloat16, **options)
    with torch.autocast("cpu", torch.bfloat16):
        expected = parity.loss_of(dense, batch)
    expected.backward()
    for _ in range(3):
        model.zero_grad()
        forward = measure(lambda: parity.loss_of(model, own_rows(batch, mesh)))
        backward = measure(forward.result.backward)
    assert_close(forward.result.detach().float(), expected.detach().float(), "loss", BF16 / 8)
    parity.assert_same_gradients(model, dense, BF16)
    return model, forward, backward


def _heads_at_attention(model):
    [history] = runtime_of(model).last_graphs
    [node] = history.rewritten.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    return [shape(arg(node, name))[1] for name in ("query", "key", "value")]


def _llama(mesh):
    model, *_ = _compare_in_bf16(mesh, lambda: zoo.build("llama", layers=1, use_cache=False), zoo.batch(padded=False))
    assert _heads_at_attention(model) == [2, 1, 1]


def test_grouped_heads_are_not_repeated(ranks):
    ranks.run(_llama, TP2)


def _repeated_by_hand(mesh):
    def build(between):
        def attend(m, x):
            q, k, v = (each.unflatten(-1, (-1, 6)).transpose(1, 2) for each in m.qkv(x).split([24, 12, 12], -1))
            k, v = (between(each[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)) for each in (k, v))
            return m.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))

        return plain.WithLoss(plain.Function(attend, qkv=nn.Linear(plain.WIDTH, 48), out=nn.Linear(24, plain.WIDTH)))

    model, *_ = _compare_in_bf16(mesh, lambda: build(lambda x: x.float().clone()), plain.batch())
    assert _heads_at_attention(model) == [2, 1, 1]
    dense, model = pair(lambda: build(lambda x: x.bfloat16().float()), mesh)  # this rounding must stay
    with torch.no_grad():
        assert_close(model(**plain.batch()), dense(**plain.batch()), "loss", 1e-6)


def test_repeat_with_no_mask_goes_but_its_rounding_stays(ranks):
    ranks.run(_repeated_by_hand, TP2)


def _gathered_bytes(measured):
    sizes = zip(measured.collectives, measured.bytes, strict=True)
    return [size - identifiers.BYTES for (kind, _), size in sizes if kind == "all_gather"]


def _viewed_weights(mesh):
    def build():
        weights = {"a": plain.weight(plain.WIDTH, 52), "b": plain.weight(plain.WIDTH, 2, 26)}
        return plain.WithLoss(plain.Function(lambda m, x: (x @ m.a[:, :]).relu() @ m.b.flatten(1).T, **weights))

    _, forward, _ = _compare_in_bf16(mesh, build, plain.batch())
    assert _gathered_bytes(forward) == [2 * plain.WIDTH * 52 * torch.bfloat16.itemsize // 2]


def test_weights_that_are_cast_after_a_view_are_gathered_in_bf16(ranks):
    ranks.run(_viewed_weights, DP2)


class _Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(131, plain.WIDTH, 0), nn.Sequential(plain.gated(), plain.gated())

    def forward(self, x, y):
        hidden = self.blocks(self.table(x) / 4)
        assert hidden.dtype == torch.float32  # as under autocast
        return F.cross_entropy(F.linear(hidden, self.table.weight).flatten(0, 1), y.flatten())


def _table(mesh):
    model, forward, backward = _compare_in_bf16(mesh, _Tied, plain.text_batch())
    table, *_, head = _gathered_bytes(forward)
    assert table == head == 131 * plain.WIDTH * torch.bfloat16.itemsize // 2
    assert table not in _gathered_bytes(backward)
    predicted = [each.bytes for each in tpcompile.explain(model).collectives if each.phase == "forward"]
    assert sorted(predicted) == sorted(forward.bytes)


def test_table_is_gathered_in_bf16_and_only_for_forward(ranks):
    ranks.run(_table, DP2)


def _often_used_row(mesh):
    model = tpcompile.parallelize(nn.Embedding(4, 2), mesh, param_dtype=torch.bfloat16, backend="eager")
    model(torch.ones(1024, dtype=torch.long)).sum().backward()
    assert model.weight.grad.full_tensor()[1].tolist() == [1024, 1024]  # a sum in bf16 would stop at 256


def test_tables_gradient_is_summed_in_fp32(ranks):
    ranks.run(_often_used_row, DP2)


def _padded_vocabulary(mesh):
    padded = {"table": tpcompile.VocabLayout([72, 72], 131)}
    model, *_ = _compare_in_bf16(mesh, _Tied, plain.text_batch(), overrides=padded)
    [history] = runtime_of(model).last_graphs
    [loss] = history.rewritten.find_nodes(op="call_function", target=torch.ops.tpcompile.head_loss.default)
    assert arg(loss, "widths") == [72, 72]


def test_fused_head_keeps_its_padding(ranks):
    ranks.run(_padded_vocabulary, TP2)
