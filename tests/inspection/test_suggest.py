"""The figures of `suggest`, and its tables."""

import json
import math
import re

import plain_models as plain
import pytest
import torch
import zoo
from click.testing import CliRunner

import tpcompile
from tpcompile import cli
from tpcompile.inspection import advice
from tpcompile.inspection.facts import human

WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "use_cache": False}


def _llama(layers=4, **changes):
    with torch.device("meta"):
        return zoo.build("llama", layers=layers, **WIDE | changes)


def _bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def _by_mesh(found):
    return {" ".join(f"{axis}={size}" for axis, size in each.mesh.items()): each for each in found}


def _alone(model, **arguments):
    (found,) = tpcompile.suggest(model, 1, seq=2048, host=1e-9, **arguments)
    return found


@pytest.fixture(scope="module")
def on_two_nodes():
    return tpcompile.suggest(_llama(), 4, 2, seq=2048, batch=2, network_bandwidth=0.1, host=1e-9)


def test_parts_add_up_to_the_step_and_name_what_a_mesh_waits_for(on_two_nodes):
    for each in on_two_nodes:
        assert each.work_seconds + each.recompute_seconds + each.waiting_seconds == pytest.approx(each.step_seconds)
        assert sum(each.waits.values()) == pytest.approx(each.waiting_seconds) and each.recompute_seconds == 0
        assert each.tokens_per_second * each.step_seconds == pytest.approx(4 * 2 * 2048)
    found = _by_mesh(on_two_nodes)
    assert list(found["dp=4 tp=1"].waits) == ["dp"] and "tp" in found["dp=2 tp=2"].waits
    assert next(iter(found["dp_replicate=2 dp=2 tp=1"].waits)) == "dp_replicate"
    stages = found["pp=2 dp=2 tp=1"]
    assert stages.waits.keys() >= {"bubble", "pp", "dp"} and stages.waits["bubble"] > stages.work_seconds / 4
    assert stages.work_seconds == pytest.approx(found["dp=4 tp=1"].work_seconds, rel=0.05)


@pytest.mark.parametrize("width", [80, 100])
def test_table_fits_and_its_figures_add_up(on_two_nodes, width):
    text = advice.suggestions(on_two_nodes, "4 × h100", width)
    assert max(map(len, text.splitlines())) <= width and "16,384 tokens" in text and "…" not in text
    rows = re.findall(r"^ ?\d+  \w+=.*?" + r" +([\d,.]+)" * 5 + r"  (\w+)$", text, re.M)
    assert len(rows) == len(on_two_nodes)
    for (*figures, cause), each in zip(rows, on_two_nodes, strict=True):
        rate, step, *parts = (float(figure.replace(",", "")) for figure in figures)
        assert sum(parts) == pytest.approx(step) and rate == round(each.tokens_per_second)
        assert cause == max(each.waits, key=each.waits.get) and f"\n{cause}: " in text


def test_recomputation_is_apart_from_the_work():
    roomy = _alone(model := _llama(8), batch=4)
    tight = _alone(model, batch=4, memory_gib=0.7 * roomy.peak_bytes / 2**30)
    assert tight.blocks["full"] and tight.work_seconds == pytest.approx(roomy.work_seconds, rel=0.02)
    assert 0 == roomy.recompute_seconds < tight.recompute_seconds < tight.work_seconds / 2


def test_inputs_without_tokens_have_no_rate():
    (found,) = tpcompile.suggest(plain.gated(), 1, example_inputs=(plain.batch()["x"],))
    assert found.tokens_per_second is None and "tokens" not in advice.suggestions([found], "1 × h100", 80)


def test_a_copy_as_reference_costs_its_weights_and_a_forward():
    alone, both = _alone(model := _llama(), batch=16), _alone(model, batch=16, reference=True)
    assert both.peak_bytes - alone.peak_bytes == _bytes(model) and "reference = copy.deepcopy(model)" in both.code
    assert 1.25 < both.work_seconds / alone.work_seconds < 1.35  # a forward is a third of the step without it


def test_adapters_as_reference_cost_a_forward_and_no_weights(tmp_path):
    _llama().config.save_pretrained(tmp_path)
    command = ["suggest", str(tmp_path), "--gpus", "1", "--host", "1e-9", "--lora", "4", "--json"]
    (alone,), (both,) = (json.loads(CliRunner().invoke(cli.main, command + x).output) for x in ([], ["--reference"]))
    assert both["peak_bytes"] == alone["peak_bytes"] and "reference =" not in both["code"]
    assert 1.3 < both["work_seconds"] / alone["work_seconds"] < 1.5
    assert both["tokens_per_second"] < alone["tokens_per_second"]


def test_a_teacher_is_sharded_on_the_same_mesh():
    student, teacher = _llama(2), _llama(12).bfloat16()
    alone, both = (_by_mesh(tpcompile.suggest(student, 2, seq=512, reference=each)) for each in (None, teacher))
    for mesh in "dp=2 tp=1", "dp=1 tp=2", "pp=2 dp=1 tp=1":
        assert 0.99 < (both[mesh].peak_bytes - alone[mesh].peak_bytes) / (_bytes(teacher) / 2) < 1.5
        assert both[mesh].work_seconds > 2 * alone[mesh].work_seconds
    assert both["dp=1 tp=2"].waits["tp"] > 3 * alone["dp=1 tp=2"].waits["tp"]
    assert len(teacher.model.layers) == 12


@pytest.mark.wide
def test_a_teacher_that_leaves_no_room_is_offloaded_too():
    student, teacher = _llama(2), _llama(64).bfloat16()
    memory = 1.2 * _alone(student).peak_bytes / 2**30
    assert "offload" not in _alone(student, memory_gib=memory).options
    both = _alone(student, reference=teacher, memory_gib=memory)
    assert both.options["offload"] and both.host_bytes >= _bytes(teacher) + 4 * _bytes(student)
    assert next(iter(both.waits)) == "offload"


def test_when_nothing_fits_the_advice_says_what_adapters_would_leave():
    student, teacher = _llama(2), _llama(12).bfloat16()
    with pytest.raises(ValueError, match="Nothing fits") as error:
        tpcompile.suggest(student, 1, seq=16, reference=teacher, memory_gib=0.1, host_gib=1e-9)
    assert f"are {human(4 * _bytes(student))} of that, and the reference {human(_bytes(teacher))}." in str(error.value)
    assert f"(--lora), for {human(_bytes(student) / 2 + _bytes(teacher))} or more" in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"lora": True}, "lora must be a positive integer"),
        ({"quantize": "int4"}, "quantize must be one of nf4"),
        ({"lora": 4}, "change a model that is named"),
        ({"contention": 5}, "contention is a share"),
        ({"reference": 1}, "reference must be True, a module or a model's name"),
    ],
)
def test_other_mistakes_are_named(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        tpcompile.suggest(plain.gated(), 1, **arguments)


@pytest.mark.parametrize("value", [math.nan, math.inf, 0, -1, True, "2", 1e308, 10**30])
@pytest.mark.parametrize("name", ["tflops", "memory_gib", "gpus", "per_node", "seq", "batch"])
def test_a_bad_figure_is_refused_before_the_model_is_read(name, value):
    with pytest.raises(ValueError, match=rf"^{name} must be a positive [^\n]* but is [^\n]*$"):
        tpcompile.suggest("/no/such/model", **{"gpus": 2, name: value})


def test_an_unknown_figure_is_refused_with_the_known_ones():
    with pytest.raises(TypeError, match=r"flops is neither .* memory_gib, tflops"):
        tpcompile.suggest("/no/such/model", 2, flops=1)
