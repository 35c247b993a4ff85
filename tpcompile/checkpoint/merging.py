"""A model's dense weights for its files: dequantized and, if asked, with its adapters merged in."""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tpcompile.checkpoint import quantized
from tpcompile.checkpoint.gathering import Source, sources_of
from tpcompile.checkpoint.huggingface import active_adapters, is_peft, plain_key
from tpcompile.compat import adapters
from tpcompile.distributed import Cut, Layout
from tpcompile.runtime.setup.quantized import Quantized, QuantizedLinear, QuantizedStack, layers_of
from tpcompile.tensors import Shard, ShardedTensor, boxes


def unmerged(model: nn.Module) -> dict[str, Source]:
    state = {key: value for key, value in model.state_dict(keep_vars=True).items() if value is not None}
    if others := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise ValueError(
            f"{others[0]} is a {type(state[others[0]]).__name__}, but safetensors files hold only tensors. Have "
            "get_extra_state return a tensor, or use tpcompile.save."
        )
    return sources_of(state) | {key: _dequantized(layer) for key, layer in layers_of(model).items()}


def _dequantized(layer: Quantized) -> Source:
    blank = quantized.dense_blank(layer)
    if isinstance(layer, QuantizedStack):
        return Source(tuple(blank.shape), blank.dtype, lambda: _dense_stack(layer))
    return Source(tuple(blank.shape), blank.dtype, lambda: _dense_layer(layer).weight)


def _dense_stack(stack: QuantizedStack) -> Tensor:
    """Return a stack's values, sharded. A collective, in which a rank gathers the codes and dequantizes its share."""
    stored, held = stack.weight.full_tensor(), stack.weight.shard.layout
    cut = Cut.even(1, stack.dense_shape[1], held.axes.tp.size)
    layout = Layout(stack.dense_shape, held.axes, cut, stage=held.stage)
    piece = stored.new_zeros(layout.piece_numel, dtype=stack.dense_dtype)
    for box in boxes.held(layout):
        for own, expert in zip(box.within(piece), stored[box.index[0]], strict=True):
            own.copy_(stack.dequantize(stored=expert)[box.index[1:]])
    return ShardedTensor(Shard(piece, layout))


def _dense_layer(layer: Any) -> Any:
    """Return the layer that was quantized, with the values of its codes. A collective."""
    with torch.device("meta"):
        dense = layer.source_cls(layer.out_features, layer.in_features) if layer.is_transposed else nn.Linear(1, 1)
    weight = layer.dequantize(stored=layer.weight.full_tensor())
    dense.weight = nn.Parameter(weight.T.contiguous() if layer.is_transposed else weight, False)
    dense.bias = None if layer.bias is None else nn.Parameter(layer.bias.full_tensor(), False)
    return dense


def merged(model: Any) -> dict[str, Source]:
    """Return the weights of the model without adapters, under its keys. One that an adapter changes is not tied."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers: dict[str, Any] = {}
    wrappers: dict[str, list[Any]] = defaultdict(list)
    for path, module in model.named_modules():
        if adapters.wraps_parameter(module):
            wrappers[plain_key(f"{path}.") + module.parameter_name].append(module)
        elif isinstance(module, BaseTunerLayer) and layers.setdefault(plain_key(f"{path}."), module) is not module:
            raise ValueError(f"{path} has two kinds of adapter, which cannot be merged. Pass merge_lora=False.")
    sources: dict[str, Source] = {}
    active, adapting = active_adapters(model), tuple(_adapters_paths(model))
    for key, source in unmerged(model).items():
        inactive = ".modules_to_save." in key and not any(f".modules_to_save.{name}." in key for name in active)
        is_replaced = inactive or (".original_module." in key and plain_key(key) in sources)
        is_shared_by_adapters = is_peft(model) and not key.startswith("base_model.model.")
        if not (".lora_" in key or key.startswith(adapting) or is_replaced or is_shared_by_adapters):
            sources[plain_key(key)] = source

    def value(key: str, stored: Source) -> Tensor:
        path, _, name = key.rpartition(".")
        weight = getattr(_merged_layer(layers[f"{path}."]), name) if f"{path}." in layers else stored.make()
        return functools.reduce(_with_factors, wrappers.get(key, ()), weight)

    changed = {key: each for key, each in sources.items() if key in wrappers or f"{key.rpartition('.')[0]}." in layers}
    return sources | {
        key: Source(each.shape, each.dtype, functools.partial(value, key, each)) for key, each in changed.items()
    }


def _merged_layer(layer: Any) -> nn.Module:
    """Have PEFT merge a dense copy of one layer, so that every variant comes out as it would there. A collective."""
    from peft.tuners import lora

    memo: dict[int, Any] = {id(p): nn.Parameter(p.full_tensor(), False) for p in layer.parameters()}
    memo |= {id(vars(each)["forward"]): None for each in layer.modules() if "forward" in vars(each)}
    if isinstance(base := layer.get_base_layer(), QuantizedLinear):
        memo[id(base)] = _dense_layer(base)
    dense = copy.deepcopy(layer, memo)
    if isinstance(base, QuantizedLinear):  # PEFT's layer for it would quantize the sum again
        dense.__class__, dense.fan_in_fan_out = lora.Linear, base.is_transposed
    for each in dense.modules():
        vars(each).pop("forward", None)
    dense.merge()
    return dense.get_base_layer()


def _adapters_paths(model: Any) -> Iterator[str]:
    for path, module in model.named_modules():
        if hasattr(module, "get_base_layer"):
            for name in (*getattr(module, "adapter_layer_names", ()), *getattr(module, "other_param_names", ())):
                yield f"{path}.{name}."


@torch.no_grad()
def _with_factors(weight: Any, wrapper: Any) -> Tensor:
    """Add a bare parameter's adapters to this rank's piece of it, so that no rank holds a whole stack of experts."""
    weight = weight.clone()
    for left, right, scale in adapters.factors(wrapper, weight, lambda factor: factor.full_tensor()):
        for box in boxes.held(weight.shard.layout):
            *stacked, rows, columns = box.index
            box.within(weight.piece).add_(left[*stacked, rows] @ right[*stacked, :, columns], alpha=scale)
    return weight
