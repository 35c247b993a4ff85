"""The public vocab-parallel losses, against `F.cross_entropy` and against the formula in fp64."""

from unittest import mock

import parity
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import ONE, TP2, TP3, TP4, assert_close, mesh_id

from tpcompile import VocabLayout, vocab_parallel_cross_entropy, vocab_parallel_linear_cross_entropy
from tpcompile.distributed import Axes
from tpcompile.ops import chunks
from tpcompile.ops.loss import mean_of_rows


def columns(dense, vocab, rank, fill=torch.nan, dim=-1):
    """A rank's part as a new leaf. Padding holds `fill`."""
    moved = dense.detach().movedim(dim, -1)
    padded = F.pad(moved, (0, sum(vocab.widths) - vocab.size), value=fill)
    return padded.split(vocab.widths, -1)[rank].movedim(-1, dim).contiguous().requires_grad_(dense.requires_grad)


def formula(logits, target, weight, valid, smoothing, reduction):
    classes, soft = logits.shape[-1], target.is_floating_point()
    weight = torch.ones(classes, dtype=torch.float64) if weight is None else weight.double()
    chosen = target.double() if soft else F.one_hot(target.long() * valid, classes).double()
    chosen = torch.where(valid[..., None], chosen, 0)
    coefficients = weight * ((1 - smoothing) * chosen + smoothing / classes) * valid[..., None]
    logs = torch.where(valid[..., None], logits.double(), 0).log_softmax(-1)
    values = -(coefficients * torch.where((coefficients == 0) & logs.isinf(), 0, logs)).sum(-1)
    normalizers = valid.double() if soft else (chosen * weight).sum(-1)
    return {
        "none": values,
        "sum": values.sum(),
        "mean": values.sum() / normalizers.sum(),
        "terms": values + normalizers,
    }[reduction]


@st.composite
def cases(draw):
    widths = draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    return {
        "vocab": VocabLayout(widths, draw(st.integers(max(1, sum(widths) - 7), sum(widths)))),
        "rows": draw(st.sampled_from([(5,), (2, 3), (1,), ()])),
        "dtype": draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16])),
        "labels": draw(st.sampled_from([torch.int64, torch.int32, torch.uint8, None])),
        "weighted": draw(st.booleans()),
        "masked": draw(st.booleans()),
        "infinite": draw(st.booleans()),
        "smoothing": draw(st.sampled_from([0.0, 0.1, 1.0])),
        "reduction": draw(st.sampled_from(["mean", "sum", "none", "terms"])),
        "seed": draw(st.integers(0, 999)),
    }


def _case(mesh, vocab, rows, dtype, labels, weighted, masked, infinite, smoothing, reduction, seed):
    torch.manual_seed(seed)
    rank, size = dist.get_rank(), vocab.size
    logits = (3 * torch.randn(*rows, size)).to(dtype)
    target = torch.rand(*rows, size) if labels is None else torch.randint(size, rows)
    weight = torch.rand(size) + 0.5 if weighted else None
    mask = torch.rand(rows) < 0.7 if masked else None
    if masked:
        mask.view(-1)[0] = True
    valid = torch.ones(rows, dtype=torch.bool) if mask is None else mask.clone()
    if labels is not None and len(rows) == 2:
        target[1, 1], valid[1, 1] = 77, False
    banned = min(vocab.widths[0], size - 1) if infinite and not smoothing else 0
    logits[..., :banned] = -torch.inf  # perhaps all of the first rank's
    target = target * (torch.arange(size) >= banned) if labels is None else target.clamp(min=banned).to(labels)

    plain = not banned and labels is not None and not masked and dtype == torch.float64 and reduction != "terms"
    if plain:  # where torch can say it, the formula must agree with torch
        stock = F.cross_entropy(
            logits.view(-1, size),
            target.long().view(-1),
            weight if weight is None else weight.double(),
            ignore_index=77,
            reduction=reduction,
            label_smoothing=smoothing,
        )
        assert_close(
            formula(logits, target, weight, valid, smoothing, reduction).view(stock.shape), stock, tolerance=1e-12
        )
    logits[~valid] = torch.nan
    if masked:
        target[~mask] = torch.nan if labels is None else 99
    leaves = [t.requires_grad_() for t in (logits, target, weight) if t is not None and t.is_floating_point()]
    expected = formula(logits, target, weight, valid, smoothing, reduction)
    upstream = torch.rand(expected.shape) + 0.5
    expected.backward(upstream)

    own = {id(leaf): columns(leaf, vocab, rank) for leaf in leaves}
    forward = parity.measure(
        lambda: vocab_parallel_cross_entropy(
            own[id(logits)], own.get(id(target), target), vocab, mesh.get_group("tp"), weight=own.get(id(weight)),
            mask=mask, ignore_index=77, label_smoothing=smoothing, reduction=reduction,
        )
    )  # fmt: skip
    actual = forward.result
    if reduction == "terms":
        assert torch.equal(actual.valid, valid)
        actual = actual.values + actual.normalizers
    assert actual.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert parity.measure(lambda: actual.backward(upstream)).collectives == []
    sent = forward.collectives + [("all_gather", 6)] * forward.checks  # `measure` takes one row's numbers for a check
    assert sent == [("all_gather", 6 * valid.numel())] * (len(vocab.widths) > 1)
    assert_close(
        actual.detach().double(),
        expected.detach(),
        "loss",
        1e-12 if dtype == torch.float64 else 2e-6,
        expected.abs().max().item() + 1,
    )
    for leaf in leaves:
        tolerance, scale = (
            8 * torch.finfo(leaf.dtype).eps + (0 if dtype == torch.float64 else 2e-6),
            leaf.grad.abs().max().item() + 1,
        )
        assert_close(own[id(leaf)].grad, columns(leaf.grad, vocab, rank, 0), "gradient", tolerance, scale)


@settings(max_examples=150)
@given(case=cases())
def test_value_and_gradients(ranks, case):
    ranks.run(_case, (1, len(case["vocab"].widths)), **case)


class _OwnColumns(torch.autograd.Function):
    """Lets `gradcheck` perturb dense tensors in step on all ranks."""

    @staticmethod
    def forward(ctx, dense, vocab, group):
        ctx.vocab, ctx.group = vocab, group
        return columns(dense, vocab, group.rank(), 0).detach()

    @staticmethod
    def backward(ctx, grad):
        start = sum(ctx.vocab.widths[: ctx.group.rank()])
        dense = F.pad(grad, (start, sum(ctx.vocab.widths) - start - grad.shape[-1])).contiguous()
        dist.all_reduce(dense, group=ctx.group)
        return dense[..., : ctx.vocab.size], None, None


def _gradcheck(mesh):
    torch.manual_seed(0)
    vocab, group = VocabLayout([2, 4], 5), mesh.get_group("tp")
    logits, soft, weight, hidden, head = (
        torch.rand(s, dtype=torch.float64, requires_grad=True) for s in [(3, 5), (3, 5), 5, (3, 4), (4, 5)]
    )
    hard = torch.tensor([4, -100, 1])

    def own(dense):
        return _OwnColumns.apply(dense, vocab, group) if dense.is_floating_point() else dense

    def loss(logits, target, weight):
        return vocab_parallel_cross_entropy(
            own(logits), own(target), vocab, group, weight=own(weight), label_smoothing=0.2
        )

    def fused(hidden, head, bias):
        options = {"bias": own(bias), "soft_cap": 2.0, "logit_scale": 1.5, "label_smoothing": 0.2}
        return vocab_parallel_linear_cross_entropy(hidden, own(head).T, hard, vocab, group, **options)

    checks = [(loss, (logits, soft, weight)), (loss, (logits, hard, weight)), (fused, (hidden, head, weight))]
    return [torch.autograd.gradcheck(function, inputs) for function, inputs in checks]


def test_gradcheck(ranks):
    assert ranks.run(_gradcheck, TP2) == [[True] * 3] * 2


def _edges(mesh):
    vocab, group, rank = VocabLayout([3, 2]), mesh.get_group("tp"), dist.get_rank()
    torch.manual_seed(0)
    dense = torch.randn(4, 5, requires_grad=True)

    def loss(logits, target, **options):
        return vocab_parallel_cross_entropy(logits, target, vocab, group, **options)

    for rows in (0, 4):
        logits = columns(dense[:rows], vocab, rank)
        mean = loss(logits, torch.full((rows,), -100))
        mean.backward()
        assert mean.isnan() and not logits.grad.any() and loss(logits, torch.full((rows,), -100), reduction="sum") == 0
    logits, labels = columns(dense, vocab, rank), torch.tensor([0, 4, 2, 3])
    for wild in (5, -1):
        with pytest.raises(RuntimeError, match=r"out of bounds.*\[0, 5\)"):
            loss(logits, torch.tensor([0, 1, wild, 2]))
    assert_close(loss(logits + 1e4, labels).detach(), F.cross_entropy(dense + 1e4, labels).detach())
    assert loss(logits.masked_fill(torch.tensor(rank == 1), -torch.inf), labels) == torch.inf
    bad_calls = {
        "has 2 ranks": lambda: vocab_parallel_cross_entropy(logits, labels, VocabLayout([5]), group),
        "vocab gives it": lambda: loss(dense, labels),
        r"target must have the shape \(4,\)": lambda: loss(logits, labels[1:]),
        "weight must have the shape": lambda: loss(logits, labels, weight=torch.ones(5)),
        "label_smoothing": lambda: loss(logits, labels, label_smoothing=1.1),
        "reduction must be": lambda: loss(logits, labels, reduction="batchmean"),
        "positive integer width": lambda: VocabLayout([3, 0]),
        "from 1 to 5": lambda: VocabLayout([3, 2], 6),
    }
    for message, call in bad_calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    return loss(logits.to([torch.float64, torch.bfloat16][rank]), labels).float().item()


def test_edge_cases_and_ranks_with_different_dtypes(ranks):
    first, second = ranks.run(_edges, TP2)
    assert first == pytest.approx(second, rel=1e-6)


def _compiled(mesh):
    torch.manual_seed(0)
    vocab, group, rank = VocabLayout([9, 8], 13), mesh.get_group("tp"), dist.get_rank()

    def both(hidden, head, labels):
        options = {"label_smoothing": 0.1}
        return vocab_parallel_cross_entropy(hidden.detach() @ head.T, labels, vocab, group, **options) + (
            vocab_parallel_linear_cross_entropy(hidden, head, labels, vocab, group, **options)
        )

    compiled = torch.compile(both, fullgraph=True, dynamic=False)
    for ignored in (1, 3):  # the divisor follows each batch
        hidden, head, labels = (
            torch.randn(6, 4, requires_grad=True),
            torch.randn(13, 4, requires_grad=True),
            torch.randint(13, (6,)),
        )
        labels[:ignored] = -100
        expected = sum(
            F.cross_entropy(each @ head.T, labels, label_smoothing=0.1) for each in (hidden.detach(), hidden)
        )
        own = columns(head, vocab, rank, 0, dim=0)
        actual = compiled(hidden, own, labels)
        assert_close(actual.detach(), expected.detach())
        ours, theirs = torch.autograd.grad(actual, (hidden, own)), torch.autograd.grad(expected, (hidden, head))
        assert_close(ours[0], theirs[0])
        assert_close(ours[1], columns(theirs[1], vocab, rank, 0, dim=0))


@pytest.mark.wide
def test_both_losses_compile_in_one_graph(ranks):
    ranks.run(_compiled, TP2)


def _fused(mesh, dtype, frozen, scale):
    torch.manual_seed(0)
    ranks, rank, rows = mesh["tp"].size(), dist.get_rank(), 8 * chunks.chunk_rows(torch.device("cpu")) + 5
    vocab = VocabLayout.even(2003, ranks, multiple_of=8)
    hidden, head = (torch.randn(count, 16).to(dtype).double().requires_grad_() for count in (rows, vocab.size))
    labels, weight = torch.randint(vocab.size // 2, (rows,)), torch.rand(vocab.size)
    labels[::3] = -100
    expected = F.cross_entropy(hidden @ head.T / 4, labels, weight.double())
    (expected * scale).backward()
    own_hidden = hidden.detach().to(dtype).masked_fill(labels[:, None] < 0, torch.nan).requires_grad_()
    own_head = columns(head.to(dtype), vocab, rank, 0, dim=0).requires_grad_(not frozen)

    def step():
        options = {"weight": columns(weight, vocab, rank), "logit_scale": 0.25}
        loss = vocab_parallel_linear_cross_entropy(own_hidden, own_head, labels, vocab, mesh.get_group("tp"), **options)
        (loss * scale).backward()
        return loss.detach()

    measured, tolerance = parity.measure(step), max(4 * torch.finfo(dtype).eps, 2e-5)
    assert_close(measured.result.double(), expected.detach(), "loss", tolerance)
    assert_close(own_hidden.grad.double(), hidden.grad, "hidden", tolerance)
    counted = int((labels >= 0).sum())
    assert measured.work == (2 if frozen else 3) * (counted + -counted % 8) * 16 * vocab.widths[rank]
    assert measured.counts == ({"all_gather": 9, "all_reduce": 1} if ranks > 1 else {})
    if not frozen:
        assert_close(own_head.grad.double(), columns(head.grad, vocab, rank, 0, dim=0), "head", tolerance)
        if rank == ranks - 1 > 0:  # classes that are never the label get only the smallest probabilities
            assert (own_head.grad[: vocab.size - sum(vocab.widths[:-1])].abs().amax(1) > 0).all()


@pytest.mark.parametrize(
    ("shape", "dtype", "frozen", "scale"),
    [
        (ONE, torch.float32, False, 1),
        (TP2, torch.float32, True, 0.25),
        (TP3, torch.bfloat16, False, 1),
        (TP4, torch.float16, False, 2.0**15),
    ],
    ids=mesh_id,
)
def test_fused_head_takes_three_products_of_the_rows_that_count_and_one_collective_a_chunk(
    ranks, shape, dtype, frozen, scale
):
    ranks.run(_fused, shape, dtype, frozen, scale)


def _ignoring_other_rows(mesh):
    vocab, rank = VocabLayout([4, 4], 8), dist.get_rank()
    for own in ([slice(0, 256), slice(0, 300)], [slice(0, 0), slice(0, 1)], [slice(0, 1), slice(1, 2)]):
        labels = torch.full((600,), -100)
        labels[own[rank]] = 3
        with pytest.raises(RuntimeError, match="different labels"):
            vocab_parallel_linear_cross_entropy(
                torch.ones(600, 2), torch.ones(4, 2), labels, vocab, mesh.get_group("tp")
            )


def test_peers_that_ignore_other_rows_both_raise(ranks):
    ranks.run(_ignoring_other_rows, TP2)


def _padded_for_a_gpu(mesh):
    """One rank has fewer columns than the multiple, one a whole number of them, and one some more."""
    torch.manual_seed(0)
    vocab, rank = VocabLayout([5, 16, 21], 40), dist.get_rank()
    hidden, head, bias = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(300, 6), (40, 6), 40])
    labels, weight = torch.randint(40, (300,)), torch.rand(40, dtype=torch.float64)
    expected = F.cross_entropy((F.linear(hidden, head, bias) / 3).tanh() * 3, labels, weight, label_smoothing=0.1)
    own = hidden, columns(head, vocab, rank, 0, dim=0), columns(bias, vocab, rank, 0)
    options = {"bias": own[2], "weight": columns(weight, vocab, rank), "soft_cap": 3, "label_smoothing": 0.1}
    with mock.patch.object(chunks, "_width_multiple", lambda device: 8):
        forward = parity.measure(
            lambda: vocab_parallel_linear_cross_entropy(*own[:2], labels, vocab, mesh.get_group("tp"), **options)
        )
    assert forward.work == 3 * 300 * 6 * [8, 16, 24][rank]
    assert_close(forward.result.detach(), expected.detach(), "loss", 1e-12)
    first, *split = torch.autograd.grad(expected, (hidden, head, bias))
    wanted = first, *(columns(each, vocab, rank, 0, dim=0) for each in split)
    for ours, theirs in zip(torch.autograd.grad(forward.result, own), wanted, strict=True):
        assert_close(ours, theirs, "gradient", 1e-12)


def test_columns_that_pad_a_product_count_in_nothing(ranks):
    ranks.run(_padded_for_a_gpu, TP3)


def test_mean_of_rows_counts_byte_labels_that_wrap_to_the_ignored_one():
    scores, labels = torch.randn(2, 200), torch.tensor([156, 3], dtype=torch.uint8)
    rows = F.nll_loss(scores, labels, reduction="none")
    torch.testing.assert_close(mean_of_rows(rows, labels, None, -100, Axes()), rows.mean())
