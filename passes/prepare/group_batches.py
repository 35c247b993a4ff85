"""Write batched experts, `[experts, tokens, features]`, as grouped products, whose rows can travel over dp.

Values between the products keep three dimensions, as `[experts × tokens, 1, features]`, so their ops stay as they are.
"""

import torch
from torch.fx import Graph, Node

from tpcompile.ops.grouped import grouped_product
from tpcompile.passes.ir import Emitter, Setting, remove_dead, with_operands
from tpcompile.passes.ir.facts import is_tensor, shape, val
from tpcompile.passes.ir.graph import aten, concrete, op_name, operands, weight_only
from tpcompile.passes.rules import dimensions, experts
from tpcompile.passes.rules.marks import same, same_shape


def group_batches(graph: Graph, setting: Setting) -> Graph:
    if not setting.deals_experts:
        return graph
    weights = weight_only(graph)
    products = [node for node in graph.nodes if _is_batched(node, weights)]
    done: set[Node] = set()
    for last in reversed(products):
        if last not in done and (span := _span(last, products, weights)):
            done.update(span)
            _regroup(Emitter(graph, span[0]), span, products, weights)
    return remove_dead(graph) if done else graph


def _is_batched(node: Node, weights: set[Node]) -> bool:
    if op_name(node) not in ("bmm", "matmul") or node in weights:
        return False
    rows, stack = map(shape, operands(node))
    return len(rows) == len(stack) == 3 and same(rows[0], stack[0]) and bool(experts.stack_of(node))


def _span(last: Node, products: list[Node], weights: set[Node]) -> list[Node]:
    """Return the products that feed this one, and the work between, if that treats each token by itself."""
    members, frontier = {last}, [operands(last)[0]]
    while frontier:
        if (node := frontier.pop()) in members or node in weights:
            continue
        members.add(node)
        if not is_tensor(node) or len(shape(node)) != 3 or not same_shape(shape(node)[:2], shape(last)[:2]):
            return []
        if node in products:
            continue
        sources = operands(node)
        for at, source in enumerate(sources):
            if source in weights:
                if len(shape(source)) > 1 and concrete(shape(source)[-2]) != 1:
                    return []
            elif not (experts.keeps_rows(node, at) and dimensions.destination(node, 1, at) == 1):
                return []
        if not sources:  # an input
            return []
        frontier += sources
    is_closed = all(members.issuperset(node.users) for node in members - {last})
    return sorted(members) if is_closed and len(members.intersection(products)) > 1 else []


def _regroup(emit: Emitter, span: list[Node], products: list[Node], weights: set[Node]) -> None:
    count, tokens, _ = shape(last := span[-1])
    with emit.graph.inserting_before(span[0]):
        numbers = emit(aten.arange.default, count * tokens, device=val(last).device)
        ids = emit(aten.floor_divide.default, numbers, tokens)
        ends = emit(aten.arange.start, 1, count + 1, dtype=torch.int32, device=val(last).device)
        offsets = emit(aten.mul.Tensor, ends, tokens)
    flat: dict[Node, Node] = {}
    rows_of: dict[Node, Node] = {}

    def part(source: Node) -> Node:
        """Return an operand with a row for each token. An expert's own weight, such as its bias, is looked up."""
        is_own = source in weights and len(shape(source)) == 3 and concrete(shape(source)[0]) != 1
        return emit(aten.index.Tensor, source, [ids]) if is_own else flat.get(source, source)

    for node in span:
        emit.like, sizes = node, [count * tokens, 1, shape(node)[2]]
        with emit.graph.inserting_before(node):
            if node in products:
                source, stack = operands(node)
                if source not in rows_of:
                    rows_of[source] = emit(aten.reshape.default, part(source), [count * tokens, shape(source)[2]])
                flat[node] = emit(aten.reshape.default, emit(grouped_product, rows_of[source], stack, offsets), sizes)
            else:
                op, args, kwargs = dimensions.resized(node, *with_operands(node, map(part, operands(node))), sizes)
                flat[node] = emit(op, *args, **kwargs)
            if node is last:
                node.replace_all_uses_with(emit(aten.reshape.default, flat[node], list(shape(node))))
