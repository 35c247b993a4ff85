"""What loading needs from transformers, PEFT and the hub. They are imported only for their own models."""

import contextlib
import copy
import functools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tpcompile.checkpoint import quantized


def is_peft(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


def is_transformers(model: nn.Module) -> bool:
    return hasattr(type(model), "base_model_prefix")


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_peft(model) else model


def download(name: str, **options: Any) -> Path:
    """Return the local path of a hub model's safetensors file or index."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    hf_hub_download = functools.partial(huggingface_hub.hf_hub_download, **options)
    try:
        with contextlib.suppress(EntryNotFoundError):
            return Path(hf_hub_download(name, "model.safetensors"))
        index = Path(hf_hub_download(name, "model.safetensors.index.json"))
        for file in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
            hf_hub_download(name, file)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name} is neither a path nor a hub model with safetensors weights: {reason}"
        ) from error
    return index


def config_of(name: str | os.PathLike[str], **options: Any) -> Any:
    import transformers

    try:
        return transformers.AutoConfig.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"No model config can be read from {name}: {reason}") from error


def from_config(
    config: Any, dtype: torch.dtype | None, model_class: Any = None, quantization: Any = None, **options: Any
) -> Any:
    """Build a model with fresh weights. Its linears are 4-bit ones if `quantization` or the config asks for that."""
    import transformers

    quantization = quantized.take_config(config, quantization)
    if model_class is None:
        named = [getattr(transformers, each, None) for each in config.architectures or ()]
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and getattr(config, "is_decoder", True)
        generates = is_causal and not config.is_encoder_decoder
        model_class = next(
            filter(None, named), transformers.AutoModelForCausalLM if generates else transformers.AutoModel
        )
    if hasattr(model_class, "_from_config"):
        options.pop("trust_remote_code", None)
    build, dtype = getattr(model_class, "_from_config", None) or model_class.from_config, dtype or config.dtype
    model = build(config, dtype=dtype or torch.float32, **options)
    return model if quantization is None else quantized.with_4_bit_linears(model, quantization, dtype or torch.float32)


def with_adapters(model: Any, lora: Any) -> Any:
    import peft

    lora = peft.LoraConfig(r=lora, target_modules="all-linear") if isinstance(lora, int) else lora
    classifies = "CLS" in str(getattr(lora, "task_type", ""))  # for which PEFT trains the head
    quantized.refuse_training(model, [*(getattr(lora, "modules_to_save", None) or ()), *["classifier"] * classifies])
    return peft.get_peft_model(model, lora, low_cpu_mem_usage=next(model.parameters()).is_meta)


def read_generation_config(model: Any, name: str | os.PathLike[str], **options: Any) -> None:
    import transformers

    if model.can_generate():
        with contextlib.suppress(OSError):  # it has none of its own
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **options)


@dataclass(frozen=True)
class Converted:
    """A tensor that transformers puts together from several in the files, such as a layer's stacked experts."""

    model: Any
    converter: Any
    first_key: str
    parts: list[tuple[str, str, Any]]
    key: str = ""
    shape: tuple[int, ...] = ()

    def results(self, read: Any) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, stored in self.parts:
            converter.add_tensor(self.first_key, key, pattern, lambda stored=stored: read(stored))
        results = converter.convert(self.first_key, model=self.model, config=self.model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    def read(self) -> Tensor:
        return self.results(lambda stored: stored[...])[self.key]

    def experts(self) -> "list[Converted]":
        """Return each index of the first dimension as a stack of one, if it is made of tensors of its own."""
        by_pattern: dict[str, list[Any]] = {}
        for part in self.parts:
            by_pattern.setdefault(part[1], []).append(part)
        if len(self.shape) < 2 or {len(parts) for parts in by_pattern.values()} != {self.shape[0]}:
            return []
        each = [replace(self, parts=list(parts)) for parts in zip(*by_pattern.values(), strict=True)]
        blank = each[0].results(lambda stored: torch.empty(stored.shape, device="meta"))[self.key]
        return each if blank.shape == (1, *self.shape[1:]) else []


def match_keys(model: Any, stored: Mapping[str, Any]) -> tuple[dict[str, Any], list[str], set[str]]:
    """Return the stored tensor for each key that has one, the stored keys left over, and the keys that need none."""
    keys, base = list(model.state_dict()), base_of(model)
    if stored.keys() == set(keys):
        return dict(stored), [], set()
    plain = {key: plain_key(key) if is_peft(model) else key for key in keys}
    optional = {key for key in keys if is_peft(model) and ".lora_" in key}
    if optional:
        for config in model.peft_config.values():
            if config.init_lora_weights is not True:
                raise ValueError(
                    f"init_lora_weights={config.init_lora_weights!r} needs dense weights. Load the model first."
                )
    wanted = dict.fromkeys(plain.values(), True)
    renamed = _renamed(base, stored, wanted) if is_transformers(base) else dict(stored)
    extra = [key for key in renamed if key not in wanted]
    if extra and is_transformers(base):
        extra = _not_ignorable(base, extra)
    return {key: renamed[name] for key, name in plain.items() if name in renamed}, extra, optional


def plain_key(key: str) -> str:
    """Return a PEFT model's key, as the model without adapters has it."""
    wrappers = r"base_layer|original_module|token_adapter|modules_to_save\.[^.]+"
    return re.sub(rf"^base_model\.model\.|(?<=\.)({wrappers})\.", "", key)


def _renamed(model: Any, stored: Mapping[str, Any], wanted: dict[str, bool]) -> dict[str, Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamed = {}
    assembled: dict[str, Converted] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if pattern is None:
            renamed[name] = stored[key]
        else:
            converter = next(each for each in converters if pattern in each.source_patterns)
            assembled.setdefault(name, Converted(model, converter, name, [])).parts.append((key, pattern, stored[key]))
    for each in assembled.values():
        for key, blank in each.results(lambda stored: torch.empty(stored.shape, device="meta")).items():
            renamed[key] = Converted(model, each.converter, each.first_key, each.parts, key, tuple(blank.shape))
    return renamed


def _not_ignorable(model: Any, extra: list[str]) -> list[str]:
    """Return the extra keys but for old buffers and pretraining heads, which published files often hold."""
    import transformers

    report = SimpleNamespace(missing_keys=set(), unexpected_keys=set(extra))
    model._adjust_missing_and_unexpected_keys(report)
    left = [key for key in extra if key in report.unexpected_keys]
    if left and type(model.config) in transformers.MODEL_FOR_PRETRAINING_MAPPING:
        with torch.device("meta"):
            pretraining = transformers.AutoModelForPreTraining.from_config(copy.deepcopy(model.config))
        known = set(pretraining.state_dict())
        left = [key for key in left if not {key, f"{model.base_model_prefix}.{key}"} & known]
    return left
