"""The peak memory and step time of one mesh, from the passes' result for one block of each kind."""

import contextlib
import functools
import itertools
import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from tpcompile.capture.inputs import as_arguments, default_inputs
from tpcompile.capture.trace import trace_step
from tpcompile.compat import dynamo
from tpcompile.compat.dispatch import FakeTensorMode, tree_leaves, without_modes
from tpcompile.compat.modules import repeated_blocks, shortened
from tpcompile.distributed import Axes, Axis
from tpcompile.inspection import timing
from tpcompile.inspection.dry_run import rewrite
from tpcompile.inspection.facts import held_by
from tpcompile.inspection.timing import Seconds
from tpcompile.inspection.traffic import Collective, collectives_of
from tpcompile.ops import flat
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import facts, val
from tpcompile.passes.memory.accounts import Account
from tpcompile.passes.memory.choosing import GIB, MODES, USABLE, Choice, Ladder, budget_for, pipeline_choices
from tpcompile.passes.memory.costs import nbytes
from tpcompile.passes.memory.timeline import Held, Stage, chunks_of, timeline
from tpcompile.passes.planner.plan import deal_experts
from tpcompile.passes.planner.stages import by_module
from tpcompile.passes.schedule.checkpoints import own_inputs
from tpcompile.passes.stages.timetable import idle_share
from tpcompile.runtime.setup import quantized
from tpcompile.runtime.setup.planning import Plan


@dataclass(frozen=True)
class Suggestion:
    #: The keywords of `init_mesh` and of `parallelize`.
    mesh: dict[str, int]
    options: dict[str, Any]
    #: Estimates: of a rank's tensors at their peak, and of the time for the whole global batch.
    peak_bytes: int
    step_seconds: float
    #: The micro-batches of each dp rank that make up that batch. With pp, one call takes the rows of them all.
    accumulation: int
    #: How many blocks the memory budget would make "selective", "full" or "tiles". "host" counts those of them whose
    #: input it would send there.
    blocks: dict[str, int]
    #: An estimate of the host's memory that each rank pins, for those inputs and for what is offloaded.
    host_bytes: int
    #: The global batch's tokens over `step_seconds`, or `None` if the inputs have no token ids.
    tokens_per_second: float | None
    #: The parts of `step_seconds`, on the average rank.
    work_seconds: float
    recompute_seconds: float
    waiting_seconds: float
    #: The parts of `waiting_seconds`, the longest first. A key is an axis, "experts" for their all-to-alls, "bubble"
    #: for a pipeline's idling, "launches" for the host's starting of kernels, or "offload".
    waits: dict[str, float]

    @property
    def code(self) -> str:
        mesh, options = ([f"{key}={value!r}" for key, value in each.items()] for each in (self.mesh, self.options))
        parallelize = ", ".join(["model", "mesh", *options])
        return f"mesh = tpcompile.init_mesh({', '.join(mesh)})\nmodel = tpcompile.parallelize({parallelize})"


class _Whole(NamedTuple):
    """What a pipeline needs to know of the blocks that are not traced."""

    #: For each block's path, those of its kind.
    kinds: dict[str, list[str]]
    #: For each number of stages that the model can have, each weight's stage.
    stages: dict[int, dict[str, int]]

    @staticmethod
    def of(model: nn.Module, sizes: Iterable[int]) -> "_Whole":
        found = _Whole({path: list(kind) for kind in repeated_blocks(model) for path in kind}, {})
        for size in sizes:
            with contextlib.suppress(ValueError):  # it has too few layers
                found.stages[size] = by_module(model, size)
        return found


class Estimate:
    """Called with a mesh and options, it gives their `Suggestion`. It traces one block of each kind."""

    def __init__(
        self, model: nn.Module, call: Any, stands_for: Counter[str], param_dtype: Any, device: timing.Device, node: int,
        whole: "_Whole",
    ) -> None:  # fmt: skip
        self.model, self.call, self.stands_for, self.param_dtype = model, call, stands_for, param_dtype
        self.device, self.per_node, self.whole = device, node, whole
        self.graphs: dict[bool, Any] = {}
        self.decisions: dict[tuple[bool, int, bool], Any] = {}
        self.effects: dict[Any, Any] = {}
        self.watched: dict[Any, Any] = {}

    def traced(self, setting: Setting) -> Any:
        if (deals := setting.deals_experts) not in self.graphs:
            with torch.autocast("cpu", self.param_dtype, enabled=self.param_dtype is not None):
                graph = trace_step(self.model, self.call, setting).graph
            self.graphs[deals] = pipeline.run(pipeline.PREPARE, graph, setting)
        return self.graphs[deals]

    def _planned(self, setting: Setting) -> tuple[Any, Plan]:
        graph, deals, ranks = self.traced(setting), setting.deals_experts, setting.axes.tp.size
        with without_modes():
            if (key := (deals, ranks, setting.float8)) not in self.decisions:
                (plan := Plan(replace(setting, expert_parallel=False), {})).extend(graph)
                self.decisions[key] = plan.decisions
            decisions = self.decisions[key]
            dealt = deal_experts(graph, decisions, setting.axes.storage.dp.size) if deals else {}
        return subgraph({}, graph.nodes), Plan(setting, {}, decisions=decisions | dealt)

    @property
    def tokens(self) -> int:
        """The longest row among the inputs."""
        tensors = (leaf for leaf in tree_leaves(self.call) if isinstance(leaf, torch.Tensor) and leaf.ndim > 1)
        return max((each.shape[1] for each in tensors), default=1)

    @property
    def ids(self) -> torch.Tensor | None:
        """The largest input that has an integer for each token of each row."""
        tensors = (leaf for leaf in tree_leaves(self.call) if isinstance(leaf, torch.Tensor) and leaf.ndim == 2)
        return max((each for each in tensors if not each.is_floating_point()), key=torch.numel, default=None)

    def _times(self, path: str) -> int:
        return next((count for block, count in self.stands_for.items() if f"{path}.".startswith(f"{block}.")), 1)

    def _short_ladder(self, axes: Axes, options: dict[str, Any]) -> tuple[Ladder, Plan]:
        """Return the choices for the blocks that are traced. On a pipeline they are all on the first stage."""
        setting = Setting(axes, torch.device("cpu"), joined_loss=False, param_dtype=self.param_dtype, **options)
        graph, plan = self._planned(setting)
        ladder = Ladder.of(rewrite(graph, plan, pipeline.History()).rewritten, True, setting.recompute, self.effects)
        ladder.host_room = USABLE * self.device.host_gib * GIB
        return ladder, plan

    def ladder(
        self, mesh: dict[str, int], options: dict[str, Any], accumulation: int | None = None
    ) -> tuple[Ladder, Held]:
        """Return the whole model's choices on a mesh, which are one without a memory budget, and what a rank holds."""
        ladder, plan = self._short_ladder(axes := _axes(mesh), options)
        blocks = itertools.groupby(ladder.accounts, lambda each: each[0].block)
        ladder.accounts = [each for block, run in blocks for each in list(run) * self._times(block)]
        return ladder, replace(
            held_by(self.model, plan, self._times), accumulates=(accumulation or axes.peers.size) > 1
        )

    def __call__(self, mesh: dict[str, int], options: dict[str, Any], accumulation: int | None = None) -> Suggestion:
        if _axes(mesh).pp.size > 1:
            return self._in_stages(mesh, options, accumulation or _axes(mesh).peers.size)
        ladder, held = self.ladder(mesh, options, accumulation)
        axes, room = _axes(mesh), USABLE * self.device.memory_gib * GIB
        rung, _, sends = ladder.choose(room, held)  # kept weights fill what is left, and are not needed
        choice = Choice(rung, 0, sends)
        accounts, accumulation = ladder.chosen(choice), accumulation or axes.peers.size
        graphs = {own.nodes[0].graph for own in accounts}
        sent = ChainMap(*(collectives_of(graph, axes, self.watched) for graph in graphs))
        segments = ((own, [each for node in own.nodes for each in sent.get(node, ())]) for own in accounts)
        seconds = timing.micro_batch_seconds(segments, axes, self.device, self.per_node) * accumulation
        seconds += timing.optimizer_seconds(accounts, held.gradients, self.device)
        options = self._for_the_user(options, choice)
        modes = dict(Counter(str(mode) for mode in choice.modes(ladder.blocks) if mode) + Counter(host=sends))
        on_host = held.on_host + ladder.saved(Choice(rung)) - ladder.saved(choice)
        return self._suggestion(mesh, options, ladder.peak(choice, held), seconds, accumulation, modes, on_host)

    def _suggestion(
        self, mesh: dict[str, int], options: dict[str, Any], peak: int, seconds: Seconds, accumulation: int,
        blocks: dict[str, int], on_host: int,
    ) -> Suggestion:  # fmt: skip
        waits = {part: time for part, time in sorted(seconds.items(), key=lambda pair: -pair[1]) if time > 0}
        work, recompute = waits.pop("work", 0.0), waits.pop("recompute", 0.0)
        batches = accumulation * _axes(mesh).data.size
        rate = None if self.ids is None else batches * self.ids.numel() / seconds.total
        return Suggestion(
            mesh, options, peak, seconds.total, accumulation, blocks, on_host, rate, work, recompute,
            math.fsum(waits.values()), waits,
        )  # fmt: skip

    def _for_the_user(self, options: dict[str, Any], choice: Choice) -> dict[str, Any]:
        needed = {name: value for name, value in options.items() if choice.rung or name != "memory_budget"}
        return ({"param_dtype": self.param_dtype} if self.param_dtype else {}) | needed

    def _in_stages(self, mesh: dict[str, int], options: dict[str, Any], micro_batches: int) -> Suggestion:
        """Estimate one call of a pipeline, with the least that its fullest stage must recompute."""
        ladder, plan = self._short_ladder(axes := _axes(mesh), options)
        stages, room = self.whole.stages[axes.pp.size], USABLE * self.device.memory_gib * GIB
        real = {name: self._names(name) for name, _ in self.model.named_parameters()}
        counts = [{name: sum(stages[x] == at for x in own) for name, own in real.items()} for at in range(axes.pp.size)]
        held = [
            replace(held_by(self.model, plan, own.__getitem__), stage=Stage(at, axes.pp.size, micro_batches, True))
            for at, own in enumerate(counts)
        ]
        for mode, _ in pipeline_choices(replace(plan.setting, micro_batches=micro_batches), micro_batches, 0):
            choice = Choice(MODES.index(mode) * ladder.blocks)
            accounts = self._on_stages(ladder.chosen(choice), real, stages)
            peak = max(moment.total for each in held for moment in timeline(accounts, each))
            if budget_for(peak) <= room or not ladder.blocks:
                break
        seconds = self._call_seconds(accounts, axes, micro_batches)
        seconds += timing.optimizer_seconds((), max(each.gradients for each in held), self.device)
        blocks = sum(self._times(each[0].block) for each in ladder.accounts if len(each) > 1)
        options = self._for_the_user(options | {"micro_batches": micro_batches}, choice)
        return self._suggestion(mesh, options, peak, seconds, micro_batches, {mode: blocks} if mode else {}, 0)

    def _names(self, name: str) -> list[str]:
        """Return the names of all the weights for which a traced one stands."""
        if (block := next((each for each in self.stands_for if name.startswith(f"{each}.")), None)) is None:
            return [name]
        others = [each for each in self.whole.kinds.get(block, ()) if each not in self.stands_for]
        return [each + name.removeprefix(block) for each in (block, *others)[: self.stands_for[block]]]

    def _on_stages(self, short: list[Account], real: dict[str, list[str]], stages: dict[str, int]) -> list[Account]:
        """Return the whole model's accounts, in order, each on the stage of the first weight that is new to it."""
        places, repeated = {name: at for at, name in enumerate(stages)}, list[Account]()
        for own in short:
            for at in range(min((len(real[each.name]) for each in own.slices), default=1)):
                names = ((each, real[each.name][at]) for each in own.slices)
                repeated.append(replace(own, slices=tuple(replace(x, name=n, stage=stages[n]) for x, n in names)))
        accounts, seen, stage = list[Account](), set[str](), 0
        for is_block, run in itertools.groupby(repeated, lambda own: bool(own.block and own.slices)):
            for own in sorted(run, key=lambda own: places[own.slices[0].name]) if is_block else run:
                own.stage = stage = next((each.stage for each in own.slices if each.name not in seen), stage)
                seen.update(each.name for each in own.slices)
                accounts.append(own)
        for chunk, following in itertools.pairwise(chunks_of(accounts)):
            inputs = own_inputs([node for node in following[0].nodes if facts(node).segment is not None])
            chunk[-1].passed = sum(nbytes(val(node)) for node in inputs)
        return accounts

    def _call_seconds(self, accounts: list[Account], axes: Axes, micro_batches: int) -> Seconds:
        """The slowest stage sets the pace. Nothing runs beside its sends, or beside its one gather and reduction.

        The parts are those of the average stage, whose bubble includes waiting for slower ones.
        """
        graphs, chunks = {own.nodes[0].graph for own in accounts}, chunks_of(accounts)
        sent = ChainMap(*(collectives_of(graph, axes, self.watched) for graph in graphs))
        seconds = functools.partial(timing.transfer_seconds, axes=axes, device=self.device, per_node=self.per_node)
        busy, once = defaultdict[int, Seconds](Seconds), defaultdict[int, Seconds](Seconds)
        for own in accounts:
            gathers = {node for node in own.nodes if node.target is flat.flat_gather}
            inner = [each for node in own.nodes if node not in gathers for each in sent.get(node, ())]
            busy[own.stage] += timing.micro_batch_seconds([(own, inner)], axes, self.device, self.per_node)
            lent = (size for x in own.slices if x.stage != own.stage for size in (x.nbytes, x.summed))
            once[own.stage] += {"dp": sum(seconds(each) for node in gathers for each in sent.get(node, ()))}
            once[own.stage] += {"pp": sum(seconds(Collective("forward", "send", "pp", size)) for size in lent)}
        for chunk, following in itertools.pairwise(chunks):
            for stage in (chunk[-1].stage, following[0].stage):  # one sends the value, and the other its gradient
                busy[stage] += {"pp": seconds(Collective("forward", "send", "pp", chunk[-1].passed))}
        idle = idle_share(Stage(0, axes.pp.size, micro_batches, True).tasks(accounts), axes.pp.size)
        slowest, slowest_once = (max(time.total for time in stages.values()) for stages in (busy, once))
        mean = (sum(busy.values(), Seconds()) * micro_batches + sum(once.values(), Seconds())) * (1 / axes.pp.size)
        return mean + Seconds(bubble=micro_batches * slowest / (1 - idle) + slowest_once - mean.total)


def _axes(mesh: dict[str, int]) -> Axes:
    return Axes(*(Axis(name, size, group=name) for name, size in mesh.items()))


@contextlib.contextmanager
def estimating(
    model: nn.Module, example_inputs: Any, batch: int, seq: int, param_dtype: Any, device: timing.Device, per_node: int,
    stages: Iterable[int] = (),
) -> Iterator[Estimate]:  # fmt: skip
    """`stages` are the sizes of pp that will be asked for."""
    with quantized.standing_in(model):  # making up an image traces the model
        made = default_inputs(model, batch, seq, labels=True) if example_inputs is None else None
    call = made if example_inputs is None else as_arguments(example_inputs)
    if call is None:
        raise ValueError(f"Inputs cannot be made up for {type(model).__name__}. Give example inputs.")
    with quantized.standing_in(model), dynamo.settings(limit_is_error=False), contextlib.ExitStack() as lists:
        whole, stands_for = _Whole.of(model, stages), lists.enter_context(shortened(model))
        with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
            estimate = Estimate(model, call, stands_for, param_dtype, device, per_node, whole)
            try:
                estimate.traced(Setting(Axes(), torch.device("cpu"), param_dtype=param_dtype))
            except (IndexError, RuntimeError):  # it counts on the length of a list, so all its blocks are traced
                lists.close()
                stands_for.clear()
            yield estimate
