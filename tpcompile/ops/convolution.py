"""A grouped convolution whose groups are a dimension, so that ranks can split those or the channels in each."""

from typing import Any

import torch
from torch import Tensor

from tpcompile.ops.pairs import define


def _convolution(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> Tensor:
    groups, no_padding = len(weight), [0] * len(stride)
    result = torch.convolution(
        x.flatten(1, 2), weight.flatten(0, 1), None, stride, padding, dilation, False, no_padding, groups
    )
    return result.unflatten(1, (groups, -1))


#: `[batch, groups, in, ...]` with `[groups, out, in, ...]` gives `[batch, groups, out, ...]`.
grouped_convolution = define(
    "convolution(Tensor input, Tensor weight, SymInt[] stride, SymInt[] padding, SymInt[] dilation) -> Tensor",
    _convolution,
)
