"""Write `cross_entropy(logits[mask], labels[mask])` in Dynamo's graph as a loss that ignores the other rows.

The rows that a mask picks have a number that depends on data. That would break the graph, and cost the fused loss.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from tpcompile.compat import breaks
from tpcompile.compat.tracing import checks_a_size, example_value, put_at

_KEEP_ROWS = ("contiguous", "view", "reshape", "to", "float", "long")


def rewrite(module: GraphModule) -> None:
    """Remove the sizes that depend on a mask, or else have Dynamo break the graph where they start."""
    graph = module.graph
    if not (picks := [node for node in graph.nodes if breaks.picked_by(node) and _is_unsized(node)]):
        return
    losses = [node for node in graph.nodes if node.target is F.cross_entropy]
    found = {loss: chains for loss in losses if (chains := _chains(loss))}
    inside = {node for chains in found.values() for chain in chains for node in chain}
    checks = {node for node in graph.nodes if _only_checks(node)}
    if not inside.issuperset(picks) or any(set(n.users) - inside - checks - set(found) for n in inside):
        return breaks.break_at(picks)
    for loss, (logits, labels) in found.items():
        _ignore_rows(graph, loss, logits, labels)
    for node in reversed(graph.nodes):
        if node in inside or (node in checks and _descends(node, inside)):
            graph.erase_node(node)
    module.recompile()


def _is_unsized(node: Node) -> bool:
    return isinstance(value := example_value(node), torch.Tensor) and has_free_unbacked_symbols(value)


def _arguments(loss: Node) -> dict[str, Any]:
    bound = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _chain(node: Node) -> list[Node] | None:
    """Return the nodes from `x[mask]` to this one, if they only cast and copy it."""
    if breaks.picked_by(node):
        return [node]
    if node.op != "call_method" or node.target not in _KEEP_ROWS or not _is_unsized(source := node.all_input_nodes[0]):
        return None
    is_alike = str(example_value(node).shape) == str(example_value(source).shape)
    return [*before, node] if is_alike and (before := _chain(source)) else None


def _chains(loss: Node) -> list[list[Node]] | None:
    given = _arguments(loss)
    if given["reduction"] not in ("mean", "sum") or (given["size_average"], given["reduce"]) != (None, None):
        return None
    logits, labels = _chain(given["input"]), _chain(given["target"])
    if not (logits and labels) or (example_value(logits[0]).ndim, example_value(labels[0]).ndim) != (2, 1):
        return None
    masks = [chain[0].all_input_nodes[-1] for chain in (logits, labels)]
    # Two masks are equal only if nothing was written between the calls that `_are_equal` compares.
    compared = [] if masks[0] is masks[1] else [node for mask in masks for node in (mask, *mask.all_input_nodes[:1])]
    start = min(logits[0], labels[0], *(node for node in compared if compared.count(node) == 1))
    return [logits, labels] if _are_equal(masks[0], masks[1]) and not _may_write(start, loss) else None


def _are_equal(first: Any, second: Any, depth: int = 2) -> bool:
    """Whether two masks are one, or the same comparison of one tensor."""
    if not (isinstance(first, Node) and isinstance(second, Node)):
        return type(first) is type(second) and bool(first == second)
    if first is second:
        return True
    name = getattr(first.target, "__name__", first.target)
    if not depth or first.target != second.target or name not in ("to", "bool", "ne", "eq", "gt", "ge"):
        return False
    operands = [[*node.args, *node.kwargs, *node.kwargs.values()] for node in (first, second)]
    return len(operands[0]) == len(operands[1]) and all(map(_are_equal, *operands, [depth - 1] * len(operands[0])))


def _may_write(node: Node, end: Node) -> bool:
    """Whether a call from `node` to `end` may write in place, or switch gradients or autocast."""
    while node is not end:
        name = getattr(node.target, "__name__", str(node.target))
        is_effect = not node.users and not _only_checks(node)
        value = example_value(node)
        gives_operand = isinstance(value, torch.Tensor) and any(
            value is example_value(each) for each in node.all_input_nodes
        )
        is_in_place = name.endswith("_") or "out" in node.kwargs or (gives_operand and name not in _KEEP_ROWS)
        if node.op != "placeholder" and (is_effect or is_in_place or "autocast" in name or name == "call_block"):
            return True
        node = node.next
    return False


def _only_checks(node: Node) -> bool:
    """Whether it is one of Dynamo's checks of a size, or a number that only they read."""
    if node.op in ("placeholder", "output") or isinstance(example_value(node), torch.Tensor):
        return False
    is_number = isinstance(example_value(node), int | torch.SymInt | torch.SymBool)
    return checks_a_size(node) or (is_number and all(map(_only_checks, node.users)))


def _descends(node: Node, sources: set[Node]) -> bool:
    return any(each in sources or (_only_checks(each) and _descends(each, sources)) for each in node.all_input_nodes)


def _ignore_rows(graph: Graph, loss: Node, logits: list[Node], labels: list[Node]) -> None:
    def call(method: str, *args: Any) -> Node:
        return put_at(graph.call_method(method, args), loss)

    def cast(chain: list[Node]) -> Node:
        whole = chain[0].all_input_nodes[0]
        for value in map(example_value, chain[1:]):
            whole = call("to", whole, value.device, value.dtype)
        return whole

    given, mask = _arguments(loss), logits[0].args[1]
    with graph.inserting_before(loss):
        rows, targets = (cast(chain) for chain in (logits, labels))
        hidden = call("logical_not", call("to", mask, example_value(labels[-1]).device))
        rows = call("flatten", rows, 0, -2)
        targets = call("flatten", call("masked_fill", targets, hidden, given["ignore_index"]))
    del given["input"], given["target"]
    loss.args, loss.kwargs = (rows, targets), given
