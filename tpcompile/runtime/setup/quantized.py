"""bitsandbytes' 4-bit linears and stacks of experts, whose weights are plain bytes, and sharded like any other."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpcompile.compat.modules import tensor_tables
from tpcompile.ops import quantized

#: bitsandbytes' default, which transformers gives to the linears too.
STACK_BLOCK = 64


class Quantized:
    """What has a frozen `weight` of codes and scales, as `ops.quantized` packs them. Its shape says in which form."""

    weight: Any
    quant_type: str
    blocksize: int
    compress_statistics: bool
    #: Those of the weight that was quantized.
    dense_shape: tuple[int, ...]
    dense_dtype: torch.dtype

    @property
    def is_transposed(self) -> bool:
        """Whether the model's files hold a linear's weight as `[in, out]`, as GPT-2's do."""
        return not issubclass(getattr(self, "source_cls", nn.Linear), nn.Linear)

    def stored_shape(self, small_scales: bool) -> tuple[int, ...]:
        return quantized.stored_shape(self.dense_shape, self.blocksize, small_scales)

    def dequantize(self, dtype: torch.dtype | None = None, stored: Tensor | None = None) -> Tensor:
        """Return the dense weight, which outside a graph is a collective. `stored` may be one expert's bytes."""
        stored = self.weight if stored is None else stored
        shape = (*stored.shape[:-3], *self.dense_shape[-2:])
        row_blocks = 0 if stored.shape[-3:] == self.stored_shape(False)[-3:] else shape[-1] // self.blocksize
        values = quantized.dequantize(stored, self.quant_type, self.blocksize, dtype or self.dense_dtype, row_blocks)
        if values.numel() != math.prod(shape):  # the last block is not full
            values = values.reshape(-1)[: math.prod(shape)]
        return values.reshape(shape)

    def codes_of(self, matrix: Tensor, compress_statistics: bool) -> tuple[Tensor, Any]:
        """Return bitsandbytes' codes and `QuantState` for a dense matrix."""
        from bitsandbytes.functional import quantize_4bit

        options: dict[str, Any] = {"blocksize": self.blocksize, "quant_type": self.quant_type}
        matrix = matrix.to(self.weight.device, self.dense_dtype).contiguous()
        return quantize_4bit(matrix, compress_statistics=compress_statistics, **options)


class QuantizedLinear(Quantized, nn.Linear):
    """A `Linear4bit` after `parallelize`."""

    compute_dtype: torch.dtype | None

    @property
    def W_q(self) -> Tensor:
        """PEFT calls `dequantize` of a layer that has this, as for DoRA's norms."""
        return self.weight

    def quantize(self, dense: Tensor) -> Tensor:
        """Return the bytes for a dense weight, as bitsandbytes would quantize it for this layer."""
        return quantized.packed(*self.codes_of(dense, self.compress_statistics))

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.compute_dtype or x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return F.linear(x.to(dtype), self.dequantize(dtype), bias).to(x.dtype)


class QuantizedStack(Quantized):
    """A module's bare parameter `[experts, rows, columns]`, with the values of bitsandbytes' `replace_parameter_4bit`.

    The parameter keeps its key, and holds the bytes. The module's attribute of that name gives the dense values.
    """

    def __init__(self, module: Any, name: str, config: Any) -> None:
        """Make the module read its parameter as bytes. The caller then puts those in its place."""
        self.module, self.name = module, name
        self.quant_type, self.compress_statistics = config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant
        self.blocksize, self.dense_shape, self.dense_dtype = STACK_BLOCK, tuple(self.weight.shape), self.weight.dtype
        module.__class__ = _dequantizing(module.__class__, name)
        vars(module).setdefault("quantized_stacks", {})[name] = self

    @property
    def weight(self) -> Any:
        return tensor_tables(self.module)[0][self.name]

    def quantize(self, experts: Iterable[Tensor], count: int) -> Tensor:
        """Return the bytes for `count` dense experts, one of which is held at a time. Double quantization needs all."""
        from bitsandbytes.functional import QuantState, quantize_blockwise

        size, device = math.prod(self.dense_shape[1:]), self.weight.device
        codes = torch.empty(count, size // 2, dtype=torch.uint8, device=device)
        scales = torch.empty(count, size // self.blocksize, dtype=torch.float32, device=device)
        for number, expert in enumerate(experts):
            own, state = self.codes_of(expert, compress_statistics=False)
            codes[number], scales[number] = own.view(-1), state.absmax
        scales, offset, second = scales.view(-1), None, None
        if self.compress_statistics:
            offset = scales.mean()
            scales, second = quantize_blockwise(scales - offset, blocksize=quantized.GROUP)
        shape = count, *self.dense_shape[1:]
        return quantized.packed(
            codes, QuantState(scales, shape, blocksize=self.blocksize, offset=offset, state2=second)
        )


@functools.cache
def _dequantizing(kind: type, name: str) -> type:
    """Return a subclass in which this attribute gives a 4-bit stack's values.

    A dense tensor in the parameter's place is given as it is, such as the stack with its adapters added.
    """

    def values(module: Any) -> Tensor:
        stored = tensor_tables(module)[0][name]
        return module.quantized_stacks[name].dequantize(stored=stored) if stored.dtype == torch.uint8 else stored

    return type(kind.__name__, (kind,), {name: property(values), "__module__": kind.__module__})


def layers_of(model: nn.Module) -> dict[str, Quantized]:
    """Return the linears and the stacks that are in 4 bits, by their weights' keys."""
    found: dict[str, Quantized] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        own = {"weight": module} if isinstance(module, QuantizedLinear) else vars(module).get("quantized_stacks", {})
        found |= {f"{path}.{name}".lstrip("."): layer for name, layer in own.items() if layer.weight.itemsize == 1}
    return found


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
        layer.dense_shape = layer.out_features, layer.in_features
        shape = layer.stored_shape(quantized.has_small_scales(state) if state else layer.compress_statistics)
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
