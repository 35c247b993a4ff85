"""What runs in place of a graph on a pipeline. It chooses the micro-batches, and which results the call computes.

Beside a loss, large results such as logits and a KV cache would make memory grow with the micro-batches. So they are
deferred: reading one runs the model again, with the same random numbers. So does a backward from any result that is
not a scalar.
"""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.capture.recorder import CannotCapture
from tpcompile.compat import dynamo
from tpcompile.compat.dispatch import tree_leaves, without_autocast, without_torch_function
from tpcompile.distributed import Axes, context, rng
from tpcompile.distributed.fallbacks import Fallback, report
from tpcompile.distributed.hosts import Hosts
from tpcompile.passes.ir import Emitter, Setting, remove_dead
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import input_of, is_mutated, is_tensor, layout_of, needs_grad, shape, val
from tpcompile.passes.ir.graph import args_of, aten, concrete, is_random, weight_only
from tpcompile.passes.ir.module import as_module
from tpcompile.passes.ir.resizing import given_symbols, symbols_of
from tpcompile.passes.schedule.flat_shard import flat_shard
from tpcompile.passes.stages.checks import index_checks
from tpcompile.passes.stages.micro_batches import CannotCut, Cutting
from tpcompile.runtime.call.batched import Batched, Way, stored_weights
from tpcompile.runtime.call.prepared import Prepared
from tpcompile.runtime.call.program import Program
from tpcompile.runtime.call.skipping import Habits
from tpcompile.runtime.call.stage_budget import StageBudget
from tpcompile.tensors import deferred


def mark_rows(inputs: Any, setting: Setting) -> bool:
    """Have Dynamo keep the number of rows a symbol, by which the passes tell them from other dimensions.

    Return whether any of the tensors lacked that mark.
    """
    if not _may_cut(setting):
        return False
    plain = [x for x in tree_leaves(inputs) if type(x) is Tensor and x.layout == torch.strided and not x.is_nested]
    counts = ({len(each) for each in plain if each.ndim > 1} or {len(each) for each in plain if each.ndim}) - {0, 1}
    new = [each for each in plain if each.ndim and len(each) in counts and not dynamo.is_marked_dynamic(each, 0)]
    for tensor in new:
        dynamo.mark_dynamic(tensor, 0)
    return bool(new)


def _may_cut(setting: Setting) -> bool:
    return setting.axes.pp.size > 1 and setting.micro_batches != 1 and not setting.is_decoding


class Pipelined:
    def __init__(
        self, prepared: Prepared, habits: Callable[[], Habits], ends_in_break: bool, vocabularies: set[int]
    ) -> None:
        """Call it in the graph's fake mode. The graph is not folded."""
        graph, self.setting, self.ends_in_break = prepared.graph, prepared.setting, ends_in_break
        _require_stageable(graph)
        self.graph, self.symbols, self.is_random = graph, given_symbols(graph), any(map(is_random, graph.nodes))
        self.sends_tokens = any(layout_of(node).by_experts for node in stored_weights(graph))
        may_repeat = not (ends_in_break or self.setting.keep_logits or any(map(is_mutated, graph.nodes)))
        #: The results that are deferred, by place: each with whether its value is too, and not only its gradient.
        self.deferred = _deferred(graph, vocabularies) if may_repeat else {}
        #: Why a batch is not cut, if that is worth a warning.
        self.why_not = ""
        self.first, self.again = (self._batched(prepared, own, habits) for own in (self.deferred, {}))
        self.check = as_module(index_checks(graph)).forward
        self.budget = None
        if self.setting.memory_budget:
            self.budget = StageBudget(self.first.whole.graph, self.first.sections, self.setting, self.sends_tokens)
        prepared.history.record(flat_shard, graph)
        self.program: Program = prepared.wrap(self._call, prepared.history, None)
        self.program.schedule = _digest(self.first)

    def _batched(self, prepared: Prepared, left_out: dict[int, bool], habits: Callable[[], Habits]) -> Batched:
        graph, sections = subgraph({}, self.graph.nodes), None
        results = list(args_of(graph.output_node())[0])
        for at, is_large in left_out.items():
            with graph.inserting_after(results[at]):
                results[at] = None if is_large else Emitter(graph, results[at])(aten.detach.default, results[at])
        graph.output_node().args = (tuple(results),)
        copy = subgraph({}, remove_dead(graph).nodes)
        try:
            if _may_cut(self.setting):
                sections = Cutting(copy).sections(args_of(copy.output_node())[0])
        except CannotCut as reason:
            is_across_stages = len({layout_of(node).stage for node in stored_weights(graph)}) > 1
            self.why_not = str(reason) * (is_across_stages and torch.is_grad_enabled())
        return Batched(replace(prepared, graph=graph), sections, habits, self.ends_in_break, self.is_random)

    def _micro_batches(self, values: Sequence[Any]) -> int:
        setting, sections = self.setting, self.first.sections
        count = min(setting.most_micro_batches, values[self.symbols[sections.symbol]]) if sections else 1
        if self.sends_tokens:  # in each micro-batch, so all ranks must have as many
            count = min(Hosts(Axes(setting.axes.storage.dp), "micro-batches").distinct(count).values())
        batch = (value for value, each in zip(values, self.program.inputs, strict=True) if each.kind == "data")
        if not sections and self.why_not and any(type(x) is Tensor and x.ndim > 1 and len(x) > 1 for x in batch):
            what = f"The batch runs as one micro-batch, so the stages take turns, because {self.why_not}."
            report(Fallback(what, "Keep the rows apart, or pass micro_batches=1 to accept that."))
        return count

    def _call(self, *values: Any) -> Sequence[Any]:
        self.check(*values)
        recompute, count, call = self.setting.recompute, self._micro_batches(values), context.current.call
        if self.budget:
            recompute, count = self.budget.chosen(values, count, not (self.ends_in_break or context.current.is_watched))
        assert call is not None
        call.graphs.pop()  # the sections' histories stand in its place
        seed = rng.next_seed() if self.is_random else None

        def run(batched: Batched, inputs: Sequence[Any], histories: Any) -> list[Any]:
            with contextlib.nullcontext() if seed is None else rng.seeded(seed, 0, self.setting.device):
                return list(batched.run(inputs, Way(count, recompute, histories)))

        def again(*inputs: Any) -> list[Tensor]:
            with without_autocast(), without_torch_function():
                return list(map(run(self.again, inputs, None).__getitem__, self.deferred))

        results, nodes = run(self.first, values, call.graphs), args_of(self.graph.output_node())[0]
        if self.deferred:
            hints = {symbol: values[at] for symbol, at in self.symbols.items()}
            known = [_blank(nodes[at], hints) if is_large else results[at] for at, is_large in self.deferred.items()]
            later = deferred.defer_all(deferred.Computation(self.graph, known[0].dtype, again), known, *values)
            for at, result in zip(self.deferred, later, strict=True):
                results[at] = result
        return results


def _require_stageable(graph: Graph) -> None:
    if symbols_of(graph) is None:
        raise CannotCapture("the stages could not know the sizes of its values")
    written = filter(is_mutated, graph.find_nodes(op="placeholder"))
    if any(needs_grad(node) or input_of(node).sharded for node in written):
        raise CannotCapture("it writes to a weight, or to an input that needs a gradient")


def _deferred(graph: Graph, vocabularies: set[int]) -> dict[int, bool]:
    """Return `Pipelined.deferred`. It reads no size of the batch, so that data ranks agree.

    A result with no gradient is left alone, because the model may keep it for its next call.
    """
    results = {at: x for at, x in enumerate(args_of(graph.output_node())[0]) if isinstance(x, Node) and is_tensor(x)}
    if not any(needs_grad(node) and not shape(node) for node in results.values()):
        return {}
    kept = {*weight_only(graph), *graph.find_nodes(op="placeholder")}
    made = {at: shape(node) for at, node in results.items() if needs_grad(node) and node not in kept}
    return {at: len(sizes) > 2 or concrete(sizes[-1]) in vocabularies for at, sizes in made.items() if sizes}


def _digest(batched: Batched) -> str:
    """Return `Program.schedule`. Data ranks gather alike if they read their weights in the same sections."""
    own, whole = batched.sections, batched.whole.graph
    names = sorted(input_of(node).name for node in stored_weights(whole))
    graphs = (own.prologue, own.body, own.epilogue) if own else (whole,)
    places = [sorted(names.index(input_of(node).name) for node in stored_weights(graph)) for graph in graphs]
    return hashlib.sha256(repr(list(filter(None, places))).encode()).hexdigest()


def _blank(node: Node, hints: dict[Any, int]) -> deferred.Blank:
    sizes = [size if isinstance(size, int) else int(dynamo.evaluate(size.node.expr, hints)) for size in shape(node)]
    return deferred.Blank(sizes, val(node).dtype, val(node).device)
