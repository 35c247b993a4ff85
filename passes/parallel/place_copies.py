"""Move each `copy` to where its backward all-reduce is cheapest.

Every path from a replicated value into rank-local work must cross one `copy`, but any place on the path will do. So the
cheapest set of copies is a minimum cut. For a column adapter it is the input, which the base layer copies anyway, and
A's weight.
"""

import operator

import networkx as nx
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import OpOverload
from tpcompile.distributed import Axis, name_of
from tpcompile.ops import pairs
from tpcompile.ops.grouped import grouped_product
from tpcompile.ops.pairs import REPLICATED, SPLIT
from tpcompile.passes.ir import Emitter, Setting
from tpcompile.passes.ir.blocks import block_of, find_blocks
from tpcompile.passes.ir.facts import facts, is_tensor, needs_grad, placed, placement, shape, val
from tpcompile.passes.ir.graph import concrete, growth, is_pair, is_weight, op_name, operands, touches_mutated
from tpcompile.passes.parallel.merge_reduces import Linearity
from tpcompile.passes.parallel.values import Mover
from tpcompile.passes.rules.marks import same_shape

#: Costs are in elements sent, for a batch of this many tokens. A collective of its own costs `_LATENCY` more.
_TOKENS = 4096
_LATENCY = 4_000_000


def is_copy(node: Node, axis: Axis) -> bool:
    """Whether the node is a `copy` of a replicated value."""
    return is_pair(node, pairs.copy, axis) and node.args[1] == name_of(None)


def _is_plain(node: Node) -> bool:
    """Whether the node is an ATen op, one of its results, or a grouped product."""
    op = operands(node)[0].target if node.target is operator.getitem else node.target
    return op is grouped_product or (isinstance(op, OpOverload) and op.namespace == "aten")


def place_copies(graph: Graph, setting: Setting) -> Graph:
    axis = setting.axes.tp
    linear = Linearity(graph, axis)
    movable: dict[Node, None] = {}
    for node in reversed(graph.nodes):
        if (
            _is_plain(node)
            and needs_grad(node)
            and placement(node, axis) is REPLICATED
            and node not in linear.after_reduce
        ):
            consumers = filter(needs_grad, node.users)
            if not touches_mutated(node) and all(is_copy(user, axis) or user in movable for user in consumers):
                movable[node] = None
    copies = [node for node in graph.nodes if is_copy(node, axis)]
    local = _cheapest(movable, copies, linear.weights) if movable and copies else set()

    emit, blocks = Emitter(graph), find_blocks(list(graph.nodes))
    move = Mover(emit, axis)
    for node in list(graph.nodes):
        if node.op == "output":
            continue
        own = [user for user in node.users if is_copy(user, axis)]
        if node in local:
            target = placed(node, axis, SPLIT)
            if (output := graph.output_node()) in node.users:
                with graph.inserting_before(output):
                    emit.like = None
                    output.replace_input_with(node, emit.eager(val(node), pairs.leave, node, *move.names(None)))
        elif needs_grad(node) and (users := [user for user in node.users if user in local] + own):
            # A copy goes with the block that reads it. One that many read, like an encoder's result, belongs to none.
            readers = [reader for user in users for reader in (user.users if user in own else [user])]
            is_shared = len({block_of(reader, blocks) for reader in readers}) > 1
            stays = is_shared and node.op != "placeholder" and not facts(node).eager
            emit.like = node if stays else min(users)
            with graph.inserting_before(node.next if stays else min(users)):
                target = move.copied(node).node
            for user in users:
                if user not in own:
                    user.replace_input_with(node, target)
        for copy in own:
            copy.replace_all_uses_with(target)
            graph.erase_node(copy)
    return graph


def _cheapest(movable: dict[Node, None], copies: list[Node], weights: set[Node]) -> set[Node]:
    """Return the nodes that should become rank-local."""
    network = nx.DiGraph()
    network.add_nodes_from(["replicated", "local"])
    network.add_edges_from((("replicated", node) for node in movable), capacity=1)  # of equal cuts, move the least
    repeats: dict[Node, float] = {}  # how many rows a value has for each token, as the experts' input has several
    for node in reversed(movable):
        before = max((repeats.get(source, 1) for source in node.all_input_nodes), default=1)
        repeats[node] = before * (max(1, growth(operands(node)[0], node)) if _repeats_rows(node) else 1)
    for consumer in (*movable, *copies):
        end = consumer if consumer in movable else "local"
        for source in filter(needs_grad, consumer.all_input_nodes):
            cost = {"capacity": _cost(source, weights, repeats.get(source, 1))} if is_tensor(source) else {}
            network.add_edge(source, (source, "copy"), **cost)
            network.add_edge((source, "copy"), end)
            if source not in movable:
                network.add_edge("replicated", source)
            elif consumer in movable:
                network.add_edge(consumer, source)
    local = nx.minimum_cut(network, "replicated", "local")[1][1]
    return {node for node in movable if node in local}


def _repeats_rows(node: Node) -> bool:
    picks = op_name(node) in ("index", "index_select", "gather", "repeat", "expand")
    return picks and same_shape(shape(node)[-1:], shape(operands(node)[0])[-1:])


def _cost(node: Node, weights: set[Node], repeats: float) -> int:
    if node in weights:  # a weight itself joins its block's bucket
        return (concrete(val(node).numel()) or _TOKENS) + (_TOKENS if is_weight(node) else _LATENCY // 4)
    return _LATENCY + int(_TOKENS * repeats) * ((concrete(shape(node)[-1]) or _TOKENS) if shape(node) else 0)
