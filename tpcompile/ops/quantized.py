"""4-bit weights as bytes, and products with them. bitsandbytes' kernels quantize and dequantize.

A weight is stored as `[rows, blocks, bytes]`. Each block's codes are followed by its fp32 scale, so a cut of the
first two dimensions keeps them together. Where a block runs on into the next row, the fewest rows that are whole blocks
count as one row with one entry.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcompile.distributed import named

_SCALE = torch.float32.itemsize
#: Ops with their other arguments, which lead from the bytes to a product's weight.
Steps = tuple[tuple[Any, tuple[Any, ...], dict[str, Any]], ...]


def stored_shape(rows: int, columns: int, block: int) -> tuple[int, int, int]:
    together, width = block // math.gcd(block, columns), block // 2 + _SCALE
    if together == 1:
        return rows, columns // block, width
    groups = 1 if rows % together else rows // together
    return groups, 1, -(-rows * columns // groups // block) * width


def packed(codes: Tensor, state: Any) -> Tensor:
    """Return the stored form of bitsandbytes' codes and `QuantState`. Quantized scales are widened, which is exact."""
    from bitsandbytes.functional import dequantize_blockwise

    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    scales, codes = scales.float().reshape(-1, 1), codes.reshape(-1).view(torch.uint8)
    codes = F.pad(codes, (0, len(scales) * state.blocksize // 2 - len(codes))).view(len(scales), -1)
    rows, columns = state.shape
    return torch.cat([codes, scales.view(torch.uint8)], 1).view(stored_shape(rows, columns, state.blocksize))


def _dense_shape(stored: Tensor, block: int) -> tuple[int, ...]:
    return *stored.shape[:-1], stored.shape[-1] // (block // 2 + _SCALE) * block


@torch.library.custom_op("tpcompile::dequantize", mutates_args=())
def _dequantize(stored: Tensor, kind: str, block: int, dtype: torch.dtype) -> Tensor:
    """Turn the bytes of the last dimension into their blocks' values."""
    if not stored.numel():
        return stored.new_empty(_dense_shape(stored, block), dtype=dtype)
    rows = stored.reshape(-1, block // 2 + _SCALE)
    codes, scales = (part.clone(memory_format=torch.contiguous_format) for part in rows.split(block // 2, 1))
    values = torch.ops.bitsandbytes.dequantize_4bit(
        codes.view(-1, 1), scales.view(-1).view(torch.float32), block, kind, (len(rows), block), dtype
    )
    return values.view(_dense_shape(stored, block))


_dequantize.register_fake(lambda stored, kind, block, dtype: stored.new_empty(_dense_shape(stored, block), dtype=dtype))
dequantize = torch.ops.tpcompile.dequantize.default


@torch.library.custom_op("tpcompile::quantized_product", mutates_args=())
def _product(rows: Tensor, stored: Tensor, steps: str, width: int, transposed: bool) -> Tensor:
    """Multiply by the weight that the named `Steps` make of `stored`. Backward makes it again."""
    weight = stored
    for op, args, kwargs in named(steps):
        weight = op(weight, *args, **kwargs)
    return (rows @ (weight.T if transposed else weight)).contiguous()


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, stored, steps, _, transposed = inputs
    ctx.options = steps, rows.shape[-1], not transposed
    ctx.save_for_backward(stored)


_product.register_fake(lambda rows, stored, steps, width, transposed: rows.new_empty(*rows.shape[:-1], width))
_product.register_autograd(
    lambda ctx, grad: (_product(grad, *ctx.saved_tensors, *ctx.options), *[None] * 4), setup_context=_keep
)
quantized_product = torch.ops.tpcompile.quantized_product.default
