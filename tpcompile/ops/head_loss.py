"""The head and its cross-entropy as one op, in chunks of rows, so that the whole logits never exist.

The loss is a scalar, so a chunk's gradients can be formed in forward, while its logits are there. That makes three
matrix products, as without fusion, or two with a frozen head. Backward only scales them. Rows that count
come first, and the others get no product.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from tpcompile.compat.autograd import retains_graph
from tpcompile.distributed import Axis, VocabLayout, collectives, name_of
from tpcompile.distributed.mesh import axis_of, require_native
from tpcompile.ops import chunks, loss
from tpcompile.ops.pairs import copy, define
from tpcompile.tensors import require_first_order

#: Probabilities over a large vocabulary underflow in fp16, so its chunk gradients are scaled up by this.
_FP16_HEADROOM = 2.0**12


def sent_bytes(rows: int, device: torch.device) -> list[int]:
    """Return what a rank puts into each of the loss's all-gathers."""
    step = chunks.chunk_rows(device)
    return [loss.STATISTICS * torch.float64.itemsize * min(step, rows - start) for start in range(0, rows, step)]


def _statistics(raw: Tensor, tail: Sequence[float], labels: chunks.Labels, counts: Tensor) -> Tensor:
    return loss.row_statistics(chunks.finished(raw, tail, loss.work_dtype(raw, labels[1]))[0], *labels, counts)


def _add_losses(statistics: Tensor, counts: Tensor, totals: Tensor, headroom: float) -> Tensor:
    """Add the chunk's loss and normalizer to `totals`, and return what `_into_gradient` needs of each row.

    Compiled as one with that, a GPU would repeat this fp64 work for every logit.
    """
    values, normalizers, lse, sums = loss.combine(statistics, counts != 0)
    totals += torch.stack([(values * counts).sum(), (normalizers * counts).sum()])
    return torch.stack([*loss.in_two(lse, totals.dtype), sums.to(totals.dtype), counts.to(totals.dtype) * headroom], 1)


def _into_gradient(raw: Tensor, tail: Sequence[float], labels: chunks.Labels, by_row: Tensor) -> None:
    (logits, slope), (*lse, sums, scale) = chunks.finished(raw, tail, by_row.dtype), by_row.unbind(1)
    raw.copy_(torch.where(scale[:, None] == 0, 0, loss.logits_gradient(logits, *labels, lse, sums, scale) * slope))


def _exchanged(own: Tensor | None, chunk: Tensor, classes: int, axis: Axis) -> Tensor:
    """All-gather the statistics of a chunk's first rows, which are all that count.

    Its whole size is sent, so that peers whose labels differ notice that, and do not hang.
    """
    count = 0 if own is None else own.shape[1]
    if axis.size == 1:
        return chunk if own is None else own[None]
    sent = torch.full((loss.STATISTICS, len(chunk)), -1, dtype=torch.float64, device=chunk.device)
    if own is not None:
        sent[:, :count] = own
    sent[-1].add_(chunk, alpha=classes + 1)  # a label is compared with its place
    every_rank = collectives.all_gather(sent, axis)
    if count < len(chunk):
        loss.require_same_labels(every_rank[:, -1, count:])
    return every_rank[..., :count].contiguous()


@torch.library.custom_op("tpcompile::head_loss_and_gradients", mutates_args=())
def _loss_and_gradients(
    operands: list[Tensor], needed: list[bool], target: Tensor, weight: Tensor | None, valid: Tensor, tail: list[float],
    smoothing: float, widths: list[int], classes: int, rank: int, group: str, compile: bool,
) -> list[Tensor]:  # fmt: skip
    """Return the summed loss, its normalizer, and the sum's gradient for each needed operand, in fp32 at least."""
    axis, columns = Axis("tp", len(widths), rank, group), loss.columns_of(widths, classes, rank)
    first, head = operands[0], chunks.Head(operands, needed, valid.bool())
    totals = first.new_zeros(2, dtype=loss.work_dtype(*operands, weight))
    weight = None if weight is None else F.pad(weight, (0, head.padded - head.width))
    statistics, add_losses, into_gradient = _statistics, _add_losses, _into_gradient
    if compile:
        variant = (first.dtype, first.device, head.padded, columns, tuple(tail), smoothing, weight is None)
        statistics, into_gradient = chunks.compiled(statistics, variant), chunks.compiled(into_gradient, variant)
        add_losses = chunks.compiled(add_losses, (first.dtype, first.device, axis.size, valid.dtype), row_dims=(2, 0))
    headroom = _FP16_HEADROOM if first.dtype == torch.float16 else 1.0
    for chunk, rows in head.chunks():
        if not len(rows):
            _exchanged(None, chunk, classes, axis)
            continue
        times, labels = valid[rows], (target[rows], weight, columns, smoothing)
        counts = times.bool()
        raw = head.logits(rows, counts)
        every_rank = _exchanged(statistics(raw, tail, labels, counts), chunk, classes, axis)
        by_row = add_losses(every_rank, times, totals, headroom)
        if any(needed):
            into_gradient(raw, tail, labels, by_row)
            head.add_gradients(rows, raw, 1 / headroom)
    return [totals[0].clone(), totals[1].clone(), *head.gradients()]


@_loss_and_gradients.register_fake
def _(operands: list[Tensor], needed: list[bool], target: Tensor, weight: Tensor | None, *rest: Any) -> list[Tensor]:
    totals = [operands[0].new_empty((), dtype=loss.work_dtype(*operands, weight)) for _ in range(2)]
    return totals + [chunks.blank_gradient(t, t.shape[0]) for t, need in zip(operands, needed, strict=True) if need]


def _scaled_in_one_pass(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The head's gradient is as large as the head, so no second one is made in its own dtype."""
    if dtype == gradient.dtype or gradient.is_cpu:  # where a product into another dtype makes a whole copy first
        return gradient.mul_(scale).to(dtype)
    return torch.mul(gradient, scale, out=torch.empty_like(gradient, dtype=dtype))


class _HeadLoss(Function):
    @staticmethod
    def forward(ctx: Any, needed: list[bool], given: Any, *operands: Tensor) -> tuple[Tensor, Tensor]:
        """It computes on the first of `given`. The gradients go to `operands`, which are the same or receivers."""
        values, options = given
        total, count, *ctx.gradients = _loss_and_gradients(values, needed, *options)
        ctx.needed, ctx.dtypes, ctx.valid = needed, [operand.dtype for operand in operands], options[2].bool()
        ctx.mark_non_differentiable(count)
        return total, count

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_count: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        if ctx.gradients is None:
            raise RuntimeError(
                "Trying to backward through the loss a second time. Pass retain_graph=True the first time."
            )
        # A sum that is divided by a count of zero has an infinite or NaN slope, which no ignored row may pass on.
        by_row, whole = d_total.where(ctx.valid[:, None], 0), d_total.where(ctx.valid.any(), 0)
        hiddens = range(0, len(ctx.needed) - 1, 2)
        scales = (by_row if at in hiddens else whole for at, need in enumerate(ctx.needed) if need)
        dtypes = list(itertools.compress(ctx.dtypes, ctx.needed))
        if type(d_total) is not Tensor or retains_graph():
            scaled = list(map(Tensor.to, map(Tensor.mul, ctx.gradients, scales), dtypes))
        else:
            scaled, ctx.gradients = list(map(_scaled_in_one_pass, ctx.gradients, scales, dtypes)), None
        grads = [scaled.pop(0) if need else None for need in ctx.needed]
        return None, None, *grads


def _head_loss(operands: list[Tensor], target: Tensor, weight: Tensor | None, valid: Tensor, *options: Any) -> Any:
    loss.check_labels(target, valid.bool(), classes=options[3])
    settings, receiver = options[:7], next(iter(options[7:]), None)
    receivers = operands if receiver is None else [operands[0], receiver, *operands[2:]]
    needed = [operand.requires_grad and torch.is_grad_enabled() for operand in operands]
    with torch.autocast(target.device.type, enabled=False):
        return _HeadLoss.apply(needed, (operands, (target, weight, valid, *settings)), *receivers)


#: The summed loss and its normalizer, of the operands of a `chunks.Head`. The hidden states' gradients are this
#: rank's terms, so they come through `copy`. The first head's goes to a `wide.receiver`, if there is one.
#: `valid` is boolean, or says how many times each row counts.
head_loss = define(
    "head_loss(Tensor[] operands, Tensor target, Tensor? weight, Tensor valid, float[] tail, float smoothing, "
    "int[] widths, int classes, int rank, str group, bool compile, Tensor? receiver=None) -> (Tensor, Tensor)",
    _head_loss,
)


@torch.compiler.assume_constant_result
def _copy_arguments(size: int, rank: int, group: str) -> tuple[str, str]:
    return name_of(None), name_of(Axis("tp", size, rank, group))


def vocab_parallel_linear_cross_entropy(
    hidden: Tensor,
    head: Tensor,
    target: Tensor,
    vocab: VocabLayout,
    group: dist.ProcessGroup | None,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    compile: bool = False,
) -> Tensor:
    """`vocab_parallel_cross_entropy` of `F.linear(hidden, head, bias)`, without ever holding those logits.

    Args:
        hidden: `[..., features]`, equal on all ranks. Its gradient is summed over `group`, so it is equal too.
        head: this rank's rows, `[local width, features]`. `bias` and `weight` are its columns likewise.
        target: global ids `[...]`.
        logit_scale: multiplies the logits.
        soft_cap: then replaces them by `soft_cap * tanh(logits / soft_cap)`.
        reduction: `"mean"` or `"sum"`.
        compile: have Inductor fuse each chunk's elementwise work.
    """
    if reduction not in ("mean", "sum") or target.is_floating_point() or (weight is not None and weight.requires_grad):
        raise ValueError(
            "The fused loss takes hard labels, fixed class weights and reduction 'mean' or 'sum'. "
            "For anything else, pass the local logits to vocab_parallel_cross_entropy."
        )
    if head.ndim != 2 or hidden.shape[-1] != head.shape[1] or (bias is not None and bias.shape != head.shape[:1]):
        raise ValueError(
            f"hidden {tuple(hidden.shape)} needs a head of shape (local width, {hidden.shape[-1]}) and a bias of shape "
            f"(local width,), but got {tuple(head.shape)} and {None if bias is None else tuple(bias.shape)}."
        )
    axis = axis_of("tp", group)
    target, valid = loss.checked_arguments(
        hidden.shape[:-1], head.shape[0], target, vocab, axis, weight, mask, ignore_index, label_smoothing
    )
    if torch.is_autocast_enabled(hidden.device.type) and hidden.dtype != torch.float64:
        hidden, head = (tensor.to(torch.get_autocast_dtype(hidden.device.type)) for tensor in (hidden, head))
    require_native(hidden.dtype, hidden.device, "hidden")
    rows = hidden.reshape(target.numel(), hidden.shape[-1])
    operands = [copy(rows, *_copy_arguments(axis.size, axis.rank, axis.group)) if axis.size > 1 else rows, head]
    tail = [float(logit_scale)] if soft_cap is None else [logit_scale / soft_cap, float(soft_cap)]
    total, count = head_loss(
        operands if bias is None else [*operands, bias], target.reshape(-1), weight, valid.reshape(-1), tail,
        float(label_smoothing), list(vocab.widths), vocab.size, axis.rank, axis.group, compile,
    )  # fmt: skip
    return total if reduction == "sum" else loss.safe_mean(total, count)
