"""`DeferredTensor`: logits that fed a fused loss. They are computed only if somebody reads them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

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


def _writes(value: Any) -> int:
    if isinstance(value, ShardedTensor):
        return value.shard.writes
    return version(value) if isinstance(value, Tensor) else 0


class _Recipe:
    def __init__(self, computation: Computation, inputs: tuple[Any, ...]) -> None:
        self.computation, self.inputs, self.writes = computation, inputs, [_writes(value) for value in inputs]
        self.value: Tensor | None = None

    def compute(self, inputs: Any) -> Tensor:
        run, inputs_used = self.computation.run, self.computation.inputs_used
        assert run is not None
        with context.reading():
            used = inputs_used() if inputs_used else range(len(inputs))
            if any(_writes(self.inputs[at]) != self.writes[at] for at in used):
                raise RuntimeError(
                    "These logits fed a fused loss and are computed when read, but the weights have changed since. "
                    "Read them before optimizer.step(), or call parallelize with keep_logits=True. If the call has "
                    "skipped padding, all weights and its input ids must be unchanged, except inside skip_padding()."
                )
            return run(*(value if at in used else None for at, value in enumerate(inputs)))[0]

    def read(self) -> Tensor:
        if self.value is None:
            with torch.no_grad():
                self.value = self.compute(self.inputs)
        return self.value


class DeferredTensor(Wrapper):
    recipe: _Recipe

    @staticmethod
    def __new__(cls, recipe: _Recipe, size: Any, device: torch.device) -> DeferredTensor:
        self = make_wrapper(cls, size, dtype=recipe.computation.dtype, device=device)
        self.recipe = recipe
        return self

    def computed(self) -> Tensor:
        """Return the logits, still split if the head is. Differentiable."""
        if version(self) or hooks(self)[0] or self.retains_grad:  # computing them anew would go around these
            return self.clone()
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.requires_grad):
            return self.recipe.compute(self.recipe.inputs)

    def full_tensor(self) -> Tensor:
        """Return the dense tensor. A differentiable collective: every rank must call it."""
        return self.clone()

    def for_kernel(self) -> Tensor | None:
        value = self.recipe.read()
        return value.for_kernel() if isinstance(value, Wrapper) else value

    def describe(self) -> str:
        return "computed when read"

    @staticmethod
    def run(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if op is torch.ops.aten.detach.default:
            return DeferredTensor(args[0].recipe, args[0].shape, args[0].device)
        read_args, read_kwargs = tree_map_only(DeferredTensor, lambda tensor: tensor.recipe.read(), (args, kwargs))
        result = op(*read_args, **read_kwargs)
        return args[0] if is_mutable(op) and result is read_args[0] else result


class _Defer(Function):
    @staticmethod
    def forward(ctx: Any, computation: Computation, size: list[int], *inputs: Any) -> Tensor:
        ctx.recipe = _Recipe(computation, inputs)
        return DeferredTensor(
            _Recipe(computation, inputs), size, next(t for t in inputs if isinstance(t, Tensor)).device
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        needs = ctx.needs_input_grad[2:]
        with torch.enable_grad():
            inputs = [t.detach().requires_grad_() if n else t for t, n in zip(ctx.recipe.inputs, needs, strict=True)]
            wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
            grads = iter(torch.autograd.grad(ctx.recipe.compute(inputs), wanted, grad, allow_unused=True))
        return None, None, *(next(grads) if need else None for need in needs)


def defer(computation: Computation, size: list[int], *inputs: Any) -> Tensor:
    return _Defer.apply(computation, size, *inputs)
