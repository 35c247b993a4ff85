"""What a report says of a pipeline: its stages, what travels between them, and their timetable."""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, Node

from tpcompile.distributed import Axis
from tpcompile.inspection.diff import spelled_shape, weight_in
from tpcompile.inspection.traffic import Collective
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import val
from tpcompile.passes.memory.accounts import Account, accounts_of
from tpcompile.passes.memory.costs import Effect, nbytes
from tpcompile.passes.memory.timeline import Held, Moment, Stage, timeline
from tpcompile.passes.stages.chunks import Chunks, has_stages, stage_of
from tpcompile.passes.stages.timetable import Task, idle_share, most_held
from tpcompile.tensors.pieces import summed_in


@dataclass(frozen=True)
class StageRow:
    #: Those whose weights it stores, and those weights' dense bytes.
    modules: str
    weight_bytes: int
    #: Its share of the matrix work, in forward and backward.
    work: float
    #: The most chunks of micro-batches whose activations it holds at once.
    held: int
    peak_bytes: int


@dataclass(frozen=True)
class Message:
    """A value that one stage sends to another, `count` times in a call."""

    source: int
    target: int
    what: str
    count: int
    bytes: int
    #: Those of its gradient, which goes back.
    gradient_bytes: int
    #: Whether it is a weight that the source stores, such as a tied table.
    is_weight: bool = False


@dataclass(frozen=True)
class Pipeline:
    #: The stage whose memory, work and collectives the report gives.
    stage: int
    stages: list[StageRow]
    micro_batches: int
    messages: list[Message]
    tasks: list[Task]
    #: The share of the timetable for which a stage waits. Every forward counts as 1 there, and every backward as 2.
    idle_share: float


class InStages:
    """One of a call's graphs, which runs on so many micro-batches."""

    def __init__(self, graph: Graph, micro_batches: int, fuses: bool, effects: dict[object, Effect]) -> None:
        self.graph, self.micro_batches = subgraph({}, graph.nodes), micro_batches
        self.plan = Chunks(self.graph) if has_stages(self.graph) else None
        self.accounts = accounts_of(self.graph, fuses, effects)

    def on(self, stage: int) -> list[Account]:
        return [own for own in self.accounts if own.stage == stage or self.plan is None]

    def messages(self) -> Iterator[Message]:
        if (plan := self.plan) is None:
            return
        reached, lent = plan.reached(), set[tuple[Node, int]]()
        for at, chunk in enumerate(plan.chunks):
            for node in chunk.inputs:
                has_gradient = bool(reached.get((at, node)))
                if node in plan.makers and (source := plan.chunks[plan.makers[node]].stage) != chunk.stage:
                    size = nbytes(val(node))
                    yield Message(
                        source, chunk.stage, spelled_shape(val(node)), self.micro_batches, size, size * has_gradient
                    )
                elif plan.weights.get(node, chunk.stage) != chunk.stage and (node, chunk.stage) not in lent:
                    lent.add((node, chunk.stage))
                    value, name = val(node), weight_in(node) or spelled_shape(val(node))
                    back = value.numel() * summed_in(value.dtype, torch.float32).itemsize * has_gradient
                    yield Message(plan.weights[node], chunk.stage, name, 1, nbytes(value), back, is_weight=True)

    def collectives(self, found: Mapping[Node, list[Collective]], stage: int) -> Iterator[Collective]:
        """Give those of one stage in a call. `found` has each node's for one run."""
        if (plan := self.plan) is None:
            yield from itertools.chain(*found.values())
            return
        once = [node for node in plan.gathers if stage_of(node) == stage]
        own = [node for chunk in plan.chunks if chunk.stage == stage for node in chunk.nodes] + plan.tail.nodes
        yield from (each for node in (*once, *own * self.micro_batches) for each in found.get(node, ()))
        for message in self.messages():
            if message.source == stage:
                yield from [Collective("forward", "send", "pp", message.bytes)] * message.count
            elif message.target == stage and message.gradient_bytes:
                yield from [Collective("backward", "send", "pp", message.gradient_bytes)] * message.count
        for value in map(val, plan.shared):  # the single numbers of all micro-batches travel together
            together = self.micro_batches if nbytes(value) == value.itemsize else 1
            yield from [Collective("forward", "broadcast", "pp", together * nbytes(value))] * (
                self.micro_batches // together
            )


class Call:
    """A call's graphs on a pipeline. Those with the most micro-batches share a timetable."""

    def __init__(self, graphs: Sequence[InStages], axis: Axis, held: Sequence[Held]) -> None:
        """`held` is what each stage holds apart from the step."""
        self.graphs, self.micro_batches = graphs, max(each.micro_batches for each in graphs)
        main = [each for each in graphs if each.micro_batches == self.micro_batches]
        self.accounts = [own for each in main for own in each.accounts]
        self.beside = [own for each in graphs if each not in main for own in each.accounts]
        first = Stage.of(main[0].graph, axis, self.micro_batches)
        self.first = replace(first, alternates=first.alternates and len(main) == 1)
        self.timelines = [self._timeline(*each) for each in enumerate(held)]
        self.peaks = [max(moment.total for moment in moments) for moments in self.timelines]

    def _timeline(self, number: int, held: Held) -> list[Moment]:
        stage = replace(self.first, number=number)
        moments = timeline(self.accounts, replace(held, stage=stage))
        if not self.beside:
            return moments
        alone = Held(0, 0, stage=replace(stage, micro_batches=1, alternates=False))
        most = max(timeline(self.beside, alone), key=lambda moment: moment.total)  # that stays while the others run
        return [replace(each, bytes=tuple(map(operator.add, each.bytes, most.bytes))) for each in moments]

    def pipeline(self, stage: int, weights: Sequence[Mapping[str, int]]) -> Pipeline:
        """`weights` has the bytes of each stage's parameters, by name."""
        tasks, work = self.first.tasks(self.accounts), Counter[int]()
        for graph in self.graphs:
            for own in graph.accounts:
                work[own.stage] += (own.work + own.backward + own.repeated) * graph.micro_batches
        total = work.total() or 1
        rows = [
            StageRow(_modules(own), sum(own.values()), work[at] / total, most_held(tasks, at).total(), self.peaks[at])
            for at, own in enumerate(weights)
        ]
        messages = [message for graph in self.graphs for message in graph.messages()]
        return Pipeline(stage, rows, self.micro_batches, messages, tasks, idle_share(tasks, len(rows)))


def _modules(names: Mapping[str, int]) -> str:
    """Name the modules of some parameters, with runs of blocks as `layers.0-7`."""
    runs: list[tuple[str, list[int]]] = []
    for name in (each.removeprefix("base_model.model.") for each in names):
        block = re.match(r"(.*?(?<![^.]))(\d+)\.", name)
        path, numbers = (block[1], [int(block[2])]) if block else (name.rpartition(".")[0] or name, [])
        if runs and runs[-1][0] == path and (not numbers or numbers[0] - runs[-1][1][-1] in (0, 1)):
            runs[-1][1].extend(numbers)
        else:
            runs.append((path, numbers))
    return ", ".join(path + "-".join(dict.fromkeys(map(str, own[:1] + own[-1:]))) for path, own in runs)
