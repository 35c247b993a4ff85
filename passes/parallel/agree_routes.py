"""Give tp peers the first one's routing, wherever they sum rows that it has sorted.

Peers compile kernels of their own, which may round differently and so break a near tie in top-k differently. In token
order that affects one token, as rounding would. In expert order it would shift the rows against each other.
"""

import operator

from torch.fx import Graph, Node

from tpcompile.distributed import Axis
from tpcompile.ops import pairs
from tpcompile.passes.ir import Emitter, Setting
from tpcompile.passes.ir.facts import is_tensor, shape, tensor_val
from tpcompile.passes.ir.graph import operands, pair_of
from tpcompile.passes.parallel.values import Mover
from tpcompile.passes.rules.experts import grouped_products, is_choice
from tpcompile.passes.rules.marks import same_shape
from tpcompile.passes.rules.table import Trait, has_trait


def agree_routes(graph: Graph, setting: Setting) -> Graph:
    axis = setting.axes.tp
    exposed = [product for product in grouped_products(graph) if _sends_sorted_rows(product, axis)]
    for choice in sorted({choice for product in exposed for choice in _choices(operands(product)[2])}):
        move, users = Mover(Emitter(graph, choice), axis), list(choice.users)
        with graph.inserting_before(choice.next):
            agreed = move.collective(pairs.reduce, move.collective(pairs.once, choice))
        choice.replace_all_uses_with(agreed, users.__contains__)
    return graph


def _sends_sorted_rows(product: Node, axis: Axis) -> bool:
    """Whether a collective lies between the product and the ops that sort its rows or unsort its results."""
    seen, frontier = {product}, [product]
    while frontier:
        node = frontier.pop()
        if any(_sends(each, axis) for each in (node, *node.users)):
            return True
        users = [user for user in node.users if not _reorders(user)]
        for other in users if _reorders(node) else (*users, *node.all_input_nodes):
            if other not in seen and _is_float(other) and same_shape(shape(other)[:1], shape(product)[:1]):
                seen.add(other)
                frontier.append(other)
    return False


def _sends(node: Node, axis: Axis) -> bool:
    return (pair := pair_of(node)) is not None and pair.axis == axis and node.target is not pairs.once


def _reorders(node: Node) -> bool:
    return has_trait(node.target, Trait.PICKS | Trait.PLACES) and not all(map(_is_float, operands(node)))


def _is_float(node: Node) -> bool:
    return is_tensor(node) and tensor_val(node).is_floating_point()


def _choices(node: Node) -> set[Node]:
    """Return the indices, chosen by scores, that the offsets are made of."""
    found, seen, frontier = set(), {node}, [node]
    while frontier:
        node = frontier.pop()
        if is_choice(operands(node)[0] if node.target is operator.getitem else node):
            found.update([] if _is_float(node) else [node])
        else:
            frontier += [source for source in node.all_input_nodes if source not in seen]
            seen.update(frontier)
    return found
