"""`to`, `half` and the like on a parallelized model."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from tpcompile.compat.modules import set_conversion, tensor_tables
from tpcompile.tensors import ShardedTensor


def install(module: nn.Module) -> None:
    set_conversion(module, functools.partial(_apply, module))


def _apply(model: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Convert in place for `to`, `half` and the like. torch's own way swaps objects, which fails after Dynamo."""
    if torch.compiler.is_dynamo_compiling():  # a forward may cast a module to the dtype that it has
        for tensor in (*model.parameters(recurse), *model.buffers(recurse)):
            like = convert(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            if (like.dtype, like.device) != (tensor.dtype, tensor.device):
                return _convert(model, convert, recurse)
        return model
    return _convert(model, convert, recurse)


@torch.compiler.disable
def _convert(model: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool) -> nn.Module:
    modules = list(model.modules()) if recurse else [model]
    for parameter in model.parameters(recurse):
        like = convert(torch.empty(0, dtype=parameter.dtype, device=parameter.device))
        if isinstance(parameter, ShardedTensor) and like.device != parameter.device:
            raise RuntimeError(
                f"A parallelized model stays on its mesh's {parameter.device} and cannot move to {like.device}. "
                "For a dense copy, call tpcompile.full_state_dict(model) on every rank."
            )
        grad, parameter.grad = parameter.grad, None
        if isinstance(parameter, ShardedTensor):
            parameter.cast_(like.dtype)
        else:
            parameter.data = convert(parameter.data)
        parameter.grad = None if grad is None else grad.to(like.device, like.dtype)
    for _, buffers in map(tensor_tables, modules):
        for name, buffer in buffers.items():
            if buffer is not None:  # a meta buffer waits for loading, which alone can give it values
                dtype = convert(torch.empty(0, dtype=buffer.dtype)).dtype
                buffers[name] = buffer.to(dtype) if buffer.is_meta else convert(buffer)
    return model
