"""Shard over dp as FSDP and ZeRO-3 do: each segment gathers its weights just before it runs, and frees them after.

One all-gather in forward, one in backward unless `keep_weights` is set, and one reduce-scatter per segment. `prefetch`
then starts each gather early, so two segments' weights are alive. With dp=1 the same nodes only unwrap the pieces,
or copy them from the host. A graph that runs inside `gathered` only looks its weights up.
"""

import operator
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import OpOverload
from tpcompile.distributed import Axes
from tpcompile.ops import averaging, flat, head_loss, pairs, scaling, wide
from tpcompile.ops.gathered import slice_of
from tpcompile.ops.staging import LARGE, BlockSpec
from tpcompile.passes.ir import Emitter, Setting, remove_dead
from tpcompile.passes.ir.facts import Origin, facts, input_of, is_tensor, layout_of, needs_grad, origin, val
from tpcompile.passes.ir.graph import Opaque, args_of, aten, is_cast, local_of, op_name, operands, pair_of
from tpcompile.passes.schedule.float8_products import codes_of, read_codes
from tpcompile.passes.schedule.narrow_weights import can_give_wide, give_wide, narrow_dtype, read_narrow
from tpcompile.passes.schedule.segments import by_segment
from tpcompile.tensors import deferred
from tpcompile.tensors.coded import CODE


def flat_shard(graph: Graph, setting: Setting) -> Graph:
    emit, axes = Emitter(graph), setting.axes.storage
    if setting.is_gathered:
        for segment in list(by_segment(graph)):
            _read_gathered(emit, segment)
        return remove_dead(graph)
    for segment in list(by_segment(graph)) if setting.average_plain_weights and setting.axes.averaging else ():
        _average_plain_weights(emit, segment, setting)
    weighted = [(segment, uses) for segment in by_segment(graph) if (uses := _weight_uses(segment))]
    lasts = {_stage(weight): segment for segment, uses in weighted for weight in uses if not weight.kwargs}
    blocks: dict[tuple[Axes, int], Node] = {}
    for segment, all_uses in weighted:
        # A rank's own experts form a block of their own, which dp neither gathers nor averages.
        for own, stage in sorted({(bool(weight.kwargs), _stage(weight)) for weight in all_uses}):
            over = Axes(axes.tp, *axes.replicas, axes.pp) if own else axes
            uses = {x: users for x, users in all_uses.items() if (bool(x.kwargs), _stage(x)) == (own, stage)}
            spec = replace(
                _spec(uses, over, setting),
                is_last=not own and segment is lasts[stage],
                is_second=own and len(uses) < len(all_uses),
            )
            parameters = [operands(weight)[0] for weight in uses]
            with graph.inserting_before(segment[0]):
                block = blocks[over, stage] = emit.eager((), flat.Block, spec, blocks.get((over, stage)), *parameters)
                emit.eager(None, flat.Block.prefetch, block)
                slices = _gather(emit, block, uses, segment)
            if spec.gathers and axes.pp.size == 1:  # a stage keeps its weights for all micro-batches
                _release(graph, block, segment, slices)
    return remove_dead(graph)


def _stage(weight: Node) -> int:
    return layout_of(operands(weight)[0]).stage


def _is_coded(users: list[Node]) -> bool:
    return any(user.target is codes_of for user in users)


def _spec(uses: dict[Node, list[Node]], over: Axes, setting: Setting) -> BlockSpec:
    # Tables are narrowed over dp alone, so that offloading changes no number.
    for_tables = setting.param_dtype if over.dp.size > 1 else None
    # A stage casts a weight once, or each micro-batch would save a copy of it.
    casts = over.dp.size > 1 or setting.offload or over.pp.size > 1
    dtypes, alone, received = [], [], []
    for at, (weight, users) in enumerate(uses.items()):
        narrow = CODE if _is_coded(users) else narrow_dtype(weight, users, for_tables) if casts else None
        dtypes.append(dtype := narrow or val(weight).dtype)
        alone += [at] * (over.dp.size > 1 and val(weight).numel() >= LARGE)
        is_large = at in alone or bool(narrow and over.pp.size > 1 and val(weight).numel() >= LARGE)
        if dtype == CODE:
            received += [at] * needs_grad(weight)
        elif is_large and dtype.itemsize < setting.reduce_dtype.itemsize and can_give_wide(weight, users):
            received.append(at)
    parameters = [operands(weight)[0] for weight in uses]
    spec = BlockSpec(
        over,
        tuple(map(layout_of, parameters)),
        tuple(dtypes),
        regathered=tuple(_is_saved(weight, users) for weight, users in uses.items()),
        alone=tuple(alone),
        reduce_dtype=setting.reduce_dtype,
        received=tuple(received),
        terms=setting.axes.cp.size,
        frozen=tuple(at for at, each in enumerate(parameters) if setting.memory_budget and not needs_grad(each)),
        is_offloaded=setting.offload,
    )
    return spec.keeping() if setting.keep_weights or over.pp.size > 1 else spec


def _gather(emit: Emitter, block: Node, uses: dict[Node, list[Node]], segment: list[Node]) -> list[Node]:
    """Add a block's gather, and give its results to the weights' users. Return the weights' slices."""
    (spec, _, *parameters), weights = args_of(block), list(uses)
    values = [val(weight).to(dtype) for weight, dtype in zip(weights, spec.dtypes, strict=True)]
    values = [value.detach() if value.dtype == CODE else value for value in values]
    for at in spec.received:
        dtype = spec.receiver_dtype(val(weights[at]).dtype)
        values.append(wide.receiver(values[at].shape, dtype, values[at].device).requires_grad_())
    values += [values[at].new_empty(spec.layouts[at].scales_shape, dtype=torch.float32) for at in spec.coded]
    _place_with(gather := emit.eager(values, flat.flat_gather, block, *parameters), segment[0])
    items = iter(emit.items(gather, replacing=[*weights, *(weights[at] for at in (*spec.received, *spec.coded))]))
    slices = [next(items) for _ in weights]
    receivers, scales = ({at: next(items) for at in places} for places in (spec.received, spec.coded))
    for at, (weight, users) in enumerate(uses.items()):
        if at in scales:
            added = read_codes(weight, users, slices[at], scales[at], receivers.get(at))
        else:
            for user in users:
                user.replace_input_with(weight, slices[at])
            if spec.dtypes[at] != val(weight).dtype:
                read_narrow(users)
            added = give_wide(slices[at], receivers[at]) if at in receivers else []
        for node in added:
            segment.insert(segment.index(node.next), node)
    return slices


def _read_gathered(emit: Emitter, segment: list[Node]) -> None:
    """Give each reader of a weight its slice, in the dtype to which that reader would cast it."""
    slices: dict[tuple[Node, torch.dtype], Node] = {}
    for weight, users in _weight_uses(segment).items():
        if _is_coded(users):
            parameter, value = operands(weight)[0], val(weight)
            with emit.graph.inserting_before(segment[0]):
                codes = emit.eager(value.to(CODE), slice_of, parameter, CODE)
                blank = value.new_empty(layout_of(parameter).scales_shape, dtype=torch.float32)
                scales = emit.eager(blank, scaling.scales_of, parameter)
            facts(codes).placements = facts(weight).placements
            read_codes(weight, users, codes, scales, None)
            continue
        for user in users:
            narrow = narrow_dtype(weight, [user], None)
            if (key := (weight, dtype := narrow or val(weight).dtype)) not in slices:
                with emit.graph.inserting_before(segment[0]):
                    slices[key] = emit.eager(val(weight).to(dtype), slice_of, operands(weight)[0], dtype)
                facts(slices[key]).placements = facts(weight).placements
            user.replace_input_with(weight, slices[key])
            if narrow:
                read_narrow([user])


def _weight_uses(segment: list[Node]) -> dict[Node, list[Node]]:
    uses: dict[Node, list[Node]] = {}
    for node in segment:
        for source in node.all_input_nodes:
            if source.target is local_of:
                uses.setdefault(source, []).append(node)
    return {weight: uses[weight] for weight in sorted(uses, key=lambda w: input_of(operands(w)[0]).name)}


def _is_saved(weight: Node, users: Iterable[Node]) -> bool:
    """Whether backward may read the weight. The fused loss has its gradients already, and a lookup's needs no table.

    It looks through casts and transposes, and through a `copy` or a `leave`, which may depend on a rank's sizes.
    """

    def saves(node: Node) -> bool:
        if node.target is pairs.copy_bucket:
            items = [item for item in node.users if operands(node)[args_of(item)[1]] is weight]
            return any(_is_saved(item, item.users) for item in items)
        if is_cast(node) or op_name(node) == "transpose" or node.target is pairs.leave:
            return _is_saved(node, node.users)
        return node.target not in (head_loss.head_loss, aten.embedding.default)

    return any(map(saves, users))


def _may_alias(node: Node) -> bool:
    if isinstance(node.target, OpOverload) and node.target.namespace == "aten":
        return node.target.is_view or origin(node).aliases or op_name(node) == "dropout"
    pair = pair_of(node)
    return pair.aliases if pair else isinstance(node.target, Opaque) or node.target is operator.getitem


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
        _place_with(Emitter(graph).eager(None, flat.Block.release, block, *results), segment[-1])


def _place_with(node: Node, member: Node) -> None:
    """Show the node in the member's block, though it is outside the block's checkpoint."""
    facts(node).origin = Origin(origin(member).modules)


def _average_plain_weights(emit: Emitter, segment: list[Node], setting: Setting) -> None:
    """Average the gradients of whole weights over dp, for the backend on a model that was not parallelized."""
    averaged: dict[Node, Node] = {}
    for node in segment:
        for source in node.all_input_nodes if node.target is not deferred.defer else ():
            given = facts(source).input
            if given and given.kind == "weight" and not given.sharded and needs_grad(source):
                if source not in averaged:
                    with emit.graph.inserting_before(segment[0]):
                        arguments = source, setting.axes, given.name
                        averaged[source] = emit.eager(val(source), averaging.average_gradient, *arguments)
                node.replace_input_with(source, averaged[source])
