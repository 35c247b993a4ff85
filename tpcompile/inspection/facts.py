"""What a report says, and how that is worked out from a plan and its graphs."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from tpcompile.checkpoint.huggingface import base_of, is_peft
from tpcompile.distributed import Axes, Pattern
from tpcompile.distributed.fallbacks import STILL_SHARDED, Fallback, how_to_add_a_rule
from tpcompile.inspection.diff import Section, diff, short_path
from tpcompile.inspection.dry_run import axes_like
from tpcompile.inspection.stages import Call, InStages, Pipeline
from tpcompile.inspection.traffic import Collective, collectives_of
from tpcompile.passes.ir.facts import input_of, origin, val
from tpcompile.passes.ir.graph import is_selective, readers_past
from tpcompile.passes.memory import choosing, costs
from tpcompile.passes.memory.accounts import Account, accounts_of
from tpcompile.passes.memory.timeline import KINDS, Held, Moment, timeline
from tpcompile.passes.pipeline import History
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.table import Trait, has_trait, rule_for
from tpcompile.runtime.setup.planning import Plan
from tpcompile.tensors.hosted import pinned_bytes

LEFT_OUT = (
    "The peak is an estimate for one call with AdamW. It leaves out the CUDA context, NCCL's buffers and "
    "fragmentation. Dense activations are those of uncompiled code."
)
STAGE_HEADERS = ("stage", "modules", "weights", "work", "chunks held", "peak")
MESSAGE_HEADERS = ("sent", "between stages", "count", "bytes of each", "of its gradient")
_UNCOUNTED = "If it multiplies matrices, give it a formula with torch.utils.flop_counter.register_flop_formula."
_CHOICES = {None: "nothing", "tiles": "full, in tiles"}
_SUMS = ("work", "saved")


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


def _weights_by_stage(model: nn.Module, plan: Plan) -> list[dict[str, int]]:
    found: list[dict[str, int]] = [{} for _ in range(plan.setting.axes.pp.size)]
    for name, parameter in model.named_parameters():
        found[plan.layout(name, parameter.shape).stage][name] = parameter.numel() * parameter.itemsize
    return found


def build(
    model: nn.Module,
    plan: Plan,
    histories: Sequence[History],
    fallbacks: Sequence[Fallback],
    after: str | None,
    fuses: bool,
    of_fullest: bool = False,
) -> Facts:
    """`fuses` says whether the rank's graph is compiled. `of_fullest` takes the stage with the highest peak."""
    watched, effects = dict[Any, Any](), dict[Any, Any]()
    graphs = [choosing.as_chosen(each.rewritten, each.choice) if each.choice else each.rewritten for each in histories]
    if call := call_of(model, plan, histories, fuses, effects) if plan.setting.axes.pp.size > 1 else None:
        graphs = [each.graph for each in call.graphs]
        plan = on_stage(plan, call.peaks.index(max(call.peaks))) if of_fullest else plan
    axes, stage = plan.setting.axes, plan.setting.axes.pp.rank
    sections, sent = list[Section](), list[Collective]()
    sides = "dense", "a micro-batch, on all stages" if call else f"rank {axes.rank} of {axes.size}"
    for at, (history, rewritten) in enumerate(zip(histories, graphs, strict=True)):
        found = collectives_of(rewritten, axes, watched)
        sent += call.graphs[at].collectives(found, stage) if call else itertools.chain(*found.values())
        pair = history.around(after) if after else (history.dense, rewritten)
        for graph in pair if after else ():
            found |= collectives_of(graph, axes, watched)
        sections += diff(*pair, found)

    whole = [each.dense for each in histories]
    # The sections of a graph on a pipeline share its dense one.
    dense = [own for graph in (dict.fromkeys(whole) if call else whole) for own in accounts_of(graph, False, effects)]
    if call:
        ours = [own for each in call.graphs for own in each.on(stage) * each.micro_batches]
        moments, blocks = call.timelines[stage], [own for each in call.graphs for own in each.accounts]
    else:
        ours = blocks = [own for graph in graphs for own in accounts_of(graph, fuses, effects)]
        moments = timeline(ours, held_by(model, plan))
    weights, gradients = stored(model, plan, False), stored(model, plan, True)
    moments = [replace(each, block=short_path(each.block)) for each in moments]
    work, activations = (Amount(*(sum(getattr(own, name) for own in side) for side in (dense, ours))) for name in _SUMS)
    if call:  # it never holds those of all micro-batches, if backward can start early
        most = max(each.bytes[KINDS.index("activations")] for each in moments)
        activations = replace(activations, rank=min(activations.rank, most))
    memory = {
        "parameters": weights,
        "gradients": gradients,
        "optimizer": Amount(2 * gradients.dense, 2 * gradients.rank),
    }
    if plan.setting.gathers or any(each.is_copy for own in blocks for each in own.slices):
        memory["gathered blocks"] = Amount(0, max(each.bytes[KINDS.index("gathered weights")] for each in moments))
    uncounted = Counter(op for own in blocks for op in own.uncounted)
    findings = list(dict.fromkeys(fallbacks)) + _whole_weights(model, plan, histories)
    findings += [Fallback(f"Matrix work leaves out {n} × {op}.", _UNCOUNTED) for op, n in uncounted.items()]
    return Facts(
        _title(model), axes.tp.size, axes.dp.size, (f"before {after}", f"after {after}") if after else sides, findings,
        _parameters(model, plan), sent, memory | {"activations": activations}, work, sections, axes.cp.size, moments,
        _about(model, plan, histories), sum(own.repeated + own.attention * bool(own.repeated) for own in ours),
        max(own.recomputed for own in blocks), _choices(blocks) if plan.setting.memory_budget else [],
        plan.setting.offload, call.pipeline(stage, _weights_by_stage(model, plan)) if call else None,
    )  # fmt: skip


def _choices(accounts: Iterable[Account]) -> list[BlockChoice]:
    found = []
    for own in (each for each in accounts if each.block):
        inside = [node for node in own.nodes if origin(node).checkpoint is not None]
        mode = None if not inside else "selective" if is_selective(inside[0]) else "full"
        mode = "tiles" if any(origin(node).tiled for node in inside) else mode
        name, on_host = own.block.removeprefix("base_model.model."), any(origin(node).is_on_host for node in inside)
        found.append(BlockChoice(name, mode, own.kept + own.lasting + sum(x.is_copy for x in own.slices) > 0, on_host))
    return found


def _title(model: nn.Module) -> str:
    return type(base_of(model)).__name__ + " with adapters" * is_peft(model)


def _about(model: nn.Module, plan: Plan, histories: Sequence[History]) -> dict[str, str]:
    def spelled(value: Any) -> str:
        return str(value).removeprefix("torch.")

    given = (val(node) for node in histories[0].dense.find_nodes(op="placeholder") if input_of(node).kind == "data")
    shapes = dict.fromkeys(" × ".join(map(str, costs.sizes(each))) for each in given if getattr(each, "ndim", 0))
    dtypes = dict.fromkeys("4-bit" if p.dtype == torch.uint8 else spelled(p.dtype) for p in model.parameters())
    options = [name if value is True else f"{name}={spelled(value)}" for name, value in plan.setting.changed.items()]
    about = {"batch": ", ".join(shapes), "weights": ", ".join(dtypes), "options": ", ".join(options) or "none"}
    tokens = " ".join(dict.fromkeys(each.tokens for each in histories if each.tokens))
    return about | ({"tokens": tokens} if tokens else {})


def _folded(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _parameters(model: nn.Module, plan: Plan) -> list[ParameterRow]:
    rows: dict[str, ParameterRow] = {}
    for name, parameter in model.named_parameters():
        decision, layout = plan.decisions.get(name), plan.layout(name, parameter.shape)
        role, reason = (decision.role, decision.reason) if decision else ("not planned", "no graph has read it")
        reason, layout = _folded(reason), replace(layout, stage=layout.axes.pp.rank)  # as its own stage has it
        role += f", {layout.own_shape[0]} to a dp rank" if layout.by_experts else ""
        row = ParameterRow(
            _folded(name), layout.shape, layout.pattern or "", role, layout.slice_shape(), layout.piece_numel, reason
        )
        rows.setdefault(repr(row), row).count += 1
    return list(rows.values())


def _whole_weights(model: nn.Module, plan: Plan, histories: Sequence[History]) -> list[Fallback]:
    if plan.setting.axes.tp.size == 1:
        return []
    inputs: Mapping[str, Node] = {
        input_of(node).name: node
        for each in histories
        for node in each.dense.find_nodes(op="placeholder")
        if node.users
    }
    groups: dict[str, list[tuple[str, nn.Parameter]]] = {}
    for name, parameter in model.named_parameters():
        decision = plan.decisions.get(name)
        is_matrix = sum(size > 1 for size in parameter.shape) > 1
        if is_matrix and name in inputs and decision and not decision.cut and decision.pattern is not Pattern.LORA:
            groups.setdefault(_folded(name), []).append((name, parameter))
    findings = []
    for folded, members in sorted(groups.items(), key=lambda group: -sum(p.numel() for _, p in group[1])):
        (name, parameter), count = members[0], f" × {len(members)}" if len(members) > 1 else ""
        _, readers = readers_past(inputs[name].users, lambda node: has_trait(node.target, Trait.MOVES | Trait.CONVERTS))
        reader, reason = min(readers or inputs[name].users), plan.decisions[name].reason
        rule = rule_for(reader)
        if rule is None:
            reason, advice = "that op has no rule", how_to_add_a_rule(reader.target)
        elif plan.decisions[name].is_read_whole:
            advice = "Nothing. Split, its result would be gathered at once."
        elif isinstance(rule, Dims) and rule.product:
            advice = f"If it is large, force a split: overrides={{{folded!r}: 'column'}}."
        else:
            reason, advice = "it is in no product", STILL_SHARDED
        where = f" at {origin(reader).source}" if origin(reader).source else ""
        size = human(math.prod(parameter.shape) * parameter.itemsize * len(members))
        findings.append(
            Fallback(f"{folded}{count} ({size}), read by {reader.target}{where}, stays whole: {reason}.", advice)
        )
    return findings


def human(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TB"


def _flop(multiplications: int) -> str:
    power = min(5, int(math.log10(max(1, 2 * multiplications))) // 3)
    return f"{2 * multiplications / 1000**power:.1f} {' KMGTP'[power].strip()}FLOP"


def collective_totals(collectives: Iterable[Collective]) -> list[tuple[str, str, str, int, int]]:
    """Return rows of phase, axis, kind, count and bytes."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for each in sorted(collectives, key=lambda c: (c.phase != "forward", c.axis != "tp", c.kind)):
        groups.setdefault((each.phase, each.axis, each.kind), []).append(each.bytes)
    return [(*key, len(sizes), sum(sizes)) for key, sizes in groups.items()]


def cost_rows(report: Facts) -> list[tuple[str, str, str, str]]:
    """Return rows of a label, the dense figure, this rank's, and this rank's share."""
    labels = {"optimizer": "optimizer (Adam)", "activations": "activations (estimate)"}
    if report.is_offloaded:
        labels |= {name: f"{labels.get(name, name)}, on the host" for name in ("parameters", "gradients", "optimizer")}
    rows: list[Any] = [(labels.get(name, name), each, human) for name, each in report.memory.items()]
    dense = sum(each.dense for each in report.memory.values())
    rows.append(("peak (estimate)", Amount(dense, report.peak_bytes), human))
    rows.append(("matrix work, forward", report.work, _flop))
    return [
        (label, show(x.dense), show(x.rank), f"{x.rank / x.dense:.1%}" if x.dense else "") for label, x, show in rows
    ]


def addition_rows(report: Facts) -> list[tuple[str, str]]:
    """Return what experts over dp, cp and recomputation each add to a step."""

    def summed(is_counted: Callable[[Collective], bool]) -> list[str]:
        sizes = [each.bytes for each in report.collectives if is_counted(each)]
        return [f"{len(sizes)} collectives of {human(sum(sizes))} in all"] * bool(sizes)

    recomputation = [f"{_flop(report.repeated_work)}"] * bool(report.repeated_work) + summed(lambda each: each.repeated)
    rows = {
        "expert parallelism": summed(lambda each: (each.kind, each.axis) == ("all-to-all", "dp") and not each.repeated),
        "context parallelism": summed(lambda each: each.axis == "cp" and not each.repeated),
        "recomputation": recomputation
        + [f"{human(report.recomputed_bytes)} for one block"] * bool(report.recomputed_bytes),
    }
    return [(name, ", ".join(parts)) for name, parts in rows.items() if parts]


def stage_rows(pipeline: Pipeline) -> list[tuple[str, ...]]:
    """Return rows under `STAGE_HEADERS`."""
    return [
        (str(at), each.modules, human(each.weight_bytes), f"{each.work:.0%}", str(each.held), human(each.peak_bytes))
        for at, each in enumerate(pipeline.stages)
    ]


def message_rows(pipeline: Pipeline) -> list[tuple[str, ...]]:
    """Return rows under `MESSAGE_HEADERS`. Equal messages share one."""
    groups: dict[tuple[Any, ...], Counter[str]] = {}
    for each in pipeline.messages:
        groups.setdefault((each.what, each.bytes, each.gradient_bytes), Counter())[f"{each.source}→{each.target}"] += (
            each.count
        )
    return [
        (what, ", ".join(ways), str(ways.total()), human(size), human(back) if back else "")
        for (what, size, back), ways in groups.items()
    ]


def pipeline_notes(pipeline: Pipeline) -> tuple[str, str]:
    """Return a text on the stage that the figures are of, and one on the timetable."""
    peaks, count = [each.peak_bytes for each in pipeline.stages], pipeline.micro_batches
    fullest = peaks.index(max(peaks))
    which = ", which is the fullest" if peaks[pipeline.stage] == max(peaks) else f". Stage {fullest} is the fullest"
    return (
        f"The figures for a rank are those of stage {pipeline.stage}{which}.",
        f"With {count} micro-batch{'es' * (count > 1)}, a stage idles for {pipeline.idle_share:.0%} of the step. That "
        "is a count and not a measurement: each forward takes 1, each backward 2, and sending nothing.",
    )


def choice_rows(report: Facts) -> list[tuple[str, str, str]]:
    """Return a row for each run of blocks for which the memory budget has chosen alike."""
    rows = []
    for (mode, keeps, on_host), run in itertools.groupby(report.choices, lambda each: astuple(each)[1:]):
        names = [each.block for each in run]
        weights = "kept" if keeps else "gathered again" if "gathered blocks" in report.memory else "not gathered"
        recomputed = (_CHOICES.get(mode) or str(mode)) + ", with its input on the host" * on_host
        rows.append((" to ".join(dict.fromkeys((names[0], names[-1]))), recomputed, weights))
    return rows
