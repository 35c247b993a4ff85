"""Tensor subclasses that hold no storage of their own shape."""

import functools
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import flex_attention
from torch.optim import optimizer
from torch.utils import _foreach_utils

from tpcompile.compat.dispatch import FakeTensorMode, tree_map_only

make_wrapper = torch.Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


@functools.cache
def register(wrapper: type, parameter: Any) -> None:
    """Let flex attention capture a `wrapper`, and optimizers and clipping take their foreach path for a `parameter`.

    This lasts, because the user's own optimizer and `torch.compile` meet our tensors outside any call of ours.
    It changes nothing for other tensors.
    """
    optimizer._foreach_supported_types.append(parameter)
    _foreach_utils._foreach_supported_types.append(parameter)
    kernel = flex_attention.python_key_table[FakeTensorMode]

    def on_dense(mode: Any, *args: Any) -> Any:
        with mode:
            args = tree_map_only(wrapper, lambda t: torch.empty(t.shape, dtype=t.dtype, device=t.device), args)
        return kernel(mode, *args)

    flex_attention.python_key_table[FakeTensorMode] = on_dense


def remove_file_being_saved() -> None:
    """Remove the file that a failing `torch.save` has already truncated, which would look like a checkpoint."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is torch.save.__code__ and isinstance(file := frame.f_locals["f"], str | os.PathLike):
            if Path(file).is_file():
                Path(file).unlink(missing_ok=True)
            return
