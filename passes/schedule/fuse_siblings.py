"""Run thin linears that read one input, such as a rank's k and v or the adapters' first factors, as one product.

A thin product leaves most of a device idle, and each reads the whole input. Wide ones gain less than joining their
weights costs. The joined weight is saved for backward, so with dp > 1, where that must stay small, only adapters join.
"""

import itertools
from collections import defaultdict
from typing import Any

from torch.fx import Graph, Node

from tpcompile.passes.ir import Emitter, Setting
from tpcompile.passes.ir.facts import facts, needs_grad, origin, shape
from tpcompile.passes.ir.graph import arg, aten, concrete, is_cast, is_view, readers_past, touches_mutated
from tpcompile.passes.schedule.segments import served_results

_THIN, _THIN_WHEN_GATHERED = 512, 64


def fuse_siblings(graph: Graph, setting: Setting) -> Graph:
    if setting.compile_region is None:  # uncompiled, splitting the result and its gradient costs more than is saved
        return graph
    if setting.is_decoding:  # joining weights takes as long as multiplying one token by them
        return graph
    families: dict[Any, list[Node]] = defaultdict(list)
    served = served_results(graph)
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        weight, bias = arg(node, "weight"), arg(node, "bias")
        thin = _THIN_WHEN_GATHERED if setting.gathers else _THIN
        if len(shape(weight)) != 2 or not 0 < (concrete(shape(weight)[0]) or 0) <= thin:
            continue
        if touches_mutated(node) or not _is_used_inside(node):
            continue
        if bias is None or shape(bias) == shape(weight)[:1]:
            # A weight whose own result gets no gradient must keep `grad is None`.
            place = facts(node).segment, origin(node).checkpoint, served[node], *facts(node).placements.items()
            families[arg(node, "input"), place, needs_grad(weight), bias and needs_grad(bias)].append(node)
    for first, *others in map(sorted, families.values()):
        if joining := [node for node in others if all(_can_precede(source, first) for source in node.all_input_nodes)]:
            _fuse(graph, [first, *joining])
    return graph


def _is_used_inside(node: Node) -> bool:
    """Whether only its own region reads the node. No other would know the strides of a joined result's parts."""
    users = itertools.chain(*readers_past(node.users, is_view))
    return all(facts(user).segment == facts(node).segment and not facts(user).eager for user in users)


def _can_precede(source: Node, first: Node) -> bool:
    return source < first or (is_cast(source) and source.all_input_nodes[0] < first)


def _fuse(graph: Graph, nodes: list[Node]) -> None:
    first = nodes[0]
    emit = Emitter(graph, first)
    for source in (source for node in nodes for source in node.all_input_nodes):
        if source > first:
            first.prepend(source)
    with graph.inserting_before(first):
        weight = emit(aten.cat.default, [arg(node, "weight") for node in nodes])
        bias = arg(first, "bias") and emit(aten.cat.default, [arg(node, "bias") for node in nodes])
        joined = emit(aten.linear.default, arg(first, "input"), weight, bias)
        facts(joined).placements = facts(first).placements
        parts = emit.items(emit(aten.split_with_sizes.default, joined, [shape(node)[-1] for node in nodes], -1))
    for node, part in zip(nodes, parts, strict=True):
        node.replace_all_uses_with(part)
        graph.erase_node(node)
