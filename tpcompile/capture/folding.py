"""Leave the repeats of a block out of Dynamo's graph, so that lowering and the passes work on a short model.

A *step* is a call of a block, with the nodes up to the next such call. Where steps repeat, a *period* of them stays,
and its repeats are dropped. The period before it stays too. `unfolding` checks that the passes have rewritten those two
alike, and then puts the repeats back into their result.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.compat.blocks import bodies
from tpcompile.compat.dispatch import tree_leaves
from tpcompile.compat.dynamo import checkpoint_contexts
from tpcompile.compat.tracing import example_value, place_of, put_at
from tpcompile.passes.ir.facts import ModuleCall

#: In steps. Gemma 3's sliding and full attention repeat after 6.
_LONGEST_PERIOD = 12


@dataclass
class Period:
    """Some steps in a row. Inputs and results are given by their places in the whole graph."""

    calls: list[ModuleCall]
    #: The inputs that nothing else reads, such as the blocks' weights.
    inputs: list[int]
    results: list[int]


@dataclass
class Run:
    before: Period
    kept: Period
    dropped: list[Period]
    #: The places of all results that are made before `kept`.
    earlier_results: list[int]


@dataclass
class Fold:
    module: GraphModule
    #: The places of its inputs and results in the whole graph.
    inputs: list[int]
    results: list[int]
    runs: list[Run]

    @staticmethod
    def nothing(module: GraphModule) -> "Fold":
        inputs, results = module.graph.find_nodes(op="placeholder"), tree_leaves(module.graph.output_node().args)
        return Fold(module, list(range(len(inputs))), list(range(len(results))), [])

    def with_repeats(self, field: str, places: Sequence[int]) -> dict[int, int]:
        """Map the whole graph's "inputs" or "results" to the short graph's that stand for them, if among `places`."""
        short = {whole: at for at, whole in enumerate(getattr(self, field))}
        for run in self.runs:
            for period in run.dropped:
                short |= zip(getattr(period, field), map(short.get, getattr(run.kept, field)), strict=True)  # type: ignore[arg-type]
        return {whole: short[whole] for whole in sorted(short) if short[whole] in places}


def fold(module: GraphModule, known: Sequence[Any]) -> Fold | None:
    """Return the short graph, unless nothing repeats. `known` is what the passes are told of each input."""
    if not (steps := _steps(module)):
        return None
    _take_in_constants(module.graph, steps)
    spelling = _Spelling(module, steps, known)
    found = list(_repeats(spelling, 0, len(steps) - 1))  # the last gather of a graph is special
    if not found:
        return None
    runs, stand_ins = [], dict[Node, Node]()
    for start, length, count in found:
        periods = [range(start + at * length, start + (at + 1) * length) for at in range(-1, count + 1)]
        before, kept, *dropped = map(spelling.period, periods)
        earlier = [at for at, node in enumerate(spelling.results) if node < steps[start].nodes[0]]
        runs.append(Run(before, kept, dropped, earlier))
        for at in range(periods[2].start, periods[-1].stop):
            stand_ins |= zip(steps[at].nodes, steps[start + (at - start) % length].nodes, strict=True)
    gone = [period for run in runs for period in run.dropped]
    inputs = sorted(set(range(len(known))).difference(*(period.inputs for period in gone)))
    results = sorted(set(range(len(spelling.results))).difference(*(period.results for period in gone)))
    graph, copies = Graph(), dict[Node, Node]()
    calls = (node for node in module.graph.nodes if node.op not in ("placeholder", "output"))
    for node in (*map(spelling.inputs.__getitem__, inputs), *calls):
        copies[node] = copies[stand_ins[node]] if node in stand_ins else graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[spelling.results[at]] for at in results))
    return Fold(bodies.module_of(module, graph), inputs, results, runs)


@dataclass
class _Step:
    call: ModuleCall
    nodes: list[Node]


def _steps(module: GraphModule) -> list[_Step]:
    steps: list[_Step] = []
    for node in module.graph.nodes:
        if (call := _block_called(module, node)) and not (steps and steps[-1].call == call):
            steps.append(_Step(call, []))
        if steps and node.op != "output":
            steps[-1].nodes.append(node)
    is_flat = all(isinstance(each, Node) for each in module.graph.output_node().args[0])  # type: ignore[union-attr]
    return steps if is_flat else []


def _take_in_constants(graph: Graph, steps: list[_Step]) -> None:
    """Move a literal tensor into the one step that reads it, as a cache's window is made before the first block."""
    places = {node: step for step in steps for node in step.nodes}
    for node in graph.find_nodes(op="call_function", target=torch.tensor):
        users = sorted(user for user in node.users if user.op != "output")
        if not (node in places or node.all_input_nodes) and users and (step := places.get(users[0])):
            users[0].prepend(put_at(node, users[0]))
            step.nodes.insert(step.nodes.index(users[0]), node)


def _block_called(module: GraphModule, node: Node) -> ModuleCall | None:
    """Return the call of the block whose body this node fetches, or that of a checkpoint around such a call."""
    if node.op != "get_attr" or not isinstance(inner := getattr(module, str(node.target), None), GraphModule):
        return None
    if any(user.target is bodies.call_block for user in node.users):
        key, call = next(reversed(place_of(node)[0].items()))
        return ModuleCall(key, *call)
    return next(filter(None, (_block_called(inner, each) for each in inner.graph.nodes)), None)


class _Spelling:
    """For each step, a text that is equal if two steps do the same."""

    def __init__(self, module: GraphModule, steps: list[_Step], known: Sequence[Any]) -> None:
        self.module, self.steps, self.known = module, steps, known
        self.inputs: list[Node] = module.graph.find_nodes(op="placeholder")
        self.results: list[Node] = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
        self.places = {node: (at, index) for at, step in enumerate(steps) for index, node in enumerate(step.nodes)}
        self.input_places = {node: at for at, node in enumerate(self.inputs)}
        self.storages = Counter(map(_storage, self.inputs))
        self.bodies: dict[int, int] = {}
        self.distinct: dict[str, int] = {}
        self.own: list[dict[Node, None]] = [{} for _ in steps]
        self.targets = [repr([self._target(module, node) for node in step.nodes]) for step in steps]
        self.texts = list(map(self._text, range(len(steps))))

    def can_precede(self, first: int, second: int) -> bool:
        """Whether the steps do the same, but that the first may follow a block which Dynamo has traced."""
        ours, theirs = (
            [each for node in self.steps[at].nodes for each in node.all_input_nodes] for at in (first, second)
        )
        shared = (pair for pair in zip(ours, theirs, strict=False) if pair[1] not in self.own[second])
        near = {node for step in self.steps[second - 1 : second + 1] for node in step.nodes}
        return self.targets[first] == self.targets[second] and all(a is b or b in near for a, b in shared)

    def period(self, steps: range) -> Period:
        nodes = [node for at in steps for node in (*self.steps[at].nodes, *self.own[at])]
        return Period(
            [self.steps[at].call for at in steps],
            [self.input_places[node] for at in steps for node in self.own[at]],
            [at for node in nodes if _is_result(node) for at, each in enumerate(self.results) if each is node],
        )

    def _text(self, at: int) -> str:
        def is_read_within(node: Node, steps: tuple[int, ...]) -> bool:
            return all(user.op == "output" or self.places.get(user, (-1,))[0] in steps for user in node.users)

        def name(node: Node) -> Any:
            if (place := self.places.get(node)) and at - place[0] <= 1:
                return at - place[0], place[1]
            is_alone = _storage(node) is None or self.storages[_storage(node)] == 1
            if node.op != "placeholder" or not is_read_within(node, (at,)) or not is_alone:
                return node.name
            self.own[at][node] = None
            known = self.known[self.input_places[node]]
            return list(self.own[at]).index(node), _metadata(node), known, self.results.count(node)

        def uses(node: Node) -> Any:
            return _is_result(node) and self.results.count(node) if is_read_within(node, (at, at + 1)) else node.name

        nodes = self.steps[at].nodes
        return self.targets[at] + repr([(map_arg((node.args, node.kwargs), name), uses(node)) for node in nodes])

    def _target(self, module: GraphModule, node: Node) -> Any:
        if node.op not in ("get_attr", "call_module"):
            return node.op == "placeholder" or (node.target if isinstance(node.target, str) else id(node.target))
        if not isinstance(inner := getattr(module, str(node.target), node), GraphModule):
            return id(inner)
        if id(inner) not in self.bodies:
            places = {each: at for at, each in enumerate(inner.graph.nodes)}
            calls = [(self._target(inner, x), map_arg((x.args, x.kwargs), lambda a: [places[a]])) for x in places]
            text = repr((calls, checkpoint_contexts(inner)))
            self.bodies[id(inner)] = self.distinct.setdefault(text, len(self.distinct))
        return "body", self.bodies[id(inner)]


def _is_result(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _storage(node: Node) -> int | None:
    """Tell apart the memory of plain inputs. One that shares it is no step's own, since a write would reach both."""
    value: Any = example_value(node) if node.op == "placeholder" else None
    return StorageWeakRef(value.untyped_storage()).cdata if bodies.is_plain_fake(value) else None


def _metadata(node: Node) -> str:
    if not isinstance(value := example_value(node), torch.Tensor):
        return str(value)
    return str((value.shape, value.stride(), value.dtype, value.device, value.requires_grad, value.is_leaf))


def _repeats(spelling: _Spelling, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Give, in order, the first step of each period that stays, its length, and how many repeats follow it."""
    texts, best = spelling.texts, (0, 0, 0, 0)
    for length in range(1, _LONGEST_PERIOD + 1):
        equal = 0  # how many steps from `at` on are the same a period later
        for at in reversed(range(start + length, stop - length)):
            equal = equal + 1 if texts[at] == texts[at + length] else 0
            if equal >= length and all(spelling.can_precede(each - length, each) for each in range(at, at + length)):
                best = max(best, (equal // length * length, -length, -at, equal // length))
    dropped, length, at, count = best[0], -best[1], -best[2], best[3]
    if dropped:
        yield from _repeats(spelling, start, at - length)
        yield at, length, count
        yield from _repeats(spelling, at + length + dropped, stop)
