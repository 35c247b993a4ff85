"""`expert_parallel=True`: experts stay on their dp rank, and tokens travel to them."""

import contextlib
import random

import parity
import plain_models as plain
import pytest
import torch
import torch.distributed as dist
import transformers
import zoo
from parity import BOTH, DP2, TP2, assert_close, compare_step, mesh_id, own_rows, pair

import tpcompile

REPLICAS, DP4 = (2, 2, 1), (4, 1)


def _mixture(seed=0, **choices):
    return lambda: plain.WithLoss(plain.Experts(plain.WIDTH, plain.HIDDEN, random.Random(seed), **choices))


def _gathered(step):
    measured = step.forward, step.backward
    return [
        size
        for each in measured
        for (kind, _), size in zip(each.collectives, each.bytes, strict=True)
        if kind == "all_gather"
    ]


def _architecture(mesh, name, experts, checkpointed, options):
    changes = {"num_local_experts": experts, "intermediate_size": 512, "use_cache": False}
    dense, model = pair(lambda: zoo.build(name, **changes), mesh, expert_parallel=True, **options)
    if checkpointed:
        model.gradient_checkpointing_enable()
    step = compare_step(mesh, dense, model, zoo.batch())
    stack = model.model.layers[0].mlp.experts.down_proj
    assert stack.piece.numel() == -(-experts // mesh["dp"].size()) * stack[0].numel() // mesh["tp"].size()
    assert max(_gathered(step)) < stack.piece.nbytes
    if not options.get(
        "sequence_parallel"
    ):  # for each layer the counts, the rows and back, gpt-oss's ids and an old mask
        assert step.forward.counts["all_to_all"] == zoo.LAYERS * (3 + (name == "gpt-oss") + zoo.IS_OLD)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "name", "experts", "checkpointed", "options"),
    [
        (DP4, "gpt-oss", 5, False, {}),  # the last rank has no expert
        (BOTH, "mixtral", 4, True, {"sequence_parallel": True, "keep_weights": True}),
        pytest.param(BOTH, "gpt-oss", 3, True, {"backend": "inductor"}, marks=pytest.mark.wide),
    ],
    ids=mesh_id,
)
def test_no_expert_is_gathered(ranks, shape, name, experts, checkpointed, options):
    ranks.run(_architecture, shape, name, experts, checkpointed, options)


def _other_forms(mesh, name, changes):
    dense, model = pair(lambda: zoo.build(name, layers=1, use_cache=False, **changes), mesh, expert_parallel=True)
    masked = zoo.IS_OLD and name == "mixtral"
    for tokens in parity.TOKENS, 7:
        assert compare_step(mesh, dense, model, zoo.batch(tokens=tokens)).forward.counts["all_to_all"] == 3 + masked
    assert sum(parameter.shard.layout.by_experts for parameter in model.parameters()) == 2


@pytest.mark.wide
@pytest.mark.parametrize(
    ("shape", "name", "changes"),
    [(BOTH, "llama4", {}), (DP2, "mixtral", {"experts_implementation": "eager"})],
    ids=mesh_id,
)
def test_batched_and_looped_experts(ranks, shape, name, changes):
    ranks.run(_other_forms, shape, name, changes)


def _idle(mesh, backend):
    """All tokens go to the first two experts, then to the last two, and then anywhere. The plan waits for a call."""
    build = _mixture(count=5, top=2, bias=True, gate="halves", norm=False)
    dense, model = pair(build, mesh, expert_parallel=True, backend=backend)
    for slope in -9, 9, 0:
        with torch.no_grad():
            for each in dense, model:
                each.body.router.bias.copy_(slope * torch.arange(5))
        with torch.compiler.set_stance("default" if slope else "fail_on_recompile"):
            step = compare_step(mesh, dense, model, plain.batch())
        assert step.forward.counts["all_to_all"] == 4


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.wide)])
def test_experts_and_ranks_that_get_no_token(ranks, backend):
    ranks.run(_idle, DP2, backend)


def _accumulating(mesh):
    dense, model = pair(_mixture(count=3), mesh, expert_parallel=True)
    for index, batch in enumerate(map(plain.batch, range(3))):
        dense(**batch).backward()
        with tpcompile.no_sync(model) if index == 1 else contextlib.nullcontext():
            model(**own_rows(batch, mesh)).backward()
    parity.assert_same_gradients(model, dense)
    assert "experts, dealt over dp" in tpcompile.summary(model)
    for each in dense, model:
        each.zero_grad()
    parity.compare_training(mesh, dense, model, [plain.batch(seed) for seed in range(2)])


def test_accumulation_clipping_and_steps_on_replicas(ranks):
    ranks.run(_accumulating, REPLICAS)


def _mixing_rows(mesh):
    def forward(m, x):
        rows, offsets = x.flatten(0, 1), torch.tensor([3, 3, 9])
        grouped = torch.ops.transformers.grouped_mm_fallback
        return x + grouped(grouped(rows, m.up, offsets).cumsum(0), m.down, offsets).view_as(x)

    def build():
        stacks = {"up": plain.weight(3, plain.WIDTH, 5), "down": plain.weight(3, 5, plain.WIDTH)}
        return plain.Function(forward, **stacks)

    (dense, model), x = pair(build, mesh, expert_parallel=True), plain.batch()["x"]
    with pytest.warns(tpcompile.FallbackWarning, match="Gathered up over dp, because aten.cumsum.* row by row"):
        model(own_rows(x, mesh)).square().mean().backward()
    torch.stack([dense(part).square().mean() for part in x.chunk(2)]).mean().backward()
    parity.assert_same_gradients(model, dense)


def test_experts_that_mix_their_rows_are_gathered_with_a_warning(ranks):
    ranks.run(_mixing_rows, DP2)


def _between(mesh):
    """The layer is the graph's first block and comes twice. Rows of zeros would give its scale a NaN."""

    def layer(m, x):
        rows, grouped = x.flatten(0, 1), torch.ops.transformers.grouped_mm_fallback
        offsets = torch.arange(1, 4) * len(rows) // 3
        h = grouped(rows, m.up, offsets)
        h = h / h.norm(dim=-1, keepdim=True) * m.scale / (len(rows) if m.counts else 2)
        return grouped(h, m.down, offsets).view_as(x)

    def build():
        stacks = {"up": plain.weight(3, plain.WIDTH, 5), "down": plain.weight(3, 5, plain.WIDTH)}
        once = plain.Function(layer, scale=plain.weight(5), counts=False, **stacks)
        return torch.nn.Sequential(once, once)

    dense, model = pair(build, mesh, expert_parallel=True)
    parts = plain.batch()["x"].split([1, 3])
    model(parts[dist.get_rank()]).square().mean().backward()
    torch.stack([dense(part).square().mean() for part in parts]).mean().backward()
    parity.assert_same_gradients(model, dense)
    model[0].counts = True
    with pytest.raises(ValueError, match="compute with a number that differs between dp ranks"):
        model(parts[dist.get_rank()])


def test_weights_and_numbers_between_the_products(ranks):
    ranks.run(_between, DP2)


def _other_layers(mesh):
    def forward(m, x):
        return (m.first if m.takes_first else m.second)(x)

    def build():
        layers = {
            name: plain.Experts(plain.WIDTH, 8, random.Random(0), bias=False, shared=False)
            for name in ("first", "second")
        }
        for layer in layers.values():
            layer.router = torch.nn.AdaptiveAvgPool1d(layer.count)  # so that no gather comes first
        return plain.Function(forward, **layers)

    x = plain.batch()["x"]
    _, model = pair(build, mesh, expert_parallel=True)
    for model.takes_first in True, False:
        model(x)
    model.takes_first = dist.get_rank() == 0
    with pytest.raises(tpcompile.CollectiveError, match="ranks are at a different block"):
        model(x)


def test_ranks_at_different_layers_exchange_no_tokens(ranks):
    ranks.run(_other_layers, DP2)


def _refused(mesh):
    model = zoo.build("mixtral", layers=1, num_local_experts=3)
    with pytest.raises(ValueError, match=r"has 3 for dp=4\. Use dp=2, and 2 times as many ranks along dp_replicate"):
        tpcompile.parallelize(model, mesh, expert_parallel=True)
    assert type(model.lm_head.weight) is torch.nn.Parameter
    with pytest.warns(UserWarning, match="expert_parallel=True does nothing here"):
        tpcompile.parallelize(zoo.build("llama", layers=1), mesh, expert_parallel=True)


def test_too_few_experts_or_none(ranks):
    ranks.run(_refused, DP4)


def _resumed(mesh, folder, steps, expert_parallel):
    """The dense model takes all the steps, and ours the last, from a checkpoint unless it is the first."""
    dense = transformers.AutoModelForCausalLM.from_pretrained(folder / "start").train()
    model = tpcompile.from_pretrained(folder / "start", mesh, backend="eager", expert_parallel=expert_parallel).train()
    theirs, ours = (torch.optim.AdamW(each.parameters(), 1e-2, eps=1e-3) for each in (dense, model))
    if steps > 1:
        tpcompile.load(folder / "checkpoint", model, ours)
    for batch in (zoo.batch(seed=seed) for seed in range(steps)):
        theirs.zero_grad()
        dense(**batch).loss.backward()
        theirs.step()
    model(**own_rows(batch, mesh)).loss.backward()
    ours.step()
    tpcompile.save(folder / "checkpoint", model, ours)
    tpcompile.export(folder / "export", model)
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")
    for (name, actual), expected in zip(exported.named_parameters(), dense.parameters(), strict=True):
        assert_close(actual, expected, name, 1e-4)


@pytest.mark.wide
def test_mixture_loads_trains_resumes_on_other_meshes_and_exports(ranks, tmp_path):
    parity.randomized(zoo.build("mixtral", layers=1, num_local_experts=5)).save_pretrained(tmp_path / "start")
    for steps, (shape, expert_parallel) in enumerate([(BOTH, True), (TP2, False), (DP4, True)], start=1):
        ranks.run(_resumed, shape, tmp_path, steps, expert_parallel)


def _other_models_experts(mesh):
    batch = own_rows(plain.batch(), mesh)
    models = [pair(_mixture(), mesh, expert_parallel=True, example_inputs=batch)[1] for _ in range(2)]
    with pytest.raises(tpcompile.CollectiveError, match="different block, as this one routes to"):
        models[dist.get_rank()](**batch)


def test_tokens_do_not_travel_to_another_models_experts(ranks):
    ranks.run(_other_models_experts, DP2)
