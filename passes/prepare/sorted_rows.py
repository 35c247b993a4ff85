"""Write every move of the experts' rows into sorted order, or back, as `rows[index]`, which cp can keep on one rank."""

from torch.fx import Graph, Node

from tpcompile.passes.ir import Emitter, Setting, remove_dead
from tpcompile.passes.ir.facts import needs_grad, shape, val
from tpcompile.passes.ir.graph import arg, aten, op_name, operands, touches_mutated
from tpcompile.passes.rules.experts import grouped_products, sort_behind
from tpcompile.passes.rules.marks import same, same_shape

_READS = ("index_select", "gather")
_WRITES = ("index_copy", "index_put", "index_add", "scatter_add")


def sorted_rows(graph: Graph, setting: Setting) -> Graph:
    return spell_as_reads(graph) if setting.axes.cp.size > 1 else graph


def spell_as_reads(graph: Graph) -> Graph:
    if not grouped_products(graph):
        return graph
    for node in list(graph.nodes):
        if op_name(node) in _READS + _WRITES and not touches_mutated(node) and (index := _index_of_rows(node)):
            emit = Emitter(graph, node)
            with graph.inserting_before(node):
                if op_name(node) in _READS:
                    node.replace_all_uses_with(emit(aten.index.Tensor, operands(node)[0], [index]))
                elif result := _unsorted(emit, node, index):
                    node.replace_all_uses_with(result)
    return remove_dead(graph)


def _index_of_rows(node: Node) -> Node | None:
    """Return the op's index as a vector, if it moves whole rows in the order of a sort."""
    whole, index, *_ = operands(node)
    if (arg(node, "indices") != [index]) if op_name(node) == "index_put" else arg(node, "dim") != 0:
        return None
    if op_name(node) in ("gather", "scatter_add"):
        if not same_shape(shape(index)[1:], shape(whole)[1:]):
            return None
        while op_name(index) in ("expand", "unsqueeze", "reshape", "view"):
            before, after = shape(operands(index)[0]), shape(index)
            is_column = bool(after) and same_shape(before, [after[0], *[1] * (len(before) - 1)])
            if not is_column or (op_name(index) == "expand" and len(before) != len(after)):
                return None
            index = operands(index)[0]
    return index if sort_behind(index) else None


def _unsorted(emit: Emitter, node: Node, index: Node) -> Node | None:
    """Return the same result by reading, if the op fills each row once or adds equally many rows to each."""
    (base, _, rows), (order, top) = operands(node), sort_behind(index) or (index, 1)
    count, *features = shape(base)
    if not same(count * top, shape(order)[0]) or not same_shape(shape(rows), [count * top, *features]):
        return None
    adds = op_name(node) in ("index_add", "scatter_add") or arg(node, "accumulate")
    if not adds and (top > 1 or (needs_grad(base) and not _is_blank(base))):
        return None
    if adds and (arg(node, "alpha") not in (None, 1) or not val(node).is_floating_point()):
        return None
    inverse = emit(aten.argsort.default, order)
    if not adds and rows.target is aten.arange.default:
        return emit.cast(inverse, val(node).dtype)
    result = emit(aten.index.Tensor, rows, [inverse])
    if not adds:
        return result
    result = emit(aten.sum.dim_IntList, emit(aten.reshape.default, result, [count, top, *features]), [1])
    return result if _is_blank(base) else emit(aten.add.Tensor, base, result)


def _is_blank(node: Node) -> bool:
    """Whether the op makes zeros, or a tensor that is not written."""
    made = op_name(node).removeprefix("new_").removesuffix("_like")
    return made in ("empty", "zeros") or (made == "full" and arg(node, "fill_value") == 0)
