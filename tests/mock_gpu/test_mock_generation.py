"""`generate` on the mock GPU. Its tokens are garbage, so the loop is stopped by a count."""

import contextlib
import gc
from unittest import mock

import peft
import pytest
import torch
import zoo
from rehearsal import GIB, LLAMA_8B, as_if_loaded, llama, mesh_of, parallelized, traced

import tpcompile

ROWS, PROMPT = 4, 16


def _steps(model, count=6, **options):
    """The trace of each step of a `generate`."""
    generating, traces = model.get_base_model() if isinstance(model, peft.PeftModel) else model, []
    with contextlib.ExitStack() as stack:

        def goes_on(*args, **kwargs):
            stack.close()
            traces.append(stack.enter_context(traced()))
            return len(traces) <= count + 1

        def prefill(*args, inner=generating._prefill, **kwargs):
            stack.close()
            generating._prefill = inner
            return inner(*args, **kwargs)

        # Before the prompt, transformers drops a mask that is all ones. The mock's answer to that would be garbage.
        stack.enter_context(mock.patch.object(torch.Tensor, "all", lambda *_: torch.tensor(False)))
        generating._prefill, generating._has_unfinished_sequences = prefill, goes_on
        ids = torch.arange(ROWS * PROMPT).view(ROWS, PROMPT)
        prompts = {"input_ids": ids.cuda(), "attention_mask": (ids > 2).long().cuda()}
        model.eval().generate(**prompts, max_new_tokens=count + 1, do_sample=False, pad_token_id=0, **options)
    return traces[1:-1]


def _llama():
    return llama(num_hidden_layers=4, use_cache=True)


def _adapted():
    with torch.device("meta"):
        return peft.get_peft_model(_llama(), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))


def _mixture():
    with torch.device("meta"):
        return zoo.build("qwen3-moe", layers=1, hidden_size=64, head_dim=16, vocab_size=128)


@pytest.mark.parametrize(
    ("build", "sizes", "options", "sent"),
    [
        (_llama, {"dp": 2, "tp": 2}, {}, ["all_gather"]),
        pytest.param(_adapted, {"dp": 4}, {"offload": True}, [], marks=pytest.mark.wide),
        pytest.param(_mixture, {"dp": 2}, {}, [], marks=pytest.mark.wide),
    ],
)
def test_with_a_static_cache_a_step_is_one_cuda_graph(build, sizes, options, sent):
    with mesh_of(**sizes) as mesh:
        model = parallelized(build(), mesh, **options)
        for _ in range(2):
            first, second, third, *later = _steps(model, cache_implementation="static")
            assert second.counts["product"] == third.counts["product"] > 0
            assert [each.counts["capture"] for each in (first, second, third)] == [0, 0, 1]
            for step in later:
                assert (step.counts["replay"], step.counts["product"]) == (1, 0)
                assert [each.kind for each in step.sent()] == sent
        assert not any(
            step.counts["replay"] for step in _steps(model, cache_implementation="static", disable_compile=True)
        )


@pytest.mark.parametrize(
    "sizes", [{"tp": 2}, pytest.param({"tp": 4}, marks=pytest.mark.wide), pytest.param({}, marks=pytest.mark.wide)]
)
def test_a_step_neither_copies_a_static_cache_nor_repeats_its_heads(sizes):
    with mesh_of(**sizes) as mesh:
        model, before = parallelized(_llama().bfloat16(), mesh), torch.cuda.memory_allocated()
        _, second, *_ = _steps(model, 3, cache_implementation="static", max_cache_len=2**18, disable_compile=True)
        keys = ROWS * max(1, 2 // mesh.size()) * 2**18 * 64 * 2
        assert 8 * keys < second.peak_bytes - before < 8.9 * keys


def test_a_recording_and_its_cache_are_freed_as_generate_returns():
    with mesh_of(dp=2, tp=2) as mesh:
        model = parallelized(_llama(), mesh)
        _steps(model, 4, cache_implementation="static", max_cache_len=2**14)
        gc.collect(), gc.disable()
        try:
            before = torch.cuda.memory_allocated()
            assert _steps(model, 4, cache_implementation="static", max_cache_len=2**14)[-1].counts["replay"]
            assert torch.cuda.memory_allocated() == before
        finally:
            gc.enable()


def test_a_step_that_waits_for_the_device_is_not_recorded():
    @torch.library.custom_op("test_generation::read", mutates_args=())
    def read(x: torch.Tensor) -> torch.Tensor:
        return x + x.sum().item()

    read.register_fake(torch.empty_like)
    with mesh_of(dp=2) as mesh:
        model = _llama()
        model.model.norm.register_forward_hook(lambda module, args, result: read(result))
        steps = _steps(parallelized(model, mesh, backend="eager"), cache_implementation="static")
        assert all(step.counts["product"] and not step.counts["capture"] for step in steps)


def test_with_a_dynamic_cache_a_step_sends_only_activations_and_never_compiles_again():
    with mesh_of(dp=2, tp=2) as mesh:
        model = parallelized(_llama(), mesh)
        _steps(model, 1)
        with torch.compiler.set_stance("fail_on_recompile"):
            steps = _steps(model, 20)
        for step in steps:
            assert [each.kind for each in step.sent()] == ["all_reduce"] * 9 + ["all_gather"]
            assert not step.counts["replay"] and not step.unaligned


@pytest.mark.parametrize(("budget", "is_gathered"), [(24, True), (16, False)])
def test_an_8b_is_gathered_in_bf16_if_its_budget_has_the_room(budget, is_gathered):
    with mesh_of(dp=8) as mesh:
        dense = llama(LLAMA_8B, use_cache=True).requires_grad_(False)
        options = {"param_dtype": torch.bfloat16, "memory_budget": budget, "backend": "eager"}
        model = as_if_loaded(tpcompile.parallelize(dense, mesh, **options))
        before, steps = torch.cuda.memory_allocated(), _steps(model, 2)
        assert all(bool(step.sent("all_gather")) != is_gathered for step in steps)
        assert max(step.peak_bytes for step in steps) < budget * GIB
        assert all(step.peak_bytes - before > 15.9 * GIB for step in steps) == is_gathered
        assert torch.cuda.memory_allocated() - before < 0.1 * GIB
