"""Products in 8 bits, with dynamic scales. A linear follows torchao's tensorwise recipe.

Activations and weights are e4m3, and gradients e5m2. A weight comes as its codes and its scale, so its gradient goes to
a `wide.receiver`. Inductor traces through these ops, and fuses the maxima and casts into the kernels around them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile.compat.dispatch import scaled_grouped_mm, scaled_mm, unsafe_view
from tpcompile.ops import grouped
from tpcompile.ops.pairs import define
from tpcompile.tensors import require_first_order
from tpcompile.tensors.coded import CODE

_GRADIENT = torch.float8_e5m2
#: The kernels take a weight's two sides, and so the tokens of its gradient, in multiples of this.
GRAIN = 16
#: A smaller maximum counts as this, so that a tensor of zeros has a finite scale.
_TINY = 1e-12


def factor_for(largest: Tensor, dtype: torch.dtype = CODE) -> Tensor:
    """Return what brings `largest` to the top of the dtype's range. In fp32, Inductor would divide less exactly."""
    return (torch.finfo(dtype).max / largest.double().clamp(min=_TINY)).float()


def _factor(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows' maxima come first, which lets Inductor take them in the kernel that makes the rows."""
    largest = values.new_zeros(()) if statically_known_true(values.numel() == 0) else values.abs().amax(-1).amax()
    return factor_for(largest, dtype)


def _codes(values: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    most = torch.finfo(dtype).max
    return (values.float() * factor).clamp(-most, most).to(dtype)


def cast_by_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return codes in e4m3, and a scale for each run along the last dimension."""
    factors = factor_for(values.abs().amax(-1, keepdim=True))
    return _codes(values, factors, CODE), factors.reciprocal()


def _rows(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1])


def _written(values: Tensor) -> Tensor:
    """Return contiguous values that Inductor writes once. It would make cheap ones again for each reader."""
    return (values := values.contiguous()).as_strided(values.shape, values.stride())


def _in_grains(matrix: Tensor, pads_rows: bool) -> Tensor:
    """Return a contiguous matrix, with zeros added to its columns and perhaps its rows."""
    rows, columns = ((size + GRAIN - 1) // GRAIN * GRAIN - size for size in matrix.shape)
    padding = (0, columns, 0, rows if pads_rows else 0)
    if not all(statically_known_true(each == 0) for each in padding):
        matrix = F.pad(matrix.view(torch.uint8), padding).view(matrix.dtype)
    return matrix if matrix.is_contiguous() else _written(matrix)


def _product(left: Tensor, right: Tensor, scales: Sequence[Tensor], dtype: torch.dtype, is_fast: bool) -> Tensor:
    """Return `left @ right.T`. The kernel takes no other layout, so any other operand is copied."""
    if statically_known_true(left.numel() == 0):
        return left.new_zeros(left.shape[0], right.shape[0], dtype=dtype)
    operands = _in_grains(left, False), _in_grains(right, True).T
    result = scaled_mm(*operands, scales[0].reshape(()), scales[1].reshape(()), out_dtype=dtype, use_fast_accum=is_fast)
    return result[:, : right.shape[0]].contiguous()


def _one(factors: Tensor) -> Tensor:
    """Return the factor that `float8_factor` has given to every row."""
    return factors[(0,) * factors.ndim] if not statically_known_true(factors.numel() == 0) else factors.new_ones(())


class _Linear(Function):
    """A weight may have a scale for each of its rows. Those multiply the result, and in backward its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, factors: Tensor, weight: Tensor, scales: Tensor, *rest: Any) -> Any:
        receiver, casts_again = rest
        ctx.dtype, ctx.shape, ctx.casts_again = x.dtype, x.shape, casts_again
        ctx.wide = None if receiver is None else receiver.dtype
        factor, scale, by_rows = _one(factors), scales, None
        if scales.numel() > 1:
            by_rows = scales.view(-1) / (scale := scales.amax().clamp(min=_TINY))
        saved = None if receiver is None else x if casts_again else codes
        ctx.save_for_backward(saved, factor, weight, scale, by_rows)
        result = _product(_written(_rows(codes)), weight, (factor.reciprocal(), scale), x.dtype, True)
        result = result if by_rows is None else (result * by_rows).to(x.dtype)
        return unsafe_view(result, [*x.shape[:-1], len(weight)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        x, x_factor, weight, scale, by_rows = ctx.saved_tensors
        grad = _rows(grad if by_rows is None else grad * by_rows)
        factor, d_x, d_weight = _factor(grad, _GRADIENT), None, None
        codes = _codes(grad, factor, _GRADIENT)
        if ctx.needs_input_grad[0]:
            d_x = _product(codes, weight.T, (factor.reciprocal(), scale), ctx.dtype, False).view(ctx.shape)
        if x is not None:
            x = _codes(_rows(x), x_factor, CODE) if ctx.casts_again else _rows(x)
            scales = factor.reciprocal(), x_factor.reciprocal()
            if weight.stride(0) == 1:  # in the weight's own strides, so that autograd need not copy it
                d_weight = _product(x.T, codes.T, scales[::-1], ctx.wide, False).T
            else:
                d_weight = _product(codes.T, x.T, scales, ctx.wide, False)
        return d_x, None, None, None, None, d_weight, None


#: One factor for the whole tensor, repeated for each row, so that a block's tiles can each take their own. The kernel
#: that finds it also writes `x`, which is less for the cast to read than what `x` is made of.
float8_factor = define(
    "float8_factor(Tensor x) -> Tensor", lambda x: _factor(_written(x.detach()), CODE).expand(*x.shape[:-1], 1)
)
to_float8 = define(
    "to_float8(Tensor x, Tensor factors) -> Tensor",
    lambda x, factors: _codes(x.detach(), _one(factors), CODE),
)
#: `x` takes the gradient of its `codes`. With `casts_again`, backward is given `x` and not the codes.
float8_linear = define(
    "float8_linear(Tensor x, Tensor codes, Tensor factors, Tensor weight, Tensor scales, Tensor? receiver, "
    "bool casts_again) -> Tensor",
    _Linear.apply,
)


def _by_experts(rows: Tensor, stack: Tensor, scale: Tensor, offsets: Tensor) -> Tensor:
    """Return `grouped_product` of a stack's codes. The kernel takes only e4m3, with a scale for each row."""
    codes, scales = cast_by_rows(rows)
    if not (rows.is_cuda and rows.shape[0] > 0):
        wide = torch.promote_types(rows.dtype, torch.float32)
        unscaled = grouped.looped_product(codes.to(wide), stack.to(wide), offsets)
        return (unscaled * scales * scale.view(())).to(rows.dtype)
    columns = scale.view(1, 1).repeat(stack.shape[0], stack.shape[2])
    operands = codes.contiguous(), stack.mT.contiguous().mT, scales.view(-1), columns
    result = scaled_grouped_mm(*operands, offsets.int(), out_dtype=torch.bfloat16, use_fast_accum=True)
    return torch.where(grouped.covered(rows, offsets), result, 0).to(rows.dtype)


class _Grouped(Function):
    """The stack's gradient stays in the rows' dtype: in 8 bits each expert's rows would have to be padded."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, stack: Tensor, offsets: Tensor, scale: Tensor, receiver: Tensor | None) -> Any:
        ctx.wide = None if receiver is None else receiver.dtype
        ctx.save_for_backward(None if receiver is None else rows, stack, offsets, scale)
        return _by_experts(rows, stack, scale, offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        rows, stack, offsets, scale = ctx.saved_tensors
        d_rows = _by_experts(grad, stack.mT, scale, offsets) if ctx.needs_input_grad[0] else None
        d_stack = None if rows is None else grouped.stack_gradient(rows, grad, offsets, stack.stride(2) != 1)
        return d_rows, None, None, None, None if d_stack is None else d_stack.to(ctx.wide)


float8_grouped = define(
    "float8_grouped(Tensor rows, Tensor stack, Tensor offsets, Tensor scale, Tensor? receiver) -> Tensor",
    _Grouped.apply,
)
