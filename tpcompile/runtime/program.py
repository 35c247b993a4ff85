"""What Dynamo runs in place of a graph: one rank's program, and the compiled regions in it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from tpcompile.compat import inductor
from tpcompile.compat.autograd import in_backward
from tpcompile.compat.dispatch import without_autocast, without_torch_function
from tpcompile.compat.joint_graph import Recompute
from tpcompile.distributed import collectives, context, rng
from tpcompile.distributed.axes import Axes, Axis
from tpcompile.passes import pipeline
from tpcompile.passes.ir.graph import Input
from tpcompile.passes.ir.setting import Setting
from tpcompile.runtime import buffers, logits
from tpcompile.runtime.batches import BatchCheck


@dataclass(eq=False)
class Program:
    """One rank's program for one graph. Under the user's own `torch.compile` it does what a model's call would."""

    run: Callable[..., Any]
    setting: Setting
    history: pipeline.History
    inputs: list[Input]
    #: The places of the buffers that it changes.
    changed: list[int]
    draws: bool
    ends_in_break: bool

    def __post_init__(self) -> None:
        self.batches = BatchCheck(self.setting.axes.peers, self.setting.check_batches)

    def __call__(self, *values: Any) -> Any:
        setting, by_user = self.setting, context.call is None and not in_backward()
        if context.call is not None:
            context.call.graphs.append(self.history)
        if by_user:
            if self.batches.is_due:
                given = zip(self.inputs, values, strict=True)
                self.batches.run({each.name: value for each, value in given if each.kind == "data"})
            buffers.take_first_ranks([values[index] for index in self.changed], setting.axes)
        stream = rng.shared_stream(setting.axes, setting.device) if self.draws else contextlib.nullcontext()
        # Autocast's casts are in the graph, and so are the losses that watched logits would look for.
        with stream, without_autocast(), without_torch_function():
            results = self.run(*values)
        if by_user and not self.ends_in_break:
            self.batches.watch(results)
            if not setting.keep_logits:
                logits.watch(results, setting.axes, setting.vocabularies)
        return results


def region_compiler(axes: Axes, options: dict[str, Any] | None = None) -> Callable[..., Any]:
    return functools.partial(_CompiledRegion, axes.tp, options)


class _CompiledRegion:
    """Inductor's code for one region. Its collectives are all over tp, which their errors must say."""

    def __init__(
        self,
        axis: Axis,
        options: dict[str, Any] | None,
        module: GraphModule,
        inputs: list[Any],
        recompute: Recompute | None,
    ) -> None:
        self.axis, self.run = axis, inductor.compile_region(module, inputs, recompute, options)
        self.backward_names_axis = axis.size == 1

    def __call__(self, *args: Any) -> Any:
        with collectives.among_other_work(self.axis):
            results = self.run(*args)
        if not self.backward_names_axis:
            self.backward_names_axis = inductor.decorate_backward(results, collectives.among_other_work(self.axis))
        return results
