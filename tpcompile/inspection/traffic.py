"""The collectives that a graph runs on one rank, forward and backward.

Ops on functional collectives are run on fake tensors, and watched. Those that start their own say what they send.
"""

import operator
from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import FakeTensorMode, TorchDispatchMode, tree_leaves
from tpcompile.distributed import Axes, rng
from tpcompile.ops import averaging, flat, head_loss, head_scores, loss, pairs, routing, scaling
from tpcompile.passes.ir.facts import input_of, layout_of, needs_grad, origin, val
from tpcompile.passes.ir.graph import arg, args_of, is_selective, operands, pair_of
from tpcompile.passes.memory.costs import blank, nbytes, run_node, signature, sizes
from tpcompile.passes.schedule.tiles import TILES

_WATCHED = (loss.cross_entropy_rows, loss.global_mean, loss.mean_of_rows, rng.agreed_on_mesh)
_KINDS = {
    "all_reduce": "all-reduce",
    "all_gather_into_tensor": "all-gather",
    "reduce_scatter_tensor": "reduce-scatter",
    "all_to_all_single": "reduce-scatter",  # as gloo runs it
    "broadcast": "broadcast",
}


@dataclass(frozen=True)
class Collective:
    #: "forward" or "backward".
    phase: str
    kind: str
    axis: str
    #: The size of the buffer that this rank puts in.
    bytes: int
    #: Whether it is one of forward that backward runs again.
    repeated: bool = field(default=False, compare=False)


class _Watch(TorchDispatchMode):
    def __init__(self, axes: Axes) -> None:
        super().__init__()
        self.names, self.phase = {axis.group: axis.name for axis in axes}, "forward"
        self.sent: list[Collective] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kind := _KINDS.get(op.overloadpacket.__name__):
            self.sent.append(Collective(self.phase, kind, self.names[args[-1]], nbytes(args[0])))
        return op(*args, **(kwargs or {}))


def collectives_of(
    graph: Graph, axes: Axes, watched: dict[Any, list[Collective]], runs_again: Set[Node] | None = None
) -> dict[Node, list[Collective]]:
    """`watched` remembers the calls that have been run. Without `runs_again`, all of a full checkpoint does."""
    visited, found = _differentiated(graph), {}
    for node in graph.nodes:
        items = [args_of(user)[1] for user in node.users if user in visited and user.target is operator.getitem]
        if pair_of(node) or node.target in _WATCHED:
            used = items or [0] * (node in visited)
            if (key := (signature(node), *used)) not in watched:
                watched[key] = _watched(node, used, axes)
            sent = watched[key]
        else:
            sent = list(_said(node, items, visited, axes))
        if origin(node).tiled is not None:
            sent = [
                replace(each, bytes=each.bytes // (TILES if origin(node).tiled else 1))
                for each in sent
                for _ in range(TILES)
            ]
        forward = [each for each in sent if each.phase == "forward"]
        is_read = node in visited or (node.target is routing.Route and not visited.isdisjoint(node.users))
        is_in_full = origin(node).checkpoint is not None and is_read and not is_selective(node)
        repeated = forward * (is_in_full if runs_again is None else node in runs_again)
        if sent:
            again = (replace(each, phase="backward", repeated=True) for each in repeated)
            found[node] = [*forward, *again, *sent[len(forward) :]]
    for node, sent in _of_scales(graph):
        found[node] = [*sent, *found.get(node, ())]
    return found


def _of_scales(graph: Graph) -> Iterator[tuple[Node, list[Collective]]]:
    """Give the first gather the all-reduces that find the scales of all weights that train in float8."""
    weights = (node for node in graph.find_nodes(op="placeholder") if input_of(node).sharded and needs_grad(node))
    if layouts := [layout for layout in map(layout_of, weights) if layout.scale_block]:
        size = len(layouts) * torch.float32.itemsize
        for node in graph.find_nodes(op="call_function", target=flat.flat_gather)[:1]:
            yield node, [Collective("forward", "all-reduce", axis.name, size) for axis in scaling.axes_of(layouts)]


def _differentiated(graph: Graph) -> set[Node]:
    """Return the nodes that backward visits, from the scalar results or else from all."""
    results = [node for node in graph.output_node().all_input_nodes if needs_grad(node)]
    found = {node for node in results if not val(node).ndim} or set(results)
    for node in reversed(graph.nodes):
        if node in found:
            found.update(filter(needs_grad, node.all_input_nodes))
    return found


def _watched(node: Node, used: list[int], axes: Axes) -> list[Collective]:
    """Run a node, and backward from the results that are `used`."""
    with FakeTensorMode(), torch.enable_grad(), _Watch(axes) as watch:
        results = tree_leaves(run_node(node, {source: blank(val(source)) for source in node.all_input_nodes}))
        watch.phase = "backward"
        if roots := [results[index] for index in used if results[index].requires_grad]:
            torch.autograd.backward(roots, list(map(torch.empty_like, roots)))
    return [replace(each, kind="all-to-all") if node.target is pairs.exchange_tokens else each for each in watch.sent]


def _said(node: Node, used: list[int], visited: set[Node], axes: Axes) -> Iterator[Collective]:
    if node.target is head_loss.head_loss and len(arg(node, "widths")) > 1:
        for size in head_loss.sent_bytes(sizes(val(arg(node, "valid")))[0], val(arg(node, "valid")).device):
            yield Collective("forward", "all-gather", axes.tp.name, size)
    elif node.target is head_scores.head_scores and len(arg(node, "widths")) > 1:
        size = head_scores.STATISTICS * torch.float64.itemsize * sizes(val(arg(node, "valid")))[0]
        yield Collective("forward", "all-gather", axes.tp.name, size)
    elif node.target is routing.Route:
        size = routing.counts_bytes(len(val(operands(node)[0])), axes.storage.dp)
        yield Collective("forward", "all-to-all", axes.dp.name, size)
    elif node.target in (routing.dispatch, routing.combine):
        for phase in ("forward", "backward")[: 1 + (node in visited)]:
            yield Collective(phase, "all-to-all", axes.dp.name, nbytes(val(node)))
    elif node.target in (flat.flat_gather, flat.Block.release):
        block, *tensors = operands(node)
        spec, is_gather = args_of(block)[0], node.target is flat.flat_gather
        spec = replace(spec, layouts=tuple(replace(each, stage=each.axes.pp.rank) for each in spec.layouts))  # at home
        for size in spec.sent_bytes(again=not is_gather) if is_gather or visited.intersection(tensors) else ():
            yield Collective("forward" if is_gather else "backward", "all-gather", axes.dp.name, size)
        weights = [[*range(len(tensors)), *spec.received][index] for index in used]
        for kind, axis, size in averaging.sent(spec, {index: val(tensors[index]).dtype for index in weights}):
            yield Collective("backward", kind, axis.name, size)
