"""Tensor subclasses that hold no storage of their own shape."""

import functools
import os
import sys
from typing import Any

import numpy as np
import torch
from torch._higher_order_ops.flex_attention import flex_attention
from torch.optim import optimizer
from torch.utils import _foreach_utils

from tpcompile.compat.dispatch import FakeTensorMode, tree_map_only, without_modes

make_wrapper = torch.Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def over_one_element(
    cls: Any, shape: Any, dtype: torch.dtype, cell: torch.Tensor | None, device: Any
) -> tuple[Any, torch.Tensor]:
    """Return a tensor of a subclass, and the tensor of one element that is its storage: `cell`, or a new one.

    Unlike a wrapper it has an address, by which libraries tell whether two tensors are one.
    """
    with without_modes():
        cell = torch.empty((), dtype=dtype, device=device) if cell is None or cell.dtype != dtype else cell
        return torch.Tensor._make_subclass(cls, cell.expand(tuple(shape))), cell


@functools.cache
def register(wrapper: type, parameter: Any) -> None:
    """Have flex attention take a `wrapper` and `torch.save` refuse it. Give a `parameter` the foreach optimizers.

    This lasts, because the user's own optimizer and `torch.compile` meet our tensors outside any call of ours.
    It changes no result for other tensors.
    """
    _refuse_before_writing(wrapper)
    _shard_loaded_state(parameter)
    optimizer._foreach_supported_types.append(parameter)
    _foreach_utils._foreach_supported_types.append(parameter)
    kernel = flex_attention.python_key_table[FakeTensorMode]

    def on_dense(mode: Any, *args: Any) -> Any:
        with mode:
            args = tree_map_only(wrapper, lambda t: torch.empty(t.shape, dtype=t.dtype, device=t.device), args)
        return kernel(mode, *args)

    flex_attention.python_key_table[FakeTensorMode] = on_dense


def _shard_loaded_state(parameter: type) -> None:
    """Have an optimizer's `load_state_dict` shard the dense tensors that have the shape of a sharded parameter."""
    stock = optimizer.Optimizer._process_value_according_to_param_policy

    def processed(param: Any, value: torch.Tensor, *others: Any, **options: Any) -> torch.Tensor:
        value = stock(param, value, *others, **options)
        if isinstance(param, parameter) and type(value) is torch.Tensor and value.ndim and value.shape == param.shape:  # type: ignore[attr-defined]
            return torch.zeros_like(param, dtype=value.dtype).copy_(value)  # type: ignore[arg-type]
        return value

    optimizer.Optimizer._process_value_according_to_param_policy = staticmethod(processed)  # type: ignore[method-assign]


def _refuse_before_writing(wrapper: type) -> None:
    """`torch.save` empties its path before it pickles. So a `wrapper` that cannot be pickled must raise earlier."""
    check = torch.serialization._check_save_filelike

    def checking(file: Any) -> None:
        check(file)
        if (caller := sys._getframe(1)).f_code is torch.serialization.save.__code__ and not hasattr(file, "write"):
            given = caller.f_locals

            class DryRun(given["pickle_module"].Pickler):  # type: ignore[misc]
                def persistent_id(self, value: Any) -> int | None:
                    has_data = isinstance(value, torch.Tensor | np.ndarray) or torch.is_storage(value)
                    return 0 if has_data and not isinstance(value, wrapper) else None

            with open(os.devnull, "wb") as nowhere:
                DryRun(nowhere, protocol=given["pickle_protocol"]).dump(given["obj"])

    torch.serialization._check_save_filelike = checking
