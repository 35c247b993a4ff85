"""Products that share a result, and thin products in bf16, under Inductor."""

import contextlib
from collections import Counter
from unittest import mock

import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
from eight_bits import at_any_size, distance, step
from parity import ONE, TP2, assert_close, compare_step, pair
from torch import nn

from tpcompile.compat.dispatch import SCALED_ADDMM, SCALED_MM
from tpcompile.ops.products import add_product
from tpcompile.passes.joint import nodes, pipeline, sums, thin_products

aten = torch.ops.aten
#: None of these is thin, and on two ranks the neurons are still too many for `fuse_siblings`.
WIDTH, NEURONS, TOKENS = 144, 1040, 136


def _mlp(dtype=torch.float32, scale=1.5, bias=False):
    def adapted(m, name, x):
        """As PEFT's LoRA layer."""
        base, a, b = (getattr(m, f"{name}_{part}") for part in ("base", "a", "b"))
        result = base(x)
        return (result + b(a(x.to(a.weight.dtype))) * scale).to(result.dtype)

    def forward(m, x):
        x = x.to(m.gain.dtype) * m.gain
        return adapted(m, "down", F.silu(adapted(m, "gate", x)) * adapted(m, "up", x))

    layers = {}
    for name, (before, after) in {"gate": (WIDTH, NEURONS), "up": (WIDTH, NEURONS), "down": (NEURONS, WIDTH)}.items():
        layers[f"{name}_base"] = nn.Linear(before, after, bias, dtype=dtype).requires_grad_(False)
        layers[f"{name}_a"], layers[f"{name}_b"] = nn.Linear(before, 4, False), nn.Linear(4, after, False)
    return plain.Function(forward, gain=nn.Parameter(torch.randn(WIDTH, dtype=dtype)), **layers)


def _rows(tokens=TOKENS):
    return torch.randn(2, tokens, WIDTH, generator=torch.Generator().manual_seed(0))


@contextlib.contextmanager
def _as_on_a_gpu():
    """Runs a GPU's passes too, and gives the products that they leave, as (op, operands' dtype)."""
    found = Counter()

    def for_the_cpu(graph):
        for node in list(graph.nodes):
            if node.target in (aten.mm.default, aten.mm.dtype, add_product):
                found[node.target, nodes.value(node.args[1]).dtype] += 1
            if node.target is aten.mm.dtype:
                add = nodes.Before(node)
                add.replace_by(add(aten.mm.default, *(add.cast(each, torch.float32) for each in node.args[:2])))

    with (
        mock.patch.object(pipeline, "EVERYWHERE", (*pipeline.ON_A_GPU, *pipeline.EVERYWHERE, for_the_cpu)),
        mock.patch.object(thin_products, "_LARGE", 1),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield found


def _in_place(mesh, options, tokens):
    dense, model = pair(lambda: _mlp(**options), mesh, backend="inductor")
    for count in tokens:
        step = compare_step(mesh, dense, model, {"x": _rows(count)}, loss_of=lambda m, b: m(**b).square().mean())
    assert step.work_share < (0.55 if mesh["tp"].size() > 1 else 1.01)
    with torch.profiler.profile() as profile:
        model(x=_rows(count)).sum().backward()
    calls = Counter(event.name for event in profile.events())
    assert not calls["tpcompile::add_product"]  # which would copy
    return calls["aten::addmm_"]


@pytest.mark.parametrize(
    ("shape", "options", "tokens", "count"),
    [
        # Three results, two inputs' gradients of which one has three terms, and six scaled gradients.
        (TP2, {}, [TOKENS], 3 + 3 + 6),
        pytest.param(ONE, {"bias": True}, [TOKENS, TOKENS + 3], 3 + 3 + 6, marks=pytest.mark.wide),
        pytest.param(ONE, {"scale": 0.0}, [TOKENS], 3, marks=pytest.mark.wide),
    ],
)
def test_terms_are_added_by_their_products(ranks, shape, options, tokens, count):
    assert set(ranks.run(_in_place, shape, options, tokens)) == {count}


def _shared_term(mesh):
    def forward(m, x):
        x = x * m.gain
        return m.first(x) + m.second(m.first(x))

    def build():
        first, second = (nn.Linear(NEURONS, NEURONS, bias=False).requires_grad_(False) for _ in range(2))
        return plain.Function(forward, gain=plain.weight(NEURONS), first=first, second=second)

    x = torch.randn(2, 5, NEURONS)
    for theirs, ours in zip(*(_results(each, x) for each in pair(build, mesh, backend="inductor")), strict=True):
        assert_close(ours, theirs)


def test_a_term_that_another_product_reads_is_not_overwritten(ranks):
    ranks.run(_shared_term, ONE)


def _results(model, x):
    result = model(x)
    result.double().square().mean().backward()
    gradients = (each.grad for each in model.parameters() if each.requires_grad)
    return [result.detach(), *(each.full_tensor() if hasattr(each, "shard") else each for each in gradients)]


def _fp32_adapters(mesh):
    dense, uncompiled = pair(lambda: _mlp(torch.bfloat16), mesh)
    theirs, exact = _results(uncompiled, _rows()), _results(dense.double(), _rows().double())
    with _as_on_a_gpu() as found:
        ours = _results(pair(lambda: _mlp(torch.bfloat16), mesh, backend="inductor")[1], _rows())
    for own, eager, true in zip(ours, theirs, exact, strict=True):
        assert (own - true).norm() <= 1.25 * (eager - true).norm()
    assert found[aten.mm.dtype, torch.bfloat16] and {dtype for _, dtype in found} == {torch.bfloat16}, found


@pytest.mark.parametrize("shape", [ONE, pytest.param(TP2, marks=pytest.mark.wide)])
def test_fp32_adapters_on_a_bf16_base_are_as_exact_as_in_eager_code(ranks, shape):
    ranks.run(_fp32_adapters, shape)


def _projected(m, x):
    return F.linear((x > -1) * x.float() * 3, m.weight)  # as dropout is written


def _distances(m, x):
    near = x[..., :8].float()
    return (near.square().sum(-1, keepdim=True) + F.linear(near, m.weight[:, :8]) * -2).bfloat16()


def _alone(mesh, forward):
    x = _rows().bfloat16()
    with _as_on_a_gpu() as found:
        dense, model = pair(lambda: plain.Function(forward, weight=plain.weight(8, WIDTH)), mesh, backend="inductor")
        ours, theirs = (_results(each, x) for each in (model, dense))
    for own, eager in zip(ours, theirs, strict=True) if forward is _projected else ():
        assert_close(own, eager, tolerance=2e-6)
    return {str(dtype) for _, dtype in found}


def test_a_thin_result_keeps_the_precision_of_fp32(ranks):
    assert ranks.run(_alone, ONE, _projected) == [{"torch.bfloat16"}]


def test_a_product_that_may_cancel_against_fp32_stays_fp32(ranks):
    assert "torch.float32" in ranks.run(_alone, ONE, _distances)[0]


@at_any_size
def _in_float8(mesh):
    added = []

    def for_the_cpu(graph):
        for node in graph.find_nodes(op="call_function", target=SCALED_ADDMM):
            add, given = nodes.Before(node), node.normalized_arguments(None, normalize_to_only_use_kwargs=True).kwargs
            operands = given["mat1"], given["mat2"], *given["scale_a"], *given["scale_b"]
            term = add.scaled(add(SCALED_MM, *operands, out_dtype=torch.float32), given["alpha"])
            add.replace_by(add(aten.add.Tensor, add.scaled(given["input"], given["beta"]), term))
            added.append((given["recipe_a"], given["recipe_b"], given["use_fast_accum"]))

    models = [pair(_listed, mesh, float8=True, backend=backend)[1] for backend in ("eager", "inductor")]
    with (
        mock.patch.object(pipeline, "EVERYWHERE", (*pipeline.EVERYWHERE, for_the_cpu)),
        mock.patch.object(sums, "_adds_in_float8", lambda device: True),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        expected, actual = (step(model, {"x": _rows()}) for model in models)
    assert distance(actual[0], expected[0]) < 1e-3 and distance(actual[1], expected[1]) < 1e-2
    by_tensor = [F.ScalingType.TensorWise.value]
    assert sorted(added) == [(by_tensor, by_tensor, False)] * 3 + [(by_tensor, by_tensor, True)] * 3


def _listed():
    return plain.Function(lambda m, x: m.blocks[0](x=x).square().mean(), blocks=nn.ModuleList([_mlp()]))


@pytest.mark.skipif(SCALED_ADDMM is None, reason="it needs torch 2.16, on which `make test-newest` runs it")
def test_products_in_float8_add_to_their_adapters_results(ranks):
    ranks.run(_in_float8, ONE)
