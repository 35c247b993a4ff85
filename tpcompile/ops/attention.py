"""Attention that keeps the choice of kernels which `sdpa_kernel` made around it, wherever a pass moves it."""

from typing import Any

import torch
from torch import Tensor

from tpcompile.compat.attention import with_backends
from tpcompile.ops.pairs import define


def _attention(*args: Any, backends: list[int], **options: Any) -> Tensor:
    with with_backends(backends):
        return torch.ops.aten.scaled_dot_product_attention.default(*args, **options)


#: It has the name and the arguments of ATen's op, so that passes treat both alike.
chosen_attention = define(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0., "
    "bool is_causal=False, *, float? scale=None, bool enable_gqa=False, int[] backends) -> Tensor",
    _attention,
)
