"""`memory_budget` on a pipeline: the dense numbers, with no more recomputed than the fullest stage needs."""

import re
from unittest import mock

import parity
import pytest
import torch
import zoo
from parity import PP2, PP_DP, compare_step, mesh_id, pair
from ranks import wide_rows

from tpcompile.passes.ir.facts import origin
from tpcompile.passes.memory.choosing import Ladder
from tpcompile.runtime.call.model import runtime_of
from tpcompile.runtime.call.room import Room


def limited(size):
    return mock.patch.object(Room, "limits", lambda self: (size, size))


def chosen(model):
    """Whether the last call has recomputed anything, and its number of micro-batches."""
    [history] = runtime_of(model).last_graphs
    return any(origin(node).checkpoint is not None for node in history.rewritten.nodes), history.micro_batches


def _within(mesh, rows, micro_batches):
    options = {"memory_budget": "auto", "micro_batches": micro_batches, "compact_tokens": False}
    dense, model = pair(lambda: zoo.build("llama", layers=2).eval(), mesh, **options)
    batch = zoo.batch(rows=rows, tokens=64, padded=False)
    own, is_last = parity.own_rows(batch, mesh), torch.distributed.get_rank() == mesh.size() - 1
    parity.loss_of(model, own).backward()
    roomy = chosen(model)
    with limited(1 if is_last else 2**40), pytest.raises(torch.OutOfMemoryError) as refusal:
        parity.loss_of(model, own)
    needs = int(re.search(r"\(([\d,]+) bytes\)", str(refusal.value))[1].replace(",", ""))
    with limited(needs if is_last else 2**40):
        compare_step(mesh, dense, model, batch)
        with mock.patch.object(Ladder, "peak", side_effect=AssertionError("A steady step estimates nothing.")):
            parity.loss_of(model, own).backward()
    return [roomy, chosen(model)]


@pytest.mark.parametrize(
    ("shape", "rows", "micro_batches", "expected"),
    [(PP2, 4, 2, [(False, 2), (True, 2)]), *wide_rows((PP_DP, 32, None, [(False, 8), (True, 16)]))],
    ids=mesh_id,
)
def test_all_ranks_take_the_choice_that_one_needs(ranks, shape, rows, micro_batches, expected):
    assert all(each == expected for each in ranks.run(_within, shape, rows, micro_batches))
