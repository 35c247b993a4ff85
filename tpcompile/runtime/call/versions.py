"""Making programs of a prepared graph: at once, or when a batch first needs one.

A graph whose batches may have tokens to skip has a dense program and a compact one. Dynamo has finished with the graph
by the time that the second is needed, so a program that is made later has symbolic sizes and guards of its own.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph

from tpcompile.capture.folding import Fold
from tpcompile.capture.unfolding import Unfolding
from tpcompile.compat.sizes import Sizes
from tpcompile.distributed import context
from tpcompile.distributed.fallbacks import Fallback, report
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import Input
from tpcompile.passes.ir.graph import fallbacks, has_policy
from tpcompile.passes.ir.module import as_module
from tpcompile.passes.ir.resizing import resized
from tpcompile.passes.schedule.steps import prefetch
from tpcompile.runtime.call import progress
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
    #: Makes a `Program` of what runs and its history.
    wrap: Callable[[Callable[..., Any], pipeline.History], Program]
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
        return self.wrap(module.forward, history)

    def unfolded(self) -> "Prepared":
        graph, history = self.history.unfolding(self.graph)(), self.history.branch()
        history.unfolding = pipeline.History().unfolding
        return Prepared(graph, self.setting, history, self.wrap, range(len(graph.find_nodes(op="placeholder"))))


@dataclass
class Versions:
    """The programs of one kind. There is one, unless compiling has assumed something of the sizes."""

    doing: str
    #: Given a copy of the graph and symbols for the further sizes, it makes a program.
    make: Callable[[Graph, tuple[Any, ...]], Program]
    made: list[tuple[Sizes | None, Program]] = field(default_factory=list)

    def fitting(self, graph: Graph, hints: dict[Any, int], further: Sequence[int] = ()) -> Program:
        """Return a program for these values of the graph's symbols, and for these further sizes."""
        for sizes, program in self.made:
            if sizes is None or sizes.holds_for([*hints.values(), *further]):
                return program
        sizes = Sizes(hints)
        if call := context.current.call:  # it counts towards the recompile limit
            call.compiled = True
            call.rewrites.append(self.doing + ", at sizes that its earlier programs do not take" * bool(self.made))
        with progress.doing(self.doing):
            program = sizes.compile(lambda: self.make(resized(graph, sizes), tuple(map(sizes.symbol, further))))
        self.made.append((sizes, program))
        return program
