"""What a memory budget knows of a rank before a graph runs: how much it may take, and how much it holds already."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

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
from tpcompile.tensors import ShardedTensor, hosted
from tpcompile.tensors.coded import CodedTensor
from tpcompile.tensors.sharded import stored_bytes

#: What the device reports is rounded to this many bytes, so that equal steps find their decision again.
_UNIT = 2**22


@dataclass(eq=False)
class _Forward:
    """A graph that has run. Its autograd graph holds this, so it lives as long as a backward can reach that."""

    call: int
    #: An estimate of what it has saved.
    nbytes: int


@dataclass
class _Past:
    """What earlier calls of a model have left, and have shown."""

    #: Gathered weights, by block.
    kept: dict[Any, Kept] = field(default_factory=dict)
    #: The graphs that await a backward, and how many calls the last backward followed.
    waiting: WeakSet[_Forward] = field(default_factory=WeakSet)
    calls_to_a_backward: int = 0
    #: Each trained weight's count of writes at its first call, which shows when an optimizer has stepped.
    first_writes: dict[str, int] = field(default_factory=dict)


_pasts: WeakKeyDictionary[Plan, _Past] = WeakKeyDictionary()


class Room:
    def __init__(self, values: Sequence[Any], setting: Setting) -> None:
        """`values` are the graph's inputs."""
        self.values, self.setting = values, setting
        self.plan = plan_among(values) or Plan(setting, {})
        self.past = _pasts.setdefault(self.plan, _Past())

    @cached_property
    def parameters(self) -> list[ShardedTensor]:
        return [each for each in turns.weights.values() if each.shard.plan is self.plan]

    @property
    def kept(self) -> dict[Any, Kept]:
        return self.past.kept

    def keep(self, blocks: dict[Any, Kept]) -> None:
        """Keep these blocks' gathered weights, and let go of all others."""
        self.past.kept = blocks

    def limits(self) -> tuple[float, float]:
        """Return the bytes to aim for, and those beyond which a call is refused.

        "auto" must not refuse what would have run: the estimate may be too high, and the optimizer may have no state.
        """
        budget = self.setting.memory_budget
        if isinstance(budget, int | float):
            return budget * GIB, budget * GIB
        free = memory_of_rank(self.setting.device)
        return USABLE * (free // _UNIT * _UNIT), free / USABLE + self._expected_state

    @cached_property
    def _trained(self) -> list[ShardedTensor]:
        with without_torch_function():
            return [each for each in self.parameters if each.requires_grad]

    @cached_property
    def _expected_state(self) -> int:
        """The bytes of Adam's state on the device. Once an optimizer has stepped, the allocator shows the real ones."""
        writes = self.past.first_writes
        has_stepped = (
            writes.setdefault(each.shard.key, each.shard.writes) != each.shard.writes for each in self._trained
        )
        is_allocated = self.setting.device.type == "cuda" and 2 * sum(has_stepped) > len(self._trained)
        return 0 if is_allocated or self.setting.offload else 2 * _bytes(self._trained)

    def held(self) -> Held:
        """What earlier forwards have saved counts as state, and on a GPU so does all else that is allocated."""
        with without_torch_function():
            accumulates = any(each.grad is not None for each in self._trained)
        if self.setting.offload:
            with without_torch_function():
                pieces = [(stored_bytes(each), each.requires_grad) for each in self.parameters]
            state, gradients, on_host = 0, 0, hosted.pinned_bytes(pieces, per_trained=3)
        else:
            layouts = (each.shard.layout for each in self.parameters if not isinstance(each.piece, CodedTensor))
            codes = sum(layout.piece_numel for layout in layouts if layout.scale_block)
            state, gradients, on_host = _bytes(self.parameters) + codes + self._expected_state, _bytes(self._trained), 0
        if self.plan in context.current.no_sync:  # it holds each gradient's whole tp slice too
            gradients *= 1 + self.setting.axes.storage.dp.size
        if self.setting.device.type == "cuda":
            hosted.release()
            allocated = torch.cuda.memory_allocated(self.setting.device) - gradients * accumulates
            if not self.past.waiting:  # so no backward holds the kept weights, and the choice counts them anew
                allocated -= sum(each.nbytes for each in self.kept.values())
            state = max(state, -(-allocated // _UNIT) * _UNIT)
        else:
            state += sum(each.nbytes for each in self.past.waiting)
        return Held(state, gradients, accumulates, on_host)

    def share(self, is_last: bool) -> float:
        """Return how much of the spare room this graph may hold until backward. Later graphs and calls need some too.

        It expects as many calls as came before the last backward. Before the first, and if more graphs of this call
        follow, it takes half of what its weights suggest, since the rest may have few weights and many activations.
        """
        earlier = {each.call for each in self.past.waiting} - {context.current.calls}
        calls = max(1, self.past.calls_to_a_backward - len(earlier))
        if is_last and self.past.calls_to_a_backward > len(earlier):
            return 1 / calls
        own = _bytes(each for each in self.values if isinstance(each, ShardedTensor))
        return min(1, own / max(1, _bytes(self.parameters))) / 2 / calls

    def note_forward(self, starts: Iterable[Tensor], nbytes: int) -> None:
        """Count this graph and what it has saved, until a backward passes through one of `starts` or no longer can."""
        past = self.past
        past.waiting.add(forward := _Forward(context.current.calls, nbytes))

        @torch.compiler.disable
        def note_backward(grad: Tensor) -> None:
            if forward in past.waiting:
                past.calls_to_a_backward = len({each.call for each in past.waiting})
                past.waiting.clear()

        torch.autograd.graph.register_multi_grad_hook(list(starts), note_backward, mode="any")


def _bytes(parameters: Iterable[ShardedTensor]) -> int:
    return sum(stored_bytes(each) for each in parameters)
