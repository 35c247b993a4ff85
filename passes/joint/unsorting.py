"""Rows that go back from the experts' sorted order are read by their tokens, and not written to them.

A read fuses with what follows it, such as the weighted sum of a token's rows. It also needs no atomic additions, which
in bf16 are slow and round at each one.
"""

import operator

import torch
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import is_surely_contiguous
from tpcompile.passes.joint.nodes import Before, arguments, aten, has_shape, value

_SORTS = (aten.sort.default, aten.sort.stable)


def read_sorted_rows(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.index_put.default):
        base, indices, rows, *_ = arguments(node)
        if len(indices) != 1 or not (found := _order_behind(indices[0])) or not _fills_each_row(node, *found):
            continue
        add, (order, top) = Before(node), found
        if top == 1:
            result = add(aten.index.Tensor, rows, [_inverse(add, order)])
        else:
            by_token = add(aten.view.default, _inverse(add, order), [add.size(base, 0), top])
            result = add(aten.sum.dim_IntList, add(aten.index.Tensor, rows, [by_token]), [1])
        add.replace_by(add(aten.clone.default, result, memory_format=torch.contiguous_format))


def _order_behind(index: Node) -> tuple[Node, int] | None:
    """Return `order` and `top`, if the index is `order // top` of the order that a sort has given."""
    top = 1
    if index.target is aten.div.Tensor_mode and index.kwargs.get("rounding_mode"):
        index, top = arguments(index)
    is_order = index.target is operator.getitem and index.args[1] == 1 and arguments(index)[0].target in _SORTS
    return (index, top) if is_order and type(top) is int and top > 0 else None


def _fills_each_row(node: Node, order: Node, top: int) -> bool:
    """Whether the op writes each row once, or adds `top` rows to each row of zeros."""
    base, _, rows, *adds = arguments(node)
    count, *features = value(base).shape
    is_zeros = base.target is aten.full.default and base.args[1] == 0
    return (
        (is_zeros if any(adds) else top == 1)
        and has_shape(order, [count * top])
        and has_shape(rows, [count * top, *features])
        and value(rows).dtype == value(node).dtype
        and value(node).is_floating_point()
        and is_surely_contiguous(value(node))
    )


def _inverse(add: Before, order: Node) -> Node:
    length, options = add.size(order, 0), {"dtype": torch.int64, "device": value(order).device}
    places = add(torch.ops.prims.iota.default, length, start=0, step=1, requires_grad=False, **options)
    return add(aten.index_put.default, add(aten.empty.memory_format, [length], **options), [order], places)
