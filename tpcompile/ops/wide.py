"""Reading a weight that was gathered in a narrow dtype, with its gradient in a wide one.

Autograd casts each gradient to the dtype of its tensor. So the gradient goes to a *receiver* in the weight's place: a
tensor of the weight's shape and the wide dtype, which has no memory and whose values nothing reads.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tpcompile.ops.pairs import define
from tpcompile.tensors import require_first_order, with_backward


def receiver(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


def _wide_gradient(weight: Tensor, receiver: Tensor) -> Tensor:
    dtype = receiver.dtype
    return with_backward(lambda same, _: same.view_as(same), lambda grad: (None, grad.to(dtype)), weight, receiver)


#: The weight as it is. On a GPU, `widen_products` folds the cast of its gradient into the product.
wide_gradient = define("wide_gradient(Tensor weight, Tensor receiver) -> Tensor", _wide_gradient)


class _WideEmbedding(Function):
    """The rows, and the sums of their gradients, are in `dtype`."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, padding: int, by_frequency: bool, *others: Any) -> Tensor:
        dtype, receiver = others
        ctx.save_for_backward(ids)
        ctx.options, ctx.has_receiver = (table.shape[0], padding, by_frequency), receiver is not None
        ctx.dtype = (table if receiver is None else receiver).dtype
        return torch.embedding(table, ids).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        summed = torch.ops.aten.embedding_dense_backward(grad, *ctx.saved_tensors, *ctx.options).to(ctx.dtype)
        return (*[None] * 5, summed) if ctx.has_receiver else (summed, *[None] * 5)


wide_embedding = define(
    "wide_embedding(Tensor table, Tensor ids, int padding, bool by_frequency, ScalarType dtype, Tensor? receiver) "
    "-> Tensor",
    _WideEmbedding.apply,
)
