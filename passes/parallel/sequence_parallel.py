"""Split by tokens the replicated work that follows an all-reduce: the residual stream, its norms and its dropout.

The all-reduce becomes a reduce-scatter, and the next `copy` an all-gather, which together send as much as before.
Weights that meet the split values pass through `copy`, so their gradients are summed.
"""

from torch.fx import Graph, Node

from tpcompile.compat.dispatch import OpOverload
from tpcompile.distributed import Axis
from tpcompile.ops import pairs
from tpcompile.ops.pairs import REPLICATED, SPLIT
from tpcompile.passes.ir import Setting, remove_dead
from tpcompile.passes.ir.facts import facts, is_mutated, is_tensor, placed, placement, shape, val
from tpcompile.passes.ir.graph import (
    concrete,
    is_pair,
    is_random,
    operands,
    readers_past,
    touches_mutated,
    weight_only,
)
from tpcompile.passes.parallel.place_copies import is_copy, place_copies
from tpcompile.passes.parallel.splitter import Splitter
from tpcompile.passes.parallel.values import Mover, use_rank_rng
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.kinds import Dims, Reshape, Slice
from tpcompile.passes.rules.marks import same, same_shape
from tpcompile.passes.rules.parts import Part, Step, along
from tpcompile.passes.rules.table import Trait, has_trait, rule_for


def sequence_parallel(graph: Graph, setting: Setting) -> Graph:
    axis = setting.axes.tp
    if not setting.sequence_parallel or not (cut := _cut_by_tokens(graph, axis)):
        return graph
    splitter = Splitter(graph, axis)
    for node, step in cut.items():
        splitter.emit.like = node
        with graph.inserting_before(node):
            if node.target is pairs.reduce:
                splitter.own[node] = splitter.scattered(operands(node)[0], shape(node), step.result, summed=True)
                splitter.parts[node] = step.result
                continue
            own = splitter.run(node, step.result, splitter.operands_of(node, step))
        if is_random(node):
            use_rank_rng(own, axis, setting.device)
    for node in reversed(cut):
        if node.users:
            _gather(splitter, node)
        graph.erase_node(node)
    return place_copies(remove_dead(graph), setting)


def _cut_by_tokens(graph: Graph, axis: Axis) -> dict[Node, Step]:
    cut: dict[Node, Step] = {}
    weights = weight_only(graph)
    for node in graph.nodes:
        if not is_tensor(node) or val(node).ndim < 2 or is_mutated(node) or not val(node).is_contiguous():
            continue
        if is_pair(node, pairs.reduce, axis):
            if node not in weights and concrete(shape(node)[-1]) not in (None, 1):  # not a norm's statistic
                cut[node] = Step(_rows(node), ())
        elif placement(node, axis) is REPLICATED and not cut.keys().isdisjoint(node.all_input_nodes):
            if _keeps_rows(node):
                cut[node] = Step(_rows(node), ((shape(operands(node)[0]), _rows(operands(node)[0])),))
            elif step := _by_row(node, cut):
                cut[node] = step
    for node in list(reversed(cut)):
        if (node.target is pairs.reduce or _keeps_rows(node)) and cut.keys().isdisjoint(node.users):
            del cut[node]
    return cut


def _rows(node: Node) -> Part:
    return Part(tuple(range(len(shape(node)) - 1)))


def _keeps_rows(node: Node) -> bool:
    """Whether the node gives the same rows in the same order, under other leading dimensions."""
    if not has_trait(node.target, Trait.MOVES) or not isinstance(rule_for(node), Reshape | Slice) or is_mutated(node):
        return False
    before, after = val(operands(node)[0]), val(node)
    keeps_features = (
        min(before.ndim, after.ndim) > 1 and dimensions.destination(node, before.ndim - 1) == after.ndim - 1
    )
    return keeps_features and same(before.numel(), after.numel())


def _by_row(node: Node, cut: dict[Node, Step]) -> Step | None:
    """Return the step, if each row of the result comes from that row of some operands and the whole of the others."""
    if not isinstance(node.target, OpOverload) or touches_mutated(node) or not isinstance(rule := rule_for(node), Dims):
        return None
    step = None if rule.sized or rule.joins is not None else along(node, rule, rule.result[:-1])
    for source, wanted in zip(operands(node), step.operands, strict=True) if step else ():
        if source in cut and not (wanted and wanted[1] == _rows(source) and same_shape(wanted[0], shape(source))):
            return None
    return step


def _reaches_copy(node: Node, axis: Axis) -> bool:
    return any(is_copy(reader, axis) for reader in readers_past([node], _keeps_rows)[1])


def _gather(splitter: Splitter, node: Node) -> None:
    """Give the node's remaining users all the rows, as late as can be."""
    move = splitter.move
    first, summed = min(node.users), any(_reaches_copy(user, move.axis) for user in node.users)
    move.emit.like = node if first.op == "output" or facts(first).eager else first
    with node.graph.inserting_before(node.next if move.emit.like is node else first):
        whole = splitter.gathered(node, summed)
    node.replace_all_uses_with(whole)
    if summed:
        _absorb_copies(move, whole)


def _absorb_copies(move: Mover, node: Node) -> None:
    """Drop the copies of a node whose gradient is now summed over tp, and have replicated readers count once."""
    placed(node, move.axis, SPLIT)
    for user in list(node.users):
        if is_copy(user, move.axis):
            user.replace_all_uses_with(node)
        elif _reaches_copy(user, move.axis):
            _absorb_copies(move, user)
        else:
            move.emit.like = user
            with node.graph.inserting_before(user):
                left = move.collective(pairs.leave, node, None)
            facts(left).eager = user.op == "output" or facts(user).eager
            user.replace_input_with(node, left)
