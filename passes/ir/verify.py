"""The verifier, which runs after every pass if `TPCOMPILE_VERIFY_PASSES` is set, as it is in the tests."""

from collections.abc import Iterator

from torch.fx import Graph, Node

from tpcompile.distributed import Axes, Axis, rng
from tpcompile.ops import loss
from tpcompile.ops.pairs import PARTIAL, REPLICATED, SPLIT
from tpcompile.passes.ir.facts import facts, is_mutated, is_tensor, needs_grad, placement
from tpcompile.passes.ir.graph import describe, op_name, pair_of
from tpcompile.tensors import split


def verify(graph: Graph, axes: Axes, after: str) -> None:
    """Raise if the nodes are out of order, or if a placement changes anywhere but in a collective pair."""
    graph.lint()
    numbers = [number for node in graph.nodes if (number := facts(node).segment) is not None]
    faults = [f"{describe(node)} {fault}" for node in graph.nodes for axis in axes for fault in _faults(node, axis)]
    if faults := faults + ["the segments are out of order"] * (numbers != sorted(numbers)):
        raise AssertionError(f"After the pass {after}, {faults[0]}.")


def _faults(node: Node, axis: Axis) -> Iterator[str]:
    own, sources = placement(node, axis), {s: placement(s, axis) for s in node.all_input_nodes if is_tensor(s)}
    is_cache = any(each.target is split.unwrap for each in (node, *node.all_input_nodes[:1]))
    if is_mutated(node) and own is not REPLICATED and not is_cache:
        yield f"is written in place, but is {own} over {axis.name}"
    if (pair := pair_of(node)) and pair.axis == axis:
        if own is not pair.gives or (pair.takes and set(sources.values()) != {pair.takes}):
            yield f"turns {pair.takes} into {pair.gives}, but its operand is {min(sources.values())} and it is {own}"
        return
    # Losses, compiled regions and the ops that wrap, unwrap and gather tensors keep their own promises.
    if node.target is loss.cross_entropy_rows or (facts(node).eager and node.target is not rng.with_rank_rng):
        return
    for source, theirs in sources.items():
        if theirs is PARTIAL and own is not PARTIAL:
            yield f"reads one term of a sum over {axis.name}, with no reduce"
        elif theirs is REPLICATED and own is not REPLICATED and needs_grad(source) and needs_grad(node):
            yield f"is {own} over {axis.name} and reads a replicated value, with no copy"
        elif theirs is not PARTIAL and PARTIAL in sources.values() and op_name(node) in ("add", "sub"):
            yield f"adds a {theirs} value to every term of a sum over {axis.name}"
        # What follows a `copy` may be whole, so an op that takes no gradient from it may be replicated.
        elif theirs is SPLIT and own is REPLICATED and (needs_grad(node) or not needs_grad(source) or not node.users):
            yield f"is replicated over {axis.name} and reads a split value, with no gather"
