"""`export`: the folder that the library's own `save_pretrained` writes, with the weights gathered file by file."""

import functools
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from tpcompile.checkpoint import contents, gathering, lazy, publish
from tpcompile.checkpoint.huggingface import has_adapters
from tpcompile.compat.libraries import remedy
from tpcompile.compat.modules import uncompiled
from tpcompile.distributed import context
from tpcompile.distributed.agreement import together
from tpcompile.distributed.collectives import CollectiveError
from tpcompile.distributed.hosts import Hosts
from tpcompile.runtime.setup import planning

#: A file is written from memory, so it holds one tensor, or a quarter of the largest one's bytes, or this many.
_FILE_BYTES = 16 * 2**20


def export(folder: str | os.PathLike[str], model: Any, merge_lora: bool = False) -> None:
    """Write what `save_pretrained` writes of the dense model or, for a plain module, its safetensors. A collective.

    A model with adapters gives an adapter folder or, with `merge_lora`, the base model with the active ones merged in.
    The model itself is not changed. An earlier export in the folder is replaced, and never mixed with this one.
    """
    _export(folder, model, merge_lora, {})


def export_for(caller: str, folder: Any, model: Any, patience: timedelta | None = None, **options: Any) -> None:
    """Export for a library's method that scripts often call on one rank. `options` go to `save_pretrained`.

    Under the launcher the other ranks then help. Elsewhere it is an error, at the latest after `patience`.
    """
    axes = planning.plan_of(model, caller).setting.axes.storage
    try:
        if context.current.invite_to_export is not None:
            context.current.invite_to_export(model, os.fspath(folder))
        else:
            Hosts(axes, caller, patience=None if axes.rank else patience).distinct(None, f"calls {caller}")
    except CollectiveError as error:
        raise RuntimeError(
            f"Every rank must call {caller} of a sharded model, because each holds only a part. Take the call out of "
            "its test for the main process. Only the first rank writes." + remedy()
        ) from error
    _export(folder, model, False, options)


def _export(folder: str | os.PathLike[str], model: Any, merge_lora: bool, options: Mapping[str, Any]) -> None:
    folder, setting = Path(folder), planning.plan_of(model, "export").setting
    model, axes = uncompiled(model), setting.axes.storage
    if merge_lora and not has_adapters(model):
        raise ValueError(f"merge_lora=True needs a PEFT model, but this is a {type(model).__name__}.")
    staging = folder / f"{publish.STAGING}{uuid.uuid4().hex}"
    sources, save = contents.of(model, merge_lora, **options)
    write = functools.partial(_write_weights, publish.MERGED if merge_lora else {})
    try:
        together(axes, "Exporting", lambda: None if axes.rank else os.makedirs(staging))
        gathering.on_first(functools.partial(save, staging, write), sources, axes, setting.device)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    if warning := together(axes, "Exporting", lambda: None if axes.rank else publish.publish(staging)):
        context.warn_user(warning)


def _write_weights(note: dict[str, str], state: dict[str, Tensor], file: str | Path, metadata: dict[str, str]) -> None:
    """Stand in for safetensors' `save_file`. A whole model goes into as many files as keep the memory small."""
    file = Path(file)
    batches = list(_batches(state)) if file.name == publish.WEIGHTS else [state]
    names = publish.shard_names(len(batches), file.parent) if len(batches) > 1 else [file.name]
    for name, batch in zip(names, batches, strict=True):
        save_file({key: lazy.of(tensor).whole() for key, tensor in batch.items()}, file.parent / name, metadata | note)
    if len(names) > 1:
        weight_map = {key: name for name, batch in zip(names, batches, strict=True) for key in batch}
        index = {"metadata": {"total_size": sum(each.nbytes for each in state.values())}, "weight_map": weight_map}
        file.with_name(f"{file.name}.index.json").write_text(json.dumps(index, indent=2))


def _batches(state: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    limit, size = max([_FILE_BYTES, *(tensor.nbytes // 4 for tensor in state.values())]), 0
    batch: dict[str, Tensor] = {}
    for key, tensor in state.items():
        if batch and size + tensor.nbytes > limit:
            yield batch
            batch, size = {}, 0
        batch[key], size = tensor, size + tensor.nbytes
    yield batch
