"""Which of forward's ops run again in backward.

A checkpoint that is one compiled region repeats only what backward reads. So does a selective one, which keeps the
results of products, attention and collectives. Any other runs until it has made the last value that it saved.
Outside a full checkpoint, a compiled region also repeats the all-gathers of sequence parallelism that a product read.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import FakeTensorMode, without_autocast
from tpcompile.ops import pairs
from tpcompile.ops.recomputing import is_costly
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import facts, needs_grad, origin, val
from tpcompile.passes.ir.graph import heads_of, is_random, is_selective, pair_of
from tpcompile.passes.memory.costs import Effect, effect_of, tensors_in
from tpcompile.passes.rules.table import is_product
from tpcompile.passes.schedule.regions import find_regions


@dataclass
class Recomputation:
    """What a graph's backward runs again."""

    nodes: set[Node] = field(default_factory=set)
    #: The multiplications of those nodes that have any.
    work: dict[Node, int] = field(default_factory=dict)


def recomputation_of(graph: Graph, compiles: bool, effects: dict[Any, Effect]) -> Recomputation:
    """`effects` remembers calls, since blocks repeat."""
    copy, found = subgraph({}, graph.nodes), Recomputation()
    originals = dict(zip(copy.nodes, graph.nodes, strict=True))
    regions = [([originals[node] for node in nodes], how) for nodes, how in find_regions(copy, compiles)]
    compiled = {node for nodes, _ in regions for node in nodes} if compiles else set()
    with FakeTensorMode(), torch.enable_grad(), without_autocast():
        for nodes, how in regions if compiles else ():
            if how is None:
                continue
            inside = [node for node in nodes if origin(node).checkpoint is not None]
            saved = [each for node in inside for each in _saved_by(node, effects)]
            if how.ops == "all":
                found.nodes |= _made_again(saved + list(filter(_sends, inside)), set(inside).__contains__)
            elif how.ops == "cheap":
                found.nodes |= _made_again(saved, set(filter(_is_cheap, inside)).__contains__)
            gathers = (node for node in nodes if node.target is pairs.gather_tokens)
            found.nodes.update(itertools.compress(gathers, how.gathers))
        for number, members in itertools.groupby(copy.nodes, lambda node: origin(node).checkpoint):
            if number is not None:
                found.nodes.update(_until_last_saved([originals[node] for node in members], compiled, effects))
        found.nodes = {node for node in found.nodes if not ((pair := pair_of(node)) and pair.aliases)}  # no work
        for node in found.nodes:
            if not facts(node).eager and (is_product(node) or heads_of(node)):
                found.work[node] = effect_of(node, effects).multiplications
    return found


def _saved_by(node: Node, effects: dict[Any, Effect]) -> list[Node]:
    """Return the values that the node's backward reads: operands, and the node itself if it saves what it makes."""
    if not needs_grad(node) or node.target is operator.getitem or pair_of(node):
        return []
    if facts(node).eager:  # it cannot be run here
        return [node]
    given = [source for source in node.all_input_nodes for _ in tensors_in(val(source))]
    return [given[at] if at < len(given) else node for at in effect_of(node, effects).saved]


def _made_again(wanted: Iterable[Node], may_repeat: Callable[[Node], bool]) -> set[Node]:
    found, frontier = set(), list(wanted)
    while frontier:
        if (node := frontier.pop()) not in found and may_repeat(node):
            found.add(node)
            frontier += node.all_input_nodes
    return found


def _until_last_saved(nodes: list[Node], compiled: set[Node], effects: dict[Any, Effect]) -> Iterator[Node]:
    """Give what torch's checkpoint runs again. An op saves its operands before it runs, and a region after."""
    end = len(nodes)
    while end and nodes[end - 1] not in compiled and not _saved_by(nodes[end - 1], effects):
        end -= 1
    if end and (last := nodes[end - 1]) not in compiled and last not in _saved_by(last, effects):
        end -= 1
    return (node for node in nodes[:end] if not is_selective(node) or _is_cheap(node) or is_random(node))


def _sends(node: Node) -> bool:
    """Whether the node has a collective in forward."""
    pair = pair_of(node)
    return pair is not None and not pair.aliases and pair.takes is not pairs.REPLICATED


def _is_cheap(node: Node) -> bool:
    return not (is_product(node) or heads_of(node) or is_costly(node.target) or _sends(node))
