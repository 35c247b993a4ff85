"""Dropout and sampling, with a different seed on every rank."""

import random
import warnings
from unittest import mock

import numpy as np
import parity
import plain_models as plain
import pytest
import torch
import torch.distributed as dist
import transformers
import zoo
from parity import BOTH, TP2, TP4, assert_close, mesh_id, own_rows, pair
from ranks import wide
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import tpcompile
from tpcompile.passes.ir.graph import is_random
from tpcompile.passes.joint import pipeline as joint


def _masks(mesh):
    def forward(m, x):
        hidden = m.drop(m.up(x) * 0 + 1)
        return hidden, m.drop(m.down(hidden) * 0 + 1)

    parts = {"up": nn.Linear(plain.WIDTH, 51), "down": nn.Linear(51, plain.WIDTH), "drop": nn.Dropout(0.5)}
    model = tpcompile.parallelize(plain.Function(forward, **parts), mesh, backend="eager")
    runs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed + 10 * mesh["tp"].get_local_rank())  # dp peers have equal seeds, tp peers do not
        torch.rand(mesh["tp"].get_local_rank())
        runs.append([each.detach().bool().numpy() for each in model(plain.batch()["x"])])
    return runs


def test_masks_are_shared_independent_and_repeatable(ranks):
    results = ranks.run(_masks, BOTH)
    (split, replicated), again, other_seed = results[0]
    assert (replicated == results[1][0][1]).all()
    assert (split == again[0]).all() and (replicated == again[1]).all()
    independent = [
        (split[..., :25], split[..., 26:]),
        (split, results[2][0][0]),
        (replicated, results[2][0][1]),
        (split, other_seed[0]),
    ]
    for first, second in independent:
        assert 0.42 < (first == second).mean() < 0.58
    assert not (split[0, 0, :25] == split[0, 0, 26:]).all() and 0.45 < split.mean() < 0.55


def _replicas(mesh, name, changes):
    _, model = pair(lambda: zoo.build(name, **changes), mesh)
    torch.manual_seed(dist.get_rank())
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(5):
        losses.append(model(**own_rows(zoo.batch(name), mesh)).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses], [
        p.piece.tolist() for p in model.parameters() if p.shard.layout.cut is None
    ]


@pytest.mark.wide
def test_replicas_stay_bit_equal_with_uneven_heads(ranks):
    changes = {"n_head": 3, "attn_pdrop": 0.2, "resid_pdrop": 0.2, "embd_pdrop": 0.2}
    first, second, third, fourth = ranks.run(_replicas, BOTH, "gpt2", changes)
    assert first == second and third == fourth and first[1]


def _directional_derivative(mesh):
    """With the masks fixed by the seed, the gradient must predict the loss's change."""
    _, model = pair(lambda: zoo.build("t5", layers=1, dropout_rate=0.2).double(), mesh)

    def loss():
        torch.manual_seed(dist.get_rank())
        return model(**zoo.batch("t5"), use_cache=False).loss

    loss().backward()
    slope, values = sum(p.grad.full_tensor().square().sum() for p in model.parameters()), []
    for step in (1e-5, -2e-5):
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=step)
        values.append(loss().detach())
    assert_close((values[0] - values[1]) / 2e-5, slope, tolerance=1e-2)


def test_gradient_under_dropout_is_that_of_the_loss(ranks):
    ranks.run(_directional_derivative, TP2)


def _recomputed(mesh):
    _, model = pair(lambda: zoo.build("gpt2", layers=1, attn_pdrop=0.3, resid_pdrop=0.3), mesh)
    batch, gradients = own_rows(zoo.batch("gpt2"), mesh) | {"use_cache": False}, []

    def around_the_model():
        return checkpoint(lambda: model(**batch).loss, use_reentrant=False)

    def inside_the_model():
        model.gradient_checkpointing_enable()
        return model(**batch).loss

    for run in (lambda: model(**batch).loss, around_the_model, inside_the_model):
        torch.manual_seed(dist.get_rank())
        model.zero_grad()
        run().backward()
        gradients.append(model.transformer.wte.weight.grad.full_tensor())
    assert_close(gradients[1], gradients[0])
    assert_close(gradients[2], gradients[0])


@pytest.mark.slow
def test_recomputation_repeats_the_masks(ranks):
    ranks.run(_recomputed, BOTH)


def _assert_backward_has_forwards_masks(loss, linear):
    """The loss is linear in this weight, and so equals the weight times its gradient."""
    loss.backward()
    assert_close(
        (linear.weight.full_tensor() * linear.weight.grad.full_tensor()).sum().detach(), loss.detach(), "", 1e-4
    )


def _dropped(m, x):
    return m.drop(m.down(m.drop(m.up(x).tanh())))


def _block(forward=_dropped):
    linears = {"up": nn.Linear(plain.WIDTH, 16), "down": nn.Linear(16, plain.WIDTH, bias=False)}
    return plain.Function(forward, drop=nn.Dropout(), **linears)


def _compiled_recomputation(mesh, how):
    _, model = pair(_block, mesh, backend="inductor", recompute=None if how == "reentrant" else how)
    x, before = plain.batch()["x"].to(mesh.device_type).requires_grad_(), counters["stats"]["unique_graphs"]
    result = checkpoint(model, x, use_reentrant=True) if how == "reentrant" else model(x)
    _assert_backward_has_forwards_masks(result.sum(), model.down)
    graphs = 2 if how == "reentrant" else 1  # its forward runs without gradients
    assert counters["stats"]["unique_graphs"] == before + graphs


@pytest.mark.gpu
@pytest.mark.parametrize("how", wide(["selective", "full", "reentrant"], but=["selective"]))
def test_recomputation_under_inductor_repeats_the_masks(device_ranks, how):
    device_ranks.run(_compiled_recomputation, TP2, how)


def _drawing_by_graph(module, *others):
    """As Inductor's, a region's masks follow from its graph."""

    def run(*args):
        torch.rand(torch.is_grad_enabled() * any(map(is_random, module.graph.nodes)))
        return module.forward(*args)

    return run


def _nested(mesh):
    def forward(m, x):
        m.count += torch.is_grad_enabled()
        return _dropped(m, x)

    def calling(x, outer, *inner):
        return checkpoint(lambda x: calling(x, *inner) if inner else model(x), x, use_reentrant=outer)

    model = _block(forward)
    model.register_buffer("count", torch.zeros(()))
    model = tpcompile.parallelize(model, mesh)
    with mock.patch.object(joint, "compile_region", _drawing_by_graph), warnings.catch_warnings(action="ignore"):
        for kinds in [True], [False], [True, False], [False, True]:
            model.zero_grad()
            _assert_backward_has_forwards_masks(calling(plain.batch()["x"].requires_grad_(), *kinds).sum(), model.down)
            assert kinds != [True] or model.count == 1


def test_reentrant_checkpoint_has_the_same_masks_in_both_graphs_and_leaves_gradients_off(ranks):
    ranks.run(_nested, TP2)


def _with_break(m, x):
    hidden = m.down(m.up(x))
    torch._dynamo.graph_break()
    return m.drop(hidden)


def _call_between(mesh, reseeds):
    def forward(m, x):
        if reseeds:
            torch.manual_seed(3)
        return checkpoint(m.block, x, use_reentrant=False)

    _, model = pair(lambda: plain.Function(forward, block=_block(_with_break)), mesh)
    with warnings.catch_warnings(action="ignore"):
        loss = model(x := plain.batch()["x"]).sum()
        with torch.no_grad():
            model.eval()(x)
        _assert_backward_has_forwards_masks(loss, model.train().block.down)


@pytest.mark.parametrize("reseeds", [False, True])
def test_call_in_eval_mode_between_forward_and_backward_changes_no_mask(ranks, reseeds):
    ranks.run(_call_between, TP2, reseeds)


def _number_in_a_checkpoint(mesh):
    def scaled(hidden):
        torch._dynamo.graph_break()
        return hidden * torch.rand(())

    _, model = pair(lambda: _block(lambda m, x: checkpoint(scaled, m.down(m.up(x)), use_reentrant=False)), mesh)
    with warnings.catch_warnings(action="ignore"):
        (loss := model(plain.batch()["x"]).sum()).backward()
    return loss.item(), (model.down.weight.full_tensor() * model.down.weight.grad.full_tensor()).sum().item()


def test_single_number_in_an_uncompiled_checkpoint_is_the_same_when_recomputed(ranks):
    (first, product), (second, _) = ranks.run(_number_in_a_checkpoint, parity.DP2)
    assert product == pytest.approx((first + second) / 2, rel=1e-4)


class _Noise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + torch.randn_like(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


def _hidden_draws(mesh):
    def uncaptured(m, x):
        m.up.weight.data.clamp_(-1, 1)
        return nn.functional.dropout(m.down(m.up(x)), training=True)

    noisy = torch.compile(_block(lambda m, x: _Noise.apply(x * 2)), backend="tpcompile_eager", options={"mesh": mesh})
    _, model = pair(lambda: _block(uncaptured).eval(), mesh, strict=False)
    torch.manual_seed(dist.get_rank())
    with warnings.catch_warnings(action="ignore"):
        return [each(plain.batch()["x"].requires_grad_()).tolist() for each in (noisy, model)]


def test_peers_share_draws_in_a_custom_function_and_in_a_graph_that_runs_as_it_is(ranks):
    first, second = ranks.run(_hidden_draws, TP2)
    assert [ours == theirs for ours, theirs in zip(first, second, strict=True)] == [True, True]


def _uncompiled_dropout_in_eval_mode(mesh):
    uncompiled = torch.compiler.disable(lambda drop, x: drop(x))
    _, model = pair(lambda: _block(lambda m, x: uncompiled(m.drop, m.down(m.up(x)))).eval(), mesh)
    x, before = plain.batch()["x"], torch.manual_seed(dist.get_rank()).get_state()
    with warnings.catch_warnings(action="ignore"):
        model(x)
        assert torch.get_rng_state().equal(before)
        model.drop.train()
        return [model(x).tolist() for _ in range(2)]


def test_peers_share_the_masks_of_a_dropout_that_is_on_in_an_eval_model(ranks):
    first, second = ranks.run(_uncompiled_dropout_in_eval_mode, TP2)
    assert first == second and first[0] != first[1]


def _greedy(mesh, name, options):
    dense, model = (each.eval() for each in pair(lambda: zoo.build(name, layers=1), mesh))
    ids = zoo.batch(name, tokens=5)["input_ids"][:2]
    options |= {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    before = counters["stats"]["unique_graphs"]
    output = model.generate(ids, return_dict_in_generate=True, **options)
    expected = dense.generate(ids, return_dict_in_generate=True, **options)
    assert torch.equal(output.sequences, expected.sequences)
    assert counters["stats"]["unique_graphs"] - before <= 4
    ours, theirs = (
        getattr(c, "self_attention_cache", c).layers[0].keys for c in (output.past_key_values, expected.past_key_values)
    )
    assert_close(ours, theirs)
    return ours.local.shape[1], parity.measure(lambda: model.generate(ids, **options)).counts["all_gather"]


@pytest.mark.parametrize(
    ("name", "shape", "options", "heads"),
    [
        ("llama-9-heads", TP2, {}, [2, 1]),
        pytest.param("llama", TP4, {"num_beams": 3}, [1, 1, 1, 1], marks=pytest.mark.wide),
        pytest.param("gemma2", TP2, {}, [1, 1], marks=pytest.mark.wide),
        pytest.param("t5", TP2, {"num_beams": 2}, [2, 2], marks=pytest.mark.wide),
    ],
    ids=mesh_id,
)
def test_generate_equals_dense_and_caches_only_own_heads(ranks, name, shape, options, heads):
    sums = 4 if name == "t5" else 3  # on the CPU, each of the 23 steps gathers these beside its logits
    assert ranks.run(_greedy, shape, name, options) == [(count, 24 + 23 * sums) for count in heads]


def _stopping_apart(mesh):
    dense, model = (each.eval() for each in pair(lambda: zoo.build("llama", layers=1), mesh))
    ids = zoo.batch(tokens=5)["input_ids"][:2]
    stop = dense.generate(ids[:1], max_new_tokens=2, do_sample=False)[0, -1].item()
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": stop}
    ours, theirs = (each.generate(own_rows(ids, mesh), **options) for each in (model, dense))
    assert torch.equal(ours, theirs)
    torch.manual_seed(dist.get_rank())
    return ours.shape[1], model.generate(ids[:1], max_new_tokens=8, min_new_tokens=8, do_sample=True).tolist()


@pytest.mark.wide
def test_dp_ranks_stop_apart_and_tp_peers_sample_alike(ranks):
    first, second, third, fourth = ranks.run(_stopping_apart, BOTH)
    assert first == second and third == fourth
    assert first[0] < third[0] and first[1] != third[1]


def _python_draws(mesh):
    def forward(m, x):
        for layer in m.layers:
            x = x + layer(x) if random.random() < 0.5 else x
        return x

    rank, x = mesh["tp"].get_local_rank(), plain.batch()["x"].requires_grad_()
    dense, model = pair(lambda: plain.Function(forward, layers=nn.ModuleList(plain.gated() for _ in range(3))), mesh)
    for step in range(3):
        results = []
        for each, offset in ((dense, 0), (model, 100 * rank)):
            random.seed(step + offset)
            with warnings.catch_warnings(action="ignore"):  # a branch on a draw breaks the graph
                results.append(each(x))
            results[-1].square().mean().backward()
        assert_close(results[1].detach(), results[0].detach())
    parity.assert_same_gradients(model, dense)


def test_tp_peers_take_the_first_ones_python_draws(ranks):
    ranks.run(_python_draws, TP2)


def _masked_speech(mesh):
    """SpecAugment draws its masks with NumPy."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolutions = {"conv_dim": (8,), "conv_kernel": (3,), "conv_stride": (2,), "num_conv_pos_embedding_groups": 2}
    rates = dict.fromkeys(["hidden_dropout", "activation_dropout", "attention_dropout", "layerdrop"], 0.0)
    config = transformers.Wav2Vec2Config(**sizes, **convolutions, **rates, mask_time_prob=0.3, mask_time_length=2)
    dense, model = pair(lambda: transformers.Wav2Vec2Model(config), mesh, strict=False)
    results, sound = [], torch.linspace(0, 50, 120).sin().view(2, 60)
    for each, seed in ((dense, 0), (model, mesh["tp"].get_local_rank())):
        np.random.seed(seed)
        # Dynamo would move some of the draws to torch's generator, and the masks could not be compared.
        with warnings.catch_warnings(action="ignore"), torch._dynamo.config.patch(use_numpy_random_stream=True):
            results.append(each(sound).last_hidden_state)
        results[-1].sin().mean().backward()
    assert_close(results[1].detach(), results[0].detach())
    parity.assert_same_gradients(model, dense, 1e-4)


def test_speech_model_masks_the_same_frames_on_tp_peers(ranks):
    ranks.run(_masked_speech, TP2)


def _one_draw_for_each_row(mesh):
    """As in DropPath. It is no draw that steers the model, though a batch may have one row."""

    def forward(m, x):
        return m.mlp(x * 0) * 0 + torch.rand(len(x), 1, 1) + torch.rand(len(x))[:, None, None]

    _, model = pair(lambda: plain.Function(forward, mlp=plain.gated()), mesh)
    torch.manual_seed(0)
    draws = [model(plain.batch()["x"][:rows]) for rows in (1, 1 + dist.get_rank())]
    return draws[0][0, 0, 0].item()


def test_draws_for_a_batch_of_one_row_are_each_dp_ranks_own(ranks):
    first, second = ranks.run(_one_draw_for_each_row, parity.DP2)
    assert first != second


def _one_rank_draws_beside_the_trace(mesh):
    def forward(m, x):
        if not torch.compiler.is_dynamo_compiling() and dist.get_rank():  # as a logger's thread might
            random.random()
        return m.mlp(x)

    for options in ({}, {"example_inputs": (plain.batch()["x"],)}):
        dense, model = pair(lambda: plain.Function(forward, mlp=plain.gated()), mesh, **options)
        assert_close(model(plain.batch()["x"]).detach(), dense.mlp(plain.batch()["x"]).detach())


def test_tp_peers_agree_on_whether_python_draws(ranks):
    ranks.run(_one_rank_draws_beside_the_trace, TP2)
