"""The first pass: give every node its fake value, keep the layouts that ops read, and remove in-place ops."""

import sys
from dataclasses import replace

from torch import Tensor, strided
from torch.fx import Graph, Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.compat.autograd import base
from tpcompile.compat.dispatch import tree_leaves
from tpcompile.passes.ir import Setting, remove_dead
from tpcompile.passes.ir.facts import facts, needs_grad, origin, val, with_value
from tpcompile.passes.ir.graph import arg, aten, is_cast, is_weight, operands, touches_mutated, written
from tpcompile.passes.prepare.strides import keep_layouts
from tpcompile.passes.prepare.writes import remove_writes


def normalize(graph: Graph, setting: Setting) -> Graph:
    for node in graph.nodes:
        if node.target is aten.detach.default and _is_fresh(source := operands(node)[0]):
            node.replace_all_uses_with(source)  # torch detaches what a factory such as `zeros_like` returns
            graph.erase_node(node)
        elif node.op == "call_function" and val(node) is None:
            args, kwargs = map_arg((node.args, node.kwargs), val)
            with_value(node, node.target(*args, **kwargs))
    for node in graph.nodes:
        if not written(node) and _memories([node]) & _memories(node.all_input_nodes):
            facts(node).origin = replace(origin(node), aliases=True)
    keep_layouts(graph)
    remove_writes(graph, setting)
    _drop_whole_slices(graph)
    _share_casts(graph)
    return remove_dead(graph)


def _memories(nodes: list[Node]) -> set[StorageWeakRef]:
    tensors = (each for each in tree_leaves([val(node) for node in nodes]) if isinstance(each, Tensor))
    return {StorageWeakRef(each.untyped_storage()) for each in tensors if each.layout == strided}


def _is_fresh(node: Node) -> bool:
    return node.op == "call_function" and len(node.users) == 1 and not needs_grad(node) and base(val(node)) is val(node)


def _drop_whole_slices(graph: Graph) -> None:
    """Remove each `x[:]`. Only a symbolic size leaves one, and the graph should not depend on which sizes are."""
    results = set(graph.output_node().all_input_nodes)
    for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        bounds = [arg(node, name) for name in ("start", "end", "step")]
        is_whole = all(type(each) is int for each in bounds) and bounds == [0, sys.maxsize, 1]
        if is_whole and not touches_mutated(node) and node not in results:
            node.replace_all_uses_with(operands(node)[0])


def _share_casts(graph: Graph) -> None:
    """Merge equal casts, so that the linears which read one input under autocast share one `copy`."""
    first: dict[tuple[object, ...], Node] = {}
    results = set(graph.output_node().all_input_nodes)
    for node in graph.nodes:
        if is_cast(node) and not touches_mutated(node) and node not in results:
            key = (node.args[0], val(node).dtype, origin(node).checkpoint)
            # A weight is cast where it is used, so that no cast outlives its block.
            if not is_weight(node.args[0]):
                node.replace_all_uses_with(first.setdefault(key, node))
