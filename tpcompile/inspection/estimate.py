"""The peak memory and step time of one mesh, from the passes' result for one block of each kind."""

import contextlib
import itertools
from collections import ChainMap, Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from tpcompile.capture.inputs import as_arguments, default_inputs
from tpcompile.capture.trace import trace_step
from tpcompile.compat import dynamo
from tpcompile.compat.dispatch import FakeTensorMode, tree_leaves, without_modes
from tpcompile.compat.modules import shortened
from tpcompile.distributed import Axes, Axis
from tpcompile.inspection import timing
from tpcompile.inspection.dry_run import rewrite
from tpcompile.inspection.facts import held_by
from tpcompile.inspection.traffic import collectives_of
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.memory.choosing import GIB, USABLE, Choice, Ladder
from tpcompile.passes.memory.timeline import Held
from tpcompile.passes.planner.plan import deal_experts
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
    #: The micro-batches of each dp rank that make up that batch.
    accumulation: int
    #: How many blocks the memory budget would make "selective", "full" or "tiles". "host" counts those of them whose
    #: input it would send there.
    blocks: dict[str, int]
    #: An estimate of the host's memory that each rank pins, for those inputs and for what is offloaded.
    host_bytes: int

    @property
    def code(self) -> str:
        mesh, options = ([f"{key}={value!r}" for key, value in each.items()] for each in (self.mesh, self.options))
        parallelize = ", ".join(["model", "mesh", *options])
        return f"mesh = tpcompile.init_mesh({', '.join(mesh)})\nmodel = tpcompile.parallelize({parallelize})"


class Estimate:
    """Called with a mesh and options, it gives their `Suggestion`. It traces one block of each kind."""

    def __init__(
        self, model: nn.Module, call: Any, stands_for: Counter[str], param_dtype: Any, device: timing.Device, node: int
    ) -> None:
        self.model, self.call, self.stands_for, self.param_dtype = model, call, stands_for, param_dtype
        self.device, self.per_node = device, node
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

    def _times(self, path: str) -> int:
        return next((count for block, count in self.stands_for.items() if f"{path}.".startswith(f"{block}.")), 1)

    def ladder(
        self, mesh: dict[str, int], options: dict[str, Any], accumulation: int | None = None
    ) -> tuple[Ladder, Held]:
        """Return the whole model's choices on a mesh, which are one without a memory budget, and what a rank holds."""
        axes = _axes(mesh)
        setting = Setting(axes, torch.device("cpu"), joined_loss=False, param_dtype=self.param_dtype, **options)
        graph, plan = self._planned(setting)
        ladder = Ladder.of(rewrite(graph, plan, pipeline.History()).rewritten, True, setting.recompute, self.effects)
        ladder.host_room = USABLE * self.device.host_gib * GIB
        blocks = itertools.groupby(ladder.accounts, lambda each: each[0].block)
        ladder.accounts = [each for block, run in blocks for each in list(run) * self._times(block)]
        return ladder, replace(
            held_by(self.model, plan, self._times), accumulates=(accumulation or axes.peers.size) > 1
        )

    def __call__(self, mesh: dict[str, int], options: dict[str, Any], accumulation: int | None = None) -> Suggestion:
        ladder, held = self.ladder(mesh, options, accumulation)
        axes, room = _axes(mesh), USABLE * self.device.memory_gib * GIB
        rung, _, sends = ladder.choose(room, held)  # kept weights fill what is left, and are not needed
        choice = Choice(rung, 0, sends)
        accounts, accumulation = ladder.chosen(choice), accumulation or axes.peers.size
        graphs = {own.nodes[0].graph for own in accounts}
        sent = ChainMap(*(collectives_of(graph, axes, self.watched) for graph in graphs))
        segments = ((own, [each for node in own.nodes for each in sent.get(node, ())]) for own in accounts)
        seconds = accumulation * timing.micro_batch_seconds(segments, axes, self.device, self.per_node)
        seconds += timing.optimizer_seconds(accounts, held.gradients, self.device)
        options = ({"param_dtype": self.param_dtype} if self.param_dtype else {}) | options
        if not choice.rung:
            options.pop("memory_budget", None)
        modes = dict(Counter(str(mode) for mode in choice.modes(ladder.blocks) if mode) + Counter(host=sends))
        on_host = held.on_host + ladder.saved(Choice(rung)) - ladder.saved(choice)
        return Suggestion(mesh, options, ladder.peak(choice, held), seconds, accumulation, modes, on_host)


def _axes(mesh: dict[str, int]) -> Axes:
    return Axes(*(Axis(name, size, group=name) for name, size in mesh.items()))


@contextlib.contextmanager
def estimating(
    model: nn.Module, example_inputs: Any, batch: int, seq: int, param_dtype: Any, device: timing.Device, per_node: int
) -> Iterator[Estimate]:
    with quantized.standing_in(model):  # making up an image traces the model
        made = default_inputs(model, batch, seq, labels=True) if example_inputs is None else None
    call = made if example_inputs is None else as_arguments(example_inputs)
    if call is None:
        raise ValueError(f"Inputs cannot be made up for {type(model).__name__}. Give example inputs.")
    with quantized.standing_in(model), dynamo.settings(limit_is_error=False), contextlib.ExitStack() as lists:
        stands_for = lists.enter_context(shortened(model))
        with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
            estimate = Estimate(model, call, stands_for, param_dtype, device, per_node)
            try:
                estimate.traced(Setting(Axes(), torch.device("cpu"), param_dtype=param_dtype))
            except (IndexError, RuntimeError):  # it counts on the length of a list, so all its blocks are traced
                lists.close()
                stands_for.clear()
            yield estimate
