"""Quantized files and configs. 4-bit codes stay as they are, and FP8 and MXFP4 are dequantized part by part."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tpcompile.ops.quantized import packed, stored_shape
from tpcompile.runtime.quantized import QuantizedLinear, require_none_trained

_DEQUANTIZED = ("fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors float-quantized")
#: What FP8 files hold for the activations, which are not quantized here.
_UNUSED = ("input_scale", "activation_scale", "input_scale_ub")
#: A tensor in a file, or one that is made of such. It has a `shape`, and gives parts by indexing or all by `read`.
Source = Any


def take_config(config: Any, wanted: Any) -> Any:
    """Remove the files' quantization from a model's config. Return the `BitsAndBytesConfig` to build with, if any."""
    import transformers

    found = None
    for given, is_stored in (wanted, False), (vars(config).pop("quantization_config", None), True):
        fields = given if isinstance(given, dict | None) else given.to_dict()
        if not fields:
            continue
        method = getattr(fields.get("quant_method"), "value", fields.get("quant_method", "bitsandbytes"))
        name = f"{method} {fields.get('format')}" if method == "compressed-tensors" else method
        if name == "bitsandbytes" and fields.get("load_in_4bit"):
            found = transformers.BitsAndBytesConfig.from_dict(fields)
        elif name not in _DEQUANTIZED or not (is_stored or fields.get("dequantize", getattr(given, "dequantize", 0))):
            raise ValueError(
                f"{'The model is' if is_stored else 'quantization_config asks for weights that are'} quantized with "
                f"{name}{' in 8 bits' * (name == 'bitsandbytes')}, which cannot be sharded. bitsandbytes' 4-bit "
                "formats can, and FP8 and MXFP4 files load dequantized."
            )
    return found


def with_4_bit_linears(model: Any, config: Any, dtype: torch.dtype) -> Any:
    """Have transformers replace the linears, as it does before it loads. They are on the meta device."""
    import bitsandbytes
    from transformers.quantizers import AutoHfQuantizer

    quantizer = AutoHfQuantizer.from_config(config, pre_quantized=False)
    quantizer.preprocess_model(model, dtype=dtype, device_map=None)
    for layer in model.modules():
        for parameter in layer.parameters() if isinstance(layer, bitsandbytes.nn.Linear4bit) else ():
            parameter.data = parameter.data.to(dtype)
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
    return model


def refuse_training(model: Any, names: list[str]) -> None:
    """Refuse a 4-bit linear in a module of one of these names, which is to be trained whole."""
    paths = [path for path, layer in model.named_modules() if hasattr(layer, "quant_storage")]
    require_none_trained([path for path in paths if any(f"{name}." in f"{path}." for name in names)])


def _spans(index: Any, shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(0, size) for size in shape) if index is ... else index


@dataclass(frozen=True)
class _Fp8:
    values: Source
    scales: Source
    #: How many indices of each dimension share a scale.
    block: tuple[int, ...]
    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> Tensor:
        scales = self.scales[...]
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        scales = scales.view([-(-size // block) for size, block in zip(self.shape, self.block, strict=True)])
        for dim, (span, block) in enumerate(zip(_spans(index, self.shape), self.block, strict=True)):
            scales = scales.index_select(dim, torch.arange(span.start, span.stop) // block)
        return scales.mul_(self.values[index].float())


def _fp8(values: Source, scales: Source, folder: Path) -> _Fp8:
    counts = (*scales.shape, *[1] * len(values.shape))[: len(values.shape)]
    fields = json.loads(file.read_bytes()) if (file := folder / "config.json").is_file() else {}
    usual = (1, *(fields.get("quantization_config", {}).get("weight_block_size") or (128, 128)))[-len(counts) :]
    block = []
    for size, count, named in zip(values.shape, counts, usual, strict=True):
        if -(-size // named) != count and size % count:
            raise ValueError(f"{scales.key} of shape {scales.shape} does not fit blocks of {values.shape}.")
        block.append(named if -(-size // named) == count else size // count)
    return _Fp8(values, scales, tuple(block), values.shape)


@dataclass(frozen=True)
class _Mxfp4:
    """A stack of experts as `[experts, in, out]`. Its files have `[experts, out, blocks, 16]`."""

    blocks: Source
    scales: Source
    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        experts, rows, columns = _spans(index, self.shape)
        values = torch.empty([span.stop - span.start for span in (experts, rows, columns)], dtype=torch.bfloat16)
        for expert, number in zip(values, range(experts.start, experts.stop), strict=True):
            own = (each[number : number + 1, columns] for each in (self.blocks, self.scales))
            expert.copy_(convert_moe_packed_tensors(*own)[0, rows])
        return values


@dataclass(frozen=True)
class _FourBits:
    codes: Source
    #: The tensors of bitsandbytes' `QuantState`, and its fields that are none.
    parts: Mapping[str, Source]
    fields: Mapping[str, Any]
    shape: tuple[int, ...]

    def with_state(self, device: torch.device) -> tuple[Tensor, Any]:
        from bitsandbytes.functional import QuantState

        state = QuantState.from_dict({name: part[...] for name, part in self.parts.items()}, device)
        return self.codes[...].to(device), state

    def __getitem__(self, index: Any) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(*self.with_state(torch.device("cpu")))[index]


def joined(stored: dict[str, Source], folder: Path) -> dict[str, Source]:
    """Return the files' tensors, with each quantized one and its scales as one source of the dense shape."""
    for key in list(stored):
        if key not in stored:
            continue
        stem, marker, _ = key.partition(".quant_state.bitsandbytes__")
        if marker and stem in stored:
            parts = {name[len(stem) + 1 :]: stored.pop(name) for name in list(stored) if name.startswith(f"{stem}.")}
            fields = json.loads(parts[key[len(stem) + 1 :]][...].numpy().tobytes())
            stored[stem] = _FourBits(stored[stem], parts, fields, tuple(fields["shape"]))
        elif (stem := key.removesuffix("_blocks")) != key and f"{stem}_scales" in stored:
            experts, columns, blocks, width = stored[key].shape
            stored[stem] = _Mxfp4(stored.pop(key), stored.pop(f"{stem}_scales"), (experts, 2 * blocks * width, columns))
        elif getattr(stored[key], "dtype", "").startswith("F8_E"):
            for scales in stored.keys() & [f"{key}_scale_inv", f"{key}_scale"]:
                stored[key] = _fp8(stored[key], stored.pop(scales), folder)
            for name in _UNUSED:
                stored.pop(f"{key.rpartition('.')[0]}.{name}", None)
    return stored


@dataclass(frozen=True)
class _Made:
    read: Callable[[], Tensor]
    shape: tuple[int, ...]


def for_layer(layer: QuantizedLinear, source: Source, key: str) -> Source:
    """Return the source of a quantized layer's bytes. One of another shape stays as it is, to be reported."""
    sizes, is_coded = (layer.out_features, layer.in_features), isinstance(source, _FourBits)
    if source.shape != (sizes[::-1] if layer.is_transposed and not is_coded else sizes):
        return source
    wanted = layer.quant_type, layer.blocksize
    if (kind := (source.fields["quant_type"], source.fields["blocksize"]) if is_coded else wanted) != wanted:
        raise ValueError(
            f"{key} is stored as {kind[0]} in blocks of {kind[1]}, but the model has {layer.quant_type} in blocks of "
            f"{layer.blocksize}. Weights are never quantized twice."
        )

    def read() -> Tensor:
        if is_coded:
            return packed(*source.with_state(layer.weight.device))
        dense = source.read() if hasattr(source, "read") else source[...]
        return layer.quantize(dense.T if layer.is_transposed else dense)

    return _Made(read, stored_shape(*sizes, layer.blocksize))
