"""Skipping tokens on the mock GPU. Only the batch's integers are real there, and the host needs no more."""

from unittest import mock

import pytest
import torch
import zoo
from parity import masks_of, tokens_of
from rehearsal import llama, mesh_of, parallelized, steady, text, traced, training_step

from tpcompile.tensors import transfers


def _groups(*lengths, prompt=128):
    ids = torch.arange(len(lengths))[:, None].repeat(1, max(lengths)).index_fill(1, torch.arange(prompt), 9)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask | (ids == 9), -100)}
    return {key: value.cuda() for key, value in batch.items()}


def _traced(step, batch):
    with traced() as trace, mock.patch.object(transfers, "start_to_host", wraps=transfers.start_to_host) as read:
        step(batch)
    assert read.call_count == 1 and trace.counts["sync"] <= 1
    return trace


def _products(trace):
    return sum(int(call[2]) * int(call[3]) * int(call[4]) for call in trace.calls if call[0] == "product")


def _mixture():
    with torch.device("meta"):
        return zoo.build("qwen3-moe", layers=1, hidden_size=64, head_dim=16, use_cache=False, vocab_size=128)


@pytest.mark.parametrize(
    ("build", "sizes", "options"),
    [
        (llama, {"tp": 2}, {"sequence_parallel": True}),
        pytest.param(llama, {"dp": 2, "cp": 2}, {"recompute": "full"}, marks=pytest.mark.wide),
        pytest.param(_mixture, {"dp": 2}, {}, marks=pytest.mark.wide),
    ],
)
def test_products_shrink_and_no_count_of_tokens_recompiles(build, sizes, options):
    with mesh_of(**sizes) as mesh:
        model = parallelized(build(), mesh, **options)
        step = training_step(model)
        step(_groups(256, 150, 200, 140))
        first = _traced(step, _groups(256, 150, 200, 140))
        assert tokens_of(model) == "358 of 1,024 are computed." and masks_of(model) == ["formula"]
        with torch.compiler.set_stance("fail_on_recompile"), pytest.MonkeyPatch.context() as patch:
            patch.delattr("tpcompile.passes.joint.pipeline.compile_region")
            second = _traced(step, _groups(256, 256, 256, 241, prompt=31))
            third = _traced(step, _groups(256, 9, 9, 12, prompt=4))
        assert _products(third) < _products(first) < 0.45 * _products(second)
        assert first.peak_bytes < second.peak_bytes


def test_full_rows_launch_what_they_do_without_the_pass():
    counts = []
    for compacts in (False, True):
        with mesh_of(dp=2) as mesh:
            step = training_step(parallelized(llama(), mesh, compact_tokens=compacts))
            counts.append(steady(step, text(rows=2)).counts)
    assert counts[0] == counts[1]
