"""What a graph costs one rank: collectives, matrix work and saved activations."""

from __future__ import annotations

import math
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

from tpcompile import flat, head_loss, loss, ops, randomness
from tpcompile.layout import Axes, named
from tpcompile.passes.graph import arg, args_of, aten, is_eager, needs_grad, operands, origin, val
from tpcompile.passes.rules import Dims, rule_for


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


def _sent_bytes(block: Node, only_for_backward: bool) -> int:
    spec, _, *weights = args_of(block)
    parts = zip(weights, spec.dtypes, spec.needed_in_backward, strict=True)
    counted = [(weight, dtype) for weight, dtype, needed in parts if needed or not only_for_backward]
    return (
        flat.IDENTIFIER_BYTES + sum(w.meta["input"].layout.piece_numel * t.itemsize for w, t in counted)
        if counted
        else 0
    )


def _forward(node: Node, axes: Axes, device: torch.device) -> Iterator[tuple[str, str, int]]:
    row_bytes = loss.STATISTICS * torch.float64.itemsize
    if node.target is ops.reduce:
        yield "all-reduce", "tp", _bytes(val(node))
    elif node.target is ops.gather:
        cut = named(arg(node, "cut"))
        yield "all-gather", "tp", _bytes(val(node)) // cut.size * max(cut.widths)
    elif node.target is loss.cross_entropy_rows and len(arg(node, "widths")) > 1:
        yield "all-gather", "tp", row_bytes * math.prod(sizes(val(arg(node, "valid"))))
    elif node.target is head_loss.head_loss and len(arg(node, "widths")) > 1:
        rows, step = sizes(val(arg(node, "valid")))[0], head_loss.chunk_rows(device)
        yield from (("all-gather", "tp", row_bytes * min(step, rows - start)) for start in range(0, rows, step))
    elif node.target is loss.global_mean:
        yield "all-reduce", "dp", 2 * _bytes(val(node))
    elif node.target is randomness.agreed_on_mesh:
        yield "broadcast", "dp", _bytes(val(node))
    elif node.target is flat.flat_gather:
        yield "all-gather", "dp", _sent_bytes(operands(node)[0], only_for_backward=False)


def _backward(node: Node, axes: Axes, visited: set[Node]) -> Iterator[tuple[str, str, int]]:
    by_dtype: Counter[torch.dtype] = Counter()
    used = (
        [args_of(item)[1] for item in node.users if item in visited and len(item.args) == 2]
        if isinstance(node.meta.get("val"), list)
        else []
    )
    if node.target is flat.release and visited.intersection(operands(node)[1:]):
        if size := _sent_bytes(operands(node)[0], only_for_backward=True):
            yield "all-gather", "dp", size
    elif node.target is flat.flat_gather:
        for weight in (operands(node)[1 + index] for index in used):
            by_dtype[val(weight).dtype] += axes.dp.size * weight.meta["input"].layout.piece_numel * val(weight).itemsize
        yield from (("reduce-scatter", "dp", size) for size in by_dtype.values())
    elif node.target is flat.average_gradient and node in visited:
        yield "all-reduce", "dp", _bytes(val(node))
    elif node.target in (ops.copy, ops.copy_bucket) and node in visited:
        cuts = [named(arg(node, "cut"))] if node.target is ops.copy else named(arg(node, "cuts"))
        for index in [0] if node.target is ops.copy else used:
            tensor, cut = val(operands(node)[index]), cuts[index]
            shared = 1 if cut is None else int((cut.mask.sum(0) > 1).sum())
            by_dtype[tensor.dtype] += _bytes(tensor) // (1 if cut is None else cut.widths[axes.tp.rank]) * shared
        yield from (("all-reduce", "tp", size) for size in by_dtype.values())


def gathered_bytes(graph: Graph) -> int:
    """What flat sharding holds at once, at most: the largest block's weights, their gradients and the next block."""
    blocks = [val(node) for node in graph.find_nodes(op="call_function", target=flat.flat_gather)]
    weights = [sum(map(_bytes, block)) for block in blocks]
    gradients = [sum(_bytes(weight) for weight in block if weight.requires_grad) for block in blocks]
    return max(map(sum, zip(weights, gradients, [0, *weights], strict=False)), default=0)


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
        elif isinstance(rule := rule_for(node), Dims) and rule.product:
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
