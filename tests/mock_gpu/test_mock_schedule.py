"""Overlap, launches and memory of a rank with an 8B's widths."""

import gc

import peft
import pytest
import torch
import transformers
from rehearsal import (
    GIB,
    LLAMA_8B,
    SMALL,
    as_if_loaded,
    built,
    llama,
    mesh_of,
    parallelized,
    steady,
    text,
    traced,
    training_step,
)

import tpcompile

LAYERS, MIB = 4, 2**20
#: A rank's part of the table or the head over 8 ranks, in bf16.
TABLE = 128_256 * 4096 * 2 // 8


def _trace(checkpointing=False, layers=LAYERS, sequence_parallel=False, recompute=None, tokens=4096, **sizes):
    while gc.collect():  # the model of an earlier trace
        pass
    with mesh_of(**sizes) as mesh:
        model = llama(LLAMA_8B, checkpointing, num_hidden_layers=layers)
        parallelized(model, mesh, sequence_parallel=sequence_parallel, recompute=recompute)
        trace = steady(training_step(model), text(tokens=tokens))
    assert not trace.unaligned
    return trace


def _overlapped(sent):
    return [each.beside > 0 for each in sent]


def test_collectives_over_both_data_axes_run_beside_other_blocks():
    """Exposed is only what has no product before it in forward, or after it in backward."""
    trace = _trace(dp=8, dp_replicate=2)
    gathers, scatters = (trace.sent(kind, MIB, coalesced=True) for kind in ("all_gather", "reduce_scatter"))
    table, *blocks, head = gathers[: LAYERS + 2]
    assert TABLE < table.bytes < head.bytes < TABLE + 4096  # with an identifier, and the last norm
    assert _overlapped([*blocks, head]) == [False] + [True] * LAYERS
    assert _overlapped(gathers[LAYERS + 2 :]) == [False] + [True] * (LAYERS - 1)
    assert _overlapped(scatters) == [True] * LAYERS + [False] * 2
    assert _overlapped(trace.sent("all_reduce", MIB)) == [True] * (LAYERS - 1) + [False] * 3


@pytest.mark.wide
def test_all_reduce_runs_beside_the_next_block_without_sharding():
    assert _overlapped(_trace(dp_replicate=2).sent("all_reduce", MIB)) == [True] * LAYERS + [False] * 2


@pytest.mark.wide
def test_all_reduces_of_backward_run_beside_weight_gradients():
    backward = _trace(tp=8).sent("all_reduce", MIB)[2 * LAYERS + 1 :]
    assert _overlapped(backward) == [False] + [True] * 2 * LAYERS  # the first is the fused head's


@pytest.mark.wide
def test_sequence_parallel_backward_runs_beside_weight_gradients():
    trace = _trace(tp=8, sequence_parallel=True)
    gathers, scatters = (trace.sent(kind, MIB)[2 * LAYERS + 1 :] for kind in ("all_gather", "reduce_scatter"))
    # Each block gathers two gradients, and two inputs again. The ends are the head's and the table's.
    assert _overlapped(gathers) == [False] + [True] * (4 * LAYERS - 1) + [False]
    assert _overlapped(scatters) == [False] + [True] * 2 * LAYERS


@pytest.mark.wide
def test_six_of_a_blocks_eight_all_to_alls_run_beside_products():
    trace = _trace(cp=8, tokens=32_768)
    assert _overlapped(trace.sent("all_to_all")) == [True, True, False, False] * LAYERS + [True] * 4 * LAYERS
    assert _overlapped(trace.sent("all_gather", MIB, coalesced=True)[1 : LAYERS + 2]) == [False] + [True] * LAYERS


def test_sequence_parallel_and_recompute_each_lower_the_peak():
    options = [{}, {"sequence_parallel": True}, {"sequence_parallel": True, "recompute": "selective"}]
    peaks = [_trace(tp=8, tokens=32_768, **each).peak_bytes for each in options]
    assert peaks[1] < 0.8 * peaks[0] and peaks[2] < peaks[1], peaks


def test_checkpointed_sequence_parallel_block_repeats_no_last_product_and_overlaps_its_gradients():
    trace = _trace(tp=8, sequence_parallel=True, checkpointing=True)
    assert trace.counts["product"] == LAYERS * (5 + 4 + 2 * 5) + 2 * 3  # q, k and v are one product; the head's chunks
    gathers = trace.sent("all_gather", MIB)[2 * LAYERS + 1 :]
    assert _overlapped(gathers) == [False, False, True, True] * LAYERS + [False]  # two repeat forward's


@pytest.mark.wide
def test_launches_for_each_block_over_dp():
    shallow, deep = (_trace(dp=8, layers=layers).counts["kernel"] for layers in (2, 4))
    assert deep - shallow <= 2 * 35


def _workspace():
    """What a product adds for cuBLAS. torch 2.14 keeps that memory, and 2.16 allocates it in each call."""
    matrix = torch.empty(8, 8, dtype=torch.bfloat16, device="cuda")
    torch.mm(matrix, matrix, out=(result := matrix.clone()))
    with traced() as trace:
        torch.mm(matrix, matrix, out=result)
    return trace.peak_bytes - torch.cuda.memory_allocated()


def test_fused_loss_holds_one_gradient_of_the_head_and_one_chunk():
    hidden, head = (torch.empty(rows, 4096, dtype=torch.bfloat16, device="cuda") for rows in (4096, 128_257))
    hidden, head, vocab = hidden.requires_grad_(), head.requires_grad_(), tpcompile.VocabLayout([128_257])
    arguments = hidden, head, text(tokens=4096)["labels"][0], vocab, None
    tpcompile.vocab_parallel_linear_cross_entropy(*arguments, compile=True)
    before = torch.cuda.memory_allocated()
    with traced() as trace:
        tpcompile.vocab_parallel_linear_cross_entropy(*arguments, compile=True)
    taken, allowed = trace.peak_bytes - before - _workspace(), 2 * head.nbytes + 2048 * len(head) * 2 + GIB / 8
    assert taken < allowed  # pytest would print the tensors, and run out of memory
    assert trace.counts["product"] > 0 and not trace.unaligned


#: The race's `long` workload.
LONG = SMALL | {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
LONG |= {"num_attention_heads": 8, "num_key_value_heads": 4}


def _held_and_added(model, tokens):
    """What forward leaves allocated for backward, and the most that the two add."""
    batch = text(tokens=tokens)
    for _ in range(2):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss = model(**batch).loss
        held = torch.cuda.memory_allocated() - before
        loss.backward()
        del loss
    return held, torch.cuda.max_memory_allocated() - before


@pytest.mark.wide
def test_cp_saves_half_of_compiled_dense_and_grows_no_faster_than_the_length():
    with mesh_of(cp=2) as mesh:
        dense = torch.compile(llama(LONG).to_empty(device="cuda").bfloat16())
        theirs, _ = _held_and_added(dense, 4096)
        ours, _ = _held_and_added(parallelized(llama(LONG).bfloat16(), mesh), 4096)
        model = parallelized(llama(LONG).bfloat16(), mesh, recompute="full")
        short, long = (_held_and_added(model, tokens)[1] for tokens in (4096, 40_960))
    print(f"saved: {ours / MIB:.0f} MiB of {theirs / MIB:.0f}; added: {short / MIB:.0f} and {long / MIB:.0f} MiB")
    assert ours <= 0.55 * theirs and long <= 10 * short


def test_fp32_adapters_with_dropout_make_no_fp32_product_and_no_copy():
    lora = peft.LoraConfig(r=16, lora_alpha=24, lora_dropout=0.1, target_modules="all-linear")
    with mesh_of(dp=8) as mesh:
        model = built(transformers.LlamaConfig(**LLAMA_8B | {"num_hidden_layers": 1, "num_key_value_heads": 32}), lora)
        step = training_step(as_if_loaded(tpcompile.parallelize(model, mesh, strict=True)))
        steady(step, text(tokens=1024))
        with torch.autograd.profiler.profile(use_kineto=False, record_shapes=True) as profile:
            step(text(tokens=1024))
    calls = [(event.name, *event.input_dtypes[:1]) for event in profile.function_events if "mm" in event.name]
    assert calls.count(("aten::addmm_", "c10::BFloat16")) >= 7 and ("aten::mm", "float") not in calls, calls
    assert not any("add_product" in event.name for event in profile.function_events)
