"""tp peers that drift apart are stopped, on any call."""

import dataclasses

import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import transformers
from parity import CP2, TP2, measure, pair
from torch import nn

import tpcompile


def _different_batches(mesh):
    rank, batch = mesh["tp"].get_local_rank(), plain.text_batch()
    changed = batch | {"y": batch["y"].index_put((torch.tensor(3), torch.tensor(7)), torch.tensor(rank))}
    for earlier_calls in 0, 3:
        for wrong, message in (
            (changed, "y has different values on tp ranks 0 and 1"),
            (plain.text_batch(tokens=11 + rank), r"x has the shapes \(4, 11\) and \(4, 12\)"),
            (batch if rank else {"x": batch["x"]}, "y is not given to both"),
        ):
            _, model = pair(plain.LanguageModel, mesh)
            for _ in range(earlier_calls):
                model(**batch)
            with pytest.raises(ValueError, match=f"tp peers were given different batches: {message}"):
                model(**wrong)

    x = plain.batch()["x"]
    for options in ({}, {"backend": None}, {"check_batches": True}):
        _, model = pair(plain.gated, mesh, **options)
        run = torch.compile(model, backend="tpcompile_eager") if "backend" in options else model
        for _ in range(3):
            run(x * (1 + rank * 1e-7))  # rounding is no other batch
        if "check_batches" not in options:
            steady = measure(lambda: run(x))  # noqa: B023
            assert (steady.counts, steady.checks) == ({"all_reduce": 1}, 1)
        with pytest.raises(ValueError, match="different batches"):
            run(x.roll(rank, 0))


def test_tp_peers_with_different_batches(ranks):
    ranks.run(_different_batches, TP2)


@dataclasses.dataclass
class _Batch:
    x: torch.Tensor
    scale: float = 1.0


def _hidden_differences(mesh):
    rank, x = mesh["tp"].get_local_rank(), plain.batch()["x"]
    for batch, name in (
        (_Batch(x + rank), r"0\.x"),
        (_Batch(x, 1.0 + rank), r"0\.scale"),
        (transformers.BatchEncoding({"x": x + rank}), r"0\['x'\]"),
    ):
        _, model = pair(lambda: plain.Function(lambda m, given: m.mlp(given.x), mlp=plain.gated()), mesh)
        with pytest.raises(ValueError, match=f"different batches: argument {name} has different values"):
            model(batch)
    for backend, earlier_calls in ("eager", 0), ("eager", 3), (None, 0):
        _, model = pair(plain.gated, mesh, backend=backend)
        run = model if backend else torch.compile(model, backend="tpcompile_eager")
        for _ in range(earlier_calls):
            run(x).sum().backward()
        torch.manual_seed(rank)
        with pytest.raises(ValueError, match=r"different losses .* the gradient of output.* has different values"):
            F.dropout(run(x), 0.1).sum().backward()


def test_numbers_other_containers_and_differences_after_the_model(ranks):
    ranks.run(_hidden_differences, TP2)


def _different_labels(mesh):
    _, model = pair(plain.LanguageModel, mesh)
    x, rank, group = plain.text_batch()["x"], mesh["tp"].get_local_rank(), mesh.get_group("tp")
    local, vocab = tpcompile.local_logits(logits := model(x))
    head, hidden = torch.ones(local.shape[-1], 4), torch.ones(*x.shape, 4)
    for last in (rank, -100 * rank):  # in one place alone
        y = x.clone()
        y[-1, -1] = last
        for loss, arguments in (
            (F.cross_entropy, (logits.mT, y)),
            (tpcompile.token_log_probs, (logits, y)),
            (tpcompile.vocab_parallel_cross_entropy, (local, y, vocab, group)),
            (tpcompile.vocab_parallel_linear_cross_entropy, (hidden, head, y, vocab, group)),
        ):
            with pytest.raises(RuntimeError, match="tp peers gave a loss different labels"):
                loss(*arguments)
    with pytest.raises(ValueError, match=r"different losses .* the weight has different values"):
        F.cross_entropy(logits.mT, x, weight=torch.arange(vocab.size) + 9.0 * rank)


def test_labels_of_a_loss_on_split_logits_are_compared(ranks):
    ranks.run(_different_labels, TP2)


def _heads():
    heads = nn.ModuleDict({name: plain.gated() for name in "ab"})
    return plain.Function(lambda m, x: [m.heads[name](x) for name in m.order], heads=heads, order="ab")


def _different_graphs(mesh):
    x, message = plain.batch()["x"], r"tp peers run different ops: rank 0 has linear.*\ba\b.* rank 1 has linear.*\bb\b"
    for earlier_calls in 0, 3:
        _, model = pair(_heads, mesh, example_inputs=(x,))
        for _ in range(earlier_calls):
            model(x)
        model.order = "ba" if mesh["tp"].get_local_rank() else "ab"
        if earlier_calls:  # the error comes one call late
            model(x)
        with pytest.raises(ValueError, match=message):
            model(x)


def test_tp_peers_with_different_graphs(ranks):
    ranks.run(_different_graphs, TP2)


def _logging_on_one_peer(mesh):
    def forward(m, x):
        h = m.mlp(x)
        return h, h.abs().max() if m.logs else None

    _, model = pair(lambda: plain.Function(forward, mlp=plain.gated(), logs=False), mesh)
    model.logs = mesh["tp"].get_local_rank() == 0
    return [model(plain.batch()["x"])[1] is not None for _ in range(4)]


def test_one_peer_may_do_more_with_whole_values(ranks):
    assert ranks.run(_logging_on_one_peer, TP2) == [[True] * 4, [False] * 4]


def _different_ends(mesh):
    ends = {0: torch.sin, 1: torch.cos}
    _, model = pair(lambda: plain.Function(lambda m, x: m.end(m.mlp(x)).mean(), mlp=plain.gated()), mesh)
    model.end = ends[mesh["cp"].get_local_rank()]
    with pytest.raises(ValueError, match=r"^cp peers run different ops: rank 0 has sin"):
        model(plain.batch()["x"])


def test_cp_peers_that_run_different_ops_on_their_tokens_are_stopped(ranks):
    ranks.run(_different_ends, CP2)
