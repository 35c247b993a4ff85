"""What a report says of the weights: how each is laid out, and which stay whole."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn
from torch.fx import Graph, Node

from tpcompile.distributed import Pattern
from tpcompile.distributed.fallbacks import STILL_SHARDED, Fallback, how_to_add_a_rule
from tpcompile.inspection.facts import ParameterRow, human
from tpcompile.ops import pairs
from tpcompile.passes.ir.facts import input_of, origin
from tpcompile.passes.ir.graph import is_pair, readers_past
from tpcompile.passes.pipeline import History
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.table import Trait, has_trait, rule_for
from tpcompile.runtime.setup.planning import Plan


def _folded(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _is_matrix(parameter: Tensor) -> bool:
    return sum(size > 1 for size in parameter.shape) > 1


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"


def parameter_rows(model: nn.Module, plan: Plan) -> list[ParameterRow]:
    rows, names = dict[str, ParameterRow](), dict[int, list[str]]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    for name, parameter in model.named_parameters():
        decision, layout = plan.decisions.get(name), plan.layout(name, parameter.shape)
        role, reason = (decision.role, decision.reason) if decision else ("not planned", "no graph has read it")
        reason, layout = _folded(reason), replace(layout, stage=layout.axes.pp.rank)  # as its own stage has it
        role += f", {layout.own_shape[0]} to a dp rank" if layout.by_experts else ""
        row = ParameterRow(
            _folded(name), layout.shape, layout.pattern or "", role, layout.slice_shape(), layout.piece_numel, reason
        )
        row = rows.setdefault(repr(row), row)
        row.count += 1
        row.names.append(name)
        if others := names[id(parameter)][1:]:
            row.tied[name] = others
    return [replace(row, name=row.names[0]) if row.count == 1 else row for row in rows.values()]


def overview(model: nn.Module, plan: Plan, graphs: Sequence[Graph]) -> str:
    """Count the matrices that are split, whole and gathered, so that a report without findings hides none."""
    axes, named = plan.setting.axes.storage, list(model.named_parameters())
    matrices = [(plan.layout(name, p.shape), p.numel() * p.itemsize) for name, p in named if _is_matrix(p)]
    whole, every = (
        [size for layout, size in matrices if layout.cut is None],
        _counted(len(matrices), "matrix", "matrices"),
    )
    if axes.tp.size == 1:
        said = [f"With tp=1 no weight is split, so the work is done on {every} in full."]
    else:
        said = [f"tp splits {len(matrices) - len(whole):,} of {every}."]
        said += [f"It leaves {len(whole):,} whole, with {human(sum(whole))}."] * bool(whole)
        vectors = sum(not _is_matrix(p) and plan.layout(name, p.shape).cut is None for name, p in named)
        said += [f"It replicates {_counted(vectors, 'vector', 'vectors')}, such as a norm's weight or a bias."] * bool(
            vectors
        )
        gathers = sum(is_pair(node, pairs.gather, axes.tp) for graph in graphs for node in graph.nodes)
        said += [f"It gathers {_counted(gathers, 'split value', 'split values')}."] * bool(gathers)
    if axes.dp.size > 1:
        over = " and ".join(axis.name for axis in (plan.setting.axes.dp, plan.setting.axes.cp) if axis.size > 1)
        but = ", but for the experts, which stay on their ranks" * any(layout.by_experts for layout, _ in matrices)
        said.append(f"Weights are stored in {axes.dp.size:,} pieces over {over}, and gathered for use{but}.")
    return " ".join(said)


def fullest(model: nn.Module, plan: Plan) -> str:
    """Say whether another tp rank of this stage stores more than this one."""
    tp = plan.setting.axes.tp
    stored = np.zeros(tp.size)
    for name, parameter in model.named_parameters():
        if (layout := plan.layout(name, parameter.shape)).is_here:
            shares = np.array(layout.padded or layout.cut.widths) / layout.cut.size if layout.cut else 1
            stored += shares * parameter.numel() * parameter.itemsize
    ranks = "ranks of a stage" if plan.setting.axes.pp.size > 1 else "ranks"
    if stored.min() == stored.max():
        return f"All {ranks} store equal shares, so with equally many tokens none is fuller than this one."
    own, uneven = stored[tp.rank], "Shares over tp are uneven"
    if own == stored.max():
        return f"{uneven}, and this rank is the fullest: another stores {_apart(stored.min(), own)} less."
    return f"{uneven}, and tp rank {stored.argmax()} is fuller: it stores {_apart(stored.max(), own)} more."


def _apart(size: float, own: float) -> str:
    return f"{share:.1%}" if (share := abs(size / own - 1)) >= 0.001 else "under 0.1%"


def whole_weights(model: nn.Module, plan: Plan, histories: Sequence[History]) -> list[Fallback]:
    if plan.setting.axes.tp.size == 1:
        return []
    inputs: Mapping[str, Node] = {
        input_of(node).name: node
        for each in histories
        for node in each.dense.find_nodes(op="placeholder")
        if node.users
    }
    groups: dict[str, list[tuple[str, nn.Parameter]]] = {}
    factors = []
    for name, parameter in model.named_parameters():
        if _is_matrix(parameter) and name in inputs and (decision := plan.decisions.get(name)) and not decision.cut:
            if decision.pattern is Pattern.LORA:
                factors.append(parameter.numel() * parameter.itemsize)
            else:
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
            advice = "Nothing. If it were split, its result would have to be gathered at once."
        elif isinstance(rule, Dims) and rule.product:
            advice = f"If it is large, force a split: overrides={{{folded!r}: 'column'}}."
        else:
            reason, advice = "it is in no product", STILL_SHARDED
        where = f" at {origin(reader).source}" if origin(reader).source else ""
        size = human(sum(each.numel() * each.itemsize for _, each in members))
        findings.append(
            Fallback(
                f"{folded if count else name}{count} ({size}), read by {reader.target}{where}, stays whole: {reason}.",
                advice,
            )
        )
    if factors:
        what = f"Adapters keep {_counted(len(factors), 'factor', 'factors')} whole ({human(sum(factors))})"
        findings.append(
            Fallback(f"{what}: a factor is split only if it has its base layer's split features.", STILL_SHARDED)
        )
    return findings
