"""`explain`, `diff` and `suggest` with pp."""

import json
import re

import parity
import plain_models as plain
import pytest
import torch
import zoo
from click.testing import CliRunner
from parity import PP2, PP_DP, PP_TP, mesh_id, own_rows, pair
from torch.profiler import profile

import tpcompile
from tpcompile import cli
from tpcompile.passes.memory.choosing import GIB
from tpcompile.tensors.sharded import stored_bytes


def _llama(name="llama-tied", layers=4, **config):
    return zoo.build(name, layers=layers, use_cache=False, **config).eval()


def _batch(rows, tokens=64):
    return zoo.batch(rows=rows, tokens=tokens, padded=False)


def test_report_gives_the_stages_what_travels_and_the_timetable():
    model = _llama()
    report = tpcompile.explain(model, 1, 2, _batch(8), pp=2, micro_batches=4)
    pipeline, stream = report.pipeline, 2 * 64 * zoo.WIDTH * 4
    assert (report.mesh, pipeline.micro_batches, report.findings) == ("pp=2 × dp=2 × tp=1", 4, [])
    assert sum(each.weight_bytes for each in pipeline.stages) == sum(p.nbytes for p in model.parameters())
    assert pipeline.stages[0].modules.startswith("model.embed_tokens, model.layers.0")
    assert sum(each.work for each in pipeline.stages) == pytest.approx(1) and 0 < pipeline.idle_share <= 0.2
    assert report.peak_bytes == max(each.peak_bytes for each in pipeline.stages)
    assert {(each.what, each.count, each.bytes) for each in pipeline.messages} == {
        (f"f32[2,64,{zoo.WIDTH}]", 4, stream),
        ("model.embed_tokens.weight", 1, model.lm_head.weight.nbytes),
    }
    assert sum((each.kind, each.bytes) == ("send", stream) for each in report.collectives) in (4, 12)
    for shown in (report.text(), report.html()):
        assert f"stage {pipeline.stage}, which is the fullest" in shown and "a count and not a measurement" in shown
    assert max(map(len, report.text().splitlines())) <= 100


@pytest.mark.wide
def test_activations_grow_with_the_micro_batches_only_if_the_loss_is_outside():
    def activations(rows, has_loss):
        batch = {name: each for name, each in _batch(rows).items() if has_loss or name != "labels"}
        return tpcompile.explain(_llama(layers=2), 1, 1, batch, pp=2, micro_batches=rows).memory["activations"].rank

    assert activations(16, True) == pytest.approx(activations(8, True), rel=0.01)
    assert activations(16, False) == pytest.approx(2 * activations(8, False), rel=0.01)


def test_report_says_why_the_batch_is_not_cut():
    blocks = torch.nn.ModuleList(plain.gated() for _ in range(2))
    model = plain.Function(lambda m, x: m.blocks[1](m.blocks[0](x)).view(len(x), -1), blocks=blocks)
    report = tpcompile.explain(model, 1, 1, (plain.batch()["x"],), pp=2)
    assert report.pipeline.micro_batches == 1 and "fixes the number of rows" in report.findings[0].what


def test_a_budget_takes_more_micro_batches_before_it_recomputes():
    def explained(size=None, **options):
        budget = size and size / GIB
        return tpcompile.explain(_llama(layers=2), 1, 1, _batch(16), pp=2, memory_budget=budget, **options)

    size = 0.95 * explained().peak_bytes
    more, same = explained(size), explained(size, micro_batches=8)
    assert more.pipeline.micro_batches == 16 and {each.recompute for each in more.choices} == {None}
    assert same.pipeline.micro_batches == 8 and same.choices[0].recompute and same.peak_bytes < size
    with pytest.raises(ValueError, match="would run out of memory"):
        explained(1, micro_batches=8, recompute="full")


def test_diff_makes_a_row_for_each_micro_batch(tmp_path):
    zoo.config_of("llama").save_pretrained(tmp_path)
    result = CliRunner().invoke(cli.main, f"diff {tmp_path} --pp 2 --micro-batches 3 --seq 16 --json".split())
    report = json.loads(result.output)
    assert (report["about"]["batch"], report["pipeline"]["micro_batches"]) == ("3 × 16", 3)


def test_suggest_takes_a_pipeline_over_a_slow_network_and_estimates_it_as_explain_does():
    with torch.device("meta"):
        model = _llama("llama", layers=8, hidden_size=1536, intermediate_size=6144)
    slow = {"param_dtype": None, "network_bandwidth": 0.1}
    best, *_ = tpcompile.suggest(model, 4, 2, example_inputs=_batch(1), **slow)
    assert best.mesh["pp"] == 2 and re.search(r"init_mesh\(pp=2.*micro_batches=", best.code, re.S)
    report = tpcompile.explain(model, example_inputs=_batch(best.accumulation), **best.mesh, **best.options)
    assert best.peak_bytes == pytest.approx(report.peak_bytes, rel=0.05)
    assert not any("pp" in each.mesh for each in tpcompile.suggest(model, 2, seq=16, pipelines=False))


def _peak(step):
    """The most bytes that it allocates on the CPU."""
    with profile(profile_memory=True) as profiler:
        step()
    events = sorted((x for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]"), key=_start)
    return int(torch.tensor([each.nbytes() for each in events]).cumsum(0).max())


def _start(event):
    return event.start_ns()


def _predicted(mesh):
    options = {"micro_batches": 4, "compact_tokens": False}
    dense, model = pair(lambda: _llama(hidden_size=192, intermediate_size=512), mesh, **options)
    batch = own_rows(_batch(16, 128), mesh)
    sizes = {name: mesh[name].size() for name in ("tp", "dp", "pp")}
    predicted = tpcompile.explain(dense, example_inputs=batch, **sizes, **options)
    for _ in range(2):
        parity.loss_of(model, batch).backward()
    model.zero_grad()
    measured, ran = _peak(lambda: parity.loss_of(model, batch).backward()), tpcompile.explain(model)
    assert ran.pipeline.stage == mesh["pp"].get_local_rank() and ran.pipeline.tasks == predicted.pipeline.tasks
    if ran.pipeline.stage == predicted.pipeline.stage and mesh["tp"].get_local_rank() == 0:  # shares are uneven
        assert ran.collectives == predicted.collectives and ran.pipeline.messages == predicted.pipeline.messages
    assert ran.memory["parameters"].rank == sum(map(stored_bytes, model.parameters()))
    return (ran.peak_bytes - ran.memory["parameters"].rank - ran.memory["optimizer"].rank) / measured


@pytest.mark.wide
@pytest.mark.parametrize("shape", [PP2, PP_DP, PP_TP], ids=mesh_id)
def test_prediction_equals_what_ran_and_its_peak_is_near_the_measured_one(ranks, shape):
    assert ranks.run(_predicted, shape) == [pytest.approx(1.05, abs=0.15)] * (2 if shape == PP2 else 4)
