"""`explain`: run the passes in one process, with no weights, and report on the result."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from tpcompile.capture.inputs import as_arguments, default_inputs
from tpcompile.capture.trace import Arguments, trace_step
from tpcompile.compat import dynamo
from tpcompile.compat.dispatch import FakeTensorMode, tree_leaves, without_modes
from tpcompile.distributed.fallbacks import REMOVE_THE_BREAK, Fallback
from tpcompile.inspection import dry_pipeline
from tpcompile.inspection.building import build
from tpcompile.inspection.dry_run import Batch, axes_like, rewrite
from tpcompile.inspection.facts import held_by
from tpcompile.inspection.report import Report
from tpcompile.passes import pipeline
from tpcompile.passes.ir.facts import is_tensor, shape
from tpcompile.passes.ir.graph import fallbacks
from tpcompile.passes.ir.setting import Options, Setting, taking_options
from tpcompile.passes.memory.choosing import GIB, Ladder, refusal
from tpcompile.passes.planner.overrides import resolve
from tpcompile.passes.planner.plan import Override
from tpcompile.runtime.call.model import runtime_of
from tpcompile.runtime.setup import quantized
from tpcompile.runtime.setup.planning import Plan
from tpcompile.tensors import provenance


@taking_options
def explain(
    model: nn.Module,
    tp: int | None = None,
    dp: int | None = None,
    example_inputs: tuple[Any, ...] | Mapping[str, Any] | None = None,
    *,
    cp: int | None = None,
    pp: int | None = None,
    overrides: Mapping[str, Override] | None = None,
    after: str | None = None,
    **options: Any,
) -> Report:
    """Report what `parallelize` does with a model, for one training step of the mesh's first rank.

    With `pp` it shows all stages, and the rank is on the one that needs the most memory.

    A dense model may be on the meta device, and is not changed. For a parallelized model, give nothing else: the
    report is of the graphs that its last call ran, on this rank.

    Args:
        example_inputs: one dp rank's batch. A transformers model gets one row of 512 tokens with labels by default.
            With `pp` it gets one for each micro-batch. The report says how many tokens are computed, and why no fewer.
        after: the name of a pass whose change alone is to be shown.
    """
    changed = Options(**options).changed
    if (runtime := runtime_of(model)) is not None:
        if changed or any(each is not None for each in (tp, dp, cp, pp, example_inputs, overrides, after)):
            raise ValueError(
                "The model is parallelized, so explain takes nothing else. For options, pass a dense model."
            )
        if not runtime.last_graphs:
            raise ValueError("No graph of this model has run yet. Call it once, then explain it.")
        is_compiled = runtime.setting.compile_region is not None
        return Report(
            **vars(build(model, runtime.plan, runtime.last_graphs, list(runtime.reported), None, is_compiled))
        )

    with quantized.standing_in(model):
        return _of_dense(
            model, Setting(axes_like(dp, cp, tp, pp), torch.device("cpu"), **options), example_inputs, overrides, after
        )


def _of_dense(model: nn.Module, setting: Setting, example_inputs: Any, overrides: Any, after: str | None) -> Report:
    if after is not None and after not in pipeline.SHOWN:
        raise ValueError(f"There is no pass {after!r}. The passes are {', '.join(pipeline.SHOWN)}.")
    if setting.memory_budget == "auto":
        raise ValueError("memory_budget='auto' needs a device. To explain a dense model, give the budget in GiB.")
    rows = setting.most_micro_batches
    call = default_inputs(model, rows, 512, labels=True) if example_inputs is None else as_arguments(example_inputs)
    if call is None:
        raise ValueError(f"Inputs cannot be made up for {type(model).__name__}. Give example inputs.")
    plan = Plan(setting, resolve(model, overrides or {}, setting.axes.tp.size))
    history = pipeline.History(every_pass=after is not None)
    autocast = torch.autocast("cpu", setting.param_dtype, enabled=setting.param_dtype is not None)
    with dynamo.settings(limit_is_error=False), FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
        with autocast, provenance.Following() if setting.mean_axes else contextlib.nullcontext():
            step = trace_step(model, call, setting)
        inside = set(step.results).difference(step.graph.output_node().all_input_nodes)
        step.graph = graph = pipeline.run(pipeline.PREPARE, step.graph, setting, history)
        with without_modes():
            plan.adopt(plan.traces_of(model, call))
            if not plan.decisions.keys() >= dict(model.named_parameters()).keys():
                plan.extend(graph)  # as a real graph would, for weights that the plan has not seen
        batch = None if example_inputs is None else _batch(model, call, inside)
        if setting.axes.pp.size > 1:
            histories, found = dry_pipeline.rewrite_in_stages(model, call, graph, plan, history, batch)
        else:
            histories, found = [rewrite(graph, plan, history, batch)], []
    if isinstance(budget := setting.memory_budget, int | float) and setting.axes.pp.size == 1:
        ladder = Ladder.of(history.last, True, setting.recompute)
        if (needs := ladder.needs(held := held_by(model, plan))) > budget * GIB:
            raise ValueError(refusal(needs, budget * GIB, held))
        history.choice = ladder.choose(budget * GIB, held)
    reads = "branches on data, so one side was guessed" if step.branches else "reads sizes from its data"
    advice = "Call explain on the parallelized model after a real step." if step.branches else REMOVE_THE_BREAK
    guess = [Fallback(f"The model {reads}. A real run has a graph break there.", advice)] * step.reads_data
    found += [fallback for each in histories for fallback in fallbacks(each.rewritten)]
    return Report(**vars(build(model, plan, histories, found + guess, after, fuses=True, of_fullest=True)))


def _batch(model: nn.Module, call: Arguments, inside: set[Node]) -> Batch:
    """`inside` are the values that the model returns inside objects."""
    tensors = (each for each in (*model.parameters(), *model.buffers(), *tree_leaves(call)) if torch.is_tensor(each))
    has_cache = any(is_tensor(node) and len(shape(node)) > 2 for node in inside)
    return Batch(list({id(each): each for each in tensors}.values()), has_cache)
