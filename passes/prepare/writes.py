"""Rewrite in-place ops as ordinary ones, also where they write through slices, reshapes and transposes.

Memory that must really be written, such as an input's, is marked as `mutated` on all its aliases. Writes to a
static KV cache become ordinary ops too, whose result is then copied back. So the passes can split them, and Inductor
makes them writes again.
"""

from collections import defaultdict

import torch
from torch.fx import Graph, Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.compat.dispatch import OpOverload, out_of_place, schema
from tpcompile.passes.ir import Emitter, Setting
from tpcompile.passes.ir.facts import facts, input_of, is_tensor, needs_grad, shape, val
from tpcompile.passes.ir.graph import arg, aten, concrete, is_view, op_name, operands, reads_strides, written
from tpcompile.passes.rules.marks import same

_RESHAPES = ("reshape", "squeeze", "unsqueeze")


def remove_writes(graph: Graph, setting: Setting) -> None:
    aliases: dict[StorageWeakRef, list[Node]] = defaultdict(list)
    writes: dict[StorageWeakRef, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if is_tensor(node):
            aliases[StorageWeakRef(val(node).untyped_storage())].append(node)
        for target in written(node):
            writes[StorageWeakRef(val(target).untyped_storage())].append(node)
    for number, (storage, nodes) in enumerate(writes.items()):
        root, *others = aliases[storage]
        replayable = all(node in nodes or is_view(node) for node in others)
        replayable &= not any(reads_strides(user) for node in (root, *others) for user in node.users)
        replayable &= all(_can_remove(node, root) for node in nodes)
        if root.op == "placeholder":
            replayable &= _is_cache(root, others, setting)
        elif replayable:
            replayable = not any(_drops_gradient(node, nodes[:at], root) for at, node in enumerate(nodes))
        written_back = _remove(graph, root, others, nodes) if replayable else [root, *others, *nodes]
        for node in written_back:
            facts(node).mutated = number


def _is_cache(root: Node, aliases: list[Node], setting: Setting) -> bool:
    """Whether an input that is written to can get its new value in one copy, with no gather and no gradient."""
    given, is_returned = input_of(root), any(user.op == "output" for node in aliases for user in node.users)
    is_local = setting.axes.cp.size == 1 and (setting.axes.tp.size == 1 or given.split is not None)
    is_data = given.kind == "data" and len(shape(root)) > 1 and not any(map(needs_grad, (root, *aliases)))
    return is_data and is_local and not is_returned


def is_written_back(node: Node) -> bool:
    """Whether the node gives a split input its new value."""
    target = operands(node)[0] if node.target is aten.copy_.default else node
    return target.op == "placeholder" and target is not node and input_of(target).split is not None and not node.users


def _out_of_place(node: Node) -> OpOverload | None:
    name = op_name(node)
    assert isinstance(node.target, OpOverload)
    if node.target.namespace != "aten" or not name.endswith("_") or written(node) != list(node.args[:1]):
        return None
    twin = out_of_place(node.target)
    if twin is None or torch.Tag.nondeterministic_seeded in twin.tags:
        return None
    same_arguments = [a.name for a in schema(twin).arguments] == [a.name for a in schema(node.target).arguments]
    return twin if same_arguments else None


def _can_remove(write: Node, root: Node) -> bool:
    if _out_of_place(write) is None:
        return False
    view = write
    while view is not root:
        invertible = op_name(view) in (*_RESHAPES, "transpose", "permute") or (
            op_name(view) == "slice" and arg(view, "step") == 1
        )
        if not invertible and not written(view):
            return False
        view = operands(view)[0]
    return True


def _drops_gradient(write: Node, earlier: list[Node], root: Node) -> bool:
    """Whether the write's ordinary form would leave a value unread, to which autograd gives a gradient of zeros.

    That is the new value in a write to no element, and the old one under a copy into all of them.
    """
    if concrete(val(write).numel()) == 0:
        return any(map(needs_grad, operands(write)[1:]))
    if op_name(write) != "copy_" or not same(val(write).numel(), val(root).numel()):
        return False
    args, kwargs = map_arg((root.args, root.kwargs), val)
    unwritten = root.target(*args, **kwargs)  # type: ignore[operator]
    return unwritten.requires_grad or any(needs_grad(source) for node in earlier for source in operands(node)[1:])


def _remove(graph: Graph, root: Node, others: list[Node], writes: list[Node]) -> list[Node]:
    """Replace each write by a new version of the root, from which later readers take their views again.

    An input gets its last version copied into it. Then the input and that copy are returned.
    """
    mutated = []
    emit, members = Emitter(graph), {root, *others}
    parents = {node: operands(node)[0] for node in others}
    current = {root: root}

    def now(member: Node) -> Node:
        if member not in current:
            parent = now(parents[member])
            current[member] = (
                parent if member in writes else emit(member.target, parent, *member.args[1:], **member.kwargs)
            )
        return current[member]

    readers = {user for member in members for user in member.users} - members.difference(writes)
    for node in sorted(each for each in readers if each.op != "output" or root.op != "placeholder"):
        emit.like = node
        with graph.inserting_before(node):
            args, kwargs = map_arg(
                (node.args, node.kwargs), lambda source: now(source) if source in members else source
            )
            if node not in writes:
                node.args, node.kwargs = args, kwargs
                continue
            if op_name(node) == "copy_":
                source = emit(aten._to_copy.default, args[1], dtype=val(node).dtype, device=val(node).device)
                value = emit(aten.clone.default, emit(aten.expand.default, source, list(shape(node))))
            else:
                value = emit.cast(emit(_out_of_place(node), *args, **kwargs), val(node).dtype)
            versions, view = {}, node
            while view is not root:
                versions[view] = value
                value = value if view in writes else _written_back(emit, view, value, now(parents[view]))
                view = parents[view]
            current = versions | {root: value}
            if root.op == "placeholder" and node is writes[-1]:
                mutated = [root, emit(aten.copy_.default, root, value)]
    for node in reversed(others):
        graph.erase_node(node)
    return mutated


def _written_back(emit: Emitter, view: Node, value: Node, parent: Node) -> Node:
    """Return `parent` with `value` in the place that `view` shows."""
    if op_name(view) in _RESHAPES:
        return emit(aten.reshape.default, value, list(shape(parent)))
    if op_name(view) == "transpose":
        return emit(aten.transpose.int, value, *view.args[1:])
    if op_name(view) == "permute":
        order = [dim % len(shape(view)) for dim in arg(view, "dims")]
        return emit(aten.permute.default, value, [order.index(dim) for dim in range(len(order))])
    dim, start, end = (arg(view, name) for name in ("dim", "start", "end"))
    if isinstance(shape(view)[dim], int) and shape(view)[dim] == 0:
        return parent
    before = [] if start is None else [emit(aten.slice.Tensor, parent, dim, None, start)]
    after = [] if end is None else [emit(aten.slice.Tensor, parent, dim, end, None)]
    parts = [part for part in (*before, value, *after) if not isinstance(size := shape(part)[dim], int) or size]
    return emit(aten.cat.default, parts, dim) if len(parts) > 1 else value
