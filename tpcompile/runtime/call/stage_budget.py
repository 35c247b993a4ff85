"""Keeping a pipeline within `memory_budget`: before a call, choose its micro-batches and what all blocks recompute.

A choice is estimated from the passes' result for it, which is not compiled. The estimate counts every token.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph

from tpcompile.compat.autograd import in_backward
from tpcompile.compat.checkpoints import in_checkpoint
from tpcompile.distributed import turns
from tpcompile.distributed.hosts import Hosts
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import input_of, is_tensor, needs_grad, shape, val
from tpcompile.passes.ir.resizing import given_symbols
from tpcompile.passes.ir.setting import RecomputeMode
from tpcompile.passes.memory.choosing import RECOMPUTE, pipeline_choices, refusal
from tpcompile.passes.memory.timeline import Held, Stage
from tpcompile.passes.stages.micro_batches import Sections, with_rows
from tpcompile.runtime.call.budget import LOSS_BYTES
from tpcompile.runtime.call.ladders import Ladders, summed
from tpcompile.runtime.call.room import Room
from tpcompile.runtime.call.versions import Versions


class StageBudget:
    """The choices of one graph on a pipeline."""

    def __init__(self, whole: Graph, sections: Sections | None, setting: Setting, sends_tokens: bool) -> None:
        """`whole` runs if there is one micro-batch. With `sends_tokens`, all data ranks must have as many."""
        self.whole, self.sections, self.setting, self.sends_tokens = whole, sections, setting, sends_tokens
        self.symbols = given_symbols(whole)
        results = list(filter(needs_grad, whole.output_node().all_input_nodes))
        self.trains, self.has_loss = bool(results), not all(map(shape, results))
        self.elements = summed([val(node).numel() for node in results if is_tensor(node)])
        ends = (sections.prologue, sections.epilogue) if sections else ()
        self.beside_body = [_Estimates(graph, setting) for graph in ends if _has_weights(graph)]
        #: By the rows of a micro-batch, or `None` for the whole graph.
        self.bodies: dict[int | None, _Estimates] = {None: _Estimates(whole, setting)}

    def chosen(self, values: Sequence[Any], micro_batches: int, is_last: bool) -> tuple[RecomputeMode, int]:
        """Return the first of `pipeline_choices` that fits on every rank. One refuses for all.

        `is_last` says that no other graph of the call follows.
        """
        if not self.trains or in_backward() or in_checkpoint():  # a checkpoint's two runs must save the same
            return self.setting.recompute, micro_batches
        if turns.current():  # ranks that run different modules cannot meet here
            return "full", micro_batches
        rows = values[self.symbols[self.sections.symbol]] if self.sections else 1
        own = self._own(values, micro_batches, rows, is_last)
        found = Hosts(self.setting.axes, "memory").distinct((*own, rows), "fits a memory budget")
        modes, counts, refusals, all_rows = zip(*found.values(), strict=True)
        for rank, text in zip(found, refusals, strict=True):
            if text:
                raise torch.OutOfMemoryError(text if text == own[-1] else f"On rank {rank}: {text}")
        return max(modes, key=RECOMPUTE.index), min(max(counts), min(all_rows) if self.sends_tokens else rows)

    def _own(self, values: Sequence[Any], least: int, rows: int, is_last: bool) -> tuple[RecomputeMode, int, str]:
        """Return what this rank would choose, and why it refuses, if it does."""
        hints, room = {symbol: values[at] for symbol, at in self.symbols.items()}, Room(values, self.setting)
        held, (budget, limit) = room.held(), room.limits()
        left = budget - (LOSS_BYTES * self.elements(hints) if is_last and not self.has_loss else 0)
        for mode, count in pipeline_choices(self.setting, least, rows):
            needs = self._body(-(-rows // count) if count > 1 else None, hints).needs(values, mode, count, left, held)
            for section in self.beside_body if count > 1 else ():  # what it saves stays while the body runs
                needs += section.needs(values, mode, 1, left - needs, Held(0, 0))
            if needs <= left:
                break
        return mode, count, refusal(needs, budget, held) if needs > limit else ""

    def _body(self, width: int | None, hints: dict[Any, int]) -> "_Estimates":
        if width not in self.bodies:
            assert self.sections is not None and width is not None
            self.bodies[width] = _Estimates(with_rows(self.sections, width, hints), self.setting)
        return self.bodies[width]


class _Estimates:
    """The memory of one dense graph on this rank's stage."""

    def __init__(self, graph: Graph, setting: Setting) -> None:
        self.graph, self.setting, self.symbols = graph, setting, given_symbols(graph)
        doing = "estimating the stage's memory, for the memory budget"
        self.versions = {mode: Versions(doing, functools.partial(self._rewritten, mode)) for mode in RECOMPUTE}

    def _rewritten(self, mode: RecomputeMode, graph: Graph, _: Any) -> tuple[Ladders, dict[Any, int], Any]:
        setting = replace(self.setting, keep_logits=True, memory_budget=None, recompute=mode)
        pipeline.run(pipeline.REWRITE[:-1], graph, setting, history := pipeline.History())
        stage = functools.cache(functools.partial(Stage.of, history.last, setting.axes.pp))
        return Ladders(history, setting, ()), given_symbols(history.last), stage

    def needs(self, values: Sequence[Any], mode: RecomputeMode, micro_batches: int, budget: float, held: Held) -> int:
        """Return the smallest budget that is enough, or a bound on that which is within `budget`."""
        hints = {symbol: values[at] for symbol, at in self.symbols.items()}
        ladders, symbols, stage = self.versions[mode].fitting(self.graph, hints)
        hints = {symbol: values[at] for symbol, at in symbols.items()}
        return ladders.choose(hints, budget, 1, replace(held, stage=stage(micro_batches)))[1]


def _has_weights(graph: Graph) -> bool:
    return any(input_of(node).sharded and node.users for node in graph.find_nodes(op="placeholder"))
