"""Adapters follow their base layer, and add no activation-sized collective."""

import copy

import parity
import peft
import plain_models as plain
import pytest
import torch
import torch.distributed as dist
import zoo
from parity import BOTH, DP2, ROWS, TOKENS, TP2, TP4, assert_close, compare_step, mesh_id, own_rows, pair
from torch import nn
from zoo import adapted

import tpcompile
from tpcompile.distributed import identifiers
from tpcompile.distributed.layout import Pattern

ACTIVATION = ROWS * TOKENS * zoo.WIDTH


def _step(mesh, name, options, tolerance=2e-5):
    dense, model = pair(lambda: adapted(name, **options), mesh)
    assert all(p.abs().max() > 0 for p in dense.parameters())
    step = compare_step(mesh, dense, model, zoo.batch(name), tolerance)
    step.trainable = sum(p.piece.numel() for p in model.parameters() if p.requires_grad)
    return step


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        pytest.param("llama", TP2, marks=pytest.mark.wide),
        pytest.param("llama", DP2, marks=pytest.mark.wide),
        ("llama", BOTH),
        ("phi3", TP2),
        ("gpt2", TP2),
    ]
    + [pytest.param(name, shape, marks=pytest.mark.wide) for name in ("phi3", "gpt2") for shape in (DP2, BOTH)],
    ids=mesh_id,
)
def test_adapters_on_every_linear(ranks, name, shape):
    (dp, tp), layers = shape, 2 if shape == TP2 else 1
    for step in ranks.run(_step, shape, name, {"layers": layers}):
        if tp > 1:
            # The frozen table needs no gradient, so the first block's input needs none either.
            assert step.forward.sized(ACTIVATION // dp) == 2 * layers + 1
            assert step.backward.sized(ACTIVATION // dp) == 2 * layers
            assert step.backward.counts["all_reduce"] == 3 * layers + (dp > 1)  # a bucket of factors for each block
            assert step.forward.counts["all_reduce"] == 2 * layers + 1 + (dp > 1)
            assert step.work_share <= 0.62
        if dp > 1:  # frozen weights are not reduce-scattered
            sent = [size for kind, size in step.backward.collectives if kind == "all_to_all"]
            assert sent == [dp * (step.trainable + identifiers.BITS)]


VARIANTS = {
    "embedding-and-tied-head": ("llama-tied", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
    "biases": ("llama-biases", {"lora_bias": True, "bias": "all"}),
    "rslora-on-some-layers": (
        "llama",
        {"use_rslora": True, "layers": 2, "layers_to_transform": [1], "target_modules": ["v_proj", "down_proj"]},
    ),
    "dora": ("llama-biases", {"use_dora": True}),
    "modules-to-save": ("llama", {"modules_to_save": ["lm_head", "norm"], "target_modules": ["q_proj", "up_proj"]}),
    "multi-query": ("falcon", {}),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.wide
def test_variants(ranks, variant):
    name, options = VARIANTS[variant][0], {"layers": 1} | VARIANTS[variant][1]
    shape = BOTH if variant in ("embedding-and-tied-head", "dora") else TP2
    reduces = (1 if variant == "multi-query" else 2) * options["layers"] + 1
    for step in ranks.run(_step, shape, name, options):
        assert step.forward.sized(ACTIVATION // shape[0]) == reduces
        assert step.backward.sized(ACTIVATION // shape[0]) <= reduces
        assert step.work_share <= 0.7


def _dora_transposed(mesh):
    """PEFT makes a new Parameter of the transposed weight in each forward, which breaks the graph."""
    dense, model = pair(lambda: adapted("gpt2", layers=1, use_dora=True, target_modules=["c_fc"]), mesh, strict=False)
    with pytest.warns(tpcompile.FallbackWarning, match="graph break"):
        compare_step(mesh, dense, model, zoo.batch())


@pytest.mark.wide
def test_dora_on_transposed_weights_is_right_across_its_graph_break(ranks):
    ranks.run(_dora_transposed, TP2)


@pytest.mark.wide
def test_rank_smaller_than_the_mesh_and_shared_kv_heads(ranks):
    for step in ranks.run(_step, TP4, "llama", {"r": 1, "layers": 1}):
        assert step.forward.counts == {"all_reduce": 3, "all_gather": 1}
        assert step.backward.counts == {"all_reduce": 3}


def _checkpointed(mesh):
    def build():
        model = adapted("llama", target_modules=["v_proj", "down_proj"])
        model.gradient_checkpointing_enable()
        return model

    step = compare_step(mesh, *pair(build, mesh), zoo.batch())  # transformers hooks `requires_grad_` onto the table
    assert step.work_share <= 0.62 and step.forward.sized(ACTIVATION // 2) == 5


def test_activation_checkpointing_breaks_no_graph(ranks):
    ranks.run(_checkpointed, BOTH)


def _mixed_dtypes(mesh):
    dense, model = pair(lambda: adapted("llama", torch.bfloat16, layers=1), mesh)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    step = compare_step(mesh, dense, model, zoo.batch(), 0.08)  # bf16 has 8 bits
    assert model(**own_rows(zoo.batch(), mesh)).logits.dtype == torch.bfloat16
    return step


@pytest.mark.wide
def test_fp32_adapters_on_a_bf16_base(ranks):
    for step in ranks.run(_mixed_dtypes, BOTH):
        assert (step.forward.sized(ACTIVATION // 2), step.backward.sized(ACTIVATION // 2)) == (3, 2)


class OwnLora(nn.Module):
    def __init__(self, base, rank=3):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = plain.weight(base.in_features, rank), plain.weight(rank, base.out_features)

    def forward(self, x):
        return self.base(x) + 0.5 * (x @ self.down @ self.up)


def _own_class(mesh):
    def build():
        model = plain.LanguageModel()
        model.qkv, model.out, model.mlp.down = OwnLora(model.qkv), OwnLora(model.out), OwnLora(model.mlp.down)
        return model

    dense, model = pair(build, mesh)
    step = compare_step(mesh, dense, model, plain.text_batch())
    layouts = [p.shard.layout for p in (model.qkv.down, model.qkv.up, model.out.down, model.out.up)]
    assert [layout.cut and layout.cut.dim for layout in layouts] == [None, 1, 0, None]
    assert {layout.pattern for layout in layouts} == {Pattern.LORA}
    assert step.forward.counts == {"all_reduce": 3, "all_gather": 1}
    assert step.backward.sized(ROWS * TOKENS * plain.WIDTH) == 3


def test_users_own_adapter_class(ranks):
    ranks.run(_own_class, TP2)


def _twenty_steps(mesh):
    torch.manual_seed(0)
    base = zoo.build("llama-9-heads", layers=1)
    torch.manual_seed(dist.get_rank())
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.2))
    tpcompile.parallelize(model, mesh, backend="eager", strict=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for seed in range(20):
        optimizer.zero_grad()
        loss = model(**own_rows(zoo.batch(seed=seed), mesh)).loss
        backward = parity.measure(loss.backward)
        optimizer.step()
    assert set(optimizer.state) == {p for p in model.parameters() if p.requires_grad}
    assert backward.counts["all_reduce"] == 3 + 1  # and the mean's, over dp
    return [p.piece.tolist() for p in model.parameters() if p.requires_grad and p.shard.layout.cut is None]


@pytest.mark.wide
def test_replicated_factors_stay_bit_equal_with_dropout(ranks):
    first, second, third, fourth = ranks.run(_twenty_steps, BOTH)
    assert first == second and third == fourth and len(first) == 7 and all(map(any, first))


def _switching(mesh):
    def build():
        model = adapted("llama", layers=1, target_modules=["v_proj", "o_proj"])
        model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
        return model

    dense, model = pair(build, mesh)
    batch = zoo.batch()
    compare_step(mesh, dense, model, batch)
    with torch.no_grad(), dense.disable_adapter(), model.disable_adapter():
        assert_close(model(**own_rows(batch, mesh)).loss, dense(**batch).loss)
    compare_step(mesh, dense, model, batch)
    for each in (dense, model):
        each.set_adapter("other")
    step = compare_step(mesh, dense, model, batch)
    assert step.forward.sized(ACTIVATION) == 3 and step.work_share <= 0.6

    options = {"input_ids": own_rows(batch["input_ids"][:, :4], mesh), "max_new_tokens": 2, "do_sample": False}
    assert torch.equal(model.eval().generate(**options), dense.eval().generate(**options))


@pytest.mark.wide
def test_set_adapter_disable_adapter_and_generate(ranks):
    ranks.run(_switching, TP2)


def _added_late(mesh):
    _, model = pair(lambda: zoo.build("llama"), mesh)
    model(**zoo.batch())
    late = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(RuntimeError, match=r"lora_A.* was added to the model after parallelize.*get_peft_model"):
        late(**zoo.batch())


def test_adapters_added_after_parallelize_name_the_right_order(ranks):
    ranks.run(_added_late, TP2)


def _merged(mesh):
    dense, model = pair(lambda: adapted("llama", layers=1), mesh)
    expected = copy.deepcopy(dense).merge_and_unload()
    merged = model.merge_and_unload()
    for name, value in tpcompile.full_state_dict(merged).items():
        assert_close(value, expected.state_dict()[name], name)
    assert_close(merged(**own_rows(zoo.batch(), mesh)).loss.detach(), dense(**zoo.batch()).loss.detach())


@pytest.mark.wide
def test_merge_and_unload(ranks):
    ranks.run(_merged, BOTH)


def _compiled(mesh, options):
    dense, model = pair(lambda: adapted("llama", layers=1), mesh, backend="inductor", **options)
    parity.compare_training(mesh, dense, model, [zoo.batch(seed=seed) for seed in range(2)])


@pytest.mark.parametrize(
    ("shape", "options"),
    [(BOTH, {}), (TP2, {"sequence_parallel": True})],
    ids=mesh_id,
)
@pytest.mark.wide
def test_adapters_train_through_inductor(ranks, shape, options):
    ranks.run(_compiled, shape, options)
