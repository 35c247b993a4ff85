"""What a graph costs one rank: matrix work, gathered weights and saved activations."""

import contextlib
import itertools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

from tpcompile.compat.attention import CPU_FLASH
from tpcompile.compat.dispatch import GROUPED_KERNEL, FakeTensorMode, tree_leaves, tree_map_only, without_autocast
from tpcompile.distributed import rng
from tpcompile.ops import flat, loss
from tpcompile.ops.head_loss import head_loss
from tpcompile.ops.head_scores import head_scores
from tpcompile.passes.ir.facts import facts, input_of, is_tensor, origin, val
from tpcompile.passes.ir.graph import Opaque, arg, args_of, is_selective, operands, pair_of, written
from tpcompile.passes.rules.table import is_product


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


def _quantized_flops(rows: Any, stored: Any, steps: str, width: int, *others: Any, **options: Any) -> int:
    return 2 * math.prod(rows) * width


#: torch's counter has formulas for the GPU's attention kernels alone. What a mask hides counts too.
_FORMULAS = {
    **dict.fromkeys([CPU_FLASH, torch.ops.tpcompile.attention_by_tiles], _attention_flops),
    **dict.fromkeys([torch.ops.tpcompile.looped_product, GROUPED_KERNEL], _grouped_flops),
    torch.ops.tpcompile.quantized_product: _quantized_flops,
}


@dataclass(frozen=True)
class _Effect:
    """What a call does. Its memories are numbered: first each input's, and then those that it makes."""

    multiplications: int
    #: The memory of each result.
    results: tuple[int, ...]
    saved: tuple[int, ...]
    nbytes: tuple[int, ...]


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _like(tensor: Tensor) -> Tensor:
    strides = list(map(_number, tensor.stride()))
    blank = torch.empty_strided(sizes(tensor), strides, dtype=tensor.dtype, device=tensor.device)
    return blank.requires_grad_(tensor.requires_grad)


def signature(node: Node) -> Any:
    """Return what is equal for calls that do the same to operands of one kind."""

    def described(value: Any) -> Any:
        if isinstance(value, Node):
            return node.all_input_nodes.index(value), map_aggregate(val(value), described)
        if isinstance(value, Tensor):
            return value.shape, value.stride(), value.dtype, value.requires_grad
        return value

    return id(node.target), repr(map_aggregate((node.args, node.kwargs), described))


def _effect(node: Node) -> _Effect:
    values = {each: map_aggregate(tree_map_only(Tensor, _like, val(each)), _number) for each in node.all_input_nodes}
    for each in written(node):  # autograd forbids writes to a leaf
        values[each] = tree_map_only(Tensor, torch.clone, values[each])
    saved: list[Tensor] = []
    counter = FlopCounterMode(display=False, custom_mapping=_FORMULAS)
    counted: Any = contextlib.nullcontext() if isinstance(node.target, Opaque) else counter
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed), counted:
        results = _tensors(run_node(node, values))
    storages = [each.untyped_storage() for each in (*_tensors(list(values.values())), *results, *saved)]
    numbers = [list(map(StorageWeakRef, storages)).index(StorageWeakRef(each)) for each in storages]
    first = len(storages) - len(saved)
    made = tuple(numbers[first - len(results) : first])
    return _Effect(counter.get_total_flops() // 2, made, tuple(numbers[first:]), tuple(s.nbytes() for s in storages))


@dataclass(eq=False)
class _Memory:
    nbytes: int


def work_and_activations(graph: Graph) -> tuple[int, int]:
    """Return forward's multiplications, and the bytes that autograd saves uncompiled. A checkpoint saves its inputs."""
    memories: dict[Node, list[_Memory]] = {}
    effects: dict[Any, _Effect] = {}  # blocks repeat, so each distinct call runs once
    saved: set[_Memory] = set()
    work = 0
    with FakeTensorMode(), torch.enable_grad(), without_autocast():
        for node in (node for node in graph.nodes if node.op != "output"):
            given = [memory for source in node.all_input_nodes for memory in memories[source]]
            if node.op == "placeholder" or (facts(node).eager and node.target is not rng.with_rank_rng):
                memories[node] = [_Memory(nbytes(each)) for each in _tensors(val(node))]
                parts = list(map(val, arg(node, "operands"))) if node.target in (head_loss, head_scores) else []
                work += sum(
                    sizes(x)[0] * math.prod(sizes(head)) for x, head in zip(parts[::2], parts[1::2], strict=False)
                )
                if node.target is head_scores:
                    saved.update(given)
                for part in parts if node.target is head_loss else ():  # it forms these gradients in forward
                    saved.add(_Memory(math.prod(sizes(part)) * loss.work_dtype(part).itemsize * part.requires_grad))
                continue
            if (pair := pair_of(node)) and pair.aliases:  # on fake tensors it would copy
                memories[node] = [memory for source in operands(node) for memory in memories[source]]
                continue
            effect = effects.get(key := signature(node)) or effects.setdefault(key, _effect(node))
            own = given + list(map(_Memory, effect.nbytes[len(given) :]))
            memories[node], work = [own[at] for at in effect.results], work + effect.multiplications
            if (recomputed := origin(node).checkpoint) is None:
                saved.update(own[at] for at in effect.saved)
                continue
            outside = (source for source in node.all_input_nodes if origin(source).checkpoint != recomputed)
            saved.update(memory for source in outside if is_tensor(source) for memory in memories[source])
            if is_selective(node) and (is_product(node) or pair):
                saved.update(memories[node])
    gathered = [item for node in graph.find_nodes(op="call_function", target=flat.flat_gather) for item in node.users]
    held = [node for node in graph.find_nodes(op="placeholder") if input_of(node).kind != "data"]
    weights = {memory for node in (*held, *gathered) for memory in memories[node]}
    return work, sum(memory.nbytes for memory in saved - weights)
