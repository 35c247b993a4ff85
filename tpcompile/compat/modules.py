"""The insides of `nn.Module`."""

import contextlib
import functools
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn import _reduction
from torch.nn.utils import stateless

from tpcompile.compat import adapters, packed_attention

legacy_reduction = _reduction.legacy_get_string
#: `(model, tensors by name)`: a block in which the model has other tensors. Ties and shared modules are followed.
swapped = functools.partial(stateless._reparametrize_module, tie_weights=True, stack_weights=True)


#: The fewest blocks for which one trace pays for sharing it.
_FEWEST_BLOCKS = 3


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the module's own dicts of parameters and of buffers. Writing to them runs no check and no hook."""
    return module._parameters, module._buffers


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the module's own dicts of the hooks before its forward and of those after it."""
    return module._forward_pre_hooks, module._forward_hooks


def backward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._backward_pre_hooks, module._backward_hooks


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def set_conversion(module: nn.Module, apply: Callable[..., nn.Module]) -> None:
    """Have `to`, `half` and the like call `apply(convert, recurse)`, on this instance alone."""
    vars(module)["_apply"] = apply


def experts_of(model: nn.Module) -> list[Any]:
    """Return the modules that transformers runs as a stack of experts."""
    return [module for module in model.modules() if hasattr(module, "_apply_gate") and hasattr(module, "config")]


def pin_grouped_experts(model: nn.Module, every: bool) -> Callable[[], None]:
    """Have transformers' experts take the grouped product, and return what undoes that.

    Left to itself it chooses on a GPU by the number of tokens, so that dp ranks could run different collectives.
    `every` also overrules a choice of its batched or looped form, which compute the same. So do 4-bit stacks, which a
    loop would dequantize whole for each expert.
    """
    every = every or any(weight.dtype == torch.uint8 for each in experts_of(model) for weight in each.parameters())
    key, replaced = "_experts_implementation_internal", ("auto", "batched_mm", "eager") if every else ("auto",)
    before = [(config, config[key]) for each in experts_of(model) if (config := vars(each.config)).get(key) in replaced]

    def choose(pinned: bool) -> None:
        for config, own in before:
            config[key] = "grouped_mm" if pinned else own

    choose(True)
    return functools.partial(choose, False)


def traceable_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Return what computes the same as a library's module whose own forward Dynamo cannot trace, if this is one."""
    return adapters.forward_of(module) or packed_attention.forward_of(module)


def without_kernel_packages() -> contextlib.AbstractContextManager[Any]:
    """Have transformers' scans and convolutions run as torch ops, where fla or mamba_ssm would need real tensors."""
    kernels = sys.modules.get("transformers.integrations.hub_kernels")
    if not hasattr(kernels, "is_torchdynamo_exporting"):
        return contextlib.nullcontext()
    return mock.patch.object(kernels, "is_torchdynamo_exporting", lambda: True)


def without_input_checks() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1")


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the model inside `torch.compile`'s wrapper, whose keys would gain a prefix."""
    return getattr(model, "_orig_mod", model)


def called_in(frame: FrameType) -> nn.Module | None:
    """Return the module whose call this frame is, if it is one."""
    return frame.f_locals["self"] if frame.f_code is nn.Module._call_impl.__code__ else None


def repeated_blocks(model: nn.Module, prefix: str = "") -> Iterator[dict[str, nn.Module]]:
    """Give the model's *blocks* by their paths, in groups that have one class and weights of the same shapes.

    A block is the outermost module with submodules that stands in a list beside at least two others of its group.
    """
    groups: dict[Any, dict[str, nn.Module]] = defaultdict(dict)
    is_list = isinstance(model, nn.ModuleList | nn.Sequential)
    for name, child in model.named_children():
        shapes = (
            tuple((name, each.shape, each.requires_grad) for name, each in child.named_parameters()) if is_list else ()
        )
        groups[(type(child), shapes) if shapes and child._modules else name][prefix + name] = child
    for group in groups.values():
        if len(group) >= _FEWEST_BLOCKS:
            yield group
        else:
            yield from (inner for path, child in group.items() for inner in repeated_blocks(child, f"{path}."))


@contextlib.contextmanager
def shortened(model: nn.Module) -> Iterator[Counter[str]]:
    """Cut each list of blocks after the first of its last kind. Gives how many blocks each of those left stands for."""
    firsts = {path: next(iter(group)) for group in repeated_blocks(model) for path in group}
    stands_for: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        for parent in dict.fromkeys(path.rpartition(".")[0] for path in firsts):
            blocks = model.get_submodule(parent)
            paths = [f"{parent}.{name}".lstrip(".") for name in blocks._modules]
            if len(set(blocks._modules.values())) < len(paths):  # shared weights must count once
                continue
            kept = max(at for at, path in enumerate(paths) if firsts.get(path, path) == path) + 1
            stands_for.update(paths[:kept] + [firsts[path] for path in paths[kept:]])
            stack.enter_context(mock.patch.object(blocks, "_modules", dict(list(blocks._modules.items())[:kept])))
        yield stands_for


def has_input_hooks(model: nn.Module) -> bool:
    """Whether the hooks of transformers' `enable_input_require_grads` are in place."""
    handles = getattr(model, "_require_grads_hooks", ())
    return bool(handles) and all(handle.id in (handle.hooks_dict_ref() or ()) for handle in handles)


@contextlib.contextmanager
def without_input_hooks(model: nn.Module) -> Iterator[None]:
    """Take those hooks off for a block. They come back under their own keys, on which Dynamo has guards."""
    with contextlib.ExitStack() as stack:
        for handle in getattr(model, "_require_grads_hooks", ()):
            if handle.id in (table := handle.hooks_dict_ref() or {}):
                stack.enter_context(mock.patch.dict(table))
                del table[handle.id]
        yield
