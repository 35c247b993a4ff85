"""What a checkpoint holds beside the weights: `extra`, and the buffers and other entries of a `state_dict`.

Each rank has its own, and gets it back. Ranks with equal values share one stored archive. Sharded tensors inside a
value are stored as weights are, so that any mesh can read them.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tpcompile.checkpoint import pickles
from tpcompile.checkpoint.storage import Reader
from tpcompile.compat.dispatch import keystr, tree_flatten_with_path, tree_map_only, tree_unflatten
from tpcompile.distributed import Axes, Layout
from tpcompile.tensors import Shard, ShardedTensor, hosted

#: In an archive a sharded tensor is a string: its key in the checkpoint, which starts so.
_SHARDED = "tpcompile.sharded."


def entries_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a `state_dict` that are handed back whole, and not copied into the model's tensors."""
    return {key: each for key, each in state.items() if key.endswith("_extra_state") or not isinstance(each, Tensor)}


def buffers_of(state: Mapping[str, Any]) -> dict[str, Tensor]:
    whole = entries_of(state)
    return {key: each for key, each in state.items() if key not in whole and not isinstance(each, ShardedTensor)}


@dataclass(frozen=True)
class Note:
    """What the checkpoint's table says of one rank's value."""

    key: str
    #: For each sharded tensor in it, a parameter that was sharded alike, if there was one.
    sharded: dict[str, str | None]


def pack(name: str, value: Any, model: nn.Module) -> tuple[Note, dict[str, Tensor]]:
    """Return the note of a value, and the tensors to store: its archive as bytes, and the sharded ones in it."""
    leaves, structure = tree_flatten_with_path(value)
    keys = [f"{_SHARDED}{name}{keystr(path)}" if isinstance(leaf, ShardedTensor) else None for path, leaf in leaves]
    found = {key: leaf.detach() for key, (_, leaf) in zip(keys, leaves, strict=True) if key}
    if found:
        value = tree_unflatten([key or leaf for key, (_, leaf) in zip(keys, leaves, strict=True)], structure)
    alike = {p.shard.layout: path for path, p in model.named_parameters() if found and isinstance(p, ShardedTensor)}
    data = pickles.archive_of(value)
    note = Note(
        f"tpcompile.{name}.{hashlib.sha256(data).hexdigest()[:32]}",
        {key: alike.get(tensor.shard.layout) for key, tensor in found.items()},
    )
    return note, found | {note.key: torch.frombuffer(bytearray(data), dtype=torch.uint8)}


def unpack(note: Note, reader: Reader, model: nn.Module, axes: Axes) -> Any:
    value = reader.archive(note.key)
    layouts = {name: p.shard.layout for name, p in model.named_parameters() if isinstance(p, ShardedTensor)}
    is_offloaded = any(p.shard.is_offloaded for p in model.parameters() if isinstance(p, ShardedTensor))

    def blank(key: str, like: str | None) -> Tensor:
        shape, dtype = reader.described(key)
        layout = layouts[like] if like in layouts and layouts[like].shape == shape else Layout(shape, axes.storage)
        piece = torch.zeros(layout.piece_numel, dtype=dtype, device=reader.device)
        return ShardedTensor(Shard(hosted.placed(piece, is_offloaded), layout))

    tensors = {key: blank(key, like) for key, like in note.sharded.items()}
    reader.require_intact(list(tensors))
    reader.fill(tensors)
    return tree_map_only(str, lambda text: tensors.get(text, text), value) if tensors else value


def saved_as(axes: Axes, places: Sequence[tuple[int, int]]) -> int | None:
    """Return the rank of the save whose values this one gets, given their ranks along the data axes and among peers.

    With another number of data ranks there is none. With another number of peers it is the first of them.
    """
    data_ranks, peers = (max(each) + 1 for each in zip(*places, strict=True))
    own = axes.data.rank, axes.peers.rank if peers == axes.peers.size else 0
    return places.index(own) if data_ranks == axes.data.size else None
