"""A lookup in a table that was gathered in a narrow dtype."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tpcompile.ops.pairs import define
from tpcompile.tensors import require_first_order


class _WideEmbedding(Function):
    """The rows, and the sums of their gradients, are in `dtype`."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, padding: int, by_frequency: bool, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.options, ctx.dtype = (table.shape[0], padding, by_frequency), table.dtype
        return torch.embedding(table, ids).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        summed = torch.ops.aten.embedding_dense_backward(grad, *ctx.saved_tensors, *ctx.options)
        return summed.to(ctx.dtype), None, None, None, None


wide_embedding = define(
    "wide_embedding(Tensor table, Tensor ids, int padding, bool by_frequency, ScalarType dtype) -> Tensor",
    _WideEmbedding.apply,
)
