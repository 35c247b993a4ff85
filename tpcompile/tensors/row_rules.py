"""Ops that move, cast or scale rows of split logits outside a graph, and where each leaves the cut dimension."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tpcompile.compat.dispatch import OpOverload

aten = torch.ops.aten
Shape = Sequence[int]


def _same(cut: int, before: Shape, after: Shape, *rest: Any) -> int | None:
    return cut


def _reshaped(cut: int, before: Shape, after: Shape, *rest: Any) -> int | None:
    place = before[cut], math.prod(before[cut + 1 :])
    return next((dim for dim, size in enumerate(after) if (size, math.prod(after[dim + 1 :])) == place), None)


def _sliced(cut: int, before: Shape, after: Shape, *rest: Any) -> int | None:
    return cut if before[cut] == after[cut] else None


def _selected(cut: int, before: Shape, after: Shape, dim: int, index: int) -> int | None:
    dim %= len(before)
    return None if dim == cut else cut - (dim < cut)


def _unselected(cut: int, before: Shape, after: Shape, sizes: Shape, dim: int, index: int) -> int | None:
    return cut + (dim % len(after) <= cut)


def _transposed(cut: int, before: Shape, after: Shape, first: int, second: int) -> int | None:
    first, second = first % len(before), second % len(before)
    return {first: second, second: first}.get(cut, cut)


def _permuted(cut: int, before: Shape, after: Shape, order: Sequence[int]) -> int | None:
    return [dim % len(before) for dim in order].index(cut)


RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.alias.default)
#: Their second argument is the result's shape.
SIZED = (aten.slice_backward.default, aten.select_backward.default)
#: (cut dim, shape, result's shape, *other arguments) -> the result's cut dim, or `None` if the op needs whole rows.
RULES: dict[OpOverload, Callable[..., int | None]] = {
    **dict.fromkeys(RESHAPES, _reshaped),
    **dict.fromkeys([aten._to_copy.default, aten.clone.default, aten.mul.Tensor, aten.div.Tensor], _same),
    **dict.fromkeys([aten.slice.Tensor, aten.slice_backward.default], _sliced),
    aten.select.int: _selected,
    aten.select_backward.default: _unselected,
    aten.transpose.int: _transposed,
    aten.permute.default: _permuted,
}
