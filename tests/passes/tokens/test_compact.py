"""Padding is skipped and shared prefixes are computed once, with the dense model's numbers."""

import contextlib
import warnings
from unittest import mock

import parity
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from parity import BOTH, CP2, CP_TP, DP2, ONE, TP2, TP3, assert_close, mesh_id, tokens_of
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

import tpcompile
from tpcompile.passes.joint import pipeline as joint

LENGTHS, PROMPT = (24, 13, 17, 14), 10


def _wide(*cases):
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.wide) for case in cases]


def _batch(lengths=LENGTHS, prompt=PROMPT, left=(0,) * 4, seed=0, counts_prompt=False):
    """Rows go on from one prompt, each with another token. `left` pads them on the left."""
    ids = torch.randint(3, 90, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    ids[:, :prompt], ids[:, prompt] = ids[0, :prompt].clone(), 90 + torch.arange(len(lengths))
    places = torch.arange(ids.shape[1])
    mask = (places < torch.tensor(lengths)[:, None]) & (places >= torch.tensor(left[: len(lengths)])[:, None])
    labels = ids.masked_fill(~mask | (places < prompt * (not counts_prompt)), -100)
    return {"input_ids": ids.masked_fill(~mask, 100), "attention_mask": mask.long(), "labels": labels}


def _distinct(lengths=LENGTHS, prompt=PROMPT):
    """A row's last token predicts nothing."""
    return prompt + sum(length - 1 - prompt for length in lengths)


def _model(name="llama", attention=None, layers=2, **changes):
    return lambda: zoo.build(name, attention, layers, use_cache=False, **changes)


def _lora(build, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj", "lm_head"], **options)
    return lambda: peft.get_peft_model(build(), config)


def _same_step(dense, model, batch, mesh, reads_logits=True):
    own = parity.own_rows(batch, mesh)
    expected, actual = dense(**batch), model(**own)
    assert_close(actual.loss.detach(), expected.loss.detach(), "loss")
    for each in (expected, actual):
        each.loss.backward()
    parity.assert_same_gradients(model, dense, 1e-4)
    if reads_logits:
        assert_close(actual.logits.detach(), parity.own_rows(expected.logits.detach(), mesh), "logits", 1e-4)
    return tokens_of(model)


def _activations_sent(measured, has_cp):
    """Over cp the weights' gradients travel in all-to-alls too, and are the largest. So one of the others counts."""
    sent = sorted(
        size for (kind, _), size in zip(measured.collectives, measured.bytes, strict=True) if kind == "all_to_all"
    )
    return sent[len(sent) // 3] if has_cp else sum(measured.bytes)


def _composes(mesh, name, options):
    build = _lora(_model()) if name == "lora" else _model(name)
    data, batch = mesh.size() // parity.peers(mesh), _batch(counts_prompt=True)
    steps = []
    for compacts in (False, True):
        dense, model = parity.pair(build, mesh, compact_tokens=compacts, **options)
        steps.append(parity.compare_step(mesh, dense, model, batch, 1e-4, measuring=contextlib.nullcontext))
    own = LENGTHS[torch.distributed.get_rank() // parity.peers(mesh) * 4 // data :][: 4 // data]
    assert tokens_of(model) == f"{_distinct(own)} of {96 // data} are computed."
    more = (2 + 2 * (name == "lora")) * ("cp" in mesh.mesh_dim_names)  # the rows of each head are dealt anew
    for whole, compact in zip(*((step.forward, step.backward) for step in steps), strict=True):
        assert (
            compact.counts.keys() == whole.counts.keys() and len(compact.collectives) <= len(whole.collectives) + more
        )
        assert data > 1 or _activations_sent(compact, more) <= 0.6 * _activations_sent(whole, more)
    assert steps[1].work_share < (0.75 if data > 1 else 0.55) * steps[0].work_share
    dense.zero_grad(), model.zero_grad()
    _same_step(dense, model, batch, mesh)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("llama", TP2, {}),
        ("lora", BOTH, {"sequence_parallel": True, "recompute": "full"}),
        ("qwen3-moe", DP2, {"expert_parallel": True}),
        ("llama", CP2, {}),
        *_wide(("llama", TP3, {"sequence_parallel": True}), ("lora", CP_TP, {"sequence_parallel": True})),
        *_wide(("llama", DP2, {"recompute": "selective", "same_path": True}), ("gemma2", CP_TP, {})),
        *_wide(("qwen3-moe", TP2, {"sequence_parallel": True}), ("mixtral", CP2, {"expert_parallel": True})),
        *_wide(("deepseek-moe", TP2, {}), ("gpt-oss", TP2, {}), ("gpt2", TP2, {}), ("mistral", TP2, {})),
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
    dense, model = parity.pair(_model(), mesh)
    batch = _batch(lengths, 40, counts_prompt=True)
    share = work(model, batch) / work(dense, batch)
    assert 0.5 < share / (_distinct(lengths, 40) / (4 * 96)) <= 1.1, share
    assert parity.masks_of(model) == ["formula"] * 2


def test_products_are_those_of_the_distinct_live_tokens(ranks):
    ranks.run(_products, ONE)


def _traps(mesh):
    dense, model = parity.pair(_model(), mesh)

    def computed(batch):
        dense.zero_grad(), model.zero_grad()
        return int(_same_step(dense, model, batch, mesh, reads_logits=False).removeprefix("All ").split()[0])

    # The padded place before a row's first token predicts it.
    assert computed(_batch((24, 24, 24), 0, (0, 12, 15), counts_prompt=True)) == 23 + 12 + 9
    batch = _batch()
    assert computed(batch) == _distinct()
    batch["attention_mask"][1, 2] = 0
    assert computed(batch) == _distinct() + PROMPT - 3
    positions = torch.arange(24).repeat(4, 1)
    positions[2, 4:] += 1
    assert computed(_batch() | {"position_ids": positions}) == _distinct() + PROMPT - 4
    twice = {key: value[[0, 0, 0, 0]] for key, value in _batch().items()}
    twice["labels"][1, 12:] = 5
    assert computed(twice) == 23
    unmasked = {key: value for key, value in _batch((24,) * 4).items() if key != "attention_mask"}
    assert computed(unmasked) == _distinct((24,) * 4)
    embedded = _batch()
    embedded["inputs_embeds"] = torch.randn(*embedded.pop("input_ids").shape, 48, generator=torch.manual_seed(0))
    assert computed(embedded) == sum(LENGTHS) - 4 and "inputs_embeds may differ between rows" in tokens_of(model)


@pytest.mark.slow
def test_only_what_is_dead_is_dropped_and_only_what_is_equal_is_shared(ranks):
    ranks.run(_traps, TP2)


def _other_kinds(mesh, build, batch, words):
    assert words in _same_step(*parity.pair(build(), mesh, strict=False), batch, mesh)


def _classifier():
    config = zoo.config_of("llama", use_cache=False, num_labels=3)
    return lambda: transformers.LlamaForSequenceClassification(config).train()


def _convolutions():
    options = {"layer_types": ["conv", "full_attention"], "use_cache": False, **zoo.MODELS["llama"][2]}
    return lambda: transformers.Lfm2ForCausalLM(transformers.Lfm2Config(vocab_size=131, **options)).train()


def _encoder():
    return lambda: zoo.build("bert")


def _written_out():
    return _model(attention="eager")


def _balanced():
    return _model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)


def _deep():
    return _model("gemma3", layers=8, sliding_window=5, layer_types=["sliding_attention", "full_attention"] * 4)


def _scan():
    sizes = {"vocab_size": 131, "hidden_size": 16, "state_size": 2, "num_hidden_layers": 3}
    return lambda: transformers.MambaForCausalLM(transformers.MambaConfig(**sizes, use_cache=False)).train()


_LEFT = _batch((24, 24), 0, (0, 12), counts_prompt=True)
KINDS = {
    "encoder": (
        _encoder,
        _batch(),
        f"{sum(LENGTHS)} of 96 are computed. No prefix is shared, because tokens see later",
    ),
    "pooled": (_classifier, _batch() | {"labels": torch.tensor([0, 2, 1, 1])}, f"{_distinct() + 4} of 96"),
    "convolution": (_convolutions, _batch(), f"{_distinct()} of 96"),
    "written-out": (_written_out, _batch(), f"{_distinct()} of 96"),
    "written-out-left": (_written_out, _LEFT, "may see every token"),
    "balancing": (_balanced, _batch(), "Padding is computed, because a result of the shape 96 × 4"),
    "cache": (_model, _batch() | {"use_cache": True}, "66 of 96 are computed. Padding is computed, because a result"),
    "folded": (_deep, _batch(), f"{_distinct()} of 96"),
    "scan": (_scan, _batch((8, 4, 4, 4), 2), "may mix tokens"),
}


@pytest.mark.parametrize("kind", [*list(KINDS)[:4], *_wide(*list(KINDS)[4:])])
@pytest.mark.slow
def test_kinds_of_models_skip_what_can_be_proved_and_say_why_no_more(ranks, kind):
    ranks.run(_other_kinds, TP2, *KINDS[kind])


def _outside(mesh, name):
    balances = {"output_router_logits": True} if name == "mixtral" else {}
    dense, model = parity.pair(lambda: zoo.build(name, **balances), mesh)
    batch = _batch(left=(0, 0, 0, 3), counts_prompt=True)
    labels, shown = batch.pop("labels"), batch["attention_mask"].bool()
    expected = dense(**batch)
    assert_close(model(**batch).logits.detach(), expected.logits.detach(), "logits", 1e-4)
    assert "skip_padding()" in tokens_of(model)
    with tpcompile.skip_padding():
        actual = model(**batch)
    assert tokens_of(model) == f"{PROMPT + 14 + 3 + 7 + 12} of 96 are computed."
    logits = actual.logits.detach().full_tensor()
    assert logits.isfinite().all()
    assert_close(logits[shown], expected.logits.detach()[shown], "logits", 1e-4)
    for each in (expected, actual):
        loss = F.cross_entropy(each.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        (loss + each.aux_loss if balances else loss).backward()
    parity.assert_same_gradients(model, dense, 1e-4)


@pytest.mark.parametrize("name", ["llama", *_wide("mixtral")])
@pytest.mark.slow
def test_results_are_whole_except_inside_skip_padding(ranks, name):
    ranks.run(_outside, TP2, name)


def _one_rank_skips(mesh, options):
    dense, model = parity.pair(_model(), mesh, **options)
    batch, notes = _batch((24, 24, 7, 9), 0), []
    for _ in range(5):
        outputs = dense(**batch), model(**parity.own_rows(batch, mesh))
        for each in outputs:
            (each.loss + each.logits.sin().mean()).backward()
        notes.append(tokens_of(model))
    parity.assert_same_gradients(model, dense, 1e-4)
    if torch.distributed.get_rank() >= mesh.size() / 2:
        assert notes[:3] == ["14 of 48 are computed."] * 3 and "because the logits are read" in notes[3]
        return
    assert notes == ["All 48 are computed."] * 5


@pytest.mark.parametrize(
    ("shape", "options"), [(DP2, {}), *_wide((BOTH, {"same_path": True}), ((2, 1, 1), {}))], ids=str
)
@pytest.mark.slow
def test_logits_that_are_read_are_whole_though_one_data_rank_has_skipped(ranks, shape, options):
    ranks.run(_one_rank_skips, shape, options)


def _late_read(mesh):
    _, model = parity.pair(_lora(_model()), mesh)
    output = model(**_batch())
    output.loss.backward()
    torch.optim.SGD([p for p in model.parameters() if p.grad is not None][:1], lr=1).step()
    with pytest.raises(RuntimeError, match="Read them before optimizer"):
        output.logits.sum()


def test_skipped_logits_are_refused_once_any_weight_has_changed(ranks):
    ranks.run(_late_read, ONE)


def _dropout(mesh):
    _, model = parity.pair(_model("gpt2", attn_pdrop=0.3, resid_pdrop=0.3), mesh)
    batch = _batch()
    output = model(**batch)
    assert tokens_of(model).startswith(f"{sum(LENGTHS) - 4} of 96") and "is random" in tokens_of(model)
    logits = output.logits.detach().full_tensor()
    assert_close(F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()), output.loss.detach())
    assert not logits[0, :PROMPT].isclose(logits[1, :PROMPT]).all(-1).any()
    assert not logits[1, 20].isclose(logits.flatten(0, 1)[:44]).all(-1).any()


@pytest.mark.slow
def test_with_dropout_nothing_is_shared_and_logits_are_those_of_the_loss(ranks):
    ranks.run(_dropout, TP2)


def _changing(mesh, compiles):
    batches = [_batch(), _batch((20, 6, 9), 4), _batch((31, 31, 31), 0, counts_prompt=True)]
    batches += [_batch((40, 9, 22, 38), 5), _batch((9, 4), 1), _batch((12,) * 4, 0), _batch((77, 30, 60), 29)]
    counts = []
    with (
        contextlib.nullcontext() if compiles else parity.outlined(),
        mock.patch.object(joint, "compile_region", side_effect=joint.compile_region) as compile_region,
    ):
        dense, model = parity.pair(_model(layers=1), mesh, backend="inductor", sequence_parallel=True)
        for at, batch in enumerate(batches):
            note = _same_step(dense, model, batch, mesh, reads_logits=False)
            assert note.startswith("All") == (at in (2, 5)), note
            counts.append(compile_region.call_count)
    assert counts[0] < counts[1] < counts[2] == counts[-1]


@pytest.mark.parametrize("compiles", [False, *_wide(True)])
@pytest.mark.slow
def test_other_lengths_need_no_recompile(ranks, compiles):
    ranks.run(_changing, TP2, compiles)


def _full_rows(mesh):
    batch, graphs = _batch((24,) * 4, 1, counts_prompt=True), []
    for compacts in (False, True):
        _, model = parity.pair(_model(), mesh, compact_tokens=compacts)
        model(**batch)
        graphs.append([str(getattr(node.target, "__name__", node.target)) for node in parity.rewritten_nodes(model)])
    assert graphs[0] == graphs[1] and tokens_of(model) == "All 96 are computed."
    for _ in range(9):
        model(**batch)
    assert "the last 9 batches had nothing to skip" in tokens_of(model)
    notes = [(model(**_batch()), tokens_of(model))[1] for _ in range(8)]
    assert [note.startswith("All") for note in notes] == [True] * 6 + [False] * 2


@pytest.mark.slow
def test_full_rows_run_as_before_and_the_host_stops_looking(ranks):
    ranks.run(_full_rows, TP2)


def _in_a_checkpoint(mesh):
    dense, model = parity.pair(_model(), mesh)
    batch = _batch()
    with tpcompile.skip_padding():
        loss = torch.utils.checkpoint.checkpoint(lambda: model(**batch).loss, use_reentrant=False)
    loss.backward()
    dense(**batch).loss.backward()
    parity.assert_same_gradients(model, dense, 1e-4)
    assert tokens_of(model) == f"{_distinct()} of 96 are computed."


@pytest.mark.slow
def test_call_inside_a_checkpoint_is_repeated_as_it_ran(ranks):
    ranks.run(_in_a_checkpoint, ONE)


class _Plain(nn.Module):
    """Positions turn the features by a complex table, and the head may write to its buffers."""

    def __init__(self, writes):
        super().__init__()
        self.table, self.inner, self.head = nn.Embedding(131, 8), nn.Linear(8, 8), nn.Linear(8, 131)
        self.inner = nn.utils.parametrizations.spectral_norm(self.inner) if writes else self.inner
        self.register_buffer("turns", torch.polar(torch.ones(40, 4), torch.randn(40, 4)))

    def hidden(self, ids, mask, positions):
        x = torch.view_as_complex(self.table(ids).unflatten(-1, (4, 2))) * self.turns[positions]
        x, places = self.inner(torch.view_as_real(x).flatten(2))[:, None], torch.arange(ids.shape[1])
        return F.scaled_dot_product_attention(x, x, x, (places <= places[:, None]) & mask.bool()[:, None, None])[:, 0]

    def forward(self, input_ids, attention_mask, labels, positions):
        logits = self.head(self.hidden(input_ids, attention_mask, positions))
        return CausalLMOutput(F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits)


def _positioned():
    return _batch() | {"positions": torch.arange(24) + torch.tensor([[0], [0], [0], [1]])}


def _plain(mesh, writes, count):
    dense, model = parity.pair(lambda: _Plain(writes), mesh, strict=False)
    assert _same_step(dense, model, _positioned(), mesh).startswith(f"{count} of 96")
    for ours, theirs in zip(model.buffers(), dense.buffers(), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(("writes", "count"), [(False, sum(LENGTHS) - 2 * PROMPT), (True, 96 - 2 * PROMPT)])
def test_complex_positions_tell_rows_apart_and_buffers_are_written_once(ranks, writes, count):
    ranks.run(_plain, ONE, writes, count)


def _under_users_compile(mesh):
    torch.manual_seed(0)
    model, batch = _Plain(False), _positioned()
    given, labels = [batch[name] for name in ("input_ids", "attention_mask", "positions")], batch["input_ids"].flatten()
    expected, options = model.hidden(*given), {"backend": "tpcompile_eager", "options": {"mesh": mesh}}

    def in_a_loop(*given):
        for _ in range(1):
            hidden = model.hidden(*given)
            torch._dynamo.graph_break()
        return F.cross_entropy(model.head(hidden).flatten(0, 1), labels)

    with tpcompile.skip_padding(), warnings.catch_warnings(action="ignore"):
        assert_close(torch.compile(in_a_loop, **options)(*given), in_a_loop(*given))
        actual = torch.compile(lambda *given: model.hidden(*given), **options)(*given)
    assert (actual.isclose(expected, atol=1e-5).all(-1) == batch["attention_mask"].bool()).all()


def test_skip_padding_holds_only_for_a_graph_that_is_the_whole_compiled_function(ranks):
    ranks.run(_under_users_compile, ONE)


def _still_read(mesh):
    dense, model = parity.pair(_written_out(), mesh)
    batch = {key: value for key, value in _LEFT.items() if key != "labels"}
    with tpcompile.skip_padding():
        assert_close(model(**batch).logits.detach()[1, 11:], dense(**batch).logits.detach()[1, 11:], "logits", 1e-4)
    dense, model = parity.pair(_classifier(), mesh)
    batch = {"input_ids": _batch()["input_ids"].clamp(max=99), "attention_mask": _batch()["attention_mask"]}
    with tpcompile.skip_padding():
        assert_close(model(**batch).logits.detach(), dense(**batch).logits.detach(), "pooled logits", 1e-4)
    assert parity.skips_tokens(model)
    dense, model = parity.pair(_model(), mesh)
    output = model(**(batch := _batch()))
    batch["labels"].clamp_(min=0)
    assert_close(output.logits.detach(), dense(**batch).logits.detach(), "logits after the labels have changed", 1e-4)


@pytest.mark.slow
def test_places_that_predict_or_are_pooled_are_right_and_labels_may_change(ranks):
    ranks.run(_still_read, ONE)


def test_explain_counts_the_tokens_of_a_real_batch():
    model = _model()()
    whole = tpcompile.explain(model, tp=2, example_inputs=_batch(), compact_tokens=False)
    report = tpcompile.explain(model, tp=2, example_inputs=_batch())
    assert f"tokens: {_distinct()} of 96 are computed." in report.text() and "tokens" not in whole.about
    assert report.work.rank < 0.55 * whole.work.rank
    assert report.memory["activations"].rank < 0.55 * whole.memory["activations"].rank
    cached = tpcompile.explain(model, tp=2, example_inputs=_batch() | {"use_cache": True})
    assert "Padding is computed, because a KV cache holds it" in cached.about["tokens"]
    change = tpcompile.explain(model, tp=2, example_inputs=_batch(), after="compact_tokens")
    assert "index_select" in {row.after.op for each in change.sections for row in each.rows if row.status == "inserted"}
