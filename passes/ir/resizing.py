"""Copy a graph into another fake mode, whose sizes are other symbols."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_aggregate

from tpcompile.compat.dispatch import tree_leaves
from tpcompile.compat.sizes import Sizes
from tpcompile.passes.ir.facts import facts, is_tensor, val, with_value
from tpcompile.passes.ir.graph import concrete
from tpcompile.passes.ir.module import SYMBOLIC


def given_symbols(graph: Graph) -> dict[Any, int]:
    """Return the inputs that are symbols, each with its place."""
    inputs = enumerate(map(val, graph.find_nodes(op="placeholder")))
    return {size.node.expr: at for at, size in inputs if isinstance(size, SYMBOLIC) and size.node.expr.is_symbol}


def symbols_of(graph: Graph) -> dict[Any, int] | None:
    """Return `given_symbols`, or `None` if they do not give every size, or if a tensor is sparse."""
    given = given_symbols(graph)
    for value in tree_leaves([val(node) for node in graph.nodes]):
        if isinstance(value, Tensor) and value.layout != torch.strided:
            return None
        if isinstance(value, (Tensor, *SYMBOLIC)) and not free_symbols(value) <= given.keys():
            return None
    return given


def resized(graph: Graph, sizes: Sizes) -> Graph:
    """Call it in the fake mode of `sizes`. The values keep their shapes and strides, but share no memory."""
    new, copies, made = Graph(), dict[Node, Node](), dict[Any, Tensor]()

    def blank(like: Tensor) -> Tensor:
        shape, strides = ([sizes.translated(size) for size in each] for each in (like.shape, like.stride()))
        tensor = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
        return tensor.requires_grad_(like.requires_grad)

    def inner(value: Any) -> Any:
        """Making a fake tensor is slow, and the passes only look at those of ops."""
        if not isinstance(value, Tensor):
            return copies[value] if isinstance(value, Node) else sizes.translated(value)
        key = repr((value.shape, value.stride())), value.dtype, value.device, value.requires_grad
        return made[key] if key in made else made.setdefault(key, blank(value).clone() if key[-1] else blank(value))

    for node in graph.nodes:
        copy, value = new.create_node(node.op, node.target, name=node.name), val(node)
        copy.args, copy.kwargs = map_aggregate((node.args, node.kwargs), inner)
        if node.op == "placeholder" and is_tensor(node):
            value = blank(value) if value.is_leaf else blank(value).clone()
        elif not (node.op == "placeholder" and isinstance(value, torch.SymInt) and concrete(value) is not None):
            # An input that became a constant stays symbolic.
            value = [*map(inner, value)] if isinstance(value, tuple | list) else inner(value)
        copies[node] = with_value(copy, value, replace(facts(node)))
    return new
