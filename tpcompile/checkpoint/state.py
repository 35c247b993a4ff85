"""`save` and `load`: training state as a `torch.distributed.checkpoint`, in dense coordinates."""

import concurrent.futures
import copy
import os
import pickle
import shutil
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from tpcompile.checkpoint import optimizers, storage
from tpcompile.checkpoint.initialize import fill_buffers
from tpcompile.checkpoint.optimizers import Optimizers
from tpcompile.compat.dispatch import tree_leaves, tree_map_only
from tpcompile.compat.modules import uncompiled
from tpcompile.distributed import Axes, collectives, context, rng
from tpcompile.distributed.agreement import Gather, together
from tpcompile.distributed.mailbox import Mailbox
from tpcompile.runtime import planning, quantized
from tpcompile.runtime.refusals import require_filled, require_same_tensors
from tpcompile.tensors import ShardedTensor

FORMAT = 1
Folder = str | os.PathLike[str]


@overload
def save(
    folder: Folder, model: nn.Module, optimizer: Optimizers = ..., extra: Any = ..., *, wait: Literal[True] = ...
) -> None: ...
@overload
def save(
    folder: Folder, model: nn.Module, optimizer: Optimizers = ..., extra: Any = ..., *, wait: Literal[False]
) -> Future[None]: ...
def save(
    folder: Folder, model: nn.Module, optimizer: Optimizers = None, extra: Any = None, *, wait: bool = True
) -> Future[None] | None:
    """Write the model, the optimizer or a list of them, the random state and `extra` to a folder.

    A collective, and all ranks must reach the folder. Until the save is complete, a checkpoint that was there stays
    whole. `extra` is pickled, from rank 0. With `wait=False` it returns a future once the state is copied to the host,
    and a thread writes that copy.
    """
    path, setting = Path(folder).absolute(), planning.plan_of(model, "save").setting
    model, axes, stepping = uncompiled(model), setting.axes, optimizers.as_list(optimizer)
    require_filled(model)
    _finish_saving()
    states = {kind: each.get_state().numpy().tobytes() for kind, each in rng.generators(setting.device).items()}
    names, waits, randoms = zip(*collectives.gather_objects((uuid.uuid4().hex, wait, states), axes), strict=True)
    if len(set(waits)) > 1:
        raise ValueError("Some ranks call save with wait=False, and others do not.")

    def collect() -> dict[str, Any]:
        storage.require_own(path)
        tensors, rest = optimizers.split_state(model, stepping) if stepping else ({}, None)
        state = {"model": model.state_dict(), "optimizer": tensors}
        if axes.rank == 0:
            details = {"optimizer": rest, "extra": extra, "random": list(randoms), "codes": _codes(model)}
            state["tpcompile"] = {"format": FORMAT, "details": pickle.dumps(details)}
        else:
            state = _only_sharded(state)
        return state if wait else _on_host(state)

    state, data = together(axes, "Saving", collect), path / f"data-{names[0]}"
    if wait:
        _write(state, data, axes, collectives.gather_objects)
        return None
    mailbox, thread = Mailbox(names[0], setting.device), ThreadPoolExecutor(1, "tpcompile-save")
    context.current.saving = future = thread.submit(_write_in_background, state, data, axes, mailbox)
    thread.shutdown(wait=False)  # Python still waits for it at exit
    return future


def _write(state: dict[str, Any], data: Path, axes: Axes, gather: Gather, on_host: bool = False) -> None:
    try:
        together(axes, "Saving", lambda: storage.write_part(state, data / str(axes.rank), on_host), gather)
        index = together(axes, "Saving", lambda: None if axes.rank else storage.join_parts(data, axes.size), gather)
    except Exception:
        if axes.rank == 0:  # only the rank that would commit knows that it will not
            shutil.rmtree(data, ignore_errors=True)
        raise
    together(axes, "Saving", lambda: storage.commit(index, data) if index else None, gather)


def _write_in_background(state: dict[str, Any], data: Path, axes: Axes, mailbox: Mailbox) -> None:
    try:
        _write(state, data, axes, mailbox.gather, on_host=True)
    except Exception as error:  # nobody may ever look at the future
        warnings.warn(f"The checkpoint for {data.parent} was not saved: {error}", RuntimeWarning, stacklevel=1)
        raise
    finally:
        state.clear()
        mailbox.close(axes)


def _finish_saving() -> None:
    """Wait for a save in the background. A rank so holds one copy at most, and the last save is the one that stands."""
    concurrent.futures.wait(filter(None, [context.current.saving]))


def _on_host(state: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that training cannot change. Tied weights are copied once."""
    pieces: dict[int, Tensor] = {}

    def copied(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor.detach().to("cpu", copy=True)
        if id(tensor.piece) not in pieces:
            pieces[id(tensor.piece)] = tensor.piece.to("cpu", copy=True)
        return ShardedTensor(replace(tensor.shard, piece=pieces[id(tensor.piece)]))

    state = tree_map_only(Tensor, copied, state)
    return copy.deepcopy(state, {id(leaf): leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)})


def _only_sharded(state: dict[str, Any]) -> dict[str, Any]:
    kept = {key: _only_sharded(value) if isinstance(value, dict) else value for key, value in state.items()}
    return {
        key: value
        for key, value in kept.items()
        if isinstance(value, ShardedTensor) or (isinstance(value, dict) and value)
    }


def load(folder: Folder, model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Restore what `save` wrote, on any mesh, and return its `extra`. A collective.

    A checkpoint that is incomplete, damaged or does not fit is refused before anything changes. Like every distributed
    checkpoint it holds pickles, so load only what you trust.
    """
    return verified(Path(folder), model, optimizer)()


def verified(folder: Path, model: nn.Module, optimizer: Optimizers = None) -> Callable[[], Any]:
    """Check all that `load` would read, and return the function that reads it. Both are collectives."""
    setting = planning.plan_of(model, "load").setting
    axes, wrapper, model, stepping = setting.axes, model, uncompiled(model), optimizers.as_list(optimizer)
    _finish_saving()

    def check() -> tuple[Metadata, dict[str, Any], str | None]:
        nonlocal model
        metadata, details = _open(folder)
        if any(key.startswith("model._orig_mod.") for key in metadata.state_dict_metadata):
            model = wrapper  # early checkpoints of a compiled model have its wrapper's keys
        _check_model(folder, metadata, model)
        for key, kind in _codes(model).items():
            if (stored := details.get("codes", {}).get(key, kind)) != kind:
                raise ValueError(f"{key} is {stored} in {folder}, but {kind} in the model, which is unchanged.")
        if stepping:
            optimizers.check(folder, details["optimizer"], model, stepping)
        items = storage.items_under(metadata, "model.", *["optimizer."] * bool(stepping))
        return metadata, details, storage.first_damage(folder, metadata, items[axes.rank :: axes.size])

    metadata, details, own_damage = together(axes, "Loading", check)
    if damage := next(filter(None, collectives.gather_objects(own_damage, axes)), None):
        raise storage.damaged(folder, damage)

    def restore() -> Any:
        tensors = optimizers.blank_state(metadata, details["optimizer"], model) if stepping else {}
        fill_buffers(model)
        state = {"model": model.state_dict(), "optimizer": tensors}
        together(axes, "Loading", lambda: storage.read(state, folder))
        others = {key: value for key, value in state["model"].items() if not isinstance(value, Tensor)}
        model.load_state_dict(others, strict=False)
        if stepping:
            optimizers.restore(model, stepping, tensors, details["optimizer"])
        generators = rng.generators(setting.device)
        for kind, data in details["random"][axes.rank % len(details["random"])].items():
            if kind in generators:
                generators[kind].set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        return details["extra"]

    return restore


def _codes(model: nn.Module) -> dict[str, str]:
    return {key: layer.quant_type for key, layer in quantized.layers_of(model).items()}


def _open(folder: Path) -> tuple[Metadata, dict[str, Any]]:
    metadata = storage.read_index(folder)
    if damage := storage.first_damage(folder, metadata, storage.items_under(metadata, "tpcompile.")):
        raise storage.damaged(folder, damage)
    header: dict[str, Any] = {"format": 0}
    storage.read({"tpcompile": header}, folder)
    if header["format"] > FORMAT:
        raise ValueError(
            f"{folder} has format {header['format']}, but this tpcompile reads up to {FORMAT}. Upgrade it."
        )
    header["details"] = b""
    storage.read({"tpcompile": header}, folder)
    return metadata, pickle.loads(header["details"])


def stored_shapes(metadata: Metadata) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the model's tensors in a checkpoint, by key."""
    return {
        key.removeprefix("model."): tuple(stored.size)
        for key, stored in metadata.state_dict_metadata.items()
        if key.startswith("model.") and isinstance(stored, TensorStorageMetadata)
    }


def _check_model(folder: Path, metadata: Metadata, model: nn.Module) -> None:
    saved = stored_shapes(metadata)
    wanted = {key: tuple(value.shape) for key, value in model.state_dict().items() if isinstance(value, Tensor)}
    misshapen = [
        f"{key} is {saved[key]} and not {size}" for key, size in wanted.items() if saved.get(key, size) != size
    ]
    extra = [key for key in saved if key not in wanted and "_extra_state" not in key]
    require_same_tensors(str(folder), [key for key in wanted if key not in saved], extra, misshapen)
