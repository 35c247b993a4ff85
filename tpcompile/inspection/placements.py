"""How the ranks hold each value of a graph, in the user's sense.

The passes call a value split as soon as its gradient is a rank's own, as after a `copy`, though all ranks hold all of
it. Here a value is split only if ranks hold different elements.
"""

import operator

from torch.fx import Graph, Node

from tpcompile.distributed import Axes, Axis, Placement
from tpcompile.ops import pairs
from tpcompile.passes.ir.facts import facts, is_tensor, needs_grad, placement
from tpcompile.passes.ir.graph import args_of, is_pair, operands


def placements_in(graph: Graph, axes: Axes) -> dict[Node, dict[str, Placement]]:
    """Return for each node the axes over which its value is split or partial."""
    found: dict[Node, dict[str, Placement]] = {node: {} for node in graph.nodes}
    for axis in axes:
        split: set[Node] = set()
        for node in graph.nodes:
            if placement(node, axis) is Placement.PARTIAL:
                found[node][axis.name] = Placement.PARTIAL
            elif placement(node, axis) is Placement.SPLIT and _differs(node, axis, axis == axes.cp, split):
                found[node][axis.name] = Placement.SPLIT
                split.add(node)
    return found


def _differs(node: Node, axis: Axis, has_whole_weights: bool, split: set[Node]) -> bool:
    if is_pair(node, pairs.gather_tokens, axis) or node.target is pairs.copy_bucket:
        return False
    if (known := facts(node).differs.get(axis.name)) is not None:
        return known
    if not is_tensor(node) and all(placement(item, axis) is not Placement.SPLIT for item in node.users):
        return False  # a loss that joins its ranks' statistics itself
    sources = operands(node)
    if node.target is operator.getitem and sources[0].target is pairs.copy_bucket:
        return operands(sources[0])[args_of(node)[1]] in split
    if is_pair(node, pairs.scatter_tokens, axis):
        return True
    if is_pair(node, pairs.copy, axis) or any(placement(each, axis) is Placement.SPLIT for each in sources):
        return not split.isdisjoint(sources)
    # What is split by itself is a weight, or is made from the rank's number. cp marks the weights that train.
    return not (has_whole_weights and needs_grad(node))
