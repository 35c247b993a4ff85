"""What a report says, and what a rank stores under a plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from tpcompile.distributed import Axes
from tpcompile.distributed.fallbacks import Fallback
from tpcompile.inspection.diff import Section
from tpcompile.inspection.dry_run import axes_like
from tpcompile.inspection.stages import Call, InStages, Pipeline
from tpcompile.inspection.traffic import Collective
from tpcompile.passes.memory.timeline import Held, Moment
from tpcompile.passes.pipeline import History
from tpcompile.runtime.setup.planning import Plan
from tpcompile.tensors.hosted import pinned_bytes


@dataclass
class ParameterRow:
    """The parameters whose names differ only in numbers, and that are laid out alike."""

    name: str
    shape: tuple[int, ...]
    pattern: str
    layout: str
    slice: tuple[int, ...]
    #: Elements in this rank's flat piece.
    piece: int
    reason: str
    count: int = 0
    #: Their names in full, and the other names of those that are tied.
    names: list[str] = field(default_factory=list)
    tied: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class BlockChoice:
    block: str
    #: `None`, "selective", "full" or "tiles".
    recompute: str | None
    keeps_weights: bool
    #: Whether what it saves waits in the host's memory.
    on_host: bool


@dataclass(frozen=True)
class Amount:
    dense: int
    rank: int


@dataclass(repr=False)
class Facts:
    """What the compiler does with a model, on one rank."""

    model: str
    tp: int
    dp: int
    #: What the two sides of `sections` are.
    sides: tuple[str, str]
    #: How many weights are split, and how many stay whole, in words.
    overview: str
    #: What stayed whole or is gathered.
    findings: list[Fallback]
    parameters: list[ParameterRow]
    #: Those of one forward and backward.
    collectives: list[Collective]
    #: Bytes of "parameters", "gradients", "optimizer" (two moments), "gathered blocks" and "activations" (estimated).
    memory: dict[str, Amount]
    #: Multiplications in forward, for one dp rank's batch.
    work: Amount
    sections: list[Section]
    cp: int
    #: The rank's memory over the step, as an estimate.
    timeline: list[Moment]
    #: The bytes of each kind in it at the peak, which add up to `peak_bytes`.
    at_peak: dict[str, int]
    #: How far this rank stands for the others, and what its figures assume, in words.
    assumptions: list[str]
    #: The batch, dtypes and options, and how many tokens are computed, in words.
    about: dict[str, str]
    #: What checkpoints cost: the multiplications that backward repeats, and the largest block's bytes.
    repeated_work: int
    recomputed_bytes: int
    #: Under a memory budget, what it has chosen for each block.
    choices: list[BlockChoice]
    #: Whether the rank's parameters, gradients and optimizer state are on the host, and so are not in its peak.
    is_offloaded: bool
    #: With pp. The rank's figures above are then those of one of its stages, for all micro-batches.
    pipeline: Pipeline | None = None

    @property
    def peak_bytes(self) -> int:
        return max(moment.total for moment in self.timeline)

    @property
    def mesh(self) -> str:
        return axes_like(self.dp, self.cp, self.tp, len(self.pipeline.stages) if self.pipeline else 1).sizes


def stored(model: nn.Module, plan: Plan, trainable: bool, times: Callable[[str], int] = lambda name: 1) -> Amount:
    """Return the bytes of the parameters, or of those that train. Each counts `times` its name."""
    chosen = [(name, p) for name, p in model.named_parameters() if p.requires_grad or not trainable]
    pieces = sum(_piece_bytes(plan, name, p, with_codes=not trainable) * times(name) for name, p in chosen)
    return Amount(sum(p.numel() * p.itemsize * times(name) for name, p in chosen), pieces)


def _piece_bytes(plan: Plan, name: str, parameter: Tensor, with_codes: bool) -> int:
    """In float8 a weight that trains has codes too, and a frozen one has nothing else."""
    layout = plan.layout(name, parameter.shape)
    has_codes = with_codes and layout.scale_block is not None
    return layout.piece_numel * (has_codes + parameter.itemsize * (parameter.requires_grad or not has_codes))


def held_by(model: nn.Module, plan: Plan, times: Callable[[str], int] = lambda name: 1) -> Held:
    """Return what a rank holds with AdamW."""
    if plan.setting.offload:
        named = [(name, p) for name, p in model.named_parameters() for _ in range(times(name))]
        pieces = ((_piece_bytes(plan, name, p, with_codes=not p.requires_grad), p.requires_grad) for name, p in named)
        return Held(0, 0, on_host=pinned_bytes(pieces, per_trained=3))
    weights, gradients = (stored(model, plan, trains, times).rank for trains in (False, True))
    return Held(weights + 2 * gradients, gradients)


def on_stage(plan: Plan, stage: int) -> Plan:
    """Return the plan as this rank's peer on another stage has it."""
    axes = Axes(*(replace(axis, rank=stage) if axis == plan.setting.axes.pp else axis for axis in plan.setting.axes))
    return replace(plan, setting=replace(plan.setting, axes=axes))


def call_of(model: nn.Module, plan: Plan, histories: Sequence[History], fuses: bool, effects: dict[Any, Any]) -> Call:
    axis = plan.setting.axes.pp
    graphs = [InStages(each.rewritten, each.micro_batches, fuses, effects) for each in histories]
    return Call(graphs, axis, [held_by(model, on_stage(plan, stage)) for stage in range(axis.size)])


def unit_for(size: float) -> tuple[int, str]:
    """Return the largest binary unit that is no more than so many bytes, and its name."""
    power = sum(size >= 1024**power for power in range(1, 5))
    return 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]


def human(size: float) -> str:
    unit, name = unit_for(size)
    return f"{size / unit:.{0 if unit == 1 or size >= 100 * unit else 1}f} {name}"
