"""What a report says, and how that is worked out from a plan and its graphs."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import Node

from tpcompile.distributed import Pattern, rng
from tpcompile.inspection import costs
from tpcompile.inspection.diff import Section, diff
from tpcompile.inspection.traffic import Collective, collectives_of
from tpcompile.passes.ir.facts import input_of, origin
from tpcompile.passes.ir.graph import readers_past
from tpcompile.passes.pipeline import History
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.table import Trait, has_trait, rule_for
from tpcompile.runtime.planning import Plan


@dataclass(frozen=True)
class Finding:
    """Something that stayed whole or is gathered."""

    what: str
    advice: str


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
    findings: list[Finding]
    parameters: list[ParameterRow]
    #: Those of one forward and backward.
    collectives: list[Collective]
    #: Bytes of "parameters", "gradients", "optimizer" (two moments), "gathered blocks" and "activations" (estimated).
    memory: dict[str, Amount]
    #: Multiplications in forward, for one dp rank's batch.
    work: Amount
    sections: list[Section]
    cp: int = 1

    @property
    def mesh(self) -> str:
        return f"dp={self.dp} × {f'cp={self.cp} × ' * (self.cp > 1)}tp={self.tp}"


def build(model: nn.Module, plan: Plan, histories: Sequence[History], notes: Sequence[str], after: str | None) -> Facts:
    axes = plan.setting.axes
    sections, sent, sides = [], [], ("dense", f"rank {axes.tp.rank} of tp={axes.tp.size}")
    for history in histories:
        found = collectives_of(history.rewritten, axes)
        sent += [each for collectives in found.values() for each in collectives]
        pair = history.around(after) if after else (history.dense, history.rewritten)
        for graph in pair if after else ():
            found |= collectives_of(graph, axes)
        sections += diff(*pair, found)
    sizes = [rng.PYTHON_STATE_BYTES] * plan.uses_python_rng + [8] * plan.needs_shared_rng(model.training)
    sent[:0] = [Collective("forward", "broadcast", axis.name, size) for size in sizes for axis in axes.peers]

    measured = [[*map(costs.work_and_activations, (each.dense, each.rewritten))] for each in histories]
    work, activations = (Amount(*(sum(each[side][cost] for each in measured) for side in (0, 1))) for cost in (0, 1))

    def stored(trainable: bool, copies: int = 1) -> Amount:
        chosen = [(name, p) for name, p in model.named_parameters() if p.requires_grad or not trainable]
        pieces = sum(plan.layout(name, p.shape).piece_numel * p.itemsize for name, p in chosen)
        return Amount(copies * sum(p.numel() * p.itemsize for _, p in chosen), copies * pieces)

    memory = {"parameters": stored(False), "gradients": stored(True), "optimizer": stored(True, 2)}
    if axes.storage.dp.size > 1:
        memory["gathered blocks"] = Amount(
            0, max(costs.gathered_bytes(each.rewritten, plan.setting.keep_weights) for each in histories)
        )
    return Facts(
        type(model).__name__,
        axes.tp.size,
        axes.dp.size,
        (f"before {after}", f"after {after}") if after else sides,
        [Finding(note, _advice(note)) for note in dict.fromkeys(notes)] + _whole_weights(model, plan, histories),
        _parameters(model, plan),
        sent,
        memory | {"activations": activations},
        work,
        sections,
        axes.cp.size,
    )


def _folded(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _parameters(model: nn.Module, plan: Plan) -> list[ParameterRow]:
    rows: dict[str, ParameterRow] = {}
    for name, parameter in model.named_parameters():
        decision, layout = plan.decisions.get(name), plan.layout(name, parameter.shape)
        role, reason = (decision.role, decision.reason) if decision else ("not planned", "no graph has read it")
        reason = _folded(reason)
        role += f", {layout.own_shape[0]} to a dp rank" if layout.by_experts else ""
        row = ParameterRow(
            _folded(name), layout.shape, layout.pattern or "", role, layout.slice_shape(), layout.piece_numel, reason
        )
        rows.setdefault(repr(row), row).count += 1
    return list(rows.values())


def _advice(note: str) -> str:
    if "has no rule" in note:
        return "Describe the op with tpcompile.register_rule."
    if "graph break" in note or "not compiled" in note:
        return "Remove the break. TORCH_LOGS=graph_breaks says more."
    if " over dp, because " in note:
        return "Between its grouped products, an expert must treat each row by itself."
    if " over cp, because " in note:
        return "Nothing, unless it is large. With a rule from tpcompile.register_rule, a custom op runs on parts."
    if "scale blocks" in note:
        return "Nothing, unless it is large. It is still sharded over dp."
    if "guessed" in note:
        return "Call explain on the parallelized model after a real step."
    return "If that costs too much, keep the layer before it whole: overrides={name: 'replicate'}."


def _whole_weights(model: nn.Module, plan: Plan, histories: Sequence[History]) -> list[Finding]:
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
            reason, advice = "that op has no rule", "Describe the op with tpcompile.register_rule."
        elif reason.endswith("needs all its features"):
            advice = "Nothing. Split, its result would be gathered at once."
        elif isinstance(rule, Dims) and rule.product:
            advice = f"If it is large, force a split: overrides={{{folded!r}: 'column'}}."
        else:
            reason, advice = "it is in no product", "Nothing, unless it is large. It is still sharded over dp."
        where = f" at {origin(reader).source}" if origin(reader).source else ""
        size = human(math.prod(parameter.shape) * parameter.itemsize * len(members))
        findings.append(
            Finding(f"{folded}{count} ({size}), read by {reader.target}{where}, stays whole: {reason}.", advice)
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


def collective_totals(report: Facts) -> list[tuple[str, str, str, int, int]]:
    """Return rows of phase, axis, kind, count and bytes."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for each in sorted(report.collectives, key=lambda c: (c.phase != "forward", c.axis != "tp", c.kind)):
        groups.setdefault((each.phase, each.axis, each.kind), []).append(each.bytes)
    return [(*key, len(sizes), sum(sizes)) for key, sizes in groups.items()]


def cost_rows(report: Facts) -> list[tuple[str, str, str, str]]:
    """Return rows of a label, the dense figure, this rank's, and this rank's share."""
    labels = {"optimizer": "optimizer (Adam)", "activations": "activations (estimate)"}
    total = Amount(*(sum(getattr(each, side) for each in report.memory.values()) for side in ("dense", "rank")))
    rows: list[Any] = [
        (labels.get(name, name), each, human) for name, each in (*report.memory.items(), ("all memory", total))
    ]
    rows.append(("matrix work, forward", report.work, _flop))
    return [
        (label, show(x.dense), show(x.rank), f"{x.rank / x.dense:.1%}" if x.dense else "") for label, x, show in rows
    ]
