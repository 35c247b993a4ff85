"""Flat sharding: each segment gathers its weights over dp just before it runs, and frees them after.

One all-gather in forward, one in backward unless `keep_weights` is set, and one reduce-scatter per segment. The next
segment's gather starts early, so two segments' weights are alive. With dp=1 the same nodes only unwrap the pieces.
"""

from __future__ import annotations

import operator

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from tpcompile import head_loss, ops
from tpcompile.outputs import deferred
from tpcompile.passes.emitter import Emitter
from tpcompile.passes.graph import (
    Opaque,
    Origin,
    args_of,
    aten,
    is_cast,
    is_pinned,
    is_tensor,
    local_of,
    needs_grad,
    op_name,
    operands,
    origin,
    remove_dead,
    val,
)
from tpcompile.passes.segments import by_segment
from tpcompile.passes.setting import Setting
from tpcompile.sharded import averaging, flat

#: From this many elements on, copying a piece takes longer than starting a collective for it.
_LARGE_PIECE = 2**21


def flat_shard(graph: Graph, setting: Setting) -> Graph:
    emit, axis = Emitter(graph), setting.axes.dp
    block = last_gather = None
    for segment in list(by_segment(graph)):
        if setting.average_plain_weights and setting.axes.data:
            _average_plain_weights(emit, segment, setting)
        uses = _weight_uses(segment)
        if not uses:
            continue
        casts = {weight: _common_cast(users) if axis.size > 1 else None for weight, users in uses.items()}
        readers = [[u for user in users for u in user.users] if casts[w] else users for w, users in uses.items()]
        values = [val(casts[weight] or weight) for weight in uses]
        regathered = tuple(
            not setting.keep_weights and any(_saves(user, weight) for user in users)
            for weight, users in zip(uses, readers, strict=True)
        )
        parameters = [operands(weight)[0] for weight in uses]
        spec = flat.BlockSpec(axis, tuple(value.dtype for value in values), regathered, _alone(parameters))
        with graph.inserting_before(last_gather.next if last_gather else segment[0]):
            block = emit.eager((), flat.prefetch, spec, block, *parameters)
        with graph.inserting_before(segment[0]):
            slices = emit.items(emit.eager(values, flat.flat_gather, block, *parameters))
        last_gather = slices[-1]
        _place_with(operands(last_gather)[0], segment[0])
        for (weight, users), local in zip(uses.items(), slices, strict=True):
            for user in users:
                if casts[weight]:
                    user.replace_all_uses_with(local)
                else:
                    user.replace_input_with(weight, local)
        if axis.size > 1:
            _release(graph, block, segment, slices)
    return remove_dead(graph)


def _weight_uses(segment: list[Node]) -> dict[Node, list[Node]]:
    uses: dict[Node, list[Node]] = {}
    for node in segment:
        for source in node.all_input_nodes:
            if source.target is local_of:
                uses.setdefault(source, []).append(node)
    return {weight: uses[weight] for weight in sorted(uses, key=lambda w: operands(w)[0].meta["input"].name)}


def _saves(node: Node, weight: Node) -> bool:
    """The fused loss has its gradients already, and a lookup's gradient does not depend on the table.

    It looks through a `copy`, whose place may depend on a rank's sizes.
    """
    if node.target is ops.copy_bucket and weight in operands(node):
        items = [item for item in node.users if operands(node)[args_of(item)[1]] is weight]
        return any(_saves(user, item) for item in items for user in item.users)
    return node.target not in (head_loss.head_loss, aten.embedding.default)


def _alone(parameters: list[Node]) -> int | None:
    sizes = [parameter.meta["input"].layout.piece_numel for parameter in parameters]
    largest = max(sizes)
    return sizes.index(largest) if largest >= max(_LARGE_PIECE, 0.9 * sum(sizes)) else None


def _common_cast(users: list[Node]) -> Node | None:
    """A weight that is only ever cast down, as under autocast, is gathered in the narrow dtype."""
    if all(is_cast(user) and val(user).dtype == val(users[0]).dtype and not is_pinned(user) for user in users):
        return users[0] if val(users[0]).itemsize < val(operands(users[0])[0]).itemsize else None
    return None


def _may_alias(node: Node) -> bool:
    if isinstance(node.target, OpOverload) and node.target.namespace == "aten":
        return node.target.is_view or op_name(node) == "dropout"
    return isinstance(node.target, Opaque) or node.target in (
        operator.getitem,
        ops.copy,
        ops.copy_bucket,
        ops.leave,
        ops.once,
    )


def _release(graph: Graph, block: Node, segment: list[Node], slices: list[Node]) -> None:
    inside, aliases, end = set(segment), set(slices), segment[-1].next
    for node in segment:
        if _may_alias(node) and aliases.intersection(node.all_input_nodes):
            aliases.add(node)
    results = []
    with graph.inserting_before(end):
        for node in (*slices, *segment):
            if is_tensor(node) and set(node.users) - inside:
                if node in aliases:  # it would outlive the memory that it views
                    kept = Emitter(graph, segment[-1])(aten.clone.default, node, memory_format=torch.preserve_format)
                    inside.add(kept)
                    node.replace_all_uses_with(kept, lambda user: user not in inside)
                    node = kept
                results += [node] if needs_grad(node) else []
        _place_with(Emitter(graph).eager(None, flat.release, block, *results), segment[-1])


def _place_with(node: Node, member: Node) -> None:
    """Show the node in the member's block, though it is outside the block's checkpoint."""
    node.meta["origin"] = Origin(origin(member).modules)


def _average_plain_weights(emit: Emitter, segment: list[Node], setting: Setting) -> None:
    """For the backend on a model that was not parallelized."""
    averaged: dict[Node, Node] = {}
    for node in segment:
        for source in node.all_input_nodes if node.target is not deferred.defer else ():
            given = source.meta.get("input")
            if given and given.kind == "weight" and not given.sharded and needs_grad(source):
                if source not in averaged:
                    with emit.graph.inserting_before(segment[0]):
                        arguments = source, setting.axes, given.name
                        averaged[source] = emit.eager(val(source), averaging.average_gradient, *arguments)
                node.replace_input_with(source, averaged[source])
