"""What a mean loss is taken over follows from the user's code, never from how it was captured."""

import warnings

import parity
import plain_models as plain
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parity import BOTH, DP2, assert_close, measure, mesh_id, own_rows, pair
from ranks import wide
from torch import nn
from torch.utils.checkpoint import checkpoint

import tpcompile

WORDS = 31


def _mean(z, y):
    return F.cross_entropy(z.flatten(0, 1), y.flatten())


#: Each takes one mean of the whole batch.
JOINED = {
    "flat": _mean,
    "module": lambda z, y: nn.CrossEntropyLoss(label_smoothing=0.1)(z.mT, y),
    "fewer-classes": lambda z, y: _mean(z[..., : WORDS - 1], y),
    "one-position": lambda z, y: F.cross_entropy(z[:, 3], y[:, 3]),
    "time-first": lambda z, y: _mean(z.transpose(0, 1)[1:], y.T[1:]),
    "nll": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
}
#: Each takes means of single examples.
OWN = {
    "zip": lambda z, y: torch.stack([F.cross_entropy(*each) for each in zip(z, y, strict=True)]).mean(),
    "index": lambda z, y: sum(F.cross_entropy(z[at, :-1], y[at, 1:]) for at in range(len(z))),
    "split": lambda z, y: sum(map(_mean, z.split(1), y.split(1))),
    "range": lambda z, y: _mean(z[0:1], y[0:1]),
}


class Model(nn.Module):
    """`way` says where the loss stands."""

    def __init__(self, way):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, plain.WIDTH), nn.Linear(plain.WIDTH, WORDS)
        self.layers, self.way = nn.ModuleList([plain.gated()]), way
        if way == "hook":
            self.layers[0].register_forward_hook(torch.compiler.disable(lambda *_: None))

    def forward(self, x, y, loss):
        h = self.table(x)
        for layer in self.layers:
            h = layer(h)
            if self.way == "break in a loop" and h.isnan().any():
                raise ValueError("NaN")
        z = self.head(h.unflatten(-1, (2, -1)).flatten(-2))  # a method in Python, at which a mode would break the graph
        if self.way == "break":
            torch._dynamo.graph_break()
        if self.way == "disabled":
            return torch.compiler.disable(loss)(z, y)
        return z if self.way in ("outside", "own compile") else loss(z, y)


WAYS = ["graph", "break", "break in a loop", "hook", "disabled", "outside", "own compile"]


def _step(model, batch, loss):
    result = model(**batch, loss=loss)
    return loss(result, batch["y"]) if result.ndim else result


def _check(mesh, way, losses, is_joined, **options):
    dense, model = pair(lambda: Model(way), mesh, strict=False, **options, backend=None if "own" in way else "eager")
    batch, dp = plain.text_batch(vocabulary=WORDS - 1), mesh["dp"].size()
    parts = [batch] if is_joined else [{key: rows.chunk(dp)[at] for key, rows in batch.items()} for at in range(dp)]
    notes = []
    for name, loss in losses.items():
        torch.compiler.reset()
        step = torch.compile(_step, backend="tpcompile_eager") if "own" in way else _step
        for each in (dense, model):
            each.zero_grad()
        expected = torch.stack([_step(dense, part, loss) for part in parts])
        expected.mean().backward()
        with warnings.catch_warnings(record=True, action="always") as caught:
            forward = measure(lambda: step(model, own_rows(batch, mesh), loss))  # noqa: B023
            forward.result.backward()
        notes += [line for each in caught for line in str(each.message).splitlines()]
        own = expected[0 if is_joined else mesh["dp"].get_local_rank()]
        assert_close(forward.result.detach(), own.detach(), f"{way}, {name}")
        parity.assert_same_gradients(model, dense)
        assert forward.sized(2) == is_joined, (way, name, forward.collectives)
    reads_split_logits = way == "disabled" and mesh["tp"].size() > 1  # inside the model, uncompiled code gathers them
    gathered = {note.split(",")[0] for note in notes if "Gathered" in note}
    assert gathered == ({"- Gathered a split activation"} if reads_split_logits else set())
    assert not any("super()" in note for note in notes)


def _every_loss(mesh, way):
    _check(mesh, way, JOINED, is_joined=True)
    _check(mesh, way, OWN, is_joined=False)
    _check(mesh, way, {"flat": _mean}, is_joined=False, joined_loss=False)


@pytest.mark.slow
@pytest.mark.parametrize("way", wide(WAYS, but=["graph", "break in a loop", "disabled", "outside", "own compile"]))
@pytest.mark.parametrize("shape", [DP2, pytest.param(BOTH, marks=pytest.mark.wide)], ids=mesh_id)
def test_a_mean_is_the_same_however_it_is_captured(ranks, shape, way):
    ranks.run(_every_loss, shape, way)


def _unequal_numbers_of_examples(mesh):
    """A collective for each example's mean would leave a rank waiting."""
    sizes = [3, 1]
    for way in "graph", "disabled", "outside":
        dense, model = pair(lambda: Model(way), mesh, strict=False)  # noqa: B023
        batches = [plain.text_batch(rows=rows, vocabulary=WORDS) for rows in sizes]
        (sum(_step(dense, batch, OWN["index"]) for batch in batches) / 2).backward()
        with warnings.catch_warnings(action="ignore"):
            _step(model, batches[dist.get_rank()], OWN["index"]).backward()
        parity.assert_same_gradients(model, dense)


def test_ranks_may_have_different_numbers_of_examples(ranks):
    ranks.run(_unequal_numbers_of_examples, DP2)


def _scores_as_wide_as_the_vocabulary(mesh):
    def build():
        table, head = nn.Embedding(WORDS, plain.WIDTH), nn.Linear(plain.WIDTH, WORDS)
        return plain.Function(lambda m, x: m.head(m.table(x))[..., 0], table=table, head=head)

    _, model = pair(build, mesh)
    scores = model(plain.text_batch(tokens=WORDS - dist.get_rank(), vocabulary=WORDS)["x"])
    assert type(scores) is torch.Tensor
    assert measure(lambda: F.cross_entropy(scores, torch.arange(4))).collectives == []


def test_logits_are_known_by_their_origin_and_not_by_their_width(ranks):
    ranks.run(_scores_as_wide_as_the_vocabulary, DP2)


def _recomputed_mean(mesh):
    _, model = pair(lambda: Model("disabled"), mesh)
    batch = own_rows(plain.text_batch(vocabulary=WORDS), mesh)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="outside the checkpoint"):
        model(**batch, loss=lambda z, y: checkpoint(_mean, z, y, use_reentrant=False))


def test_uncompiled_mean_in_a_checkpoint_is_refused(ranks):
    ranks.run(_recomputed_mean, DP2)


def test_explain_shows_the_all_reduce_of_a_joined_mean_alone():
    def all_reduces(loss, **options):
        inputs = plain.text_batch(vocabulary=WORDS) | {"loss": loss}
        report = tpcompile.explain(Model("graph"), tp=1, dp=2, example_inputs=inputs, **options)
        return "global_mean" in str(report) and "all-reduce" in str(report)

    assert all_reduces(_mean) and not all_reduces(_mean, joined_loss=False) and not all_reduces(OWN["zip"])
