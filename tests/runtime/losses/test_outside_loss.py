"""Losses and log-probabilities taken outside the model stay vocab-parallel, and means are the joined batch's."""

import io

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import BOTH, DP2, TOKENS, TP2, TP3, assert_close, measure, mesh_id, own_rows, pair

import tpcompile

CLASSES = 131
WEIGHT = torch.linspace(0.5, 2, CLASSES)


def _written_after_slicing(logits, y):
    shifted = logits[:, :-1]
    logits.div_(2)
    return F.cross_entropy(shifted.reshape(-1, CLASSES), y[:, 1:].reshape(-1))


def _written_through_a_view(logits, y):
    logits[:, 0].mul_(3)
    return F.cross_entropy(logits.view(-1, CLASSES), y.view(-1))


SPLIT = {
    "view": lambda z, y: F.cross_entropy(z.view(-1, CLASSES), y.view(-1)),
    "shift-and-upcast": lambda z, y: torch.nn.CrossEntropyLoss()(
        z.double()[..., :-1, :].contiguous().view(-1, z.size(-1)), y[..., 1:].contiguous().view(-1)
    ),
    "shift-and-reshape": lambda z, y: F.cross_entropy(z[:, :-1].float().flatten(0, 1), y[:, 1:].flatten()),
    "classes-second": lambda z, y: F.cross_entropy(z.transpose(1, 2) / 0.7, y, WEIGHT, label_smoothing=0.1),
    "last-token": lambda z, y: F.cross_entropy(input=z[:, -1, :], target=y[:, -1]),
    "per-row": lambda z, y: F.cross_entropy(z.permute(0, 2, 1), y, reduction="none").square().mean(),
    "soft": lambda z, y: F.cross_entropy(z.flatten(0, 1), (y.view(-1, 1) * WEIGHT).sin().softmax(-1)),
    "twice": lambda z, y: F.cross_entropy(z[:, 0], y[:, 0]) + F.cross_entropy(z[:, 5], y[:, 5]),
    "log-probs": lambda z, y: tpcompile.token_log_probs(z[:, :-1], y[:, 1:]).sum(1).tanh().mean(),
}
GATHERED = {
    "nll": lambda z, y: F.nll_loss(z.tanh().log_softmax(-1).flatten(0, 1), y.flatten()),
    "masked": lambda z, y: F.cross_entropy(z[y != -100], y[y != -100]),
    "written-after-slicing": _written_after_slicing,
    "written-through-a-view": _written_through_a_view,
}
PER_RANK = ("per-row", "log-probs")


def _losses(mesh):
    dense, model = pair(plain.LanguageModel, mesh)
    batch = plain.text_batch()
    own = own_rows(batch, mesh)
    for _ in range(2):
        model(own["x"])
    for name, loss_of in (SPLIT | GATHERED).items():
        for each in (dense, model):
            each.zero_grad()
        expected, logits = loss_of(dense(batch["x"]), batch["y"]), model(own["x"])
        forward = measure(lambda: loss_of(logits, own["y"]))  # noqa: B023
        backward = measure(forward.result.backward)
        expected.backward()
        if name not in PER_RANK:
            assert_close(forward.result.detach(), expected.detach(), name)
        parity.assert_same_gradients(model, dense)
        if name in SPLIT:
            assert all(size <= 6 * own["y"].numel() for _, size in forward.collectives), (name, forward.collectives)
            assert mesh["dp"].size() > 1 or "all_gather" not in backward.counts, name


@pytest.mark.parametrize("shape", [TP3, DP2, BOTH], ids=mesh_id)
def test_usual_spellings_gather_nothing_and_all_give_the_dense_gradients(ranks, shape):
    ranks.run(_losses, shape)


def _transformers_model(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=1), mesh)

    def loss_of(each, batch):
        """The model's own loss is fused, so its logits are computed when read."""
        output = each(**batch)
        return output.loss + SPLIT["shift-and-upcast"](output.logits, batch["labels"]).float()

    step = parity.compare_step(mesh, dense, model, zoo.batch(), loss_of=loss_of)
    columns = 2 * (TOKENS - 1) * (CLASSES // 2)
    assert not any(size in range(columns, 2 * TOKENS * CLASSES) for _, size in step.forward.collectives[-4:])

    batch = own_rows(zoo.batch(), mesh)
    ids, tokens = batch["input_ids"], batch["labels"][:, 1:]
    expected = dense(ids).logits[:, :-1].log_softmax(-1).gather(-1, tokens.clamp(min=0)[..., None])[..., 0]
    with torch.no_grad(), tpcompile.split_logits():
        logits = model(ids).logits
        actual = measure(lambda: tpcompile.token_log_probs(logits[:, :-1], tokens))
    assert actual.collectives == [("all_gather", 6 * tokens.numel())] and not actual.checks
    assert_close(actual.result, expected.detach() * (tokens != -100))
    with pytest.raises(ValueError, match=r"tokens of shape \(2, 11\).*\(2, 10\)"):
        tpcompile.token_log_probs(logits, tokens)
    with pytest.raises(RuntimeError, match="out of bounds"):
        tpcompile.token_log_probs(logits, ids + CLASSES)


def test_deferred_logits_and_log_probs_under_no_grad(ranks):
    ranks.run(_transformers_model, BOTH)


def _changed_deferred_logits(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=1), mesh)
    for change in (lambda z: z.div_(0.5), lambda z: z[:, 1].mul_(3), lambda z: z.register_hook(lambda grad: 2 * grad)):

        def loss_of(each, batch, change=change):
            logits = each(**batch).logits
            change(logits)
            return tpcompile.token_log_probs(logits, batch["input_ids"]).mean()

        losses = [loss_of(each, zoo.batch()) for each in (model, dense)]
        assert_close(*(loss.detach() for loss in losses))
        for loss in losses:
            loss.backward()
        parity.assert_same_gradients(model, dense)


def test_writes_and_hooks_on_deferred_logits_count(ranks):
    ranks.run(_changed_deferred_logits, TP2)


def _handed_to_compiled_code(mesh):
    dense, model = pair(plain.LanguageModel, mesh)

    def loss(logits, y):
        return F.cross_entropy(logits.flatten(0, 1), y.flatten()) + tpcompile.token_log_probs(logits, y).mean()

    compiled = torch.compile(loss, backend="tpcompile_eager", options={"mesh": mesh}, fullgraph=True)
    for start in (None, 1):

        def loss_of(each, batch, start=start):
            logits = each(batch["x"])
            return (loss if each is dense else compiled)(logits[:, 1:] if start else logits, batch["y"][:, start:])

        for each, batch in ((dense, plain.text_batch()), (model, own_rows(plain.text_batch(), mesh))):
            loss_of(each, batch).backward()
        parity.assert_same_gradients(model, dense)


@pytest.mark.parametrize("shape", [TP2, DP2], ids=mesh_id)
def test_logits_can_enter_a_compiled_loss(ranks, shape):
    ranks.run(_handed_to_compiled_code, shape)


def _whole_logits(mesh):
    _, model = pair(plain.LanguageModel, mesh)
    batch = own_rows(plain.text_batch(), mesh)
    logits = model(batch["x"])
    assert type(logits.detach()) is type(logits.argmax(-1)) is torch.Tensor and logits.data_ptr()
    torch.save(logits, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), logits)
    with torch.no_grad():  # as for a log line on one rank
        assert measure(lambda: SPLIT["view"](logits, batch["y"])).collectives == []


def test_without_tp_logits_are_still_ordinary_tensors(ranks):
    ranks.run(_whole_logits, DP2)


def _sampled(mesh):
    sampler = tpcompile.sampler(range(9), mesh, seed=3)
    first = list(sampler)
    sampler.set_epoch(1)
    assert list(sampler) != first
    with pytest.raises(TypeError, match=r"takes part [01] of 2"):
        tpcompile.sampler(iter(range(9)), mesh)
    return first


@pytest.mark.parametrize("shape", [BOTH, (2, 1, 2)], ids=mesh_id)
def test_sampler_gives_tp_peers_the_same_samples(ranks, shape):
    first, peer, second, other_peer = ranks.run(_sampled, shape)
    assert first == peer and second == other_peer and len(first) == len(second) == 5
    assert set(first + second) == set(range(9))
