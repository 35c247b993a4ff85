"""Inductor, the `torch.compile` backends, and how often anything is compiled."""

import copy
from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import BOTH, DP2, TP2, assert_close, compare_step, compare_training, mesh_id, own_rows, pair, randomized
from torch._dynamo.utils import counters

import tpcompile
from tpcompile.passes.joint import pipeline as joint


def _through_inductor(mesh):
    dense, model = pair(lambda: zoo.build("llama-tied", layers=3), mesh, backend="inductor")
    with mock.patch.object(joint, "compile_region", wraps=joint.compile_region) as compiler:
        compare_training(mesh, dense, model, [zoo.batch(seed=seed) for seed in range(3)])
    graphs = [call.args[0].code for call in compiler.call_args_list]
    assert sum("sparse_attention" in code for code in graphs) == 1  # three layers, one compile
    with torch.profiler.profile() as profile:
        model(**own_rows(zoo.batch(), mesh))
    assert sum("CompiledFxGraph" in event.name for event in profile.events()) >= 3
    assert not any(event.name == "aten::silu" for event in profile.events())


def test_llama_trains_through_inductor_with_each_block_compiled_once(ranks):
    ranks.run(_through_inductor, BOTH)


def _twice_after_once(mesh):
    """Inductor would reuse the memory of what a norm and a softmax saved."""

    def forward(m, x):
        return F.rms_norm(m.mlp(F.layer_norm(m.mlp(x), x.shape[-1:]).softmax(-1)).tanh(), x.shape[-1:])

    dense, model = pair(lambda: plain.Function(forward, mlp=plain.gated()), mesh, backend="inductor")
    for each in dense, model:
        each(plain.batch()["x"]).sin().sum().backward()
        result = each(plain.batch()["x"])
        result.sum().backward(retain_graph=True)
        result.cos().sum().backward()
    parity.assert_same_gradients(model, dense, 1e-4)


def test_compiled_backward_runs_twice_after_an_ordinary_step(ranks):
    ranks.run(_twice_after_once, parity.ONE)


def _changing_shapes(mesh, name, backend, shapes):
    dense, model = pair(lambda: zoo.build(name, layers=1), mesh, backend=backend)
    before = counters["stats"]["unique_graphs"]
    for rows, tokens in shapes:
        batch = zoo.batch(name, rows=rows, tokens=tokens)
        losses = [model(**own_rows(batch, mesh)).loss, dense(**batch).loss]
        for loss in losses:
            loss.backward()
        assert_close(losses[0].detach(), losses[1].detach())
        parity.assert_same_gradients(model, dense)
    return counters["stats"]["unique_graphs"] - before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bloom", pytest.param("llama", marks=pytest.mark.wide)])
def test_changing_lengths_recompile_a_bounded_number_of_times(ranks, name):
    shapes = [(4, 11), (4, 13), (6, 9), (2, 17), (8, 5), (3, 30), (5, 8), (7, 12)]
    assert ranks.run(_changing_shapes, TP2, name, "eager", shapes) == [3, 3]


def _ranks_with_different_lengths(mesh, backend):
    """One rank compiles again with dynamic shapes while the other does not."""
    dense, model = pair(plain.LanguageModel, mesh, backend=backend)
    for lengths in [(11, 11), (11, 13), (11, 9)]:
        batches = [plain.text_batch(seed, 2, length) for seed, length in enumerate(lengths)]
        model(**batches[mesh["dp"].get_local_rank()]).backward()
        counts = [(batch["y"] != -100).sum() for batch in batches]
        sum(dense(**batch) * count / sum(counts) for batch, count in zip(batches, counts, strict=True)).backward()
        parity.assert_same_gradients(model, dense)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.wide)])
def test_dp_ranks_with_different_lengths(ranks, backend):
    ranks.run(_ranks_with_different_lengths, DP2, backend)


def _on_dense_model(mesh, backend):
    torch.manual_seed(0)
    dense = randomized(plain.LanguageModel())
    model = copy.deepcopy(dense) if torch.distributed.get_rank() == 0 else plain.LanguageModel()
    compiled = torch.compile(model, backend=backend, options={"mesh": mesh}, fullgraph=True)
    step = compare_step(mesh, dense, compiled, plain.text_batch())
    assert all(type(p) is torch.nn.Parameter and type(p.grad) is torch.Tensor for p in model.parameters())
    assert step.work_share <= 0.52
    with torch.no_grad():
        logits = compiled(plain.text_batch()["x"])
    assert type(logits) is torch.Tensor
    assert_close(logits, dense(plain.text_batch()["x"]).detach())


@pytest.mark.parametrize(
    ("backend", "shape"),
    [("tpcompile_eager", BOTH), pytest.param("tpcompile", TP2, marks=pytest.mark.wide)],
    ids=mesh_id,
)
def test_backend_splits_the_work_of_a_model_that_stays_whole(ranks, backend, shape):
    ranks.run(_on_dense_model, shape, backend)


def _broken_dense_model(mesh):
    def forward(m, x):
        for layer in (m.first, m.second):
            torch._dynamo.graph_break()  # in a loop, so Dynamo gives up this frame
            x = m.plain(layer(x))
        return x

    torch.manual_seed(0)
    dense = plain.Function(forward, first=plain.gated(), second=plain.gated(), plain=torch.nn.Linear(24, 24))
    model = copy.deepcopy(dense)
    dense(plain.batch()["x"]).square().mean().backward()
    compiled = torch.compile(model, backend="tpcompile_eager", options={"mesh": mesh})
    compiled(own_rows(plain.batch(), mesh)["x"]).square().mean().backward()
    parity.assert_same_gradients(model, dense)


def test_backend_averages_the_gradients_of_code_behind_a_graph_break(ranks):
    ranks.run(_broken_dense_model, BOTH)


def _only_sharded(mesh, name):
    build, batch = (
        (lambda: zoo.build(name, layers=1), zoo.batch()) if name else (plain.LanguageModel, plain.text_batch())
    )
    dense, model = pair(build, mesh, backend=None)
    compiled = torch.compile(model, backend="tpcompile_eager", options={"mesh": mesh})
    assert compare_step(mesh, dense, compiled, batch).work_share <= 0.52


@pytest.mark.parametrize("name", ["llama", None])
def test_backend_on_a_model_that_was_only_sharded(ranks, name):
    ranks.run(_only_sharded, BOTH, name)


def _function_with_loss(mesh, backend):
    def loss_of(model, batch):
        return F.cross_entropy(model(batch["x"]).flatten(0, 1), batch["y"].flatten())

    dense, model = pair(plain.LanguageModel, mesh, backend=backend)
    compiled = torch.compile(loss_of, backend="tpcompile_eager", options={"mesh": mesh}, fullgraph=True)
    step = compare_step(
        mesh, dense, model, plain.text_batch(), loss_of=lambda m, b: (loss_of if m is dense else compiled)(m, b)
    )
    assert step.work_share <= 0.52
    assert step.forward.sized(6 * 2 * parity.TOKENS, "all_gather") == 1  # the loss's statistics, and no logits


@pytest.mark.parametrize("backend", ["eager", None])
def test_backend_on_a_function_sees_its_loss(ranks, backend):
    ranks.run(_function_with_loss, BOTH, backend)


def _without_mesh(mesh):
    with pytest.raises(Exception, match="need a mesh"):
        torch.compile(plain.gated(), backend="tpcompile_eager")(plain.batch()["x"])


def test_backend_without_a_mesh_says_so(ranks):
    ranks.run(_without_mesh, parity.ONE)


def _checkpoint_and_dropout_in_inductor(mesh):
    def build():
        parts = {
            "mlp": plain.mlp(torch.nn.Sequential(torch.nn.GELU(), torch.nn.Dropout(0.3))),
            "drop": torch.nn.Dropout(0.3),
        }
        block = plain.Function(lambda m, x: x + m.drop(m.mlp(x)), **parts)
        run = torch.utils.checkpoint.checkpoint
        return plain.Function(
            lambda m, x: run(m.block, x, use_reentrant=False) if m.saves else m.block(x), block=block, saves=False
        )

    _, model = pair(build, mesh, backend="inductor")
    results = []
    for model.saves in (False, True):
        model(plain.batch()["x"]).sum().backward()  # compiling is not measured
        model.zero_grad()
        torch.manual_seed(torch.distributed.get_rank())
        output = model(plain.batch()["x"])
        work = parity.measure(output.square().sum().backward).work
        results.append((output.detach(), model.block.mlp[0].weight.grad.full_tensor(), work))
    assert_close(results[1][0], results[0][0])
    assert_close(results[1][1], results[0][1])
    assert results[1][2] > results[0][2]
    return results[0][0].tolist()


@pytest.mark.wide
def test_recomputation_repeats_dropout_in_inductor(ranks):
    first, second = ranks.run(_checkpoint_and_dropout_in_inductor, TP2)
    assert first == second


def test_entry_points_are_registered():
    assert {"tpcompile", "tpcompile_eager"} <= set(torch.compiler.list_backends())
    assert torch._dynamo.lookup_backend("tpcompile").__module__.startswith(tpcompile.__name__)


def _zeros_from_some_ranks(mesh):
    """Of 3 KV heads on 4 ranks, one is shared. The ranks that do not hold it add zeros to its gradient."""

    def attend(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (12, 3)).transpose(1, 2).split([6, 3, 3], 1)
        return x + m.out(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))

    def build():
        parts = {"qkv": torch.nn.Linear(plain.WIDTH, 36), "out": torch.nn.Linear(18, plain.WIDTH)}
        return plain.WithLoss(plain.Function(attend, **parts))

    step = compare_step(mesh, *pair(build, mesh, backend="inductor"), plain.batch())
    return step.forward.collectives, step.backward.collectives


@pytest.mark.wide
def test_compiled_ranks_that_send_only_zeros_keep_the_order(ranks):
    first, *others = ranks.run(_zeros_from_some_ranks, parity.TP4)
    assert all(other == first for other in others) and len(first[0]) == 1 and first[1]
