"""Calls that skip tokens: their results at padded places, logits that are read, and which program runs."""

import contextlib
import warnings
from unittest import mock

import parity
import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import BOTH, DP2, ONE, TP2, assert_close, tokens_of
from ragged import LENGTHS, PROMPT, builder, distinct_tokens, ragged_batch, same_step, wide_cases, with_lora
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

import tpcompile
from tpcompile.passes.joint import pipeline as joint


def _outside(mesh, name):
    balances = {"output_router_logits": True} if name == "mixtral" else {}
    dense, model = parity.pair(lambda: zoo.build(name, **balances), mesh)
    batch = ragged_batch(left=(0, 0, 0, 3), counts_prompt=True)
    labels, shown = batch.pop("labels"), batch["attention_mask"].bool()
    expected = dense(**batch)
    assert_close(model(**batch).logits.detach(), expected.logits.detach(), "logits", 1e-4)
    assert "skip_padding()" in tokens_of(model)
    with tpcompile.skip_padding():
        actual = model(**batch)
    assert tokens_of(model) == f"{PROMPT + 14 + 3 + 7 + 12} of 96 are computed."
    logits = actual.logits.detach().full_tensor()
    assert logits.isfinite().all()
    assert_close(logits[shown], expected.logits.detach()[shown], "logits", 1e-4)
    for each in (expected, actual):
        loss = F.cross_entropy(each.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        (loss + each.aux_loss if balances else loss).backward()
    parity.assert_same_gradients(model, dense, 1e-4)


@pytest.mark.parametrize("name", ["llama", *wide_cases("mixtral")])
@pytest.mark.slow
def test_results_are_whole_except_inside_skip_padding(ranks, name):
    ranks.run(_outside, TP2, name)


def _one_rank_skips(mesh, options):
    dense, model = parity.pair(builder(), mesh, **options)
    batch, notes = ragged_batch((24, 24, 7, 9), 0), []
    for _ in range(5):
        outputs = dense(**batch), model(**parity.own_rows(batch, mesh))
        for each in outputs:
            (each.loss + each.logits.sin().mean()).backward()
        notes.append(tokens_of(model))
    parity.assert_same_gradients(model, dense, 1e-4)
    if torch.distributed.get_rank() >= mesh.size() / 2:
        assert notes[:3] == ["14 of 48 are computed."] * 3 and "because the logits are read" in notes[3]
        return
    assert notes == ["All 48 are computed."] * 5


@pytest.mark.parametrize(
    ("shape", "options"), [(DP2, {}), *wide_cases((BOTH, {"same_path": True}), ((2, 1, 1), {}))], ids=str
)
@pytest.mark.slow
def test_logits_that_are_read_are_whole_though_one_data_rank_has_skipped(ranks, shape, options):
    ranks.run(_one_rank_skips, shape, options)


def _late_read(mesh):
    _, model = parity.pair(with_lora(builder()), mesh)
    output = model(**ragged_batch())
    output.loss.backward()
    torch.optim.SGD([p for p in model.parameters() if p.grad is not None][:1], lr=1).step()
    with pytest.raises(RuntimeError, match="Read them before optimizer"):
        output.logits.sum()


def test_skipped_logits_are_refused_once_any_weight_has_changed(ranks):
    ranks.run(_late_read, ONE)


def _dropout(mesh):
    _, model = parity.pair(builder("gpt2", attn_pdrop=0.3, resid_pdrop=0.3), mesh)
    batch = ragged_batch()
    output = model(**batch)
    assert tokens_of(model).startswith(f"{sum(LENGTHS) - 4} of 96") and "is random" in tokens_of(model)
    logits = output.logits.detach().full_tensor()
    assert_close(F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()), output.loss.detach())
    assert not logits[0, :PROMPT].isclose(logits[1, :PROMPT]).all(-1).any()
    assert not logits[1, 20].isclose(logits.flatten(0, 1)[:44]).all(-1).any()


@pytest.mark.slow
def test_with_dropout_nothing_is_shared_and_logits_are_those_of_the_loss(ranks):
    ranks.run(_dropout, TP2)


def _changing(mesh, compiles):
    batches = [ragged_batch(), ragged_batch((20, 6, 9), 4), ragged_batch((31, 31, 31), 0, counts_prompt=True)]
    batches += [
        ragged_batch((40, 9, 22, 38), 5),
        ragged_batch((9, 4), 1),
        ragged_batch((12,) * 4, 0),
        ragged_batch((77, 30, 60), 29),
    ]
    counts = []
    with (
        contextlib.nullcontext() if compiles else parity.outlined(),
        mock.patch.object(joint, "compile_region", side_effect=joint.compile_region) as compile_region,
    ):
        dense, model = parity.pair(builder(layers=1), mesh, backend="inductor", sequence_parallel=True)
        for at, batch in enumerate(batches):
            note = same_step(dense, model, batch, mesh, reads_logits=False)
            assert note.startswith("All") == (at in (2, 5)), note
            counts.append(compile_region.call_count)
    assert counts[0] < counts[1] < counts[2] == counts[-1]


@pytest.mark.parametrize("compiles", [False, *wide_cases(True)])
@pytest.mark.slow
def test_other_lengths_need_no_recompile(ranks, compiles):
    ranks.run(_changing, TP2, compiles)


def _full_rows(mesh):
    batch, graphs = ragged_batch((24,) * 4, 1, counts_prompt=True), []
    for compacts in (False, True):
        _, model = parity.pair(builder(), mesh, compact_tokens=compacts)
        model(**batch)
        graphs.append([str(getattr(node.target, "__name__", node.target)) for node in parity.rewritten_nodes(model)])
    assert graphs[0] == graphs[1] and tokens_of(model) == "All 96 are computed."
    for _ in range(9):
        model(**batch)
    assert "the last 9 batches had nothing to skip" in tokens_of(model)
    notes = [(model(**ragged_batch()), tokens_of(model))[1] for _ in range(8)]
    assert [note.startswith("All") for note in notes] == [True] * 6 + [False] * 2


@pytest.mark.slow
def test_full_rows_run_as_before_and_the_host_stops_looking(ranks):
    ranks.run(_full_rows, TP2)


def _in_a_checkpoint(mesh):
    dense, model = parity.pair(builder(), mesh)
    batch = ragged_batch()
    with tpcompile.skip_padding():
        loss = torch.utils.checkpoint.checkpoint(lambda: model(**batch).loss, use_reentrant=False)
    loss.backward()
    dense(**batch).loss.backward()
    parity.assert_same_gradients(model, dense, 1e-4)
    assert tokens_of(model) == f"{distinct_tokens()} of 96 are computed."


@pytest.mark.slow
def test_call_inside_a_checkpoint_is_repeated_as_it_ran(ranks):
    ranks.run(_in_a_checkpoint, ONE)


class _Plain(nn.Module):
    """Positions turn the features by a complex table, and the head may write to its buffers."""

    def __init__(self, writes):
        super().__init__()
        self.table, self.inner, self.head = nn.Embedding(131, 8), nn.Linear(8, 8), nn.Linear(8, 131)
        self.inner = nn.utils.parametrizations.spectral_norm(self.inner) if writes else self.inner
        self.register_buffer("turns", torch.polar(torch.ones(40, 4), torch.randn(40, 4)))

    def hidden(self, ids, mask, positions):
        x = torch.view_as_complex(self.table(ids).unflatten(-1, (4, 2))) * self.turns[positions]
        x, places = self.inner(torch.view_as_real(x).flatten(2))[:, None], torch.arange(ids.shape[1])
        return F.scaled_dot_product_attention(x, x, x, (places <= places[:, None]) & mask.bool()[:, None, None])[:, 0]

    def forward(self, input_ids, attention_mask, labels, positions):
        logits = self.head(self.hidden(input_ids, attention_mask, positions))
        return CausalLMOutput(F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits)


def _positioned():
    return ragged_batch() | {"positions": torch.arange(24) + torch.tensor([[0], [0], [0], [1]])}


def _plain(mesh, writes, count):
    dense, model = parity.pair(lambda: _Plain(writes), mesh, strict=False)
    assert same_step(dense, model, _positioned(), mesh).startswith(f"{count} of 96")
    for ours, theirs in zip(model.buffers(), dense.buffers(), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(("writes", "count"), [(False, sum(LENGTHS) - 2 * PROMPT), (True, 96 - 2 * PROMPT)])
def test_complex_positions_tell_rows_apart_and_buffers_are_written_once(ranks, writes, count):
    ranks.run(_plain, ONE, writes, count)


def _under_users_compile(mesh):
    torch.manual_seed(0)
    model, batch = _Plain(False), _positioned()
    given, labels = [batch[name] for name in ("input_ids", "attention_mask", "positions")], batch["input_ids"].flatten()
    expected, options = model.hidden(*given), {"backend": "tpcompile_eager", "options": {"mesh": mesh}}

    def in_a_loop(*given):
        for _ in range(1):
            hidden = model.hidden(*given)
            torch._dynamo.graph_break()
        return F.cross_entropy(model.head(hidden).flatten(0, 1), labels)

    with tpcompile.skip_padding(), warnings.catch_warnings(action="ignore"):
        assert_close(torch.compile(in_a_loop, **options)(*given), in_a_loop(*given))
        actual = torch.compile(lambda *given: model.hidden(*given), **options)(*given)
    assert (actual.isclose(expected, atol=1e-5).all(-1) == batch["attention_mask"].bool()).all()


def test_skip_padding_holds_only_for_a_graph_that_is_the_whole_compiled_function(ranks):
    ranks.run(_under_users_compile, ONE)
