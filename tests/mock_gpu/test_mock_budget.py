"""The allocator's peak under a memory budget."""

import gc

import pytest
import torch
import transformers
from rehearsal import GIB, LLAMA_8B, built, llama, mesh_of, parallelized, steady, text, traced, training_step

import tpcompile

SIZES = {
    "hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2,
    "num_hidden_layers": 24, "vocab_size": 8192,
}  # fmt: skip


def test_peak_stays_just_within_the_budget_as_rows_grow():
    while gc.collect():  # the model of an earlier test
        pass
    budget, found = 6 + torch.cuda.memory_allocated() / GIB, []
    with mesh_of(dp=4) as mesh:
        model = parallelized(llama(LLAMA_8B, checkpointing=True, **SIZES), mesh, memory_budget=budget)
        step = training_step(model)
        for tokens in 512, 7000, 12_000, 48_000, 85_000:
            torch.cuda.reset_peak_memory_stats()
            step(batch := text(tokens=tokens))
            first, trace = torch.cuda.max_memory_allocated(), steady(step, batch)
            found.append(
                {
                    "host" if each.on_host and each.recompute == "full" else each.recompute
                    for each in tpcompile.explain(model).choices
                }
            )
            assert max(first, trace.peak_bytes) <= budget * GIB, (tokens, found)
            assert found[-1] == {None} or trace.peak_bytes >= 0.9 * budget * GIB, (tokens, found)
        with pytest.raises(torch.OutOfMemoryError, match="needs a memory_budget of"):
            step(text(tokens=400_000))
    assert found[0] == {None} and "selective" in found[1] and "full" in found[2] and "host" in found[3], found
    assert "tiles" in found[4], found


@pytest.mark.parametrize("dp", [1, 4])
def test_offloaded_step_never_waits_and_holds_a_few_blocks(dp):
    while gc.collect():
        pass
    before = torch.cuda.memory_allocated()
    with mesh_of(dp=dp) as mesh:
        torch.cuda.reset_peak_memory_stats()
        model = parallelized(llama(LLAMA_8B, **SIZES | {"num_hidden_layers": 48}), mesh, offload=True, recompute="full")
        loading, share = torch.cuda.max_memory_allocated() - before, sum(p.piece.nbytes for p in model.parameters())
        trace = steady(training_step(model), text(tokens=256))
    assert loading < share / 4 and trace.peak_bytes - before < min(share, GIB), (loading, trace.peak_bytes, share)
    assert len({stream for kind, stream, *_ in trace.calls if kind == "kernel"}) >= 3  # the work's, and one each way


def test_tied_table_that_is_offloaded_and_accumulated_stays_within_the_budget():
    while gc.collect():
        pass
    sizes = SIZES | {"num_hidden_layers": 4, "vocab_size": 400_000, "tie_word_embeddings": True}
    budget, table = 4.2 + torch.cuda.memory_allocated() / GIB, 400_000 * 1024 * 4 / GIB
    with mesh_of() as mesh:
        model = parallelized(llama(LLAMA_8B, **sizes), mesh, offload=True, memory_budget=budget)
        step = training_step(model)
        with traced() as trace:
            for _ in range(2):
                model(**text(tokens=256)).loss.backward()
                step(text(tokens=256))
    assert trace.peak_bytes <= budget * GIB and 3 * table > 4.2


def test_room_that_a_backward_has_not_needed_is_used_in_the_next_step():
    """This model's backward needs far less than a gated MLP's, for which the estimate was made."""
    while gc.collect():
        pass
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_hidden_layers": 24}
    config = transformers.GPTNeoXConfig(**sizes, vocab_size=8192, use_cache=False, architectures=["GPTNeoXForCausalLM"])
    budget = 7 + torch.cuda.memory_allocated() / GIB
    torch.cuda.reset_peak_memory_stats()  # an earlier test's peak would hide this model's
    with mesh_of(dp=4) as mesh:
        trace = steady(training_step(parallelized(built(config), mesh, memory_budget=budget)), text(tokens=50_000))
    assert 0.9 * budget * GIB <= trace.peak_bytes <= budget * GIB
