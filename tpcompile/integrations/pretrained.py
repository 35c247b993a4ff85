"""`from_pretrained`: transformers loads a lazy model, and `parallelize` has each rank read its shards."""

import copy
import functools
import inspect
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.api import parallelize
from tpcompile.checkpoint import huggingface, lazy_models, quantized
from tpcompile.compat import saved_models
from tpcompile.distributed.agreement import together
from tpcompile.distributed.mesh import axes_of
from tpcompile.runtime.setup.refusals import require_same_tensors

_OF_THE_HUB = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download", "trust_remote_code")
#: The keywords that only transformers reads.
_THEIRS = (
    "variant", "use_safetensors", "key_mapping", "generation_config", "experts_implementation",
    "ignore_mismatched_sizes",
)  # fmt: skip
#: Those that ask for what is done anyway.
_ALWAYS = ("low_cpu_mem_usage", "weights_only")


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
    """Load a transformers model as its own `from_pretrained` does, but straight into shards. It is in eval mode.

    Args:
        lora: a `peft.LoraConfig`, or a rank for adapters on every linear layer.
        dtype: by default the one that its config names.
        model_class: a model or auto class. By default the architecture that its config names.
        quantization_config: a `BitsAndBytesConfig` with `load_in_4bit`, for the linears and the stacks of experts.
        options: those of `parallelize`, those that find a model on the hub, such as `revision`, and config fields.
    """

    def taken(*names: str) -> dict[str, Any]:
        return {name: options.pop(name) for name in names if name in options}

    ours, hub, theirs = taken(*inspect.signature(parallelize).parameters), taken(*_OF_THE_HUB), taken(*_THEIRS)
    theirs["dtype"] = taken("torch_dtype", *_ALWAYS).get("torch_dtype") or dtype
    theirs |= {"attn_implementation": attn_implementation} if attn_implementation else {}
    name = str(Path(name_or_folder).expanduser()) if Path(name_or_folder).expanduser().exists() else str(name_or_folder)

    def build() -> Any:
        huggingface.require_plain_start([lora])
        settings = _with_fields(copy.deepcopy(config) or huggingface.config_of(name, model_class, **hub), options)
        check = functools.partial(_require_fit, name, settings.architectures, theirs.get("ignore_mismatched_sizes"))
        with lazy_models.loading(check):
            load = (model_class or huggingface.class_for(settings)).from_pretrained
            model = load(name, config=settings, quantization_config=quantization_config, **hub, **theirs)
        if (folder := Path(name, hub.get("subfolder") or "")).joinpath("config.json").exists():
            model.name_or_path = model.config.name_or_path = str(folder)  # by which adapters know their base
        with torch.device("cpu"), torch.inference_mode(False):
            model = model if lora is None else huggingface.with_adapters(model, lora)
            # After the adapters, because PEFT would read a 4-bit stack to learn its shape.
            quantized.quantize_stacks(
                model, quantization_config, huggingface.plain_key, huggingface.has_adapters(model)
            )
            return model.eval()

    return parallelize(together(axes_of(mesh), "from_pretrained", build), mesh, **ours)


def _with_fields(config: Any, fields: dict[str, Any]) -> Any:
    for name, value in fields.items():
        if value is not None and not hasattr(config, name):
            raise TypeError(
                f"from_pretrained cannot take {name}. The mesh places the weights, quantization_config quantizes "
                "them, and other keywords are parallelize's, the hub's or fields of the model's config."
            )
        setattr(config, name, value)
    return config


def _require_fit(name: str, saved_as: list[str] | None, may_differ: bool | None, model: Any, report: Any) -> None:
    """Refuse what transformers would only warn of: weights that start anew.

    A model for another task than the saved one may have new weights, such as a head, if most are there.
    """
    state, absent = model.state_dict(), report.missing_keys
    ties = model.all_tied_weights_keys
    loaded = {source for target, source in ties.items() if not {target, source} <= absent}
    missing = [key for key in state if key in absent and ties.get(key, key) not in loaded]
    missing, extra = saved_models.not_ignorable(model, missing, sorted(report.unexpected_keys))
    is_most = 2 * sum(state[key].numel() for key in missing) > sum(tensor.numel() for tensor in state.values())
    may_be_new = saved_as and type(model).__name__ not in saved_as and not is_most
    misshapen = [f"{key} is {tuple(stored)} and not {tuple(own)}" for key, stored, own in report.mismatched_keys]
    tables = {f"{path}.weight" for path, each in model.named_modules() if isinstance(each, nn.Embedding)}
    for key, stored, own in report.mismatched_keys:
        if key in tables and own[0] == getattr(model.config.get_text_config(), "vocab_size", None) != stored[0]:
            raise ValueError(
                f"{key} has {stored[0]} tokens in {name}, and all of them would start anew. To have {own[0]}, load it "
                f"as it is, and then call model.resize_token_embeddings({own[0]}) on every rank."
            )
    if (misshapen and not may_differ) or (missing and not may_be_new):
        require_same_tensors(name, [] if may_be_new else missing, extra, sorted(misshapen))
