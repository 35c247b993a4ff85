"""Which buffers a graph changes, and on which of them its results depend."""

from collections.abc import Collection

from torch.fx import Graph, Node

from tpcompile.compat.dispatch import OpOverload
from tpcompile.passes.ir.facts import facts, input_of, is_mutated
from tpcompile.passes.ir.graph import arg


def _buffers(graph: Graph) -> list[Node]:
    return [node for node in graph.find_nodes(op="placeholder") if input_of(node).kind == "buffer"]


def _is_statistic(node: Node) -> bool:
    users = (user for user in node.users if isinstance(user.target, OpOverload))
    return any(node in (arg(user, "running_mean"), arg(user, "running_var")) for user in users)


def changed_in(graph: Graph) -> list[Node]:
    """Return the buffers that it changes. A norm's statistics count in evaluation too, as training wrote them."""
    return [node for node in _buffers(graph) if is_mutated(node) or input_of(node).replaced or _is_statistic(node)]


def read_in(graph: Graph, results: Collection[Node]) -> list[Node]:
    """Return the buffers on which these results depend, and all statistics of norms."""
    waiting = list(results)
    aliases: dict[int | None, list[Node]] = {}
    for node in filter(is_mutated, graph.nodes):
        aliases.setdefault(facts(node).mutated, []).append(node)
    needed: set[Node] = set()
    while waiting:
        if (node := waiting.pop()) not in needed:
            needed.add(node)
            waiting += [*node.all_input_nodes, *aliases.pop(facts(node).mutated, ())]
    return [node for node in _buffers(graph) if node in needed or _is_statistic(node)]
