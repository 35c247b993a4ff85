"""`explain` and `verify`. What is predicted in one process equals what real ranks do."""

import re
from collections import Counter
from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import zoo
from custom_ops import around, unknown
from parity import BOTH, TP2, TP4, mesh_id, own_rows, pair
from torch.multiprocessing.reductions import StorageWeakRef
from zoo import adapted

import tpcompile
from tpcompile.ops import pairs
from tpcompile.passes import pipeline
from tpcompile.passes.rules import table
from tpcompile.tensors.sharded import stored_bytes

GLOO = {
    "all-reduce": "all_reduce",
    "all-gather": "all_gather",
    "reduce-scatter": "all_to_all",
    "broadcast": "broadcast",
}


def _checkpointed():
    model = zoo.build("gpt2", layers=1, attn_pdrop=0.1)
    model.gradient_checkpointing_enable()
    return model


BUILDS = {
    "llama": lambda: zoo.build("llama-tied", layers=1),
    "lora": lambda: adapted("llama", layers=1),
    "bloom": lambda: zoo.build("bloom"),
    "checkpointed": _checkpointed,
    "options": _checkpointed,
}


def _predicted(mesh, name):
    options = {"sequence_parallel": True, "keep_weights": True} if name == "options" else {}
    dense, model = pair(BUILDS[name], mesh, **options)
    batch = own_rows(zoo.batch(), mesh)
    predicted = tpcompile.explain(dense, mesh["tp"].size(), mesh["dp"].size(), batch, **options)
    for _ in range(2):  # the first calls compare the batches
        model(**batch)
    forward = parity.measure(lambda: model(**batch).loss)
    backward = parity.measure(forward.result.backward)
    ran = tpcompile.explain(model)
    for report in (ran, predicted) if torch.distributed.get_rank() == 0 else (ran,):
        for phase, measured in (("forward", forward), ("backward", backward)):
            expected = Counter(zip((kind for kind, _ in measured.collectives), measured.bytes, strict=True))
            assert Counter((GLOO[c.kind], c.bytes) for c in report.collectives if c.phase == phase) == expected, phase
        assert report.memory["parameters"].rank == sum(map(stored_bytes, model.parameters()))
        assert report.memory["gradients"].rank == sum(
            stored_bytes(p.grad) for p in model.parameters() if p.grad is not None
        )
    assert predicted.work.dense == pytest.approx(parity.measure(lambda: dense(**batch)).work, rel=0.01)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        pytest.param("llama", TP4, marks=pytest.mark.wide),
        pytest.param("lora", BOTH, marks=pytest.mark.wide),
        pytest.param("bloom", TP2, marks=pytest.mark.wide),
        pytest.param("checkpointed", BOTH, marks=pytest.mark.wide),
        ("options", BOTH),
    ],
    ids=mesh_id,
)
def test_predicted_collectives_and_bytes_equal_the_measured_ones(ranks, name, shape):
    ranks.run(_predicted, shape, name)


def test_activation_estimate_is_what_autograd_saves():
    model, saved = zoo.build("llama"), {}
    weights = {StorageWeakRef(tensor.untyped_storage()) for tensor in model.parameters()}

    def save(tensor):
        saved[StorageWeakRef(tensor.untyped_storage())] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        model(**zoo.batch())
    measured = sum(tensor.untyped_storage().nbytes() for key, tensor in saved.items() if key not in weights)
    assert tpcompile.explain(model, 2, 1, zoo.batch()).memory["activations"].dense == pytest.approx(measured, rel=0.05)


def test_report_folds_blocks_and_gives_kinds_shapes_and_reasons():
    with torch.device("meta"):
        model = zoo.build("llama", num_hidden_layers=5)
    report = tpcompile.explain(model, tp=2, dp=4, example_inputs=zoo.batch())
    assert all(type(p) is torch.nn.Parameter and p.is_meta for p in model.parameters()) and not report.findings
    assert [len(section.repeats) for section in report.sections] == [1, 5, 1]
    rows = [
        (r.status, r.after.module.rpartition(".")[2], r.after.op, r.after.kind, r.after.shape)
        for r in report.sections[1].rows
        if r.after
    ]
    assert ("changed", "up_proj", "linear", "split", "f32[4,11,50]") in rows
    assert ("changed", "o_proj", "linear", "partial", "f32[4,11,48]") in rows
    assert ("inserted", "o_proj", "reduce", "replicated", "f32[4,11,48]") in rows
    assert ("kept", "input_layernorm", "rsqrt", "replicated", "f32[4,11,1]") in rows
    (row,) = [row for row in report.parameters if "k_proj" in row.name]
    assert (row.count, row.pattern, row.layout, row.slice, row.piece, row.reason) == (
        5,
        "attention",
        "column",
        (12, 48),
        144,
        "2 KV heads for 4 heads",
    )
    assert "model.layers.0 × 5" in repr(report) and max(map(len, report.text(full=True).splitlines())) <= 100
    assert report._repr_html_().startswith("<iframe srcdoc=")


def test_one_pass_at_a_time():
    model = adapted("llama")

    def changes(name):
        rows = [
            row for section in tpcompile.explain(model, 2, 2, zoo.batch(), after=name).sections for row in section.rows
        ]
        return {(row.status, (row.after or row.before).op) for row in rows if row.status in ("inserted", "removed")}

    assert changes("flat_shard") == {("inserted", "flat_gather"), ("inserted", "release")}
    assert changes("bucket_copies") == {("inserted", "copy_bucket"), ("removed", "copy")}
    assert ("removed", "reduce") in changes("merge_reduces")
    with pytest.raises(ValueError, match="The passes are .*" + pipeline.SHOWN[2]):
        changes("nothing")


def test_what_stays_whole_or_is_gathered_comes_first_with_its_line():
    report = tpcompile.explain(around(lambda m, x: unknown(x, m.scale))(), 2, 1, plain.batch())
    finding = report.findings[0]
    assert "tests.unknown" in finding.what and "test_explain.py:" in finding.what and "register_rule" in finding.advice
    text = repr(tpcompile.explain(zoo.build("mixtral"), 2))
    assert text.index("mlp.gate.weight × 2") < text.index("Per rank")


def test_experts_are_shown_with_their_work_and_their_all_to_alls():
    model, batch = zoo.build("mixtral", layers=1, num_local_experts=5), zoo.batch()
    report = tpcompile.explain(model, 2, 2, batch, expert_parallel=True)
    assert report.work.dense == pytest.approx(parity.measure(lambda: model(**batch)).work, rel=0.01)
    assert 0.5 <= report.work.rank / report.work.dense < 0.52
    (row,) = (row for row in report.parameters if row.name.endswith("down_proj"))
    assert (row.pattern, row.layout, row.piece) == ("experts", "row, 3 to a dp rank", 3 * zoo.WIDTH * 50)
    rows = 2 * batch["input_ids"].numel() * zoo.WIDTH * 4
    sent = [(each.phase, each.bytes) for each in report.collectives if each.kind == "all-to-all"]
    small = [("forward", 2 * (3 * 8 + 16))] + [("forward", 2 * batch["input_ids"].numel())] * zoo.IS_OLD  # and a mask
    assert sorted(sent) == [("backward", rows)] * 2 + small + [("forward", rows)] * 2
    assert "dispatch" in report.text() and "dispatch" in report.html()
    with pytest.raises(ValueError, match=r"has 5 for dp=8\. Use dp=4, and 2 times as many ranks along dp_replicate"):
        tpcompile.explain(model, 1, 8, batch, expert_parallel=True)


def test_work_that_cannot_be_counted_is_named():
    report = tpcompile.explain(around(lambda m, x: unknown(x, m.scale))(), 1, 1, plain.batch())
    (finding,) = report.findings
    assert finding.what.startswith("Matrix work leaves out 1 × tests.unknown")


def test_one_block_stands_for_all_in_the_estimate():
    with torch.device("meta"):
        model = zoo.build("llama", num_hidden_layers=6)
    report = tpcompile.explain(model, 1, 2, zoo.batch())
    found = tpcompile.suggest(model, 2, example_inputs=zoo.batch(), param_dtype=None)
    (over_dp,) = (each for each in found if each.mesh == {"dp": 2, "tp": 1})
    assert over_dp.peak_bytes == pytest.approx(report.peak_bytes, rel=0.03) and len(model.model.layers) == 6


def test_model_that_needs_all_its_blocks_is_estimated_whole():
    blocks = torch.nn.ModuleList(plain.gated() for _ in range(3))
    model = plain.Function(lambda m, x: m.blocks[2](m.blocks[0](x)).sum(), blocks=blocks)
    assert len(tpcompile.suggest(model, 2, example_inputs=(plain.batch()["x"],))) == 3


def _verify(mesh):
    torch.manual_seed(torch.distributed.get_rank())
    model = parity.randomized(zoo.build("qwen3"))
    result = tpcompile.verify(model, mesh, zoo.batch())
    assert (result.outputs, result.gradients) == (2, len(list(model.parameters()))) and 0 < result.error < 1e-4
    assert all(type(p) is torch.nn.Parameter and p.grad is None for p in model.parameters()) and model.training

    model, x = (
        plain.Function(lambda m, x: m.b(m.a(x)), a=plain.gated(), b=plain.mlp(torch.nn.Softmax(-1))),
        (plain.batch()["x"],),
    )
    wrong_rule = mock.patch.dict(table._table, {torch.ops.aten.softmax: table._table[torch.ops.aten.selu]})
    with wrong_rule, pytest.raises(tpcompile.MismatchError, match=r"b\.1 is the first module that differs: its output"):
        tpcompile.verify(model, mesh, x)
    no_sum = mock.patch.object(pairs, "_summed", lambda grads, cuts, axis: tuple(grads))
    with no_sum, pytest.raises(tpcompile.MismatchError, match=r"the gradient of b\.0\.(weight|bias)") as caught:
        tpcompile.verify(model, mesh, x)
    assert caught.value.module == "b.0"


def test_verify_passes_and_names_the_first_module_that_differs(ranks):
    ranks.run(_verify, TP2)


def test_advice_names_only_what_attacks_the_cause():
    def advice(seq, memory):
        with pytest.raises(ValueError, match="Nothing fits") as error:
            tpcompile.suggest(model, 1, seq=seq, memory_gib=memory / 2**30, host_gib=1e-9)
        return str(error.value).partition("It would help")[2]

    model = zoo.build("llama", use_cache=False)
    state = 4 * sum(parameter.nbytes for parameter in model.parameters())
    for_weights, for_rows = advice(16, state), advice(2**14, 3 * state)
    assert "--lora" in for_weights and "about 2 GPUs" in for_weights and "rows" not in for_weights
    assert "--lora" not in for_rows and "about" not in for_rows.partition("tokens")[2]
    tokens = int(re.search(r"rows, of about ([\d,]+) tokens", for_rows)[1].replace(",", ""))
    assert tpcompile.suggest(model, 1, seq=tokens, memory_gib=3 * state / 2**30)


def test_suggest_offloads_only_when_nothing_else_fits():
    with torch.device("meta"):
        model = zoo.build("llama", use_cache=False, num_hidden_layers=24, hidden_size=1536, intermediate_size=6144)
    state = 4 * sum(parameter.nbytes for parameter in model.parameters()) / 2**30
    (plainly,), (offloaded,) = (tpcompile.suggest(model, 1, seq=16, memory_gib=size) for size in (2 * state, state / 2))
    assert "offload" not in plainly.options and offloaded.options["offload"] and "offload=True" in offloaded.code
    assert plainly.host_bytes == 0 and 1.5 < offloaded.host_bytes / (state * 2**30) < 2  # 1536 × 6144 is rounded up
    with pytest.raises(ValueError, match=r"Nothing fits.* of the host's memory for each GPU, to offload"):
        tpcompile.suggest(model, 1, seq=16, memory_gib=state / 2, host_gib=state / 2)
    with pytest.raises(ValueError, match=r"both shorter rows, of about ([\d,]+) tokens, and up to"):
        tpcompile.suggest(model, 1, seq=2**20, memory_gib=state / 2)
