"""What a memory budget knows of a rank before a graph runs: how much it may take, and how much it holds already."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tpcompile.compat.dispatch import without_torch_function
from tpcompile.distributed import context, turns
from tpcompile.distributed.job import memory_of_rank
from tpcompile.ops.keeping import Kept
from tpcompile.passes.ir import Setting
from tpcompile.passes.memory.choosing import GIB, USABLE
from tpcompile.passes.memory.timeline import Held
from tpcompile.runtime.setup.planning import Plan, plan_among
from tpcompile.tensors import ShardedTensor

#: What the device reports is rounded to this many bytes, so that equal steps find their decision again.
_UNIT = 2**22
_kept: WeakKeyDictionary[Plan, dict[Any, Kept]] = WeakKeyDictionary()


class Room:
    def __init__(self, values: Sequence[Any], setting: Setting) -> None:
        """`values` are the graph's inputs."""
        self.values, self.setting = values, setting
        self.plan = plan_among(values) or Plan(setting, {})

    @cached_property
    def parameters(self) -> list[ShardedTensor]:
        return [each for each in turns.weights.values() if each.shard.plan is self.plan]

    @property
    def kept(self) -> dict[Any, Kept]:
        """The model's gathered weights from earlier calls, by block."""
        return _kept.get(self.plan, {})

    def keep(self, blocks: dict[Any, Kept]) -> None:
        """Keep these, and let go of all others."""
        _kept[self.plan] = blocks

    def limits(self) -> tuple[float, float]:
        """Return the bytes to aim for, and those beyond which a call is refused."""
        budget, device = self.setting.memory_budget, self.setting.device
        if isinstance(budget, int | float):
            return budget * GIB, budget * GIB
        free = memory_of_rank(device)
        return USABLE * (free // _UNIT * _UNIT), free

    def held(self) -> Held:
        """Count Adam's state before it exists. On a GPU, count all else that is allocated too, such as other models."""
        with without_torch_function():
            trained = [each for each in self.parameters if each.requires_grad]
            accumulates = any(each.grad is not None for each in trained)
        gradients = _bytes(trained)
        state = _bytes(self.parameters) + 2 * gradients
        if self.plan in context.current.no_sync:  # it holds each gradient's whole tp slice too
            gradients *= 1 + self.setting.axes.storage.dp.size
        if self.setting.device.type == "cuda":
            allocated = torch.cuda.memory_allocated(self.setting.device) - gradients * accumulates
            if not self.plan.open_calls:  # so no backward holds the kept weights, and the choice counts them anew
                allocated -= sum(each.nbytes for each in self.kept.values())
            state = max(state, -(-allocated // _UNIT) * _UNIT)
        return Held(state, gradients, accumulates)

    def share(self, is_last: bool) -> float:
        """Return how much of the spare room this graph may fill. Later graphs and later forwards need some too.

        It expects as many forwards as came before the last backward, and two before the first. A graph that ends in a
        break takes half of what its weights suggest, since the others may have few weights and many activations.
        """
        forwards = max(1, self.plan.forwards_to_a_backward - len(self.plan.open_calls - {context.current.calls}))
        own = _bytes(each for each in self.values if isinstance(each, ShardedTensor))
        return (1 if is_last else min(1, own / max(1, _bytes(self.parameters))) / 2) / forwards

    def note_forward(self, starts: Iterable[Tensor]) -> None:
        """Count this call, until a backward passes through one of `starts`."""
        plan = self.plan
        plan.open_calls.add(context.current.calls)

        @torch.compiler.disable
        def note_backward(grad: Tensor) -> None:
            plan.forwards_to_a_backward, plan.open_calls = len(plan.open_calls) or plan.forwards_to_a_backward, set()

        torch.autograd.graph.register_multi_grad_hook(list(starts), note_backward, mode="any")


def _bytes(parameters: Iterable[ShardedTensor]) -> int:
    return sum(each.shard.piece.nbytes for each in parameters)
