"""float8 on the mock GPU: torch's own checks of its kernels' operands, what is sent, and the allocator's figures."""

from unittest import mock

import pytest
import safetensors.torch
import test_mock_generation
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


def test_a_file_with_a_scale_for_each_block_takes_the_kernel_for_those(tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL | WIDE, dtype=torch.bfloat16)).bfloat16()
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model.config.save_pretrained(tmp_path)
    tensors = model.state_dict()
    for key, weight in [(key, each) for key, each in tensors.items() if "_proj" in key]:
        tensors[key], tensors[f"{key}_scale_inv"] = weight.to(torch.float8_e4m3fn), weight[::128, ::128].float().abs()
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with mesh_of(dp=2, tp=2) as mesh:
        options = {"model_class": type(model), "float8": True, "param_dtype": torch.bfloat16}
        step = training_step(tpcompile.from_pretrained(tmp_path, mesh, 16, **options).train())
        steady(step, text(tokens=37))
        assert _scaled(step, text(tokens=37), ["tpcompile::block_product"]) == 2 * 3  # attention is too small
        assert _scaled(step, text(tokens=37)) == 2 * 3


def test_a_step_of_one_row_is_recorded_with_its_products_in_float8():
    with mesh_of(dp=2) as mesh:
        model = parallelized(_model(use_cache=True), mesh, float8=True)
        with mock.patch.object(test_mock_generation, "ROWS", 1):
            _, second, _, *later = test_mock_generation._steps(model, cache_implementation="static")
        assert second.counts["product"] >= 7 * LAYERS and all(step.counts["replay"] == 1 for step in later)
