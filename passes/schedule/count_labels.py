"""On a GPU, count a fused loss's ignored rows before the first layer, so that the count travels while layers run."""

from torch.fx import Graph, Node

from tpcompile.distributed import Placement
from tpcompile.ops import counting
from tpcompile.ops.head_loss import head_loss
from tpcompile.ops.head_scores import head_scores
from tpcompile.passes.ir import Emitter, Setting
from tpcompile.passes.ir.facts import facts, is_mutated, origin, val
from tpcompile.passes.ir.graph import Opaque, arg, is_random, is_weight, pair_of
from tpcompile.passes.rules.table import is_product


def count_labels(graph: Graph, setting: Setting) -> Graph:
    for loss in [node for node in graph.nodes if node.target in (head_loss, head_scores)]:
        valid = arg(loss, "valid")
        if setting.token_sizes and valid.op == "placeholder":  # the host has left out the ignored rows
            continue
        if not val(valid).is_cuda or (steps := _movable_ancestors(valid)) is None:
            continue
        if not any(is_product(node) and node < loss for node in graph.nodes):  # the GPU would have nothing to do
            continue
        first = next(node for node in graph.nodes if node.op != "placeholder" and node not in steps)
        for node in steps:
            first.prepend(node)
        with graph.inserting_before(first):
            loss.replace_input_with(valid, Emitter(graph, valid).eager(val(valid), counting.announce, valid))
    return graph


def _movable_ancestors(last: Node) -> list[Node] | None:
    """Return the calls that make a value from the batch alone, in order, if they may run at any time."""
    found, frontier = set(), [last]
    while frontier:
        if (node := frontier.pop()) in found:
            continue
        sends = (pair := pair_of(node)) is not None and pair.takes is not Placement.REPLICATED
        has_effect = is_mutated(node) or is_random(node) or isinstance(node.target, Opaque) or sends
        if has_effect or is_weight(node) or facts(node).eager or origin(node).checkpoint is not None:
            return None
        found.add(node)
        frontier += node.all_input_nodes
    return sorted(node for node in found if node.op != "placeholder")
