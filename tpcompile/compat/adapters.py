"""PEFT's `target_parameters`, which puts LoRA on a bare parameter, such as a stack of experts.

PEFT registers a parametrization in each call. That changes the layer's class and swaps its parameter, which neither
Dynamo nor a sharded parameter allows. So these wrappers get a forward that only lends the layer the adapted value.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def wraps_parameter(module: nn.Module) -> bool:
    return hasattr(type(module), "_activate_lora")


def forward_of(module: nn.Module) -> Callable[..., Any] | None:
    return functools.partial(_forward, module) if wraps_parameter(module) else None


def factors(wrapper: Any, weight: Tensor, read: Callable[[Any], Tensor]) -> list[tuple[Tensor, Tensor, float]]:
    """Return `left, right, scale` for each active adapter, which adds `scale * left @ right` to `weight`."""
    found = []
    for name in wrapper.active_adapters if not wrapper.disable_adapters and not wrapper.merged else ():
        if name in wrapper.lora_A:
            right, left = (read(layers[name].weight).to(weight.dtype) for layers in (wrapper.lora_A, wrapper.lora_B))
            if weight.ndim == 3:
                right = right.reshape(len(weight), -1, right.shape[-1])
                left = left.reshape(len(left), -1, len(weight)).permute(2, 0, 1)
                if not getattr(wrapper, "_did_swap_in_out_features", False):
                    left, right = right.mT, left.mT
            found.append((left, right, wrapper.scaling[name]))
    return found


def _forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if wrapper.merged or kwargs.get("adapter_names") is not None:  # PEFT unmerges or refuses, and registers nothing
        return type(wrapper).forward(wrapper, *args, **kwargs)
    layer = wrapper
    weights: dict[str, Tensor] = {}
    while wraps_parameter(layer):  # each parameter of a layer has a wrapper of its own
        name = layer.parameter_name
        weights[name] = weights[name] if name in weights else layer.get_param()
        for left, right, scale in factors(layer, weights[name], lambda factor: factor):
            with torch.autocast(left.device.type, enabled=False):
                weights[name] = weights[name] + left @ right * scale
        layer = layer.base_layer
    table = layer._parameters
    stored = {name: table[name] for name in weights}
    table.update(weights)
    try:
        return layer(*args, **kwargs)
    finally:
        table.update(stored)
