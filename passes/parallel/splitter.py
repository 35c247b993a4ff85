"""Emitting ops on a rank's `Part` of their operands, and the collective pairs between parts and whole values."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from tpcompile.distributed import Axis
from tpcompile.ops.pairs import SPLIT, exchange_tokens, gather_tokens, scatter_tokens
from tpcompile.passes.ir import Emitter, with_operands
from tpcompile.passes.ir.facts import differing, facts, placed, shape
from tpcompile.passes.ir.graph import Opaque, aten, operands
from tpcompile.passes.ir.kernels import Numbering
from tpcompile.passes.parallel.values import Mover
from tpcompile.passes.prepare.strides import as_kernel_takes
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.marks import same_shape
from tpcompile.passes.rules.parts import Part, Sizes, Step
from tpcompile.passes.rules.table import rule_for


class Splitter:
    """It adds each node's split form before it. Its user then gathers what is still read whole, and erases the rest."""

    def __init__(self, graph: Graph, axis: Axis) -> None:
        self.graph, self.axis, self.emit = graph, axis, Emitter(graph)
        self.move = Mover(self.emit, axis)
        #: For each node that is split: how, and the node of this rank's part.
        self.parts: dict[Node, Part] = {}
        self.own: dict[Node, Node] = {}

    def operands_of(self, node: Node, step: Step) -> list[Node]:
        sources, rule = operands(node), rule_for(node)
        bound = shape(sources[0])[rule.indexed] if isinstance(rule, Dims) and rule.indexed is not None else None
        if bound is not None and sources[1] not in self.own:
            sources[1] = self.move.checked(sources[1], bound)
        given = [
            as_kernel_takes(self.emit, node, source, self.part_of(source, *wanted)) if wanted else self.shared(source)
            for source, wanted in zip(sources, step.operands, strict=True)
        ]
        if bound is not None and sources[1] in self.own and step.operands[1]:
            given[1] = self.move.checked_part(sources[1], given[1], bound)
        return given

    def run(self, node: Node, result: Part, given: Sequence[Node]) -> Node:
        """Emit the node's op on parts of its operands."""
        args, kwargs = with_operands(node, given)
        op, sized, kwargs = dimensions.resized(node, args, kwargs, result.local(shape(node), self.axis.size))
        if node.target is operator.getitem:
            op, sized = node.target, args
        if isinstance(op, Opaque) and op.numbering is not None:
            op = replace(op, numbering=self._numbering(op.numbering.first, result, shape(node)))
        own, known = self.emit(op, *sized, **kwargs), facts(node)
        facts(own).eager, facts(own).fallbacks, facts(own).placements = known.eager, known.fallbacks, known.placements
        facts(own).differs = known.differs
        self.parts[node], self.own[node] = result, differing(placed(own, self.axis, SPLIT), self.axis)
        return own

    def _numbering(self, first: int, heads: Part, sizes: Sizes) -> Numbering:
        """Number this rank's part of the heads that start at `first`."""
        each, end = heads.each(sizes, self.axis.size), first + heads.count(sizes)
        start = first + self.axis.rank * each
        return Numbering(start) if start + each <= end else Numbering(start, end, heads.inner)

    def shared(self, source: Node) -> Node:
        """Return a value that every rank's part of an op reads whole."""
        return self.move.copied(source).node

    def part_of(self, source: Node, sizes: Sizes, part: Part) -> Node:
        if self.parts.get(source) == part and same_shape(sizes, shape(source)):
            return self.own[source]
        return self.scattered(source, sizes, part)

    def scattered(self, whole: Node, sizes: Sizes, part: Part, summed: bool = False) -> Node:
        """Take this rank's part of a whole value, broadcast to `sizes`. With `summed`, reduce-scatter a partial one."""
        if not same_shape(sizes, shape(whole)):
            whole = self.emit(aten.expand.default, whole, list(sizes))
        if _is_rows(part, sizes):
            return self.emit(scatter_tokens, whole, list(sizes), summed, *self.move.names())
        rows = self._flattened(whole, [part], [part.count(sizes) // part.inner, part.inner * _width(sizes, [part])])
        own = self.emit(scatter_tokens, rows, list(shape(rows)), summed, *self.move.names())
        return self._restored(own, [part], part.local(sizes, self.axis.size))

    def gathered(self, node: Node, summed: bool = False) -> Node:
        """All-gather a split node. With `summed`, backward reduce-scatters."""
        own, part, sizes = self.own[node], self.parts[node], shape(node)
        if _is_rows(part, sizes):
            return self.emit(gather_tokens, own, list(sizes), summed, *self.move.names())
        width = part.inner * _width(sizes, [part])
        rows = self._flattened(own, [part], [part.each(sizes, self.axis.size) // part.inner, width])
        whole = self.emit(gather_tokens, rows, [part.count(sizes) // part.inner, width], summed, *self.move.names())
        return self._restored(whole, [part], sizes)

    def exchanged(self, node: Node, new: Part) -> Node:
        """Turn a split node into a part along other dimensions, with one all-to-all."""
        old, sizes, ranks = self.parts[node], shape(node), self.axis.size
        counts = [old.each(sizes, ranks), new.count(sizes), old.count(sizes), new.each(sizes, ranks)]
        table = self._flattened(self.own[node], [old, new], [*counts[:2], _width(sizes, [old, new])])
        own = self.emit(exchange_tokens, table, counts, *self.move.names())
        return self._restored(own, [old, new], new.local(sizes, ranks))

    def _flattened(self, node: Node, parts: list[Part], sizes: Sizes) -> Node:
        order = _order(len(shape(node)), parts)
        return self.move.reshape(self._permuted(node, order), list(sizes))

    def _restored(self, node: Node, parts: list[Part], sizes: Sizes) -> Node:
        order = _order(len(sizes), parts)
        node = self.move.reshape(node, [sizes[dim] for dim in order])
        return self._permuted(node, [order.index(dim) for dim in sorted(order)])

    def _permuted(self, node: Node, order: list[int]) -> Node:
        return node if order == sorted(order) else self.emit(aten.permute.default, node, order)


def _is_rows(part: Part, sizes: Sizes) -> bool:
    """Whether the pairs on tokens take such a part as it is."""
    others = [size for dim, size in enumerate(sizes[:-1]) if dim not in part.dims]
    is_ordered = part.inner == 1 and list(part.dims) == sorted(part.dims) and part.dims[-1] == len(sizes) - 2
    return is_ordered and same_shape(others, [1] * len(others))


def _order(ndim: int, parts: list[Part]) -> list[int]:
    return list(dict.fromkeys([*(dim for part in parts for dim in part.dims), *range(ndim)]))


def _width(sizes: Sizes, parts: list[Part]) -> Any:
    return Part(tuple(_order(len(sizes), parts)[sum(len(part.dims) for part in parts) :])).count(sizes)
