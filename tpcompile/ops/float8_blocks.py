"""Products with a frozen weight that has a scale for each block, as in DeepSeek's and Qwen's FP8 files.

Where the device has a product for such scales, activations and gradients are e4m3 with a scale for each row of a block.
Elsewhere the weight is widened for each product.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from tpcompile.compat.dispatch import scaled_mm, unsafe_view
from tpcompile.ops import float8
from tpcompile.ops.pairs import define
from tpcompile.tensors import coded, require_first_order

#: The side of the blocks that cuBLAS takes. It wants a multiple of four of them along each side of the weight.
_BLOCK, _TOGETHER = 128, 4


def has_product(shape: Sequence[Any], block: Sequence[int], device: torch.device) -> bool:
    """The CPU emulates it, so that it shows an H100's numbers."""
    if device.type == "cuda":
        version = tuple(map(int, str(torch.version.cuda).split(".")))
        if torch.cuda.get_device_capability(device) != (9, 0) or version < (12, 9):
            return False
    return tuple(block) == (_BLOCK, _BLOCK) and not any(size % (_BLOCK * _TOGETHER) for size in shape)


@torch.library.custom_op("tpcompile::from_float8", mutates_args=())
def _from_float8(codes: Tensor, scales: Tensor, block: list[int], dtype: torch.dtype) -> Tensor:
    return coded.widened(codes.reshape(-1), scales, codes.shape, block, dtype).view(codes.shape)


_from_float8.register_fake(lambda codes, scales, block, dtype: codes.new_empty(codes.shape, dtype=dtype))
#: The values of such a weight. `quantized_product` makes them for each product.
from_float8 = torch.ops.tpcompile.from_float8.default


@torch.library.custom_op("tpcompile::block_product", mutates_args=())
def _product(rows: Tensor, weight: Tensor, row_scales: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `rows @ weight.T`. It is an op of its own, because the kernel tells its scaling by the scales' strides."""
    if not rows.is_cuda or not len(rows):
        left = _from_float8(rows, row_scales, [1, _BLOCK], torch.float32) if len(rows) else rows.float()
        return (left @ _from_float8(weight, scales, [_BLOCK, _BLOCK], torch.float32).T).to(dtype)
    count, missing = len(rows), -len(rows) % _TOGETHER
    if missing:
        rows = F.pad(rows.view(torch.uint8), (0, 0, 0, missing)).view(rows.dtype)
        row_scales = F.pad(row_scales, (0, 0, 0, missing))
    operands = rows.contiguous(), weight.contiguous().T, row_scales.T.contiguous().T, scales.contiguous().T
    return scaled_mm(*operands, out_dtype=dtype)[:count]


_product.register_fake(lambda rows, weight, *rest: rows.new_empty(rows.shape[0], weight.shape[0], dtype=rest[-1]))
block_product = torch.ops.tpcompile.block_product.default


def _times(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    blocks = x.reshape(-1, x.shape[-1] // _BLOCK, _BLOCK)
    codes, row_scales = float8.cast_by_rows(blocks)
    result = _product(codes.flatten(1), weight.contiguous(), row_scales.squeeze(-1), scales.contiguous(), x.dtype)
    return unsafe_view(result, [*x.shape[:-1], weight.shape[0]])


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(weight, scales)
        return _times(x, weight, scales)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        weight, scales = ctx.saved_tensors
        return _times(grad, weight.T, scales.T), None, None


float8_block_linear = define("float8_block_linear(Tensor x, Tensor weight, Tensor scales) -> Tensor", _Linear.apply)
