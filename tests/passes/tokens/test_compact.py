"""Padding is skipped and shared prefixes are computed once, with the dense model's numbers."""

import contextlib

import parity
import pytest
import torch
import transformers
import zoo
from parity import BOTH, CP2, CP_TP, DP2, ONE, TP2, TP3, assert_close, mesh_id, tokens_of
from ragged import LENGTHS, PROMPT, builder, distinct_tokens, ragged_batch, same_step, wide_cases, with_lora

import tpcompile


def _activations_sent(measured, has_cp):
    """Over cp the weights' gradients travel in all-to-alls too, and are the largest. So one of the others counts."""
    sent = sorted(
        size for (kind, _), size in zip(measured.collectives, measured.bytes, strict=True) if kind == "all_to_all"
    )
    return sent[len(sent) // 3] if has_cp else sum(measured.bytes)


def _composes(mesh, name, options):
    build = with_lora(builder()) if name == "lora" else builder(name)
    data, batch = mesh.size() // parity.peers(mesh), ragged_batch(counts_prompt=True)
    steps = []
    for compacts in (False, True):
        dense, model = parity.pair(build, mesh, compact_tokens=compacts, **options)
        steps.append(parity.compare_step(mesh, dense, model, batch, 1e-4, measuring=contextlib.nullcontext))
    own = LENGTHS[torch.distributed.get_rank() // parity.peers(mesh) * 4 // data :][: 4 // data]
    assert tokens_of(model) == f"{distinct_tokens(own)} of {96 // data} are computed."
    more = (2 + 2 * (name == "lora")) * ("cp" in mesh.mesh_dim_names)  # the rows of each head are dealt anew
    for whole, compact in zip(*((step.forward, step.backward) for step in steps), strict=True):
        assert (
            compact.counts.keys() == whole.counts.keys() and len(compact.collectives) <= len(whole.collectives) + more
        )
        assert data > 1 or _activations_sent(compact, more) <= 0.6 * _activations_sent(whole, more)
    assert steps[1].work_share < (0.75 if data > 1 else 0.55) * steps[0].work_share
    dense.zero_grad(), model.zero_grad()
    same_step(dense, model, batch, mesh)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("llama", TP2, {}),
        ("lora", BOTH, {"sequence_parallel": True, "recompute": "full"}),
        ("qwen3-moe", DP2, {"expert_parallel": True}),
        ("llama", CP2, {}),
        *wide_cases(("llama", TP3, {"sequence_parallel": True}), ("lora", CP_TP, {"sequence_parallel": True})),
        *wide_cases(("llama", DP2, {"recompute": "selective", "same_path": True}), ("gemma2", CP_TP, {})),
        *wide_cases(("qwen3-moe", TP2, {"sequence_parallel": True}), ("mixtral", CP2, {"expert_parallel": True})),
        *wide_cases(("deepseek-moe", TP2, {}), ("gpt-oss", TP2, {}), ("gpt2", TP2, {}), ("mistral", TP2, {})),
    ],
    ids=lambda each: mesh_id(each) or ("-".join(each) if isinstance(each, dict) else each),
)
@pytest.mark.slow
def test_work_and_collectives_shrink_with_the_tokens(ranks, name, shape, options):
    ranks.run(_composes, shape, name, options)


def _products(mesh):
    def work(model, batch):
        model(**batch).loss.backward()
        with torch.profiler.profile(with_flops=True) as profile:
            model(**batch).loss.backward()
        return sum(event.flops for event in profile.events() if event.name == "aten::mm" or "addmm" in event.name)

    lengths = (96, 50, 70, 60)
    dense, model = parity.pair(builder(), mesh)
    batch = ragged_batch(lengths, 40, counts_prompt=True)
    share = work(model, batch) / work(dense, batch)
    assert 0.5 < share / (distinct_tokens(lengths, 40) / (4 * 96)) <= 1.1, share
    assert parity.masks_of(model) == ["formula"] * 2


def test_products_are_those_of_the_distinct_live_tokens(ranks):
    ranks.run(_products, ONE)


def _traps(mesh):
    dense, model = parity.pair(builder(), mesh)

    def computed(batch):
        dense.zero_grad(), model.zero_grad()
        return int(same_step(dense, model, batch, mesh, reads_logits=False).removeprefix("All ").split()[0])

    # The padded place before a row's first token predicts it.
    assert computed(ragged_batch((24, 24, 24), 0, (0, 12, 15), counts_prompt=True)) == 23 + 12 + 9
    batch = ragged_batch()
    assert computed(batch) == distinct_tokens()
    batch["attention_mask"][1, 2] = 0
    assert computed(batch) == distinct_tokens() + PROMPT - 3
    positions = torch.arange(24).repeat(4, 1)
    positions[2, 4:] += 1
    assert computed(ragged_batch() | {"position_ids": positions}) == distinct_tokens() + PROMPT - 4
    twice = {key: value[[0, 0, 0, 0]] for key, value in ragged_batch().items()}
    twice["labels"][1, 12:] = 5
    assert computed(twice) == 23
    unmasked = {key: value for key, value in ragged_batch((24,) * 4).items() if key != "attention_mask"}
    assert computed(unmasked) == distinct_tokens((24,) * 4)
    embedded = ragged_batch()
    embedded["inputs_embeds"] = torch.randn(*embedded.pop("input_ids").shape, 48, generator=torch.manual_seed(0))
    assert computed(embedded) == sum(LENGTHS) - 4 and "inputs_embeds may differ between rows" in tokens_of(model)


@pytest.mark.slow
def test_only_what_is_dead_is_dropped_and_only_what_is_equal_is_shared(ranks):
    ranks.run(_traps, TP2)


def _other_kinds(mesh, build, batch, words):
    assert words in same_step(*parity.pair(build(), mesh, strict=False), batch, mesh)


def _classifier():
    config = zoo.config_of("llama", use_cache=False, num_labels=3)
    return lambda: transformers.LlamaForSequenceClassification(config).train()


def _convolutions():
    options = {"layer_types": ["conv", "full_attention"], "use_cache": False, **zoo.MODELS["llama"][2]}
    return lambda: transformers.Lfm2ForCausalLM(transformers.Lfm2Config(vocab_size=131, **options)).train()


def _encoder():
    return lambda: zoo.build("bert")


def _written_out():
    return builder(attention="eager")


def _balanced():
    return builder("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)


def _deep():
    return builder("gemma3", layers=8, sliding_window=5, layer_types=["sliding_attention", "full_attention"] * 4)


def _scan():
    sizes = {"vocab_size": 131, "hidden_size": 16, "state_size": 2, "num_hidden_layers": 3}
    return lambda: transformers.MambaForCausalLM(transformers.MambaConfig(**sizes, use_cache=False)).train()


_LEFT = ragged_batch((24, 24), 0, (0, 12), counts_prompt=True)
KINDS = {
    "encoder": (
        _encoder,
        ragged_batch(),
        f"{sum(LENGTHS)} of 96 are computed. No prefix is shared, because tokens see later",
    ),
    "pooled": (_classifier, ragged_batch() | {"labels": torch.tensor([0, 2, 1, 1])}, f"{distinct_tokens() + 4} of 96"),
    "convolution": (_convolutions, ragged_batch(), f"{distinct_tokens()} of 96"),
    "written-out": (_written_out, ragged_batch(), f"{distinct_tokens()} of 96"),
    "written-out-left": (_written_out, _LEFT, "may see every token"),
    "balancing": (_balanced, ragged_batch(), "Padding is computed, because a result of the shape 96 × 4"),
    "cache": (
        builder,
        ragged_batch() | {"use_cache": True},
        "66 of 96 are computed. Padding is computed, because a result",
    ),
    "folded": (_deep, ragged_batch(), f"{distinct_tokens()} of 96"),
    "scan": (_scan, ragged_batch((8, 4, 4, 4), 2), "may mix tokens"),
}


@pytest.mark.parametrize("kind", [*list(KINDS)[:4], *wide_cases(*list(KINDS)[4:])])
@pytest.mark.slow
def test_kinds_of_models_skip_what_can_be_proved_and_say_why_no_more(ranks, kind):
    ranks.run(_other_kinds, TP2, *KINDS[kind])


def _still_read(mesh):
    dense, model = parity.pair(_written_out(), mesh)
    batch = {key: value for key, value in _LEFT.items() if key != "labels"}
    with tpcompile.skip_padding():
        assert_close(model(**batch).logits.detach()[1, 11:], dense(**batch).logits.detach()[1, 11:], "logits", 1e-4)
    dense, model = parity.pair(_classifier(), mesh)
    batch = {"input_ids": ragged_batch()["input_ids"].clamp(max=99), "attention_mask": ragged_batch()["attention_mask"]}
    with tpcompile.skip_padding():
        assert_close(model(**batch).logits.detach(), dense(**batch).logits.detach(), "pooled logits", 1e-4)
    assert parity.skips_tokens(model)
    dense, model = parity.pair(builder(), mesh)
    output = model(**(batch := ragged_batch()))
    batch["labels"].clamp_(min=0)
    assert_close(output.logits.detach(), dense(**batch).logits.detach(), "logits after the labels have changed", 1e-4)


@pytest.mark.slow
def test_places_that_predict_or_are_pooled_are_right_and_labels_may_change(ranks):
    ranks.run(_still_read, ONE)


def test_explain_counts_the_tokens_of_a_real_batch():
    model = builder()()
    whole = tpcompile.explain(model, tp=2, example_inputs=ragged_batch(), compact_tokens=False)
    report = tpcompile.explain(model, tp=2, example_inputs=ragged_batch())
    assert f"tokens: {distinct_tokens()} of 96 are computed." in report.text() and "tokens" not in whole.about
    assert report.work.rank < 0.55 * whole.work.rank
    assert report.memory["activations"].rank < 0.55 * whole.memory["activations"].rank
    cached = tpcompile.explain(model, tp=2, example_inputs=ragged_batch() | {"use_cache": True})
    assert "Padding is computed, because a KV cache holds it" in cached.about["tokens"]
    change = tpcompile.explain(model, tp=2, example_inputs=ragged_batch(), after="compact_tokens")
    assert "index_select" in {row.after.op for each in change.sections for row in each.rows if row.status == "inserted"}
