"""Keep a compiled region's collectives the same on all tp ranks, though each compiles a graph of its own.

A rank that holds none of some elements sends zeros, which depend on nothing. AOTAutograd would move such a collective
from backward to forward, run it in both, or merge it with its twin, and do so on that rank alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node, map_arg


@torch.library.custom_op("tpcompile::after", mutates_args=())
def _after(tensor: Tensor, others: list[Tensor], serial: int) -> Tensor:
    """A copy that a compiler cannot make before `others` exist, or take for another."""
    return tensor.clone(memory_format=torch.contiguous_format)


@_after.register_fake
def _(tensor: Tensor, others: list[Tensor], serial: int) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _is_collective(node: Node) -> bool:
    is_functional = getattr(node.target, "namespace", None) == "_c10d_functional"
    return is_functional and node.target is not torch.ops._c10d_functional.wait_tensor.default


def pin_collectives(graph: Graph) -> None:
    """On the joint graph of forward and backward, just before it is cut in two."""
    tangents = [node for node in graph.find_nodes(op="placeholder") if "tangents" in str(node.target)]
    downstream = set(tangents)
    # Two nodes have one number if they are the same op on the same operands.
    numbers: dict[Node, int] = {}
    spellings: dict[str, int] = {}
    for serial, node in enumerate(list(graph.nodes)):
        spelling = repr((node.target, map_arg((node.args, node.kwargs), lambda source: f"%{numbers[source]}")))
        numbers[node] = spellings.setdefault(spelling, serial)
        if downstream.intersection(node.all_input_nodes):
            downstream.add(node)
        if not _is_collective(node):
            continue
        in_backward = bool(tangents) and node.meta.get("partitioner_tag") != "is_forward"
        if numbers[node] != serial or (in_backward and node not in downstream):
            source = node.all_input_nodes[0]
            with graph.inserting_before(node):
                held = graph.call_function(torch.ops.tpcompile.after.default, (source, tangents[:in_backward], serial))
            held.meta = {**node.meta, "val": source.meta["val"].new_empty(source.meta["val"].shape)}
            node.replace_input_with(source, held)
            numbers[node] = serial
        if in_backward:
            downstream.add(node)
        elif tangents:
            node.meta["partitioner_tag"] = "must_be_in_forward"


class PinCollectives(CustomGraphPass):
    """Inductor has one place for a last joint pass. `earlier` is what the user had put there."""

    def __init__(self, earlier: Callable[[Graph], None] | list[Any] | None) -> None:
        self.earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []

    def __call__(self, graph: Graph) -> None:
        for each in (*self.earlier, pin_collectives):
            each(graph)

    def uuid(self) -> str | None:
        """The cache's tag follows our source. `None` turns the cache off."""
        return None if self.earlier else "tpcompile"
