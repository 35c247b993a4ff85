"""Quantized files and configs. 4-bit codes stay as they are, and FP8 and MXFP4 are dequantized part by part."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tpcompile.checkpoint import float8, lazy
from tpcompile.checkpoint.lazy import Index, Lazy
from tpcompile.compat.modules import experts_of, tensor_tables
from tpcompile.ops.quantized import fits_bricks, packed
from tpcompile.runtime.call.model import runtime_of
from tpcompile.runtime.setup.planning import plan_of
from tpcompile.runtime.setup.quantized import STACK_BLOCK, Quantized, QuantizedStack, layers_of, require_none_trained
from tpcompile.runtime.setup.sharding import in_place_of, replace_parameters, shard_parameters

#: The kinds of 4 bits, without and with double quantization.
NAMES = ("nf4", "fp4", "nf4-double", "fp4-double")
_DEQUANTIZED = (
    "fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors float-quantized", "compressed-tensors naive-quantized",
)  # fmt: skip
#: What FP8 files hold for the activations and the KV cache, which are not quantized here.
_UNUSED = re.compile(r"(^|[._])((input|activation|output|q|k|v|kv|prob)_(scale|zero_point)(_ub)?|qscale_act)$")


def _described(config: Any) -> tuple[dict[str, Any], Any]:
    """Return a `quantization_config`'s fields, and its method."""
    fields = (config if isinstance(config, dict | None) else config.to_dict()) or {}
    return fields, getattr(fields.get("quant_method"), "value", fields.get("quant_method", "bitsandbytes"))


def _in_4_bits(config: Any) -> Any:
    """Return a `quantization_config` as a `BitsAndBytesConfig`, if it is one of 4 bits."""
    import transformers

    fields, method = _described(config)
    is_ours = method == "bitsandbytes" and fields.get("load_in_4bit")
    return transformers.BitsAndBytesConfig.from_dict(fields) if is_ours else None


def take_config(config: Any, wanted: Any) -> Any:
    """Remove the files' quantization from a model's config. Return the `BitsAndBytesConfig` to build with, if any."""
    found = None
    stored = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
    for given, is_stored in (wanted, False), (stored[0] or stored[1], True):
        fields, method = _described(given)
        if not fields:
            continue
        name = f"{method} {fields.get('format')}" if method == "compressed-tensors" else method
        if in_4_bits := _in_4_bits(fields):
            found = in_4_bits
        elif name not in _DEQUANTIZED or not (is_stored or fields.get("dequantize", getattr(given, "dequantize", 0))):
            raise ValueError(
                f"{'The model is' if is_stored else 'quantization_config asks for weights that are'} quantized with "
                f"{name}{' in 8 bits' * (name == 'bitsandbytes')}, which cannot be sharded. bitsandbytes' 4-bit "
                "formats can, and FP8 and MXFP4 files load dequantized."
            )
    return found


def with_4_bit_linears(model: Any, config: Any, dtype: torch.dtype, dense: Collection[str] = ()) -> Any:
    """Have transformers replace the linears, as it does before it loads, but for those named in `dense`.

    The new ones are on the meta device.
    """
    import bitsandbytes
    from transformers.quantizers import AutoHfQuantizer

    kept = {path: model.get_submodule(path) for path in dense}
    quantizer = AutoHfQuantizer.from_config(config, pre_quantized=False)
    quantizer.preprocess_model(model, dtype=dtype, device_map=None)
    for path, layer in kept.items():
        model.set_submodule(path, layer)
    for layer in model.modules():
        for parameter in layer.parameters() if isinstance(layer, bitsandbytes.nn.Linear4bit) else ():
            parameter.data = parameter.data.to(dtype)
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
    return model


def config_named(name: str | None, compute_dtype: torch.dtype | None) -> Any:
    """Return the `BitsAndBytesConfig` for one of `NAMES`, as a command line gives it."""
    if name is None:
        return None
    import transformers

    kind, _, double = name.partition("-")
    options = {"quant_type": kind, "use_double_quant": bool(double), "compute_dtype": compute_dtype}
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{key}": options[key] for key in options})


def quantize_stacks(model: nn.Module, wanted: Any, plain_key: Callable[[str], str] = str, frozen: bool = False) -> None:
    """Put the stacks of experts into 4 bits, if the `quantization_config` asks for that. No lazy stack is read.

    `plain_key` takes PEFT's wrappers out of a key. With `frozen`, stacks that are to be trained stay dense.
    """
    if (config := _in_4_bits(wanted)) is None:
        return
    from transformers.quantizers.quantizers_utils import should_convert_module

    holders, skipped = experts_of(model), config.llm_int8_skip_modules
    for key, dense in list(model.named_parameters()):
        path, _, name = key.rpartition(".")
        if dense.ndim != 3 or (module := model.get_submodule(path)) not in holders or (frozen and dense.requires_grad):
            continue
        is_skipped = not all(should_convert_module(plain_key(each).rstrip("."), skipped) for each in (key, f"{path}."))
        if is_skipped or math.prod(dense.shape[1:]) % STACK_BLOCK:  # a block would run on into the next expert
            continue
        stored = _for_stack(QuantizedStack(module, name, config), dense.detach())
        if isinstance(dense, Lazy):
            values: Tensor = lazy.weight(stored)
        else:
            values = torch.empty(stored.shape, dtype=torch.uint8, device="meta") if dense.is_meta else stored.whole()
        tensor_tables(module)[0][name] = nn.Parameter(values, False)


def staying_dense(model: nn.Module, sources: Mapping[str, Tensor]) -> list[str]:
    """Return the layers that are not to be quantized: new ones, and those that a 4-bit file keeps dense."""
    coded = {key for key, source in sources.items() if _codes_of(source)}
    weights = (key for key, _ in model.named_parameters(remove_duplicate=False) if key.endswith(".weight"))
    return [key.removesuffix(".weight") for key in weights if key not in (coded or sources)]


def refuse_training(model: Any, names: list[str]) -> None:
    """Refuse a 4-bit linear in a module of one of these names, which is to be trained whole."""
    paths = [path for path, layer in model.named_modules() if hasattr(layer, "quant_storage")]
    require_none_trained([path for path in paths if any(f"{name}." in f"{path}." for name in names)])


def is_unused(key: str) -> bool:
    return bool(_UNUSED.search(key))


def is_needed_scale(key: str, state: Collection[str]) -> bool:
    """Whether a stored tensor that was not loaded may be one without which a quantized weight has wrong values."""
    path, _, name = key.rpartition(".")
    is_beside_a_weight = any(each.startswith(f"{path.partition('.experts.')[0]}.") for each in state)
    return bool(re.search("scale|zero", name)) and not is_unused(key) and is_beside_a_weight


def _mxfp4(blocks: Lazy, scales: Lazy) -> Lazy:
    """Return a stack of experts as `[experts, in, out]`. Its files have `[experts, out, blocks, 16]`."""

    def read(index: Index) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        experts, rows, columns = index
        values = torch.empty([span.stop - span.start for span in index], dtype=torch.bfloat16)
        for expert, number in zip(values, range(experts.start, experts.stop), strict=True):
            own = (lazy.real(each[number : number + 1, columns]) for each in (blocks, scales))
            expert.copy_(convert_moe_packed_tensors(*own)[0, rows])
        return values

    count, outputs, parts, width = blocks.shape
    return Lazy((count, 2 * parts * width, outputs), torch.bfloat16, read)


@dataclass(frozen=True)
class _Codes:
    """A weight in bitsandbytes' 4 bits."""

    codes: Lazy
    #: The tensors of bitsandbytes' `QuantState`, and its fields that are none.
    parts: Mapping[str, Lazy]
    fields: Mapping[str, Any]

    def with_state(self, device: torch.device) -> tuple[Tensor, Any]:
        from bitsandbytes.functional import QuantState

        return self.codes.whole().to(device), QuantState.from_dict(lazy.real(dict(self.parts)), device)

    def has_small_scales(self) -> bool:
        """Tell that without reading the scales."""
        if "nested_quant_map" not in self.parts:
            return False
        return fits_bricks(self.fields["nested_blocksize"], self.parts["nested_quant_map"].whole())

    def dense(self, is_transposed: bool) -> Lazy:
        def read(index: Index) -> Tensor:
            from bitsandbytes.functional import dequantize_4bit

            values = dequantize_4bit(*self.with_state(torch.device("cpu")))
            return (values.T if is_transposed else values)[index]

        shape = self.fields["shape"][:: -1 if is_transposed else 1]
        return Lazy(shape, getattr(torch, self.fields["dtype"]), read, in_parts=False, origin=self)


def _codes_of(source: Tensor) -> _Codes | None:
    origin = source.origin if isinstance(source, Lazy) and source.settled() is source else None
    return origin if isinstance(origin, _Codes) else None


def _transposed_keys(model: nn.Module) -> list[str]:
    """Return the weights that the model has as `[in, out]`, as GPT-2 does. Their 4-bit codes are `[out, in]`."""
    layers = model.named_modules()
    paths = [path for path, each in layers if type(each).__name__ == "Conv1D" or getattr(each, "is_transposed", False)]
    return [f".{path.replace('.base_layer', '')}.weight" for path in paths]


def joined(stored: dict[str, Lazy], folder: Path, model: nn.Module) -> dict[str, Lazy]:
    """Return the files' tensors, with each quantized one and its scales as one tensor of the dense values."""
    fields = json.loads(file.read_bytes()) if (file := folder / "config.json").is_file() else {}
    block = tuple((fields.get("quantization_config") or {}).get("weight_block_size") or (128, 128))
    transposed = _transposed_keys(model)
    for key in list(stored):
        if key not in stored:
            continue
        stem, marker, _ = key.partition(".quant_state.bitsandbytes__")
        if marker and stem in stored:
            parts = {name[len(stem) + 1 :]: stored.pop(name) for name in list(stored) if name.startswith(f"{stem}.")}
            codes = _Codes(stored[stem], parts, json.loads(parts[key[len(stem) + 1 :]].whole().numpy().tobytes()))
            stored[stem] = codes.dense(any(own.endswith(f".{stem}") or stem.endswith(own) for own in transposed))
        elif (stem := key.removesuffix("_blocks")) != key and f"{stem}_scales" in stored:
            stored[stem] = _mxfp4(stored.pop(key), stored.pop(f"{stem}_scales"))
        elif stored[key].is_floating_point() and stored[key].itemsize == 1:
            layer = key.removesuffix(".weight")
            for name in stored.keys() & [
                f"{key}_scale_inv",
                f"{key}_scale",
                f"{layer}.scale",
                f"{layer}.qscale_weight",
            ]:
                stored[key] = float8.weight_of(stored[key], stored.pop(name), name, block)
    return stored


def dense_blank(layer: Quantized) -> Tensor:
    """Return a meta tensor like the weight that the layer had before it was quantized."""
    return torch.empty(layer.dense_shape[:: -1 if layer.is_transposed else 1], dtype=layer.dense_dtype, device="meta")


def for_layer(layer: Any, source: Tensor, key: str) -> Lazy:
    """Return a quantized layer's bytes for a dense weight. The codes and scales of a 4-bit file stay as they are."""
    if isinstance(layer, QuantizedStack):
        return _for_stack(layer, source)
    codes, wanted = _codes_of(source), (layer.quant_type, layer.blocksize)
    if codes and (kind := (codes.fields["quant_type"], codes.fields["blocksize"])) != wanted:
        raise ValueError(
            f"{key} is stored as {kind[0]} in blocks of {kind[1]}, but the model has {layer.quant_type} in blocks of "
            f"{layer.blocksize}. Weights are never quantized twice."
        )

    def read(index: Index) -> Tensor:
        if codes:
            return packed(*codes.with_state(layer.weight.device))[index]
        return layer.quantize(lazy.real(source.T if layer.is_transposed else source))[index]

    small_scales = codes.has_small_scales() if codes else layer.compress_statistics
    return Lazy(layer.stored_shape(small_scales), torch.uint8, read, False)


def _for_stack(stack: QuantizedStack, source: Tensor) -> Lazy:
    """Quantize expert by expert. Double quantization's offset is a mean over all, so then a rank reads them all."""

    def read(index: Index) -> Tensor:
        numbers = range(len(source)) if stack.compress_statistics else range(index[0].start, index[0].stop)
        stored = stack.quantize((lazy.real(source[number]) for number in numbers), len(numbers))
        return stored[index[0].start - numbers.start : index[0].stop - numbers.start, *index[1:]]

    return Lazy(stack.stored_shape(stack.compress_statistics), torch.uint8, read, not stack.compress_statistics)


def other_forms(model: nn.Module, stored: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Return a meta tensor for each 4-bit weight whose stored shape is that of another of its forms.

    Those are wide and small scales and, for a stack, dense values.
    """
    blanks = {}
    for key, layer in layers_of(model).items():
        if stored.get(key) in {layer.stored_shape(False), layer.stored_shape(True)} - {layer.weight.shape}:
            blanks[key] = torch.empty(stored[key], dtype=torch.uint8, device="meta")
        elif isinstance(layer, QuantizedStack) and stored.get(key) == layer.dense_shape:
            blanks[key] = dense_blank(layer)
    return blanks


def take_forms(model: nn.Module, blanks: Mapping[str, Tensor]) -> None:
    """Shard these meta tensors in place of a parallelized model's weights. The next graph plans them. A collective."""
    if not blanks:
        return
    plan, runtime, layers = plan_of(model, "load"), runtime_of(model), layers_of(model)
    if runtime is not None:
        runtime.forget_graphs()
    weights = {layers[key].weight: blank for key, blank in blanks.items()}
    for weight in weights:
        plan.decisions.pop(weight.shard.name, None)
    replace_parameters(model, {weight: in_place_of(weight, blank, ["shard"]) for weight, blank in weights.items()})
    shard_parameters(model, plan)
