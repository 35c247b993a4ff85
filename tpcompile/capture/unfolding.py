"""Put the repeats that `folding` has dropped back into a graph that the passes have made of the short one."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from tpcompile.capture.folding import Fold, Period, Run
from tpcompile.passes.ir.facts import (
    REPEATS_APART,
    Input,
    ModuleCall,
    NodeFacts,
    Origin,
    facts,
    input_of,
    origin,
    val,
    with_value,
)
from tpcompile.passes.ir.graph import Opaque, args_of, operands


class DoesNotRepeat(Exception):
    """The passes have not rewritten two periods alike, so the whole graph must go through them."""


class Unfolding:
    """Making it checks that the graph repeats, which is quick. Calling it builds the whole graph."""

    def __init__(self, fold: Fold, inputs: Sequence[Input], graph: Graph) -> None:
        self.fold, self.inputs, self.graph = fold, inputs, graph
        placeholders = graph.find_nodes(op="placeholder")
        #: The inputs of Dynamo's graph, by place, and those that a pass has added.
        self.given, self.added = dict(zip(fold.inputs, placeholders, strict=False)), placeholders[len(fold.inputs) :]
        #: A result is a node, or a symbolic size.
        self.results: dict[int, Any] = dict(zip(fold.results, args_of(graph.output_node())[0], strict=True))
        self.loops = [_Loop(run, graph, self.given, self.results) for run in fold.runs]

    def __call__(self) -> Graph:
        graph, inputs, results = Graph(), dict[int, Node](), dict[int, Any]()
        for place, short in self.fold.with_repeats("inputs", range(len(self.given))).items():
            like = self.given[self.fold.inputs[short]]
            known = replace(facts(like), input=replace(input_of(like), name=self.inputs[place].name))
            inputs[place] = with_value(graph.placeholder(f"input_{place}"), val(like), known)
        # What each node is in the whole graph, and for each loop what it is in each repeat.
        copies = {node: inputs[place] for place, node in self.given.items()}
        for node in self.added:
            copies[node] = with_value(graph.placeholder(node.name), val(node), replace(facts(node)))
        repeats, shift = dict[_Loop, list[_Repeat]](), 0
        for loop in self.loops:
            numbers = range(len(loop.periods))
            repeats[loop] = [_Repeat(loop, at, shift + at * loop.serials, inputs, copies) for at in numbers]
            shift = repeats[loop][-1].shift
        loops = {node: loop for loop in self.loops for node in loop.members}
        latest: _Repeat | None = None
        for node in (each for each in self.graph.nodes if each.op == "call_function"):
            if node not in loops:
                # What follows a loop may have the end of its last block.
                known = replace(facts(node), origin=latest.moved(origin(node)) if latest else origin(node))
                copies[node] = _copy(graph, node, copies.__getitem__, known)
            elif node not in (loop := loops[node]).earlier:
                for repeat in repeats[loop]:
                    repeat.add(graph, [node])
            elif node is loop.period[-1]:
                carried = {each: copies[each] for each in loop.earlier.values()}
                for repeat in repeats[loop]:
                    repeat.copies |= carried
                    repeat.add(graph, loop.period)
                    carried = {earlier: repeat.copies[each] for each, earlier in loop.earlier.items()}
                copies |= {each: repeats[loop][-1].copies[each] for each in loop.period}
                latest = repeats[loop][-1]
        for loop in self.loops:
            for repeat, period in zip(repeats[loop], loop.periods, strict=True):
                own = (map_arg(self.results[place], repeat.find) for place in loop.run.kept.results)
                results |= zip(period.results, own, strict=True)
        results |= {place: map_arg(self.results[place], copies.__getitem__) for place in self.results.keys() - results}
        graph.output(tuple(results[place] for place in sorted(results)))
        return graph


class _Loop:
    """The nodes that one run's kept period has become."""

    def __init__(self, run: Run, graph: Graph, given: dict[int, Node], results: dict[int, Any]) -> None:
        self.run, self.periods = run, [run.kept, *run.dropped]
        nodes = [node for node in graph.nodes if node.op == "call_function"]
        first, second = (_start(period, nodes, given) for period in (run.before, run.kept))
        self.period = nodes[second : 2 * second - first]
        _require(0 < len(self.period) == second - first)
        #: For each of its nodes, the same one in the period before.
        self.earlier = dict(zip(self.period, nodes[first:second], strict=True))
        apart = {origin(node).serial - origin(other).serial for node, other in self.earlier.items()}
        #: How many captured ops a period has.
        self.serials = max(apart)
        # Two nodes may look alike and stem from different ops, if each period has lost others as unused.
        _require(apart <= {0, self.serials})
        self.inputs = [given[place] for place in run.kept.inputs]
        # Passes may unwrap an input at the start of the graph, and wrap a result at its end.
        own = set(self.inputs)
        for node in nodes[:first]:
            own.update([node] if own.intersection(node.all_input_nodes) else [])
        after = set(nodes[2 * second - first :])
        kept, earlier = (_nodes_at(places, results) for places in (run.kept.results, run.earlier_results))
        wrapping = _sources(kept, after.__contains__) & after
        self.members = {*self.period, *own, *wrapping}
        _require(all(user in self.members or user.op == "output" for node in own | wrapping for user in node.users))
        _require(self.members.issuperset(kept) and self.members.isdisjoint(_sources(earlier, after.__contains__)))
        # A size that grows from period to period has no node that could be repeated.
        _require(_sizes_at(run.kept.results, results) == _sizes_at(run.before.results, results))
        before = set(self.earlier.values())
        for node, other in self.earlier.items():
            _require(_spelled(node) == _spelled(other))
            for ours, theirs in zip(operands(node), operands(other), strict=True):
                is_own = ours in own or ours in before
                _require(theirs not in before if is_own else self.earlier.get(ours, ours) is theirs)
                # The passes work out integers, as of masks, and might find something else a few blocks on.
                _require(ours not in before or not isinstance(val(ours), Tensor) or val(ours).is_floating_point())
        names = [input_of(node).name for node in self.inputs]  # the user should read of each block's own
        _require(not any(name in each.what for node in self.period for each in facts(node).fallbacks for name in names))


class _Repeat:
    """One copy of a loop's nodes. The first stands for the kept period itself."""

    def __init__(self, loop: _Loop, number: int, shift: int, inputs: dict[int, Node], outside: Any) -> None:
        self.number, self.shift, self.outside = number, shift, outside
        self.copies = dict(zip(loop.inputs, map(inputs.__getitem__, loop.periods[number].inputs), strict=True))
        calls = [call for period in (loop.run.before, *loop.periods) for call in period.calls]
        length = len(loop.run.kept.calls)
        self.calls = dict(zip(calls[: 2 * length], calls[number * length :], strict=False))
        self._modules = functools.cache(self._modules_for)

    def find(self, node: Node) -> Node:
        return self.copies.get(node) or self.outside[node]

    def add(self, graph: Graph, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.copies[node] = _copy(graph, node, self.find, self._facts(facts(node)))

    def _facts(self, known: NodeFacts) -> NodeFacts:
        def apart(number: Any) -> Any:
            return number if number is None else number + self.number * REPEATS_APART * (-1 if number < 0 else 1)

        at = replace(self.moved(known.origin), checkpoint=apart(known.origin.checkpoint))
        return replace(known, origin=at, segment=apart(known.segment))

    def moved(self, at: Origin) -> Origin:
        return replace(at, modules=self._modules(at.modules), serial=at.serial + self.shift * (at.serial >= 0))

    def _modules_for(self, modules: tuple[ModuleCall, ...]) -> tuple[ModuleCall, ...]:
        """Return the calls of modules with this repeat's block in place of the kept one."""
        if (depth := next((at for at, call in enumerate(modules) if call in self.calls), None)) is None:
            return modules
        old, new = modules[depth], self.calls[modules[depth]]
        inner = modules[depth + 1 :]
        moved = (ModuleCall(f"{new.key}/{key}", path.replace(old.path, new.path), cls) for key, path, cls in inner)
        return (*modules[:depth], new, *moved)


def _require(holds: bool) -> None:
    if not holds:
        raise DoesNotRepeat


def _start(period: Period, nodes: list[Node], given: dict[int, Node]) -> int:
    """Return the place of the period's first node, which is in its first block or gathers its weights."""
    weights = {given[place] for place in period.inputs if input_of(given[place]).sharded}
    inside = (period.calls[0] in origin(node).modules or weights.intersection(node.all_input_nodes) for node in nodes)
    return next((at for at, is_inside in enumerate(inside) if is_inside), len(nodes))


def _nodes_at(places: list[int], results: dict[int, Any]) -> list[Node]:
    """Return the nodes among these results. Those that an earlier run has dropped are not in the short graph."""
    return [node for place in places if isinstance(node := results.get(place), Node)]


def _sizes_at(places: list[int], results: dict[int, Any]) -> list[str]:
    return [str(results[place]) for place in places if not isinstance(results[place], Node)]


def _sources(nodes: Iterable[Node], goes_on: Callable[[Node], bool]) -> set[Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes if goes_on(node) else []
    return found


def _spelled(node: Node) -> Any:
    """Return all that two nodes must share but their operands."""
    target = (node.target.code, node.target.numbering) if isinstance(node.target, Opaque) else node.target
    values = val(node) if isinstance(val(node), tuple | list) else [val(node)]
    tensors = [(each.shape, each.dtype, each.requires_grad) for each in values if isinstance(each, Tensor)]
    return target, repr((map_arg((node.args, node.kwargs), lambda _: None), tensors)), dict(facts(node).placements)


def _copy(graph: Graph, node: Node, find: Callable[[Node], Node], known: NodeFacts) -> Node:
    copy = graph.create_node("call_function", node.target, name=f"node_{len(graph.nodes)}")
    copy.args, copy.kwargs = map_arg((node.args, node.kwargs), find)
    return with_value(copy, val(node), known)
