"""The insides of transformers' `generate`, and of its KV caches."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat.dynamo import as_if_compiling, mark_dynamic

#: The method that runs the prompt, and the one that asks the default process group whether to go on.
PREFILL, VOTE = "_prefill", "_has_unfinished_sequences"
#: The names under which a model takes its cache.
_CACHES = ("cache", "past_key_values", "cache_params")


def cache_name(inputs: Mapping[str, Any]) -> str | None:
    return next((name for name in _CACHES if inputs.get(name) is not None), None)


def layers_of(inputs: Mapping[str, Any]) -> list[Any]:
    """Return the layers of the decoder's own cache that hold keys and values."""
    cache = inputs.get(cache_name(inputs) or "")
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return [layer for layer in layers if isinstance(getattr(layer, "keys", None), Tensor)]


def would_use_cuda_graphs(model: Any, inputs: dict[str, Any], config: Any) -> bool:
    """Whether transformers would compile this model's steps, in a mode of Inductor that records them."""
    mode = getattr(config.compile_config, "mode", "reduce-overhead")
    records = mode in ("reduce-overhead", "max-autotune") and model.device.type == "cuda"
    return records and bool(model._valid_auto_compile_criteria(inputs, config))


def dynamic_twin(model: Any, cache: Any) -> Any:
    """Return a dynamic cache that can take the prompt for this one, if it is static, plain and empty."""
    caches: Any = sys.modules["transformers.cache_utils"]
    if type(cache) is not caches.StaticCache or cache.offloading or cache.get_seq_length():
        return None
    twin = caches.DynamicCache(config=model.config.get_text_config(decoder=True))
    kinds = [(caches.StaticLayer, caches.DynamicLayer)] * len(cache.layers)
    return twin if [tuple(map(type, pair)) for pair in zip(cache.layers, twin.layers, strict=False)] == kinds else None


def fill(layer: Any, keys: Tensor, values: Tensor) -> None:
    """Give an empty static layer new tensors, which start with these."""
    layer.keys, layer.values, layer.is_initialized = None, None, False
    with as_if_compiling():  # or it would mark them as static, and each length of a cache would be compiled anew
        layer.update(keys, values)


def mark_what_grows(inputs: Mapping[str, Any]) -> None:
    """Have Dynamo compile a step for any length of the cache at once, and not first for the present one."""
    layers = layers_of(inputs)
    for tensor in (each for layer in layers if not layer.is_compileable for each in (layer.keys, layer.values)):
        if tensor.ndim > 2:
            mark_dynamic(tensor, tensor.ndim - 2)
    names = ["attention_mask", "decoder_attention_mask"][bool(inputs.get("encoder_outputs")) :]
    for name in names if cache_name(inputs) else (*names, "input_ids", "position_ids"):
        if isinstance(tensor := inputs.get(name), Tensor) and tensor.ndim == 2:
            mark_dynamic(tensor, 1)


@contextlib.contextmanager
def counts_are_dynamic() -> Iterator[None]:
    """Do the same for the Python integers in which the caches of sliding windows count their tokens."""
    config: Any = torch.compiler.config
    with config.patch(dynamic_sources=rf"{config.dynamic_sources},.*\.cumulative_length(_int)?$"):
        yield
