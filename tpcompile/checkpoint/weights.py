"""Filling the shards from weight files. Each rank reads only its own boxes."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tpcompile.checkpoint import files, float8, huggingface, lazy, objects, quantized
from tpcompile.checkpoint.huggingface import base_of, has_adapters, is_transformers, plain_key
from tpcompile.checkpoint.initialize import fill_buffers, reset_adapters
from tpcompile.checkpoint.lazy import Lazy
from tpcompile.compat import saved_models
from tpcompile.compat.modules import uncompiled
from tpcompile.distributed.agreement import together
from tpcompile.ops import scaling
from tpcompile.runtime.setup import planning
from tpcompile.runtime.setup.quantized import layers_of
from tpcompile.runtime.setup.refusals import require_same_tensors
from tpcompile.tensors import ShardedTensor, boxes


def load_weights(model: nn.Module, name_or_folder: str | os.PathLike[str]) -> None:
    """Fill a parallelized model from a safetensors file, an index, a folder or a hub name. A collective.

    Values are cast to the model's dtypes, and dequantized or quantized to suit its layers. PEFT adapters that the files
    lack start out as PEFT starts them. If the tensors do not fit, the error names them and the model is unchanged.
    """
    model = uncompiled(model)
    axes = planning.plan_of(model, "load_weights").setting.axes
    sources = together(axes, "Loading weights", lambda: _to_read(model, _matched(model, name_or_folder)))
    shapes = {key: tuple(sources[key].shape) for key in layers_of(model) if key in sources}
    quantized.take_forms(model, quantized.other_forms(model, shapes))
    fill_buffers(model)
    read(model, model.state_dict(keep_vars=True), sources)
    for module in model.modules():
        if any(isinstance(p, ShardedTensor) and p.shard.is_blank for p in module.parameters()):
            reset_adapters(module)


@torch.no_grad()
def read(model: nn.Module, state: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    """Give the model's tensors in `state` the values of the sources with their keys. A collective."""

    axes, entries = planning.plan_of(model, "Loading weights").setting.axes, objects.entries_of(sources)
    in_8_bits = [key for key in sources if key not in entries and scaling.is_stored_in_8_bits(state[key])]

    def read_one(key: str) -> None:
        target, source = state[key], lazy.of(sources[key])
        if key not in in_8_bits or not float8.take_codes(target.shard, source):  # type: ignore[attr-defined]
            for own, values in _parts(target, source):
                own.copy_(values)
        if isinstance(target, ShardedTensor):
            target.shard.writes += 1

    def read_others() -> None:
        for key in (key for key in sources if key not in entries and key not in in_8_bits):
            read_one(key)
        if entries:
            model.load_state_dict(entries, strict=False)

    together(axes, "Loading weights", read_others)
    for key in in_8_bits:  # one at a time, because the device may have no room for their dense values
        together(axes, "Loading weights", functools.partial(read_one, key))
        scaling.store([state[key]])


def _by_own_keys(model: nn.Module, plain: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors of a model without adapters, under the keys that this model has for them."""
    names = _plain_keys(model)
    return {key: plain[name] for key, name in names.items() if name in plain}


def _plain_keys(model: nn.Module) -> dict[str, str]:
    return {key: plain_key(key) if has_adapters(model) else key for key in model.state_dict()}


def _matched(model: nn.Module, name_or_folder: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Return the stored tensor for each key that has one. Raise unless the files fit the model."""
    base, names, state = base_of(model), _plain_keys(model), model.state_dict(keep_vars=True)
    stored = files.tensors_in(model, files.find(name_or_folder))
    no_weights = objects.entries_of(state)
    entries = {key: stored.pop(key) for key in no_weights if key in stored}
    wanted = {key: tensor for key, tensor in state.items() if key not in no_weights}
    blanks = {key: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for key, tensor in wanted.items()}
    blanks |= {key: quantized.dense_blank(layer) for key, layer in layers_of(model).items()}
    shapes: dict[str, Any] = {}
    if any(names.get(key, key) != key for key in stored):  # the whole state of a model with adapters
        found, extra = stored, [key for key in stored if key not in wanted]
    elif is_transformers(base):
        plain, report = saved_models.converted(base, {names[key]: blank for key, blank in blanks.items()}, stored)
        plain |= saved_models.initialized(base, _may_be_absent(base, sorted(report.missing_keys)))
        found, extra = _by_own_keys(model, plain), huggingface.unexpected(base, sorted(report.unexpected_keys))
        shapes = {key: shape for name, shape, _ in report.mismatched_keys for key in wanted if names[key] == name}
    else:
        found, extra = _by_own_keys(model, stored), sorted(stored.keys() - names.values())
    shapes |= {key: tensor.shape for key, tensor in found.items() if key in wanted}
    adapters = {key for key in wanted if has_adapters(model) and ".lora_" in key and key not in found}
    if adapters:
        huggingface.require_plain_start(model.peft_config.values())  # type: ignore[operator]
    filled = {id(wanted[key]) for key in shapes}
    missing = [key for key, tensor in wanted.items() if id(tensor) not in filled and key not in adapters]
    misshapen = [
        f"{key} is {tuple(shape)} and not {tuple(blanks[key].shape)}"
        for key, shape in shapes.items()
        if shape != blanks[key].shape
    ]
    extra = [key for key in extra if not quantized.is_unused(key)]
    require_same_tensors(str(name_or_folder), missing, extra, misshapen)
    return {**found, **entries}


def _may_be_absent(model: Any, missing: list[str]) -> list[str]:
    """Return the missing keys that transformers does not expect in the model's files, and ties to no others."""
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    needed, _ = saved_models.not_ignorable(model, missing, [])
    return [key for key in missing if key not in needed and key not in tied and ".lora_" not in key]


def _to_read(model: nn.Module, found: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return what to read for each key. Of tied keys only one is read, once their values are known to be equal."""
    state, layers, tied = model.state_dict(keep_vars=True), layers_of(model), defaultdict(list)
    for key in found:
        tied[id(state[key])].append(key)
    for first, *others in tied.values():
        for key in (key for key in others if found[key] is not found[first]):
            parts = (_parts(state[first], lazy.of(found[each])) for each in (first, key))
            if not all(torch.equal(ours, theirs) for (_, ours), (_, theirs) in zip(*parts, strict=True)):
                raise ValueError(
                    f"The model ties {key} to {first}, but the files hold different values for them. The model is "
                    "unchanged. Build it untied, as with tie_word_embeddings=False."
                )
    firsts = (keys[0] for keys in tied.values())
    return {key: quantized.for_layer(layers[key], found[key], key) if key in layers else found[key] for key in firsts}


def _parts(target: Tensor, source: Lazy) -> Iterator[tuple[Tensor, Tensor]]:
    """Give each part of `target` that this rank holds, with the values that `source` has there."""
    if not isinstance(target, ShardedTensor):
        yield target, source.whole()
        return
    held = boxes.held(target.shard.layout)
    read = source.read if source.in_parts or not held else source.whole().__getitem__
    yield from ((box.within(target.piece), read(box.index)) for box in held)
