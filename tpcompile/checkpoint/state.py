"""`save` and `load`: training state as a `torch.distributed.checkpoint`, in dense coordinates.

Each save writes a new `data-*` folder, and then replaces `.metadata`, which names the files, in one rename.
"""

import dataclasses
import os
import pickle
import shutil
import uuid
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.optim import Optimizer

from tpcompile.checkpoint.initialize import fill_buffers
from tpcompile.compat.modules import uncompiled
from tpcompile.distributed import collectives, rng
from tpcompile.distributed.agreement import together
from tpcompile.runtime import planning
from tpcompile.runtime.refusals import require_filled, require_same_tensors
from tpcompile.tensors import ShardedTensor

FORMAT = 1
_DATA = "data-" + "[0-9a-f]" * 32


def save(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, extra: Any = None
) -> None:
    """Write the model, the optimizer, the random state and `extra` to a folder that all ranks can reach.

    A collective. Until it returns, a checkpoint that was in the folder stays whole. `extra` is pickled, from rank 0.
    """
    folder, setting = Path(folder), planning.plan_of(model, "save").setting
    model = uncompiled(model)
    axes, first = setting.axes, setting.axes.rank == 0
    require_filled(model)
    states = {kind: each.get_state().numpy().tobytes() for kind, each in rng.generators(setting.device).items()}
    every_rank = collectives.gather_objects((uuid.uuid4().hex, states), axes)
    data = folder / f"data-{every_rank[0][0]}"

    def write() -> Metadata:
        if (folder / ".metadata").exists() and not any(folder.glob(_DATA)):
            raise FileExistsError(
                f"{folder} holds a checkpoint that tpcompile.save did not write. Choose another folder."
            )
        tensors, rest = _optimizer_state(model, optimizer) if optimizer else ({}, None)
        state = {"model": model.state_dict(), "optimizer": tensors}
        if first:
            details = {"optimizer": rest, "extra": extra, "random": [random for _, random in every_rank]}
            state["tpcompile"] = {"format": FORMAT, "details": pickle.dumps(details)}
        else:
            state = _only_sharded(state)
        return _write_part(state, data / str(axes.rank), folder)

    try:
        parts = collectives.gather_objects(together(axes, "Saving", write), axes)
    except Exception:
        if first:  # only the rank that would commit knows that it will not
            shutil.rmtree(data, ignore_errors=True)
        raise
    together(axes, "Saving", lambda: _commit(parts, data) if first else None)


def load(folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Restore what `save` wrote, on any mesh, and return its `extra`. A collective.

    A checkpoint that is incomplete or does not fit is refused before anything changes. Like every distributed
    checkpoint it holds pickles, so load only what you trust.
    """
    folder, setting = Path(folder), planning.plan_of(model, "load").setting
    axes, wrapper, model = setting.axes, model, uncompiled(model)

    def check() -> tuple[Metadata, dict[str, Any]]:
        nonlocal model
        metadata, details = _open(folder)
        if any(key.startswith("model._orig_mod.") for key in metadata.state_dict_metadata):
            model = wrapper  # early checkpoints of a compiled model have its wrapper's keys
        _check_model(folder, metadata, model)
        if optimizer is not None:
            _check_optimizer(folder, details["optimizer"], optimizer, _group_names(model, optimizer))
        return metadata, details

    metadata, details = together(axes, "Loading", check)
    fill_buffers(model)
    tensors = _blank_optimizer_state(metadata, details["optimizer"], model) if optimizer else {}
    state = {"model": model.state_dict(), "optimizer": tensors}
    together(axes, "Loading", lambda: _read(state, folder))
    model.load_state_dict(
        {key: value for key, value in state["model"].items() if not isinstance(value, Tensor)}, strict=False
    )
    if optimizer is not None:
        _restore_optimizer(optimizer, _group_names(model, optimizer), tensors, details["optimizer"])
    generators = rng.generators(setting.device)
    for kind, data in details["random"][axes.rank % len(details["random"])].items():
        if kind in generators:
            generators[kind].set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    return details["extra"]


def _only_sharded(state: dict[str, Any]) -> dict[str, Any]:
    kept = {key: _only_sharded(value) if isinstance(value, dict) else value for key, value in state.items()}
    return {
        key: value
        for key, value in kept.items()
        if isinstance(value, ShardedTensor) or (isinstance(value, dict) and value)
    }


def _write_part(state: dict[str, Any], part: Path, folder: Path) -> Metadata:
    """Write a checkpoint of this rank's boxes alone, so that a save needs no group that spans the mesh."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        dcp.save(state, checkpoint_id=part, no_dist=True)
    metadata = dcp.FileSystemReader(part).read_metadata()  # what torch 2.11's `save` returns lacks the files
    (part / ".metadata").unlink()
    for stored in metadata.storage_data.values():
        stored.relative_path = (part / stored.relative_path).relative_to(folder).as_posix()
    return metadata


def _commit(parts: list[Metadata], data: Path) -> None:
    whole = parts[0]
    for part in parts[1:]:
        whole.storage_data |= part.storage_data
        for key, tensor in part.state_dict_metadata.items():
            assert isinstance(tensor, TensorStorageMetadata)
            joined: Any = whole.state_dict_metadata.setdefault(key, dataclasses.replace(tensor, chunks=[]))
            joined.chunks += tensor.chunks
    whole.storage_meta = None  # it names the path that was written to
    with open(data / "metadata", "wb") as file:
        pickle.dump(whole, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(data / "metadata", data.parent / ".metadata")
    for older in set(data.parent.glob(_DATA)) - {data}:
        shutil.rmtree(older)


def _read(state: dict[str, Any], folder: Path) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        dcp.load(state, checkpoint_id=folder, no_dist=True)


def _open(folder: Path) -> tuple[Metadata, dict[str, Any]]:
    if not (folder / ".metadata").is_file():
        raise FileNotFoundError(
            f"{folder} holds no finished checkpoint: it has no .metadata. For safetensors, use tpcompile.load_weights."
        )
    try:
        metadata = dcp.FileSystemReader(folder).read_metadata()
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"The checkpoint in {folder} is damaged: its .metadata is truncated.") from error
    if "tpcompile.format" not in metadata.state_dict_metadata:
        raise ValueError(f"tpcompile.save did not write {folder}. Load it with torch.distributed.checkpoint.load.")
    ends: dict[str, int] = {}
    for stored in metadata.storage_data.values():
        ends[stored.relative_path] = max(ends.get(stored.relative_path, 0), stored.offset + stored.length)
    for name, end in ends.items():
        size = (folder / name).stat().st_size if (folder / name).is_file() else 0
        if size < end:
            raise ValueError(f"The checkpoint in {folder} is damaged: {name} has {size} of its {end} bytes.")
    header: dict[str, Any] = {"format": 0}
    _read({"tpcompile": header}, folder)
    if header["format"] > FORMAT:
        raise ValueError(
            f"{folder} has format {header['format']}, but this tpcompile reads up to {FORMAT}. Upgrade it."
        )
    header["details"] = b""
    _read({"tpcompile": header}, folder)
    return metadata, pickle.loads(header["details"])


def _check_model(folder: Path, metadata: Metadata, model: nn.Module) -> None:
    entries = metadata.state_dict_metadata.items()
    saved = {
        key[6:]: tuple(at.size)
        for key, at in entries
        if key.startswith("model.") and isinstance(at, TensorStorageMetadata)
    }
    wanted = {key: tuple(value.shape) for key, value in model.state_dict().items() if isinstance(value, Tensor)}
    misshapen = [
        f"{key} is {saved[key]} and not {size}" for key, size in wanted.items() if saved.get(key, size) != size
    ]
    extra = [key for key in saved if key not in wanted and "_extra_state" not in key]
    require_same_tensors(str(folder), [key for key in wanted if key not in saved], extra, misshapen)


def _group_names(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    if any(parameter not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError("The optimizer holds a parameter that is not the model's. Put it in a module of the model.")
    return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def _optimizer_state(model: nn.Module, optimizer: Optimizer) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the optimizer's tensors by parameter name, and all the rest."""
    state, groups = optimizer.state_dict(), _group_names(model, optimizer)
    names = [name for group in groups for name in group]
    entries = {names[index]: values for index, values in state["state"].items()}
    tensors = {name: {k: v for k, v in values.items() if isinstance(v, Tensor)} for name, values in entries.items()}
    return tensors, {
        "groups": [group | {"params": members} for group, members in zip(state["param_groups"], groups, strict=True)],
        "values": {
            name: {k: v for k, v in values.items() if k not in tensors[name]} for name, values in entries.items()
        },
        "sharded": {
            name: {k: isinstance(v, ShardedTensor) for k, v in values.items()} for name, values in tensors.items()
        },
        "class": type(optimizer).__name__,
    }


def _check_optimizer(folder: Path, saved: dict[str, Any] | None, optimizer: Optimizer, groups: list[list[str]]) -> None:
    if saved is None:
        raise ValueError(f"{folder} was saved without an optimizer. Call load without one.")
    if saved["class"] != type(optimizer).__name__:
        raise ValueError(
            f"{folder} holds the state of {saved['class']}, but the optimizer is {type(optimizer).__name__}."
        )
    theirs = [set(group["params"]) for group in saved["groups"]]
    if theirs != list(map(set, groups)):
        sizes = [list(map(len, each)) for each in (theirs, groups)]
        raise ValueError(
            f"The optimizer in {folder} has other parameter groups: of {sizes[0]} parameters, where this one's have "
            f"{sizes[1]}. Make the optimizer as before, or call load without it."
        )


def _blank_optimizer_state(metadata: Metadata, saved: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    parameters = dict(model.named_parameters())

    def blank(name: str, key: str, sharded: bool) -> Tensor:
        stored: Any = metadata.state_dict_metadata[f"optimizer.{name}.{key}"]
        if sharded:
            return torch.zeros_like(parameters[name].detach(), dtype=stored.properties.dtype)
        return torch.zeros(stored.size, dtype=stored.properties.dtype)

    return {name: {key: blank(name, key, is_) for key, is_ in keys.items()} for name, keys in saved["sharded"].items()}


def _restore_optimizer(
    optimizer: Optimizer, groups: list[list[str]], tensors: dict[str, Any], saved: dict[str, Any]
) -> None:
    index = {name: at for at, name in enumerate(name for group in groups for name in group)}
    state = {index[name]: values | tensors[name] for name, values in saved["values"].items()}
    options = [
        group | {"params": [index[n] for n in names]} for group, names in zip(saved["groups"], groups, strict=True)
    ]
    optimizer.load_state_dict({"state": state, "param_groups": options})
