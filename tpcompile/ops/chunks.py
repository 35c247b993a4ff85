"""A rank's rows of a head, multiplied with hidden states chunk by chunk. Rows that do not count get no product."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcompile.compat.dispatch import tree_map_only
from tpcompile.compat.dynamo import mark_dynamic, with_own_code
from tpcompile.ops import counting, loss

#: The rows that get a product are a multiple of this, so that no kernel is compiled for a single one.
_ROW_MULTIPLE = 8
#: In tiles of rows and columns a GPU's thread loads a row's own numbers once, and not for every logit.
_TILED: dict[str, Any] = {"triton.prefer_nd_tiling": True}
#: A chunk's target, the class weights, this rank's columns and the smoothing.
Labels = tuple[Tensor, Tensor | None, loss.Columns, float]


def chunk_rows(device: torch.device) -> int:
    """Return a chunk's rows: enough for an efficient product, and the same on all ranks, whatever their widths."""
    return 256 if device.type == "cpu" else 2048


def finished(raw: Tensor, tail: Sequence[float], dtype: torch.dtype) -> tuple[Tensor, Tensor | float]:
    """Return the logits and their slope. `tail` is `(scale,)`, or `(inner, outer)` for `outer * tanh(inner * raw)`."""
    logits = raw.to(dtype) if tail[0] == 1 else raw.to(dtype) * tail[0]
    if len(tail) == 1:
        return logits, tail[0]
    capped = logits.tanh()
    return capped * tail[1], (1 - capped * capped) * (tail[0] * tail[1])


@functools.cache
def compiled(
    function: Callable[..., Any], variant: Any, row_dims: Sequence[int | None] = (0, None, 0, 0)
) -> Callable[..., Any]:
    """Compile a function once for each variant, so that variants share no recompile limit.

    `row_dims` has the dimension of rows of its first arguments. The default is for logits, tail, labels and one more.
    """
    kernel = torch.compile(with_own_code(function, function.__name__), fullgraph=True, options=_TILED)

    def run(*arguments: Any) -> Any:
        # Views would bring guards on their bases, and the last chunk has fewer rows.
        arguments = tree_map_only(Tensor, lambda tensor: tensor.data, arguments)
        for argument, dim in zip(arguments, row_dims, strict=False):
            if dim is not None:
                mark_dynamic(argument[0] if isinstance(argument, tuple) else argument, dim)
        return kernel(*arguments)

    return run


def _add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float, is_first: bool) -> None:
    """Do `total += alpha * left @ right`, where `total` may be wider than the operands. The first term overwrites."""
    beta = int(not is_first)
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta, alpha=alpha)
    elif left.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, alpha=alpha, out=total)
    elif left.dtype == torch.float16:
        total.addmm_(left.float(), right.float(), beta=beta, alpha=alpha)
    else:
        (total.zero_() if is_first else total).add_(left @ right, alpha=alpha)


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


def blank_gradient(operand: Tensor, length: int) -> Tensor:
    return operand.new_empty((length, *operand.shape[1:]), dtype=loss.work_dtype(operand))


class Head:
    """`operands` is `hidden, head, hidden, head, ...`, whose products are added, and last a bias if there is one."""

    def __init__(self, operands: list[Tensor], needed: Sequence[bool], valid: Tensor) -> None:
        self.operands, self.valid, self.pairs = operands, valid, range(0, len(operands) - 1, 2)
        first, self.width = operands[0], len(operands[1])
        self.padded = self.width + -self.width % _width_multiple(first.device)
        self.totals = {
            index: blank_gradient(operand, self.padded if index - 1 in self.pairs else len(operand))
            for index, operand in enumerate(operands)
            if needed[index]
        }
        #: The heads' gradients are as large as the heads, so their first products write them in place of zeros.
        self.unwritten = {index for index in self.totals if index - 1 in self.pairs}
        for index in self.totals.keys() - self.unwritten:
            self.totals[index].zero_()
        self.panels = {index: _panels(operands[index + 1].to(first.dtype), self.padded) for index in self.pairs}
        self.scratch = first.new_empty(min(chunk_rows(first.device), len(first)), self.padded)
        self.hiddens: dict[int, Tensor] = {}

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Give the indices of each chunk's rows, and of its first ones, among which are all that count."""
        step, order = chunk_rows(self.valid.device), (~self.valid).argsort(stable=True)
        live = len(order) - counting.ignored_rows(self.valid)
        for start in range(0, len(order), step):
            chunk = order[start : start + step]
            yield chunk, chunk[: max(0, live + -live % _ROW_MULTIPLE - start)]

    def logits(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Return these rows' padded logits, in memory that the next call uses again."""
        raw = self.scratch[: len(rows)]
        for index in self.pairs:
            self.hiddens[index] = self.operands[index][rows].masked_fill_(~counts[:, None], 0).to(raw.dtype)
            for own, panel in self.panels[index]:
                raw[:, own].addmm_(self.hiddens[index], panel.T, beta=int(index > 0))
        if len(self.operands) % 2:
            raw[:, : self.width] += self.operands[-1]
        return raw

    def add_gradients(self, rows: Tensor, d_logits: Tensor, scale: float = 1.0) -> None:
        """Take the gradient of the last `logits` on to the operands."""
        for index in self.pairs:
            if index in self.totals and self.panels[index]:
                d_hidden = blank_gradient(self.operands[index], len(rows))
                for own, panel in self.panels[index]:
                    _add_product(d_hidden, d_logits[:, own], panel, scale, is_first=not own.start)
                self.totals[index].index_copy_(0, rows, d_hidden)
            for own, _ in self.panels[index] if index + 1 in self.totals else ():
                total, is_first = self.totals[index + 1][own], index + 1 in self.unwritten
                _add_product(total, d_logits[:, own].T, self.hiddens[index], scale, is_first)
        self.unwritten.clear()
        if len(self.operands) % 2 and (bias := self.totals.get(len(self.operands) - 1)) is not None:
            bias.add_(d_logits[:, : self.width].sum(0, dtype=bias.dtype), alpha=scale)

    def gradients(self) -> list[Tensor]:
        """Return those of the needed operands, in fp32 at least."""
        for index in self.unwritten:  # no row counts
            self.totals[index].zero_()
        return [total[: len(self.operands[index])] for index, total in self.totals.items()]
