"""Keep sums partial for as long as ops are linear, so that several all-reduces become one.

That is how a row adapter joins its base layer's all-reduce, and how a parallel attention and MLP share one.
"""

import heapq

from torch.fx import Graph, Node

from tpcompile.distributed import Axis
from tpcompile.ops import pairs
from tpcompile.ops.pairs import PARTIAL, REPLICATED
from tpcompile.passes.ir import Emitter, Setting
from tpcompile.passes.ir.facts import is_mutated, origin, placed, placement, val
from tpcompile.passes.ir.graph import arg, aten, is_cast, is_pair, op_name, operands, touches_mutated, weight_only
from tpcompile.passes.parallel.values import Mover
from tpcompile.passes.rules.table import Trait, has_trait


def _is_sum(node: Node) -> bool:
    return node.target in (aten.add.Tensor, aten.sub.Tensor) and len(operands(node)) == 2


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
        """Whether `node` is linear in `operand`, give or take an addend, with only weights for factors."""
        if touches_mutated(node) or placement(node, self.axis) is not REPLICATED:
            return False
        sources = operands(node)
        if _is_sum(node) or is_cast(node) or has_trait(node.target, Trait.MOVES):
            return True
        if [source for source in sources if source not in self.weights] != [operand]:
            return False
        divides = op_name(node) == "div" and arg(node, "rounding_mode") is None
        return has_trait(node.target, Trait.LINEAR) or (
            sources[0] is operand and (divides or op_name(node) == "linear")
        )


def merge_reduces(graph: Graph, setting: Setting) -> Graph:
    linear = Linearity(graph, setting.axes.tp)
    position = {node: float(index) for index, node in enumerate(graph.nodes)}
    for node in [node for node in graph.nodes if _is_sum(node) and node in linear.after_reduce]:
        region = _region(node, linear, position)
        if sum(map(linear.is_reduce, region)) > 1:
            while len(node.users) == 1 and is_cast(user := next(iter(node.users))) and not is_mutated(user):
                if val(user).itemsize > val(node).itemsize:
                    break
                region.append(node := user)  # fp32 adapters on a bf16 base: the wire stays bf16
            reduce = _merge(graph, region, linear)
            linear.after_reduce.add(reduce)
            position[reduce] = position[node] + 0.5
    return graph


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


def _merge(graph: Graph, region: list[Node], linear: Linearity) -> Node:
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
        for index, source in enumerate(node.args):
            if isinstance(source, Node) and source not in partial:
                with graph.inserting_before(node):
                    is_addend = _is_sum(node) or (op_name(node) == "linear" and index == 2)
                    node.update_arg(
                        index, move.collective(pairs.once, source) if is_addend else move.copied(source).node
                    )
    with graph.inserting_after(region[-1]):
        reduce = move.collective(pairs.reduce, region[-1])
    region[-1].replace_all_uses_with(reduce, lambda user: user is not reduce)
    return reduce
