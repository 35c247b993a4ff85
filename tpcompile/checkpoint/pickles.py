"""Unpickling that runs no code from the file, as `torch.load` does with `weights_only=True`."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import metadata

from tpcompile.compat.distributed import StorageInfo, safe_globals

_OF_AN_INDEX = {
    f"{each.__module__}.{each.__name__}": each
    for each in (*vars(metadata).values(), StorageInfo)
    if isinstance(each, type) and each.__module__.startswith("torch.distributed.checkpoint.")
}


class _Restricted(pickle.Unpickler):
    """It reads plain pickles, which torch's restricted reader cannot, and allows what that allows."""

    def __init__(self, data: bytes, also: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.allowed = {**safe_globals(), **also}

    def find_class(self, module: str, name: str) -> Any:
        if (found := self.allowed.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")
        return found


def index_from(data: bytes) -> metadata.Metadata:
    """Return the index that a checkpoint's `.metadata` holds."""
    return _Restricted(data, _OF_AN_INDEX).load()


def plain_from(data: bytes, weights_only: bool) -> Any:
    """Return what `pickle.dumps` was given."""
    if not weights_only:
        return pickle.loads(data)
    # torch's function of this name would unpickle anything.
    return _Restricted(data, {"torch.storage._load_from_bytes": lambda inner: archive_from(inner, True)}).load()


def archive_from(data: bytes, weights_only: bool, device: torch.device | None = None) -> Any:
    """Return what `torch.save` was given. Tensors of any accelerator go to `device`."""

    def placed(storage: Any, place: str) -> Any:
        return storage if device is None or place == "cpu" else storage.to(device=device)

    return torch.load(io.BytesIO(data), placed, weights_only=weights_only)


def archive_of(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()
