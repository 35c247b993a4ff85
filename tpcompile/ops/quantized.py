"""4-bit weights as bytes, and products with them. bitsandbytes' kernels quantize and dequantize.

Codes and their scales share the last dimension, so a cut of any other keeps them together. A stack of experts has one
more dimension in front. There are two forms:

- *Wide* is `[rows, blocks, bytes]`: each block's codes, and its fp32 scale. Where a block runs on into the next row,
  the fewest rows that are whole blocks count as one row with one entry.
- *Small* is `[rows / 8, strips, bytes]`, for double quantization. A *brick* is a strip of 8 rows. It holds
  its codes, a byte for each block's scale, and a header of 4-byte numbers: the second-level scales of those rows, their
  offset, and how many blocks after the start of the first such scale's group the brick begins.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.node import map_aggregate

from tpcompile.distributed import named
from tpcompile.ops.grouped import grouped_product

_SCALE = torch.float32.itemsize
#: The blocks under one second-level scale.
GROUP = 256
#: A brick's rows, and the strips of a row. tp's usual cuts fall on bricks: multiples of 8 rows, and eighths of a row.
_ROWS, _STRIPS = 8, 8


@dataclass(frozen=True)
class Earlier:
    """Among a step's arguments: what is stored, and then the steps' results, by their numbers."""

    number: int


#: Ops with their arguments, which lead from the bytes to a product's weight.
Steps = tuple[tuple[Any, tuple[Any, ...], dict[str, Any]], ...]


class _Brick(NamedTuple):
    #: The blocks in one of its rows, and the second-level scales in its header.
    blocks: int
    groups: int

    def sizes(self, block: int) -> list[int]:
        """Return the bytes of its codes, of its scales and of its header."""
        return [_ROWS * self.blocks * block // 2, _ROWS * self.blocks, (self.groups + 2) * _SCALE]


def _brick(row_blocks: int) -> _Brick:
    latest_start = GROUP - math.gcd(GROUP, _ROWS * row_blocks)
    return _Brick(
        1 if row_blocks % _STRIPS else row_blocks // _STRIPS, -(-(latest_start + _ROWS * row_blocks) // GROUP)
    )


def stored_shape(shape: Sequence[int], block: int, small_scales: bool = False) -> tuple[int, ...]:
    """Return the shape of a weight's bytes. With `small_scales` it is small, if bricks fit it and are smaller."""
    (*experts, rows, columns), width = shape, block // 2 + _SCALE
    if (together := block // math.gcd(block, columns)) > 1:
        groups = 1 if rows % together else rows // together
        return *experts, groups, 1, -(-rows * columns // groups // block) * width
    brick = _brick(columns // block)
    if small_scales and not rows % _ROWS and (size := sum(brick.sizes(block))) < _ROWS * brick.blocks * width:
        return *experts, rows // _ROWS, columns // block // brick.blocks, size
    return *experts, rows, columns // block, width


@functools.cache
def _scale_values(device: torch.device) -> Tensor:
    """Return what each of a scale's 256 codes stands for."""
    from bitsandbytes.functional import create_dynamic_map

    with torch.device("cpu"):
        return create_dynamic_map().to(device)


def fits_bricks(group: int, scale_values: Tensor) -> bool:
    """Whether bricks can hold scales that are quantized with this block size and map. A file brings its own."""
    return group == GROUP and torch.equal(scale_values.cpu(), _scale_values(torch.device("cpu")))


def has_small_scales(state: Any) -> bool:
    return state.nested and fits_bricks(state.state2.blocksize, state.state2.code)


def packed(codes: Tensor, state: Any) -> Tensor:
    """Return the stored form of bitsandbytes' codes and `QuantState`. Either form gives exactly its values."""
    from bitsandbytes.functional import dequantize_blockwise

    codes, shape = codes.reshape(-1).view(torch.uint8), stored_shape(state.shape, state.blocksize, state.nested)
    if shape != (wide := stored_shape(state.shape, state.blocksize)) and has_small_scales(state):
        return _in_bricks(codes, state).view(shape)
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    scales = scales.float().reshape(-1, 1)
    codes = F.pad(codes, (0, len(scales) * state.blocksize // 2 - len(codes))).view(len(scales), -1)
    return torch.cat([codes, scales.view(torch.uint8)], 1).view(wide)


def _by_rows(part: Tensor) -> Tensor:
    """View the bricks' codes or scales in the weight's order: `[..., 8 rows, strips, bytes]`."""
    return part.unflatten(-1, (_ROWS, -1)).transpose(-3, -2)


def _in_bricks(codes: Tensor, state: Any) -> Tensor:
    row_blocks, second = state.shape[-1] // state.blocksize, state.state2.absmax.float()
    brick, count = _brick(row_blocks), functools.partial(torch.arange, dtype=torch.int32, device=codes.device)
    firsts, sizes = count(0, state.absmax.numel(), _ROWS * row_blocks)[:, None, None], brick.sizes(state.blocksize)
    stored = codes.new_empty(len(firsts), row_blocks // brick.blocks, sum(sizes))
    *parts, header = stored.split(sizes, -1)
    for part, values in zip(map(_by_rows, parts), (codes, state.absmax), strict=True):
        part.copy_(values.view(part.shape))
    header.view(torch.float32)[..., :-2] = F.pad(second, (0, brick.groups))[firsts // GROUP + count(brick.groups)]
    header.view(torch.float32)[..., -2] = state.offset
    header.view(torch.int32)[..., -1] = firsts[..., 0] % GROUP + count(0, row_blocks, brick.blocks)
    return stored


@functools.cache
def _places(row_blocks: int, device: torch.device) -> Tensor:
    """Return how far each of a brick's blocks lies from its first in the weight, as `[8 rows, 1, blocks]`."""
    places = torch.arange(_ROWS * row_blocks, device=device).view(_ROWS, 1, row_blocks)
    return places[..., : _brick(row_blocks).blocks]


def _from_bricks(stored: Tensor, block: int, row_blocks: int) -> tuple[Tensor, Tensor]:
    """Return the codes and the fp32 scales in the weight's order. They are rounded as in bitsandbytes."""
    codes, small, header = stored.split(_brick(row_blocks).sizes(block), -1)
    header = header.clone(memory_format=torch.contiguous_format).unsqueeze(-3).view(torch.float32)
    groups = (header.view(torch.int32)[..., -1:] + _places(row_blocks, stored.device)).floor_divide_(GROUP)
    scales = header.expand(*groups.shape[:-1], -1).gather(-1, groups)
    small = _by_rows(small).to(torch.int32, memory_format=torch.contiguous_format)
    scales *= _scale_values(stored.device).index_select(0, small.view(-1)).view(small.shape)
    return _by_rows(codes).clone(memory_format=torch.contiguous_format), scales.add_(header[..., -2:-1])


def _dense_shape(stored: Tensor, block: int, row_blocks: int) -> tuple[int, ...]:
    if row_blocks:
        return *stored.shape[:-2], _ROWS, stored.shape[-2], _brick(row_blocks).blocks * block
    return *stored.shape[:-1], stored.shape[-1] // (block // 2 + _SCALE) * block


@torch.library.custom_op("tpcompile::dequantize", mutates_args=())
def _dequantize(stored: Tensor, kind: str, block: int, dtype: torch.dtype, row_blocks: int) -> Tensor:
    """Turn the bytes of the last dimension into their blocks' values. Bricks give `[..., 8 rows, strips, values]`.

    `row_blocks` is the number of blocks in a whole row of a weight in bricks, and 0 for a wide one.
    """
    shape = _dense_shape(stored, block, row_blocks)
    if not stored.numel():
        return stored.new_empty(shape, dtype=dtype)
    if row_blocks:
        codes, scales = _from_bricks(stored, block, row_blocks)
    else:
        parts = stored.reshape(-1, block // 2 + _SCALE).split(block // 2, 1)
        codes, scales = (part.clone(memory_format=torch.contiguous_format) for part in parts)
    scales = scales.view(-1).view(torch.float32)
    values = torch.ops.bitsandbytes.dequantize_4bit(codes.view(-1, 1), scales, block, kind, (len(scales), block), dtype)
    return values.view(shape)


@_dequantize.register_fake
def _(stored: Tensor, kind: str, block: int, dtype: torch.dtype, row_blocks: int) -> Tensor:
    return stored.new_empty(_dense_shape(stored, block, row_blocks), dtype=dtype)


dequantize = torch.ops.tpcompile.dequantize.default


def _weight(stored: list[Tensor], steps: Steps) -> Tensor:
    values = list(stored)
    for step in steps:
        op, args, kwargs = map_aggregate(step, lambda arg: values[arg.number] if isinstance(arg, Earlier) else arg)
        values.append(op(*args, **kwargs))
    return values[-1]


@torch.library.custom_op("tpcompile::quantized_product", mutates_args=())
def _product(
    rows: Tensor, stored: Tensor, steps: str, width: int, transposed: bool, offsets: Tensor | None,
    scales: Tensor | None,
) -> Tensor:  # fmt: skip
    """Multiply by the weight that the named `Steps` make of `stored` and any `scales`. Backward makes it again.

    With `offsets` the weight is a stack, and this is a `grouped_product`.
    """
    weight = _weight([stored] if scales is None else [stored, scales], named(steps))
    weight = weight.mT if transposed else weight
    return (rows @ weight if offsets is None else grouped_product(rows, weight, offsets)).contiguous()


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, stored, steps, _, transposed, offsets, scales = inputs
    ctx.options = steps, rows.shape[-1], not transposed
    ctx.save_for_backward(stored, offsets, scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    stored, *others = ctx.saved_tensors
    return _product(grad, stored, *ctx.options, *others), *[None] * 6


_product.register_fake(lambda rows, stored, steps, width, *others: rows.new_empty(*rows.shape[:-1], width))
_product.register_autograd(_backward, setup_context=_keep)
quantized_product = torch.ops.tpcompile.quantized_product.default
