"""A block's all-gather over dp. Large weights arrive in the memory from which products read them. The pieces of small
ones are packed into one message, and the ranks' messages unpacked into weights.

What does not change between steps is worked out once, and each copy is one kernel for all the weights. The host pays
for every call here three times in each block.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tpcompile.compat.dispatch import foreach_copy
from tpcompile.distributed import Axes, Layout, collectives, identifiers
from tpcompile.tensors import hosted
from tpcompile.tensors.coded import CODE
from tpcompile.tensors.pieces import summed_in

#: GPU kernels take their fast paths only for operands that start on a multiple of this many bytes.
_ALIGNMENT = 16
#: From this many elements on, copying a weight takes longer than one more collective in the block's launch.
LARGE = 2**22


@dataclass(frozen=True)
class Group:
    """Weights that are gathered into one buffer, and so are freed together."""

    indices: tuple[int, ...]
    #: Where each starts in the buffer, in bytes, and last the buffer's size.
    offsets: tuple[int, ...]
    regathered: bool


@dataclass(frozen=True)
class BlockSpec:
    #: Those of the layouts, or all but dp for a rank's own experts.
    axes: Axes
    layouts: tuple[Layout, ...]
    #: The dtype in which each weight is gathered.
    dtypes: tuple[torch.dtype, ...]
    #: Whether each is freed after forward and gathered again. The others live as long as autograd holds them.
    regathered: tuple[bool, ...]
    #: The large weights. Each is a collective of its own within the block's launch, and so needs no staging copies.
    alone: tuple[int, ...] = ()
    reduce_dtype: torch.dtype = torch.float32
    #: The weights whose gradients come to a `wide.receiver`.
    received: tuple[int, ...] = ()
    #: Whether it is the last block of its graph.
    is_last: bool = False
    #: How many of the ranks along dp have terms of one gradient, as cp peers do. Those are summed, and not averaged.
    terms: int = 1
    #: The weights that backward reads, and that stay gathered until then.
    kept: tuple[int, ...] = ()
    #: Under a memory budget, the weights that do not train. They get buffers of their own, which may outlive a step.
    frozen: tuple[int, ...] = ()
    #: Whether the memory budget keeps them all from call to call. Only a report's graph says so.
    lasts: bool = False
    #: Whether the pieces are on the host.
    is_offloaded: bool = False
    #: Whether it holds a rank's own experts, and its segment has a block of other weights before it.
    is_second: bool = False

    @cached_property
    def coded(self) -> list[int]:
        """The weights in float8. Their scales follow the receivers among a gather's results."""
        return [at for at, dtype in enumerate(self.dtypes) if dtype == CODE]

    @cached_property
    def owners(self) -> list[int]:
        """For each of a gather's results, the weight whose slice, receiver or scales it is."""
        return [*range(len(self.layouts)), *self.received, *self.coded]

    def receiver_dtype(self, stored: torch.dtype) -> torch.dtype:
        return summed_in(stored, self.reduce_dtype) if self.axes.dp.size > 1 else stored

    @property
    def gathers(self) -> bool:
        """Whether the weights are read from buffers. Otherwise each piece is a whole tp slice on the device."""
        return self.axes.dp.size > 1 or self.is_offloaded

    def keeping(self) -> "BlockSpec":
        """Return the spec of a block that gathers nothing again."""
        again = (at for at, is_regathered in enumerate(self.regathered) if is_regathered)
        return replace(self, regathered=(False,) * len(self.regathered), kept=(*self.kept, *again))

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [layout.slice_shape() if layout.axes == self.axes else layout.own_shape for layout in self.layouts]

    @cached_property
    def strides(self) -> list[list[int]]:
        return [[math.prod(shape[dim + 1 :]) for dim in range(len(shape))] for shape in self.shapes]

    @cached_property
    def piece_bytes(self) -> list[int]:
        """What a rank sends of each weight."""
        return [layout.piece_numel * dtype.itemsize for layout, dtype in zip(self.layouts, self.dtypes, strict=True)]

    @cached_property
    def groups(self) -> list[Group]:
        members: dict[tuple[bool, bool, int], list[int]] = defaultdict(list)
        for index, regathered in enumerate(self.regathered):
            members[regathered, index in self.frozen, index if index in self.alone and not regathered else -1].append(
                index
            )
        groups = []
        for (regathered, *_), indices in members.items():
            sizes = (-(-self.axes.dp.size * self.piece_bytes[at] // _ALIGNMENT) * _ALIGNMENT for at in indices)
            groups.append(Group(tuple(indices), tuple(itertools.accumulate(sizes, initial=0)), regathered))
        return groups

    def sent_bytes(self, again: bool) -> list[int]:
        """Return what a rank puts into each all-gather of forward or, with `again`, of backward."""
        sent = {at: size for at, size in enumerate(self.piece_bytes) if self.regathered[at] or not again}
        alone = [size for at, size in sent.items() if at in self.alone]
        return [*alone, identifiers.BYTES + sum(sent.values()) - sum(alone)] if sent and self.axes.dp.size > 1 else []


class Buffer:
    """The memory of a group's gathered weights. Autograd saves views of it, so it is freed by shrinking its storage."""

    def __init__(self, spec: BlockSpec, group: Group, device: torch.device) -> None:
        self.spec, self.group = spec, group
        self._bytes = torch.empty(group.offsets[-1], dtype=torch.uint8, device=device)
        self._storage = self._bytes.untyped_storage()
        # Through `.data`, because autograd must not see a refill as a write.
        data, ranks, widths = self._bytes.data, spec.axes.dp.size, spec.piece_bytes
        #: Each weight as `[dp, bytes]`.
        self.rows = {
            index: data.as_strided((ranks, widths[index]), (widths[index], 1), offset)
            for index, offset in zip(group.indices, group.offsets, strict=False)
        }

    def weights(self) -> dict[int, Tensor]:
        """Return each weight's tp slice, by its index in the block."""
        spec, weights = self.spec, {}
        typed = {dtype: self._bytes.view(dtype) for dtype in set(spec.dtypes)}
        for index, offset in zip(self.group.indices, self.group.offsets, strict=False):
            dtype = spec.dtypes[index]
            view = typed[dtype].as_strided(spec.shapes[index], spec.strides[index], offset // dtype.itemsize)
            weights[index] = view.detach()
        return weights

    def allocate(self) -> None:
        if not self._storage.nbytes():
            self._storage.resize_(self.group.offsets[-1])

    def free(self) -> None:
        self._storage.resize_(0)


def fill(buffers: Sequence[Buffer], pieces: Sequence[Tensor]) -> None:
    """Fill `buffers` where dp has one rank, and so its pieces are all there is."""
    for buffer in buffers:
        buffer.allocate()
        for index, rows in buffer.rows.items():
            rows.view(-1).view(buffer.spec.dtypes[index]).copy_(hosted.on_device(pieces[index]))


def start_filling(
    buffers: Sequence[Buffer], stored: Sequence[Tensor], keys: identifiers.Keys, spec: BlockSpec,
    checks: identifiers.Checks,
) -> collectives.Pending:  # fmt: skip
    """Start the all-gathers that fill `buffers`."""
    axis = spec.axes.dp
    rows = {index: row for buffer in buffers for index, row in buffer.rows.items()}
    pieces = {index: hosted.on_device(stored[index]) for index in rows}
    alone = [index for index in spec.alone if index in rows]
    order, message = _packed([index for index in sorted(rows) if index not in alone], pieces, keys, spec)
    for buffer in buffers:
        buffer.allocate()
    # A piece that must be cast is written to its own place among the ranks', and gathered from there.
    cast = {at: rows[at][axis.rank] for at in alone if pieces[at].dtype != spec.dtypes[at]}
    if cast:
        foreach_copy([row.view(spec.dtypes[at]) for at, row in cast.items()], [pieces[at] for at in cast])
    parts = [*(cast[at] if at in cast else pieces[at].view(torch.uint8) for at in alone), message]
    checks.before("gather", tuple(map(len, parts)))
    received = [*map(rows.__getitem__, alone), message.new_empty(axis.size, len(message))]
    arrive = collectives.start_gather(parts, received, axis, identifiers.name_in(keys[0]))

    def unpack() -> Tensor:
        senders = message.new_empty(axis.size, identifiers.BYTES)
        widths = [*(spec.piece_bytes[index] for index in order), identifiers.BYTES]
        torch.split_with_sizes_copy(arrive(), widths, dim=1, out=[*(rows[index] for index in order), senders])
        parts.clear()  # an offloaded piece's copy had to last until now
        checks.gathered(senders, keys)
        return senders

    return unpack


def _packed(
    indices: list[int], pieces: Mapping[int, Tensor], keys: identifiers.Keys, spec: BlockSpec
) -> tuple[list[int], Tensor]:
    """The order of the pieces in the message, and the message: those that are cast, the others, and the identifier."""
    casts: dict[tuple[torch.dtype, torch.dtype], list[int]] = defaultdict(list)
    plain: list[int] = []
    for index in indices:
        stored, wanted = pieces[index].dtype, spec.dtypes[index]
        (plain if stored == wanted else casts[stored, wanted]).append(index)
    identifier = identifiers.as_bytes(keys, next(iter(pieces.values())).device)
    message = identifier.new_empty(sum(spec.piece_bytes[index] for index in indices) + identifiers.BYTES)
    order: list[int] = []
    start = 0
    for (_, dtype), members in sorted(casts.items(), key=lambda cast: -cast[0][1].itemsize):  # so that all are aligned
        counts = [spec.layouts[index].piece_numel for index in members]
        stop = start + sum(counts) * dtype.itemsize
        foreach_copy(message[start:stop].view(dtype).split_with_sizes(counts), [pieces[at] for at in members])
        order, start = order + members, stop
    torch.cat([*(pieces[index].view(torch.uint8) for index in plain), identifier], out=message[start:])
    return order + plain, message
