"""`DeferredTensor`: logits that fed a fused loss, or a pipeline's large results. They are computed only when read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.fx import Graph

from tpcompile.compat.autograd import hooks, version
from tpcompile.compat.dispatch import OpOverload, is_mutable, tree_map_only
from tpcompile.compat.subclasses import make_wrapper
from tpcompile.distributed import context
from tpcompile.tensors.backward import require_first_order
from tpcompile.tensors.sharded import ShardedTensor
from tpcompile.tensors.wrapper import Args, Kwargs, Wrapper


@dataclass(eq=False)
class Computation:
    """Computes the logits from hidden states and weights."""

    graph: Graph
    dtype: torch.dtype
    #: Set by the pipeline.
    run: Callable[..., Any] | None = None
    #: Called at each read. It returns the places of the inputs that `run` needs, which gets `None` for the others.
    inputs_used: Callable[[], Collection[int]] | None = None


class Blank(NamedTuple):
    """A result that has not been computed."""

    shape: list[int]
    dtype: torch.dtype
    device: torch.device


def _writes(value: Any) -> int:
    if isinstance(value, ShardedTensor):
        return value.shard.writes
    return version(value) if isinstance(value, Tensor) else 0


class _Recipe:
    def __init__(self, computation: Computation, inputs: tuple[Any, ...]) -> None:
        self.computation, self.inputs, self.writes = computation, inputs, [_writes(value) for value in inputs]
        self.values: Sequence[Tensor] | None = None

    def compute(self, inputs: Any) -> Sequence[Tensor]:
        run, inputs_used = self.computation.run, self.computation.inputs_used
        assert run is not None
        with context.reading():
            used = inputs_used() if inputs_used else range(len(inputs))
            if any(_writes(self.inputs[at]) != self.writes[at] for at in used):
                raise RuntimeError(
                    "These logits fed a fused loss and are computed when read, but the weights have changed since. "
                    "Read them before optimizer.step(), or call parallelize with keep_logits=True. If the call has "
                    "skipped padding, all weights and its input ids must be unchanged, except inside skip_padding(). "
                    "On a pipeline that holds for every call with a loss, and for hidden states and the cache too."
                )
            return run(*(value if at in used else None for at, value in enumerate(inputs)))

    def read(self, place: int) -> Tensor:
        if self.values is None:
            with torch.no_grad():
                self.values = self.compute(self.inputs)
        return self.values[place]


class DeferredTensor(Wrapper):
    recipe: _Recipe
    #: Which of the recipe's results it is.
    place: int

    @staticmethod
    def __new__(cls, recipe: _Recipe, place: int, like: Blank | Tensor) -> DeferredTensor:
        self = make_wrapper(cls, like.shape, dtype=like.dtype, device=like.device)
        self.recipe, self.place = recipe, place
        return self

    def computed(self) -> Tensor:
        """Return the logits, still split if the head is. Differentiable."""
        if version(self) or hooks(self)[0] or self.retains_grad:  # computing them anew would go around these
            return self.clone()
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.requires_grad):
            return self.recipe.compute(self.recipe.inputs)[self.place]

    def full_tensor(self) -> Tensor:
        """Return the dense tensor. A differentiable collective: every rank must call it."""
        return self.clone()

    def for_kernel(self) -> Tensor | None:
        value = self.recipe.read(self.place)
        return value.for_kernel() if isinstance(value, Wrapper) else value

    def describe(self) -> str:
        return "computed when read"

    @staticmethod
    def run(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if op is torch.ops.aten.detach.default:
            return DeferredTensor(args[0].recipe, args[0].place, args[0])
        read_args, read_kwargs = tree_map_only(DeferredTensor, lambda x: x.recipe.read(x.place), (args, kwargs))
        result = op(*read_args, **read_kwargs)
        return args[0] if is_mutable(op) and result is read_args[0] else result


class _Defer(Function):
    @staticmethod
    def forward(ctx: Any, computation: Computation, results: Any, *inputs: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.recipe, recipe = _Recipe(computation, inputs), _Recipe(computation, inputs)
        return tuple(DeferredTensor(recipe, at, x) if isinstance(x, Blank) else x for at, x in enumerate(results))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        require_first_order()
        needs, given = ctx.needs_input_grad[2:], {at: grad for at, grad in enumerate(grads) if grad is not None}
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        with torch.enable_grad():
            inputs = [t.detach().requires_grad_() if n else t for t, n in zip(ctx.recipe.inputs, needs, strict=True)]
            wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
            results = list(map(ctx.recipe.compute(inputs).__getitem__, given))
            found = iter(torch.autograd.grad(results, wanted, list(given.values()), allow_unused=True))
        return None, None, *(next(found) if need else None for need in needs)


def defer_all(computation: Computation, results: Sequence[Blank | Tensor], *inputs: Any) -> Any:
    """Return the computation's results. Of those that are known already, only the gradients are deferred."""
    return _Defer.apply(computation, results, *inputs)


def defer(computation: Computation, size: list[int], *inputs: Any) -> Tensor:
    device = next(each for each in inputs if isinstance(each, Tensor)).device
    return defer_all(computation, [Blank(size, computation.dtype, device)], *inputs)[0]
