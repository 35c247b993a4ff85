"""Keep sums partial for as long as ops are linear, so that several all-reduces become one, or one becomes smaller.

That is how a row adapter joins its base layer's all-reduce, and how a parallel attention and MLP share one. Experts'
results stay partial while they are unsorted, weighted and summed, and then join a shared expert's.
"""

import heapq

import torch
from torch.fx import Graph, Node

from tpcompile.distributed import Axis
from tpcompile.ops import pairs
from tpcompile.ops.grouped import grouped_product
from tpcompile.ops.pairs import PARTIAL, REPLICATED
from tpcompile.passes.ir import Emitter, Setting
from tpcompile.passes.ir.facts import is_mutated, origin, placed, placement, shape, val
from tpcompile.passes.ir.graph import (
    arg,
    aten,
    growth,
    is_cast,
    is_pair,
    op_name,
    operands,
    touches_mutated,
    weight_only,
)
from tpcompile.passes.parallel.values import Mover
from tpcompile.passes.prepare.strides import order_of, with_strides_of
from tpcompile.passes.rules.marks import same_shape
from tpcompile.passes.rules.table import Trait, has_trait


def _is_sum(node: Node) -> bool:
    return node.target in (aten.add.Tensor, aten.sub.Tensor) and len(operands(node)) == 2


def _addends(node: Node) -> list[Node]:
    """Return the operands in which, taken together, the op is linear."""
    if has_trait(node.target, Trait.PLACES):
        return [source for source in operands(node) if val(source).is_floating_point()]
    return operands(node) if _is_sum(node) else operands(node)[2:] if op_name(node) == "linear" else []


def _shrinks(node: Node) -> bool:
    """Whether the node sums rows into fewer. A sum of the features would leave a statistic, too small to wait for."""
    if op_name(node) != "sum" and not has_trait(node.target, Trait.PLACES):
        return False
    rows = (_addends(node) or operands(node))[-1]
    keeps_features = bool(shape(node)) and same_shape(shape(node)[-1:], shape(rows)[-1:])
    return keeps_features and val(node).is_floating_point() and growth(rows, node) < 1


class Linearity:
    """Which values of a graph are linear in the all-reduces on one axis."""

    def __init__(self, graph: Graph, axis: Axis) -> None:
        self.axis, self.weights = axis, weight_only(graph)
        #: The all-reduces, and the values that are linear in one.
        self.after_reduce: set[Node] = set()
        for node in graph.nodes:
            sources = self.after_reduce.intersection(node.all_input_nodes)
            if self.is_reduce(node) or any(self.is_linear(node, source) for source in sources):
                self.after_reduce.add(node)

    def is_reduce(self, node: Node) -> bool:
        return is_pair(node, pairs.reduce, self.axis)

    def is_linear(self, node: Node, operand: Node) -> bool:
        """Whether `node` is linear in `operand`, give or take an addend, with factors that are cheap to `copy`."""
        if touches_mutated(node) or placement(node, self.axis) is not REPLICATED:
            return False
        sources = operands(node)
        adds_zero = node.target is aten.add.Tensor and arg(node, "other") == 0  # as Python's `sum` starts
        if _is_sum(node) or adds_zero or is_cast(node) or has_trait(node.target, Trait.MOVES):
            return True
        if has_trait(node.target, Trait.PLACES):
            return operand in _addends(node)
        clears = op_name(node) == "masked_fill" and arg(node, "value") == 0
        if (
            clears
            or op_name(node) in ("index", "index_select")
            or (node.target is grouped_product and sources[1] in self.weights)
        ):
            return sources[0] is operand
        others = [source for source in sources if source not in self.weights]
        if op_name(node) == "mul" and len(others) == 2 and len(operand.users) == 1:  # as a router weighs each row
            factor = others[1] if others[0] is operand else others[0]
            return factor not in self.after_reduce and same_shape(shape(factor)[-1:], [1])
        if others != [operand]:
            return False
        divides = op_name(node) == "div" and arg(node, "rounding_mode") is None
        return has_trait(node.target, Trait.LINEAR) or (
            sources[0] is operand and (divides or op_name(node) == "linear")
        )


def merge_reduces(graph: Graph, setting: Setting) -> Graph:
    linear = Linearity(graph, setting.axes.tp)
    of_experts = {
        node for node in graph.nodes if linear.is_reduce(node) and operands(node)[0].target is grouped_product
    }
    position = {node: float(index) for index, node in enumerate(graph.nodes)}
    for node in [node for node in graph.nodes if node in linear.after_reduce and (_is_sum(node) or _shrinks(node))]:
        region = _region(node, linear, position)
        if sum(map(linear.is_reduce, region)) >= (2 if _is_sum(node) else 1):
            while len(node.users) == 1 and is_cast(user := next(iter(node.users))) and not is_mutated(user):
                if val(user).itemsize > val(node).itemsize:
                    break
                region.append(node := user)  # fp32 adapters on a bf16 base: the wire stays bf16
            is_narrow = _may_stay_bf16(region, of_experts, linear)
            reduce, result = _merge(graph, region, linear, torch.bfloat16 if is_narrow else val(node).dtype)
            if is_narrow:
                of_experts.add(reduce)
            linear.after_reduce.update((reduce, result))
            position.update({reduce: position[node] + 0.3, result: position[node] + 0.6})
    return graph


def _may_stay_bf16(region: list[Node], of_experts: set[Node], linear: Linearity) -> bool:
    """Whether the region is experts' results in bf16, widened only by capture's cast and the router's weights."""
    reduces = list(filter(linear.is_reduce, region))
    outside = (source for node in region for source in _addends(node) if source not in region)
    return (
        bool(of_experts.intersection(reduces))
        and all(val(reduce).dtype == torch.bfloat16 for reduce in reduces)
        and all(_is_blank_or_bias(source, linear.weights) for source in outside)
    )


def _is_blank_or_bias(node: Node, weights: set[Node]) -> bool:
    looks_up = op_name(node) == "index" and operands(node)[0] in weights
    return looks_up or node in weights or op_name(node) in ("zeros_like", "empty_like")


def _region(last: Node, linear: Linearity, position: dict[Node, float]) -> list[Node]:
    """Return the all-reduces whose results serve only `last`, and the nodes between, in graph order."""
    members, queue = {last: None}, [(-position[last], last)]
    while queue:
        node = heapq.heappop(queue)[1]
        if node is not last:
            serves = all(user in members and linear.is_linear(user, node) for user in node.users)
            if node in members or not serves or origin(node).checkpoint != origin(last).checkpoint:
                continue
            members[node] = None
        if not linear.is_reduce(node):
            for source in node.all_input_nodes:
                if source in linear.after_reduce and (entry := (-position[source], source)) not in queue:
                    heapq.heappush(queue, entry)
    region: list[Node] = []
    for node in reversed(members):
        if linear.is_reduce(node) or any(source in region for source in node.all_input_nodes):
            region.append(node)
    return region


def _merge(graph: Graph, region: list[Node], linear: Linearity, wire: torch.dtype) -> tuple[Node, Node]:
    """Return the one all-reduce, and its result in the region's dtype."""
    emit, partial = Emitter(graph), set(region)
    move = Mover(emit, linear.axis)
    for node in region:
        emit.like = node
        if linear.is_reduce(node):
            partial.add(operands(node)[0])
            node.replace_all_uses_with(operands(node)[0])
            graph.erase_node(node)
            continue
        placed(node, linear.axis, PARTIAL)
        addends = _addends(node)
        for index, source in enumerate(node.args):
            if isinstance(source, Node) and source not in partial:
                with graph.inserting_before(node):
                    is_addend = source in addends and (op_name(node) != "linear" or index == 2)
                    node.update_arg(
                        index, move.collective(pairs.once, source) if is_addend else move.copied(source).node
                    )
    last, users = region[-1], list(region[-1].users)
    with graph.inserting_before(last.next):
        reduce = move.collective(pairs.reduce, emit.cast(last, wire))
        result = emit.cast(reduce, val(last).dtype)
        if order_of(val(last)):  # a later region is compiled for these strides
            result = with_strides_of(emit, val(last), result)
    last.replace_all_uses_with(result, lambda user: user in users)
    return reduce, result
