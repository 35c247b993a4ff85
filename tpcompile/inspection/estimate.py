"""The peak memory and step time of one mesh, from the passes' result for one block of each kind."""

import contextlib
import functools
import itertools
import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node

from tpcompile.capture.inputs import as_arguments, default_inputs
from tpcompile.capture.trace import trace_step
from tpcompile.checkpoint import huggingface, lazy_models
from tpcompile.compat import dynamo
from tpcompile.compat.dispatch import FakeTensorMode, tree_leaves, without_modes
from tpcompile.compat.modules import repeated_blocks, shortened
from tpcompile.distributed import Axes, Axis
from tpcompile.inspection import timing
from tpcompile.inspection.dry_run import rewrite
from tpcompile.inspection.facts import held_by
from tpcompile.inspection.suggestion import Suggestion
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
from tpcompile.passes.memory.timeline import KINDS, Held, Stage, chunks_of, timeline
from tpcompile.passes.planner.plan import deal_experts
from tpcompile.passes.planner.stages import by_module
from tpcompile.passes.schedule.checkpoints import own_inputs
from tpcompile.passes.stages.timetable import idle_share
from tpcompile.runtime.setup import quantized
from tpcompile.runtime.setup.planning import Plan
from tpcompile.tensors.hosted import pinned_bytes

#: The kinds of memory that a forward without gradients needs beside the weights.
_PASSING = slice(KINDS.index("gathered blocks"), None)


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


class _Step(NamedTuple):
    """How a step runs within the device's memory. `peak`, `blocks` and `on_host` are as in `Suggestion`."""

    accounts: list[Account]
    peak: int
    optimizer: Seconds
    blocks: dict[str, int]
    on_host: int


class _Frozen(NamedTuple):
    """What a model costs that is only called without gradients."""

    #: Its forwards in one step.
    seconds: Seconds
    #: For each stage, the bytes of its weights, and the most that its forward gathers and passes through.
    weights: list[int]
    passing: list[int]
    on_host: int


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
        self.ladders: dict[Any, tuple[Ladder, Plan]] = {}
        #: That of a frozen model which also runs on each micro-batch. It may be this one.
        self.reference: Estimate | None = None

    @property
    def stages(self) -> list[int]:
        """The sizes of pp for which the model and its reference have enough layers."""
        return [size for size in self.whole.stages if size in (self.reference or self).whole.stages]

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
    def rows(self) -> int:
        return next((len(leaf) for leaf in tree_leaves(self.call) if isinstance(leaf, torch.Tensor) and leaf.ndim), 1)

    @property
    def ids(self) -> torch.Tensor | None:
        """The largest input that has an integer for each token of each row."""
        tensors = (leaf for leaf in tree_leaves(self.call) if isinstance(leaf, torch.Tensor) and leaf.ndim == 2)
        return max((each for each in tensors if not each.is_floating_point()), key=torch.numel, default=None)

    @property
    def weights(self) -> list[tuple[str, nn.Parameter]]:
        """The whole model's named parameters, among which a traced one stands for those of its kind."""
        return [pair for pair in self.model.named_parameters() for _ in range(self._times(pair[0]))]

    def _times(self, path: str) -> int:
        return next((count for block, count in self.stands_for.items() if f"{path}.".startswith(f"{block}.")), 1)

    def _short_ladder(self, axes: Axes, options: dict[str, Any]) -> tuple[Ladder, Plan]:
        """Return the choices for the blocks that are traced. On a pipeline they are all on the first stage."""
        if (key := (axes, *options.items())) not in self.ladders:
            setting = Setting(axes, torch.device("cpu"), joined_loss=False, param_dtype=self.param_dtype, **options)
            graph, plan = self._planned(setting)
            rewritten = rewrite(graph, plan, pipeline.History()).rewritten
            ladder = Ladder.of(rewritten, True, setting.recompute, self.effects)
            self.ladders[key] = replace(ladder, host_room=USABLE * self.device.host_gib * GIB), plan
        return self.ladders[key]

    def _unfolded(self, short: Ladder) -> Ladder:
        blocks = itertools.groupby(short.accounts, lambda each: each[0].block)
        return replace(short, accounts=[each for block, run in blocks for each in list(run) * self._times(block)])

    def _own_held(self, plan: Plan, micro_batches: int) -> list[Held]:
        """Return what each stage holds of this model. Without pp there is one."""
        if (axes := plan.setting.axes).pp.size == 1:
            return [replace(held_by(self.model, plan, self._times), accumulates=micro_batches > 1)]
        stages, found = self.whole.stages[axes.pp.size], []
        for at in range(axes.pp.size):
            counts = {name: sum(stages[real] == at for real in names) for name, names in self._real.items()}
            # A loss that reads a reference is outside the model, so all forwards come before the first backward.
            stage = Stage(at, axes.pp.size, micro_batches, alternates=self.reference is None)
            found.append(replace(held_by(self.model, plan, counts.__getitem__), stage=stage))
        return found

    def _frozen(self, axes: Axes, options: dict[str, Any], micro_batches: int) -> _Frozen:
        short, plan = self._short_ladder(axes, options)
        held, plain = self._own_held(plan, micro_batches), Choice(0)
        accounts = (
            self._on_stages(short.chosen(plain), axes) if axes.pp.size > 1 else self._unfolded(short).chosen(plain)
        )
        forwards = ((moment for moment in timeline(accounts, stage) if moment.phase == "forward") for stage in held)
        passing = [max((sum(moment.bytes[_PASSING]) for moment in moments), default=0) for moments in forwards]
        pieces = (
            (plan.layout(name, weight.shape).piece_numel * weight.itemsize, False) for name, weight in self.weights
        )
        weights = [stage.state - 2 * stage.gradients for stage in held]
        on_host = pinned_bytes(pieces, per_trained=0) if plan.setting.offload else 0
        return _Frozen(self._seconds(accounts, axes, micro_batches, trains=False), weights, passing, on_host)

    def _held(self, axes: Axes, options: dict[str, Any], micro_batches: int) -> list[Held]:
        """Return what each stage holds, with the reference's weights and room for its forward."""
        held = self._own_held(self._short_ladder(axes, options)[1], micro_batches)
        if self.reference is None:
            return held
        ours, theirs = (model._frozen(axes, options, micro_batches) for model in (self, self.reference))
        has_own_weights = self.reference is not self or not huggingface.has_adapters(self.model)
        for at, own in enumerate(held):
            weights, on_host = (theirs.weights[at], theirs.on_host) if has_own_weights else (0, 0)
            # It takes the room of the model's own forward, unless a stage keeps that for backward.
            passing = max(0, theirs.passing[at] - ours.passing[at] * (axes.pp.size == 1))
            held[at] = replace(own, state=own.state + weights + passing, on_host=own.on_host + on_host)
        return held

    def reference_bytes(self, mesh: dict[str, int], options: dict[str, Any]) -> int:
        """Return what the reference adds to the memory of the first rank."""
        _, plan = self._short_ladder(axes := _axes(mesh), options)
        return self._held(axes, options, 1)[0].state - self._own_held(plan, 1)[0].state

    def ladder(
        self, mesh: dict[str, int], options: dict[str, Any], accumulation: int | None = None
    ) -> tuple[Ladder, Held]:
        """Return the whole model's choices on a mesh, which are one without a memory budget, and what a rank holds."""
        short, _ = self._short_ladder(axes := _axes(mesh), options)
        return self._unfolded(short), self._held(axes, options, accumulation or axes.peers.size)[0]

    def __call__(self, mesh: dict[str, int], options: dict[str, Any], accumulation: int | None = None) -> Suggestion:
        axes, room = _axes(mesh), USABLE * self.device.memory_gib * GIB
        accumulation = accumulation or axes.peers.size
        step = (self._in_stages if axes.pp.size > 1 else self._in_one_stage)(mesh, options, accumulation, room)
        seconds = self._seconds(step.accounts, axes, accumulation) + step.optimizer
        if self.reference is not None:
            seconds += self.reference._frozen(axes, options, accumulation).seconds
        waits = {part: time for part, time in sorted(seconds.items(), key=lambda pair: -pair[1]) if time > 0}
        work, recompute = waits.pop("work", 0.0), waits.pop("recompute", 0.0)
        rate = None if self.ids is None else accumulation * axes.data.size * self.ids.numel() / seconds.total
        needed = {"param_dtype": self.param_dtype} if self.param_dtype else {}
        needed |= {name: value for name, value in options.items() if step.blocks or name != "memory_budget"}
        needed |= {"micro_batches": accumulation} if axes.pp.size > 1 else {}
        return Suggestion(
            mesh, needed, step.peak, seconds.total, accumulation, step.blocks, step.on_host, rate, work, recompute,
            math.fsum(waits.values()), waits,
        )  # fmt: skip

    def _in_one_stage(self, mesh: dict[str, int], options: dict[str, Any], accumulation: int, room: float) -> _Step:
        ladder, held = self.ladder(mesh, options, accumulation)
        rung, _, sends = ladder.choose(room, held)  # kept weights fill what is left, and are not needed
        accounts = ladder.chosen(choice := Choice(rung, 0, sends))
        modes = dict(Counter(str(mode) for mode in choice.modes(ladder.blocks) if mode) + Counter(host=sends))
        on_host = held.on_host + ladder.saved(Choice(rung)) - ladder.saved(choice)
        optimizer = timing.optimizer_seconds(accounts, held.gradients, self.device)
        return _Step(accounts, ladder.peak(choice, held), optimizer, modes, on_host)

    def _in_stages(self, mesh: dict[str, int], options: dict[str, Any], micro_batches: int, room: float) -> _Step:
        """Lay out one call of a pipeline, with the least that its fullest stage must recompute."""
        ladder, plan = self._short_ladder(axes := _axes(mesh), options)
        held = self._held(axes, options, micro_batches)
        for mode, _ in pipeline_choices(replace(plan.setting, micro_batches=micro_batches), micro_batches, 0):
            accounts = self._on_stages(ladder.chosen(Choice(MODES.index(mode) * ladder.blocks)), axes)
            peak = max(moment.total for each in held for moment in timeline(accounts, each))
            if budget_for(peak) <= room or not ladder.blocks:
                break
        optimizer = timing.optimizer_seconds((), max(each.gradients for each in held), self.device)
        return _Step(accounts, peak, optimizer, {mode: self._unfolded(ladder).blocks} if mode else {}, 0)

    @functools.cached_property
    def _real(self) -> dict[str, list[str]]:
        return {name: self._names(name) for name, _ in self.model.named_parameters()}

    def _names(self, name: str) -> list[str]:
        """Return the names of all the weights for which a traced one stands."""
        if (block := next((each for each in self.stands_for if name.startswith(f"{each}.")), None)) is None:
            return [name]
        others = [each for each in self.whole.kinds.get(block, ()) if each not in self.stands_for]
        return [each + name.removeprefix(block) for each in (block, *others)[: self.stands_for[block]]]

    def _on_stages(self, short: list[Account], axes: Axes) -> list[Account]:
        """Return the whole model's accounts, in order, each on the stage of the first weight that is new to it."""
        real, stages = self._real, self.whole.stages[axes.pp.size]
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

    def _seconds(self, accounts: list[Account], axes: Axes, micro_batches: int, trains: bool = True) -> Seconds:
        """Return the time of all micro-batches. Without `trains`, only their forwards count."""
        sent = ChainMap(*(collectives_of(graph, axes, self.watched) for graph in {x.nodes[0].graph for x in accounts}))
        if axes.pp.size > 1:
            return self._call_seconds(accounts, sent, axes, micro_batches, trains)
        segments = ((own, [each for node in own.nodes for each in sent.get(node, ())]) for own in accounts)
        return timing.micro_batch_seconds(segments, axes, self.device, self.per_node, trains) * micro_batches

    def _call_seconds(
        self,
        accounts: list[Account],
        sent: Mapping[Node, list[Collective]],
        axes: Axes,
        micro_batches: int,
        trains: bool,
    ) -> Seconds:
        """The slowest stage sets the pace. Nothing runs beside its sends, or beside its one gather and reduction.

        The parts are those of the average stage, whose bubble includes waiting for slower ones.
        """
        busy, once = defaultdict[int, Seconds](Seconds), defaultdict[int, Seconds](Seconds)

        def seconds(collectives: Iterable[Collective]) -> float:
            counted = (each for each in collectives if trains or each.phase == "forward")
            return sum(timing.transfer_seconds(each, axes, self.device, self.per_node) for each in counted)

        def sending(phase: str, size: int) -> Seconds:
            return Seconds(pp=seconds([Collective(phase, "send", "pp", size)]))

        for own in accounts:
            gathers = {node for node in own.nodes if node.target is flat.flat_gather}
            inner = [each for node in own.nodes if node not in gathers for each in sent.get(node, ())]
            busy[own.stage] += timing.micro_batch_seconds([(own, inner)], axes, self.device, self.per_node, trains)
            once[own.stage] += {"dp": seconds(each for node in gathers for each in sent.get(node, ()))}
            for lent in (weight for weight in own.slices if weight.stage != own.stage):
                once[own.stage] += sending("forward", lent.nbytes) + sending("backward", lent.summed)
        for chunk, following in itertools.pairwise(chunks_of(accounts)):
            busy[chunk[-1].stage] += sending("forward", chunk[-1].passed)
            busy[following[0].stage] += sending("backward", chunk[-1].passed)
        stage = Stage(0, axes.pp.size, micro_batches, alternates=trains and self.reference is None)
        idle = idle_share(stage.tasks(accounts), axes.pp.size)
        slowest, slowest_once = (max(time.total for time in stages.values()) for stages in (busy, once))
        mean = (sum(busy.values(), Seconds()) * micro_batches + sum(once.values(), Seconds())) * (1 / axes.pp.size)
        return mean + Seconds(bubble=micro_batches * slowest / (1 - idle) + slowest_once - mean.total)


def _axes(mesh: dict[str, int]) -> Axes:
    return Axes(*(Axis(name, size, group=name) for name, size in mesh.items()))


@contextlib.contextmanager
def estimating(
    model: nn.Module, example_inputs: Any, batch: int, seq: int, param_dtype: Any, device: timing.Device, per_node: int,
    stages: Sequence[int] = (), reference: nn.Module | None = None, reference_inputs: Any = None,
) -> Iterator[Estimate]:  # fmt: skip
    """`stages` are the sizes of pp that will be asked for. `reference` may be the model itself."""
    with contextlib.ExitStack() as stack:

        def made(model: nn.Module, inputs: Any, rows: int, tokens: int, otherwise: Any) -> tuple[Estimate, Any]:
            stack.enter_context(lazy_models.on_meta(model))
            stack.enter_context(quantized.standing_in(model))  # making up an image traces the model
            call = default_inputs(model, rows, tokens, labels=True) if inputs is None else as_arguments(inputs)
            if (call := call or otherwise) is None:
                raise ValueError(
                    f"Inputs cannot be made up for {type(model).__name__}. Give example inputs, or a factory that "
                    "returns (model, inputs)."
                )
            whole, lists = _Whole.of(model, stages), stack.enter_context(contextlib.ExitStack())
            return Estimate(
                model, call, lists.enter_context(shortened(model)), param_dtype, device, per_node, whole
            ), lists

        found = [made(model, example_inputs, batch, seq, None)]
        estimate = found[0][0]
        if reference is not None and reference is not model:
            rows, tokens = (batch, seq) if estimate.ids is None else estimate.ids.shape
            found.append(made(reference, reference_inputs, rows, tokens, estimate.call))
        estimate.reference = None if reference is None else found[-1][0]
        with dynamo.settings(limit_is_error=False), FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
            for own, lists in found:
                try:
                    own.traced(Setting(Axes(), torch.device("cpu"), param_dtype=param_dtype))
                except (IndexError, RuntimeError):  # it counts on the length of a list, so all its blocks are traced
                    lists.close()
                    own.stands_for.clear()
            yield estimate
