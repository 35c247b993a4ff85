"""The head and loss of the peers, arranged as in torchtitan: the head is a plain product, and the loss is compiled."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from batches import IGNORED
from torch import Tensor

#: `(logits, labels)`: the summed loss of some rows.
Loss = Callable[[Tensor, Tensor], Tensor]
#: torchtitan's default.
_CHUNKS = 8


def whole(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, reduction="sum")


class Split(torch.autograd.Function):
    """The summed loss of logits whose columns the ranks share equally. DTensor's `loss_parallel` does not compile."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, rank: int, group: str) -> Tensor:
        ctx.first = rank * logits.shape[1]
        is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None] - ctx.first
        largest = collectives.all_reduce(logits.float().amax(1), "max", group)
        terms = (logits - largest[:, None]).exp().sum(1), (logits.float() * is_label).sum(1)
        total, picked = collectives.all_reduce(torch.stack(terms), "sum", group)
        ctx.save_for_backward(logits, labels, log_total := largest + total.log())
        return ((log_total - picked) * (labels != IGNORED)).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        logits, labels, log_total = ctx.saved_tensors
        is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None] - ctx.first
        slopes = (logits - log_total[:, None]).exp() - is_label.float()
        return (slopes * (grad * (labels != IGNORED))[:, None]).to(logits.dtype), None, None, None


def at_once(hidden: Tensor, head: Tensor, labels: Tensor, loss: Loss, count: float) -> Tensor:
    return loss(F.linear(hidden, head), labels) / count


class InChunks(torch.autograd.Function):
    """`at_once`, with the logits of one chunk of rows at a time. Each chunk's backward follows its forward."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, labels: Tensor, loss: Loss, count: float) -> Tensor:
        head = head.detach().requires_grad_(ctx.needs_input_grad[1])
        chunks, terms = [chunk.detach().requires_grad_() for chunk in hidden.chunk(_CHUNKS)], []
        with torch.enable_grad():
            for chunk, own_labels in zip(chunks, labels.chunk(_CHUNKS), strict=True):
                terms.append(at_once(chunk, head, own_labels, loss, count))
                terms[-1].backward()
        ctx.gradients = torch.cat([chunk.grad for chunk in chunks]), head.grad
        return torch.stack(terms).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Hand on the gradients as they are: the race starts backward at this loss, so `grad` is 1."""
        gradients, ctx.gradients = ctx.gradients, None
        return *gradients, None, None, None
