"""Filling the shards from safetensors files. Each rank reads only its own boxes."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from tpcompile.checkpoint import huggingface, quantized
from tpcompile.checkpoint.initialize import fill_buffers, reset_adapters
from tpcompile.compat.modules import uncompiled
from tpcompile.distributed.agreement import together
from tpcompile.runtime import planning
from tpcompile.runtime.quantized import layers_of
from tpcompile.runtime.refusals import require_same_tensors
from tpcompile.tensors import ShardedTensor, boxes


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. Indexing it reads that part."""

    file: Path
    key: str
    shape: tuple[int, ...]
    #: As safetensors spells it, such as "BF16".
    dtype: str

    def __getitem__(self, index: Any) -> Tensor:
        with safe_open(self.file, "pt") as file:  # opened each time, so that its pages do not stay mapped
            return file.get_slice(self.key)[index] if self.shape else file.get_tensor(self.key)


def load_weights(model: nn.Module, name_or_folder: str | os.PathLike[str]) -> None:
    """Fill a parallelized model from a safetensors file, an index, a folder or a hub name. A collective.

    Values are cast to the model's dtypes, and dequantized or quantized to suit its layers.
    PEFT adapters that the files lack start out as PEFT starts them. If the
    tensors do not fit, the error names them and the model is unchanged.
    """
    axes, model = planning.plan_of(model, "load_weights").setting.axes, uncompiled(model)
    sources = together(axes, "Loading weights", lambda: _sources(model, name_or_folder))
    fill_buffers(model)

    def read() -> None:
        state = model.state_dict()
        for key, source in sources.items():
            is_stack = isinstance(source, huggingface.Converted) and isinstance(stack := state[key], ShardedTensor)
            if not hasattr(source, "read"):  # it is read in parts
                _copy(state[key], source)
            elif is_stack and (experts := source.experts()):
                _copy_experts(stack, experts)
            else:
                _copy(state[key], source.read())

    together(axes, "Loading weights", read)
    for path, module in model.named_modules():
        own = [name for name, p in module.named_parameters(path) if isinstance(p, ShardedTensor) and p.shard.is_blank]
        if own:
            reset_adapters(module)


def _files(name_or_folder: str | os.PathLike[str]) -> list[Path]:
    path = Path(name_or_folder).expanduser()
    if not path.exists():
        path = huggingface.download(str(name_or_folder))
    if path.is_dir():
        usual = [path / "model.safetensors", path / "model.safetensors.index.json"]
        found = [file for file in usual if file.is_file()][:1] or sorted(path.glob("*.safetensors.index.json"))
        found = found or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            what = (
                "no safetensors file" if not found else f"several sets of weights ({', '.join(f.name for f in found)})"
            )
            raise FileNotFoundError(
                f"{path} holds {what}. Name one file or index. For tpcompile.save's folders, use load."
            )
        path = found[0]
    if path.suffix != ".json":
        return [path]
    return [path.parent / name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]


def _stored(file: Path) -> dict[str, Stored]:
    try:
        with safe_open(file, "pt") as opened:
            parts = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            return {key: Stored(file, key, tuple(part.get_shape()), part.get_dtype()) for key, part in parts.items()}
    except SafetensorError as error:
        raise ValueError(f"{file} is truncated or is not a safetensors file: {error}") from error


def _sources(model: nn.Module, name_or_folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what to read for each key of the model. Of tied keys, only one is read."""
    files = _files(name_or_folder)
    stored = quantized.joined({key: tensor for file in files for key, tensor in _stored(file).items()}, files[0].parent)
    state = {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    found, extra, optional = huggingface.match_keys(model, stored)
    for key, layer in layers_of(model).items():
        if key in found:
            found[key] = quantized.for_layer(layer, found[key], key)
    sources = {id(state[key]): (key, found[key]) for key in reversed(state) if key in found}
    missing = [key for key, tensor in state.items() if id(tensor) not in sources and key not in optional]
    misshapen = [
        f"{key} is {source.shape} and not {tuple(state[key].shape)}"
        for key, source in found.items()
        if source.shape != tuple(state[key].shape)
    ]
    require_same_tensors(str(name_or_folder), missing, extra, misshapen)
    return dict(reversed(sources.values()))


def _copy(target: Tensor, source: Stored | Tensor) -> None:
    if not isinstance(target, ShardedTensor):
        target.copy_(source[...])
        return
    for box in boxes.held(target.shard.layout):
        box.within(target.piece).copy_(source[box.index])
    target.shard.writes += 1


def _copy_experts(stack: ShardedTensor, experts: list[huggingface.Converted]) -> None:
    """Read, one at a time, the experts of which this rank holds a part."""
    held = boxes.held(stack.shard.layout)
    for number, expert in enumerate(experts):
        if wanting := [box for box in held if 0 <= number - box.offsets[0] < box.sizes[0]]:
            (values,) = expert.read()
            for box in wanting:
                box.within(stack.piece)[number - box.offsets[0]].copy_(values[box.index[1:]])
    stack.shard.writes += 1
