"""Keep the rows that a router sorts on the cp rank that has their tokens.

The sort itself stays dense, on every rank: it reads `top` integers for each token. A rank takes those of the sorted
rows that come from its own tokens. They are in expert order too, so the experts' work runs on them as it is.
"""

import operator
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from tpcompile.ops import pairs
from tpcompile.ops.grouped import grouped_product
from tpcompile.passes.ir.facts import is_tensor, shape, val
from tpcompile.passes.ir.graph import arg, aten, concrete, op_name, operands, pair_of, touches_mutated
from tpcompile.passes.parallel.splitter import Splitter
from tpcompile.passes.prepare.strides import as_kernel_takes
from tpcompile.passes.rules.experts import grouped_products, inverted_by, keeps_rows, sort_behind, sort_key
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.marks import Labels, same
from tpcompile.passes.rules.parts import Part
from tpcompile.passes.rules.table import rule_for


class _Own:
    """The sorted rows that come from this rank's tokens. Padding follows them, in either order."""

    def __init__(self, splitter: Splitter, order: Node, top: int) -> None:
        emit, axis, order = splitter.emit, splitter.axis, splitter.shared(order)
        self.emit, self.top, self.count = emit, top, shape(order)[0]
        self.each = each = Part((0,), top).each(shape(order), axis.size)
        shifted = splitter.move.local(aten.sub.Scalar, order, axis.rank * each)
        is_own = emit(aten.logical_and.default, emit(aten.ge.Scalar, shifted, 0), emit(aten.lt.Scalar, shifted, each))
        #: How many of them come before each sorted row, and in all.
        self.before = emit(aten.constant_pad_nd.default, emit(aten.cumsum.default, is_own, 0), [1, 0])
        self.real = emit(aten.slice.Tensor, self.before, 0, -1)
        self.numbers = emit(aten.arange.default, each, device=val(order).device)
        found = emit(aten.searchsorted.Tensor, self.before, self.numbers, right=True)
        #: Their places among all sorted rows, and among this rank's unsorted ones.
        self.places = emit(aten.clamp.default, emit(aten.sub.Scalar, found, 1), None, self.count - 1)
        self.is_real = emit(aten.lt.Tensor, self.numbers, self.real)
        self.order = emit(aten.where.self, self.is_real, emit(aten.index.Tensor, shifted, [self.places]), self.numbers)

    def inverse(self) -> Node:
        """Return the index that unsorts them. Padding repeats the last token, as its own rows may be zeros."""
        emit = self.emit
        last = emit(aten.clamp.default, emit(aten.sub.Scalar, self.real, self.top), 0)
        repeats = emit(aten.add.Tensor, last, emit(aten.remainder.Scalar, self.numbers, self.top))
        rows = emit(aten.where.self, self.is_real, self.numbers, repeats)
        return emit(aten.index.Tensor, emit(aten.argsort.default, self.order), [rows])

    def offsets(self, whole: Node) -> Node:
        """Return where the experts' rows end among them. Padding goes to an expert, unless real rows go to none."""
        emit = self.emit
        ends = emit(aten.clamp.default, emit.cast(whole, torch.int64), 0, self.count)
        own = emit.cast(emit(aten.index.Tensor, self.before, [ends]), val(whole).dtype)
        is_last = emit(
            aten.logical_or.default, emit(aten.ge.Scalar, whole, self.count), emit(aten.eq.Scalar, self.real, 0)
        )
        return emit(aten.masked_fill.Scalar, own, is_last, self.each)


@dataclass(eq=False)
class Route:
    """A layer's work on sorted rows, from the ops that sort them to those that unsort them."""

    #: The sort's permutation, and how many rows a token has.
    order: Node
    top: int
    #: For each op between those: which operands have the sorted rows.
    work: dict[Node, list[bool]]
    #: The ops that sort, each with how many of its rows come from one of its source's.
    entries: dict[Node, int]
    exits: set[Node]
    _own: _Own | None = None
    #: This rank's rows of each value that is made whole. For an index, the key has the length of its table.
    _taken: dict[tuple[Node, int | None], Node] = field(default_factory=dict)
    _offsets: dict[Node, Node] = field(default_factory=dict)

    def split(self, splitter: Splitter, node: Node) -> Node:
        emit, sources, part = splitter.emit, operands(node), Part((0,), self.top)
        own = self._own = self._own or _Own(splitter, self.order, self.top)
        if times := self.entries.get(node):
            tokens = splitter.part_of(sources[0], shape(sources[0]), Part((0,), self.top // times))
            given = [tokens, emit(aten.floor_divide.default, own.order, times)]
        elif node in self.exits:
            given = [splitter.own[sources[0]], own.inverse()]
        elif node.target is grouped_product:
            rows, stack, offsets = sources
            if offsets not in self._offsets:
                self._offsets[offsets] = own.offsets(splitter.shared(offsets))
            given = [splitter.own[rows], splitter.shared(stack), self._offsets[offsets]]
        else:
            bound = concrete(shape(sources[0])[0]) if _picks_rows(node) else None
            given = [
                as_kernel_takes(emit, node, each, self._rows(splitter, own, each, bound))
                if has_rows
                else splitter.shared(each)
                for each, has_rows in zip(sources, self.work[node], strict=True)
            ]
        result = splitter.run(node, part, given)
        if node in self.exits and same(shape(node)[0], self.top):  # one token is not split
            node.replace_all_uses_with(splitter.gathered(node))
        return result

    def _rows(self, splitter: Splitter, own: _Own, source: Node, bound: int | None) -> Node:
        if source in self.work or source in self.entries:
            return splitter.own[source]
        if (source, bound) not in self._taken:
            emit, whole = splitter.emit, splitter.shared(source)
            if bound is not None:  # on every rank, or one alone would raise
                wrapped = emit(
                    aten.where.self, emit(aten.lt.Scalar, whole, 0), emit(aten.add.Scalar, whole, bound), whole
                )
                whole = splitter.move.checked(wrapped, bound)
            self._taken[source, bound] = emit(aten.index.Tensor, whole, [own.places])
        return self._taken[source, bound]


def routes_in(graph: Graph, weights: set[Node]) -> dict[Node, Route]:
    """Return the route of each node that is on one."""
    found: dict[Node, Route] = {}
    for product in grouped_products(graph):
        if product not in found and (route := _route(product, weights)):
            nodes = {*route.entries, *route.work, *route.exits}
            found |= dict.fromkeys(nodes if nodes.isdisjoint(found) else (), route)
    return found


def _route(product: Node, weights: set[Node]) -> Route | None:
    """Return a route if nothing but row-by-row work sees the rows between one sort and its inverse.

    That must depend on no size of the batch: with expert parallelism, dp ranks send each other what the work reads.
    """
    work: dict[Node, list[bool]] = {}
    entries: dict[Node, int] = {}
    exits, orders, frontier = set[Node](), set[Node | None](), [product]
    while frontier:
        if (node := frontier.pop()) in work or node in entries:
            continue
        if not is_tensor(node) or touches_mutated(node) or concrete(val(node).numel()) == 0:
            return None
        if _picks_rows(node) and operands(node)[0] not in weights:
            order, entries[node] = sort_behind(operands(node)[1]) or (None, 0)
            orders.add(order)
        elif by_row := _by_row(node, weights):
            work[node] = by_row
            sources = (each for each, has_rows in zip(operands(node), by_row, strict=True) if has_rows)
            frontier += [each for each in sources if val(each).is_floating_point()]
        else:
            return None
        for user in node.users:
            if _picks_rows(user) and operands(user)[0] is node and not touches_mutated(user):
                exits.add(user)
                orders.add(inverted_by(operands(user)[1]))
            else:
                frontier.append(user)
    inside = work.keys() | entries.keys()
    read_whole = {each for node in work for each, rows in zip(operands(node), work[node], strict=True) if not rows}
    if len(orders) != 1 or (order := orders.pop()) is None or not entries or order > min(inside):
        return None
    picked = {each for node in filter(_picks_rows, inside) for each in operands(node)}
    if inside & (exits | weights | read_whole | picked):
        return None
    count, top = shape(order)[0], max(entries.values())
    top = top if top > 1 else _chosen(order)
    covers = (times in (1, top) and same(shape(operands(node)[0])[0] * times, count) for node, times in entries.items())
    return Route(order, top, work, entries, exits) if all(covers) else None


def _picks_rows(node: Node) -> bool:
    if node.target is not aten.index.Tensor or len(sources := operands(node)) != 2 or node.args[1] != sources[1:]:
        return False
    return len(shape(sources[1])) == 1 and val(sources[1]).itemsize > 1


def _by_row(node: Node, weights: set[Node]) -> list[bool] | None:
    """Return which operands of an op that works row by row have the rows.

    A collective over tp does not count, because a peer with other shares might order its rows otherwise.
    """
    if node.target is grouped_product:
        return [True, False, False]
    if pair_of(node):
        return [True] if node.target is pairs.once else None
    if _picks_rows(node):
        return [False, True]
    sources, rule = operands(node), rule_for(node)
    if not shape(node) or (isinstance(rule, Dims) and (rule.indexed is not None or rule.looks_up)):
        return None
    by_row = [each not in weights and keeps_rows(node, at) for at, each in enumerate(sources)]
    for at, each in enumerate(sources):
        if not by_row[at] and not (isinstance(rule, Dims) and _is_broadcast(each, rule.operands[at], rule.result[0])):
            return None
    return by_row if any(by_row) else None


def _is_broadcast(source: Node, labels: Labels, row: Hashable) -> bool:
    return all(label != row or concrete(size) == 1 for label, size in zip(labels, shape(source), strict=True))


def _chosen(order: Node) -> int:
    """Return how many of the sorted keys a top-k gave to each token, or 1."""
    key = sort_key(order)
    while key and (key.target is operator.getitem or op_name(key) in ("reshape", "view", "_to_copy")):
        key = operands(key)[0]
    return (concrete(arg(key, "k")) or 1) if key and op_name(key) == "topk" else 1
