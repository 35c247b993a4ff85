"""What a data rank does for another that runs a module which it does not. See `distributed.turns`."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from tpcompile.distributed import identifiers
from tpcompile.distributed.turns import Wish
from tpcompile.ops.averaging import Averaging
from tpcompile.ops.staging import BlockSpec, Buffer, start_filling
from tpcompile.runtime.planning import Plan
from tpcompile.tensors import Shard, ShardedTensor, pieces


class Server:
    """Each service starts the collectives that the wishing rank starts."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.plan, self.axes = plan, plan.setting.axes.storage
        sharded = (parameter for parameter in model.parameters() if isinstance(parameter, ShardedTensor))
        self.parameters = weakref.WeakValueDictionary({parameter.shard.name: parameter for parameter in sharded})

    def owns(self, shard: Shard) -> bool:
        return (parameter := self.parameters.get(shard.name)) is not None and parameter.shard is shard

    def __call__(self, wish: Wish) -> None:
        names, *others = wish.arguments
        getattr(self, wish.service)([self.parameters[name] for name in names], *others)

    def gather(self, parameters: list[ShardedTensor], again: bool, *fields: Any) -> None:
        shards = [parameter.shard for parameter in parameters]
        spec = BlockSpec(self.axes, tuple(shard.layout for shard in shards), *fields)
        buffers = [Buffer(spec, group, parameters[0].device) for group in spec.groups if group.regathered or not again]
        names, checks = tuple(shard.name for shard in shards), identifiers.Checks(self.axes.dp, at_once=True)
        for finish in start_filling(buffers, [shard.piece for shard in shards], names, spec, checks):
            finish()

    def average(self, parameters: list[ShardedTensor], used: tuple[int, ...], alone: int | None) -> None:
        spec = BlockSpec(self.axes, tuple(parameter.shard.layout for parameter in parameters), (), (), alone)
        checks = {axis: identifiers.Checks(axis, at_once=True) for axis in self.axes.averaging}
        averaging = Averaging(parameters, spec, checks)
        zeros = {index: parameters[index].piece.new_zeros(spec.shapes[index]) for index in used}
        averaging.start([zeros.get(index) for index in range(len(parameters))], at_once=True)
        _accumulate(parameters, averaging.finish())

    def gather_dense(self, parameters: list[ShardedTensor]) -> None:
        parameters[0].shard.dense()

    def average_dense(self, parameters: list[ShardedTensor]) -> None:
        piece, layout, name = parameters[0].piece, parameters[0].shard.layout, parameters[0].shard.name
        mean = pieces.averaged(piece.new_zeros(self.axes.dp.size, len(piece)), self.axes, name)
        _accumulate(parameters, [ShardedTensor(Shard(mean, layout))])

    def reshard(self, parameters: list[ShardedTensor], *decisions: Any) -> None:
        self.plan.decisions.update(zip((parameter.shard.name for parameter in parameters), decisions, strict=True))
        self.plan.apply([parameter.shard for parameter in parameters])


def _accumulate(parameters: list[ShardedTensor], grads: list[Tensor | None]) -> None:
    """Add to `.grad` through autograd, so that the parameters' hooks run."""
    reached = [parameter for parameter, grad in zip(parameters, grads, strict=True) if grad is not None]
    torch.autograd.backward(reached, [grad for grad in grads if grad is not None])
