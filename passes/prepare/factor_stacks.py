"""Multiply by an adapter's two thin factors in turn, where the model adds their product to a stack of experts.

The sum would be as large as the stack, and so would its gradient.
"""

from torch.fx import Graph, Node

from tpcompile.ops.grouped import grouped_product
from tpcompile.passes.ir import Emitter, Setting, remove_dead
from tpcompile.passes.ir.facts import shape, val
from tpcompile.passes.ir.graph import arg, args_of, aten, is_cast, op_name, operands, touches_mutated
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.experts import grouped_products
from tpcompile.passes.rules.marks import same_shape


def factor_stacks(graph: Graph, setting: Setting) -> Graph:
    waiting = grouped_products(graph)
    for product in waiting:
        waiting += _factored(Emitter(graph, product), product)
    return remove_dead(graph) if waiting else graph


def _factored(emit: Emitter, product: Node) -> list[Node]:
    """Take one adapter out of the product's stack, if it has one. Return the product with what remains."""
    (rows, stack, offsets), transposed = operands(product), False
    while is_cast(stack) or (op_name(stack) == "transpose" and dimensions.destination(stack, 1) == 2):
        stack, transposed = operands(stack)[0], transposed != (not is_cast(stack))
    if stack.target is not aten.add.Tensor or arg(stack, "alpha") != 1 or touches_mutated(stack):
        return []
    for base, term in (terms, terms[::-1]) if len(terms := operands(stack)) == 2 else ():
        scale = 1
        if term.target is aten.mul.Tensor and len(operands(term)) == 1:
            term, scale = args_of(term)
        if _is_thin_product(term) and same_shape(shape(base), shape(stack)) and same_shape(shape(term), shape(stack)):
            break
    else:
        return []

    def times(rows: Node, weights: Node) -> Node:
        weights = emit(aten.transpose.int, weights, 1, 2) if transposed else weights
        return emit(grouped_product, rows, emit.cast(weights, val(rows).dtype), offsets)

    first, second = operands(term)[:: -1 if transposed else 1]
    with emit.graph.inserting_before(product):
        rest = times(rows, base)
        adapter = emit(aten.mul.Tensor, times(times(rows, first), second), scale)
        product.replace_all_uses_with(emit(aten.add.Tensor, rest, adapter))
    return [rest]


def _is_thin_product(node: Node) -> bool:
    if op_name(node) not in ("matmul", "bmm") or touches_mutated(node):
        return False
    left, right = map(shape, operands(node))
    return len(left) == len(right) == 3 and left[0] == right[0] and 2 * left[2] <= min(left[1], right[2])
