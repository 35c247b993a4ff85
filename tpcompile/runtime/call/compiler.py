"""From one Dynamo graph to one rank's program."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tpcompile.capture import buffers, lower, masked_losses
from tpcompile.capture.folding import Fold, fold
from tpcompile.capture.lineage import Lineage
from tpcompile.capture.recorder import CannotCapture
from tpcompile.capture.unfolding import DoesNotRepeat
from tpcompile.compat import dynamo
from tpcompile.compat.tracing import example_value, trace_again
from tpcompile.distributed import Axes, context
from tpcompile.distributed.fallbacks import REMOVE_THE_BREAK, Fallback, graph_break, recompile_limit, report
from tpcompile.distributed.mesh import require_native
from tpcompile.ops import loss
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import Input, is_mutated
from tpcompile.passes.ir.graph import is_random, written
from tpcompile.passes.ir.resizing import symbols_of
from tpcompile.runtime.call import progress
from tpcompile.runtime.call.batched import stored_weights
from tpcompile.runtime.call.calls import Runtime
from tpcompile.runtime.call.pipelined import Pipelined, mark_rows
from tpcompile.runtime.call.prepared import Prepared, unfolding
from tpcompile.runtime.call.program import Program, as_it_is
from tpcompile.runtime.call.skipping import Habits, Skipping
from tpcompile.runtime.in_step.batches import Steps
from tpcompile.runtime.setup import plain_weights, planning
from tpcompile.tensors import ShardedTensor, SplitTensor


@dataclass(eq=False)
class Backend:
    setting: Setting
    __name__ = "tpcompile"

    def __repr__(self) -> str:
        return self.__name__

    def __call__(self, module: GraphModule, values: Sequence[Any]) -> Callable[..., Any]:
        with progress.doing(f"rewriting a graph of {len(module.graph.nodes):,} nodes"):
            return self._compiled(module, values)

    def _compiled(self, module: GraphModule, values: Sequence[Any]) -> Callable[..., Any]:
        _require_native_dtypes(module)
        masked_losses.rewrite(module)
        call, broken = context.current.call, dynamo.ends_in_break(module)
        setting = replace(self.setting, results_stay_split=bool(call) or broken, average_plain_weights=not call)
        found = _under_users_compile(setting, broken) if setting.axes and call is None else []  # a call has its own
        inputs = [
            _input(*pair, setting) for pair in zip(module.graph.find_nodes(op="placeholder"), values, strict=True)
        ]
        batch = [value for value, each in zip(values, inputs, strict=True) if each.kind == "data"]
        if any(each.sharded for each in inputs) and mark_rows(batch, setting):  # as behind a graph break
            trace_again()
        lineage = Lineage.of(values, call is None) if setting.mean_axes else Lineage()
        job = _Job(setting, values, inputs, lineage, broken, found)
        try:
            if short := _folded(module, inputs, lineage):
                with contextlib.suppress(DoesNotRepeat):
                    return job.program(short)
            return job.program(Fold.nothing(module))
        except CannotCapture as reason:
            if call is None:
                plain_weights.adopt(values, setting.axes, graph_averages=False)
            what = f"A graph runs as it is and gathers its weights, because {reason}."
            report(*found, Fallback(what, "Move that code out of the model, or behind torch.compiler.disable."))
            return as_it_is(module, setting)


def _folded(module: GraphModule, inputs: list[Input], lineage: Lineage) -> Fold | None:
    """Fold the graph, unless it must decide how a weight is split, for which the plan must see every block."""
    if any(each.kind == "weight" and (not each.layout or each.layout.provisional) for each in inputs):
        return None
    known = zip_longest((replace(each, name="") for each in inputs), lineage.inputs)
    numbers: dict[Any, int] = {}
    return fold(module, [numbers.setdefault(each, len(numbers)) for each in known])


@dataclass
class _Job:
    """What is known of a graph before it is lowered."""

    setting: Setting
    values: Sequence[Any]
    inputs: list[Input]
    lineage: Lineage
    ends_in_break: bool
    fallbacks: list[Fallback]

    def program(self, short: Fold) -> Callable[..., Any]:
        setting, values, call = self.setting, self.values, context.current.call
        history = pipeline.History(unfolding=unfolding(short, self.inputs))
        lineage = Lineage([self.lineage.inputs[at] for at in short.inputs] if self.lineage.inputs else [])
        with dynamo.fake_mode():
            graph, differentiable = lower.lower(short.module, [self.inputs[at] for at in short.inputs], lineage)
            with dynamo.running_passes():
                graph = pipeline.run(pipeline.PREPARE, graph, setting, history)
        lower.check(graph, differentiable)
        results = short.with_repeats("results", range(len(lineage.results))).values()
        lineage = Lineage(self.lineage.inputs, [lineage.results[at] for at in results])
        if not setting.is_gathered and planning.settle(graph, values):
            trace_again()
        if call is not None:
            call.check_parameters()
            call.compiled = True
        elif setting.axes:
            plain_weights.refuse_writes_from_the_batch(graph, setting.axes)
            plain_weights.adopt(values, setting.axes, graph_averages=not self.ends_in_break)
            plain_weights.plan_slices(graph, setting.axes)
        if lineage.inputs and any(node.target in (loss.global_mean, loss.mean_of_rows) for node in graph.nodes):
            lineage.note_mean(values)
        whole = history.unfolding(graph)
        steps = Steps(whole() if setting.axes.peers else Graph(), setting.axes)
        has_random_ops, placeholders = any(map(is_random, graph.nodes)), graph.find_nodes(op="placeholder")
        changed = short.with_repeats("inputs", [placeholders.index(node) for node in _kept_in_step(graph)])
        statistics = [at for at, own in changed.items() if not is_mutated(placeholders[own])]
        plan = planning.plan_among(values)
        vocabularies = plan.vocabularies if plan else set()
        vocabularies.update(planning.vocabularies_of(graph))
        report(*self.fallbacks)
        wrap = functools.partial(
            Program, runtime=Runtime(setting), inputs=self.inputs, changed=list(changed), statistics=statistics,
            is_random=has_random_ops, vocabularies=None if self.ends_in_break else vocabularies, steps=steps,
            lineage=lineage,
        )  # fmt: skip
        repeated = frozenset(short.inputs.index(at) for run in short.runs for at in run.kept.inputs)
        prepared = Prepared(graph, setting, history, wrap, short.inputs, repeated)
        if setting.axes.pp.size > 1 and stored_weights(graph):
            with dynamo.fake_mode(), dynamo.running_passes():
                return Pipelined(prepared.unfolded(), self._habits(plan), self.ends_in_break, vocabularies).program
        if setting.compact_tokens and (symbols := symbols_of(graph)) is not None:
            symbols = {symbol: short.inputs[at] for symbol, at in symbols.items()}
            peers = setting.axes.peers if steps.ops else Axes()  # or one rank may run it alone
            return Skipping(prepared, symbols, self._habits(plan), self.ends_in_break, peers).start(values)
        with dynamo.fake_mode(), dynamo.running_passes():
            return prepared.program(graph)

    def _habits(self, plan: planning.Plan | None) -> Callable[[], Habits]:
        """Return what gives the habits of all graphs with these tensors as inputs. Only a model keeps them."""
        if plan is None:
            return Habits
        names = sorted(each.name for each, x in zip(self.inputs, self.values, strict=True) if torch.is_tensor(x))
        habits = plan.habits.setdefault((torch.is_grad_enabled(), *names), Habits())
        return lambda: habits


def _under_users_compile(setting: Setting, ends_in_break: bool) -> list[Fallback]:
    """Return the fallbacks of a graph outside any call of ours. Raise the recompile limit if it is reached."""
    limit = dynamo.recompile_limit()
    if dynamo.raise_limits_if_reached(limit_is_error=bool(setting.axes.data)):
        report(recompile_limit(dynamo.recompile_limit_note(limit)))
    found = list(map(graph_break, dynamo.breaks_since(-1) if ends_in_break else ()))
    what = (
        "One number may differ: a mean loss that is not compiled is each dp rank's own, as under DDP. "
        "Inside a model given to parallelize it would be joined."
    )
    return [*found, Fallback(what, REMOVE_THE_BREAK)] if found and setting.mean_axes else found


def _kept_in_step(graph: Graph) -> list[Node]:
    changed = buffers.changed_in(graph)
    # Dynamo also returns what `self.count += 1` has written, in order to assign it.
    results = [node for node in graph.output_node().all_input_nodes if not written(node)]
    read = buffers.read_in(graph, results) if changed else []
    return [node for node in changed if node in read]


def _require_native_dtypes(module: GraphModule) -> None:
    """Refuse a dtype that the GPU lacks, which a later cast or the user's own autocast may have brought in."""
    for graph in (each.graph for each in module.modules() if isinstance(each, GraphModule)):
        for node in graph.nodes:
            if isinstance(value := example_value(node), torch.Tensor):
                require_native(value.dtype, value.device, "A value in the model")


def _input(node: Node, value: Any, setting: Setting) -> Input:
    if isinstance(value, ShardedTensor):
        layout = value.shard.layout
        if setting.is_gathered:  # the rank has every expert, and cannot reshard without the other data ranks
            layout = replace(layout, by_experts=False, provisional=False)
        elif layout.axes != setting.axes.storage:
            raise ValueError(f"{value.shard.name} is sharded over another mesh than the one that this call uses.")
        return Input(value.shard.name or node.name, "weight", layout, sharded=True)
    if isinstance(value, SplitTensor):
        return Input(node.name, split=value.sharding)
    name = re.sub(r"_(modules|parameters|buffers)_", ".", str(node.target)).strip("_")
    if isinstance(value, torch.nn.Parameter):
        return Input(name, "weight")
    return Input(name, "buffer" if "_buffers_" in str(node.target) else "data")
