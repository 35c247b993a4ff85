"""The collectives that a graph runs on one rank, forward and backward."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from tpcompile.distributed import identifiers, rng
from tpcompile.distributed.axes import Axes
from tpcompile.distributed.layout import named
from tpcompile.inspection.costs import nbytes, sizes
from tpcompile.ops import averaging, flat, head_loss, loss, pairs
from tpcompile.ops.pairs import gather_tokens, scatter_tokens
from tpcompile.passes.ir.graph import arg, args_of, needs_grad, operands, origin, val


@dataclass(frozen=True)
class Collective:
    #: "forward" or "backward".
    phase: str
    kind: str
    axis: str
    #: The size of the buffer that this rank puts in.
    bytes: int


def differentiated(graph: Graph) -> set[Node]:
    """The nodes that backward visits, from the scalar results or else from all."""
    results = [node for node in graph.output_node().all_input_nodes if needs_grad(node)]
    found = {node for node in results if not val(node).ndim} or set(results)
    for node in reversed(graph.nodes):
        if node in found:
            found.update(filter(needs_grad, node.all_input_nodes))
    return found


def collectives_of(graph: Graph, axes: Axes, device: torch.device) -> dict[Node, list[Collective]]:
    visited, found = differentiated(graph), {}
    for node in graph.nodes:
        each = [Collective("forward", *what) for what in _forward(node, axes, device)]
        if origin(node).checkpoint is not None and node in visited:
            each += [Collective("backward", c.kind, c.axis, c.bytes) for c in each]
        each += [Collective("backward", *what) for what in _backward(node, axes, visited)]
        if each := [c for c in each if getattr(axes, c.axis).size > 1]:
            found[node] = each
    return found


def _gathers(block: Node, only_for_backward: bool) -> Iterator[tuple[str, str, int]]:
    spec = args_of(block)[0]
    sent = {at: size for at, size in enumerate(spec.piece_bytes) if spec.regathered[at] or not only_for_backward}
    if sent:
        yield "all-gather", "dp", identifiers.BYTES + sum(sent.values()) - sent.get(spec.alone, 0)
    if spec.alone in sent:
        yield "all-gather", "dp", sent[spec.alone]


def _averages(gather: Node, used: list[int], axes: Axes) -> Iterator[tuple[str, str, int]]:
    block, *weights = operands(gather)
    counts: Counter[tuple[torch.dtype, bool]] = Counter()
    for index in used:
        layout = weights[index].meta["input"].layout
        counts[val(weights[index]).dtype, index == args_of(block)[0].alone] += layout.piece_numel
    if counts:
        counts[min(counts, key=lambda group: group[1])[0], False] += identifiers.BITS
    for (dtype, _), count in counts.items():
        yield "reduce-scatter", "dp", axes.dp.size * count * dtype.itemsize
        yield "all-reduce", "dp_replicate", count * dtype.itemsize


def _forward(node: Node, axes: Axes, device: torch.device) -> Iterator[tuple[str, str, int]]:
    row_bytes = loss.STATISTICS * torch.float64.itemsize
    if node.target is pairs.reduce:
        yield "all-reduce", "tp", nbytes(val(node))
    elif node.target is pairs.gather:
        cut = named(arg(node, "cut"))
        yield "all-gather", "tp", nbytes(val(node)) // cut.size * max(cut.widths)
    elif node.target is scatter_tokens and arg(node, "summed"):
        yield "reduce-scatter", "tp", axes.tp.size * nbytes(val(node))
    elif node.target is gather_tokens:
        yield "all-gather", "tp", nbytes(val(operands(node)[0]))
    elif node.target is loss.cross_entropy_rows and len(arg(node, "widths")) > 1:
        yield "all-gather", "tp", row_bytes * math.prod(sizes(val(arg(node, "valid"))))
    elif node.target is head_loss.head_loss and len(arg(node, "widths")) > 1:
        rows, step = sizes(val(arg(node, "valid")))[0], head_loss.chunk_rows(device)
        yield from (("all-gather", "tp", row_bytes * min(step, rows - start)) for start in range(0, rows, step))
    elif node.target is loss.global_mean:
        yield from (("all-reduce", axis.name, 2 * nbytes(val(node))) for axis in axes.data)
    elif node.target is rng.agreed_on_mesh:
        yield from (("broadcast", axis.name, nbytes(val(node))) for axis in axes.data)
    elif node.target is flat.flat_gather:
        yield from _gathers(operands(node)[0], only_for_backward=False)


def _backward(node: Node, axes: Axes, visited: set[Node]) -> Iterator[tuple[str, str, int]]:
    used = (
        [args_of(item)[1] for item in node.users if item in visited and len(item.args) == 2]
        if isinstance(node.meta.get("val"), list)
        else []
    )
    if node.target is flat.release and visited.intersection(operands(node)[1:]):
        yield from _gathers(operands(node)[0], only_for_backward=True)
    elif node.target is flat.flat_gather:
        yield from _averages(node, used, axes)
    elif node not in visited:
        return
    elif node.target is averaging.average_gradient:
        size = nbytes(val(node)) + identifiers.BITS * val(node).itemsize
        yield from (("all-reduce", axis.name, size) for axis in axes.data)
    elif node.target is loss.global_mean:
        yield from (("all-reduce", axis.name, 2 * nbytes(val(node))) for axis in axes.data)
    elif node.target is scatter_tokens:
        yield "all-gather", "tp", nbytes(val(node))
    elif node.target is gather_tokens and arg(node, "summed"):
        yield "reduce-scatter", "tp", axes.tp.size * nbytes(val(operands(node)[0]))
    elif node.target in (pairs.copy, pairs.copy_bucket):
        by_dtype: Counter[torch.dtype] = Counter()
        cuts = [named(arg(node, "cut"))] if node.target is pairs.copy else named(arg(node, "cuts"))
        for index in [0] if node.target is pairs.copy else used:
            tensor, cut = val(operands(node)[index]), cuts[index]
            shared = 1 if cut is None else int((cut.mask.sum(0) > 1).sum())
            by_dtype[tensor.dtype] += nbytes(tensor) // (1 if cut is None else cut.widths[axes.tp.rank]) * shared
        yield from (("all-reduce", "tp", size) for size in by_dtype.values())
