"""A graph that the first passes have prepared, and making one rank's program of it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph

from tpcompile.capture.folding import Fold
from tpcompile.capture.unfolding import Unfolding
from tpcompile.distributed.fallbacks import Fallback, report
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import Input
from tpcompile.passes.ir.graph import fallbacks, has_policy
from tpcompile.passes.ir.module import as_module
from tpcompile.passes.schedule.steps import prefetch
from tpcompile.runtime.call.budget import Budget
from tpcompile.runtime.call.program import Program


def unfolding(short: Fold, inputs: list[Input]) -> Callable[[Graph], Callable[[], Graph]]:
    """Return `History.unfolding` for a graph that was folded so."""
    return functools.partial(Unfolding, short, inputs) if short.runs else pipeline.History().unfolding


@dataclass(frozen=True)
class Prepared:
    """A graph after the first passes. Dynamo keeps this for good, so it holds no real value."""

    graph: Graph
    setting: Setting
    history: pipeline.History
    #: Makes a `Program` of what runs, its history and its budget.
    wrap: Callable[[Callable[..., Any], pipeline.History, Budget | None], Program]
    #: For each input of the graph its place in the call, and the places of those that stand for other blocks' too.
    inputs: Sequence[int]
    repeated: frozenset[int] = frozenset()

    def program(self, graph: Graph, **changes: Any) -> Program:
        """Run the remaining passes on the graph or on a copy of it, in its fake mode."""
        setting, history = replace(self.setting, **changes), self.history.branch()
        module = as_module(prefetch(history.unfolding(pipeline.run(pipeline.REWRITE, graph, setting, history))()))
        if setting.compile_region and torch.is_grad_enabled() and any(map(has_policy, history.last.nodes)):
            what = "A checkpoint with a context_fn is split but not compiled, so that its policy sees each op."
            report(Fallback(what, "Use recompute='selective' in its place."))
        report(*fallbacks(history.last))
        return self.wrap(
            module.forward, history, Budget(module.graph, history, setting) if setting.memory_budget else None
        )

    def unfolded(self) -> "Prepared":
        graph, history = self.history.unfolding(self.graph)(), self.history.branch()
        history.unfolding = pipeline.History().unfolding
        return Prepared(graph, self.setting, history, self.wrap, range(len(graph.find_nodes(op="placeholder"))))
