"""Autograd's engine, and what it records on a tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: Whether the backward in progress has `retain_graph=True`.
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
#: Whether it adds to every `.grad`, which `autograd.grad` and `backward(inputs=...)` do not.
accumulates_all = torch.autograd._is_checkpoint_valid
#: Run a function when it ends.
after_backward = torch.autograd.Variable._execution_engine.queue_callback


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_custom_function() -> bool:
    """Whether an `autograd.Function`'s forward is running. It has both modes of autograd off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def version(tensor: Tensor) -> int:
    """Return the number of in-place writes to the tensor and its views."""
    return tensor._version


def base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one views, or else itself."""
    return tensor if tensor._base is None else tensor._base


def hooks(tensor: Tensor) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Return the hooks of `register_hook` and those of `register_post_accumulate_grad_hook`."""
    return [*(tensor._backward_hooks or {}).values()], [*(tensor._post_accumulate_grad_hooks or {}).values()]


def clear_hooks(tensor: Any) -> None:
    tensor._backward_hooks = tensor._post_accumulate_grad_hooks = None
