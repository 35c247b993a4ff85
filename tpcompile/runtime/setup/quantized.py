"""bitsandbytes' 4-bit linears, as layers whose weight is plain bytes. Those are sharded like any other weight."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpcompile.ops import quantized


class QuantizedLinear(nn.Linear):
    """A `Linear4bit` after `parallelize`. Its frozen `weight` holds codes and scales, as `ops.quantized` packs them."""

    quant_type: str
    blocksize: int
    compress_statistics: bool
    compute_dtype: torch.dtype | None
    #: That of the weight that was quantized.
    dense_dtype: torch.dtype

    @property
    def W_q(self) -> Tensor:
        """PEFT calls `dequantize` of a layer that has this, as for DoRA's norms."""
        return self.weight

    def dequantize(self, dtype: torch.dtype | None = None, stored: Tensor | None = None) -> Tensor:
        """Return the dense weight. Outside a graph that is a collective."""
        stored = self.weight if stored is None else stored
        values = quantized.dequantize(stored, self.quant_type, self.blocksize, dtype or self.dense_dtype)
        if values.numel() != self.out_features * self.in_features:  # the last block is not full
            values = values.reshape(-1)[: self.out_features * self.in_features]
        return values.reshape(self.out_features, self.in_features)

    def quantize(self, dense: Tensor) -> Tensor:
        """Return the bytes for a dense weight, as bitsandbytes would quantize it for this layer."""
        from bitsandbytes.functional import quantize_4bit

        options = {name: getattr(self, name) for name in ("blocksize", "compress_statistics", "quant_type")}
        return quantized.packed(*quantize_4bit(dense.to(self.weight.device, self.dense_dtype).contiguous(), **options))

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.compute_dtype or x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return F.linear(x.to(dtype), self.dequantize(dtype), bias).to(x.dtype)

    @property
    def is_transposed(self) -> bool:
        """Whether the model's files hold the weight as `[in, out]`, as GPT-2's do."""
        return not issubclass(getattr(self, "source_cls", nn.Linear), nn.Linear)


def layers_of(model: nn.Module) -> dict[str, QuantizedLinear]:
    """Return the quantized layers, by their weights' keys."""
    named = model.named_modules(remove_duplicate=False)
    return {f"{path}.weight".lstrip("."): module for path, module in named if isinstance(module, QuantizedLinear)}


@contextlib.contextmanager
def standing_in(model: Any) -> Iterator[dict[QuantizedLinear, Any]]:
    """Turn each 4-bit linear into ours, with a meta weight. Those that are left in the dict turn back at the end."""
    library = sys.modules.get("bitsandbytes")
    modules = model.named_modules() if library and isinstance(model, nn.Module) else ()
    before: dict[Any, Any] = {}
    layers = {each: path for path, each in modules if library and isinstance(each, library.nn.Linear4bit)}
    require_none_trained([path for layer, path in layers.items() if layer.weight.requires_grad])
    for layer in layers:
        layer.state_dict()  # which undoes the packing that the library has for inference on a CPU
        weight, state = layer.weight, layer.weight.quant_state or layer.quant_state
        before[layer] = type(layer), vars(layer).copy(), weight
        layer.__class__, layer.quant_state = QuantizedLinear, None
        layer.quant_type, layer.blocksize = (state or weight).quant_type, (state or weight).blocksize
        layer.compress_statistics, layer.dense_dtype = weight.compress_statistics, (state or weight).dtype
        shape = quantized.stored_shape(layer.out_features, layer.in_features, layer.blocksize)
        layer.weight = nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), False)
    try:
        yield before
    finally:
        for layer, earlier in before.items():
            layer.__class__, layer.__dict__, layer.weight = earlier


def stored_form(layer: QuantizedLinear, before: Any) -> Tensor | None:
    """Return the bytes of the weight that the layer had, if that had values. Its codes stay as they are."""
    _, attributes, weight = before
    if weight.is_meta:
        return None
    state = weight.quant_state or attributes["quant_state"]
    return quantized.packed(weight.data, state) if state else layer.quantize(weight.data)


def require_none_trained(paths: list[str]) -> None:
    if paths:
        raise ValueError(f"{paths[0]} is in 4 bits, and so cannot train. Name it in llm_int8_skip_modules.")
