"""What runs in place of a graph on a pipeline: it cuts the batch into micro-batches, and joins their results.

Beside a loss, large results such as logits and a KV cache would make memory grow with the micro-batches. So they are
deferred: reading one runs the model again, with the same random numbers. So does a backward from any result but a scalar.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
from tpcompile.distributed.layout import even_widths
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Emitter, Setting, remove_dead
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import input_of, is_mutated, is_tensor, layout_of, needs_grad, shape, val
from tpcompile.passes.ir.graph import args_of, aten, concrete, fallbacks, is_random, weight_only
from tpcompile.passes.ir.module import as_module
from tpcompile.passes.ir.resizing import symbols_of
from tpcompile.passes.planner.stages import MICRO_BATCHES
from tpcompile.passes.schedule.flat_shard import flat_shard
from tpcompile.passes.schedule.regions import regions
from tpcompile.passes.stages.chunks import has_stages
from tpcompile.passes.stages.micro_batches import CannotCut, Cutting, Sections, with_rows
from tpcompile.passes.stages.rows import Rows
from tpcompile.runtime.call.prepared import Prepared
from tpcompile.runtime.call.program import Program
from tpcompile.runtime.call.skipping import Habits, Skipping
from tpcompile.runtime.call.staged import Staged
from tpcompile.runtime.call.stages import run_in_stages
from tpcompile.tensors import deferred, split
from tpcompile.tensors.split import SplitTensor


def stored_weights(graph: Graph) -> list[Node]:
    return [node for node in graph.find_nodes(op="placeholder") if input_of(node).sharded and node.users]


def mark_rows(inputs: Any) -> None:
    """Have Dynamo keep the number of rows a symbol, by which the passes tell them from other dimensions."""
    tensors = [each for each in tree_leaves(inputs) if type(each) is Tensor and each.ndim and not each.is_nested]
    for tensor in (each for each in tensors if len(each) > 1 and each.layout == torch.strided):
        dynamo.mark_dynamic(tensor, 0)


@dataclass
class _Plain:
    """A section that reads no weight, which every stage runs for itself."""

    run: Callable[..., Any]
    history: pipeline.History


class _Section(Prepared):
    def program(self, graph: Graph, **changes: Any) -> Any:
        setting, history = replace(self.setting, **changes), self.history.branch()
        graph = pipeline.run(pipeline.REWRITE[:-1], graph, setting, history)
        report(*fallbacks(graph))
        if has_stages(graph):
            return Staged(graph, setting, history)
        return _Plain(as_module(regions(graph, setting)).forward, history)


class Pipelined:
    def __init__(
        self, prepared: Prepared, habits: Callable[[], Habits], ends_in_break: bool, vocabularies: set[int]
    ) -> None:
        """Call it in the graph's fake mode. The graph is not folded."""
        graph, setting = prepared.graph, prepared.setting
        self.prepared, self.habits, self.ends_in_break = prepared, habits, ends_in_break
        if (symbols := symbols_of(graph)) is None:
            raise CannotCapture("the stages could not know the sizes of its values")
        if any(is_mutated(node) and (needs_grad(node) or input_of(node).sharded) for node in _inputs(graph)):
            raise CannotCapture("it writes to a weight, or to an input that needs a gradient")
        self.symbols, self.is_random = symbols, any(map(is_random, graph.nodes))
        self.sends_tokens = any(layout_of(node).by_experts for node in stored_weights(graph))
        self.results: list[Any] = list(args_of(graph.output_node())[0])
        self.is_deferred, self.is_large = self._deferred(vocabularies)
        #: The graph for one micro-batch and its sections for several, each with the results at once and with all.
        self.whole = {is_all: remove_dead(self._with_results(is_all)) for is_all in {not any(self.is_deferred), True}}
        self.sections: dict[bool, Sections] = {}
        self.why_not = ""
        try:
            self._cut()
        except CannotCut as reason:
            self.why_not = str(reason)
        self.versions: dict[Any, Skipping] = {}
        prepared.history.record(flat_shard, graph)
        self.program: Program = prepared.wrap(self._call, prepared.history, None)
        # dp ranks compare this. Their gathers are alike if the same sections make them.
        own = next(iter(self.sections.values()), None)
        graphs = (own.prologue, own.body, own.epilogue) if own else (graph,)
        places = [[at for at, node in enumerate(sorted(stored_weights(graph), key=_name)) if _name(node) in names]
                  for each in graphs if (names := set(map(_name, stored_weights(each))))]  # fmt: skip
        self.program.schedule = hashlib.sha256(repr(places).encode()).hexdigest()
        self.setting: Setting = replace(setting, keep_logits=True, memory_budget=None)

    def _deferred(self, vocabularies: set[int]) -> tuple[list[bool], list[bool]]:
        """Return for each result whether its gradient needs another run, and whether its value does."""
        graph, setting = self.prepared.graph, self.prepared.setting
        tensors = [each for each in self.results if isinstance(each, Node) and is_tensor(each)]
        has_loss = any(needs_grad(each) and not shape(each) for each in tensors)
        may_repeat = not (self.ends_in_break or setting.keep_logits or any(map(is_mutated, graph.nodes)))
        kept = weight_only(graph) | set(_inputs(graph))
        found = {each for each in tensors if has_loss and may_repeat and shape(each) and each not in kept}
        large = {each for each in found if len(shape(each)) > 2 or concrete(shape(each)[-1]) in vocabularies}
        found = large | set(filter(needs_grad, found))
        return tuple([isinstance(each, Node) and each in own for each in self.results] for own in (found, large))  # type: ignore[return-value]

    def _with_results(self, is_all: bool) -> Graph:
        graph = subgraph({}, self.prepared.graph.nodes)
        graph.output_node().args = (tuple(self._chosen(graph, is_all)),)
        return graph

    def _chosen(self, graph: Graph, is_all: bool) -> list[Any]:
        """Return a copy's results: all, or those that the call itself gives."""
        results = list(args_of(graph.output_node())[0])
        for at in (at for at, is_deferred in enumerate(self.is_deferred) if is_deferred and not is_all):
            with graph.inserting_after(results[at]):
                results[at] = (
                    None if self.is_large[at] else Emitter(graph, results[at])(aten.detach.default, results[at])
                )
        return results

    def _cut(self) -> None:
        if self.prepared.setting.micro_batches == 1 or self.prepared.setting.is_decoding:
            return
        graph = subgraph({}, self.prepared.graph.nodes)
        results = {is_all: self._chosen(graph, is_all) for is_all in self.whole}
        graph.output_node().args = (results,)
        cutting = Cutting(graph)
        self.sections = {is_all: cutting.sections(own) for is_all, own in args_of(graph.output_node())[0].items()}

    def _count(self, values: Sequence[Any]) -> int:
        """Return the number of micro-batches. Ranks that send each other tokens must have the same."""
        setting, sections = self.setting, self.sections.get(True)
        wanted = setting.micro_batches or MICRO_BATCHES * setting.axes.pp.size
        count = min(wanted, values[self.symbols[sections.symbol]]) if sections else 1
        if self.sends_tokens:
            count = min(Hosts(Axes(setting.axes.storage.dp), "micro-batches").distinct(count).values())
        has_rows = any(type(each) is Tensor and each.ndim > 1 and len(each) > 1 for each in self._batch(values))
        if self.why_not and has_rows and torch.is_grad_enabled() and self._is_across_stages:
            what = f"The batch runs as one micro-batch, so the stages take turns, because {self.why_not}."
            report(Fallback(what, "Keep the rows apart, or pass micro_batches=1 to accept that."))
        return count

    def _batch(self, values: Sequence[Any]) -> list[Any]:
        return [value for value, each in zip(values, self.program.inputs, strict=True) if each.kind == "data"]

    @functools.cached_property
    def _is_across_stages(self) -> bool:
        return len({layout_of(node).stage for node in stored_weights(self.prepared.graph)}) > 1

    def _call(self, *values: Any) -> Sequence[Any]:
        count, seed, call = self._count(values), rng.next_seed() if self.is_random else None, context.current.call
        assert call is not None
        call.graphs.pop()  # those of the sections stand in its place
        results = list(self._run(values, count, seed, is_all=not any(self.is_deferred), histories=call.graphs))
        if not (places := [at for at, is_deferred in enumerate(self.is_deferred) if is_deferred]):
            return results

        def again(*inputs: Any) -> list[Tensor]:
            with without_autocast(), without_torch_function():
                return list(map(self._run(inputs, count, seed, is_all=True).__getitem__, places))

        hints = self._hints(values)
        blanks = [_blank(self.results[at], hints) if self.is_large[at] else results[at] for at in places]
        needs = [needs_grad(self.results[at]) for at in places]
        computation = deferred.Computation(self.prepared.graph, blanks[0].dtype, again)
        for at, result in zip(places, deferred.defer_all(computation, blanks, needs, *values), strict=True):
            results[at] = result
        return results

    def _hints(self, values: Sequence[Any]) -> dict[Any, int]:
        return {symbol: values[at] for symbol, at in self.symbols.items()}

    def _run(self, values: Sequence[Any], count: int, seed: int | None, is_all: bool, histories: Any = None) -> Any:
        """`histories` gets that of each section which has weights. Without it no tokens are skipped."""
        with contextlib.nullcontext() if seed is None else rng.seeded(seed, 0, self.setting.device):
            if count == 1:
                return self._section([((is_all, "whole"), lambda: self.whole[is_all], values)], histories)[0]
            sections, hints = self.sections[is_all], self._hints(values)
            [early] = self._section([((is_all, "prologue"), lambda: sections.prologue, values)], histories)
            early, rows = [_whole(each).contiguous() for each in early], hints[sections.symbol]
            widths, given, start, batches = even_widths(rows, count), (*values, *early), 0, []
            cut = [
                (at, where) for at, where in enumerate(sections.inputs) if where and _inputs(sections.body)[at].users
            ]
            for width in widths:
                own = list(given)
                for at, where in cut:
                    own[at] = _by_row(own[at], where, rows, hints).narrow(where.dim + 1, start, width)
                    own[at] = own[at].flatten(where.dim, where.dim + 2).contiguous()
                batches.append(((is_all, width), functools.partial(with_rows, sections, width, hints), own))
                start += width
            made = zip(*self._section(batches, histories, sections), strict=True)
            joined = [_joined(*pair, widths, hints) for pair in zip(made, sections.results, strict=True)]
            for at, node in enumerate(_inputs(sections.epilogue)[len(given) :]):
                joined[at] = _whole(joined[at]) if any(user.op != "output" for user in node.users) else joined[at]
            return self._section([((is_all, "epilogue"), lambda: sections.epilogue, (*given, *joined))], histories)[0]

    def _section(
        self,
        batches: list[tuple[Any, Callable[[], Graph], Sequence[Any]]],
        histories: Any,
        body: Sections | None = None,
    ) -> list[Any]:
        """Run a section on some micro-batches, each with the key of its graph, what makes that, and its inputs."""
        runs: list[tuple[Any, Sequence[Any]]] = []
        with torch.inference_mode(False) if histories is None else contextlib.nullcontext():  # a read is below autograd
            for key, make, values in batches:
                if key not in self.versions:
                    self.versions[key] = self._versions(make(), values, body)
                program, further, _ = self.versions[key].chosen(values, may_skip=histories is not None)
                runs.append((program, (*values, *further)))
        if isinstance(runs[0][0], _Plain):
            return [program.run(*values) for program, values in runs]
        if histories is not None:
            runs[0][0].history.micro_batches = len(runs)
            histories.append(runs[0][0].history)
        are_summed = body is not None and all(
            where is None and not shape(node)
            for where, node in zip(body.results, args_of(body.body.output_node())[0], strict=True)
            if needs_grad(node)
        )
        return run_in_stages(runs, self.setting, self.is_random, are_summed)

    def _versions(self, graph: Graph, values: Sequence[Any], body: Sections | None) -> Skipping:
        prepared = _Section(graph, self.setting, self.prepared.history, self.prepared.wrap, range(len(values)))
        # What the epilogue reads of padding is not the user's to give up.
        is_read_on = body is not None and any(
            user.op != "output" and where
            for where, node in zip(body.results[::-1], _inputs(body.epilogue)[::-1], strict=False)
            for user in node.users
        )
        symbols, peers = symbols_of(graph) or {}, self.setting.axes.peers
        versions = Skipping(prepared, symbols, self.habits, self.ends_in_break or is_read_on, peers)
        if self.setting.compact_tokens and stored_weights(graph):
            versions.survey({symbol: values[at] for symbol, at in symbols.items()})
        return versions


def _inputs(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def _name(node: Node) -> str:
    return input_of(node).name


def _blank(node: Node, hints: dict[Any, int]) -> deferred.Blank:
    sizes = [size if isinstance(size, int) else int(dynamo.evaluate(size.node.expr, hints)) for size in shape(node)]
    return deferred.Blank(sizes, val(node).dtype, val(node).device)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, SplitTensor) else tensor


def _by_row(tensor: Tensor, where: Rows, rows: int, hints: dict[Any, int]) -> Tensor:
    """Return it with three dimensions in place of that of the rows, which are the middle one."""
    outer = int(dynamo.evaluate(where.outer, hints))
    return tensor.unflatten(where.dim, (outer, rows, tensor.shape[where.dim] // (outer * rows)))


def _joined(parts: Sequence[Tensor], where: Rows | None, widths: list[int], hints: dict[Any, int]) -> Tensor:
    """Return the whole batch's value. One that is split over tp stays so, unless its rows are."""
    if where is None:
        return torch.stack(list(map(_whole, parts))).sum(0, dtype=parts[0].dtype)
    if isinstance(first := parts[0], SplitTensor) and first.sharding.cut.dim != where.dim:
        if all(getattr(each, "sharding", None) == first.sharding for each in parts):
            return split.wrap(_joined(list(map(split.unwrap, parts)), where, widths, hints), first.sharding)  # type: ignore[arg-type]
    by_row = [_by_row(_whole(each), where, width, hints) for each, width in zip(parts, widths, strict=True)]
    return torch.cat(by_row, where.dim + 1).flatten(where.dim, where.dim + 2)
