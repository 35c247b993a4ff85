"""Context parallelism, and bitsandbytes' and TRL's code, on the mock GPU. None may make the host wait."""

import pytest
import torch
import transformers
from rehearsal import SMALL, as_if_loaded, built, llama, mesh_of, parallelized, steady, text, traced, training_step

import tpcompile
from tpcompile.compat.trl_head import _Scores


def test_4_bit_base_with_its_tokens_split_over_cp_and_tp():
    pytest.importorskip("bitsandbytes")
    with mesh_of(dp=2, cp=2, tp=2) as mesh:
        model = built(transformers.LlamaConfig(**SMALL), lora=8, quantize="nf4")
        tpcompile.parallelize(model, mesh, param_dtype=torch.bfloat16, sequence_parallel=True, strict=True)
        trace = steady(training_step(as_if_loaded(model)), text(tokens=256))
    codes = sum(each.piece.numel() for each in model.parameters() if each.dtype == torch.uint8)
    assert any(codes < each.bytes < 2 * codes for each in trace.sent("all_gather"))


def test_4_bit_experts_are_dequantized_one_stack_at_a_time():
    pytest.importorskip("bitsandbytes")
    config = transformers.MixtralConfig(
        **SMALL | {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 8}
    )
    dense_bytes = 8 * config.num_local_experts * 3 * 512 * 4096 * 2
    with mesh_of(tp=2) as mesh:
        model = built(config, lora=1, quantize="nf4-double")
        tpcompile.parallelize(model, mesh, param_dtype=torch.bfloat16, strict=True)
        trace = steady(training_step(as_if_loaded(model)), text())
    assert trace.peak_bytes < 0.7 * dense_bytes / 2


def test_8_bit_optimizer_runs_its_kernels_on_the_pieces():
    optimizers = pytest.importorskip("bitsandbytes").optim
    with mesh_of(dp=2, tp=2) as mesh:
        model = parallelized(llama(hidden_size=512), mesh, backend="eager")
        weights = [each for each in model.parameters() if each.ndim == 2]
        optimizer = optimizers.AdamW8bit(weights)
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        with traced() as trace:
            optimizer.step()
    assert trace.counts["kernel"] >= len(weights)
    assert max(each.bytes for each in trace.sent()) < min(each.piece.numel() for each in weights) / 8


class Scored(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(1001, 64), torch.nn.Linear(64, 1001, bias=False)

    def forward(self, input_ids, labels):
        hidden, labels = self.table(input_ids).flatten(0, 1), labels.flatten()
        scores = _Scores.apply(hidden, self.head.weight, None, labels, 1.0, 8, None, 1.0, ("entropy",))
        return transformers.modeling_outputs.CausalLMOutput(loss=(scores[0] + scores[1]).mean())


def test_per_token_scores_take_aligned_products():
    with mesh_of(tp=2) as mesh:
        assert not steady(training_step(parallelized(Scored(), mesh)), text()).unaligned
