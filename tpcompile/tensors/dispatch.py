"""How ops run on sharded tensors outside a rewritten graph.

What can run on the pieces does. Any other read gathers. Any other write gathers, writes, and stores this rank's piece
again. So a sharded model is right before any pass runs, and the passes only remove those gathers.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, is_tensor

from tpcompile.compat.autograd import in_backward
from tpcompile.compat.dispatch import OpOverload, foreach_norm, is_fake, run_composite, tree_map_only, written_arguments
from tpcompile.distributed import Layout, collectives, context, fallbacks, turns
from tpcompile.distributed.hosts import Hosts
from tpcompile.tensors import blockwise, pieces, streaming
from tpcompile.tensors.sharded import Shard, ShardedTensor, ShardedView, within
from tpcompile.tensors.wrapper import Args, Kwargs

aten = torch.ops.aten


def _tensors(values: Any) -> list[Tensor]:
    """Return the tensors among an op's arguments, whose lists hold no lists."""
    lists = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [value for each in lists for value in each if isinstance(value, Tensor)]


def _written(op: OpOverload, args: Args, kwargs: Kwargs) -> list[Any]:
    return _tensors(written_arguments(op, args, kwargs))


def on_dense(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Gather the operands, run the op, and store this rank's piece of whatever it wrote."""
    operands = [t for t in _tensors([*args, *kwargs.values()]) if isinstance(t, ShardedTensor | ShardedView)]
    if op.namespace == "c10d" or (torch.Tag.inplace_view in op.tags and args[0] is operands[0]):
        raise RuntimeError(
            f"{op} cannot change a sharded tensor, of which each rank holds another part. tpcompile already averages "
            "gradients over dp; for anything else, work on .full_tensor()."
        )
    if (result := run_composite(op, args, kwargs)) is not NotImplemented:
        return result
    tracing = is_fake(operands[0].shard.piece)
    for tensor in operands:
        if isinstance(tensor, ShardedTensor) and not tracing:
            tensor.average_dense_gradients()
    if op.is_view and not tracing and args[0] is operands[0]:
        shard = operands[0].shard
        blank = within(args[0], torch.empty(shard.layout.shape, dtype=shard.piece.dtype, device="meta"))
        held = getattr(args[0], "held", None) or _held_stack(op, args)
        return tree_map_only(Tensor, lambda like: ShardedView(shard, like, held), op(blank, *args[1:], **kwargs))

    shards = {id(tensor.shard): tensor.shard for tensor in operands}
    for shard in shards.values():
        if shard.name and not tracing and shard.is_spread:
            fallbacks.report_gathered(shard.name, shard.layout.cut is not None)
    written = _written(op, args, kwargs)
    views = (each for each in operands if isinstance(each, ShardedView) and not written)
    dense = {id(view.shard): view.held[0] for view in views if view.held and view.held[1] == view.shard.writes}
    # A weight comes before its bias, because `linear` is one op or two, by the shape of each rank's batch.
    ordered = sorted(shards.items(), key=lambda item: len(item[1].layout.shape) < 2)
    cast = kwargs.get("dtype") if op is aten._to_copy.default else None
    dense |= {key: shard.dense() if written else shard.read(cast) for key, shard in ordered if key not in dense}
    plain_args, plain_kwargs = tree_map_only(
        (ShardedTensor, ShardedView), lambda tensor: within(tensor, dense[id(tensor.shard)]), (args, kwargs)
    )
    result = op(*plain_args, **plain_kwargs)
    for key, shard in {id(t.shard): t.shard for t in written if isinstance(t, ShardedTensor | ShardedView)}.items():
        if not tracing:
            turns.take(f"writes to {shard.name}")
        # Random numbers, and plain operands, may differ between ranks. Replicas must not.
        agreed = dense[key] if tracing else collectives.broadcast(dense[key], *shard.layout.axes)
        if _is_in_forward_over_dp(shard) and not tracing:
            _require_same_write(shard, dense[key], agreed)
        shard.piece.copy_(pieces.piece_of(agreed, shard.layout))
        shard.writes += 1
    return written[0] if len(written) == 1 and isinstance(result, Tensor) else result


def _held_stack(op: OpOverload, args: Args) -> tuple[Tensor, int] | None:
    """Gather a stack once for a loop over the experts that got tokens, of which dp ranks take different numbers."""
    shard, call = args[0].shard, context.current.call
    if op is not aten.select.int or args[1] or args[0].ndim < 2 or call is None or not shard.name:
        return None
    if not shard.is_spread:
        return None
    if shard.name not in call.stacks or call.stacks[shard.name][1] != shard.writes:
        call.stacks[shard.name] = shard.read(shard.gathered and shard.gathered.dtype), shard.writes
    return call.stacks[shard.name]


def _is_in_forward_over_dp(shard: Shard) -> bool:
    return context.current.call is not None and bool(shard.name and shard.layout.axes.data)


def _require_same_write(shard: Shard, own: Tensor, first: Tensor) -> None:
    """Refuse a write that follows each data rank's batch. No rank's result is that of the joined batch."""
    is_same = torch.equal(collectives.bytes_of(own), collectives.bytes_of(first))
    if not Hosts(shard.layout.axes).any(not is_same):
        return
    what = f"Forward wrote different values into {shard.name} on different ranks."
    advice = "all-reduce them over dp first, or make it a buffer, which behaves as under DDP."
    if not context.current.rng_is_shared:
        raise ValueError(f"{what} They come from each rank's batch, so {advice}")
    context.warn_user(f"{what} The first rank's stand, which is right for noise. If they come from the batch, {advice}")


def _renormalize(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Apply an embedding's `max_norm` to the rows that any data rank looks up, as on the joined batch."""
    table, ids, *others = args
    if _is_in_forward_over_dp(table.shard) and not is_fake(table.piece):
        used = ids.new_zeros(len(table)).index_fill_(0, ids.flatten().long(), 1)
        ids = functools.reduce(collectives.all_reduce, table.shard.layout.axes.data, used).nonzero()
    return on_dense(op, (table, ids, *others), kwargs)


def _common_layout(tensors: list[Tensor], writing: bool) -> Layout | None:
    """Return the layout on whose pieces an elementwise op over these tensors can run, if there is one."""
    shards = [tensor.shard for tensor in tensors if isinstance(tensor, ShardedTensor)]
    if not shards:
        return None
    layout = next((shard.layout for shard in shards if not shard.layout.provisional), shards[0].layout)
    for shard in shards:  # state that an optimizer made before the plan follows its parameter now
        if shard.layout.provisional and not layout.provisional and shard.layout.shape == layout.shape:
            shard.reshard(layout)
    if any(shard.layout is not layout and shard.layout != layout for shard in shards):
        return None
    if any(type(t) is not ShardedTensor and (isinstance(t, ShardedView) or (t.ndim and not writing)) for t in tensors):
        return None
    return layout


def _is_part_of_model(tensors: list[Tensor]) -> bool:
    """Whether the op reads a weight as the model does. It may then mix in numbers that differ between dp ranks."""
    sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    if any(t.requires_grad for t in sharded) and torch.is_grad_enabled():
        return True
    return context.computing() and any(t.shard.name for t in sharded)


def _to_piece(value: Any, layout: Layout, device: torch.device) -> Any:
    if isinstance(value, ShardedTensor):
        return value.shard.piece
    if not (isinstance(value, Tensor) and value.ndim):
        return value
    dense = value.expand(layout.shape)
    return pieces.piece_of(dense, layout) if is_fake(value) else pieces.agreed_piece_of(dense, layout, device)


def _elementwise(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    tensors, written = _tensors([*args, *kwargs.values()]), _written(op, args, kwargs)
    layout = _common_layout(tensors, bool(written))
    if layout is None or not all(isinstance(t, ShardedTensor) for t in written):
        return on_dense(op, args, kwargs)
    if not written and _is_part_of_model(tensors):
        return on_dense(op, args, kwargs)
    if written and _is_in_forward_over_dp(written[0].shard) and any(type(t) is not ShardedTensor for t in tensors):
        return on_dense(op, args, kwargs)
    device = (written or tensors)[0].device
    kwargs = {key: _to_piece(value, layout, device) for key, value in kwargs.items() if key != "memory_format"}
    result = op(*(_to_piece(value, layout, device) for value in args), **kwargs)
    if written:
        written[0].shard.writes += 1
        return written[0]
    if op in (aten._to_copy.default, aten.clone.default):  # a copy of a weight is a weight
        return ShardedTensor(replace(args[0].shard, piece=result))
    if isinstance(result, Tensor):
        return ShardedTensor(Shard(result, layout))
    return tree_map_only(Tensor, lambda piece: ShardedTensor(Shard(piece, layout)), result)


def _to_copy(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    leaves_device = kwargs.get("device") not in (None, args[0].device)
    return (on_dense if leaves_device else _elementwise)(op, args, kwargs)


def _new_like(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Make a plain tensor, or a sharded one where autograd copies a gradient into `new_empty_strided`."""
    like, shape = args[:2]
    if op is aten.new_empty_strided.default and tuple(shape) == like.shape and not like.shard.name:
        return ShardedTensor(Shard(torch.zeros_like(like.piece, dtype=kwargs.get("dtype")), like.shard.layout))
    return op(like.piece, *args[1:], **kwargs)


def _row_layouts(lists: list[Any], written: list[Tensor]) -> list[Layout | None] | None:
    """Return each place's layout in the lists, `None` for plain tensors. Return `None` if some must be gathered."""
    # Such as an optimizer's dense state. A write to a piece of it would be lost.
    written_whole = {id(tensor) for tensor in written if tensor.ndim and not isinstance(tensor, ShardedTensor)}
    layouts = []
    for row in zip(*lists, strict=True):
        layouts.append(_common_layout(list(row), bool(written)))
        plain = not any(isinstance(tensor, ShardedTensor | ShardedView) for tensor in row)
        writes_whole = written and (not isinstance(row[0], ShardedTensor) or written_whole.intersection(map(id, row)))
        if not plain and (layouts[-1] is None or writes_whole):
            return None
    return layouts


def _each(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run a `_foreach_*` or fused optimizer op on the pieces. Plain tensors may stand among sharded ones."""
    lists = {at: each for at, each in enumerate(args) if isinstance(each, list | tuple) and each and is_tensor(each[0])}
    first, written = next(iter(lists.values())), _written(op, args, kwargs)
    shards = {at: [t.shard for t in each] for at, each in lists.items() if set(map(type, each)) == {ShardedTensor}}
    columns = [[shard.layout for shard in each] for each in shards.values()]
    # What an optimizer passes is told apart list by list, which is much quicker than tensor by tensor.
    is_usual = min(lists) in shards and all(column == columns[0] for column in columns)
    is_usual &= all(type(t) is Tensor and not t.ndim for at in lists.keys() - shards.keys() for t in lists[at])
    layouts = columns[0] if is_usual else _row_layouts(list(lists.values()), written)
    if layouts is None:
        return on_dense(op, args, kwargs)

    def local(at: int, values: Any) -> Any:
        if at not in lists:
            return values.full_tensor() if isinstance(values, ShardedTensor) else values
        if is_usual:
            return [shard.piece for shard in shards[at]] if at in shards else values
        each = zip(values, layouts, first, strict=True)
        return [t if layout is None else _to_piece(t, layout, like.device) for t, layout, like in each]

    results = op(*itertools.starmap(local, enumerate(args)), **kwargs)
    for tensor in written:
        if isinstance(tensor, ShardedTensor):
            tensor.shard.writes += 1
    if results is None:
        return None
    return [
        r if layout is None else ShardedTensor(Shard(r, layout)) for r, layout in zip(results, layouts, strict=True)
    ]


def _with_defaults(args: Args, *defaults: Any) -> Args:
    return args + defaults[len(args) :]


def _norms(tensors: list[Any], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    """Return each tensor's norm, with one collective per mesh axis for all of them."""
    shards = [tensor.shard for tensor in tensors]
    stored, dtypes = {shard.piece.dtype for shard in shards}, [dtype or shard.piece.dtype for shard in shards]
    wide = torch.float64 if torch.float64 in (dtype, *stored) else torch.float32
    zeros = {kind: shards[0].piece.new_zeros(1, dtype=kind) for kind in stored}
    parts = [zeros[s.piece.dtype] if (part := pieces.counted(s.piece, s.layout)) is None else part for s in shards]
    local = torch.stack(foreach_norm(parts, order, wide)).double()
    for axis in tensors[0].shard.layout.axes.sharding:
        local = torch.linalg.vector_norm(collectives.all_gather(local, axis), order, 0)
    norms = {kind: local.to(kind).unbind() for kind in set(dtypes)}
    return [norms[kind][index] for index, kind in enumerate(dtypes)]


def _norm(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    tensor, order, dims, keepdim = _with_defaults(args, None, 2, None, False)
    if dims or keepdim or order <= 0 or not tensor.is_floating_point() or _is_part_of_model([tensor]):
        return on_dense(op, args, kwargs)
    return _norms([tensor], order, kwargs.get("dtype"))[0]


def _each_norm(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    tensors, order, dtype = _with_defaults(args, None, 2, kwargs.get("dtype"))
    sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    if order <= 0 or any(t.shard.layout.axes.members != sharded[0].shard.layout.axes.members for t in sharded):
        return on_dense(op, args, kwargs)
    norms = iter(_norms(sharded, order, dtype))
    return [
        next(norms) if isinstance(t, ShardedTensor) else torch.linalg.vector_norm(t, order, dtype=dtype)
        for t in tensors
    ]


def _unscale(op: OpOverload, args: Args, kwargs: Kwargs) -> None:
    """Unscale for `GradScaler`, so that an overflow in any rank's piece makes all ranks skip the step."""
    grads, found_inf, inverse_scale = args
    op([grad.piece if isinstance(grad, ShardedTensor) else grad for grad in grads], found_inf, inverse_scale)
    for axis in next(grad for grad in grads if isinstance(grad, ShardedTensor)).shard.layout.axes:
        found_inf.copy_(collectives.all_reduce(found_inf, axis, "max"))


def _new_filled(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    like = args[0]
    if _is_part_of_model([like]) and (context.computing() or is_fake(like.piece)):
        return op(like.piece.new_empty(like.shape), *args[1:], **kwargs)
    kwargs.pop("memory_format", None)
    return ShardedTensor(Shard(op(like.piece, *args[1:], **kwargs), like.shard.layout))


Handler = Callable[[OpOverload, Args, Kwargs], Any]
_handlers: dict[OpOverload, Handler] = {
    aten.is_same_size.default: lambda op, args, kwargs: args[0].shape == args[1].shape,
    aten._to_copy.default: _to_copy,
    aten.embedding_renorm_.default: _renormalize,
    aten.linalg_vector_norm.default: _norm,
    aten._foreach_norm.Scalar: _each_norm,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    **dict.fromkeys([aten.copy_.default, aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor], _elementwise),
    **dict.fromkeys(
        [aten.empty_like.default, aten.zeros_like.default, aten.ones_like.default, aten.full_like.default], _new_filled
    ),
    **dict.fromkeys(
        [aten.new_empty_strided.default, aten.new_empty.default, aten.new_zeros.default, aten.new_full.default],
        _new_like,
    ),
}


def _choose_handler(op: OpOverload) -> Handler:
    if streaming.is_pointwise_on_lists(op):
        return _each
    if streaming.is_pointwise(op):
        return _elementwise
    if op.name() in blockwise.OPS:
        return lambda op, args, kwargs: (
            None if blockwise.update_pieces(op, args, kwargs) else on_dense(op, args, kwargs)
        )
    return on_dense


def on_pieces_or_dense(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    if op is aten.detach.default:  # autograd does this to every gradient
        return ShardedTensor(args[0].shard)
    handler = _handlers.get(op) or _handlers.setdefault(op, _choose_handler(op))
    waiting = [t.shard for t in _tensors(args) if type(t) is ShardedTensor and t.shard.unaveraged is not None]
    if not waiting:
        return handler(op, args, kwargs)
    accumulates = op in (aten.add.Tensor, aten.add_.Tensor) and in_backward() and not kwargs
    if accumulates and all(type(t) is ShardedTensor for t in args):
        total, terms = handler(op, args, kwargs), [s.unaveraged for s in waiting if s.unaveraged is not None]
        total.shard.unaveraged = terms[0] + terms[1] if len(terms) > 1 else terms[0]
        total.shard.gradient_of = waiting[0].gradient_of
        return total
    for shard in waiting:  # so a gradient from under `no_sync` is right wherever it is read
        shard.settle()
    return handler(op, args, kwargs)


ShardedTensor.run = on_pieces_or_dense
ShardedView.run = on_dense
