"""Cut one rank's graph into *chunks*: runs of segments, each on the stage that stores their weights.

pp peers have the same graph and the same batch. So each stage makes for itself what needs no weight, such as masks and
positions, and all know the shapes of what travels. Any value may travel to any later chunk, which serves an encoder's
result. A weight that another stage reads, such as a tied table, travels once in a call.
"""

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from torch.fx import Graph, Node

from tpcompile.ops import flat, loss
from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import Input, NodeFacts, facts, input_of, is_mutated, is_tensor, needs_grad, val
from tpcompile.passes.ir.graph import args_of, aten, is_random, runs_foreign_code, written
from tpcompile.tensors import split

_GATHERING = (flat.Block, flat.Block.prefetch, flat.flat_gather)
#: They work with the other data ranks, and each stage has its own of those.
_JOINED = (loss.global_mean, loss.mean_of_rows)


@dataclass
class Chunk:
    stage: int
    nodes: list[Node]
    #: What it reads, with the graph's sizes first, and what later chunks read of it.
    inputs: list[Node]
    outputs: list[Node]

    def graph(self) -> Graph:
        known = {node: facts(node) for node in self.inputs}
        given = {node: NodeFacts(input=x.input or Input(node.name), mutated=x.mutated) for node, x in known.items()}
        return subgraph(given, self.nodes, self.outputs)


class Chunks:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.inputs = graph, graph.find_nodes(op="placeholder")
        self.gathers = graph.find_nodes(op="call_function", target=flat.flat_gather)
        #: The results of those, each with its stage.
        self.weights = {item: stage_of(gather) for gather in self.gathers for item in gather.users}
        self.unwraps = graph.find_nodes(op="call_function", target=split.unwrap)
        self._copy_returned_weights()
        self.given = {*self.inputs, *self.weights, *self.unwraps}
        calls = [n for n in graph.nodes if n.op == "call_function" and n not in self.given]
        calls = [node for node in calls if node.target not in _GATHERING]
        #: What each stage that reads it makes for itself.
        self.anywhere = self._without_weights(calls)
        tail = self._tail(calls)
        runs = self._runs([node for node in calls if node not in self.anywhere and node not in tail])
        #: For each value that a chunk makes, that chunk's number.
        self.makers = {node: at for at, (_, nodes) in enumerate(runs) for node in nodes}
        self.chunks = [self._chunk(stage, nodes) for stage, nodes in runs]
        #: What all stages run last, on the values that they have shared.
        self.tail = self._chunk(-1, tail, graph.output_node().all_input_nodes)
        self.shared = [node for node in self.tail.inputs if node in self.makers]
        #: The inputs that a chunk writes to, each with its stage.
        self.written = {
            node: chunk.stage
            for chunk in self.chunks
            for node in chunk.inputs
            if node in self.given and is_mutated(node) and _writes_to(chunk.nodes, node)
        }

    def _copy_returned_weights(self) -> None:
        output = self.graph.output_node()
        returned = (node for node in self.graph.nodes if node is output or node.target is split.wrap)
        for user in list(returned):
            for weight in filter(self.weights.__contains__, user.all_input_nodes):
                with self.graph.inserting_before(user):
                    user.replace_input_with(weight, Emitter(self.graph, weight)(aten.clone.default, weight))

    def _without_weights(self, calls: list[Node]) -> set[Node]:
        found = {node for node in (*self.inputs, *self.unwraps) if not (needs_grad(node) or is_mutated(node))}
        for node in calls:
            has_effect = val(node) is None or is_mutated(node) or is_random(node) or runs_foreign_code(node)
            if found.issuperset(node.all_input_nodes) and not (has_effect or needs_grad(node) or facts(node).eager):
                found.add(node)
        return found - self.given

    def _tail(self, calls: list[Node]) -> list[Node]:
        """Return the wrapping of split results. Add the means over dp and all after them, if that reads no weight."""
        joined: set[Node] = set()
        for node in calls:
            if node.target in _JOINED or not joined.isdisjoint(node.all_input_nodes):
                joined.add(node)
        sources = [source for node in joined for source in (node, *node.all_input_nodes)]
        is_last = not any(source in self.weights or is_mutated(source) or is_random(source) for source in sources)
        return [node for node in calls if node.target is split.wrap or (is_last and node in joined)]

    def _runs(self, nodes: list[Node]) -> list[tuple[int, list[Node]]]:
        """Give each segment the stage of its first weight that no earlier one has read. Else it stays on the stage."""
        stage, seen, stages = stage_of(self.gathers[0]), set[str](), dict[Node, int]()
        for _, members in itertools.groupby(nodes, lambda node: facts(node).segment):
            segment = list(members)
            read = [source for node in segment for source in node.all_input_nodes if source in self.weights]
            stage = next((self.weights[each] for each in read if _name_of(each) not in seen), stage)
            seen.update(map(_name_of, read))
            stages |= dict.fromkeys(segment, stage)
        for node in nodes:  # a tuple does not travel
            if node.target is operator.getitem:
                stages[node] = stages.get(args_of(node)[0], stages[node])
        runs = [(stage, list(members)) for stage, members in itertools.groupby(nodes, stages.__getitem__)]
        return runs if _keeps_memory_together(runs) else [(runs[0][0], nodes)]

    def _chunk(self, stage: int, nodes: list[Node], results: Iterable[Node] = ()) -> Chunk:
        inside, waiting = set(nodes), [*results, *(source for node in nodes for source in node.all_input_nodes)]
        read = {node for node in self.inputs if not is_tensor(node)}
        while waiting:
            if (node := waiting.pop()) in self.anywhere and node not in inside:
                inside.add(node)
                waiting += node.all_input_nodes
            elif node not in inside:
                read.add(node)
        outputs = list(results) or [node for node in nodes if not inside.issuperset(node.users)]
        return Chunk(stage, sorted(inside), sorted(read), outputs)

    def reached(self) -> dict[tuple[int, Node], int]:
        """Return for each chunk's number and input a bit for each `shared` value whose gradient reaches it there."""
        bits = {node: 1 << at for at, node in enumerate(self.shared)}
        found: dict[tuple[int, Node], int] = {}
        for node in filter(needs_grad, reversed(self.makers)):
            for source in filter(needs_grad, node.all_input_nodes):
                bits[source] = bits.get(source, 0) | bits.get(node, 0)
                if self.makers.get(source) != (at := self.makers[node]):
                    found[at, source] = found.get((at, source), 0) | bits.get(node, 0)
        return found


def has_stages(graph: Graph) -> bool:
    return bool(graph.find_nodes(op="call_function", target=flat.flat_gather))


def stage_of(gather: Node) -> int:
    return int(args_of(args_of(gather)[0])[0].layouts[0].stage)


def _name_of(weight: Node) -> str:
    gather, at = args_of(weight)
    spec, _, *parameters = args_of(args_of(gather)[0])
    return input_of(parameters[spec.owners[at]]).name


def _writes_to(nodes: list[Node], memory: Node) -> bool:
    return any(facts(each).mutated == facts(memory).mutated for node in nodes for each in written(node))


def _keeps_memory_together(runs: list[tuple[int, list[Node]]]) -> bool:
    """Whether each memory that is written in place is read and written in one chunk alone."""
    places: dict[int | None, set[int]] = {}
    for at, (_, nodes) in enumerate(runs):
        for each in filter(is_mutated, (each for node in nodes for each in (node, *node.all_input_nodes))):
            places.setdefault(facts(each).mutated, set()).add(at)
    return all(len(each) == 1 for each in places.values())
