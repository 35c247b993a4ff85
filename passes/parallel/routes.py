"""Keep the rows that a router sorts on the cp rank that has their tokens.

The sort itself stays dense, on every rank: it reads `top` integers for each token. A rank takes those of the sorted
rows that come from its own tokens. They are in expert order too, so the experts' work runs on them as it is.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from tpcompile.ops import pairs
from tpcompile.ops.grouped import grouped_product
from tpcompile.passes.ir.facts import is_tensor, shape, val
from tpcompile.passes.ir.graph import aten, concrete, op_name, operands, pair_of, touches_mutated
from tpcompile.passes.parallel.splitter import Splitter
from tpcompile.passes.rules import parts
from tpcompile.passes.rules.experts import grouped_products, keeps_rows, sort_behind, sort_key
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.marks import same, same_shape
from tpcompile.passes.rules.parts import Part
from tpcompile.passes.rules.table import rule_for

_ROWS = Part((0,))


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
    #: The places of this rank's rows among all sorted ones, its own permutation, and its offsets.
    _own: dict[str | Node, Node] = field(default_factory=dict)

    def split(self, splitter: Splitter, node: Node) -> Node:
        emit, sources = splitter.emit, operands(node)
        if not self._own:
            self._choose_rows(splitter)
        if times := self.entries.get(node):
            own = splitter.part_of(sources[0], shape(sources[0]), Part((0,), self.top // times))
            given = [own, emit(aten.floor_divide.default, self._own["order"], times)]
        elif node in self.exits:
            given = [splitter.own[sources[0]], emit(aten.argsort.default, self._own["order"])]
        else:
            by_row = zip(sources, self.work[node], strict=True)
            given = [self._rows(splitter, each) if has_rows else splitter.shared(each) for each, has_rows in by_row]
            if node.target is grouped_product:
                given[2] = self._offsets(splitter, given[2])
        return splitter.run(node, Part((0,), self.top), given)

    def _choose_rows(self, splitter: Splitter) -> None:
        """Padding follows the real rows, in either order."""
        emit, axis, order = splitter.emit, splitter.axis, splitter.shared(self.order)
        each = Part((0,), self.top).each(shape(order), axis.size)
        shifted = splitter.move.local(aten.sub.Scalar, order, axis.rank * each)
        is_own = emit(aten.logical_and.default, emit(aten.ge.Scalar, shifted, 0), emit(aten.lt.Scalar, shifted, each))
        counts = emit(aten.constant_pad_nd.default, emit(aten.cumsum.default, is_own, 0), [1, 0])
        numbers = emit(aten.arange.default, each, device=val(order).device)
        found = emit(aten.searchsorted.Tensor, counts, numbers, right=True)
        places = emit(aten.clamp.default, emit(aten.sub.Scalar, found, 1), None, shape(order)[0] - 1)
        is_real = emit(aten.le.Scalar, found, shape(order)[0])
        own = emit(aten.where.self, is_real, emit(aten.index.Tensor, shifted, [places]), numbers)
        self._own = {"places": places, "order": own, "counts": counts}

    def _rows(self, splitter: Splitter, source: Node) -> Node:
        if source in self.work or source in self.entries:
            return splitter.own[source]
        if source not in self._own:
            self._own[source] = splitter.emit(aten.index.Tensor, splitter.shared(source), [self._own["places"]])
        return self._own[source]

    def _offsets(self, splitter: Splitter, whole: Node) -> Node:
        """Return where the experts' rows end among this rank's. Padding goes to the last expert that has any."""
        if "offsets" not in self._own:
            emit, count, each = splitter.emit, shape(self.order)[0], shape(self._own["order"])[0]
            ends = emit(aten.clamp.default, emit.cast(whole, torch.int64), 0, count)
            own = emit.cast(emit(aten.index.Tensor, self._own["counts"], [ends]), val(whole).dtype)
            self._own["offsets"] = emit(aten.masked_fill.Scalar, own, emit(aten.ge.Scalar, whole, count), each)
        return self._own["offsets"]


def routes_in(graph: Graph, weights: set[Node]) -> dict[Node, Route]:
    """Return the route of each node that is on one."""
    layers: dict[Node, list[Node]] = defaultdict(list)
    for product in grouped_products(graph):
        layers[operands(product)[2]].append(product)
    routes = filter(None, (_route(products, weights) for products in layers.values()))
    return {node: route for route in routes for node in (*route.entries, *route.work, *route.exits)}


def _route(products: list[Node], weights: set[Node]) -> Route | None:
    """Return a route if nothing but row-by-row work sees the rows between one sort and its inverse."""
    work: dict[Node, list[bool]] = {}
    entries: dict[Node, int] = {}
    exits, orders, frontier = set[Node](), set[Node | None](), list(products)
    while frontier:
        if (node := frontier.pop()) in work or node in entries:
            continue
        if not is_tensor(node) or touches_mutated(node) or concrete(val(node).numel()) == 0:
            return None
        if _picks_rows(node) and operands(node)[0] not in weights:
            order, entries[node] = sort_behind(operands(node)[1]) or (None, 0)
            orders.add(order)
        elif (by_row := _by_row(node)) and (node.target is not grouped_product or node in products):
            work[node] = by_row
            sources = (each for each, has_rows in zip(operands(node), by_row, strict=True) if has_rows)
            frontier += [each for each in sources if val(each).is_floating_point()]
        else:
            return None
        for user in node.users:
            if _picks_rows(user) and operands(user)[0] is node and not touches_mutated(user):
                exits.add(user)
                orders.add(sort_key(operands(user)[1]))
            else:
                frontier.append(user)
    inside = work.keys() | entries.keys()
    read_whole = {each for node in work for each, rows in zip(operands(node), work[node], strict=True) if not rows}
    if len(orders) != 1 or (order := orders.pop()) is None or not entries or order > min(inside):
        return None
    if inside & (exits | weights | read_whole | {source for node in entries for source in operands(node)}):
        return None
    count, top = shape(order)[0], _top(order)
    covers = (times in (1, top) and same(shape(operands(node)[0])[0] * times, count) for node, times in entries.items())
    return Route(order, top, work, entries, exits) if all(covers) and concrete(count) != top else None


def _picks_rows(node: Node) -> bool:
    if node.target is not aten.index.Tensor or len(sources := operands(node)) != 2 or node.args[1] != sources[1:]:
        return False
    return len(shape(sources[1])) == 1 and val(sources[1]).itemsize > 1


def _by_row(node: Node) -> list[bool] | None:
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
    if isinstance(rule, Dims) and (rule.indexed is not None or rule.looks_up):
        return None
    first = next((at for at in range(len(sources)) if keeps_rows(node, at)), None)
    if first is None or not (step := parts.carried(node, rule, first, _ROWS)) or step.result != _ROWS:
        return None
    wishes = zip(sources, step.operands, strict=True)
    fits = all(not wanted or (wanted[1] == _ROWS and same_shape(wanted[0], shape(each))) for each, wanted in wishes)
    return [wanted is not None for wanted in step.operands] if fits else None


def _top(order: Node) -> int:
    """Return how many of the sorted keys belong to one token, if they are flattened from a row for each."""
    key = sort_key(order)
    while key and len(shape(key)) == 1 and op_name(key) in ("reshape", "view", "_to_copy"):
        key = operands(key)[0]
    return (concrete(shape(key)[-1]) or 1) if key and len(shape(key)) > 1 else 1
