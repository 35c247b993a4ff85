"""Gathered weights that a memory budget keeps from one call to the next, for as long as their pieces do not change."""

from collections.abc import Hashable, Sequence
from weakref import ref

from tpcompile.compat.autograd import version
from tpcompile.ops.staging import BlockSpec, Buffer, Group
from tpcompile.tensors import Shard


def key_of(spec: BlockSpec, shards: Sequence[Shard]) -> Hashable:
    """Return what is equal for blocks that can read each other's buffers."""
    return spec.dtypes, *spec.groups, *(shard.key for shard in shards)


class Stamp:
    """A piece as it was when it was gathered. A write shows in the shard's count or in the piece's version."""

    def __init__(self, shard: Shard) -> None:
        self.piece, self.counts = ref(shard.piece), (shard.writes, version(shard.piece))

    def holds_for(self, shard: Shard) -> bool:
        return self.piece() is shard.piece and self.counts == (shard.writes, version(shard.piece))


class Kept:
    """One block's buffers. None is ever filled again, because an earlier forward's backward may still read it."""

    def __init__(self) -> None:
        self.buffers: dict[Group, tuple[Buffer, dict[int, Stamp]]] = {}

    @property
    def nbytes(self) -> int:
        return sum(group.offsets[-1] for group in self.buffers)

    def put(self, buffer: Buffer, shards: Sequence[Shard]) -> None:
        self.buffers[buffer.group] = buffer, {at: Stamp(shards[at]) for at in buffer.group.indices}

    def current(self, shards: Sequence[Shard]) -> dict[Group, Buffer]:
        """Let go of the buffers whose pieces have changed, and return the others."""
        for group, (_, stamps) in list(self.buffers.items()):
            if not all(stamp.holds_for(shards[at]) for at, stamp in stamps.items()):
                del self.buffers[group]
        return {group: buffer for group, (buffer, _) in self.buffers.items()}
