"""The head and its cross-entropy as one op, in chunks of rows, so that the whole logits never exist.

The loss is a scalar, so a chunk's gradients can be formed in forward, while its logits are there. That makes three
matrix products, as without fusion, or two with a frozen head. Backward only scales them. Rows that count
come first, and the others get no product.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from tpcompile.compat.autograd import retains_graph
from tpcompile.compat.dispatch import tree_map_only
from tpcompile.compat.dynamo import mark_dynamic, with_own_code
from tpcompile.distributed import Axis, VocabLayout, collectives, name_of
from tpcompile.distributed.mesh import axis_of, require_native
from tpcompile.ops import counting, loss
from tpcompile.ops.pairs import copy, define
from tpcompile.tensors import require_first_order

#: Probabilities over a large vocabulary underflow in fp16, so its chunk gradients are scaled up by this.
_FP16_HEADROOM = 2.0**12
#: The rows that get a product are a multiple of this, so that no kernel is compiled for a single one.
_ROW_MULTIPLE = 8
#: A chunk's target, the class weights, this rank's columns and the smoothing.
_Labels = tuple[Tensor, Tensor | None, loss.Columns, float]


def chunk_rows(device: torch.device) -> int:
    """Return a chunk's rows: enough for an efficient product, and the same on all ranks, whatever their widths."""
    return 256 if device.type == "cpu" else 2048


def sent_bytes(rows: int, device: torch.device) -> list[int]:
    """Return what a rank puts into each of the loss's all-gathers."""
    step = chunk_rows(device)
    return [loss.STATISTICS * torch.float64.itemsize * min(step, rows - start) for start in range(0, rows, step)]


def _finished(raw: Tensor, tail: Sequence[float], dtype: torch.dtype) -> tuple[Tensor, Tensor | float]:
    """Return the logits and their slope. `tail` is `(scale,)`, or `(inner, outer)` for `outer * tanh(inner * raw)`."""
    logits = raw.to(dtype) if tail[0] == 1 else raw.to(dtype) * tail[0]
    if len(tail) == 1:
        return logits, tail[0]
    capped = logits.tanh()
    return capped * tail[1], (1 - capped * capped) * (tail[0] * tail[1])


def _statistics(raw: Tensor, tail: Sequence[float], labels: _Labels, counts: Tensor) -> Tensor:
    return loss.row_statistics(_finished(raw, tail, loss.work_dtype(raw, labels[1]))[0], *labels, counts)


def _finish_chunk(
    raw: Tensor, tail: Sequence[float], labels: _Labels, counts: Tensor, statistics: Tensor, totals: Tensor,
    headroom: float | None,
) -> None:  # fmt: skip
    """Add the chunk's loss and normalizer to `totals`. With `headroom`, overwrite `raw` with its scaled gradient."""
    values, normalizers, lse, sums = loss.combine(statistics, counts)
    totals += torch.stack([values.sum(), normalizers.sum()])
    if headroom is not None:
        logits, slope = _finished(raw, tail, loss.work_dtype(raw, labels[1]))
        gradient = loss.logits_gradient(logits, *labels, lse, sums, counts * headroom) * slope
        raw.copy_(torch.where(counts[:, None], gradient, 0))


@functools.cache
def _compiled(function: Callable[..., Any], variant: Any) -> Callable[..., Any]:
    """Compile a function once for each variant, so that variants share no recompile limit."""
    compiled = torch.compile(with_own_code(function, function.__name__), fullgraph=True)

    def run(raw: Tensor, tail: Sequence[float], labels: _Labels, *rest: Any) -> Any:
        # Views would bring guards on their bases, and the last chunk has fewer rows.
        raw, labels, rest = tree_map_only(Tensor, lambda tensor: tensor.data, (raw, labels, rest))
        for tensor, dim in zip((raw, labels[0], *rest), (0, 0, 0, 2), strict=False):
            mark_dynamic(tensor, dim)
        return compiled(raw, tail, labels, *rest)

    return run


def _add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0) -> None:
    """Do `total += alpha * left @ right`, where `total` may be wider than the operands."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, alpha=alpha)
    elif left.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, alpha=alpha, out=total)
    elif left.dtype == torch.float16:
        total.addmm_(left.float(), right.float(), alpha=alpha)
    else:
        total.add_(left @ right, alpha=alpha)


def _width_multiple(device: torch.device) -> int:
    """Return what widths are padded to. cuBLAS runs its fast kernels only on multiples of 16 bytes."""
    return 1 if device.type == "cpu" else 8


def _panels(head: Tensor, padded: int) -> list[tuple[slice, Tensor]]:
    """Return the head as blocks of rows whose counts are aligned, each with its columns of the padded logits.

    Only the last few rows are copied to be padded, because a head may take gigabytes.
    """
    body = len(head) - len(head) % _width_multiple(head.device)
    panels = [(slice(0, body), head[:body])] if body else []
    if body < len(head):
        panels.append((slice(body, padded), F.pad(head[body:], (0, 0, 0, padded - len(head)))))
    return panels


def _blank_gradient(operand: Tensor, length: int) -> Tensor:
    return operand.new_zeros((length, *operand.shape[1:]), dtype=loss.work_dtype(operand))


def _hidden_gradient(hidden: Tensor, raw: Tensor, panels: list[tuple[slice, Tensor]], headroom: float) -> Tensor:
    gradient = _blank_gradient(hidden, len(raw))
    for own, panel in panels:
        _add_product(gradient, raw[:, own], panel, 1 / headroom)
    return gradient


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
    """Return the summed loss, its normalizer, and the sum's gradient for each needed operand, in fp32 at least.

    `operands` is `hidden, head, hidden, head, ...`, whose products are added, and last a bias if there is one.
    """
    axis, columns = Axis("tp", len(widths), rank, group), loss.columns_of(widths, classes, rank)
    first, pairs, width = operands[0], range(0, len(operands) - 1, 2), widths[rank]
    padded = width + -width % _width_multiple(first.device)
    gradients = {
        index: _blank_gradient(operand, padded if index - 1 in pairs else len(operand))
        for index, operand in enumerate(operands)
        if needed[index]
    }
    heads = {index: _panels(operands[index + 1].to(first.dtype), padded) for index in pairs}
    totals = first.new_zeros(2, dtype=loss.work_dtype(*operands, weight))
    weight = None if weight is None else F.pad(weight, (0, padded - width))
    statistics, finish_chunk = _statistics, _finish_chunk
    if compile:
        variant = (first.dtype, first.device, padded, columns, tuple(tail), smoothing, weight is None, axis.size)
        statistics, finish_chunk = _compiled(statistics, variant), _compiled(finish_chunk, variant)
    headroom = _FP16_HEADROOM if first.dtype == torch.float16 else 1.0
    step, order = chunk_rows(first.device), (~valid).argsort(stable=True)
    live, target, valid = len(order) - counting.ignored_rows(valid), target[order], valid[order]
    scratch = first.new_empty(min(step, len(first)), padded)
    for start in range(0, len(first), step):
        chunk = order[start : start + step]
        rows = chunk[: max(0, live + -live % _ROW_MULTIPLE - start)]
        if not len(rows):
            _exchanged(None, chunk, classes, axis)
            continue
        counts, raw = valid[start : start + len(rows)], scratch[: len(rows)]
        hiddens = {at: operands[at][rows].masked_fill_(~counts[:, None], 0).to(first.dtype) for at in pairs}
        for index in pairs:
            for own, panel in heads[index]:
                raw[:, own].addmm_(hiddens[index], panel.T, beta=int(index > 0))
        if len(operands) % 2:
            raw[:, :width] += operands[-1]
        labels = (target[start : start + len(rows)], weight, columns, smoothing)
        every_rank = _exchanged(statistics(raw, tail, labels, counts), chunk, classes, axis)
        finish_chunk(raw, tail, labels, counts, every_rank, totals, headroom if gradients else None)
        for index in pairs:
            if index in gradients:
                gradients[index].index_copy_(0, rows, _hidden_gradient(operands[index], raw, heads[index], headroom))
            for own, _ in heads[index] if index + 1 in gradients else ():
                _add_product(gradients[index + 1][own], raw[:, own].T, hiddens[index], 1 / headroom)
        if len(operands) % 2 and needed[-1]:
            bias = gradients[len(operands) - 1]
            bias.add_(raw[:, :width].sum(0, dtype=bias.dtype), alpha=1 / headroom)
    return [totals[0].clone(), totals[1].clone(), *(each[: len(operands[at])] for at, each in gradients.items())]


@_loss_and_gradients.register_fake
def _(operands: list[Tensor], needed: list[bool], target: Tensor, weight: Tensor | None, *rest: Any) -> list[Tensor]:
    totals = [operands[0].new_empty((), dtype=loss.work_dtype(*operands, weight)) for _ in range(2)]
    return totals + [_blank_gradient(t, t.shape[0]) for t, need in zip(operands, needed, strict=True) if need]


class _HeadLoss(Function):
    @staticmethod
    def forward(ctx: Any, needed: list[bool], options: tuple[Any, ...], *operands: Tensor) -> tuple[Tensor, Tensor]:
        total, count, *ctx.gradients = _loss_and_gradients(list(operands), needed, *options)
        ctx.needed, ctx.dtypes = needed, [operand.dtype for operand in operands]
        ctx.mark_non_differentiable(count)
        return total, count

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_count: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        if ctx.gradients is None:
            raise RuntimeError(
                "Trying to backward through the loss a second time. Pass retain_graph=True the first time."
            )
        if type(d_total) is not Tensor or retains_graph():
            scaled = iter([gradient * d_total for gradient in ctx.gradients])
        else:  # the head's gradient is as large as the head, so no second one is made
            scaled, ctx.gradients = iter([gradient.mul_(d_total) for gradient in ctx.gradients]), None
        grads = (next(scaled).to(dtype) if need else None for need, dtype in zip(ctx.needed, ctx.dtypes, strict=True))
        return None, None, *grads


def _head_loss(operands: list[Tensor], target: Tensor, weight: Tensor | None, valid: Tensor, *options: Any) -> Any:
    loss.check_labels(target, valid, classes=options[3])
    needed = [operand.requires_grad and torch.is_grad_enabled() for operand in operands]
    with torch.autocast(target.device.type, enabled=False):
        return _HeadLoss.apply(needed, (target, weight, valid, *options), *operands)


#: The summed loss and its normalizer. The hidden states' gradients are this rank's terms, so they come through `copy`.
head_loss = define(
    "head_loss(Tensor[] operands, Tensor target, Tensor? weight, Tensor valid, float[] tail, float smoothing, "
    "int[] widths, int classes, int rank, str group, bool compile) -> (Tensor, Tensor)",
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
