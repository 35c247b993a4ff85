"""Deferred logits are whole when they are read, though the call has skipped some of their places.

The read then runs the whole model again, uncompiled. That gathers every weight, so dp ranks first agree whether any of
them has skipped a place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat.dispatch import without_autocast
from tpcompile.distributed import Axes, context, rng
from tpcompile.distributed.hosts import Hosts
from tpcompile.passes.ir import Setting
from tpcompile.runtime.call.program import Program
from tpcompile.tensors import ShardedTensor
from tpcompile.tensors.deferred import DeferredTensor, defer


@dataclass
class Completion:
    """Called with a graph's results, it returns them with logits that can run the model again."""

    setting: Setting
    #: The graph's inputs.
    values: Sequence[Any]
    #: For each place whether it was computed, unless all were that the logits hold.
    computed: Any
    #: Returns the program whose results are the whole logits.
    program: Callable[[], Program]
    note_read: Callable[[], None]
    is_random: bool
    call: int = field(default_factory=lambda: context.current.calls)

    def __call__(self, results: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(self._completed(at, x) if isinstance(x, DeferredTensor) else x for at, x in enumerate(results))

    def _completed(self, place: int, logits: DeferredTensor) -> Tensor:
        first, own = logits.recipe.computation, logits.recipe.inputs

        def run(*inputs: Any) -> Sequence[Tensor]:
            assert first.run is not None
            if all(each is None for each in inputs[len(own) :]):
                return first.run(*inputs[: len(own)])
            # Backward runs this again, and must draw the same numbers.
            with rng.seeded(0, self.setting.axes.data.rank, self.setting.device), without_autocast():
                whole = self.program().run(*inputs[len(own) :])[place]
            if not self.is_random:
                return [whole]
            # Places that were computed keep the dropout masks under which they gave the loss.
            is_computed = torch.as_tensor(True if self.computed is None else self.computed, device=whole.device)
            return [torch.where(is_computed[..., None], first.run(*inputs[: len(own)])[0], whole)]

        def inputs_used() -> set[int]:
            self.note_read()
            again = self.program().inputs_read if self._has_any_rank_skipped() else ()
            return {*range(len(own)), *(len(own) + at for at in again)}

        may_run_again = self.computed is not None or bool(self.setting.axes.data)
        computation = replace(first, run=run, inputs_used=inputs_used)
        return defer(computation, list(logits.shape), *own, *(self.values if may_run_again else ()))

    def _has_any_rank_skipped(self) -> bool:
        has_skipped, axes, call = self.computed is not None, self.setting.axes, context.current.call
        if call is not None and call.turns and self.call == context.current.calls:  # the others serve this one
            return has_skipped
        is_sharded = any(isinstance(each, ShardedTensor) for each in self.values)
        others = axes.data if torch.is_grad_enabled() else Axes(axes.dp) if is_sharded else Axes()
        return Hosts(others, "skipping").any(has_skipped)
