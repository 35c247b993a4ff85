"""Experts run in bf16 on the grouped kernel. The host waits once a layer with expert parallelism, and else never."""

from unittest import mock

import pytest
import torch
import transformers
from rehearsal import SMALL, as_if_loaded, built, mesh_of, parallelized, steady, text, traced, training_step

import tpcompile
from tpcompile.ops import routing

LAYERS = 2


def _mixture(neurons=128):
    sizes = SMALL | {"num_hidden_layers": LAYERS, "num_experts": 8, "num_experts_per_tok": 2, "head_dim": 64}
    with torch.device("meta"):
        config = transformers.Qwen3MoeConfig(**sizes, moe_intermediate_size=neurons)
        return transformers.Qwen3MoeForCausalLM(config).train()


def _count(step, op="aten::_grouped_mm"):
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        step(text())
    return sum(event.name == op for event in profile.function_events)


@pytest.mark.parametrize("neurons", [128, pytest.param(100, marks=pytest.mark.wide)])
def test_experts_over_tp_take_the_grouped_kernel_and_never_wait(neurons):
    with mesh_of(dp=2, tp=2) as mesh:
        step = training_step(parallelized(_mixture(neurons), mesh))
        trace = steady(step, text())
        assert _count(step) == LAYERS * 2 * 3
        assert len([each for each in trace.sent("all_reduce") if each.bytes == 64 * 256 * 2]) >= LAYERS * 3


@pytest.mark.wide
def test_experts_on_a_cp_ranks_own_tokens_never_wait():
    with mesh_of(dp=1, cp=2, tp=1) as mesh:
        step = training_step(parallelized(_mixture(), mesh))
        steady(step, text())
        assert _count(step) == LAYERS * 2 * 3
        assert _count(step, "c10d::alltoall_base_") == LAYERS * 8  # attention's alone


def test_expert_parallelism_waits_once_a_layer():
    def balanced(*counts, read=routing.on_host):
        """The mock's own counts are garbage."""
        read(*counts)
        return [[[16] * 4 + [0, 0]] * 2] * 2

    with mesh_of(dp=2, tp=2) as mesh, mock.patch.object(routing, "on_host", balanced):
        step = training_step(parallelized(_mixture(), mesh, expert_parallel=True))
        for _ in range(2):
            step(text())
        with traced() as trace:
            step(text())
        assert trace.counts["sync"] == LAYERS and _count(step) == LAYERS * 2 * 3


def test_sorted_rows_go_back_to_their_tokens_with_no_atomic_addition():
    def scattered_widths(graph):
        writes = graph.find_nodes(op="call_function", target=torch.ops.aten.index_put.default)
        widths.extend(tuple(node.meta["val"].shape[1:]) for node in writes)

    widths = []
    with mesh_of() as mesh, torch._inductor.config.patch(post_grad_custom_post_pass=scattered_widths):
        model = _mixture()
        model.get_input_embeddings().requires_grad_(False)
        training_step(parallelized(model, mesh))(text())
    assert set(widths) == {()}  # the inverse of the order


@pytest.mark.parametrize("rank", [8, 4])
def test_adapters_of_experts_reach_the_grouped_kernel_in_a_layout_that_it_takes(rank):
    """PEFT stores them with the experts innermost, and Inductor would give their copy the same order."""
    with mesh_of(dp=2, tp=2) as mesh:
        model = built(transformers.MixtralConfig(**SMALL), lora=rank)
        step = training_step(as_if_loaded(tpcompile.parallelize(model, mesh, param_dtype=torch.bfloat16)))
        steady(step, text())
        assert _count(step) > 2 * 3
