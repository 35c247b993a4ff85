"""Grouped convolutions, their norms and their windows, in ops through which channels can stay split."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcompile.compat.dispatch import memory_format_of
from tpcompile.ops.convolution import grouped_convolution


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, transposed: bool,
    output_padding: Any, groups: int,
) -> Any:  # fmt: skip
    """Give the groups a dimension of their own. A depthwise convolution has a rule as it is."""
    if transposed or groups == 1 or len(weight) == x.shape[1] == groups or x.ndim != weight.ndim:
        return NotImplemented
    if x.shape[1] != groups * weight.shape[1] or len(weight) % groups:  # it must raise
        return NotImplemented
    result = grouped_convolution(
        x.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1)), stride, padding, dilation
    )
    return _affine(result.flatten(1, 2), None, bias)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    sizes = (-1, *[1] * (x.ndim - 2))
    x = x if weight is None else x * weight.reshape(sizes)
    return x if bias is None else x + bias.reshape(sizes)


def _fits(x: Tensor, *vectors: Tensor | None) -> bool:
    """Whether torch takes these operands. If not, its own op must raise."""
    given = [each for each in vectors if each is not None]
    dtypes = (x.dtype, torch.float32) if x.dtype.itemsize == 2 else (x.dtype,)
    is_alike = all(each.shape == x.shape[1:2] and each.dtype == given[0].dtype in dtypes for each in given)
    return bool(x.ndim > 1 and x.is_floating_point() and x.numel() != 0 and is_alike)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *_: Any
) -> Any:
    if not _fits(x, weight, bias) or x.shape[1] % groups:
        return NotImplemented
    grouped = _widened(x).unflatten(1, (groups, -1))
    result = _affine(_normalized(grouped, range(2, grouped.ndim), eps)[0].flatten(1, 2), weight, bias).to(x.dtype)
    return result.contiguous(memory_format=memory_format_of(x) if x.is_cpu else torch.contiguous_format)


def _normalized(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, the mean and the biased variance."""
    centered = x - (mean := x.mean(list(dims), keepdim=True))
    variance = (centered * centered).mean(list(dims), keepdim=True)
    return centered * (variance + eps).rsqrt(), mean, variance


def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, means: Tensor | None, variances: Tensor | None,
    training: bool, momentum: float, eps: float, *rest: Any,
) -> Any:  # fmt: skip
    """Spell out the writes to the running statistics, which every rank must make for all channels."""
    if not _fits(x, weight, bias, means, variances) or (means is None) != (variances is None):
        return NotImplemented
    if not training:  # torch's fake op keeps any strides, and its kernel does not
        if x.is_contiguous(memory_format=(layout := memory_format_of(x))):
            return NotImplemented
        return torch.batch_norm(
            x.contiguous(memory_format=layout), weight, bias, means, variances, False, 0, eps, *rest
        )
    result, mean, variance = _normalized(_widened(x), [0, *range(2, x.ndim)], eps)
    if means is not None and variances is not None:
        count = x.numel() // x.shape[1]
        for running, new in ((means, mean), (variances, variance * count / (count - 1))):
            running.copy_(running * (1 - momentum) + new.detach().flatten() * momentum)
    return _affine(result, weight, bias).to(x.dtype).contiguous(memory_format=memory_format_of(x))


def im2col(
    x: Tensor, size: Sequence[int], dilation: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> Any:
    if x.ndim not in (3, 4) or min(*size, *dilation, *stride) < 1 or min(padding) < 0:  # it must raise
        return NotImplemented
    windows = F.pad(x, [padding[1], padding[1], padding[0], padding[0]])
    for dim, length, gap, step in zip((x.ndim - 2, x.ndim - 1), size, dilation, stride, strict=True):
        windows = windows.unfold(dim, gap * (length - 1) + 1, step)[..., ::gap]
    return windows.flatten(-4, -3).movedim(-3, -1).flatten(-4, -2).clone(memory_format=torch.contiguous_format)
