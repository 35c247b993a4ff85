"""A block's nodes as a graph of their own, and the node that calls it."""

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

#: In the module paths of a body's nodes, the path of the block that is called.
THE_BLOCK = "<block>"


def call_block(body: GraphModule, *operands: Any) -> tuple[Any, ...]:
    return body(*operands)


def outlined(nodes: list[Node], operands: list[Node], results: list[Node], attributes: Any, depth: int) -> GraphModule:
    """Return a copy of the nodes that knows only the modules inside the block, whose call is at `depth`."""
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in operands}
    for node, copy in copies.items():
        copy.meta = {key: value for key, value in node.meta.items() if key == "example_value"}
    return _completed(graph, nodes, copies, tuple(results), attributes, depth)


def _completed(
    graph: Graph, nodes: list[Node], copies: dict[Node, Node], results: Any, attributes: Any, depth: int
) -> GraphModule:
    own = {node.target: attributes[node.target] for node in nodes if node.op in ("get_attr", "call_module")}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        calls = list(node.meta.get("nn_module_stack", {}).items())[depth - 1 :]
        inner = {key: (path.replace(calls[0][1][0], THE_BLOCK, 1), cls) for key, (path, cls) in calls[1:]}
        copies[node].meta["nn_module_stack"] = inner
    for name, inner_graph in own.items():
        if isinstance(inner_graph, GraphModule):  # as of a checkpoint. Dynamo will prune the results of its own
            *its_nodes, output = inner_graph.graph.nodes
            its_own = {each.target: getattr(inner_graph, each.target) for each in its_nodes if each.op == "get_attr"}
            own[name] = _completed(Graph(), its_nodes, {}, output.args[0], its_own, depth)
            own[name].meta = dict(inner_graph.meta)
    graph.output(torch.fx.map_arg(results, copies.__getitem__))
    return module_of(own, graph)


def module_of(attributes: Any, graph: Graph) -> GraphModule:
    """Return a module whose code is written only if it is called."""
    return _LazyGraphModule(attributes, graph)


def is_plain_fake(value: Any) -> bool:
    return type(value) is FakeTensor
