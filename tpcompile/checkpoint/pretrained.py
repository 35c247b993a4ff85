"""`from_pretrained`: a transformers model, built on the meta device, parallelized and then loaded."""

import copy
import inspect
import os
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.api import parallelize
from tpcompile.checkpoint import huggingface
from tpcompile.checkpoint.weights import load_weights
from tpcompile.distributed.agreement import together
from tpcompile.distributed.mesh import axes_of
from tpcompile.runtime import quantized

_OF_THE_HUB = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download")
#: transformers' keywords that ask for what is done anyway.
_ALWAYS = ("low_cpu_mem_usage", "use_safetensors", "weights_only")


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    mesh: DeviceMesh,
    lora: Any = None,
    *,
    dtype: torch.dtype | str | None = None,
    model_class: Any = None,
    attn_implementation: str | None = None,
    quantization_config: Any = None,
    config: Any = None,
    **options: Any,
) -> Any:
    """Build a transformers model on the meta device, parallelize it and load its weights. It is in eval mode.

    Args:
        lora: a `peft.LoraConfig`, or a rank for adapters on every linear layer.
        dtype: by default the one that its config names.
        model_class: a model or auto class. By default the architecture that its config names.
        quantization_config: a `BitsAndBytesConfig` with `load_in_4bit`.
        options: those of `parallelize`, those that find a model on the hub, such as `revision`, and config fields.
    """

    def taken(*names: str) -> dict[str, Any]:
        return {name: options.pop(name) for name in names if name in options}

    ours, hub, code = taken(*inspect.signature(parallelize).parameters), taken(*_OF_THE_HUB), taken("trust_remote_code")
    dtype = taken("torch_dtype", *_ALWAYS).get("torch_dtype") or dtype

    def build() -> tuple[Any, Path]:
        settings = copy.deepcopy(config) or huggingface.config_of(name_or_folder, **hub, **code)
        for name, value in options.items():
            if value is not None and not hasattr(settings, name):
                raise TypeError(
                    f"from_pretrained cannot take {name}. The mesh places the weights, quantization_config quantizes "
                    "them, and other keywords are parallelize's, the hub's or fields of the model's config."
                )
            setattr(settings, name, value)
        folder = Path(name_or_folder, hub.get("subfolder") or "").expanduser()
        settings.name_or_path = str(folder if folder.exists() else name_or_folder)  # by which adapters know their base
        named: Any = {"auto": None}.get(dtype, getattr(torch, dtype, dtype)) if isinstance(dtype, str) else dtype
        with torch.device("meta"):
            model = huggingface.from_config(
                settings, named, model_class, quantization_config, attn_implementation=attn_implementation, **code
            )
        huggingface.read_generation_config(model, name_or_folder, **hub)
        files = folder if folder.exists() else huggingface.download(str(name_or_folder), **hub)
        # DoRA reads the weight as it starts, which bitsandbytes cannot do on the meta device.
        with quantized.standing_in(model if getattr(lora, "use_dora", False) else None):
            return (model if lora is None else huggingface.with_adapters(model, lora)).eval(), files

    model, files = together(axes_of(mesh), "from_pretrained", build)
    load_weights(parallelize(model, mesh, **ours), files)
    return model
