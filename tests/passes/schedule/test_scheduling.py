"""What is sent when: kept weights, overlap, large tables, fused siblings, `no_sync` and replicas."""

import contextlib
from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from parity import DP2, TP2, assert_close, compare_step, compare_training, measure, mesh_id, own_rows, pair
from torch import nn

import tpcompile
from tpcompile.distributed import collectives, identifiers
from tpcompile.distributed.layout import aligned_widths
from tpcompile.passes.schedule import flat_shard


def _stack():
    return plain.WithLoss(nn.Sequential(*(plain.gated() for _ in range(3))))


def _kept(mesh):
    for keep, gathers in ((False, {"all_gather": 3}), (True, {})):
        step = compare_step(mesh, *pair(_stack, mesh, keep_weights=keep), plain.batch())
        assert step.backward.counts == {"all_to_all": 3, "all_reduce": 1, **gathers}


def test_keep_weights_saves_the_gathers_of_backward(ranks):
    ranks.run(_kept, DP2)


#: The autograd node of a wait for gradients. Over dp alone, the only other of its kind is the mean loss's.
WAIT = "_WithBackwardBackward"


def _order_of(function, names):
    with torch.profiler.profile() as profile:
        function()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return "".join(names.get(event.name, "") for event in events)


def _reduce_scatter_overlap(mesh):
    _, model = pair(_stack, mesh)
    loss = model(**own_rows(plain.batch(), mesh))
    order = _order_of(loss.backward, {"c10d::alltoall_base_": "(", WAIT: ")", "SiluBackward0": "work"})
    order = order.removeprefix(")")  # the loss's own
    assert order == "work(work)(work)()"


def test_reduce_scatter_runs_beside_the_next_blocks_backward(ranks):
    ranks.run(_reduce_scatter_overlap, DP2)


def _all_reduce_overlap(mesh):
    def build():
        body = plain.Function(lambda m, x: m.mlp(x * m.scale), mlp=plain.gated(), scale=plain.weight(plain.WIDTH))
        body.mlp.gate, body.mlp.up = (nn.Linear(plain.WIDTH, 51) for _ in range(2))  # ranks differ in size
        body.mlp.down = nn.Linear(51, plain.WIDTH)
        return plain.WithLoss(nn.Sequential(plain.gated(), body))

    dense, model = pair(build, mesh, backend="inductor")
    compare_step(mesh, dense, model, plain.batch())
    names = {"c10d::allreduce_": "(", "_c10d_functional::wait_tensor": ")", "aten::mm": "m", "aten::addmm": "m"}
    losses = []
    forward = _order_of(lambda: losses.append(model(**plain.batch())), names)
    assert forward == ")" + "mm()" * 2  # the wait for the peers' check comes first; gate and up are one product
    return _order_of(losses[0].backward, names)


def test_input_gradients_all_reduce_runs_beside_the_weight_gradients_product(ranks):
    first, second = ranks.run(_all_reduce_overlap, TP2)
    assert first == second and first.startswith("mm(mm)")


def _saved_for_backward(mesh):
    """With one token, whatever is large is a weight."""

    def block():
        parts = {"gate": nn.Linear(96, 128), "up": nn.Linear(96, 128), "down": nn.Linear(128, 96)}
        return plain.Function(lambda m, x: x + m.down(F.silu(m.gate(x)) * m.up(x)), **parts)

    dense, model = pair(lambda: nn.Sequential(block(), block(), block()), mesh, backend="inductor")
    x, saved = torch.ones(1, 96, requires_grad=True), []
    model(x).sum().backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        model(x)
    smallest = min(weight.nbytes for weight in dense.parameters() if weight.ndim == 2)
    assert sum(tensor.nbytes >= smallest for tensor in saved) == 9
    assert max(tensor.untyped_storage().nbytes() for tensor in saved) < smallest


def test_inductor_keeps_no_gathered_weight_for_backward(ranks):
    ranks.run(_saved_for_backward, DP2)


def _large_table(mesh):
    ranks = mesh["dp"].size()
    with mock.patch.object(flat_shard, "LARGE", 131 * 24), mock.patch.object(collectives, "_LARGE_BYTES", 2**10):
        dense, model = pair(lambda: nn.Sequential(nn.Embedding(131, 24), plain.gated(), nn.Linear(24, 131)), mesh)
        x = plain.text_batch(rows=6)["x"]
        for each, rows in ((dense, x), (model, own_rows(x, mesh))):
            backward = measure(each(rows).square().mean().backward)
    parity.assert_same_gradients(model, dense)
    assert backward.sized(ranks * identifiers.BITS, "all_to_all") == 1  # the table's, which has nothing to go with
    # The table is not gathered again. Large are the MLP and the head's weight both ways, and the table's gradient.
    assert backward.counts == {"all_gather": 1, "all_to_all": 2 + 5 * (ranks - 1)}


def test_large_weights_travel_alone(ranks):
    ranks.run(_large_table, (3, 1))


def _no_sync(mesh):
    dense, model = pair(plain.LanguageModel, mesh)

    def step(seed, deferred):
        dense(**plain.text_batch(seed)).backward()
        with tpcompile.no_sync(model) if deferred else contextlib.nullcontext():
            return measure(model(**own_rows(plain.text_batch(seed), mesh)).backward).counts

    step(0, False)
    usual = step(0, False)
    assert all("all_to_all" not in step(seed, True) for seed in (1, 2))
    assert step(3, False) == usual
    assert measure(torch.optim.SGD(model.parameters(), 0).step).collectives == []
    parity.assert_same_gradients(model, dense)

    step(4, True)  # a loop that never leaves the block, or that drops what it has, is right too
    norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, dense)]
    assert_close(*norms)
    for set_to_none in (True, False):
        step(5, True)
        for each in (dense, model):
            each.zero_grad(set_to_none)
        step(6, True)
        [grad] = torch.autograd.grad(model(**own_rows(plain.text_batch(7), mesh)), [model.out.weight])
        assert_close(grad, torch.autograd.grad(dense(**plain.text_batch(7)), [dense.out.weight])[0])
        parity.assert_same_gradients(model, dense)


@pytest.mark.parametrize("shape", [parity.BOTH, (2, 2, 1)], ids=mesh_id)
def test_no_sync_averages_once(ranks, shape):
    ranks.run(_no_sync, shape)


def _replicas(mesh, folder):
    dense, model = pair(plain.LanguageModel, mesh)
    compare_training(mesh, dense, model, [plain.text_batch(seed) for seed in range(2)])
    step = compare_step(mesh, dense, model, plain.text_batch())
    assert step.bytes_share < 0.75  # the table of positions stays whole over tp
    predicted = [each for each in tpcompile.explain(model).collectives if each.phase == "backward"]
    assert sorted(each.bytes for each in predicted) == sorted(step.backward.bytes)
    assert any(each.axis == "dp_replicate" for each in predicted)

    tpcompile.save(folder / "checkpoint", model)
    tpcompile.export(folder / "export", model)
    for load, name in ((tpcompile.load, "checkpoint"), (lambda at, to: tpcompile.load_weights(to, at), "export")):
        other = tpcompile.parallelize(plain.LanguageModel(), mesh, backend=None)
        load(folder / name, other)
        for key, value in tpcompile.full_state_dict(other).items():
            assert_close(value, dense.state_dict()[key], key, 1e-4)

    drop = plain.Function(lambda m, x: F.dropout(m.mlp(x)), mlp=plain.gated())
    torch.manual_seed(0)
    return tuple((tpcompile.parallelize(drop, mesh, backend="eager")(plain.batch()["x"]) == 0).flatten().tolist())


@pytest.mark.parametrize("shape", [(2, 2, 1), (2, 1, 2)], ids=mesh_id)
def test_dp_replicate_trains_saves_and_draws_like_dp(ranks, shape, tmp_path):
    masks = ranks.run(_replicas, shape, tmp_path)
    assert len(set(masks)) == 4 // shape[-1]


def _all_reduce_of_replicas_overlap(mesh):
    _, model = pair(_stack, mesh)
    loss = model(**own_rows(plain.batch(), mesh))
    names = {"c10d::alltoall_base_": "S", "c10d::allreduce_": "R", WAIT: ")", "SiluBackward0": "work"}
    return _order_of(loss.backward, names).removeprefix(")RR")  # the loss's own


def test_all_reduce_over_replicas_runs_beside_the_block_after_next(ranks):
    """S starts a block's reduce-scatter. The wait for that starts its all-reduce, R."""
    order = "workS" + "work)RS" + "work)R)S" + ")R))"
    assert set(ranks.run(_all_reduce_of_replicas_overlap, (2, 2, 1))) == {order}


@given(total=st.integers(1, 200_000), parts=st.integers(1, 64))
def test_wide_shares_are_multiples_of_eight_and_nearly_equal(total, parts):
    *widths, last = aligned_widths(total, parts)
    wide = total // parts >= 256
    assert sum(widths) + last == total and len(widths) == parts - 1
    assert max([*widths, last]) - min([*widths, last]) <= (8 if wide else 1)
    assert not wide or all(width % 8 == 0 for width in widths)


def _averaged_in(mesh, **options):
    """Three ranks' gradients are 1, 2⁻⁸ and -1. In bf16 the first two add up to 1."""
    with mock.patch.object(collectives, "_LARGE_BYTES", 0):  # so that gloo's terms are added one by one
        model = tpcompile.parallelize(nn.Linear(3, 1, bias=False).bfloat16(), mesh, backend="eager", **options)
        sent = measure(model(torch.full((1, 3), [1, 2**-8, -1][mesh.get_rank()]).bfloat16()).sum().backward)
    return model.weight.grad.full_tensor().flatten().tolist(), sent.bytes[-1]


def test_gradients_of_bf16_weights_are_averaged_in_fp32(ranks):
    wide, wide_bytes = ranks.run(_averaged_in, (3, 1))[0]
    narrow, narrow_bytes = ranks.run(_averaged_in, (3, 1), reduce_dtype=torch.bfloat16)[0]
    assert wide == [torch.tensor(2**-8 / 3).bfloat16().item()] * 3
    assert 0 in narrow and wide_bytes == 2 * narrow_bytes
