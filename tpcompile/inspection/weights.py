"""What a report says of the weights: how each is laid out, and which stay whole."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import nn
from torch.fx import Node

from tpcompile.distributed import Pattern
from tpcompile.distributed.fallbacks import STILL_SHARDED, Fallback, how_to_add_a_rule
from tpcompile.inspection.facts import ParameterRow, human
from tpcompile.passes.ir.facts import input_of, origin
from tpcompile.passes.ir.graph import readers_past
from tpcompile.passes.pipeline import History
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.table import Trait, has_trait, rule_for
from tpcompile.runtime.setup.planning import Plan


def _folded(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def parameter_rows(model: nn.Module, plan: Plan) -> list[ParameterRow]:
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
