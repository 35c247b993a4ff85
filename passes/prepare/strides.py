"""Give the dense model's memory layout to the ops that can tell it from another.

Passes keep values, and not strides: a gathered value is contiguous, and a joined product's parts are not.
"""

from collections import defaultdict

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.compat.dispatch import is_mutable
from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.facts import input_of, is_tensor, needs_grad, shape, val, with_value
from tpcompile.passes.ir.graph import (
    arg,
    aten,
    heads_of,
    is_view,
    op_name,
    operands,
    reads_strides,
    runs_foreign_code,
    written,
)


def keep_layouts(graph: Graph) -> None:
    aliases: dict[StorageWeakRef, list[Node]] = defaultdict(list)
    last_write: dict[StorageWeakRef, Node] = {}
    for node in graph.nodes:
        if is_tensor(node):
            aliases[_memory(node)].append(node)
        last_write.update(dict.fromkeys(map(_memory, written(node)), node))
    moved = []
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if reads_strides(node):
                memory = _memory(operands(node)[0])
                root = aliases[memory][0]
                # Memory that is written later must stay shared, which `remove_writes` sees to.
                if (memory not in last_write or last_write[memory] < node) and not _is_callers(root):
                    _read_a_copy(Emitter(graph, node), node, root)
                    moved.append(node)
            else:
                for operand in dict.fromkeys(operands(node)):
                    if operand.op != "placeholder" and _may_take_as_contiguous(node, operand):
                        node.replace_input_with(operand, Emitter(graph, node)(aten.contiguous.default, operand))
    for node in moved:
        _renew_values(node)


def order_of(value: torch.Tensor) -> list[int] | None:
    """Return the dimensions from the outermost in memory to the innermost, if that is not their own order."""
    order = None if _is_contiguous(value) else list(value.dim_order())
    return None if order is None or order == sorted(order) else order


def with_strides_of(emit: Emitter, like: torch.Tensor, node: Node) -> Node:
    """Copy a value into the strides of `like`, which decide what reshapes alias and what `as_strided` reads."""
    if (order := order_of(like)) is None:
        return emit(aten.clone.default, node, memory_format=torch.contiguous_format)
    dense = emit(aten.clone.default, emit(aten.permute.default, node, order), memory_format=torch.contiguous_format)
    # A second copy, because AOTAutograd refuses a write through `as_strided` of a view.
    return emit(aten.clone.default, emit(aten.permute.default, dense, [order.index(dim) for dim in sorted(order)]))


def _renew_values(node: Node) -> None:
    """Give the node and its views fake values in the memory that it now reads. Later passes find aliases by those."""
    views = [user for user in node.users if is_view(user)]
    args, kwargs = map_arg((node.args, node.kwargs), val)
    with_value(node, node.target(*args, **kwargs))  # type: ignore[operator]
    for view in views:
        _renew_values(view)


def _memory(node: Node) -> StorageWeakRef:
    return StorageWeakRef(val(node).untyped_storage())


def _is_callers(root: Node) -> bool:
    """Whether the memory is a plain input's, and so is as the caller has it."""
    return root.op == "placeholder" and not (input_of(root).sharded or input_of(root).split)


def _read_a_copy(emit: Emitter, node: Node, root: Node) -> None:
    """Have `node` read from a vector that holds the root's elements in the dense model's order."""
    operand, like = operands(node)[0], val(operands(node)[0])
    memory = emit(aten.reshape.default, emit(aten.permute.default, root, list(val(root).dim_order())), [-1])
    memory = emit(aten.clone.default, memory, memory_format=torch.contiguous_format)
    if needs_grad(memory) and not needs_grad(operand):
        memory = emit(aten.detach.default, memory)
    if like.dtype != val(root).dtype:
        memory = emit(aten.view.dtype, memory, like.dtype)
    same = emit(aten.as_strided.default, memory, list(shape(operand)), list(like.stride()), like.storage_offset())
    node.update_arg(0, same)
    if op_name(node) == "as_strided" and arg(node, "storage_offset") is None:  # Inductor would take it for 0
        node.args, node.kwargs = (same, arg(node, "size"), arg(node, "stride"), like.storage_offset()), {}


def as_kernel_takes(emit: Emitter, node: Node, operand: Node, part: Node) -> Node:
    """Return a rank's part of an operand, in the dense one's layout if the node's kernel may depend on that."""
    if _may_take_as_contiguous(node, operand):
        return emit(aten.contiguous.default, part)
    heads = heads_of(node)  # a convolution chooses its kernel by the strides, which must be aligned
    return with_strides_of(emit, val(operand), part) if heads and not heads.attends else part


def _may_take_as_contiguous(node: Node, operand: Node) -> bool:
    """Whether the node may run a kernel that ignores the operand's strides. Capture drops a needless `contiguous()`."""
    is_kernel = runs_foreign_code(node) and not is_mutable(node.target)
    return is_kernel and is_tensor(operand) and _is_contiguous(val(operand))


def _is_contiguous(value: torch.Tensor) -> bool:
    """Adds no guard."""
    expected = 1
    for size, stride in zip(reversed(value.shape), reversed(value.stride()), strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(stride == expected)):
            return False
        expected = expected * size
    return True
