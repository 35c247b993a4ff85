"""Small arrays that label a value's elements, and follow it through reshapes, slices and transposes.

The matcher marks elements with feature ids and with positions in a weight; the rewrite marks them with their owners.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sympy

from tpcompile.passes.ir.facts import Size
from tpcompile.passes.ir.graph import concrete

Labels = tuple[Hashable | None, ...]


@functools.lru_cache(maxsize=4096)
def _whole_ratio(top: sympy.Expr, bottom: sympy.Expr) -> bool:
    return bool(sympy.cancel(top / bottom).is_integer)


def divides(bottom: Size, top: Size) -> bool:
    """Whether `bottom` divides `top` for every value of their symbols."""
    if isinstance(top, int) and isinstance(bottom, int):
        return bottom != 0 and top % bottom == 0
    return _whole_ratio(*(sympy.Integer(size) if isinstance(size, int) else size.node.expr for size in (top, bottom)))


def same(first: Size, second: Size) -> bool:
    return first is second or concrete(first - second) == 0


def same_shape(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def _plain(size: Size) -> Size:
    return size if (number := concrete(size)) is None else number


class _Digit(NamedTuple):
    """Element `i` of the flattened value has the digit `i // stride % base`."""

    stride: Size
    base: int


@dataclass(frozen=True)
class Marks:
    """`array` is `[channels, n0, n1, ...]`. Index `i` of dimension `d` has the mark at `i // inner[d] % nd`.

    So a dimension is `outer × n × inner`, and only `n` has to be a number: `batch × heads` works with any batch.
    Where `n` is 1, the marks do not vary.
    """

    array: np.ndarray
    inner: tuple[Size, ...]
    shape: tuple[Size, ...]

    @classmethod
    def along(cls, dim: int, rows: np.ndarray, shape: Sequence[Size]) -> Marks:
        """Lay `rows`, which is `[channels, size]`, along one dimension."""
        counts = [rows.shape[1] if index == dim else 1 for index in range(len(shape))]
        return cls(rows.reshape(len(rows), *counts), (1,) * len(shape), tuple(shape))

    @property
    def dims(self) -> list[int]:
        """The dimensions along which the marks vary."""
        return [dim for dim, count in enumerate(self.array.shape[1:]) if count > 1]

    def holding(self, array: np.ndarray) -> Marks:
        """Return other marks on the same elements, in their smallest form."""
        for axis in range(1, array.ndim):
            if array.shape[axis] > 1 and (array == array.take([0], axis)).all():
                array = array.take([0], axis)
        inner = tuple(size if count > 1 else 1 for size, count in zip(self.inner, array.shape[1:], strict=True))
        return Marks(array, inner, self.shape)

    def relabel(self, labels: Labels, new_labels: Labels, shape: Sequence[Size]) -> Marks:
        """Move each dimension to where its label stands. One that grows, like grouped heads, repeats each element."""
        places = {new_labels.index(labels[dim]): dim for dim in self.dims}
        order = [places[place] + 1 for place in sorted(places)]
        array = self.array.transpose(0, *order, *(axis for axis in range(1, self.array.ndim) if axis not in order))
        counts = [self.array.shape[places[place] + 1] if place in places else 1 for place in range(len(shape))]
        inner = [
            _plain(self.inner[places[place]] * (size // self.shape[places[place]])) if place in places else 1
            for place, size in enumerate(shape)
        ]
        return Marks(array.reshape(len(array), *counts), tuple(inner), tuple(shape))

    def refined(self, dim: int, inner: int, period: int) -> Marks:
        """Return the same marks, with `inner` elements to a mark, written out over `period` elements of `dim`."""
        array = self.array.repeat(int(self.inner[dim]) // inner, dim + 1)
        array = array.take(np.arange(period // inner) % array.shape[dim + 1], dim + 1)
        return Marks(array, (*self.inner[:dim], inner, *self.inner[dim + 1 :]), self.shape)

    def spread(self, dim: int) -> Marks | None:
        """Return the same marks with one for each index of `dim`, if its size is known."""
        size = concrete(self.shape[dim])
        return None if size is None else self.refined(dim, 1, size)

    def sliced(self, dim: int, span: slice, shape: Sequence[Size]) -> Marks | None:
        if dim not in self.dims:
            return Marks(self.array, self.inner, tuple(shape))
        spread = self.spread(dim)
        if spread is None or concrete(shape[dim]) in (None, 0):
            return None
        array = spread.array[(slice(None),) * (dim + 1) + (span,)]
        return Marks(array, spread.inner, tuple(shape)).holding(array)

    def reshaped(self, shape: Sequence[Size]) -> Marks | None:
        """Return the marks after a reshape, or `None` where the new dimensions run across them."""
        digits: list[_Digit] = []
        for dim in self.dims:
            digit = _Digit(_plain(math.prod(self.shape[dim + 1 :]) * self.inner[dim]), self.array.shape[dim + 1])
            if digits and same(digits[-1].stride, digit.stride * digit.base):
                digit = _Digit(digit.stride, digits.pop().base * digit.base)
            digits.append(digit)
        array, done, inners = self.array.reshape(len(self.array), -1), 1, []
        counts: list[int] = []
        for dim, size in enumerate(shape):
            floor = _plain(math.prod(shape[dim + 1 :]))
            count, stride = 1, _plain(floor * size)
            while digits and not divides(digits[0].stride * digits[0].base, floor):
                digit = digits.pop(0)
                if not divides(floor, digit.stride):  # the rest of this digit falls in later dimensions
                    lower = concrete(floor // digit.stride) if divides(digit.stride, floor) else None
                    if lower is None or digit.base % lower:
                        return None
                    digits.insert(0, _Digit(digit.stride, lower))
                    digit = _Digit(floor, digit.base // lower)
                if not divides(digit.stride * digit.base, stride):
                    return None
                if count > 1:  # write out what lies between two digits of one dimension
                    gap = concrete(stride // (digit.stride * digit.base))
                    if gap is None:
                        return None
                    array = array.reshape(len(array), done * count, 1, -1).repeat(gap, 2)
                    count *= gap
                count, stride = count * digit.base, digit.stride
            counts.append(count)
            inners.append(_plain(stride // floor) if count > 1 else 1)
            done *= count
        if digits:
            return None
        array = array.reshape(len(array), *counts)
        return Marks(array, tuple(inners), tuple(shape)).holding(array)


def aligned(all_marks: Sequence[Marks]) -> list[Marks] | None:
    """Rewrite marks on values of one shape, so that their arrays broadcast against each other."""
    results, inners = list(all_marks), []
    for dim in range(len(results[0].shape)):
        varying = [index for index, marks in enumerate(results) if dim in marks.dims]
        forms = [(results[index].inner[dim], results[index].array.shape[dim + 1]) for index in varying]
        inner = forms[0][0] if forms else 1
        if any(not same(size, inner) or count != forms[0][1] for size, count in forms):
            if any(concrete(size) is None for size, _ in forms):
                return None
            inner = math.gcd(*(int(size) for size, _ in forms))
            period = math.lcm(*(int(size) * count for size, count in forms))
            for index in varying:
                results[index] = results[index].refined(dim, inner, period)
        inners.append(inner)
    return [Marks(marks.array, tuple(inners), marks.shape) for marks in results]


def concatenated(parts: Sequence[Marks], dim: int, shape: Sequence[Size]) -> Marks | None:
    """Join the marks of parts along `dim`, if they vary along no other dimension."""
    spread = [part.spread(dim) for part in parts]
    if any(part is None or set(part.dims) - {dim} for part in spread):
        return None
    marks = Marks.along(
        dim, np.concatenate([part.array.reshape(len(part.array), -1) for part in spread if part], 1), shape
    )
    return marks.holding(marks.array)
