"""What one call costs: its matrix work, the memory that it makes, and what autograd saves of that."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

from tpcompile.compat.attention import CPU_FLASH, FLASH, FUSED
from tpcompile.compat.dispatch import GROUPED_KERNEL, SCALED_GROUPED_KERNEL, tree_leaves, tree_map_only
from tpcompile.distributed import rng
from tpcompile.ops import float8_blocks, grouped, quantized, sparse_attention  # noqa: F401 (they define ops)
from tpcompile.passes.ir.facts import val
from tpcompile.passes.ir.graph import Opaque, heads_of, operands, written


def _number(size: Any) -> Any:
    """Return a symbolic size, as it was when the graph was compiled."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def sizes(tensor: Tensor) -> list[int]:
    return [_number(size) for size in tensor.shape]


def nbytes(tensor: Tensor) -> int:
    return math.prod(sizes(tensor)) * tensor.itemsize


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


#: torch's counter has no formula for the CPU's attention, and in 2.11 none for grouped heads. What a mask hides counts.
_FORMULAS = {
    **dict.fromkeys([CPU_FLASH, *FUSED, torch.ops.tpcompile.attention_by_tiles], _attention_flops),
    **dict.fromkeys([torch.ops.tpcompile.looped_product, GROUPED_KERNEL], _grouped_flops),
    torch.ops.tpcompile.quantized_product: _quantized_flops,
    SCALED_GROUPED_KERNEL: _grouped_flops,
    torch.ops.tpcompile.block_product: lambda rows, weight, *others, **options: 2 * math.prod(rows) * weight[0],
    # torch 2.11's formula refuses grouped heads, so `_kernel_work` counts it.
    FLASH: lambda *args, **kwargs: 0,
}


@dataclass(frozen=True)
class Effect:
    """What a call does. Its memories are numbered: first each input's, and then those that it makes."""

    multiplications: int
    #: The memory of each result.
    results: tuple[int, ...]
    saved: tuple[int, ...]
    nbytes: tuple[int, ...]


def tensors_in(value: Any) -> list[Tensor]:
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


def effect_of(node: Node, known: dict[Any, Effect]) -> Effect:
    return known.get(key := signature(node)) or known.setdefault(key, _effect(node))


def _kernel_work(node: Node) -> int:
    """Return the multiplications of an attention kernel that torch's counter does not know."""
    heads = heads_of(node)
    if heads is None or not heads.attends or heads.dims[0] is None:
        return 0
    query, key = (sizes(val(each)) for each in operands(node)[:2])
    tokens = len(key) - 2 if heads.dims[0] % len(key) != len(key) - 2 else len(key) - 3
    return 2 * math.prod(query) * key[tokens]


def _effect(node: Node) -> Effect:
    values = {each: map_aggregate(tree_map_only(Tensor, _like, val(each)), _number) for each in node.all_input_nodes}
    for each in written(node):  # autograd forbids writes to a leaf
        values[each] = tree_map_only(Tensor, torch.clone, values[each])
    saved: list[Tensor] = []
    counter = FlopCounterMode(display=False, custom_mapping=_FORMULAS)
    counted: Any = contextlib.nullcontext() if isinstance(node.target, Opaque) else counter
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed), counted:
        results = tensors_in(run_node(node, values))
    storages = [each.untyped_storage() for each in (*tensors_in(list(values.values())), *results, *saved)]
    numbers = [list(map(StorageWeakRef, storages)).index(StorageWeakRef(each)) for each in storages]
    first = len(storages) - len(saved)
    made = tuple(numbers[first - len(results) : first])
    work = counter.get_total_flops() // 2 or _kernel_work(node)
    return Effect(work, made, tuple(numbers[first:]), tuple(s.nbytes() for s in storages))
