"""`explain`: run the passes in one process, with no weights, and report on the result."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tpcompile.capture.inputs import as_arguments, default_inputs
from tpcompile.capture.trace import trace, trace_step
from tpcompile.compat import dynamo
from tpcompile.compat.dispatch import FakeTensorMode, without_modes
from tpcompile.inspection.dry_run import axes_like, rewrite
from tpcompile.inspection.facts import build
from tpcompile.inspection.report import Report
from tpcompile.passes import pipeline
from tpcompile.passes.ir.graph import fallbacks
from tpcompile.passes.ir.setting import RecomputeMode, Setting, as_half
from tpcompile.passes.planner.overrides import resolve
from tpcompile.passes.planner.plan import Override
from tpcompile.runtime.call.model import runtime_of
from tpcompile.runtime.setup import quantized
from tpcompile.runtime.setup.planning import Plan
from tpcompile.tensors import provenance


def explain(
    model: nn.Module,
    tp: int | None = None,
    dp: int | None = None,
    example_inputs: tuple[Any, ...] | Mapping[str, Any] | None = None,
    *,
    cp: int | None = None,
    overrides: Mapping[str, Override] | None = None,
    param_dtype: torch.dtype | None = None,
    sequence_parallel: bool = False,
    expert_parallel: bool = False,
    recompute: RecomputeMode = None,
    keep_weights: bool = False,
    joined_loss: bool = True,
    after: str | None = None,
) -> Report:
    """Report what `parallelize` does with a model, for one training step of the mesh's first rank.

    A dense model may be on the meta device, and is not changed. `example_inputs` is one dp rank's batch; a transformers
    model gets one row of 512 tokens with labels by default. `after` names a pass whose change alone is to be shown.

    For a parallelized model, give nothing else: the report is of the graphs that its last call ran, on this rank.
    """
    flags: dict[str, Any] = {
        "sequence_parallel": sequence_parallel,
        "expert_parallel": expert_parallel,
        "recompute": recompute,
        "keep_weights": keep_weights,
    }
    if (runtime := runtime_of(model)) is not None:
        options = (tp, dp, cp, example_inputs, overrides, param_dtype, after)
        if any(option is not None for option in options) or any(flags.values()) or not joined_loss:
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
        flags |= {"joined_loss": joined_loss, "param_dtype": as_half(param_dtype)}
        return _of_dense(
            model, Setting(axes_like(dp, cp, tp), torch.device("cpu"), **flags), example_inputs, overrides, after
        )


def _of_dense(model: nn.Module, setting: Setting, example_inputs: Any, overrides: Any, after: str | None) -> Report:
    if after is not None and after not in pipeline.SHOWN:
        raise ValueError(f"There is no pass {after!r}. The passes are {', '.join(pipeline.SHOWN)}.")
    call = default_inputs(model, 1, 512, labels=True) if example_inputs is None else as_arguments(example_inputs)
    if call is None:
        raise ValueError(f"Inputs cannot be made up for {type(model).__name__}. Give example inputs.")
    plan = Plan(setting, resolve(model, overrides or {}, setting.axes.tp.size))
    history = pipeline.History(every_pass=after is not None)
    autocast = torch.autocast("cpu", setting.param_dtype, enabled=setting.param_dtype is not None)
    with dynamo.settings(limit_is_error=False), FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
        with autocast, provenance.Following() if setting.mean_axes else contextlib.nullcontext():
            step = trace_step(model, call, setting)
        step.graph = graph = pipeline.run(pipeline.PREPARE, step.graph, setting, history)
        # A step's trace follows one side of each branch, where the plan sees both.
        with without_modes():
            plan.adopt(trace(model, call, setting) if step.branches else [step])
        rewrite(graph, plan, history)
    reads = "branches on data, so one side was guessed" if step.branches else "reads sizes from its data"
    guess = [f"The model {reads}. A real run has a graph break there."] * step.reads_data
    return Report(**vars(build(model, plan, [history], fallbacks(history.rewritten) + guess, after, True)))
