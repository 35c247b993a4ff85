"""Experts over tp: each rank has its neurons of all of them, and a layer takes one all-reduce each way."""

import random

import parity
import plain_models as plain
import pytest
import torch
import zoo
from parity import DP2, ROWS, TOKENS, TP2, TP3, compare_step, pair

import tpcompile
from tpcompile.ops.grouped import grouped_product
from tpcompile.passes.ir.facts import val
from tpcompile.runtime.call.model import runtime_of

ACTIVATION = ROWS * TOKENS * plain.WIDTH


def _mixture(seed=0, **choices):
    return lambda: plain.WithLoss(plain.Experts(plain.WIDTH, plain.HIDDEN, random.Random(seed), **choices))


def _spelled(mesh, seed, unsort):
    dense, model = pair(_mixture(seed, unsort=unsort, top=2, norm=False), mesh)
    batch = plain.batch()
    batch["x"].requires_grad_()
    step = compare_step(mesh, dense, model, batch)
    assert step.work_share < 0.42 and model.body.router.weight.shard.layout.cut is None
    assert step.forward.collectives == [("all_reduce", ACTIVATION)]
    assert [size for _, size in step.backward.collectives if size > 300] == [ACTIVATION]
    assert step.backward.counts == {"all_reduce": 2}  # and one for the router's weights, with the other small ones


@pytest.mark.parametrize(("seed", "unsort"), list(enumerate(["copy", "index", "put", "add", "scatter"])))
def test_any_spelling_takes_one_all_reduce_of_the_tokens_each_way(ranks, seed, unsort):
    ranks.run(_spelled, TP3, seed, unsort)


def _architecture(mesh, name, changes):
    dense, model = pair(lambda: zoo.build(name, layers=1, **changes), mesh)
    step = compare_step(mesh, dense, model, zoo.batch())
    assert step.work_share < 0.52 and step.bytes_share < 0.52
    agrees = zoo.IS_OLD and "output_router_logits" in changes  # it weighs the rows while they are sorted
    assert step.forward.counts == {"all_reduce": 3 + agrees, "all_gather": 1}  # with the table, attention and the loss
    assert step.forward.sized(ROWS * TOKENS * zoo.WIDTH) == step.backward.sized(ROWS * TOKENS * zoo.WIDTH) == 3
    assert "experts, column" in tpcompile.summary(model)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        pytest.param("gpt-oss", {"experts_implementation": "batched_mm"}, marks=pytest.mark.wide),
        ("qwen2-moe", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
        pytest.param("llama4", {}, marks=pytest.mark.wide),
    ],
)
def test_batched_products_shared_experts_and_the_balancing_loss(ranks, name, changes):
    ranks.run(_architecture, TP2, name, changes)


def _listed(mesh):
    def forward(m, x):
        shares = m.router(x).softmax(-1)
        return sum(shares[..., at, None] * expert(x) for at, expert in enumerate(m.experts))

    def build():
        experts = torch.nn.ModuleList(plain.mlp(torch.nn.Tanh()) for _ in range(3))
        return plain.WithLoss(plain.Function(forward, router=torch.nn.Linear(plain.WIDTH, 3), experts=experts))

    step = compare_step(mesh, *pair(build, mesh), plain.batch())
    assert step.work_share < 0.52 and step.forward.collectives == [("all_reduce", ACTIVATION)]


def test_list_of_mlps_shares_one_all_reduce(ranks):
    ranks.run(_listed, TP2)


def _in_bf16(mesh):
    dense, model = pair(_mixture(top=2, norm=False, bias=True, shared=False), mesh, param_dtype=torch.bfloat16)
    with torch.no_grad():  # so that rounding changes no route
        for each in dense, model:
            each.body.router.bias.copy_(20 * torch.arange(len(each.body.router.bias)))
    step = compare_step(mesh, dense, model, plain.batch(), tolerance=0.06)
    products = runtime_of(model).last_graphs[0].rewritten.find_nodes(op="call_function", target=grouped_product)
    assert {val(node).dtype for node in products} == {torch.bfloat16} and step.forward.bytes == [2 * ACTIVATION]


def test_param_dtype_reaches_the_experts(ranks):
    ranks.run(_in_bf16, TP2)


def _near_tie(mesh):
    """The norm needs the sum while the rows are in expert order. One peer's kernel breaks a tie the other way."""
    dense, model = pair(_mixture(count=3, top=2, norm=True, weighs_first=False), mesh)
    with torch.no_grad():
        for each in dense, model:
            each.body.router.weight.zero_()
            each.body.router.bias.copy_(torch.tensor([1e-6, 0, 3]))
    batch = plain.batch()
    for _ in range(2):
        model(**batch)
    with torch.no_grad():
        model.body.router.bias.piece[1] = 2e-6 * torch.distributed.get_rank()
    parity.assert_close(model(**batch).detach(), dense(**batch).detach())


def test_peers_that_sum_sorted_rows_share_one_routing(ranks):
    ranks.run(_near_tie, TP2)


def _looping(mesh, checkpointed):
    """One dp rank's only token reaches two experts, and the other's tokens reach all."""
    dense, model = pair(
        lambda: zoo.build("gpt-oss", experts_implementation="eager", use_cache=False), mesh, strict=False
    )
    if checkpointed:
        model.gradient_checkpointing_enable()
    ids = torch.stack([torch.full((TOKENS,), 7), torch.arange(20, 20 + TOKENS)])
    with pytest.warns(tpcompile.FallbackWarning, match="graph break"):
        step = compare_step(mesh, dense, model, {"input_ids": ids, "labels": ids})
    return step.forward.counts, step.backward.counts


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.wide
def test_loop_over_the_experts_that_got_tokens_gathers_alike_on_dp_ranks(ranks, checkpointed):
    first, second = ranks.run(_looping, DP2, checkpointed)
    assert first == second


def _saved(mesh):
    dense, model = pair(_mixture(count=5, top=3, norm=False, weighs_first=True), mesh, backend="inductor")
    compare_step(mesh, dense, model, batch := plain.batch())
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape), lambda _: None):
        model(**batch)
    assert any(shape[:1] == (3 * ROWS * TOKENS,) for shape in shapes) and (3 * ROWS * TOKENS, plain.WIDTH) not in shapes


@pytest.mark.wide
def test_sorted_rows_are_picked_again_in_backward(ranks):
    ranks.run(_saved, TP3)
