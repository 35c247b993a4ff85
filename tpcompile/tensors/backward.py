"""Giving a computation a backward of our own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function


def require_first_order() -> None:
    """Refuse `create_graph=True`, in backward. `once_differentiable` misses a gradient with no graph, as a loss's."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "tpcompile does not support double backward (create_graph=True): its collectives and its loss have no "
            "second derivative, and would drop terms of the result. Compute gradient penalties on a dense model."
        )


class _WithBackward(Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, fills_unused: bool, *tensors: Tensor) -> Any:
        ctx.transpose = backward
        ctx.set_materialize_grads(fills_unused)
        return forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        results = ctx.transpose(*grads)
        return None, None, None, *(results if isinstance(results, tuple) else [results])


def with_backward(
    forward: Callable[..., Any], backward: Callable[..., Any], *tensors: Tensor, fills_unused: bool = True
) -> Any:
    """Return `forward(*tensors)`, whose results' gradients `backward` maps to those of the tensors. Nothing is saved.

    An unused result has a gradient of zeros or, with `fills_unused=False`, of `None`.
    """
    return _WithBackward.apply(forward, backward, fills_unused, *tensors)
