"""Reading what format 1 stored differently. It kept rank 0's values alone."""

from collections.abc import Mapping
from typing import Any

import torch

from tpcompile.checkpoint import pickles
from tpcompile.checkpoint.storage import Reader
from tpcompile.compat.distributed import unflattened


def details(reader: Reader) -> dict[str, Any]:
    """Return the one pickle of `extra`, the optimizer's options, the random states and the kinds of 4-bit codes."""
    data = reader.value("tpcompile.details")
    with reader.unpickling():
        return pickles.plain_from(data, reader.weights_only)


def entries(reader: Reader, like: Mapping[str, Any]) -> dict[str, Any]:
    """Return the saved values of these entries of a `state_dict`. They were stored leaf by leaf."""
    paths = {key: path for key, path in reader.index.planner_data.items() if path[0] == "model" and path[1] in like}
    shapes = reader.shapes_under("")
    tensors = {key: torch.empty(shapes[key], dtype=reader.described(key)[1]) for key in paths if key in shapes}
    reader.require_intact(tensors)
    reader.fill(tensors)
    leaves = {key: tensors[key] if key in tensors else reader.value(key) for key in paths}
    return _shaped_like(unflattened(leaves, paths).get("model", {}), like)


def _shaped_like(saved: Any, like: Any) -> Any:
    """Take from the model's own value what was not stored: the types of keys, empty dicts and tensors' devices."""
    if isinstance(saved, torch.Tensor) and isinstance(like, torch.Tensor):
        return saved.to(like.device)
    if not (isinstance(saved, dict) and isinstance(like, Mapping)):
        return saved
    keys = {str(key): key for key in like}
    empty = {key: value for key, value in like.items() if isinstance(value, Mapping) and not value}
    return empty | {keys.get(key, key): _shaped_like(value, like.get(keys.get(key))) for key, value in saved.items()}
