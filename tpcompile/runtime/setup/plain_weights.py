"""The backends on a model that was not parallelized. Its weights stay whole, and each graph takes slices of them."""

import functools
import inspect
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.utils.weak import WeakIdKeyDictionary

from tpcompile.compat.modules import called_in
from tpcompile.distributed import Axes, collectives
from tpcompile.passes.ir.facts import facts, input_of, is_mutated, is_tensor, val
from tpcompile.passes.ir.graph import describe, written
from tpcompile.passes.planner.plan import plan
from tpcompile.runtime.setup import planning
from tpcompile.tensors.pieces import whole_mean

#: The weights that hold rank 0's values, and those that have a hook to average their gradient.
_agreed, _averaged = WeakIdKeyDictionary(), WeakIdKeyDictionary()


def adopt(values: Sequence[Any], axes: Axes, graph_averages: bool) -> None:
    """Keep in step the graph's weights, and those of the modules that are being called.

    Behind a graph break, code that is not compiled may read any of them, so a hook averages what the graph does not.
    """
    in_graph = dict.fromkeys(value for value in values if type(value) is nn.Parameter)
    modules = [called_in(frame) for frame, _ in traceback.walk_stack(inspect.currentframe())]
    named = (each for module in modules if module is not None for each in module.named_parameters())
    around = {parameter: name for name, parameter in named if type(parameter) is nn.Parameter}
    for weight in around | in_graph:
        if _agreed.get(weight) != axes:
            weight.data.copy_(collectives.broadcast(weight.detach(), *axes))
            _agreed[weight] = axes
        needs_hook = axes.averaging and weight.requires_grad and not (graph_averages and weight in in_graph)
        if needs_hook and weight not in _averaged:
            _averaged[weight] = weight.register_hook(functools.partial(_mean, axes=axes, name=around.get(weight, "")))


@torch.compiler.disable
def _mean(grad: Tensor | None, axes: Axes, name: str) -> Tensor | None:
    return None if grad is None else whole_mean(grad, axes, name)


def refuse_writes_from_the_batch(graph: Graph, axes: Axes) -> None:
    """Each data rank would write its own values into its own copy, as an embedding's `max_norm` does."""
    weights = [node for node in graph.find_nodes(op="placeholder") if input_of(node).kind == "weight"]
    names = {facts(node).mutated: input_of(node).name for node in weights if is_mutated(node)}
    from_batch: set[Node] = set()
    for node in graph.nodes if names and axes.data else ():
        is_data = node.op == "placeholder" and input_of(node).kind == "data" and is_tensor(node)
        if is_data or from_batch.intersection(node.all_input_nodes):
            from_batch.add(node)
            if name := next((names[at] for each in written(node) if (at := facts(each).mutated) in names), None):
                raise ValueError(
                    f"{describe(node)} writes into {name} from the batch, so the dp ranks' copies would drift apart. "
                    "Use tpcompile.parallelize on this model."
                )


def plan_slices(graph: Graph, axes: Axes) -> None:
    inputs = [node for node in graph.find_nodes(op="placeholder") if not is_mutated(node)]
    plain = [node for node in inputs if input_of(node).kind == "weight" and not input_of(node).sharded]
    decisions = plan(graph, axes.tp.size, fixed=planning.decided(graph)) if plain else {}
    for node in plain:
        given = input_of(node)
        facts(node).input = replace(given, layout=decisions[given.name].layout(val(node).shape, axes))
