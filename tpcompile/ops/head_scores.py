"""Each token's log-probability and entropy under a head, in chunks of rows, so that the whole logits never exist.

Unlike a scalar loss it cannot form gradients in forward, so backward multiplies each chunk again. One all-gather.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tpcompile.distributed import Axis, collectives
from tpcompile.ops import chunks, loss
from tpcompile.ops.pairs import define
from tpcompile.tensors import require_first_order

#: The numbers that a rank sends for each row: four of ours, and then those of the loss.
STATISTICS = 4 + loss.STATISTICS


def _statistics(raw: Tensor, tail: Sequence[float], labels: chunks.Labels, counts: Tensor) -> Tensor:
    """Return Σ e · (z − shift), Σ e², Σ z, the largest z's class, and the loss's numbers. e is exp(z − shift)."""
    logits, columns = chunks.finished(raw, tail, loss.work_dtype(raw))[0], labels[2]
    of_loss, masked = loss.row_statistics(logits, *labels, counts), loss.real(logits, columns, -torch.inf)
    shifted = masked - of_loss[0].to(logits.dtype)[:, None]
    terms = loss.times(shifted.exp(), shifted), (2 * shifted).exp(), loss.real(logits, columns, 0)
    own = [*(term.sum(-1).double() for term in terms), (masked.argmax(-1) + columns.start).double()]
    return torch.cat([torch.stack(own), of_loss])


def _into_gradient(raw: Tensor, tail: Sequence[float], labels: chunks.Labels, rows: Tensor) -> None:
    """Overwrite `raw` with its gradient. `rows` has each one's log-sum-exp, its entropy, and its two gradients."""
    (logits, slope), (*lse, entropy, d_log_prob, d_entropy) = chunks.finished(raw, tail, rows.dtype), rows.unbind(1)
    log_probs = loss.real(loss.log_probabilities(logits, lse), labels[2], -torch.inf)
    of_entropy = loss.times(d_entropy[:, None], loss.times(log_probs.exp(), log_probs + entropy[:, None]))
    raw.copy_((loss.logits_gradient(logits, *labels, lse, torch.ones_like(entropy), -d_log_prob) - of_entropy) * slope)


def _kernel(function: Any, head: chunks.Head, tail: list[float], columns: loss.Columns, compile: bool) -> Any:
    variant = head.scratch.dtype, head.scratch.device, head.padded, columns, tuple(tail)
    return chunks.compiled(function, variant) if compile else function


@torch.library.custom_op("tpcompile::scores_of_head", mutates_args=())
def _scores(
    operands: list[Tensor], target: Tensor, valid: Tensor, tail: list[float], widths: list[int], classes: int,
    rank: int, group: str, compile: bool,
) -> Tensor:  # fmt: skip
    """Return, as `[6, rows]` in fp64, the results of `head_scores` and then each row's log-sum-exp."""
    head, columns = chunks.Head(operands, [False] * len(operands), valid), loss.columns_of(widths, classes, rank)
    statistics = _kernel(_statistics, head, tail, columns, compile)
    own = torch.full((STATISTICS, len(valid)), -1, dtype=torch.float64, device=valid.device)
    for rows in (rows for _, rows in head.chunks() if len(rows)):
        counts = valid[rows]
        own.index_copy_(
            1, rows, statistics(head.logits(rows, counts), tail, (target[rows], None, columns, 0.0), counts)
        )
    every_rank = collectives.all_gather(own, Axis("tp", len(widths), rank, group))
    losses, _, lse, _ = loss.combine(every_rank[:, 4:], valid)
    dots, squares, sums, best, shift, exponentials = every_rank[:, :6].unbind(1)
    below = torch.where(exponentials > 0, shift - lse, -torch.inf)
    entropy = -loss.times(below.exp(), dots + below * exponentials).sum(0)
    is_best = best.gather(0, below.argmax(0, keepdim=True))[0] == target
    scores = [-losses, entropy, (2 * below + squares.log()).logsumexp(0), sums.sum(0) / classes, is_best.double(), lse]
    return torch.where(valid, torch.stack(scores), 0)


@_scores.register_fake
def _(operands: list[Tensor], target: Tensor, *others: Any) -> Tensor:
    return target.new_empty(6, target.shape[0], dtype=torch.float64)


@torch.library.custom_op("tpcompile::gradients_of_head", mutates_args=())
def _gradients(
    operands: list[Tensor], needed: list[bool], by_row: Tensor, target: Tensor, valid: Tensor, tail: list[float],
    widths: list[int], classes: int, rank: int, group: str, compile: bool,
) -> list[Tensor]:  # fmt: skip
    head, columns = chunks.Head(operands, needed, valid), loss.columns_of(widths, classes, rank)
    into_gradient = _kernel(_into_gradient, head, tail, columns, compile)
    for rows in (rows for _, rows in head.chunks() if len(rows)):
        into_gradient(raw := head.logits(rows, valid[rows]), tail, (target[rows], None, columns, 0.0), by_row[rows])
        head.add_gradients(rows, raw)
    return head.gradients()


@_gradients.register_fake
def _(operands: list[Tensor], needed: list[bool], *others: Any) -> list[Tensor]:
    return [chunks.blank_gradient(t, t.shape[0]) for t, need in zip(operands, needed, strict=True) if need]


class _HeadScores(Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *operands: Tensor) -> tuple[Tensor, ...]:
        *scores, is_best, lse = _scores(list(operands), *options)
        dtype = loss.work_dtype(*operands)
        results = *(each.to(dtype, copy=True) for each in scores), is_best.bool()
        ctx.options, ctx.rows = options, [*loss.in_two(lse, dtype), scores[1].to(dtype)]
        ctx.save_for_backward(*operands)
        ctx.mark_non_differentiable(*results[2:])
        return results

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor, d_entropy: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
        require_first_order()
        operands, needed, valid = list(ctx.saved_tensors), list(ctx.needs_input_grad[1:]), ctx.options[1]
        by_row = torch.where(valid[:, None], torch.stack([*ctx.rows, d_log_probs, d_entropy], 1), 0)
        grads = iter(_gradients(operands, needed, by_row, *ctx.options))
        return None, *(next(grads).to(t.dtype) if need else None for t, need in zip(operands, needed, strict=True))


def _head_scores(operands: list[Tensor], target: Tensor, valid: Tensor, *options: Any) -> Any:
    loss.check_labels(target, valid, classes=options[2])
    with torch.autocast(target.device.type, enabled=False):
        return _HeadScores.apply((target, valid, *options), *operands)


#: For each row: the target's log-probability and the entropy and, with no gradient, log Σ p², the mean logit, and
#: whether the target is the likeliest class. All are zero where a row is not `valid`. Its arguments are `head_loss`'s.
head_scores = define(
    "head_scores(Tensor[] operands, Tensor target, Tensor valid, float[] tail, int[] widths, int classes, int rank, "
    "str group, bool compile) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _head_scores,
)
