"""Rows that go back from the experts' sorted order are read by their tokens, and not written to them.

A read fuses with what follows it, such as the weighted sum of a token's rows. It also needs no atomic additions, which
in bf16 are slow and round at each one.
"""

import operator

import torch
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import is_surely_contiguous
from tpcompile.passes.ir.graph import args_of
from tpcompile.passes.joint.nodes import Before, aten, value
from tpcompile.passes.rules.marks import same_shape


def read_sorted_rows(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.index_put.default):
        base, indices, rows, *adds = args_of(node)
        if len(indices) != 1 or not is_surely_contiguous(value(node)) or not (found := _order_behind(indices[0])):
            continue
        (order, top), (count, *features) = found, value(base).shape
        is_zeros = base.target is aten.full.default and base.args[1] == 0
        fills = same_shape(value(rows).shape, [count * top, *features]) and same_shape(
            value(order).shape, [count * top]
        )
        if not (fills and value(rows).dtype == value(base).dtype and (is_zeros if any(adds) else top == 1)):
            continue
        add, options = Before(node), {"dtype": torch.int64, "device": value(order).device}
        length = add.size(order, 0)
        places = add(torch.ops.prims.iota.default, length, start=0, step=1, requires_grad=False, **options)
        inverse = add(aten.index_put.default, add(aten.empty.memory_format, [length], **options), [order], places)
        if top == 1:
            result = add(aten.index.Tensor, rows, [inverse])
        else:
            by_token = add(aten.view.default, inverse, [add.size(base, 0), top])
            result = add.cast(
                add(aten.sum.dim_IntList, add(aten.index.Tensor, rows, [by_token]), [1]), value(base).dtype
            )
        add.replace_by(add(aten.clone.default, result, memory_format=torch.contiguous_format))


def _order_behind(index: Node) -> tuple[Node, int] | None:
    """Return `order` and `top`, if the index is `order // top` of the order that a sort has given."""
    top = 1
    if index.target is aten.div.Tensor_mode and index.kwargs.get("rounding_mode"):
        index, top = args_of(index)
    is_order = (
        index.target is operator.getitem
        and index.args[1] == 1
        and getattr(index.args[0], "target", None) in (aten.sort.default, aten.sort.stable)
    )
    return (index, top) if is_order and type(top) is int and top > 0 else None
