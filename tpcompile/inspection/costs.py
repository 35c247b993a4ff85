"""What a graph costs one rank: matrix work, gathered weights and saved activations."""

import contextlib
import itertools
import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

from tpcompile.compat.dispatch import GROUPED_KERNEL, FakeTensorMode, without_autocast
from tpcompile.distributed import rng
from tpcompile.ops import flat, head_loss, loss
from tpcompile.passes.ir.facts import facts, input_of, is_tensor, origin, val
from tpcompile.passes.ir.graph import Opaque, arg, args_of, aten, operands, pair_of

#: torch's counter has formulas for the GPU's attention kernels alone.
_CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu


def _number(size: Any) -> Any:
    """Return a symbolic size, as it was when the graph was compiled."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def sizes(tensor: Tensor) -> list[int]:
    return [_number(size) for size in tensor.shape]


def nbytes(tensor: Tensor) -> int:
    return math.prod(sizes(tensor)) * tensor.itemsize


def gathered_bytes(graph: Graph, keep_weights: bool) -> int:
    """Return the most that is gathered over dp at once: two blocks' weights, or all, and two blocks' gradients."""
    gathers = graph.find_nodes(op="call_function", target=flat.flat_gather)
    blocks = [val(node) for node in gathers if args_of(operands(node)[0])[0].axes.dp.size > 1]
    weights = [sum(map(nbytes, block)) for block in blocks]
    gradients = [sum(nbytes(weight) for weight in block if weight.requires_grad) for block in blocks]
    alive = itertools.accumulate(weights) if keep_weights else map(operator.add, weights, [0, *weights])
    return max(map(sum, zip(alive, gradients, [*gradients[1:], 0], strict=False)), default=0)


def blank(like: Any) -> Any:
    """Return a stand-in for a node's value in the fake mode in force, with numbers for its symbolic sizes."""
    if not isinstance(like, Tensor):
        return map_aggregate(like, blank) if isinstance(like, tuple | list) else _number(like)
    return torch.empty(sizes(like), dtype=like.dtype, device=like.device, requires_grad=like.requires_grad).clone()


def run_node(node: Node, values: Mapping[Node, Any]) -> Any:
    call: Any = node.args[2:] if node.target is rng.with_rank_rng else (node.target, *node.args)
    given: Any = map_aggregate((call, node.kwargs), lambda a: values[a] if isinstance(a, Node) else _number(a))
    (op, *args), kwargs = given
    return op(*args, **kwargs)


def _attention_flops(query: Any, key: Any, value: Any, *others: Any, **options: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _grouped_flops(rows: Any, stack: Any, *others: Any, **options: Any) -> int:
    return 2 * math.prod(rows) * stack[-1]


_FORMULAS = {
    _CPU_ATTENTION: _attention_flops,
    **dict.fromkeys([torch.ops.tpcompile.looped_product, GROUPED_KERNEL], _grouped_flops),
}


def work_and_activations(graph: Graph) -> tuple[int, int]:
    """Return forward's multiplications, and the bytes that autograd saves uncompiled. A checkpoint saves its inputs."""
    saved: dict[StorageWeakRef, int] = {}
    values: dict[Node, Any] = {}
    counter, flops = FlopCounterMode(display=False, custom_mapping=_FORMULAS), 0

    def save(tensor: Any) -> None:
        if isinstance(tensor, Tensor):
            saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    with FakeTensorMode(), torch.enable_grad(), without_autocast():
        for node in (node for node in graph.nodes if node.op != "output"):
            if node.op == "placeholder" or (facts(node).eager and node.target is not rng.with_rank_rng):
                values[node] = blank(val(node))
                parts = [values[part] for part in arg(node, "operands")] if node.target is head_loss.head_loss else []
                flops += sum(
                    2 * len(hidden) * head.numel() for hidden, head in zip(parts[::2], parts[1::2], strict=False)
                )
                for part in filter(lambda part: part.requires_grad, parts):  # it forms these gradients in forward
                    save(torch.empty_like(part, dtype=loss.work_dtype(part)))
            elif (pair := pair_of(node)) and pair.aliases:  # on fake tensors it would copy
                values[node] = map_arg(node.args[0], values.__getitem__)
            else:
                recomputed = origin(node).checkpoint
                for source in node.all_input_nodes if recomputed is not None else ():
                    save(values[source] if origin(source).checkpoint != recomputed else None)
                pack: Any = save if recomputed is None else lambda _: None
                counted: Any = contextlib.nullcontext() if isinstance(node.target, Opaque) else counter
                with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed), counted:
                    values[node] = run_node(node, values)
                flops += counter.get_total_flops() if counted is counter else 0
    gathered = [item for node in graph.find_nodes(op="call_function", target=flat.flat_gather) for item in node.users]
    held = [node for node in graph.find_nodes(op="placeholder") if input_of(node).kind != "data"]
    weights = {StorageWeakRef(values[node].untyped_storage()) for node in (*held, *gathered) if is_tensor(node)}
    return flops // 2, sum(size for storage, size in saved.items() if storage not in weights)
