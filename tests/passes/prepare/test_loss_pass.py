"""Losses as models really write them become vocab-parallel, and fused where they can be."""

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import BOTH, DP2, ONE, ROWS, TOKENS, TP2, TP4, assert_close, compare_step, mesh_id, own_rows, pair
from torch import nn

import tpcompile
from tpcompile import VocabLayout

V = 131


def _flat(logits, y, **options):
    return F.cross_entropy(logits.view(-1, V), y.view(-1), **options)


#: name: (loss of (model, logits, labels), whether it fuses with the head)
LOSSES = {
    "module-with-options": (lambda m, z, y: m.criterion(z.flatten(0, 1), y.flatten().abs()), True),
    "classes-second": (lambda m, z, y: F.cross_entropy(z.transpose(1, 2), y), True),
    "shifted-logits-upcast": (
        lambda m, z, y: _flat(z[:, :-1].contiguous().double(), y[:, 1:].contiguous()).float(),
        True,
    ),
    "log-softmax-nll": (
        lambda m, z, y: F.nll_loss(z.log_softmax(-1).view(-1, V), y.view(-1), m.criterion.weight),
        True,
    ),
    "log-softmax-classes-second": (lambda m, z, y: F.nll_loss(z.permute(0, 2, 1).log_softmax(1), y), True),
    "scale-and-soft-cap": (lambda m, z, y: _flat(3 * torch.tanh(z * 2 / 3) / 0.7, y), True),
    "per-row": (
        lambda m, z, y: (_flat(z, y, reduction="none", label_smoothing=0.2) * torch.arange(y.numel()).cos()[0]).mean(),
        False,
    ),
    "soft-labels": (
        lambda m, z, y: F.cross_entropy(z.flatten(0, 1), m.teacher(m.tokens(y.abs())).flatten(0, 1).sigmoid()),
        False,
    ),
    "logits-used-twice": (lambda m, z, y: _flat(z, y) + z.square().mean(), False),
}


class Model(plain.LanguageModel):
    def __init__(self, loss):
        super().__init__(head_bias=True)
        self.loss, self.teacher = LOSSES[loss][0], nn.Linear(plain.WIDTH, V)
        self.criterion = nn.CrossEntropyLoss(torch.rand(V) + 0.5, ignore_index=100, label_smoothing=0.1)

    def forward(self, x, y):
        return self.loss(self, self.head(self.hidden(x)), y)


def _written(mesh, name):
    dense, model = pair(lambda: Model(name), mesh)
    batch = plain.text_batch()
    if name in ("per-row", "logits-used-twice") and mesh["dp"].size() > 1:  # averaged per rank, so ranks get equal rows
        batch = {key: value[:2].repeat(2, 1) for key, value in batch.items()}
    step = compare_step(mesh, dense, model, batch)
    tp_slice, rows = (V + 1) // 2, ROWS // mesh["dp"].size() * (TOKENS - 1)
    assert step.work_share <= 0.52
    assert (
        max(size for _, size in step.forward.collectives if mesh["dp"].size() == 1 or _ == "all_reduce")
        < rows * tp_slice
    )
    assert (step.forward.work > step.backward.work) == LOSSES[name][1]  # a fused head does all its products in forward


@pytest.mark.parametrize("name", LOSSES)
def test_loss_as_written(ranks, name):
    ranks.run(_written, TP2, name)


@pytest.mark.parametrize("name", ["module-with-options", "log-softmax-nll", "soft-labels"])
def test_loss_is_normalized_over_dp(ranks, name):
    ranks.run(_written, BOTH, name)


def _head_adapter(mesh):
    import test_lora

    dense, model = pair(lambda: test_lora.adapted("llama-tied", layers=1, target_modules=["lm_head"]), mesh)
    step = compare_step(mesh, dense, model, zoo.batch())
    return step.backward.work


@pytest.mark.parametrize("shape", [ONE, DP2, TP2], ids=mesh_id)
def test_fuses_through_a_head_adapter_on_any_mesh(ranks, shape):
    only_factor_a = ROWS // shape[0] * TOKENS * zoo.WIDTH * 4
    assert set(ranks.run(_head_adapter, shape)) == {only_factor_a}


def _deferred(mesh):
    dense, model = pair(lambda: zoo.build("gemma2", layers=1), mesh)
    batch = zoo.batch()

    def with_logits(each, batch):
        output = each(**batch)
        assert output.logits.shape == (len(batch["labels"]), TOKENS, V) and output.logits.requires_grad
        return output.loss + output.logits[:, 3].square().mean()

    with_logits(dense, batch).backward()
    with_logits(model, own_rows(batch, mesh)).backward()
    parity.assert_same_gradients(model, dense)

    expected, first, second = (
        own_rows(dense(**batch).logits.detach(), mesh),
        *(model(**own_rows(batch, mesh)) for _ in "12"),
    )
    assert parity.measure(lambda: repr(first.logits)).collectives == []
    first.loss.backward()
    assert torch.equal(first.logits.argmax(-1), expected.argmax(-1))
    assert_close(first.logits.detach().float().cpu() + 0, expected)
    assert_close(torch.compile(lambda z: z * 2, backend="eager")(second.logits).detach(), expected * 2)
    stale = model(**own_rows(batch, mesh))
    torch.optim.AdamW(model.parameters(), fused=True).step()
    with pytest.raises(RuntimeError, match=r"weights have changed.*keep_logits=True"):
        stale.logits.sum()


@pytest.mark.parametrize("shape", [ONE, BOTH], ids=mesh_id)
def test_deferred_logits_are_computed_when_read(ranks, shape):
    ranks.run(_deferred, shape)


def _kept(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=1), mesh, keep_logits=True)
    compare_step(mesh, dense, model, zoo.batch())
    logits = model(**zoo.batch()).logits
    torch.optim.SGD(model.parameters()).step()
    assert type(logits) is torch.Tensor
    assert_close(logits.detach(), dense(**zoo.batch()).logits.detach())


def test_keep_logits(ranks):
    ranks.run(_kept, TP2)


def _local(mesh, with_labels):
    dense, model = pair(lambda: zoo.build("llama", layers=1), mesh)

    def loss_of(each, batch):
        logits = each(batch["input_ids"], labels=batch["labels"] if with_labels else None).logits
        if each is dense:
            return F.cross_entropy(logits.transpose(1, 2), batch["labels"])
        local, vocab = tpcompile.local_logits(logits)
        assert vocab == VocabLayout([66, 65]) and type(local) is torch.Tensor
        return tpcompile.vocab_parallel_cross_entropy(local, batch["labels"], vocab, mesh.get_group("tp"))

    step = compare_step(mesh, dense, model, zoo.batch(), loss_of=loss_of)
    assert {size for kind, size in step.forward.collectives if kind == "all_gather"} == {6 * ROWS * TOKENS}


@pytest.mark.parametrize("with_labels", [False, True])
def test_local_logits_gathers_nothing(ranks, with_labels):
    ranks.run(_local, TP2, with_labels)


def _padded(mesh, vocab, tied):
    dense, model = pair(lambda: plain.LanguageModel(tied=tied, head_bias=True), mesh, overrides={"tokens": vocab})
    parity.compare_training(mesh, dense, model, [plain.text_batch(seed) for seed in range(2)])
    width = vocab.widths[mesh["tp"].get_local_rank()]
    assert model.head.weight.piece.numel() * mesh["dp"].size() == width * plain.WIDTH
    x = plain.text_batch()["x"]
    assert_close(model(x).detach() + 0, dense(x).detach(), tolerance=1e-4)
    with torch.no_grad():
        assert_close(model(x), dense(x), tolerance=1e-4)


@pytest.mark.parametrize(
    ("shape", "vocab", "tied"),
    [
        (BOTH, VocabLayout.even(V, 2, multiple_of=16), True),
        pytest.param(TP4, VocabLayout([64, 40, 32, 8], V), False, marks=pytest.mark.wide),
        (TP4, VocabLayout([64, 64, 64, 64], V), True),
    ],
    ids=mesh_id,
)
def test_padded_vocabulary_never_shows(ranks, shape, vocab, tied):
    ranks.run(_padded, shape, vocab, tied)


def _fp16(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=1), mesh)
    scaler, optimizer = torch.amp.GradScaler("cpu", 2.0**12), torch.optim.SGD(model.parameters())
    dense(**zoo.batch()).loss.backward()
    with torch.autocast("cpu", torch.float16):
        loss = model(**own_rows(zoo.batch(), mesh)).loss
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    parity.assert_same_gradients(model, dense, 1e-2)  # fp16 has 11 bits


def test_grad_scaler_with_fp16(ranks):
    ranks.run(_fp16, BOTH)
