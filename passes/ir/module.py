"""From a graph that holds symbolic sizes and Python objects in its arguments, to a module that can run."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer

from tpcompile.compat import dynamo
from tpcompile.passes.ir.facts import val

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LITERAL = (Node, str, int, float, complex, torch.dtype, torch.device, torch.layout, torch.memory_format, type(None))


def bind_sizes(graph: Graph) -> None:
    """Replace each symbolic size in an argument by nodes that compute it from the graph's inputs."""
    tracer = GraphAppendingTracer(graph)
    inputs = [node for node in graph.find_nodes(op="placeholder") if isinstance(val(node), SYMBOLIC)]
    known: dict[Any, Any] = {val(node).node.expr: Proxy(node, tracer) for node in inputs}

    def bound(value: Any) -> Any:
        if not isinstance(value, SYMBOLIC):
            return value
        expr = value.node.expr
        if not expr.free_symbols:
            return value.node.pytype(expr)
        if expr not in known:
            known[expr] = dynamo.evaluate(expr, known)
        return known[expr].node

    for node in list(graph.nodes):
        with graph.inserting_before(node):
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), bound)


def as_module(graph: Graph) -> GraphModule:
    bind_sizes(graph)
    objects: dict[str, Any] = {}

    def attribute(value: Any) -> Any:
        if isinstance(value, _LITERAL):
            return value
        objects[name := f"{type(value).__name__.lower()}_{len(objects)}"] = value
        return graph.create_node("get_attr", name)

    for node in list(graph.nodes):
        with graph.inserting_before(node):
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), attribute)
    return GraphModule(objects, graph)
