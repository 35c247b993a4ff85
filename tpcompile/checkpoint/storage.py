"""A checkpoint's files: writing them, committing them, and finding damage before anything is read.

Each save writes a new `data-*` folder, and then replaces `.metadata`, which names the files, in one rename. Every
stored item is a `torch.save` archive with checksums of its own, and `.metadata` ends in one.
"""

import contextlib
import dataclasses
import hashlib
import io
import os
import pickle
import shutil
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from tpcompile.compat.distributed import save_alone

_DATA = "data-" + "[0-9a-f]" * 32
#: It stands between the pickle in `.metadata` and its SHA-256. Unpickling stops before both.
_MARK = b"tpcompile sha256"


def require_own(folder: Path) -> None:
    if (folder / ".metadata").exists() and not any(folder.glob(_DATA)):
        raise FileExistsError(f"{folder} holds a checkpoint that tpcompile.save did not write. Choose another folder.")


def write_part(state: dict[str, Any], part: Path, on_host: bool) -> None:
    """Write a checkpoint of this rank's boxes alone, so that a save needs no group that spans the mesh."""
    # To copy ahead, the writer would open a stream on its thread's device.
    save_alone(state, dcp.FileSystemWriter(part, per_thread_copy_ahead=0) if on_host else dcp.FileSystemWriter(part))


def _taken_index(part: Path) -> Metadata:
    """Read a part's index from its file, and remove that. It can be too large for the job's store."""
    metadata = dcp.FileSystemReader(part).read_metadata()
    (part / ".metadata").unlink()
    for stored in metadata.storage_data.values():
        stored.relative_path = (part / stored.relative_path).relative_to(part.parent.parent).as_posix()
    return metadata


def join_parts(data: Path, count: int) -> Metadata:
    whole, *others = (_taken_index(data / str(rank)) for rank in range(count))
    for part in others:
        whole.storage_data |= part.storage_data
        for key, tensor in part.state_dict_metadata.items():
            assert isinstance(tensor, TensorStorageMetadata)
            joined: Any = whole.state_dict_metadata.setdefault(key, dataclasses.replace(tensor, chunks=[]))
            joined.chunks += tensor.chunks
    whole.storage_meta = None  # it names the path that was written to
    return whole


def commit(whole: Metadata, data: Path) -> None:
    index = pickle.dumps(whole)
    with open(data / "metadata", "wb") as file:
        file.write(index + _MARK + hashlib.sha256(index).digest())
        file.flush()
        os.fsync(file.fileno())
    for folder in (*filter(Path.is_dir, data.iterdir()), data):
        _flush(folder)
    os.replace(data / "metadata", data.parent / ".metadata")
    _flush(data.parent)
    for older in set(data.parent.glob(_DATA)) - {data}:
        shutil.rmtree(older, ignore_errors=True)  # the save stands, and the next one tries again


def _flush(folder: Path) -> None:
    """Put a folder's names on the disk, or a power cut could keep the deletion of the old data and not the new."""
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # some network file systems cannot
        os.fsync(descriptor)
    os.close(descriptor)


def read_index(folder: Path) -> Metadata:
    """Return the checkpoint's index, if it is intact and its files are all there."""
    if not (folder / ".metadata").is_file():
        raise FileNotFoundError(
            f"{folder} holds no finished checkpoint: it has no .metadata. For safetensors, use tpcompile.load_weights."
        )
    index, marked, digest = (folder / ".metadata").read_bytes().rpartition(_MARK)
    if marked and hashlib.sha256(index).digest() != digest:
        raise damaged(folder, "its .metadata does not match its checksum")
    ends: dict[str, int] = {}
    try:
        metadata = dcp.FileSystemReader(folder).read_metadata()
        for stored in metadata.storage_data.values():
            ends[stored.relative_path] = max(ends.get(stored.relative_path, 0), stored.offset + stored.length)
    except Exception as error:  # a damaged pickle can raise anything
        raise damaged(folder, "its .metadata is truncated or unreadable") from error
    if "tpcompile.format" not in metadata.state_dict_metadata:
        raise ValueError(f"tpcompile.save did not write {folder}. Load it with torch.distributed.checkpoint.load.")
    for name, end in ends.items():
        size = (folder / name).stat().st_size if (folder / name).is_file() else 0
        if size < end:
            raise damaged(folder, f"{name} has {size} of its {end} bytes")
    return metadata


def items_under(metadata: Metadata, *prefixes: str) -> list[MetadataIndex]:
    return [item for item in metadata.storage_data if item.fqn.startswith(prefixes)]


def first_damage(folder: Path, metadata: Metadata, items: Sequence[MetadataIndex]) -> str | None:
    """Say which of the stored items is the first that fails its checksums, or that torch cannot read."""
    for item in items:
        stored = metadata.storage_data[item]
        with open(folder / stored.relative_path, "rb") as file:
            file.seek(stored.offset)
            data = file.read(stored.length)
        if not _is_intact(data, isinstance(metadata.state_dict_metadata.get(item.fqn), TensorStorageMetadata)):
            return f"{item.fqn} in {stored.relative_path} does not match its checksum"
    return None


def _is_intact(data: bytes, is_tensor: bool) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # Under `torch.serialization.set_crc32_options(False)` they are all zero.
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip() is not None:
                return False
        torch.load(io.BytesIO(data), "cpu", weights_only=is_tensor)  # it reads headers that `zipfile` passes over
    except MemoryError:
        raise
    except Exception:
        return False
    return True


def damaged(folder: Path, what: str) -> ValueError:
    return ValueError(f"The checkpoint in {folder} is damaged: {what}. Nothing was loaded.")


def read(state: dict[str, Any], folder: Path) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        dcp.load(state, checkpoint_id=folder, no_dist=True)
