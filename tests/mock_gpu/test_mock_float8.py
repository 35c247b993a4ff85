"""float8 on the mock GPU: torch's own checks of its kernels' operands, what is sent, and the allocator's figures."""

from unittest import mock

import pytest
import torch
import transformers
from rehearsal import SMALL, built, llama, mesh_of, parallelized, steady, text, training_step

import tpcompile

WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_key_value_heads": 8}
LAYERS, WEIGHTS = 3, 4 * 1024**2 + 3 * 1024 * 4096


def _scaled(step, batch, names=("aten::_scaled_mm", "aten::_scaled_addmm_")):
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        step(batch)
    return sum(event.name in names for event in profile.function_events)


def _model(lora=None, **changes):
    return built(transformers.LlamaConfig(**SMALL | WIDE | {"num_hidden_layers": LAYERS} | changes), lora)


@pytest.mark.parametrize("lora", [None, 16])
def test_dp_gathers_one_byte_for_each_element_and_the_host_never_waits(lora):
    with mesh_of(dp=4) as mesh:
        step = training_step(parallelized(_model(lora), mesh, float8=True))
        trace = steady(step, text(tokens=256))
        blocks = [each.bytes for each in trace.sent("all_gather", WEIGHTS // 8, coalesced=True)]
        assert 2 * LAYERS * WEIGHTS / 4 < sum(blocks) < 1.1 * 2 * LAYERS * WEIGHTS / 4
        assert sum(each.bytes == 7 * LAYERS * 4 for each in trace.sent("all_reduce")) == (lora is None)
        assert _scaled(step, text(tokens=256)) == (7 * LAYERS * 2 - 3 if lora else 7 * LAYERS * 3)


def test_a_frozen_base_takes_half_the_memory():
    with mesh_of() as mesh:
        before = torch.cuda.memory_allocated()
        model = parallelized(_model(16), mesh, float8=True)
        assert LAYERS * WEIGHTS < torch.cuda.memory_allocated() - before < 1.2 * LAYERS * WEIGHTS
        report = steady(training_step(model), text(tokens=256))
        assert report.peak_bytes - before < 2 * LAYERS * WEIGHTS + 2**27


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 2, "tp": 2}, {"sequence_parallel": True}),
        pytest.param({"tp": 3}, {"recompute": "full"}, marks=pytest.mark.wide),
        pytest.param({"cp": 2}, {"memory_budget": 8}, marks=pytest.mark.wide),
        pytest.param({}, {"offload": True, "backend": "eager"}, marks=pytest.mark.wide),
    ],
)
def test_the_kernels_take_any_number_of_tokens_and_any_share(sizes, options):
    with mesh_of(**sizes) as mesh:
        step = training_step(parallelized(_model(intermediate_size=4120), mesh, float8=True, **options))
        for tokens in 100, 37, 64:
            assert _scaled(step, text(2, tokens)) >= 3 * 3 * LAYERS


def test_experts_take_the_scaled_grouped_kernel():
    sizes = SMALL | WIDE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}
    with mesh_of(dp=2) as mesh:
        with torch.device("meta"):
            model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes)).train()
        steady(step := training_step(parallelized(model, mesh, float8=True)), text())
        assert _scaled(step, text(), ["aten::_scaled_grouped_mm"]) == 2 * 2
        assert _scaled(step, text(), ["aten::_grouped_mm"]) == 2


def test_a_gpu_without_float8_is_refused_by_name():
    with (
        mesh_of() as mesh,
        mock.patch.object(torch.cuda, "get_device_capability", lambda *_: (8, 0)),
        pytest.raises(ValueError, match=r"this GPU \(Mock GPU\) lacks"),
    ):
        tpcompile.parallelize(llama(), mesh, float8=True)
