"""The values of a rank's graph, and the nodes that change one's placement."""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tpcompile.distributed import Axis, rng
from tpcompile.distributed.layout import Cut, Ranges, name_of, ranges_of
from tpcompile.ops import pairs
from tpcompile.ops.indices import checked_index
from tpcompile.ops.pairs import PARTIAL, SPLIT
from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.facts import Size, differing, facts, needs_grad, placed, shape, val
from tpcompile.passes.ir.graph import arg, aten, concrete, op_name, operands
from tpcompile.passes.rules import ownership
from tpcompile.passes.rules.marks import Marks, aligned, same
from tpcompile.passes.rules.table import Trait, has_trait


@dataclass(frozen=True)
class Value:
    """A node of the rank's graph. It is replicated if it has no owners, and else split."""

    node: Node
    owners: Marks | None = None


class Mover:
    """Emits the collective pairs, and the slicing around them, for one axis."""

    def __init__(self, emit: Emitter, axis: Axis) -> None:
        self.emit, self.axis = emit, axis

    def collective(self, op: Callable[..., object], node: Node, *cut: Cut | None) -> Node:
        return self.emit(op, node, *self.names(*cut))

    def names(self, *cut: Cut | None) -> list[str]:
        return [*map(name_of, cut), name_of(self.axis)]

    def copied(self, node: Node) -> Value:
        """Return a replicated value as a split one that every rank holds."""
        owners = ownership.everywhere(self.axis.size, shape(node))
        return Value(self.collective(pairs.copy, node, None) if needs_grad(node) else node, owners)

    def local(self, op: Any, *args: Any) -> Node:
        """Emit an op whose result depends on the rank, though its operands may not."""
        return placed(self.emit(op, *args), self.axis, SPLIT)

    def take(self, node: Node, dim: int, ranges: Ranges) -> Node:
        if len(ranges) == 1 and ranges[0] == (0, concrete(shape(node)[dim])):
            return node
        steps = {b[0] - a[0] for a, b in itertools.pairwise(ranges)}
        if len(steps) == 1 and all(stop - start == 1 for start, stop in ranges):
            return self._slice(node, dim, ranges[0][0], ranges[-1][1], steps.pop())
        parts = [self._slice(node, dim, start, stop) for start, stop in ranges or ((0, 0),)]
        return parts[0] if len(parts) == 1 else self.emit(aten.cat.default, parts, dim)

    def _slice(self, node: Node, dim: int, *bounds: int) -> Node:
        return differing(self.local(aten.slice.Tensor, node, dim, *bounds), self.axis)

    def reshape(self, node: Node, sizes: list[Size]) -> Node:
        return self.emit(aten.reshape.default, node, sizes)

    def checked(self, index: Node, size: Size) -> Node:
        """Return the whole index, which raises on every rank if any of it is out of bounds."""
        distinct = index
        for dim, stride in enumerate(val(index).stride()):
            if same(stride, 0):  # a broadcast repeats its first entry
                distinct = self.emit(aten.slice.Tensor, distinct, dim, 0, 1)
        return self.emit(aten.expand.default, self.emit(checked_index, distinct, size), list(shape(index)))

    def checked_part(self, index: Node, part: Node, size: Size) -> Node:
        """Return this rank's part of an index that no rank has whole. It raises on all if any part is out of bounds."""
        if _is_in_bounds(index, size):
            return part
        outside = self.emit(
            aten.logical_or.default, self.emit(aten.lt.Scalar, part, 0), self.emit(aten.ge.Scalar, part, size)
        )
        count = self.collective(pairs.reduce, placed(self.emit(aten.sum.default, outside), self.axis, PARTIAL))
        zero = self.emit(checked_index, self.emit(aten.mul.Scalar, count, size), size)
        return self.emit(aten.add.Tensor, part, zero)

    def narrowed(self, value: Value, wanted: Marks) -> Node:
        """Return the part of a split value that `wanted` gives this rank. It must hold that part already."""
        assert value.owners is not None
        pair = aligned([value.owners, wanted])
        assert pair is not None
        node = value.node
        for dim in pair[1].dims:
            keep = ownership.held(pair[1], dim)[self.axis.rank]
            has = np.broadcast_to(ownership.held(pair[0], dim)[self.axis.rank], keep.shape)
            if (keep == has).all():
                continue
            inner, sizes = pair[1].inner[dim], list(shape(node))
            outer = wanted.shape[dim] // (len(keep) * inner)
            if concrete(outer) == 1 and isinstance(inner, int):
                node = self.take(node, dim, ranges_of(keep[has].repeat(inner)))
            else:
                node = self.local(
                    aten.reshape.default, node, [*sizes[:dim], outer, int(has.sum()), inner, *sizes[dim + 1 :]]
                )
                node = self.take(node, dim + 1, ranges_of(keep[has]))
                node = self.reshape(node, [*sizes[:dim], outer * int(keep.sum()) * inner, *sizes[dim + 1 :]])
        return node

    def gathered(self, value: Value) -> Node:
        owners, node = value.owners, value.node
        assert owners is not None
        if not owners.dims:
            return self.collective(pairs.leave, node, None)
        if cut := ownership.as_cut(owners):
            return self.collective(pairs.gather, node, cut)
        # Write each dimension as outer × n × inner, and make the n's one dimension.
        counts = [int(ownership.held(owners, dim)[self.axis.rank].sum()) for dim in range(len(owners.shape))]
        full = owners.array.shape[1:]
        outers = [size // (n * inner) for size, n, inner in zip(owners.shape, full, owners.inner, strict=True)]
        factors = [size for triple in zip(outers, counts, owners.inner, strict=True) for size in triple]
        order = [*range(1, len(factors), 3), *(dim for dim in range(len(factors)) if dim % 3 != 1)]
        rest = [factors[dim] for dim in order[len(full) :]]
        node = self.emit(aten.permute.default, self.reshape(node, factors), order)
        node = self.reshape(node, [math.prod(counts), math.prod(rest)])
        node = self.collective(pairs.gather, node, Cut.from_mask(0, owners.array.reshape(self.axis.size, -1)))
        node = self.emit(aten.permute.default, self.reshape(node, [*full, *rest]), np.argsort(order).tolist())
        return self.reshape(node, list(owners.shape))


def _is_in_bounds(index: Node, size: Size) -> bool:
    """Whether an index is empty, or holds the positions that a sort or a top-k found among `size` values."""
    if concrete(val(index).numel()) == 0:
        return True
    while index.target is operator.getitem or has_trait(index.target, Trait.MOVES) or op_name(index) == "expand":
        index = operands(index)[0]
    if op_name(index) not in ("topk", "sort", "argsort", "argmax", "argmin", "max", "min") or arg(index, "dim") is None:
        return False
    searched = val(operands(index)[0])
    return searched.is_floating_point() and searched.ndim > 0 and same(searched.shape[arg(index, "dim")], size)


def use_rank_rng(node: Node, axis: Axis, device: torch.device) -> None:
    """Have a random op on a split value use this rank's own RNG state."""
    op: Any = node.target
    node.args = (axis.rank, device, op, *node.args)
    node.target, facts(node).eager = rng.with_rank_rng, True
