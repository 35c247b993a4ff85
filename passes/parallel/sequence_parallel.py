"""Split by tokens the replicated work that follows an all-reduce: the residual stream, its norms and its dropout.

The all-reduce becomes a reduce-scatter, and the next `copy` an all-gather, which together send as much as before.
Weights that meet the split values pass through `copy`, so their gradients are summed.
"""

from torch.fx import Graph, Node

from tpcompile.compat.dispatch import OpOverload
from tpcompile.distributed import Axis
from tpcompile.ops import pairs
from tpcompile.ops.pairs import REPLICATED, SPLIT, gather_tokens, scatter_tokens
from tpcompile.passes.ir import Emitter, Setting, remove_dead, with_operands
from tpcompile.passes.ir.facts import facts, is_mutated, is_tensor, placed, placement, shape, val
from tpcompile.passes.ir.graph import (
    aten,
    concrete,
    is_pair,
    is_random,
    operands,
    readers_past,
    touches_mutated,
    weight_only,
)
from tpcompile.passes.parallel.place_copies import is_copy, place_copies
from tpcompile.passes.parallel.values import Mover, use_rank_rng
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.kinds import Dims, Reshape, Slice
from tpcompile.passes.rules.marks import Labels, same, same_shape
from tpcompile.passes.rules.table import Trait, has_trait, rule_for


def sequence_parallel(graph: Graph, setting: Setting) -> Graph:
    axis = setting.axes.tp
    if not setting.sequence_parallel or not (cut := _cut_by_tokens(graph, axis)):
        return graph
    own: dict[Node, Node] = {}
    emit = Emitter(graph)
    move = Mover(emit, axis)
    for node in cut:
        emit.like = node
        with graph.inserting_before(node):
            own[node] = _on_own_rows(move, node, own)
        if is_random(node):
            use_rank_rng(own[node], axis, setting.device)
    for node in reversed(cut):
        if node.users:
            _gather(move, node, own[node])
        graph.erase_node(node)
    return place_copies(remove_dead(graph), setting)


def _cut_by_tokens(graph: Graph, axis: Axis) -> list[Node]:
    cut: set[Node] = set()
    weights = weight_only(graph)
    for node in graph.nodes:
        if not is_tensor(node) or val(node).ndim < 2 or is_mutated(node) or not val(node).is_contiguous():
            continue
        follows = placement(node, axis) is REPLICATED and cut.intersection(node.all_input_nodes)
        if is_pair(node, pairs.reduce, axis):
            if node not in weights and concrete(shape(node)[-1]) not in (None, 1):  # not a norm's statistic
                cut.add(node)
        elif follows and (_keeps_rows(node) or _works_by_row(node, cut)):
            cut.add(node)
    for node in reversed(graph.nodes):
        if node in cut and (node.target is pairs.reduce or _keeps_rows(node)) and not cut.intersection(node.users):
            cut.remove(node)
    return [node for node in graph.nodes if node in cut]


def _keeps_rows(node: Node) -> bool:
    """Whether the node gives the same rows in the same order, under other leading dimensions."""
    if not has_trait(node.target, Trait.MOVES) or not isinstance(rule_for(node), Reshape | Slice) or is_mutated(node):
        return False
    before, after = val(operands(node)[0]), val(node)
    keeps_features = (
        min(before.ndim, after.ndim) > 1 and dimensions.destination(node, before.ndim - 1) == after.ndim - 1
    )
    return keeps_features and same(before.numel(), after.numel())


def _by_row(operand: Node, labels: Labels, rows: Labels) -> bool:
    return any(label in rows and concrete(size) != 1 for label, size in zip(labels, shape(operand), strict=True))


def _works_by_row(node: Node, cut: set[Node]) -> bool:
    """Whether each row of the result comes from that row of some operands, and from the whole of the others."""
    if not isinstance(node.target, OpOverload) or touches_mutated(node) or not isinstance(rule := rule_for(node), Dims):
        return False
    if rule.sized or rule.joins is not None or None in (rows := rule.result[:-1]) or rule.normalized.intersection(rows):
        return False
    for operand, labels in zip(operands(node), rule.operands, strict=True):
        if operand in cut and (labels[:-1] != rows or not same_shape(shape(operand)[:-1], shape(node)[:-1])):
            return False
        if _by_row(operand, labels, rows) and (len(labels) < 2 or labels[:-1] != rows[1 - len(labels) :]):
            return False
    return True


def _on_own_rows(move: Mover, node: Node, own: dict[Node, Node]) -> Node:
    emit, sources = move.emit, operands(node)
    if node.target is pairs.reduce:
        return emit(scatter_tokens, sources[0], list(shape(node)), True, *move.names())
    if _keeps_rows(node):
        return move.reshape(own[sources[0]], [*[1] * (len(shape(node)) - 2), *shape(own[sources[0]])[-2:]])
    rule = rule_for(node)
    assert isinstance(rule, Dims)
    if rule.indexed is not None and sources[1] not in own:
        sources = [sources[0], move.checked(sources[1], shape(sources[0])[rule.indexed])]

    def part(source: Node, labels: Labels) -> Node:
        if source in own:
            return own[source]
        if not _by_row(source, labels, rule.result[:-1]):
            return move.copied(source).node
        spread = emit(aten.expand.default, source, [*shape(node)[:-1], shape(source)[-1]])
        return emit(scatter_tokens, spread, list(shape(spread)), False, *move.names())

    args, kwargs = with_operands(node, map(part, sources, rule.operands))
    return emit(node.target, *args, **kwargs)


def _reaches_copy(node: Node, axis: Axis) -> bool:
    return any(is_copy(reader, axis) for reader in readers_past([node], _keeps_rows)[1])


def _gather(move: Mover, node: Node, own: Node) -> None:
    """Give the node's remaining users all the rows, as late as can be."""
    first, summed = min(node.users), any(_reaches_copy(user, move.axis) for user in node.users)
    move.emit.like = node if first.op == "output" or facts(first).eager else first
    with node.graph.inserting_before(node.next if move.emit.like is node else first):
        whole = move.emit(gather_tokens, own, list(shape(node)), summed, *move.names())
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
