"""Adding nodes to a graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from tpcompile.passes.ir.graph import aten, is_eager, val

#: Entries of `meta` that a node passes on to the nodes that replace it.
_INHERITED = ("origin", "segment")


class Emitter:
    """Adds nodes at the graph's insertion point, and works out their fake values."""

    def __init__(self, graph: Graph, like: Node | None = None) -> None:
        self.graph, self.like = graph, like

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        values, keyword_values = map_arg((args, kwargs), val)
        return self.given(op(*values, **keyword_values), op, *args, **kwargs)

    def given(self, value: Any, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = new_call(self.graph, op, args, kwargs)
        if self.like is not None:
            node.meta.update({key: self.like.meta[key] for key in _INHERITED if key in self.like.meta})
        node.meta["val"] = value
        return node

    def eager(self, value: Any, op: Any, *args: Any, **kwargs: Any) -> Node:
        """A node that stays outside the compiled regions."""
        node = self.given(value, op, *args, **kwargs)
        node.meta["eager"] = True
        return node

    def items(self, node: Node) -> list[Node]:
        items = [self.given(value, operator.getitem, node, index) for index, value in enumerate(val(node))]
        for item in items:
            item.meta["eager"] = is_eager(node)
        return items

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if val(node).dtype == dtype else self(aten._to_copy.default, node, dtype=dtype)

    def placeholder(self, name: str, meta: Mapping[str, Any]) -> Node:
        node = self.graph.placeholder(name)
        node.meta.update(meta)
        return node


def new_call(graph: Graph, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    node = graph.create_node("call_function", target)
    node.args, node.kwargs = args, kwargs  # given to `create_node`, a symbolic size would draw a warning
    return node


def copy_nodes(graph: Graph, nodes: Iterable[Node], copies: dict[Node, Node]) -> None:
    """Append copies of `nodes`. `copies` maps what they read from outside, and gains each of them."""
    for node in nodes:
        if node.op == "call_function":
            copy = new_call(graph, node.target, *map_arg((node.args, node.kwargs), copies.__getitem__))
        else:
            copy = graph.create_node(node.op, node.target)
            copy.args = map_arg(node.args, copies.__getitem__)
        copy.meta, copies[node] = dict(node.meta), copy
