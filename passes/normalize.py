"""The first pass: give every node its fake value, and remove in-place ops where nothing can tell."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.passes.graph import Emitter, Setting, aten, is_cast, is_pinned, is_tensor, origin, remove_dead, val


def normalize(graph: Graph, setting: Setting) -> Graph:
    """Memory that is still written afterwards is *pinned*: `meta["pinned"]` is one number on all its aliases."""
    for node in graph.nodes:
        if node.op == "call_function" and "val" not in node.meta:
            args, kwargs = map_arg((node.args, node.kwargs), val)
            node.meta["val"] = node.target(*args, **kwargs)
    _remove_writes(graph)
    _share_casts(graph)
    return remove_dead(graph)


def written(node: Node) -> list[Node]:
    found: list[Node] = []
    if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
        for index, argument in enumerate(node.target._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                map_arg(node.args[index] if index < len(node.args) else node.kwargs.get(argument.name), found.append)
    return found


def _out_of_place(node: Node) -> OpOverload | None:
    assert isinstance(node.target, OpOverload)
    name = node.target.overloadpacket.__name__
    if node.target.namespace != "aten" or not name.endswith("_") or written(node) != [node.args[0]]:
        return None
    twin = getattr(getattr(aten, name[:-1], None), node.target._overloadname, None)
    if twin is None or torch.Tag.nondeterministic_seeded in twin.tags:
        return None
    same_arguments = [a.name for a in twin._schema.arguments] == [a.name for a in node.target._schema.arguments]
    return twin if same_arguments else None


def _remove_writes(graph: Graph) -> None:
    position = {node: index for index, node in enumerate(graph.nodes)}
    aliases: dict[StorageWeakRef, list[Node]] = defaultdict(list)
    writes: dict[StorageWeakRef, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if is_tensor(node):
            aliases[StorageWeakRef(val(node).untyped_storage())].append(node)
        for target in written(node):
            writes[StorageWeakRef(val(target).untyped_storage())].append(node)

    def unseen(write: Node, members: list[Node]) -> bool:
        earlier = [member for member in members if position[member] < position[write]]
        if any(member.op == "placeholder" for member in earlier) or _out_of_place(write) is None:
            return False
        return all(position[user] <= position[write] for member in earlier for user in member.users)

    removable = []
    for number, (storage, nodes) in enumerate(writes.items()):
        if all(unseen(node, aliases[storage]) for node in nodes):
            removable += nodes
        else:
            for node in (*aliases[storage], *nodes):
                node.meta["pinned"] = number
    for node in removable:
        with graph.inserting_before(node):
            emit = Emitter(graph, node)
            result = emit.cast(emit(_out_of_place(node), *node.args, **node.kwargs), val(node).dtype)  # type: ignore[arg-type]
        node.replace_all_uses_with(result)
        graph.erase_node(node)


def _share_casts(graph: Graph) -> None:
    """Autocast casts an input once for each linear that reads it. One cast lets them share one `copy`."""
    first: dict[tuple[object, ...], Node] = {}
    results = set(graph.output_node().all_input_nodes)
    for node in graph.nodes:
        if is_cast(node) and not is_pinned(node) and not is_pinned(node.args[0]) and node not in results:
            key = (node.args[0], val(node).dtype, origin(node).checkpoint)
            # A weight is cast where it is used, so that no cast outlives its block.
            if node.args[0].op != "placeholder" or node.args[0].meta["input"].kind != "weight":
                node.replace_all_uses_with(first.setdefault(key, node))
