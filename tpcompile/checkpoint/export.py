"""`export`: a folder that stock transformers or PEFT opens, written tensor by tensor."""

import copy
import functools
import json
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from tpcompile.checkpoint import experts, publish
from tpcompile.checkpoint.huggingface import base_of, is_peft, is_transformers, plain_key
from tpcompile.compat import adapters
from tpcompile.compat.libraries import replaced
from tpcompile.compat.modules import uncompiled
from tpcompile.distributed import Axes, collectives, context
from tpcompile.distributed.agreement import together
from tpcompile.runtime import planning
from tpcompile.runtime.quantized import QuantizedLinear, layers_of
from tpcompile.runtime.refusals import require_filled
from tpcompile.tensors import ShardedTensor, boxes

#: A file is written from memory, so it holds one tensor, or a quarter of the largest one's bytes, or this many.
_FILE_BYTES = 16 * 2**20
#: The state dict to write, its values one by one, and whether its ties hold.
_Contents = tuple[dict[str, Tensor], Iterator[tuple[str, Tensor]], bool]


def export(folder: str | os.PathLike[str], model: Any, merge_lora: bool = False) -> None:
    """Write the model as safetensors, with its config if it is a transformers model. A collective; rank 0 writes.

    A PEFT model gives an adapter folder or, with `merge_lora`, the base model with the active adapters merged in.
    The model itself is not changed. An earlier export in the folder is replaced, and never mixed with this one.
    """
    folder, axes = Path(folder), planning.plan_of(model, "export").setting.axes.storage
    model = uncompiled(model)
    require_filled(model)
    if merge_lora and not is_peft(model):
        raise ValueError(f"merge_lora=True needs a PEFT model, but this is a {type(model).__name__}.")
    if merge_lora and any(each.is_prompt_learning or each.is_adaption_prompt for each in model.peft_config.values()):
        raise ValueError("Learned prompts cannot be merged into weights. Export without merge_lora.")
    staging = folder / f"{publish.STAGING}{uuid.uuid4().hex}"

    def on_first(work: Any, *args: Any, **kwargs: Any) -> Any:
        return together(axes, "Exporting", lambda: work(*args, **kwargs) if axes.rank == 0 else None)

    try:
        on_first(os.makedirs, staging)
        if is_peft(model) and not merge_lora:
            with replaced(model, get_prompt_embedding_to_save=_prompts(model).__getitem__):
                on_first(type(model).save_pretrained, model, str(staging), state_dict=_adapter_state(model, axes))
        else:
            state, tensors, tied = _merged(model) if merge_lora else _unmerged(model)
            tensors = experts.as_stored(base_of(model), tensors, experts.stored_names(base_of(model), state), axes)
            keys: list[list[str]] = []
            limit = max(_FILE_BYTES, *(p.numel() * p.itemsize // 4 for p in model.parameters()))
            for batch in _batches(tensors, limit, axes):
                on_first(
                    save_file,
                    batch,
                    staging / str(len(keys)),
                    {"format": "pt"} | (publish.MERGED if merge_lora else {}),
                )
                keys.append(list(batch))
                batch.clear()
            on_first(_finish_model, base_of(model), staging, keys, tied)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    if warning := on_first(publish.publish, staging):
        context.warn_user(warning)


def dense_on_first(tensor: Tensor, axes: Axes) -> Tensor:
    """Gather a tensor on rank 0 piece by piece, which bounds the memory. Other ranks get a meta tensor."""
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach().cpu().contiguous() if axes.rank == 0 else tensor.to("meta")
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu" if axes.rank == 0 else "meta")
    layout = tensor.shard.layout
    for tp in range(axes.tp.size if layout.cut else 1):
        for dp in range(axes.dp.size):
            theirs = layout.at(tp, dp)
            piece = collectives.send_to_first(tensor.piece, theirs.piece_numel, axes, theirs.axes)
            for box in boxes.held(theirs) if axes.rank == 0 else ():
                dense[box.index] = box.within(piece)
            del piece  # before the next one arrives
    return dense


def _batches(tensors: Iterator[tuple[str, Tensor]], limit: int, axes: Axes) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    for key, tensor in tensors:
        if batch and sum(t.numel() * t.itemsize for t in (tensor, *batch.values())) > limit:
            yield batch
            batch = {}
        batch[key] = dense_on_first(tensor, axes)
    yield batch


def _without_ties(model: nn.Module, state: dict[str, Tensor], changed: set[str]) -> tuple[dict[str, Tensor], bool]:
    """Drop the keys that transformers ties again on loading. Also returns whether all its ties still hold."""
    ties = getattr(model, "all_tied_weights_keys", {}) if is_transformers(model) else {}
    ties = {target: source for target, source in ties.items() if target in state and source in state}
    if all(state[target] is state[source] and not {target, source} & changed for target, source in ties.items()):
        return {key: tensor for key, tensor in state.items() if key not in ties}, True
    return state, False


def _unmerged(model: nn.Module) -> _Contents:
    state, tied = _without_ties(model, model.state_dict(keep_vars=True), set())
    in_4_bits = layers_of(model)
    return (
        state,
        ((key, _dense_layer(in_4_bits[key]).weight if key in in_4_bits else state[key]) for key in state),
        tied,
    )


def _dense_layer(layer: Any) -> Any:
    """Return the layer that was quantized, with the values of its codes. A collective."""
    with torch.device("meta"):
        dense = layer.source_cls(layer.out_features, layer.in_features) if layer.is_transposed else nn.Linear(1, 1)
    weight = layer.dequantize(stored=layer.weight.full_tensor())
    dense.weight = nn.Parameter(weight.T.contiguous() if layer.is_transposed else weight, False)
    dense.bias = None if layer.bias is None else nn.Parameter(layer.bias.full_tensor(), False)
    return dense


def _merged(model: Any) -> _Contents:
    from peft.tuners import lora
    from peft.tuners.tuners_utils import BaseTunerLayer

    in_4_bits = {plain_key(key): layer for key, layer in layers_of(model).items()}
    layers: dict[str, Any] = {}
    wrappers: dict[str, list[Any]] = defaultdict(list)
    for path, module in model.named_modules():
        if adapters.wraps_parameter(module):
            wrappers[plain_key(f"{path}.") + module.parameter_name].append(module)
        elif isinstance(module, BaseTunerLayer) and layers.setdefault(plain_key(f"{path}."), module) is not module:
            raise ValueError(f"{path} has two kinds of adapter, which cannot be merged. Export without merge_lora.")
    state, adapting = {}, tuple(_adapters_paths(model))
    for key, tensor in model.state_dict(keep_vars=True).items():
        inactive = ".modules_to_save." in key and not any(
            f".modules_to_save.{a}." in key for a in model.active_adapters
        )
        is_replaced = inactive or (".original_module." in key and plain_key(key) in state)
        if not (".lora_" in key or key.startswith(adapting) or is_replaced):
            state[plain_key(key)] = tensor
    owners = {key: layers[prefix] for key in state if (prefix := key.rpartition(".")[0] + ".") in layers}
    state, tied = _without_ties(base_of(model), state, {*owners, *wrappers})

    def merged(key: str) -> Tensor:
        """Have PEFT merge a dense copy of the one layer, so that every variant comes out as it would there."""
        layer: Any = owners[key]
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
        return getattr(dense.get_base_layer(), key.rpartition(".")[2])

    def value(key: str) -> Tensor:
        if key in in_4_bits and key not in owners:
            return _dense_layer(in_4_bits[key]).weight
        return functools.reduce(_with_factors, wrappers.get(key, ()), merged(key) if key in owners else state[key])

    return state, ((key, value(key)) for key in state), tied


def _adapters_paths(model: Any) -> Iterator[str]:
    for path, module in model.named_modules():
        if hasattr(module, "get_base_layer"):
            for name in (*getattr(module, "adapter_layer_names", ()), *getattr(module, "other_param_names", ())):
                yield f"{path}.{name}."


@torch.no_grad()
def _with_factors(weight: Any, wrapper: Any) -> Tensor:
    """Add a bare parameter's adapters to this rank's piece of it, so that no rank holds a whole stack of experts."""
    weight = weight.clone()
    for left, right, scale in adapters.factors(wrapper, lambda factor: factor.full_tensor()):
        for box in boxes.held(weight.shard.layout):
            *stacked, rows, columns = box.index
            box.within(weight.piece).add_(left[*stacked, rows] @ right[*stacked, :, columns], alpha=scale)
    return weight


def _finish_model(model: Any, staging: Path, keys: list[list[str]], tied: bool) -> None:
    names = publish.shard_names(len(keys), staging)
    for number, name in enumerate(names):
        (staging / str(number)).rename(staging / name)
    if len(names) > 1:
        weight_map = {key: name for name, batch in zip(names, keys, strict=True) for key in batch}
        size = sum((staging / name).stat().st_size for name in names)
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (staging / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    if is_transformers(model):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        vars(config).pop("quantization_config", None)
        if not tied:
            config.tie_word_embeddings = False
        config.save_pretrained(staging)
        if model.can_generate():
            model.generation_config.save_pretrained(staging)


@torch.no_grad()
def _prompts(model: Any) -> dict[str, Tensor]:
    """Return each adapter's learned prompt. PEFT runs a module for it, which is a collective."""
    learned = [name for name, config in model.peft_config.items() if config.is_prompt_learning]
    return {name: model.get_prompt_embedding_to_save(name) for name in learned}


def _adapter_state(model: Any, axes: Axes) -> dict[str, Tensor]:
    """Return the state dict, dense where PEFT will save it."""
    from peft import get_peft_model_state_dict

    state = model.state_dict()
    saved = {
        id(tensor.shard)
        for name in model.peft_config
        for tensor in get_peft_model_state_dict(model, dict(state), name).values()
        if isinstance(tensor, ShardedTensor)
    }
    return {
        k: dense_on_first(t, axes) if isinstance(t, ShardedTensor) and id(t.shard) in saved else t
        for k, t in state.items()
    }
