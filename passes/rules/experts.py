"""Recognising the parts of a mixture of experts: its stacks of weights, its routing, and its work on sorted rows."""

import operator

from torch.fx import Graph, Node

from tpcompile.ops.grouped import grouped_product
from tpcompile.ops.quantized import dequantize
from tpcompile.passes.ir.facts import is_mutated, is_tensor, shape, val
from tpcompile.passes.ir.graph import arg, is_weight, op_name, operands, steps_to
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.kinds import Reshape, Slice
from tpcompile.passes.rules.marks import same
from tpcompile.passes.rules.table import Trait, has_trait, rule_for


def grouped_products(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=grouped_product))


def is_choice(node: Node) -> bool:
    """Whether the op turns scores into indices, which a difference in rounding may change."""
    if op_name(node) not in ("topk", "sort", "argsort", "argmax", "argmin", "max", "min"):
        return False
    results = [node] if is_tensor(node) else node.users
    return val(operands(node)[0]).is_floating_point() and not all(val(each).is_floating_point() for each in results)


def sort_key(order: Node) -> Node | None:
    """Return the vector that the node is the sorting permutation of."""
    sort = operands(order)[0] if order.target is operator.getitem and order.args[1] == 1 else order
    is_sort = op_name(sort) == ("argsort" if sort is order else "sort")
    return operands(sort)[0] if is_sort and len(shape(order)) == 1 else None


def inverted_by(index: Node) -> Node | None:
    """Return the vector whose inverse the index is, provided that is a permutation."""
    key = sort_key(index)
    return None if key is None or arg(index if op_name(index) else operands(index)[0], "descending") else key


def sort_behind(index: Node) -> tuple[Node, int] | None:
    """Return the permutation and the divisor of an index that is `order // top`, or `order` itself."""
    order, top = index, 1
    if op_name(index) == "floor_divide" or (op_name(index) == "div" and arg(index, "rounding_mode")):
        order, top = arg(index, "self"), arg(index, "other")
    return (order, top) if type(top) is int and top > 0 and isinstance(order, Node) and sort_key(order) else None


def keeps_rows(node: Node, operand: int = 0) -> bool:
    """Whether each row of the result comes from that row of the operand, however many there are."""
    rule = rule_for(node)
    if not shape(operands(node)[operand]) or is_mutated(node) or (isinstance(rule, Slice) and rule.dim == 0):
        return False
    if isinstance(rule, Reshape) and shape(node) and same(shape(node)[0], shape(operands(node)[0])[0]):
        # With one row the shapes cannot tell `ids[:, None]` from `ids[None]`.
        return op_name(node) != "unsqueeze" or arg(node, "dim") % len(shape(node)) != 0
    return (node.target is grouped_product and operand == 0) or dimensions.destination(node, 0, operand) == 0


def stack_of(product: Node) -> list[Node]:
    """Return the weight that is a grouped product's stack, and the steps from it to the product. Else nothing."""
    return steps_to(operands(product)[1], is_weight, _keeps_experts)


def _keeps_experts(node: Node) -> bool:
    """Whether the op only views, casts, joins or dequantizes each expert's weights."""
    keeps = has_trait(node.target, Trait.MOVES | Trait.CONVERTS) or op_name(node) == "cat" or node.target is dequantize
    return keeps and keeps_rows(node)
