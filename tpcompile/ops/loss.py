"""Cross-entropy over logits that are split by columns.

With coefficients c = weight · ((1 − ε) · target + ε / classes), a row's loss is Σ c · (lse − z). Each rank reduces its
columns to six numbers per row, one all-gather gives every rank the loss, and backward needs no collective.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

from tpcompile.compat.dispatch import assert_async, is_fake
from tpcompile.distributed import Axes, Axis, VocabLayout, collectives, turns
from tpcompile.distributed.mesh import axis_of
from tpcompile.ops.pairs import define
from tpcompile.tensors import require_first_order, with_backward

#: The numbers that a rank sends for each row.
STATISTICS = 6


class LossTerms(NamedTuple):
    """Per-row terms. The mean loss is `values.sum() / normalizers.sum()`; rows that are not `valid` hold zeros."""

    values: Tensor
    normalizers: Tensor
    valid: Tensor


class Columns(NamedTuple):
    """This rank's share of the vocabulary."""

    start: int
    #: How many of its columns are not padding.
    real: int
    classes: int


def times(coefficient: Tensor, value: Tensor) -> Tensor:
    """Return the product, where zero times anything is zero."""
    return torch.where(coefficient == 0, 0, coefficient * value)


def real(tensor: Tensor, columns: Columns, fill: float) -> Tensor:
    if columns.real == tensor.shape[-1]:
        return tensor
    return torch.where(torch.arange(tensor.shape[-1], device=tensor.device) < columns.real, tensor, fill)


def _distribution(target: Tensor, like: Tensor, columns: Columns, smoothing: float) -> Tensor:
    """Return the smoothed target, over this rank's columns."""
    if not target.is_floating_point():
        target = torch.arange(like.shape[-1], device=like.device) == (target - columns.start)[..., None]
    target = target.to(like.dtype)
    return real(target * (1 - smoothing) + smoothing / columns.classes if smoothing else target, columns, 0)


def _weighted(distribution: Tensor, weight: Tensor | None, columns: Columns) -> Tensor:
    return distribution if weight is None else distribution * real(weight.to(distribution.dtype), columns, 0)


def row_statistics(
    logits: Tensor, target: Tensor, weight: Tensor | None, columns: Columns, smoothing: float, valid: Tensor
) -> Tensor:
    """Return the wire format, `[STATISTICS, ...]` in fp64.

    A row sends its shift, Σ exp(z − shift), Σ c, Σ c · (z − shift), its normalizer, and its label to be compared.
    """
    logits = real(logits, columns, -torch.inf)
    peak = logits.amax(-1)
    shift = torch.where(peak == -torch.inf, 0, peak)
    exponentials = (logits - shift[..., None]).exp().sum(-1)
    if target.is_floating_point():
        normalizer = torch.zeros_like(shift)
    else:
        mine = (target >= columns.start) & (target < columns.start + columns.real)
        column = torch.where(mine, target - columns.start, 0)
        normalizer = mine.to(logits.dtype) if weight is None else torch.where(mine, weight[column], 0).to(logits.dtype)
    if target.is_floating_point() or smoothing:
        coefficients = _weighted(_distribution(target, logits, columns, smoothing), weight, columns)
        total, dot = coefficients.sum(-1), times(coefficients, logits - shift[..., None]).sum(-1)
    else:
        total, dot = normalizer, times(normalizer, logits.gather(-1, column[..., None])[..., 0] - shift)
    label = torch.where(valid, 0 if target.is_floating_point() else target, -1)
    return torch.cat([torch.stack([shift, exponentials, total, dot, normalizer]).double(), label[None].double()])


def require_same_labels(labels: Tensor) -> None:
    assert_async((labels == labels[0]).all(), "tp peers gave a loss different labels or masks. They share one batch.")


def combine(statistics: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each row's loss, normalizer, log-sum-exp and sum of coefficients, from all ranks' statistics."""
    shift, exponentials, total, dot, normalizer, labels = statistics.unbind(1)
    if len(labels) > 1:
        require_same_labels(labels)
    lse = (shift + exponentials.log()).logsumexp(0)
    values = (times(total, lse - shift) - dot).sum(0)
    return torch.where(valid, values, 0), torch.where(valid, normalizer.sum(0), 0), lse, total.sum(0)


def in_two(lse: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the fp64 log-sum-exp as a sum of two terms, so that large logits lose nothing when it is rounded."""
    high = lse.to(dtype)
    return high, (lse - high).to(dtype)


def log_probabilities(logits: Tensor, lse: Sequence[Tensor]) -> Tensor:
    return logits - lse[0][..., None] - lse[1][..., None]


def logits_gradient(
    logits: Tensor, target: Tensor, weight: Tensor | None, columns: Columns, smoothing: float,
    lse: Sequence[Tensor], total: Tensor, scale: Tensor,
) -> Tensor:  # fmt: skip
    """Return the gradient of Σ scale · loss. Rows whose scale is zero may hold anything."""
    coefficients = _weighted(_distribution(target, logits, columns, smoothing), weight, columns)
    gradient = log_probabilities(logits, lse).exp() * total[..., None] - coefficients
    return real(times(scale[..., None], gradient), columns, 0)


def work_dtype(*operands: Tensor | None) -> torch.dtype:
    return torch.float64 if any(t is not None and t.dtype == torch.float64 for t in operands) else torch.float32


def check_labels(target: Tensor, valid: Tensor, classes: int) -> None:
    """Assert that counted labels are in range. They are equal on all tp ranks, so this needs no collective or wait."""
    in_range = (~valid | ((target >= 0) & (target < classes))).all()
    assert_async(in_range, f"A label is out of bounds: it is neither ignored nor in [0, {classes}).")


class _Rows(Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, weight: Tensor | None, valid: Tensor,
        columns: Columns, smoothing: float, axis: Axis,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        dtype = work_dtype(logits, target, weight)
        statistics = row_statistics(logits.to(dtype), target, weight, columns, smoothing, valid)
        values, normalizers, lse, total = combine(collectives.all_gather(statistics, axis), valid)
        ctx.save_for_backward(logits, target, weight, valid, total.to(dtype), *in_two(lse, dtype))
        ctx.columns, ctx.smoothing = columns, smoothing
        normalizers = (valid if target.is_floating_point() else normalizers).to(dtype)
        if target.is_floating_point() or not ctx.needs_input_grad[2]:
            ctx.mark_non_differentiable(normalizers)
        return values.to(dtype), normalizers

    @staticmethod
    def backward(ctx: Any, d_values: Tensor, d_normalizers: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        logits, target, weight, valid, total, *lse = ctx.saved_tensors
        columns, smoothing = ctx.columns, ctx.smoothing
        wide, scale = logits.to(d_values.dtype), torch.where(valid, d_values, 0)
        d_logits = d_target = d_weight = None
        if ctx.needs_input_grad[0]:
            d_logits = logits_gradient(wide, target, weight, columns, smoothing, lse, total, scale).to(logits.dtype)
        if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
            distribution = torch.where(valid[..., None], _distribution(target, wide, columns, smoothing), 0)
            surprise = -log_probabilities(wide, lse)
            surprise = torch.where(surprise.isinf() & (_weighted(distribution, weight, columns) == 0), 0, surprise)
            d_coefficients = real(times(scale[..., None], surprise), columns, 0)
        if ctx.needs_input_grad[1]:
            d_target = _weighted(d_coefficients * (1 - smoothing), weight, columns).to(target.dtype)
        if ctx.needs_input_grad[2]:
            rows = times(distribution, d_coefficients)
            if not target.is_floating_point():
                rows = rows + _distribution(target, wide, columns, 0) * torch.where(valid, d_normalizers, 0)[..., None]
            d_weight = rows.reshape(-1, rows.shape[-1]).sum(0).to(weight.dtype)
        return d_logits, d_target, d_weight, None, None, None, None


def columns_of(widths: list[int], classes: int, rank: int) -> Columns:
    start = sum(widths[:rank])
    return Columns(start, max(0, min(widths[rank], classes - start)), classes)


def _cross_entropy_rows(
    logits: Tensor, target: Tensor, weight: Tensor | None, valid: Tensor, smoothing: float,
    widths: list[int], classes: int, rank: int, group: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if not target.is_floating_point():
        check_labels(target, valid, classes)
    axis = Axis("tp", len(widths), rank, group)
    return _Rows.apply(logits, target, weight, valid, columns_of(widths, classes, rank), smoothing, axis)


#: Each row's loss and normalizer. With one width it is the dense loss; the passes use it in both forms.
cross_entropy_rows = define(
    "cross_entropy_rows(Tensor logits, Tensor target, Tensor? weight, Tensor valid, float smoothing, "
    "int[] widths, int classes, int rank, str group) -> (Tensor, Tensor)",
    _cross_entropy_rows,
)


def safe_mean(total: Tensor, count: Tensor) -> Tensor:
    """Return `total / count`. Over nothing it is NaN, as in torch, but with zero gradients."""
    return torch.where(count == 0, torch.nan, total / torch.where(count == 0, 1, count))


def global_mean(total: Tensor, count: Tensor, axes: Axes) -> Tensor:
    """Return the mean loss of the batch joined over the data axes.

    Backward all-reduces too, because ranks may each scale the loss differently, as by their own counts.
    """
    if axes.data:

        def summed(terms: Tensor) -> Tensor:
            if not is_fake(terms):
                turns.take("joins a mean loss")
            return collectives.total(terms, axes.data, "joins a mean loss")

        terms = torch.stack([total, count])
        if not terms.requires_grad and torch.is_grad_enabled() and not is_fake(terms) and turns.may_train_elsewhere():
            terms.requires_grad_()
        total, count = with_backward(summed, summed, terms)
    return safe_mean(total, count)


def mean_of_rows(rows: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, axes: Axes) -> Tensor:
    """Return the `global_mean` of what `F.cross_entropy` or `F.nll_loss` gives with `reduction="none"`."""
    counts = torch.ones_like(rows) if target.is_floating_point() else target.long() != ignore_index
    if weight is not None and not target.is_floating_point():
        counts = counts * weight[target.long() * counts]
    return global_mean(rows.sum(dtype=work_dtype(rows)), counts.sum(dtype=work_dtype(rows)), axes)


def checked_arguments(
    rows: torch.Size, width: int, target: Tensor, vocab: VocabLayout, axis: Axis,
    weight: Tensor | None, mask: Tensor | None, ignore_index: int, label_smoothing: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Check a public call. Returns the target, with hard labels as int64, and the rows that count."""
    if len(vocab.widths) != axis.size:
        raise ValueError(f"vocab has {len(vocab.widths)} widths, but the group has {axis.size} ranks.")
    if width != vocab.widths[axis.rank]:
        raise ValueError(f"Rank {axis.rank} has {width} columns, but vocab gives it {vocab.widths[axis.rank]}.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, but is {label_smoothing}.")
    if target.dtype == torch.bool or target.is_complex():
        raise TypeError(f"target must hold integer labels or floating-point probabilities, but is {target.dtype}.")
    soft = target.is_floating_point()
    expected = {"target": (*rows, width) if soft else tuple(rows), "weight": (width,), "mask": tuple(rows)}
    for name, tensor in (("target", target), ("weight", weight), ("mask", mask)):
        if tensor is not None and tuple(tensor.shape) != expected[name]:
            raise ValueError(
                f"{name} must have the shape {expected[name]}, but has {tuple(tensor.shape)}. "
                "Labels are not shifted; class weights and soft targets are this rank's columns."
            )
    if mask is not None and mask.dtype != torch.bool:
        raise TypeError(f"mask must be boolean, true for rows that count, but is {mask.dtype}.")
    target = target if soft else target.long()
    valid = torch.ones(rows, dtype=torch.bool, device=target.device) if soft else target != ignore_index
    return target, valid if mask is None else valid & mask


@overload
def vocab_parallel_cross_entropy(
    logits: Tensor, target: Tensor, vocab: VocabLayout, group: dist.ProcessGroup | None, *,
    weight: Tensor | None = ..., mask: Tensor | None = ..., ignore_index: int = ..., label_smoothing: float = ...,
    reduction: Literal["mean", "sum", "none"] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def vocab_parallel_cross_entropy(
    logits: Tensor, target: Tensor, vocab: VocabLayout, group: dist.ProcessGroup | None, *,
    weight: Tensor | None = ..., mask: Tensor | None = ..., ignore_index: int = ..., label_smoothing: float = ...,
    reduction: Literal["terms"],
) -> LossTerms: ...  # fmt: skip
def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    vocab: VocabLayout,
    group: dist.ProcessGroup | None,
    *,
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor | LossTerms:
    """`F.cross_entropy` of logits whose columns are split over `group`, with one small all-gather.

    Args:
        logits: `[..., local width]`.
        target: global ids `[...]`, equal on all ranks, or this rank's columns of soft targets `[..., local width]`.
        vocab: which columns each rank holds.
        group: the tp process group, as from `mesh.get_group("tp")`; `None` is this rank alone.
        weight: this rank's columns of the class weights.
        mask: `[...]`, true for rows that count.
        reduction: `"mean"`, `"sum"`, `"none"`, or `"terms"` for `LossTerms`.

    The result is fp32, or fp64 where an operand is.
    """
    if reduction not in ("mean", "sum", "none", "terms"):
        raise ValueError(f"reduction must be 'mean', 'sum', 'none' or 'terms', but is {reduction!r}.")
    axis = axis_of("tp", group)
    target, valid = checked_arguments(
        logits.shape[:-1], logits.shape[-1], target, vocab, axis, weight, mask, ignore_index, label_smoothing
    )
    values, normalizers = cross_entropy_rows(
        logits, target, weight, valid, float(label_smoothing), list(vocab.widths), vocab.size, axis.rank, axis.group
    )
    if reduction == "terms":
        return LossTerms(values, normalizers, valid)
    if reduction == "none":
        return values
    return values.sum() if reduction == "sum" else safe_mean(values.sum(), normalizers.sum())
