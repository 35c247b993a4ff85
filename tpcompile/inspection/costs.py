"""What a graph costs one rank: matrix work, gathered weights and saved activations."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.compat.dispatch import FakeTensorMode, without_autocast
from tpcompile.distributed import rng
from tpcompile.ops import flat, head_loss, loss, pairs
from tpcompile.passes.ir.graph import arg, aten, is_eager, operands, origin, val
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.table import rule_for


def _number(size: Any) -> Any:
    """A symbolic size, as it was when the graph was compiled."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def sizes(tensor: Tensor) -> list[int]:
    return [_number(size) for size in tensor.shape]


def nbytes(tensor: Tensor) -> int:
    return math.prod(sizes(tensor)) * tensor.itemsize


def gathered_bytes(graph: Graph, keep_weights: bool) -> int:
    """What flat sharding holds at once, at most: two blocks' weights, or all, and two blocks' gradients."""
    blocks = [val(node) for node in graph.find_nodes(op="call_function", target=flat.flat_gather)]
    weights = [sum(map(nbytes, block)) for block in blocks]
    gradients = [sum(nbytes(weight) for weight in block if weight.requires_grad) for block in blocks]
    alive = itertools.accumulate(weights) if keep_weights else map(operator.add, weights, [0, *weights])
    return max(map(sum, zip(alive, gradients, [*gradients[1:], 0], strict=False)), default=0)


def matrix_work(graph: Graph) -> int:
    """Multiplications in the forward products."""
    total = 0
    for node in (node for node in graph.nodes if node.op == "call_function"):
        shapes = [sizes(value) for operand in operands(node) if isinstance(value := val(operand), Tensor)]
        attends = aten.scaled_dot_product_attention.default
        if node.target is attends or (node.target is rng.with_rank_rng and node.args[2] is attends):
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

    with FakeTensorMode(), torch.enable_grad(), without_autocast():
        for node in (node for node in graph.nodes if node.op != "output"):
            target, (args, kwargs) = (
                node.target,
                map_aggregate(
                    (node.args, node.kwargs), lambda each: values[each] if isinstance(each, Node) else _number(each)
                ),
            )
            if target is rng.with_rank_rng:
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
            elif target in (pairs.copy, pairs.copy_bucket, pairs.once, pairs.leave):  # views when they really run
                values[node] = args[0]
                continue
            recomputed = origin(node).checkpoint
            for source in node.all_input_nodes if recomputed is not None else ():
                save(values[source] if origin(source).checkpoint != recomputed else None)
            pack: Any = save if recomputed is None else lambda _: None
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
                values[node] = target(*args, **kwargs)
    return sum(size for storage, size in saved.items() if storage not in weights)
