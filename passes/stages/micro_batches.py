"""Cut a dense graph into three *sections*: a body for each micro-batch, between a prologue and an epilogue.

Those two run on the whole batch. For a language model the prologue makes at most a mask, the body ends in the sum of
the loss, and the epilogue divides that by the count of labels. So the mean is over the whole batch, however its labels
fall into micro-batches.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, map_arg

from tpcompile.compat.sizes import Sizes
from tpcompile.ops import loss
from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import Input, NodeFacts, facts, input_of, is_mutated, is_tensor, shape, val, with_value
from tpcompile.passes.ir.graph import aten, describe, is_random, is_weight, op_name, operands, weight_only
from tpcompile.passes.ir.resizing import given_symbols, resized
from tpcompile.passes.prepare.sorted_rows import spell_as_reads
from tpcompile.passes.rules.table import is_product, reduced_dims
from tpcompile.passes.stages.rows import Labels, Rows, label_rows


class CannotCut(Exception):
    """A graph must run as one micro-batch. The message says why, as a clause."""


@dataclass
class Sections:
    """Each graph takes the whole one's inputs, then the prologue's results. The epilogue also takes the body's."""

    prologue: Graph
    body: Graph
    epilogue: Graph
    symbol: sympy.Symbol
    #: For each input of the body, where it has the rows. `None` for one that each micro-batch gets whole.
    inputs: list[Rows | None]
    #: For each of its results, where that has them. `None` for a total, which is summed over the micro-batches.
    results: list[Rows | None]


class Cutting:
    """It labels a graph once, and may then cut it for different results. It respells some of the graph's ops."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.inputs = graph, graph.find_nodes(op="placeholder")
        if written := next(filter(is_mutated, graph.nodes), None):
            name = input_of(written).name if written.op == "placeholder" else f"the result of {describe(written)}"
            raise CannotCut(f"the model writes to {name}")
        given = (node for node in self.inputs if is_tensor(node) and shape(node) and input_of(node).kind == "data")
        firsts = (size.node.expr for node in given if isinstance(size := shape(node)[0], torch.SymInt))
        if not (symbols := [each for each in dict.fromkeys(firsts) if each in given_symbols(graph)]):
            raise CannotCut("the model's code fixes the number of rows")
        _means_as_sums(spell_as_reads(graph))
        of_weights = weight_only(graph)
        self.weighted = _following(graph, is_weight)
        #: What must be computed only once: it is random, or it is the model's work on the batch.
        self.once = _following(graph, is_random) | (self.weighted - of_weights)
        self.work = {
            node: sum(val(each).numel() for each in operands(node) if each in of_weights and each in self.weighted)
            for node in graph.nodes
            if node not in of_weights and is_product(node)
        }
        tried = (self._busiest(label_rows(graph, symbol)) for symbol in symbols)
        work, self.level, self.labels, self.levels = max(tried, key=operator.itemgetter(0))
        mixing = sorted(self.labels.mixing & self.weighted)
        # A tower of its own, as for images, may be larger than what follows. But it has sizes of its own too.
        if not work or 2 * work < sum(size for node, size in self.work.items() if self.labels.has_rows(node)):
            raise CannotCut(f"{describe(mixing[0])} may mix rows" if mixing else "no product runs along the rows")
        early = (node for node in self.labels.mixing if self.levels[node] < self.level or node not in self.weighted)
        self.early = _needed(early, lambda _: False)
        self.early |= {user for node in self.early for user in node.users if user.target is operator.getitem}

    def _busiest(self, labels: Labels) -> tuple[int, int, Labels, dict[Node, int]]:
        """Return the work of the busiest level, and that. A value's level counts the mixing ops that it comes after."""
        levels, work = dict[Node, int](), Counter[int]()
        for node in self.graph.nodes:
            raises = labels.mixing & self.weighted.intersection(node.all_input_nodes)
            after = (levels[x] + (x in raises and node.target is not operator.getitem) for x in node.all_input_nodes)
            levels[node] = max(after, default=0)
            work[levels[node]] += self.work.get(node, 0) * (node in labels.apart)
        [(level, most)] = work.most_common(1)
        return most, level, labels, levels

    def _is_in_body(self, node: Node) -> bool:
        can_be = node in self.labels.apart or node in self.labels.totals
        return can_be and node in self.once and node not in self.early and self.levels[node] <= self.level

    def sections(self, results: Sequence[Any]) -> Sections:
        """Call it in the graph's fake mode."""
        labels, effects = self.labels, [n for n in self.graph.nodes if n.op == "call_function" and val(n) is None]
        ends = [*effects, *(each for each in results if isinstance(each, Node))]
        last = _needed(ends, lambda node: self._is_in_body(node) or (node in self.early and node in self.once))
        leaving = [node for node in _borders(last, ends) if self._is_in_body(node)]
        body = _needed(leaving, lambda x: not self._is_in_body(x) and (x in self.once or x in labels.mixing))
        early = sorted({*_borders(body, ()), *_borders(last, ends)}.difference(leaving))
        if crossing := sorted(labels.sorted.intersection((*early, *leaving))):
            raise CannotCut(f"{describe(crossing[0])} may mix rows")
        prologue = self._graph(_needed(early, lambda _: False), [], early)
        return Sections(
            prologue, self._graph(body, early, leaving, labels.rows), self._graph(last, [*early, *leaving], results),
            labels.symbol, [labels.rows.get(node) for node in (*self.inputs, *early)], [*map(labels.rows.get, leaving)],
        )  # fmt: skip

    def _graph(self, nodes: set[Node], added: list[Node], results: Sequence[Any], sliced: Iterable[Node] = ()) -> Graph:
        """Copy some nodes. Their `added` inputs, and those that are `sliced`, will be contiguous."""
        inputs = {node: replace(facts(node)) for node in self.inputs}
        inputs |= {node: NodeFacts(input=Input(node.name)) for node in added}
        graph, fresh = subgraph(inputs, sorted(nodes - inputs.keys())), {*added, *sliced}
        copies = dict(zip((*inputs, *sorted(nodes - inputs.keys())), graph.nodes, strict=True))
        for node in fresh.intersection(inputs):
            blank = torch.empty(shape(node), dtype=val(node).dtype, device=val(node).device)
            with_value(copies[node], blank.requires_grad_(val(node).requires_grad))
        graph.output(None).args = (map_arg(tuple(results), copies.__getitem__),)
        return graph


def with_rows(sections: Sections, rows: int, hints: dict[Any, int]) -> Graph:
    """Return the body for micro-batches of so many rows."""
    sizes = Sizes(hints, {sections.symbol: rows})
    graph = sizes.compile(lambda: resized(sections.body, sizes))
    for node in (node for node in graph.nodes if op_name(node) == "squeeze"):  # which would drop a single row
        node.target, node.args, node.kwargs = aten.reshape.default, (node.args[0], list(shape(node))), {}
    return graph


def _means_as_sums(graph: Graph) -> None:
    """Write a mean of all elements as a sum and a division, of which micro-batches can share the first."""
    for node in [node for node in graph.nodes if op_name(node) == "mean"]:
        sizes = shape(source := operands(node)[0])
        if not shape(node) and len(reduced_dims(node)) == len(sizes) and val(node).is_floating_point():
            with graph.inserting_before(node):
                emit = Emitter(graph, node)
                total = emit(aten.sum.default, source, dtype=loss.work_dtype(val(node)))
                node.replace_all_uses_with(emit.cast(emit(aten.div.Scalar, total, math.prod(sizes)), val(node).dtype))
            graph.erase_node(node)


def _following(graph: Graph, is_source: Callable[[Node], bool]) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        if is_source(node) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _needed(ends: Iterable[Node], is_given: Callable[[Node], bool]) -> set[Node]:
    """Return the nodes that compute `ends` from the inputs and from given values."""
    found, waiting = set[Node](), list(ends)
    while waiting:
        if (node := waiting.pop()) not in found and (val(node) is None or not is_given(node)):
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _borders(nodes: set[Node], ends: Iterable[Node]) -> list[Node]:
    """Return the values that these nodes read, and the `ends`, but for those among them and the graph's inputs."""
    read = {*ends, *(source for node in nodes for source in node.all_input_nodes)}
    return sorted(node for node in read - nodes if node.op != "placeholder")
