"""The stored forms of 4-bit weights against bitsandbytes' own values."""

import math

import pytest
import torch

from tpcompile.ops.quantized import dequantize, packed, stored_shape

bnb = pytest.importorskip("bitsandbytes.functional")


def _quantized(shape, block=64, kind="nf4", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator) * torch.rand(*shape[:-1], 1, generator=generator)
    return bnb.quantize_4bit(weight.to(dtype), blocksize=block, compress_statistics=True, quant_type=kind)


@pytest.mark.parametrize(
    ("shape", "block", "kind", "dtype"),
    [
        ((8, 64), 64, "nf4", torch.float32),
        ((24, 8192), 64, "nf4", torch.bfloat16),
        ((16, 28_672), 64, "nf4", torch.float32),
        ((200, 576), 64, "fp4", torch.float32),
        ((72, 5120), 128, "nf4", torch.float16),
        ((3, 40, 768), 64, "nf4", torch.float32),
    ],
)
def test_bricks_give_bitsandbytes_values_bit_for_bit_and_each_by_itself(shape, block, kind, dtype):
    codes, state = _quantized(shape, block, kind, dtype)
    stored, expected, options = packed(codes, state), bnb.dequantize_4bit(codes, state), (kind, block, dtype)
    assert stored.numel() < math.prod(stored_shape(shape, block))
    values = dequantize(stored, *options, shape[-1] // block)
    assert torch.equal(values.view(shape), expected)
    assert torch.equal(dequantize(stored[..., -1:, -1:, :], *options, shape[-1] // block), values[..., -1:, :, -1:, :])


@pytest.mark.parametrize("columns", [4096, 8192, 14_336, 28_672])
def test_usual_shapes_take_a_byte_for_a_scale_and_little_more_and_are_cut_eight_ways(columns):
    rows, strips, size = stored_shape((4096, columns), 64, small_scales=True)
    assert strips == 8 and rows * strips * size < 33.3 * 4096 * columns / 64


@pytest.mark.parametrize("shape", [(12, 128), (16, 96), (8, 11_008)])
def test_shape_that_bricks_do_not_fit_or_shrink_stays_wide(shape):
    codes, state = _quantized(shape)
    assert (stored := packed(codes, state)).shape == stored_shape(shape, 64)
    assert torch.equal(dequantize(stored, "nf4", 64, torch.float32, 0).view(shape), bnb.dequantize_4bit(codes, state))


def test_scales_under_another_map_stay_wide():
    codes, state = _quantized((8, 128))
    state.state2.code = state.state2.code * 1.01
    values = dequantize(packed(codes, state), "nf4", 64, torch.float32, 0)
    assert torch.equal(values.view(8, 128), bnb.dequantize_4bit(codes, state))
