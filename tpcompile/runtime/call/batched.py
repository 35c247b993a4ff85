"""Running a dense graph on a pipeline: its sections, on the micro-batches of a batch, with their results joined."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.compat import dynamo
from tpcompile.distributed.fallbacks import report
from tpcompile.distributed.layout import even_widths
from tpcompile.passes import pipeline
from tpcompile.passes.ir.facts import input_of, needs_grad, shape
from tpcompile.passes.ir.graph import fallbacks
from tpcompile.passes.ir.module import as_module
from tpcompile.passes.ir.resizing import given_symbols
from tpcompile.passes.ir.setting import RecomputeMode
from tpcompile.passes.schedule.regions import regions
from tpcompile.passes.stages.chunks import has_stages
from tpcompile.passes.stages.micro_batches import Sections, with_rows
from tpcompile.passes.stages.rows import Rows, has_own_backward
from tpcompile.runtime.call.prepared import Prepared
from tpcompile.runtime.call.skipping import Habits, Skipping
from tpcompile.runtime.call.staged import Staged
from tpcompile.runtime.call.stages import run_in_stages
from tpcompile.tensors import split
from tpcompile.tensors.split import SplitTensor


@dataclass(frozen=True)
class Way:
    """How one call runs."""

    micro_batches: int
    recompute: RecomputeMode
    #: It gets the history of each section that has weights. `None` in a call that is run again, which skips no tokens.
    histories: list[pipeline.History] | None


@dataclass
class _Plain:
    """The program of a section that reads no weight, which every stage runs for itself."""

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


@dataclass
class Batched:
    #: Its graph runs if there is one micro-batch.
    whole: Prepared
    sections: Sections | None
    habits: Callable[[], Habits]
    ends_in_break: bool
    is_random: bool
    #: By section, or by the rows of the body's micro-batch, and by what is recomputed.
    programs: dict[tuple[str | int, RecomputeMode], Skipping] = field(default_factory=dict)

    def run(self, values: Sequence[Any], way: Way) -> Sequence[Any]:
        if (sections := self.sections) is None or way.micro_batches == 1:
            return self._run([("whole", values)], way)[0]
        hints = {symbol: values[at] for symbol, at in given_symbols(self.whole.graph).items()}
        given = *values, *(_whole(each).contiguous() for each in self._run([("prologue", values)], way)[0])
        widths = even_widths(hints[sections.symbol], way.micro_batches)
        cut = {at: _split(given[at], where, widths, hints) for at, where in self._cut.items()}
        inputs = [[cut[at][own] if at in cut else x for at, x in enumerate(given)] for own in range(len(widths))]
        made = zip(*self._run(list(zip(widths, inputs, strict=True)), way), strict=True)
        joined = [_joined(*pair, widths, hints) for pair in zip(made, sections.results, strict=True)]
        joined = [_whole(each) if is_read else each for each, is_read in zip(joined, self._are_read, strict=True)]
        return self._run([("epilogue", (*given, *joined))], way)[0]

    @functools.cached_property
    def _cut(self) -> dict[int, Rows]:
        """The body's inputs that are cut into micro-batches, by place."""
        assert self.sections is not None
        inputs = enumerate(zip(_inputs(self.sections.body), self.sections.inputs, strict=True))
        return {at: where for at, (node, where) in inputs if where and node.users}

    @functools.cached_property
    def _are_read(self) -> list[bool]:
        """For each of the body's results, whether the epilogue does more than return it."""
        assert self.sections is not None
        added = _inputs(self.sections.epilogue)[len(self.sections.inputs) :]
        return [any(user.op != "output" for user in node.users) for node in added]

    @functools.cached_property
    def _is_one_scale(self) -> bool:
        """Whether the gradient of a result of the body is one number for all micro-batches, which scales all others."""
        assert self.sections is not None
        results = filter(needs_grad, self.sections.body.output_node().all_input_nodes)
        return not (any(map(shape, results)) or any(map(has_own_backward, self.sections.body.nodes)))

    def _run(self, batches: list[tuple[str | int, Sequence[Any]]], way: Way) -> list[Any]:
        """Return the results of some micro-batches, each of which has the key of its section and its inputs."""
        runs: list[tuple[Any, Sequence[Any]]] = []
        is_again = way.histories is None
        # A deferred result may be read from below autograd, and the passes must see gradients.
        with torch.inference_mode(False) if is_again else torch.set_grad_enabled(torch.is_grad_enabled()):
            for key, values in batches:
                program, further, _ = self._programs(key, way.recompute, values).chosen(values, not is_again)
                runs.append((program, (*values, *further)))
        if isinstance(first := runs[0][0], _Plain):
            return [program.run(*values) for program, values in runs]
        if way.histories is not None:
            first.history.micro_batches = len(runs)
            way.histories.append(first.history)
        return run_in_stages(runs, self.whole.setting, self.is_random, len(runs) > 1 and self._is_one_scale)

    def _programs(self, key: str | int, recompute: RecomputeMode, values: Sequence[Any]) -> Skipping:
        if (key, recompute) in self.programs:
            return self.programs[key, recompute]
        whole, sections, goes_on = self.whole, self.sections, self.ends_in_break or key == "prologue"
        if isinstance(key, int) and sections:
            graph = with_rows(sections, key, {symbol: values[at] for symbol, at in given_symbols(whole.graph).items()})
            goes_on |= any(where and is_read for where, is_read in zip(sections.results, self._are_read, strict=True))
        else:
            graph = whole.graph if key == "whole" else getattr(sections, str(key))
        # Large results are left out or needed at once, so no logits are deferred. The budget has chosen `recompute`.
        setting = replace(whole.setting, keep_logits=True, memory_budget=None, recompute=recompute)
        symbols = given_symbols(graph)
        prepared = _Section(graph, setting, whole.history, whole.wrap, range(len(values)))
        programs = self.programs[key, recompute] = Skipping(prepared, symbols, self.habits, goes_on, setting.axes.peers)
        if setting.compact_tokens and stored_weights(graph):
            programs.survey({symbol: values[at] for symbol, at in symbols.items()})
        return programs


def stored_weights(graph: Graph) -> list[Node]:
    return [node for node in _inputs(graph) if input_of(node).sharded and node.users]


def _inputs(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, SplitTensor) else tensor


def _by_row(tensor: Tensor, where: Rows, rows: int, hints: dict[Any, int]) -> Tensor:
    """Return it with three dimensions in place of that of the rows, which are the middle one."""
    outer = int(dynamo.evaluate(where.outer, hints))
    return tensor.unflatten(where.dim, (outer, rows, tensor.shape[where.dim] // (outer * rows)))


def _split(tensor: Tensor, where: Rows, widths: list[int], hints: dict[Any, int]) -> list[Tensor]:
    parts = _by_row(tensor, where, sum(widths), hints).split_with_sizes(widths, where.dim + 1)
    return [part.flatten(where.dim, where.dim + 2).contiguous() for part in parts]


def _joined(parts: Sequence[Any], where: Rows | None, widths: list[int], hints: dict[Any, int]) -> Tensor:
    """Return the whole batch's value. One that is split over tp stays so, unless its rows are."""
    if where is None:
        return torch.stack(list(map(_whole, parts))).sum(0, dtype=parts[0].dtype)
    sharding, *others = {each.sharding if isinstance(each, SplitTensor) else None for each in parts}
    if sharding and not others and sharding.cut.dim != where.dim:
        return split.wrap(_joined(list(map(split.unwrap, parts)), where, widths, hints), sharding)
    by_row = [_by_row(_whole(each), where, width, hints) for each, width in zip(parts, widths, strict=True)]
    return torch.cat(by_row, where.dim + 1).flatten(where.dim, where.dim + 2)
