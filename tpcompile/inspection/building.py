"""Working out a report's facts from a plan and its graphs."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from tpcompile.checkpoint.huggingface import base_of, is_peft
from tpcompile.distributed.fallbacks import Fallback
from tpcompile.inspection.diff import Known, Section, diff
from tpcompile.inspection.facts import Amount, BlockChoice, Facts, call_of, held_by, on_stage, stored
from tpcompile.inspection.labels import short_path
from tpcompile.inspection.placements import placements_in
from tpcompile.inspection.recomputation import recomputation_of
from tpcompile.inspection.traffic import Collective, collectives_of
from tpcompile.inspection.weights import fullest, overview, parameter_rows, whole_weights
from tpcompile.ops import routing
from tpcompile.passes.ir.facts import input_of, origin, val
from tpcompile.passes.ir.graph import is_selective
from tpcompile.passes.ir.module import SYMBOLIC
from tpcompile.passes.memory import choosing, costs
from tpcompile.passes.memory.accounts import Account, accounts_of
from tpcompile.passes.memory.timeline import KINDS, timeline
from tpcompile.passes.pipeline import History
from tpcompile.passes.rules import experts
from tpcompile.runtime.setup.planning import Plan

_UNCOUNTED = "If it multiplies matrices, give it a formula with torch.utils.flop_counter.register_flop_formula."
_SUMS = ("work", "saved")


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
    sections, sent, repeated = list[Section](), list[Collective](), dict[Node, int]()
    sides = "dense", "a micro-batch, on all stages" if call else f"rank {axes.rank} of {axes.size}"
    for at, (history, rewritten) in enumerate(zip(histories, graphs, strict=True)):
        again = recomputation_of(rewritten, fuses, effects)
        found = collectives_of(rewritten, axes, watched, again.nodes)
        repeated |= again.work
        sent += call.graphs[at].collectives(found, stage) if call else itertools.chain(*found.values())
        pair = history.around(after) if after else (history.dense, rewritten)
        for graph in pair if after else ():
            found |= collectives_of(graph, axes, watched)
        placements = placements_in(pair[0], axes) | placements_in(pair[1], axes)
        sections += diff(*pair, Known(found, placements, again.nodes))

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
        memory["gathered blocks"] = Amount(0, max(each.bytes[KINDS.index("gathered blocks")] for each in moments))
    uncounted = Counter(op for own in blocks for op in own.uncounted)
    findings = list(dict.fromkeys(fallbacks)) + whole_weights(model, plan, histories)
    findings += [Fallback(f"Matrix work leaves out {n} × {op}.", _UNCOUNTED) for op, n in uncounted.items()]
    assumptions = [fullest(model, plan)] * (axes.size > axes.pp.size) + _routing(whole, graphs)
    return Facts(
        model=_title(model),
        tp=axes.tp.size,
        dp=axes.dp.size,
        cp=axes.cp.size,
        sides=(f"before {after}", f"after {after}") if after else sides,
        overview=overview(model, plan, graphs),
        findings=findings,
        parameters=parameter_rows(model, plan),
        collectives=sent,
        memory=memory | {"activations": activations},
        work=work,
        sections=sections,
        timeline=moments,
        at_peak=dict(zip(KINDS, max(moments, key=lambda moment: moment.total).bytes, strict=True)),
        assumptions=assumptions + _checkpointing(whole) + _any_size(whole),
        about=_about(model, plan, histories),
        repeated_work=sum(repeated.get(node, 0) for own in ours for node in own.nodes),
        recomputed_bytes=max((own.recomputed for own in ours), default=0),
        choices=_choices(blocks) if plan.setting.memory_budget else [],
        is_offloaded=plan.setting.offload,
        pipeline=call.pipeline(stage, _weights_by_stage(model, plan)) if call else None,
    )


def _routing(dense: Sequence[Graph], rewritten: Sequence[Graph]) -> list[str]:
    """Say how the figures depend on a mixture's routing, if the model is one."""
    if any(graph.find_nodes(op="call_function", target=routing.dispatch) for graph in rewritten):
        return [
            "Memory, work and all-to-alls are those of an even routing, in which each rank's experts get equally many "
            "tokens. With an uneven one, a rank whose experts are chosen more often needs more of all three."
        ]
    has_experts = any(experts.grouped_products(graph) for graph in dense)
    return ["The figures hold for any routing, because each rank runs all experts on its own tokens."] * has_experts


def _checkpointing(dense: Sequence[Graph]) -> list[str]:
    """Say why the dense model may save less than the rank, whose memory budget drops checkpoints."""
    has_own = any(origin(node).checkpoint is not None for graph in dense for node in graph.nodes)
    said = "The dense figures are with the model's own gradient checkpointing, which a memory budget may drop."
    return [said] * has_own


def _any_size(dense: Sequence[Graph]) -> list[str]:
    is_open = any(isinstance(val(node), SYMBOLIC) for graph in dense for node in graph.find_nodes(op="placeholder"))
    return ["The graph serves batches of many sizes. The figures are for the one that it was compiled on."] * is_open


def _choices(accounts: Iterable[Account]) -> list[BlockChoice]:
    found = []
    for own in (each for each in accounts if each.block):
        inside = [node for node in own.nodes if origin(node).checkpoint is not None]
        mode = None if not inside else "selective" if is_selective(inside[0]) else "full"
        mode = "tiles" if any(origin(node).tiled for node in inside) else mode
        name, on_host = short_path(own.block), any(origin(node).is_on_host for node in inside)
        name = name.removeprefix("base_model.model.")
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
    whose = "In one micro-batch: " * any(each.micro_batches > 1 for each in histories)
    return about | ({"tokens": whose + tokens} if tokens else {})
