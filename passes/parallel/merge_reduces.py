"""Keep sums partial for as long as ops are linear, so that several all-reduces become one.

That is how a row adapter joins its base layer's all-reduce, and how a parallel attention and MLP share one.
"""

from __future__ import annotations

import heapq

from torch.fx import Graph, Node

from tpcompile.ops import pairs
from tpcompile.passes.ir.emitter import Emitter
from tpcompile.passes.ir.graph import arg, aten, is_cast, is_pinned, op_name, operands, origin, weight_only
from tpcompile.passes.ir.setting import Setting
from tpcompile.passes.parallel.values import Mover

_REARRANGING = ("reshape", "squeeze", "unsqueeze", "transpose", "permute", "slice", "clone", "neg", "dropout")


def _is_sum(node: Node) -> bool:
    return node.target in (aten.add.Tensor, aten.sub.Tensor) and len(operands(node)) == 2


def _is_linear(node: Node, operand: Node, weights: set[Node]) -> bool:
    """Whether `node` is linear in `operand`, give or take an addend, with only weights for factors."""
    if is_pinned(node) or any(map(is_pinned, node.all_input_nodes)) or node.meta.get("kind") in ("split", "partial"):
        return False
    if _is_sum(node) or is_cast(node) or op_name(node) in _REARRANGING:
        return True
    sources = operands(node)
    if operand in weights or sources.count(operand) > 1 or any(s not in weights for s in sources if s is not operand):
        return False
    if op_name(node) == "div":
        return sources[0] is operand and arg(node, "rounding_mode") is None
    return op_name(node) in ("mul", "matmul", "mm") or (op_name(node) == "linear" and sources[0] is operand)


def after_reduce(graph: Graph) -> set[Node]:
    """The all-reduces, and the values that are linear in one."""
    weights, found = weight_only(graph), set()
    for node in graph.nodes:
        if node.target is pairs.reduce or any(
            s in found and _is_linear(node, s, weights) for s in node.all_input_nodes
        ):
            found.add(node)
    return found


def merge_reduces(graph: Graph, setting: Setting) -> Graph:
    weights, candidates = weight_only(graph), after_reduce(graph)
    position = {node: float(index) for index, node in enumerate(graph.nodes)}
    for node in [node for node in graph.nodes if _is_sum(node) and node in candidates]:
        region = _region(node, candidates, weights, position)
        if sum(member.target is pairs.reduce for member in region) > 1:
            while len(node.users) == 1 and is_cast(user := next(iter(node.users))) and not is_pinned(user):
                if user.meta["val"].itemsize > node.meta["val"].itemsize:
                    break
                region.append(node := user)  # fp32 adapters on a bf16 base: the wire stays bf16
            reduce = _merge(graph, region, setting)
            candidates.add(reduce)
            position[reduce] = position[node] + 0.5
    return graph


def _region(last: Node, candidates: set[Node], weights: set[Node], position: dict[Node, float]) -> list[Node]:
    """The all-reduces whose results serve only `last`, and the nodes between, in graph order."""
    members, queue = {last: None}, [(-position[last], last)]
    while queue:
        node = heapq.heappop(queue)[1]
        if node is not last:
            serves = all(user in members and _is_linear(user, node, weights) for user in node.users)
            if node in members or not serves or origin(node).checkpoint != origin(last).checkpoint:
                continue
            members[node] = None
        if node.target is not pairs.reduce:
            for source in node.all_input_nodes:
                if source in candidates and (entry := (-position[source], source)) not in queue:
                    heapq.heappush(queue, entry)
    region: list[Node] = []
    for node in reversed(members):
        if node.target is pairs.reduce or any(source in region for source in node.all_input_nodes):
            region.append(node)
    return region


def _merge(graph: Graph, region: list[Node], setting: Setting) -> Node:
    emit, partial = Emitter(graph), set(region)
    move = Mover(emit, setting.axes.tp)
    for node in region:
        emit.like = node
        if node.target is pairs.reduce:
            partial.add(operands(node)[0])
            node.replace_all_uses_with(operands(node)[0])
            graph.erase_node(node)
            continue
        node.meta["kind"] = "partial"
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
    reduce.meta["kind"] = "replicated"
    return reduce
