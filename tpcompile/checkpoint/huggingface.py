"""What loading needs from transformers, PEFT and the hub. They are imported only for their own models."""

import contextlib
import copy
import functools
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tpcompile.checkpoint import quantized
from tpcompile.compat import saved_models


def is_peft(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


def has_adapters(model: nn.Module) -> bool:
    return is_peft(model) or saved_models.has_own_adapters(model)


def active_adapters(model: Any) -> list[str]:
    return model.active_adapters if is_peft(model) else model.active_adapters()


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


def config_of(name: str | os.PathLike[str], model_class: Any = None, **options: Any) -> Any:
    """Read a model's config as `model_class` would. An adapter's folder stands for its base, unless it has its own."""
    import transformers
    from transformers.utils import find_adapter_config_file

    try:
        hub = {key: value for key, value in options.items() if key != "trust_remote_code"}
        if not Path(name, "config.json").exists() and (adapter := find_adapter_config_file(str(name), **hub)):
            name = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"]
            options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
        return (getattr(model_class, "config_class", None) or transformers.AutoConfig).from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"No model config can be read from {name}: {reason}") from error


def class_for(config: Any) -> Any:
    """Return the model class that a config names, or else the auto class that suits it."""
    import transformers

    names, own_code = (
        config.architectures or (),
        getattr(config, "auto_map", {}) if type(config).__module__.startswith("transformers_modules") else {},
    )
    autos = [auto for auto, path in own_code.items() if str(path).rpartition(".")[2] in names]
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and getattr(config, "is_decoder", True)
    generates = is_causal and not config.is_encoder_decoder
    known = (getattr(transformers, name, None) for name in (*autos, *names))
    return next(filter(None, known), transformers.AutoModelForCausalLM if generates else transformers.AutoModel)


def from_config(config: Any, dtype: torch.dtype | None, quantization: Any = None) -> Any:
    """Build a model with fresh weights. Its linears are in 4 bits if `quantization` or the config asks for that.

    Its stacks of experts are if `quantization` does.
    """
    in_4_bits, kind = quantized.take_config(config, quantization), class_for(config)
    build, dtype = getattr(kind, "_from_config", None) or kind.from_config, dtype or config.dtype or torch.float32
    model = build(config, dtype=dtype)
    quantized.quantize_stacks(model, quantization)
    return model if in_4_bits is None else quantized.with_4_bit_linears(model, in_4_bits, dtype)


def with_adapters(model: Any, lora: Any) -> Any:
    import peft

    lora = peft.LoraConfig(r=lora, target_modules="all-linear") if isinstance(lora, int) else lora
    classifies = "CLS" in str(getattr(lora, "task_type", ""))  # for which PEFT trains the head
    quantized.refuse_training(model, [*(getattr(lora, "modules_to_save", None) or ()), *["classifier"] * classifies])
    return peft.get_peft_model(model, lora, low_cpu_mem_usage=any(each.is_meta for each in model.parameters()))


def require_plain_start(configs: Iterable[Any]) -> None:
    """Refuse adapters that are to start from the base's weights, or from anything but PEFT's default."""
    for config in configs:
        if (start := getattr(config, "init_lora_weights", True)) is not True:
            raise ValueError(f"init_lora_weights={start!r} needs dense weights. Load the model first.")


def plain_key(key: str) -> str:
    """Return a PEFT model's key, as the model without adapters has it."""
    wrappers = r"base_layer|original_module|token_adapter|modules_to_save\.[^.]+"
    return re.sub(rf"^base_model\.model\.|(?<=\.)({wrappers})\.", "", key)


def unexpected(model: Any, extra: list[str]) -> list[str]:
    """Return the extra keys but for old buffers and pretraining heads, which published files often hold."""
    import transformers

    _, left = saved_models.not_ignorable(model, [], extra)
    if left and type(model.config) in transformers.MODEL_FOR_PRETRAINING_MAPPING:
        with torch.device("meta"):
            pretraining = transformers.AutoModelForPreTraining.from_config(copy.deepcopy(model.config))
        known = set(pretraining.state_dict())
        left = [key for key in left if not {key, f"{model.base_model_prefix}.{key}"} & known]
    return left
