"""Running the passes for a pipeline that does not exist: cutting the batch as a call would, within its budget."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph

from tpcompile.capture.trace import Arguments, trace_step
from tpcompile.compat.dispatch import tree_leaves, tree_map_only, without_modes
from tpcompile.compat.sizes import Sizes
from tpcompile.distributed.fallbacks import Fallback
from tpcompile.inspection.dry_run import Batch, rewrite
from tpcompile.inspection.facts import call_of, held_by, on_stage
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Emitter, Setting, remove_dead
from tpcompile.passes.ir.facts import Input, NodeFacts, needs_grad, shape
from tpcompile.passes.ir.graph import is_weight
from tpcompile.passes.ir.resizing import resized
from tpcompile.passes.memory.choosing import GIB, budget_for, pipeline_choices, refusal
from tpcompile.passes.pipeline import History
from tpcompile.passes.stages.micro_batches import CannotCut, Cutting, Sections
from tpcompile.runtime.setup.planning import Plan
from tpcompile.tensors import provenance


def rewrite_in_stages(
    model: nn.Module, call: Arguments, whole: Graph, plan: Plan, history: History, batch: Batch | None
) -> tuple[list[History], list[Fallback]]:
    """Return the history of each graph that a call would run, and why it has one micro-batch, if that is not asked for.

    `whole` is the prepared graph of the batch, and `history` is its own.
    """
    setting, sections, found = plan.setting, None, list[Fallback]()
    rows = next((len(each) for each in tree_leaves(call) if isinstance(each, Tensor) and each.ndim), 1)
    # Only nodes of one trace can be matched, so the sections' dense graph comes from theirs.
    of_sections = History(every_pass=history.every_pass)
    try:
        sections = None if setting.micro_batches == 1 else _sections(model, call, rows, setting, of_sections)
    except CannotCut as reason:
        what = f"The batch runs as one micro-batch, so the stages take turns, because {reason}."
        found.append(Fallback(what, "Give several rows and keep them apart, or pass micro_batches=1 to accept that."))
    rows = rows if sections else 1
    budget = setting.memory_budget * GIB if isinstance(setting.memory_budget, int | float) else None
    for mode, count in pipeline_choices(setting, min(setting.most_micro_batches, rows), rows):
        own = replace(plan, setting=replace(setting, keep_logits=True, memory_budget=None, recompute=mode))
        if sections and count > 1:
            width = -(-rows // count)
            histories = [
                _rewritten(graph, {sections.symbol: size}, own, of_sections, part, times)
                for graph, size, part, times in (
                    (sections.prologue, rows, None, 1),
                    (sections.body, width, batch and _first_rows(batch, sections, width), count),
                    (sections.epilogue, rows, None, 1),
                )
                if any(is_weight(node) and node.users for node in graph.find_nodes(op="placeholder"))
            ]
        else:
            histories = [_rewritten(_without_deferred(whole, setting), {}, own, history, batch, 1)]
        if budget is None:
            return histories, found
        peaks = call_of(model, plan, histories, True, {}).peaks
        if (needs := budget_for(max(peaks))) <= budget:
            return histories, found
    raise ValueError(refusal(needs, budget or 0, held_by(model, on_stage(plan, peaks.index(max(peaks))))))


def _sections(model: nn.Module, call: Arguments, rows: int, setting: Setting, history: History) -> Sections:
    """Trace the model again, with a symbol for the number of rows as Dynamo would have, and cut that graph."""
    if rows == 1:
        raise CannotCut("it has one row")
    sizes = Sizes({})
    symbol, symbolic = sizes.symbol(rows), dict[int, Tensor]()

    def with_symbol(tensor: Tensor) -> Tensor:
        if not tensor.ndim or len(tensor) != rows:
            return tensor
        blank = torch.empty(symbol, *tensor.shape[1:], dtype=tensor.dtype, requires_grad=tensor.requires_grad)
        return symbolic.setdefault(id(tensor), blank)

    def cut() -> Sections:
        autocast = torch.autocast("cpu", setting.param_dtype, enabled=setting.param_dtype is not None)
        given = tree_map_only(Tensor, with_symbol, call)
        with autocast, provenance.Following() if setting.mean_axes else contextlib.nullcontext():
            step = trace_step(model, given, setting)
        if step.reads_data:
            raise CannotCut("this trace reads its data. A real run may cut the graphs on both sides of that")
        with step.graph.inserting_after(step.graph.find_nodes(op="placeholder")[-1]):
            Emitter(step.graph).placeholder("rows", symbol, NodeFacts(input=Input("rows")))
        graph = _without_deferred(pipeline.run(pipeline.PREPARE, step.graph, setting, history), setting)
        cutting = Cutting(graph)
        return cutting.sections(graph.output_node().all_input_nodes)

    return sizes.compile(cut)


def _without_deferred(graph: Graph, setting: Setting) -> Graph:
    """Drop the results that a pipeline computes only when they are read: beside a loss, those with a shape."""
    results = graph.output_node().all_input_nodes
    if not setting.keep_logits and any(needs_grad(node) and not shape(node) for node in results):
        graph.output_node().args = (tuple(node for node in results if not shape(node)),)
    return remove_dead(graph)


def _first_rows(batch: Batch, sections: Sections, width: int) -> Batch:
    with without_modes():
        inputs = [x[:width] if where else x for x, where in zip(batch.inputs, sections.inputs, strict=False)]
    return Batch(inputs, has_cache=False)


def _rewritten(
    graph: Graph, fixed: dict[Any, int], plan: Plan, history: History, batch: Batch | None, micro_batches: int
) -> History:
    sizes, own = Sizes({}, fixed), replace(history.branch(), micro_batches=micro_batches)
    return sizes.compile(lambda: rewrite(resized(graph, sizes), plan, own, batch))
