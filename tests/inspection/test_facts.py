"""What a report says is true: of recomputation, placements, memory and reasons."""

import json
import re

import parity
import plain_models as plain
import pytest
import torch
import zoo
from parity import TP2, mesh_id, own_rows, pair
from torch.fx import Graph
from torch.utils._python_dispatch import TorchDispatchMode

import tpcompile
from tpcompile.inspection import labels, tables
from tpcompile.inspection.facts import human
from tpcompile.ops.grouped import looped_product
from tpcompile.ops.quantized import quantized_product
from tpcompile.passes.memory.choosing import GIB


def _model(name, layers=1, **config):
    return zoo.adapted("llama", layers=layers) if name == "lora" else zoo.build(name, layers=layers, **config)


def _explained(name, tp=2, layers=1, **options):
    batch = zoo.batch(padded=False)
    return tpcompile.explain(_model(name, layers), tp, example_inputs=batch, compact_tokens=False, **options)


def _ops(report):
    return [row.after for section in report.sections for row in section.rows if row.after]


def _wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


class _Work(TorchDispatchMode):
    """The profiler would also count the product in which a checkpoint stops, before its kernel has run."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.total += parity.work_of(op._schema.name, [getattr(each, "shape", ()) for each in args])
        result = op(*args, **kwargs or {})
        self.total += args[0].numel() * result.shape[-1] if op is looped_product._opoverload else 0
        return result


def _repeats(mesh, name, options):
    """Return the work that recomputing adds to backward, as measured and as reported."""

    def backward(**changes):
        _, model = pair(lambda: _model(name, layers=2), mesh, compact_tokens=False, **options | changes)
        batch = own_rows(zoo.batch(padded=False), mesh) | {"use_cache": False}
        model(**batch).loss.backward()
        loss = model(**batch).loss
        with _Work() as work:
            loss.backward()
        return work.total, parity.measure(model(**batch).loss.backward), tpcompile.explain(model)

    (plainly, *_), (work, measured, report) = backward(recompute=None), backward()
    assert sorted(each.bytes for each in report.collectives if each.phase == "backward") == sorted(measured.bytes)
    assert any(each.repeated for each in report.collectives)
    return work - plainly, report.repeated_work


_FULL, _COMPILED = {"recompute": "full"}, {"backend": "inductor"}


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("llama", TP2, _FULL),
        _wide("lora", TP2, _FULL | {"sequence_parallel": True}),
        _wide("mixtral", TP2, _FULL),
        _wide("llama", TP2, _FULL | _COMPILED),
        _wide("mixtral", TP2, _FULL | _COMPILED),
        _wide("llama", TP2, {"recompute": "selective", "sequence_parallel": True} | _COMPILED),
    ],
    ids=mesh_id,
)
def test_what_is_said_to_run_again_does(ranks, name, shape, options):
    for measured, reported in ranks.run(_repeats, shape, name, options):
        assert measured == reported


def test_recomputed_ops_and_collectives_stand_apart():
    full, selective, neither = (_explained("llama", layers=2, recompute=mode) for mode in ("full", "selective", None))
    again = [{op.label for op in _ops(report) if op.is_repeated} for report in (full, selective, neither)]
    assert {"linear · o_proj", "attention", "reduce (g)", "silu"} <= again[0] and "linear · down_proj" not in again[0]
    assert "silu" in again[1] and not again[1] & {"linear · o_proj", "attention", "reduce (g)"} and not again[2]
    totals = [tables.collective_totals(report.collectives) for report in (full, neither)]
    assert [row[:4] for row in totals[0] if row not in totals[1]] == [("again", "tp", "all-reduce", 2)]
    assert re.search(r"↻ reduce .*\n.*\n +again all-reduce tp", full.text()) and "↻" not in neither.text()
    assert '"is_repeated": true' in full.json()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixtral", {}),
        ("lora", {"sequence_parallel": True}),
        ("falcon", {"cp": 2}),
        _wide("llama-1-kv-head", {}),
        _wide("deepseek-moe", {"cp": 2}),
        _wide("gpt2", {"cp": 2, "sequence_parallel": True}),
    ],
    ids=str,
)
def test_a_value_is_called_split_only_if_it_is_smaller(name, options):
    report = _explained(name, **options)
    rows = [row for each in report.sections for row in each.rows if row.before and row.after]
    alike = [row for row in rows if row.before.op == row.after.op != "embedding" and row.after.kind != "partial"]
    assert {row.after.kind for row in alike} >= {"split", "replicated"}
    assert [row for row in alike if (row.after.kind == "split") != (row.before.shape != row.after.shape)] == []
    assert all("tp" not in op.placement for op in _ops(report) if op.op in ("copy_bucket", "head_loss"))


def test_a_router_and_a_copy_are_whole():
    found = {op.label: (op.kind, op.placement) for op in _ops(_explained("mixtral"))}
    assert found["linear · gate"] == found["copy (f)"] == found["softmax"] == ("replicated", "")
    assert found["experts · gate_up_proj"] == ("split", "split tp")
    assert found["experts · down_proj"] == ("partial", "partial tp")


def test_every_whole_matrix_is_counted_and_advice_is_labelled():
    adapted, over_dp = _explained("lora"), _explained("llama", tp=1, dp=2)
    whole = sum(row.count for row in adapted.parameters if len(row.shape) > 1 and row.layout == "replicated")
    assert whole == 7 and "It leaves 7 whole" in adapted.overview and "7 factors" in adapted.findings[0].what
    assert "What to do: Nothing, unless" in adapted.text()
    assert "on 9 matrices in full" in over_dp.overview and "Nothing" not in over_dp.text()
    lone = tpcompile.explain(torch.nn.Linear(plain.WIDTH, 8), 2, 1, (plain.batch()["x"],))
    assert not lone.findings and "It gathers 1 split value." in lone.overview


@pytest.mark.parametrize("options", [{"keep_weights": True}, _wide({"pp": 2}), _wide({"offload": True})], ids=str)
def test_rows_at_the_peak_add_up_to_it(options):
    report = _explained("llama", layers=2, dp=2, **options)
    assert sum(json.loads(report.json())["at_peak"].values()) == report.peak_bytes
    *parts, peak = (int(size.split()[0].replace(".", "")) for _, size in tables.peak_rows(report))
    assert sum(parts) == peak
    state = (report.memory["parameters"].rank + report.memory["optimizer"].rank) * (not report.is_offloaded)
    assert report.at_peak["parameters and optimizer"] == state
    if "keep_weights" in options:
        blocks = sum(row.count * row.piece for row in report.parameters if "layers" in row.name)
        assert report.memory["gathered blocks"].rank >= 2 * blocks * torch.float32.itemsize


def test_sizes_have_binary_units():
    assert list(map(human, (1023, 1024, 150 * 2**20, 1.5 * GIB, 2**40))) == [
        "1023 B", "1.0 KiB", "150 MiB", "1.5 GiB", "1.0 TiB",
    ]  # fmt: skip


def test_report_says_whether_its_rank_is_the_fullest_and_what_routing_it_assumes():
    def assumed(model, **options):
        return " ".join(tpcompile.explain(model, 2, example_inputs=zoo.batch(), **options).assumptions)

    even = _model("mixtral", vocab_size=132)
    assert re.search("none is fuller.*even routing", assumed(even, dp=2, expert_parallel=True))
    uneven = {"model.embed_tokens.weight": tpcompile.VocabLayout([32, 100])}
    assert re.search("tp rank 1 is fuller.*for any routing", assumed(even, overrides=uneven))
    assert re.fullmatch(
        r"[^.]*this rank is the fullest: another stores [\d.]+% less\.", assumed(_model("llama-9-heads"))
    )


@pytest.mark.parametrize(
    ("name", "reasons"),
    [
        ("llama-9-heads", {"q_proj": "9 heads", "k_proj": "3 KV heads for 9 heads", "up_proj": "100 neurons"}),
        _wide("phi3", {"qkv_proj": "4 heads and 2 KV heads", "o_proj": "4 heads", "gate_up_proj": "100 neurons"}),
        _wide("mixtral", {"down_proj": "100 neurons in each expert"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_reason_counts_the_weights_own_units(name, reasons):
    found = {row.name.removesuffix(".weight").rpartition(".")[2]: row.reason for row in _explained(name).parameters}
    assert reasons.items() <= found.items()


def test_no_two_products_of_a_block_share_a_label():
    found = [op.label for op in _ops(_explained("gpt2", layers=2)) if op.layer]
    assert len(found) == len(set(found)) and {"addmm · c_attn", "mm · attn.c_proj", "mm · mlp.c_proj"} <= set(found)
    paths = ["a.q.base_layer", "a.q.lora_A.default", "a.k.lora_A.default"]
    assert list(labels.endings(paths).values()) == ["q", "q.lora_A", "k.lora_A"]


def test_a_product_with_a_widened_weight_names_its_format():
    graph = Graph()
    rows, stored, other = map(graph.placeholder, ("rows", "stored", "other"))
    calls = [(rows, stored, "", 8, True, offsets, scales) for scales in (None, other) for offsets in (None, other)]
    assert [labels.word_for(graph.call_function(quantized_product, each)) for each in calls] == [
        "4-bit linear", "4-bit experts", "widened float8 linear", "widened float8 experts",
    ]  # fmt: skip
