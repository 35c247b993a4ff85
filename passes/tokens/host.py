"""The part of a graph that the host can run exactly before any weight is read: what the batch's integers alone make."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import OpOverload, tree_flatten, tree_unflatten
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import NodeFacts, input_of, is_mutated, is_tensor, needs_grad, tensor_val, val
from tpcompile.passes.ir.graph import is_random, op_name
from tpcompile.passes.ir.module import as_module
from tpcompile.passes.rules.table import Trait, has_trait

#: Ops whose results may differ between devices, as where values tie or indices repeat.
_VARYING = re.compile(r".*(empty|sort|topk|scatter|index_put|index_copy|mode|median|kthvalue|as_strided).*")


class Known(dict[Node, bool]):
    """For each value, whether the host can compute it."""

    def __missing__(self, node: Node) -> bool:
        if needs_grad(node) or is_mutated(node) or not self._is_exact(node):
            return self.setdefault(node, False)
        return self.setdefault(node, all(self[each] for each in node.all_input_nodes))

    def _is_exact(self, node: Node) -> bool:
        if is_tensor(node) and val(node).is_complex():
            return False
        if node.op == "placeholder":
            given = input_of(node)
            is_small = not is_tensor(node) or not val(node).is_floating_point() or val(node).ndim <= 2
            return is_small and given.kind != "weight" and not (given.split or given.replaced)
        if node.target is operator.getitem:
            return True
        if not isinstance(node.target, OpOverload) or node.target.namespace != "aten" or val(node) is None:
            return False
        copies = has_trait(node.target, Trait.MOVES | Trait.CONVERTS) or op_name(node) == "expand"
        is_exact = copies or not (node.all_input_nodes and tensor_val(node).is_floating_point())
        return is_exact and not is_random(node) and not _VARYING.fullmatch(op_name(node))


@dataclass(frozen=True)
class HostProgram:
    #: The places of its inputs among those of the graph.
    inputs: list[int]
    run: Callable[..., Any]


def extract(graph: Graph, results: Any) -> HostProgram:
    """Return the program that computes the nodes in a pytree on the CPU, and gives that tree with their values."""
    leaves, spec = tree_flatten(results)
    nodes, placeholders = [leaf for leaf in leaves if isinstance(leaf, Node)], graph.find_nodes(op="placeholder")
    needed, waiting = {node for node in placeholders if not is_tensor(node)}, list(nodes)
    while waiting:
        if (node := waiting.pop()) not in needed:
            needed.add(node)
            waiting += node.all_input_nodes
    inputs = {node: NodeFacts() for node in placeholders if node in needed}
    inner = subgraph(inputs, sorted(needed - inputs.keys()), nodes)
    for node in inner.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cpu"))
    forward, others = as_module(inner).forward, [None if isinstance(leaf, Node) else [leaf] for leaf in leaves]

    def run(values: Sequence[Any]) -> Any:
        computed = iter(forward(*values))
        return tree_unflatten([other[0] if other else next(computed).numpy() for other in others], spec)

    return HostProgram([at for at, node in enumerate(placeholders) if node in inputs], run)
