"""What a data rank does for another that runs a module which it does not. See `distributed.turns`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tpcompile.distributed import identifiers, turns
from tpcompile.ops import scaling
from tpcompile.ops.averaging import Averaging
from tpcompile.ops.staging import BlockSpec, Buffer, start_filling
from tpcompile.tensors import ShardedTensor, pieces


def serve(wish: turns.Wish) -> None:
    """Start the collectives that the wishing rank starts."""
    keys, *others = wish.arguments
    if not all(key in turns.weights for key in keys):
        raise RuntimeError(f"Another data rank {wish.doing} of a model that this rank does not have.")
    _SERVICES[wish.service]([turns.weights[key] for key in keys], *others)


def _spec(parameters: list[ShardedTensor], *fields: Any) -> BlockSpec:
    layouts = tuple(parameter.shard.layout for parameter in parameters)
    return BlockSpec(layouts[0].axes, layouts, *fields)


def _gather(parameters: list[ShardedTensor], again: bool, *fields: Any) -> None:
    shards, spec = [parameter.shard for parameter in parameters], _spec(parameters, *fields)
    buffers = [Buffer(spec, group, parameters[0].device) for group in spec.groups if group.regathered or not again]
    keys, checks = tuple(shard.key for shard in shards), identifiers.Checks(spec.axes.dp, at_once=True)
    start_filling(buffers, list(map(scaling.piece_in, shards, spec.dtypes)), keys, spec, checks)()


def _average(parameters: list[ShardedTensor], used: tuple[int, ...], alone: Any, dtype: Any, terms: int) -> None:
    spec = replace(_spec(parameters, (), (), alone, dtype), terms=terms)
    averaging = Averaging(
        parameters, spec, {axis: identifiers.Checks(axis, at_once=True) for axis in spec.axes.averaging}
    )
    zeros = {index: parameters[index].piece.new_zeros(spec.shapes[index]) for index in used}
    averaging.start([zeros.get(index) for index in range(len(parameters))], at_once=True)
    _accumulate(parameters, averaging.finish())


def _average_dense(parameters: list[ShardedTensor]) -> None:
    piece, layout, key = parameters[0].piece, parameters[0].shard.layout, parameters[0].shard.key
    zeros = piece.new_zeros(layout.axes.dp.size, len(piece))
    mean = pieces.averaged(zeros, layout.axes, key) if layout.is_here else zeros[0]
    _accumulate(parameters, [ShardedTensor(parameters[0].shard.beside(mean))])


def _reshard(parameters: list[ShardedTensor], *decisions: Any) -> None:
    plan = parameters[0].shard.plan
    plan.decisions.update(zip((parameter.shard.name for parameter in parameters), decisions, strict=True))
    plan.apply([parameter.shard for parameter in parameters])


def _accumulate(parameters: list[ShardedTensor], grads: list[Tensor | None]) -> None:
    """Add to `.grad` through autograd, so that the parameters' hooks run."""
    reached = [parameter for parameter, grad in zip(parameters, grads, strict=True) if grad is not None]
    torch.autograd.backward(reached, [grad for grad in grads if grad is not None])


_SERVICES: dict[str, Any] = {
    "gather": _gather,
    "gather_dense": lambda parameters: parameters[0].shard.dense(),
    "average": _average,
    "average_dense": _average_dense,
    "reshard": _reshard,
    "scale": lambda parameters: scaling.update([parameter.shard for parameter in parameters]),
}
