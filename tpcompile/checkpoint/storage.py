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
import re
import shutil
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from tpcompile.checkpoint import pickles
from tpcompile.compat.distributed import save_alone
from tpcompile.tensors import ShardedTensor

_DATA = "data-" + "[0-9a-f]" * 32
#: It stands between the pickle in `.metadata` and its SHA-256. Unpickling stops before both.
_MARK = b"tpcompile sha256"


def require_own(folder: Path) -> None:
    if (folder / ".metadata").exists() and not any(folder.glob(_DATA)):
        raise FileExistsError(f"{folder} holds a checkpoint that tpcompile.save did not write. Choose another folder.")


def write_part(state: dict[str, Any], part: Path, on_host: bool) -> Metadata:
    """Write a checkpoint of this rank's boxes alone, and return its index.

    torch's own saves, also `async_save`, would open a socket from rank 0 to every other.
    """
    # To copy ahead, the writer would open a stream on its thread's device.
    writer = dcp.FileSystemWriter(part, per_thread_copy_ahead=0) if on_host else dcp.FileSystemWriter(part)
    metadata = save_alone(state, writer)
    (part / ".metadata").unlink()
    _flush(part)
    for stored in metadata.storage_data.values():
        stored.relative_path = (part / stored.relative_path).relative_to(part.parent.parent).as_posix()
    return metadata


def joined(parts: list[Metadata]) -> Metadata:
    whole, *others = parts
    for part in others:
        whole.storage_data |= part.storage_data
        whole.planner_data |= part.planner_data
        for key, tensor in part.state_dict_metadata.items():
            assert isinstance(tensor, TensorStorageMetadata)
            stored: Any = whole.state_dict_metadata.setdefault(key, dataclasses.replace(tensor, chunks=[]))
            stored.chunks += tensor.chunks
    whole.storage_meta = None  # it names the path that was written to
    return whole


def commit(whole: Metadata, data: Path) -> None:
    index = pickle.dumps(whole)
    with open(data / "metadata", "wb") as file:
        file.write(index + _MARK + hashlib.sha256(index).digest())
        file.flush()
        os.fsync(file.fileno())
    _flush(data)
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


class Reader(dcp.FileSystemReader):
    """A finished checkpoint, whose index is intact. It opens only the files that it is asked about."""

    def __init__(self, folder: Path, weights_only: bool = True, device: torch.device | None = None) -> None:
        super().__init__(folder)
        self.folder, self.weights_only, self.device = folder, weights_only, device
        if not (folder / ".metadata").is_file():
            raise FileNotFoundError(
                f"{folder} holds no finished checkpoint: it has no .metadata. For safetensors, use "
                "tpcompile.load_weights."
            )
        data = (folder / ".metadata").read_bytes()
        index, marked, digest = data.rpartition(_MARK)
        if marked and hashlib.sha256(index).digest() != digest:
            raise self.damaged("its .metadata does not match its checksum")
        if not any(folder.glob(_DATA)) and any(folder.glob("*.distcp")):
            raise ValueError(f"tpcompile.save did not write {folder}. Load it with torch.distributed.checkpoint.load.")
        #: For each file, how long it must be.
        self.ends: dict[str, int] = {}
        try:
            self.index = pickles.index_from(data)
            for stored in self.index.storage_data.values():
                name = stored.relative_path
                self.ends[name] = max(self.ends.get(name, 0), stored.offset + stored.length)
        except Exception as error:  # a damaged pickle can raise anything
            raise self.damaged("its .metadata is truncated or unreadable") from error

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        """torch's own method would read the file again, and unpickle anything."""
        return self.index

    def damaged(self, what: str) -> ValueError:
        return ValueError(f"The checkpoint in {self.folder} is damaged: {what}. Nothing was loaded.")

    def shapes_under(self, prefix: str) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the tensors whose keys start so, by the rest of their keys."""
        return {
            key.removeprefix(prefix): tuple(stored.size)
            for key, stored in self.index.state_dict_metadata.items()
            if key.startswith(prefix) and isinstance(stored, TensorStorageMetadata)
        }

    def described(self, key: str) -> tuple[tuple[int, ...], torch.dtype]:
        if not isinstance(stored := self.index.state_dict_metadata.get(key), TensorStorageMetadata):
            raise self.damaged(f"it has no tensor {key}")
        return tuple(stored.size), stored.properties.dtype

    def _bytes(self, item: MetadataIndex) -> bytes:
        stored = self.index.storage_data[item]
        with open(self.folder / stored.relative_path, "rb") as file:
            file.seek(stored.offset)
            return file.read(stored.length)

    def first_damage(self, keys: Collection[str], rank: int = 0, ranks: int = 1) -> str | None:
        """Say what is wrong with the first of these keys' items that is short, fails its checksums or cannot be read.

        A rank takes its share of the items, which lie in a few neighbouring files.
        """
        items = [item for item in self.index.storage_data if item.fqn in keys]
        items = items[len(items) * rank // ranks : len(items) * (rank + 1) // ranks]
        for name in dict.fromkeys(self.index.storage_data[item].relative_path for item in items):
            size = (self.folder / name).stat().st_size if (self.folder / name).is_file() else 0
            if size < self.ends[name]:
                return f"{name} has {size} of its {self.ends[name]} bytes"
        for item in items:
            is_tensor = isinstance(self.index.state_dict_metadata.get(item.fqn), TensorStorageMetadata)
            if not _is_intact(self._bytes(item), is_tensor):
                return f"{item.fqn} in {self.index.storage_data[item].relative_path} does not match its checksum"
        return None

    def require_intact(self, keys: Collection[str]) -> None:
        if damage := self.first_damage(set(keys)):
            raise self.damaged(damage)

    @contextlib.contextmanager
    def unpickling(self) -> Iterator[None]:
        """Have the error about an object that `weights_only` refuses say what to do."""
        try:
            yield
        except pickle.UnpicklingError as error:
            if not self.weights_only:
                raise
            named = re.search(r"GLOBAL (\S+)", str(error))
            raise pickle.UnpicklingError(
                f"The checkpoint in {self.folder} holds {f'a {named[1]}' if named else 'an object'}, which is neither "
                "a tensor nor plain data. Unpickling it could run code, so nothing was loaded. If you trust the "
                "checkpoint, pass weights_only=False, or allow the class with torch.serialization.add_safe_globals."
            ) from error

    def value(self, key: str) -> Any:
        """Return an item that is no tensor."""
        self.require_intact([key])
        with self.unpickling():
            return pickles.archive_from(self._bytes(MetadataIndex(key)), self.weights_only)

    def archive(self, key: str) -> Any:
        """Return the value whose `torch.save` archive is stored as a tensor of bytes."""
        self.require_intact([key])
        data = pickles.archive_from(self._bytes(MetadataIndex(key, [0])), True)
        with self.unpickling():
            return pickles.archive_from(data.numpy().tobytes(), self.weights_only, self.device)

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Read the stored values into tensors. One without elements needs no stored item."""
        wanted = {key: tensor for key, tensor in tensors.items() if tensor.numel()}
        for key in wanted:
            self.described(key)  # torch would unpickle any other kind of item
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dcp.load(wanted, storage_reader=self, no_dist=True)
        for tensor in tensors.values():
            if isinstance(tensor, ShardedTensor):
                tensor.shard.writes += 1


def _is_intact(data: bytes, is_tensor: bool) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # Under `torch.serialization.set_crc32_options(False)` they are all zero.
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip() is not None:
                return False
        pickles.archive_from(data, weights_only=True)  # it reads headers that `zipfile` passes over
    except MemoryError:
        raise
    except Exception as error:
        return not is_tensor and isinstance(error, pickle.UnpicklingError)
    return True
