"""Adding nodes to a graph, and removing them."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from tpcompile.distributed import Placement
from tpcompile.passes.ir.facts import NodeFacts, facts, val, with_value
from tpcompile.passes.ir.graph import aten, pair_of, written

_ORDER = {each: index for index, each in enumerate(Placement)}


class Emitter:
    """Adds nodes at the graph's insertion point, and works out their fake values and placements."""

    def __init__(self, graph: Graph, like: Node | None = None) -> None:
        self.graph, self.like = graph, like

    def __call__(self, op: Any, /, *args: Any, **kwargs: Any) -> Node:
        values, keyword_values = map_arg((args, kwargs), val)
        return self.given(op(*values, **keyword_values), op, *args, **kwargs)

    def given(self, value: Any, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
        """Add a node whose fake value is known."""
        node, like = new_call(self.graph, op, args, kwargs), facts(self.like) if self.like else NodeFacts()
        placements = {} if value is None else _placements(node)
        return with_value(node, value, NodeFacts(like.origin, placements=placements, segment=like.segment))

    def eager(self, value: Any, op: Any, /, *args: Any, **kwargs: Any) -> Node:
        """Add a node that stays outside the compiled regions."""
        node = self.given(value, op, *args, **kwargs)
        facts(node).eager = True
        return node

    def items(self, node: Node, replacing: Iterable[Node] = ()) -> list[Node]:
        """Add a node for each of a node's results. They take the placements of those that they are `replacing`."""
        items = [self.given(value, operator.getitem, node, index) for index, value in enumerate(val(node))]
        for item, old in itertools.zip_longest(items, replacing, fillvalue=node):
            facts(item).eager, facts(item).placements = facts(node).eager, facts(old).placements
        return items

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if val(node).dtype == dtype else self(aten._to_copy.default, node, dtype=dtype)

    def placeholder(self, name: str, value: Any, known: NodeFacts) -> Node:
        return with_value(self.graph.placeholder(name), value, known)


def _placements(node: Node) -> dict[str, Placement]:
    """Infer a node's placements: partial if an operand is, else split if one is, unless it is a collective pair."""
    found = [each for source in node.all_input_nodes for each in facts(source).placements.items()]
    placements = dict(sorted(found, key=lambda each: _ORDER[each[1]]))
    return placements | {pair.axis.name: pair.gives} if (pair := pair_of(node)) else placements


def new_call(graph: Graph, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    node = graph.create_node("call_function", target)
    node.args, node.kwargs = args, kwargs  # given to `create_node`, a symbolic size would cause a warning
    return node


def subgraph(inputs: Mapping[Node, NodeFacts], nodes: Iterable[Node], results: Sequence[Node] | None = None) -> Graph:
    """Return a new graph that copies `nodes`, with a placeholder for each of the `inputs` that they read."""
    emit = Emitter(Graph())
    copies = {node: emit.placeholder(f"input_{at}", val(node), inputs[node]) for at, node in enumerate(inputs)}
    for node in nodes:
        copy = emit.graph.create_node(node.op, node.target)
        copy.args, copy.kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = with_value(copy, val(node), replace(facts(node)))
    if results is not None:
        emit.graph.output(tuple(copies[node] for node in results))
    return emit.graph


def remove_dead(graph: Graph) -> Graph:
    def has_effect(node: Node) -> bool:
        if node.op != "call_function" or val(node) is None:
            return True
        return bool(written(node))

    for node in reversed(graph.nodes):
        if not node.users and not has_effect(node):
            graph.erase_node(node)
    return graph


def with_operands(node: Node, new: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the node's arguments with `new` in the places of its `operands`."""
    supply = iter(new)
    return list(map_arg(node.args, lambda _: next(supply))), dict(map_arg(node.kwargs, lambda _: next(supply)))
