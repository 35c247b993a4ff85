"""Attention's kernels, and the state that `sdpa_kernel` sets."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention as _flex_op
from torch.nn import attention
from torch.nn.attention import flex_attention

FLASH = torch.ops.aten._flash_attention_forward
#: The GPU's kernels behind `scaled_dot_product_attention`.
FUSED = [getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention") for name in ("flash", "efficient", "cudnn")]
CPU_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
CPU_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def flex(
    query: Tensor, key: Tensor, value: Tensor, tables: list[Any], tile: int, is_visible: Callable[..., Tensor],
    captured: tuple[Tensor, ...], scale: float,
) -> Tensor:  # fmt: skip
    """Flex attention under AOTAutograd, where no Dynamo lifts what a mask has captured. `is_visible` is given that."""
    fields: list[Any] = [(query.shape[2], key.shape[2]), *tables, (tile, tile), is_visible]
    mask = flex_attention.BlockMask(*fields)
    # The kernel for decoding, which a short query would get, takes fewer shapes.
    options: Any = flex_attention._apply_kernel_options(query, key, value, False, {"BACKEND": "TRITON"})
    return _flex_op(query, key, value, flex_attention._identity, mask.as_tuple(), scale, options, (), captured)[0]


def backends() -> list[int]:
    """Return the kernels that attention may use now, the preferred first."""
    allowed = {int(each) for each in attention._cur_sdpa_kernel_backends()}
    return [each for each in torch._C._get_sdp_priority_order() if each in allowed]


def with_backends(chosen: list[int]) -> contextlib.AbstractContextManager[object]:
    return attention.sdpa_kernel(list(map(attention.SDPBackend, chosen)), set_priority=True)


def restore(earlier: list[int]) -> None:
    if backends() != earlier:
        attention._sdpa_kernel(list(map(attention.SDPBackend, earlier)), set_priority=True)
