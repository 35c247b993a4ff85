"""What a graph costs one rank: collectives, matrix work and saved activations."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile import averaging, flat, head_loss, loss, ops, randomness
from tpcompile.collectives import IDENTIFIER_BYTES
from tpcompile.layout import Axes, named
from tpcompile.passes.graph import arg, args_of, aten, is_eager, needs_grad, operands, origin, val
from tpcompile.passes.rule_kinds import Dims
from tpcompile.passes.rules import rule_for
from tpcompile.token_ops import gather_tokens, scatter_tokens


@dataclass(frozen=True)
class Collective:
    #: "forward" or "backward".
    phase: str
    kind: str
    axis: str
    #: The size of the buffer that this rank puts in.
    bytes: int


def _number(size: Any) -> Any:
    """A symbolic size, as it was when the graph was compiled."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def sizes(tensor: Tensor) -> list[int]:
    return [_number(size) for size in tensor.shape]


def _bytes(tensor: Tensor) -> int:
    return math.prod(sizes(tensor)) * tensor.itemsize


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
    spec, _, *weights = args_of(block)
    sent = {
        index: weight.meta["input"].layout.piece_numel * spec.dtypes[index].itemsize
        for index, weight in enumerate(weights)
        if spec.regathered[index] or not only_for_backward
    }
    if sent:
        yield "all-gather", "dp", IDENTIFIER_BYTES + sum(sent.values()) - sent.get(spec.alone, 0)
    if spec.alone in sent:
        yield "all-gather", "dp", sent[spec.alone]


def _averages(gather: Node, used: list[int], axes: Axes) -> Iterator[tuple[str, str, int]]:
    block, *weights = operands(gather)
    counts: Counter[tuple[torch.dtype, bool]] = Counter()
    for index in used:
        layout = weights[index].meta["input"].layout
        counts[val(weights[index]).dtype, index == args_of(block)[0].alone] += layout.piece_numel
    for (dtype, _), count in counts.items():
        yield "reduce-scatter", "dp", axes.dp.size * count * dtype.itemsize
        yield "all-reduce", "dp_replicate", (count + averaging.IDENTIFIER_BITS) * dtype.itemsize


def _forward(node: Node, axes: Axes, device: torch.device) -> Iterator[tuple[str, str, int]]:
    row_bytes = loss.STATISTICS * torch.float64.itemsize
    if node.target is ops.reduce:
        yield "all-reduce", "tp", _bytes(val(node))
    elif node.target is ops.gather:
        cut = named(arg(node, "cut"))
        yield "all-gather", "tp", _bytes(val(node)) // cut.size * max(cut.widths)
    elif node.target is scatter_tokens and arg(node, "summed"):
        yield "reduce-scatter", "tp", axes.tp.size * _bytes(val(node))
    elif node.target is gather_tokens:
        yield "all-gather", "tp", _bytes(val(operands(node)[0]))
    elif node.target is loss.cross_entropy_rows and len(arg(node, "widths")) > 1:
        yield "all-gather", "tp", row_bytes * math.prod(sizes(val(arg(node, "valid"))))
    elif node.target is head_loss.head_loss and len(arg(node, "widths")) > 1:
        rows, step = sizes(val(arg(node, "valid")))[0], head_loss.chunk_rows(device)
        yield from (("all-gather", "tp", row_bytes * min(step, rows - start)) for start in range(0, rows, step))
    elif node.target is loss.global_mean:
        yield from (("all-reduce", axis.name, 2 * _bytes(val(node))) for axis in axes.data)
    elif node.target is randomness.agreed_on_mesh:
        yield from (("broadcast", axis.name, _bytes(val(node))) for axis in axes.data)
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
        yield from (("all-reduce", axis.name, _bytes(val(node))) for axis in axes.data)
    elif node.target is loss.global_mean:
        yield from (("all-reduce", axis.name, 2 * _bytes(val(node))) for axis in axes.data)
    elif node.target is scatter_tokens:
        yield "all-gather", "tp", _bytes(val(node))
    elif node.target is gather_tokens and arg(node, "summed"):
        yield "reduce-scatter", "tp", axes.tp.size * _bytes(val(operands(node)[0]))
    elif node.target in (ops.copy, ops.copy_bucket):
        by_dtype: Counter[torch.dtype] = Counter()
        cuts = [named(arg(node, "cut"))] if node.target is ops.copy else named(arg(node, "cuts"))
        for index in [0] if node.target is ops.copy else used:
            tensor, cut = val(operands(node)[index]), cuts[index]
            shared = 1 if cut is None else int((cut.mask.sum(0) > 1).sum())
            by_dtype[tensor.dtype] += _bytes(tensor) // (1 if cut is None else cut.widths[axes.tp.rank]) * shared
        yield from (("all-reduce", "tp", size) for size in by_dtype.values())


def gathered_bytes(graph: Graph, keep_weights: bool) -> int:
    """What flat sharding holds at once, at most: two blocks' weights, or all, and two blocks' gradients."""
    blocks = [val(node) for node in graph.find_nodes(op="call_function", target=flat.flat_gather)]
    weights = [sum(map(_bytes, block)) for block in blocks]
    gradients = [sum(_bytes(weight) for weight in block if weight.requires_grad) for block in blocks]
    alive = itertools.accumulate(weights) if keep_weights else map(operator.add, weights, [0, *weights])
    return max(map(sum, zip(alive, gradients, [*gradients[1:], 0], strict=False)), default=0)


def matrix_work(graph: Graph) -> int:
    """Multiplications in the forward products."""
    total = 0
    for node in (node for node in graph.nodes if node.op == "call_function"):
        shapes = [sizes(value) for operand in operands(node) if isinstance(value := val(operand), Tensor)]
        attends = aten.scaled_dot_product_attention.default
        if node.target is attends or (node.target is randomness.on_own_stream and node.args[2] is attends):
            total += math.prod(shapes[0][:-1]) * shapes[1][-2] * (shapes[0][-1] + shapes[2][-1])
        elif node.target is head_loss.head_loss:
            parts = [sizes(val(part)) for part in arg(node, "operands")]
            total += sum(hidden[0] * math.prod(head) for hidden, head in zip(parts[::2], parts[1::2], strict=False))
        elif node.target is aten.convolution.default:
            total += math.prod(sizes(val(node))) * math.prod(shapes[1][1:])
        elif isinstance(rule := rule_for(node), Dims) and rule.product and not rule.attention:
            extents: dict[Any, int] = {}
            for labels, operand in zip(rule.operands, shapes, strict=True):
                extents |= {
                    label: max(size, extents.get(label, 1)) for label, size in zip(labels, operand, strict=True)
                }
            total += math.prod(extents.values())
    return total


def activation_bytes(graph: Graph) -> int:
    """What autograd saves when the graph runs uncompiled. A checkpoint saves its inputs alone."""
    saved: dict[StorageWeakRef, int] = {}
    weights: set[StorageWeakRef] = set()
    values: dict[Node, Any] = {}

    def save(tensor: Any) -> None:
        if isinstance(tensor, Tensor):
            saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    def blank(like: Any) -> Any:
        if not isinstance(like, Tensor):
            return _number(like)
        return torch.empty(sizes(like), dtype=like.dtype, device=like.device, requires_grad=like.requires_grad).clone()

    with FakeTensorMode(), torch.enable_grad(), torch._C._DisableAutocast():
        for node in (node for node in graph.nodes if node.op != "output"):
            target, (args, kwargs) = (
                node.target,
                map_aggregate(
                    (node.args, node.kwargs), lambda each: values[each] if isinstance(each, Node) else _number(each)
                ),
            )
            if target is randomness.on_own_stream:
                target, args = args[2], args[3:]
            elif node.op == "placeholder" or is_eager(node):
                values[node] = map_aggregate(val(node), blank)
                is_weight = (
                    node.meta["input"].kind != "data"
                    if node.op == "placeholder"
                    else operands(node)[:1] and operands(node)[0].target is flat.flat_gather
                )
                if is_weight and isinstance(values[node], Tensor):
                    weights.add(StorageWeakRef(values[node].untyped_storage()))
                if target is head_loss.head_loss:  # it keeps the gradients that it formed in forward
                    for part in filter(lambda part: part.requires_grad, args[0]):
                        save(torch.empty_like(part, dtype=loss.work_dtype(part)))
                continue
            elif target in (ops.copy, ops.copy_bucket, ops.once, ops.leave):  # views when they really run
                values[node] = args[0]
                continue
            recomputed = origin(node).checkpoint
            for source in node.all_input_nodes if recomputed is not None else ():
                save(values[source] if origin(source).checkpoint != recomputed else None)
            pack: Any = save if recomputed is None else lambda _: None
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
                values[node] = target(*args, **kwargs)
    return sum(size for storage, size in saved.items() if storage not in weights)
