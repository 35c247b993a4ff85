"""`save`: training state as a `torch.distributed.checkpoint`, in dense coordinates."""

import concurrent.futures
import copy
import os
import shutil
import uuid
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpcompile.checkpoint import objects, optimizers, pickles, storage
from tpcompile.checkpoint.optimizers import Optimizers
from tpcompile.compat.dispatch import tree_leaves, tree_map_only
from tpcompile.compat.distributed import flattened
from tpcompile.compat.modules import uncompiled
from tpcompile.distributed import context, rng
from tpcompile.distributed.agreement import together
from tpcompile.distributed.hosts import Hosts
from tpcompile.passes.ir import Setting
from tpcompile.runtime.setup import planning, quantized
from tpcompile.runtime.setup.refusals import require_filled
from tpcompile.tensors import ShardedTensor, coded, hosted

FORMAT = 2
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
    whole. Each rank's `extra` is pickled, and may hold sharded tensors. With `wait=False` it returns a future once the
    state is copied to the host, and a thread writes that copy.
    """
    path, setting = Path(folder).absolute(), planning.plan_of(model, "save").setting
    model, hosts = uncompiled(model), Hosts(setting.axes, "Saving")
    require_filled(model)
    finish_saving()
    if len(hosts.distinct(bool(wait))) > 1:
        raise ValueError("Some ranks call save with wait=False, and others do not.")
    state = _state_of_rank(model, optimizers.as_list(optimizer), extra, setting)
    data = path / f"data-{hosts.first(uuid.uuid4().hex)}"
    together(hosts, "Saving", lambda: storage.require_own(path))
    if wait:
        _write(state, data, hosts)
        return None
    state = together(hosts, "Saving", lambda: _on_host(state))
    beside, thread = Hosts(setting.axes, "Saving", context.Stage("saves")), ThreadPoolExecutor(1, "tpcompile-save")
    context.current.saving = future = thread.submit(_write_in_background, state, data, beside)
    thread.shutdown(wait=False)  # Python still waits for it at exit
    return future


def _state_of_rank(model: nn.Module, stepping: list[Optimizer], extra: Any, setting: Setting) -> dict[str, Any]:
    """Return what this rank writes: its shards, and any other value of which it is the lowest holder. A collective."""
    axes = setting.axes

    def collect() -> tuple[dict[str, Any], dict[str, Any]]:
        weights = model.state_dict()
        moments, options = optimizers.split_state(model, stepping) if stepping else ({}, None)
        buffers = {key: buffer.to("cpu", copy=True) for key, buffer in objects.buffers_of(weights).items()}
        values = {"buffers": buffers, "entries": objects.entries_of(weights), "extra": extra}
        values |= {"optimizer": options} if axes.rank == 0 else {}
        packed = {name: objects.pack(name, value, model) for name, value in values.items() if value is not None}
        return {"model": weights, "optimizer": moments}, packed

    state, packed = together(axes, "Saving", collect)
    tensors = {key: tensor for _, stored in packed.values() for key, tensor in stored.items()}
    shapes = {key: tuple(each.shape) for key, each in tensors.items() if isinstance(each, ShardedTensor)}
    own = {
        "place": (axes.data.rank, axes.peers.rank),
        "random": {kind: each.get_state().numpy().tobytes() for kind, each in rng.generators(setting.device).items()},
        "notes": {name: vars(note) for name, (note, _) in packed.items()},
    }
    hosts = Hosts(axes, "Saving")
    ranks, every_shapes = hosts.gather(own, is_for_first=True), hosts.distinct(shapes)
    if odd := {key for theirs in every_shapes.values() for key, _ in theirs.items() ^ every_shapes[0].items()}:
        raise ValueError(
            f"Ranks disagree on the sharded tensors in extra, or in a module's extra state: {min(odd)}. Each rank "
            "holds a part of such a tensor, so all must pass it, in the same place."
        )
    holders = hosts.lowest(note.key for note, _ in packed.values())
    stored_elsewhere = {key for key, rank in holders.items() if rank < axes.rank}
    stored_elsewhere.add(hosts.first(packed["buffers"][0].key))  # they are under "model"
    state = tree_map_only(ShardedTensor, _writable, state | {key: tensors[key] for key in shapes})
    if axes.rank == 0:
        state["tpcompile"] = {
            "format": FORMAT,
            "details": pickles.archive_of({"ranks": ranks, "codes": codes_of(model)}),
        }
    archives = {key: each for key, each in tensors.items() if key not in shapes and key not in stored_elsewhere}
    return (state if axes.rank == 0 else _only_sharded(state)) | archives


def _writable(tensor: ShardedTensor) -> Tensor:
    """No rank holds a box of a tensor without elements, so rank 0 writes it as a plain one."""
    return tensor if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _only_sharded(state: Any) -> Any:
    """Return the sharded tensors, under the flat keys that torch gives them."""
    return {key: value for key, value in flattened(state)[0].items() if isinstance(value, ShardedTensor)}


def codes_of(model: nn.Module) -> dict[str, str]:
    return {key: layer.quant_type for key, layer in quantized.layers_of(model).items()}


def _write(state: dict[str, Any], data: Path, hosts: Hosts, on_host: bool = False) -> None:
    rank = hosts.axes.rank
    try:
        own = together(hosts, "Saving", lambda: storage.write_part(state, data / str(rank), on_host))
        parts = hosts.gather(own, is_for_first=True)
    except Exception:
        if rank == 0:  # only the rank that would commit knows that it will not
            shutil.rmtree(data, ignore_errors=True)
        raise
    together(hosts, "Saving", lambda: None if rank else storage.commit(storage.joined(parts), data))


def _write_in_background(state: dict[str, Any], data: Path, hosts: Hosts) -> None:
    try:
        _write(state, data, hosts, on_host=True)
    except Exception as error:  # nobody may ever look at the future
        warnings.warn(f"The checkpoint for {data.parent} was not saved: {error}", RuntimeWarning, stacklevel=1)
        raise
    finally:
        state.clear()


def finish_saving() -> None:
    """Wait for a save in the background. A rank so holds one copy at most, and the last save is the one that stands."""
    concurrent.futures.wait(filter(None, [context.current.saving]))


def _on_host(state: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that training cannot change. Tied weights are copied once."""
    pieces: dict[int, Tensor] = {}

    def copied(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor.detach().to("cpu", copy=True)
        if id(tensor.piece) not in pieces:
            pieces[id(tensor.piece)] = hosted.memory_of(coded.plain(tensor.piece)).to("cpu", copy=True)
        return ShardedTensor(replace(tensor.shard, piece=pieces[id(tensor.piece)]))

    state = tree_map_only(Tensor, copied, state)
    return copy.deepcopy(state, {id(leaf): leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)})
