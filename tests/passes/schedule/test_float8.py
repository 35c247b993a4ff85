"""float8 against torchao and the dense model, on real ranks."""

import contextlib
import copy
import re

import parity
import plain_models as plain
import pytest
import torch
import zoo
from eight_bits import at_any_size, distance, kernels, names_in_8_bits, step, stored_in_8_bits, with_torchao
from parity import BOTH, CP2, DP2, ONE, PP2, PP_DP, PP_TP, TP2, TP3, TP4, measure, mesh_id, own_rows, pair
from ranks import wide_rows
from test_tiles import last_rung, stack, unrolled
from torch import nn

import tpcompile

LINEARS = 7 * zoo.LAYERS


def _build(name):
    return zoo.adapted(name.removeprefix("lora ")) if name.startswith("lora") else zoo.build(name)


@at_any_size
def _as_torchao(mesh, name):
    dense, model = pair(lambda: _build(name), mesh, float8=True, compact_tokens=False)
    oracle, batch = with_torchao(dense, names := names_in_8_bits(model)), zoo.batch(name.removeprefix("lora "))
    assert all("layers." in each and "lora" not in each for each in names)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (oracle, model)]
    for _ in range(2):
        (loss, grads), (our_loss, our_grads) = step(oracle, batch), step(model, batch)
        torch.testing.assert_close(our_loss, loss)
        assert distance(our_grads, grads) < 1e-5
        for optimizer in optimizers:
            optimizer.step()
    assert distance(step(dense, batch)[1], grads) > 0.01
    return len(names)


@pytest.mark.parametrize("name", ["llama", "lora llama", "llama-biases"])
def test_in_one_process_loss_and_gradients_are_torchaos(ranks, name):
    assert ranks.run(_as_torchao, ONE, name) == [LINEARS]


@at_any_size
def _as_near_as_torchao(mesh, name, options):
    dense, model = pair(lambda: _build(name), mesh, float8=True, **options)
    batch, names = zoo.batch(name.removeprefix("lora "), tokens=24), names_in_8_bits(model)
    loss, grads = step(dense, batch)
    with torch.autocast("cpu", options.get("param_dtype"), enabled="param_dtype" in options):
        their_grads = step(with_torchao(dense, names), batch)[1]
    our_loss, our_grads = step(model, own_rows(batch, mesh))
    assert 0.01 < distance(our_grads, grads) < 1.1 * distance(their_grads, grads)
    assert distance(our_loss, loss) < 0.01
    products = torch.tensor(kernels(lambda: step(model, own_rows(batch, mesh)))["_scaled_mm"])
    if "pp" in mesh.mesh_dim_names:
        torch.distributed.all_reduce(products, group=mesh.get_group("pp"))
    assert products >= 2 * len(names) - 3 > 0


_BF16, _COMPILED = {"param_dtype": torch.bfloat16}, {"backend": "inductor"}


@pytest.mark.parametrize(
    ("shape", "name", "options"),
    [
        (TP2, "llama", {}), (DP2, "llama", _BF16), (BOTH, "llama", {"sequence_parallel": True}),
        (CP2, "lora llama", {"recompute": "full"}), (DP2, "lora llama", {"offload": True}), (PP2, "llama", {}),
        pytest.param(DP2, "llama", _BF16 | _COMPILED, marks=pytest.mark.slow),
        *wide_rows(
            (TP3, "llama", {}), (TP4, "llama", _BF16), (TP4, "phi3", {}), (BOTH, "lora llama", _BF16),
            (DP2, "llama", {"offload": True}), (ONE, "llama", {"offload": True}),
            (DP2, "llama", {"keep_weights": True}),
            (DP2, "llama", {"memory_budget": 1}), (TP2, "llama", {"recompute": "selective"}), (CP2, "llama", _BF16),
            (TP2, "bert", {}), (DP2, "t5", {}), ((2, 2, 1), "llama", {}),
            (PP_TP, "lora llama", {}), (PP_DP, "llama", _BF16 | {"micro_batches": 1}),
            (TP2, "llama", _COMPILED | {"sequence_parallel": True}), (TP2, "lora llama", _COMPILED | _BF16),
            (DP2, "llama", _COMPILED | {"recompute": "full"}), (ONE, "llama", _COMPILED | {"recompute": "selective"}),
        ),
    ],
    ids=mesh_id,
)  # fmt: skip
def test_on_a_mesh_it_is_as_near_to_dense_as_torchao(ranks, shape, name, options):
    ranks.run(_as_near_as_torchao, shape, name, options)


@at_any_size
def _near_dense(mesh, name, options, expected):
    sizes = {"moe_intermediate_size": 32} if "moe" in name else {}
    dense, model = pair(lambda: zoo.build(name, **sizes), mesh, float8=True, **options)
    batch, names = parity.on_device(zoo.batch(name, tokens=24), mesh), names_in_8_bits(model)
    assert {each.split(".")[-1 - each.endswith(".weight")] for each in names} == set(expected.split())
    step(dense, batch), step(model, own_rows(batch, mesh))
    for (key, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
        assert key not in names or 0.01 < distance(ours.grad.full_tensor(), theirs.grad) < 0.35, key


_EXPERTS = "q_proj k_proj v_proj o_proj gate_up_proj down_proj"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "name", "options", "expected"),
    [
        (BOTH, "gpt2", {}, "c_attn c_proj c_fc"),
        (TP2, "qwen3-moe", {}, _EXPERTS),
        (DP2, "qwen3-moe", {"expert_parallel": True}, _EXPERTS),
        *wide_rows(
            (DP2, "llama", _BF16 | _COMPILED, "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
            (DP2, "qwen3-moe", _BF16, _EXPERTS),
            (DP2, "qwen3-moe", {"expert_parallel": True} | _COMPILED, _EXPERTS),
        ),
    ],
    ids=mesh_id,
)
def test_transposed_weights_and_experts_are_in_float8_but_no_router(device_ranks, shape, name, options, expected):
    device_ranks.run(_near_dense, shape, name, options, expected)


@at_any_size
def _counts(mesh):
    batch, sent = own_rows(zoo.batch(), mesh), {}
    for float8 in (False, True):
        _, model = pair(lambda: zoo.build("llama"), mesh, float8=float8, compact_tokens=False, **_BF16)
        optimizer, run = torch.optim.SGD(model.parameters(), 0.1), lambda: model(**batch).loss.backward()  # noqa: B023
        for _ in range(3):
            run(), optimizer.step()
        first, again = measure(run), measure(run)
        sent[float8] = sum(
            size for (kind, _), size in zip(again.collectives, again.bytes, strict=True) if "gather" in kind
        )
    assert (first.sized(LINEARS), again.sized(LINEARS)) == (mesh.ndim if mesh.size() > 2 else 1, 0)
    names = names_in_8_bits(model)
    assert sent[False] - sent[True] == 2 * sum(model.get_parameter(name).piece.numel() for name in names)
    forward = kernels(lambda: model(**batch))
    assert (forward["_scaled_mm"], forward["tpcompile::to_float8"]) == (LINEARS, 4 * zoo.LAYERS)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        model(**batch)
    codes = {each.data_ptr() for each in saved if each.dtype == torch.float8_e4m3fn and each.ndim == 3}
    assert len(codes) == 4 * zoo.LAYERS


@pytest.mark.parametrize("shape", [DP2, BOTH], ids=mesh_id)
def test_weights_are_cast_once_a_step_and_inputs_once_and_both_are_held_in_8_bits(ranks, shape):
    ranks.run(_counts, shape)


@at_any_size
def _scales(mesh):
    _, model = pair(lambda: zoo.build("llama"), mesh, float8=True)
    model(**own_rows(zoo.batch(), mesh))
    return {name: model.get_parameter(name).shard.cast[0].scales.item() for name in names_in_8_bits(model)}


def test_scales_do_not_depend_on_the_mesh(ranks):
    [alone] = ranks.run(_scales, ONE)
    assert len(set(alone.values())) == LINEARS and ranks.run(_scales, BOTH) == [alone] * 4


@at_any_size
def _extremes(mesh):
    _, model = pair(lambda: zoo.build("llama"), mesh, float8=True)
    mlp, batch = model.model.layers[0].mlp, own_rows(zoo.batch(), mesh)
    before = step(model, batch)[0]
    with torch.no_grad():
        mlp.up_proj.weight.zero_(), model.model.layers[1].mlp.gate_proj.weight[3, 5].fill_(1e6)
    loss, grads = step(model, batch)
    assert loss != before and loss.isfinite() and grads.isfinite().all()
    if torch.distributed.get_rank() == 1:  # one rank writes to its piece alone
        mlp.down_proj.weight.piece[0] = torch.nan
    assert step(model, batch)[0].isnan()


def test_zeros_and_an_outlier_stay_finite_and_a_nan_shows(ranks):
    ranks.run(_extremes, DP2)


@at_any_size
def _tiles(mesh):
    dense, model = pair(stack, mesh, memory_budget=1, float8=True)
    batch = plain.batch(tokens=70)
    with last_rung(), unrolled() as written:
        ours = step(model, own_rows(batch, mesh))[1]
    assert {"float8_factor", "float8_linear"} <= {call.args[0].target.__name__[:13] for call in written.call_args_list}
    assert 0.01 < distance(ours, step(dense, batch)[1]) < 0.2


def test_a_block_in_float8_runs_in_tiles(ranks):
    ranks.run(_tiles, BOTH)


class _Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(2))

    def forward(self, x, both):
        return (self.blocks[1](self.blocks[0](x)) if both else self.blocks[0](x)).square().mean()


@at_any_size
def _parted(mesh):
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    dense, model = pair(_Branches, mesh, float8=True, example_inputs=(x, True))
    optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (dense, model)]
    for _ in range(2):
        ((dense(x, True) + dense(x, False)) / 2).backward()
        model(x, torch.distributed.get_rank() == 0).backward()
        for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
            assert distance(ours.grad.full_tensor(), theirs.grad) < 0.2
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert len(names_in_8_bits(model)) == 4


def test_dp_ranks_may_run_different_blocks(ranks):
    ranks.run(_parted, DP2)


@at_any_size
def _generation(mesh, name):
    dense, model = pair(lambda: _build(name), mesh, float8=True, micro_batches=1)  # each has scales of its own
    ids = zoo.batch(padded=False)["input_ids"]
    with torch.no_grad():
        expected = model.eval()(input_ids=ids).logits
        with tpcompile.gathered(model):
            model(input_ids=ids)
            inside = measure(lambda: model(input_ids=ids).logits)
    parity.assert_close(inside.result, expected)
    assert not inside.collectives and distance(expected, dense(input_ids=ids).logits) > 0.01
    assert model.generate(input_ids=ids, max_new_tokens=3, min_new_tokens=3).shape[1] == ids.shape[1] + 3
    assert len(stored_in_8_bits(model)) == LINEARS * name.startswith("lora")


@pytest.mark.parametrize(
    ("shape", "name"),
    [(DP2, "llama"), (ONE, "lora llama"), *wide_rows((PP2, "llama"), (PP_DP, "lora llama"))],
    ids=mesh_id,
)
def test_gathered_holds_the_codes_and_gives_the_same_logits(ranks, shape, name):
    ranks.run(_generation, shape, name)


def _too_small(mesh):
    with pytest.warns(UserWarning, match="float8=True does nothing here"):
        dense, model = pair(lambda: zoo.build("llama"), mesh, float8=True)
    parity.compare_step(mesh, dense, model, zoo.batch())
    layers = [nn.Linear(before, after) for before, after in [(8, 1024), (1024, 4096), (4096, 2048)]]
    for count, expected in (3, {"2.weight"}), (2, set()):  # the last is a head
        model = copy.deepcopy(nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), *layers[2:count]))
        tpcompile.parallelize(model, mesh, float8=True, backend="eager")
        with contextlib.nullcontext() if expected else pytest.warns(UserWarning, match="does nothing here"):
            model(torch.ones(2, 8))
        assert names_in_8_bits(model) == expected
    with pytest.raises(ValueError, match="float8 must be True or False"):
        tpcompile.parallelize(copy.deepcopy(dense), mesh, float8="rowwise")
    with pytest.raises(ValueError, match="Verify the model without it"):
        tpcompile.verify(dense, mesh, zoo.batch(), float8=True)


def test_small_linears_keep_their_numbers_and_bad_options_are_refused(ranks):
    ranks.run(_too_small, TP2)


def test_explain_shows_the_products_the_reasons_and_half_the_bytes():
    with torch.device("meta"):
        model = zoo.build("llama", hidden_size=2048, intermediate_size=8192, num_attention_heads=16, head_dim=128)
    plain_report, report = (tpcompile.explain(model, 2, 4, float8=each, **_BF16) for each in (False, True))
    reasons = {row.name.split(".")[-2]: row.reason for row in report.parameters}
    assert reasons["up_proj"].endswith("; in float8") and "float8" not in reasons["lm_head"]
    assert reasons["k_proj"].endswith("128 × 2048 is too small to gain from float8")
    assert re.search(r"up_proj .* float8_linear", report.text()) and "float8 linear" in report.html()
    assert [each.axis for each in report.collectives if each.bytes == 5 * zoo.LAYERS * 4] == ["tp", "dp"]
    before, after = (
        sum(c.bytes for c in each.collectives if c.kind == "all-gather") for each in (plain_report, report)
    )
    assert 0.5 < after / before < 0.55 and report.work == plain_report.work
    assert "float8_linear" in tpcompile.explain(model, 2, 4, float8=True, after="float8_products").text()
    fast, usual = (tpcompile.suggest(model, 2, seq=8192, float8=each)[0] for each in (True, False))
    assert fast.options["float8"] and "float8" not in usual.options and fast.step_seconds < usual.step_seconds
    with pytest.raises(ValueError, match="which the a100 lacks"):
        tpcompile.suggest(model, 2, gpu="a100", float8=True)
