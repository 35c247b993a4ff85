"""Bring the rows to the experts over dp, where `flat_shard` would bring the weights to the rows.

The *span* of a layer is its grouped products and the row-by-row work between them. It runs on the rows of all dp ranks
that go to this rank's experts, between two all-to-alls. Its fake values keep the rank's own count of rows.
"""

from collections import defaultdict

import torch
from torch.fx import Graph, Node

from tpcompile.distributed import Axis
from tpcompile.distributed.fallbacks import Fallback
from tpcompile.distributed.layout import experts_to_a_rank
from tpcompile.ops import routing
from tpcompile.ops.grouped import grouped_product
from tpcompile.passes.ir import Emitter, Setting, remove_dead, with_operands
from tpcompile.passes.ir.facts import facts, input_of, is_tensor, layout_of, shape, val, with_value
from tpcompile.passes.ir.graph import aten, concrete, describe, local_of, op_name, operands, readers_past, weight_only
from tpcompile.passes.rules import dimensions, experts
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.table import rule_for

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


class _Stays(Exception):
    """The span cannot run on other ranks' rows. The message says why."""


def expert_parallel(graph: Graph, setting: Setting) -> Graph:
    layers: dict[Node, list[Node]] = defaultdict(list)
    for product in experts.grouped_products(graph):
        layers[operands(product)[2]].append(product)
    names = {offsets: name for offsets, each in layers.items() if (name := max(map(_name_of_stack, each)))}
    weights = weight_only(graph) if names else set()
    for offsets, name in names.items():
        try:
            span, rows = _span(layers[offsets], weights)
        except _Stays as reason:
            advice = "Between its grouped products, an expert must treat each row by itself."
            facts(layers[offsets][0]).fallbacks += (Fallback(f"Gathered {name} over dp, because {reason}.", advice),)
        else:
            _move(Emitter(graph, span[-1]), span, rows, offsets, setting.axes.storage.dp)
    return remove_dead(graph) if names else graph


def _name_of_stack(product: Node) -> str:
    """Return the name of the product's weight, if each dp rank stores whole experts of it."""
    chain = experts.stack_of(product)
    if not chain or chain[0].target is not local_of or not layout_of(weight := operands(chain[0])[0]).by_experts:
        return ""
    return input_of(weight).name


def _span(products: list[Node], weights: set[Node]) -> tuple[list[Node], list[Node]]:
    """Return the span in graph order, and the values from outside it that it reads row by row."""
    last = max(products)
    members = set(products)
    for node in reversed(readers_past(products, lambda node: node < last)[0]):
        if members.intersection(node.users):
            members.add(node)
    rows: dict[Node, None] = {}
    frontier = sorted(members)
    for node in frontier:
        if node.target is grouped_product and (node not in products or operands(node)[1] not in weights):
            raise _Stays(f"{describe(node)} is not a product of these experts' weights")
        for source in _rows_read(node, weights):
            if source not in members and _looks_up(source, weights) and members.issuperset(source.users):
                members.add(source)  # each row's bias: its expert's number is less to send
                frontier.append(source)
            elif source not in members:
                rows[source] = None
    if len({facts(node).segment for node in members}) > 1:
        raise _Stays("its products lie in different blocks")
    if early := [user for node in members for user in node.users if user not in members and user < last]:
        raise _Stays(f"{describe(min(early))} reads a value between its products")
    return sorted(members), list(rows)


def _rows_read(node: Node, weights: set[Node]) -> list[Node]:
    sources = operands(node)
    if node.target is grouped_product:
        return sources[:1]
    if _is_lookup(node, weights):
        return sources[1:]
    rule, rows = rule_for(node) if is_tensor(node) else None, []
    for at, source in enumerate(sources):
        is_broadcast = source in weights and (not shape(source) or concrete(shape(source)[0]) == 1)
        if rule is not None and not is_broadcast and experts.keeps_rows(node, at):
            rows.append(source)
        elif not isinstance(rule, Dims) or source not in weights:
            raise _Stays(f"{describe(node)} does not work row by row")
    return rows


def _is_lookup(node: Node, weights: set[Node]) -> bool:
    """Whether the node picks a row of a weight for each of its indices."""
    if op_name(node) not in ("index", "embedding") or len(sources := operands(node)) != 2:
        return False
    picks_rows = op_name(node) == "embedding" or list(node.args[1]) == sources[1:]  # type: ignore[arg-type]
    return picks_rows and sources[0] in weights and len(shape(sources[1])) == 1 and val(sources[1]).itemsize > 1


def _looks_up(node: Node, weights: set[Node]) -> bool:
    """Whether the node is such a lookup, or a view or cast of one."""
    is_unary = is_tensor(node) and len(operands(node)) == 1 and experts.keeps_rows(node)
    return _is_lookup(node, weights) or (is_unary and _looks_up(operands(node)[0], weights))


def _move(emit: Emitter, span: list[Node], rows: list[Node], offsets: Node, axis: Axis) -> None:
    graph, inside, end = emit.graph, set(span), span[-1].next
    products = [node for node in span if node.target is grouped_product]
    own = experts_to_a_rank(len(val(offsets)), axis.size)
    stack = operands(experts.stack_of(max(products, key=_name_of_stack))[0])[0]
    working = [node for node in span if isinstance(rule := rule_for(node), Dims) and not rule.sized]
    numbers = [each for node in working for each in (*node.args, *node.kwargs.values()) if isinstance(each, _NUMBERS)]
    with graph.inserting_before(end):
        route = emit.eager(None, routing.Route, offsets, shape(products[0])[0], stack, numbers, axis)
        arrived = {source: emit.eager(val(source), routing.dispatch, source, route) for source in rows}
        arrived[offsets] = emit.eager(val(offsets).new_empty(own, dtype=torch.int32), routing.own_offsets, route)
        for node in span:
            if node in products:
                node.update_arg(1, _own_stack(emit, node, own, axis))
            given = with_operands(node, (arrived.get(source, source) for source in operands(node)))
            node.target, args, node.kwargs = dimensions.resized(node, *given, [-1, *shape(node)[1:]])
            node.args = tuple(args)
            end.prepend(node)
        for node in span:
            if set(node.users) - inside:
                inside.add(result := emit.eager(val(node).contiguous(), routing.combine, node, route))
                facts(result).placements = facts(node).placements
                node.replace_all_uses_with(result, lambda user: user not in inside)


def _own_stack(emit: Emitter, product: Node, own: int, axis: Axis) -> Node:
    """Return this rank's experts of a product's stack, under the same steps."""
    if not _name_of_stack(product):  # such as an adapter's, which is small and is gathered
        stack = operands(product)[1]
        padded = emit(aten.constant_pad_nd.default, stack, [0, 0, 0, 0, 0, own * axis.size - shape(stack)[0]])
        return emit(aten.slice.Tensor, padded, 0, axis.rank * own, (axis.rank + 1) * own)
    whole, *steps = experts.stack_of(product)
    with emit.graph.inserting_before(whole):
        node = emit.graph.call_function(local_of, whole.args, {"own_experts": True})
    value = val(whole).new_empty(own, *shape(whole)[1:]).requires_grad_(val(whole).requires_grad)
    with_value(node, value, facts(whole))
    made = {whole: node}
    for step in steps:
        given = with_operands(step, (made[source] for source in operands(step)))
        op, args, kwargs = dimensions.resized(step, *given, [own, *shape(step)[1:]])
        made[step] = node = emit(op, *args, **kwargs)
    return node
