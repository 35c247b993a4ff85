"""The first stage of a pipeline with an 8B's widths."""

import pytest
from rehearsal import GIB, LLAMA_8B, llama, mesh_of, parallelized, steady, text, training_step

TOKENS = 2048
#: One micro-batch's hidden states, in the weights' fp32.
BOUNDARY = TOKENS * 4096 * 4


def _traces(layers, rows, **sizes):
    with mesh_of(**sizes) as mesh:
        model = parallelized(llama(LLAMA_8B, num_hidden_layers=layers), mesh, micro_batches=max(rows))
        step = training_step(model)
        return [steady(step, text(each, TOKENS)) for each in rows]


def test_sends_run_beside_products_and_memory_does_not_follow_the_micro_batches():
    few, many = _traces(8, (8, 16), pp=2, dp=2)
    sends = many.sent("send", 2**20)
    assert [each.bytes for each in sends] == [BOUNDARY] * 3 * 16  # both chunks' results, and the second's gradient
    assert sum(not each.beside for each in sends) <= 4  # as the pipeline fills and drains
    assert many.counts["all_gather"] == few.counts["all_gather"] > 0
    assert many.counts["reduce_scatter"] == few.counts["reduce_scatter"] > 0
    assert many.peak_bytes < few.peak_bytes + 2**20 and not many.unaligned


@pytest.mark.wide
def test_an_8b_on_four_stages():
    [trace] = _traces(32, [16], pp=4)
    sends = trace.sent("send", 2**20)
    assert sum(each.beside > 0 for each in sends) > 0.8 * len(sends) and trace.peak_bytes < 52 * GIB
