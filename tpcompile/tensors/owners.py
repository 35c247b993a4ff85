"""Work on whole matrices that is dealt out to the ranks, as Muon's orthogonalization is."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tpcompile.distributed import Axis, Layout, collectives
from tpcompile.tensors import pieces
from tpcompile.tensors.sharded import Shard, ShardedTensor


def on_owners(function: Callable[[Tensor], Tensor], tensors: Sequence[ShardedTensor]) -> list[ShardedTensor]:
    """Apply a function that keeps shape and dtype to each dense tensor, on one rank of each replica.

    A stage's ranks take one of its tensors each, the largest first. Such a round takes two all-to-alls over tp and dp.
    """
    own = (at for at, tensor in enumerate(tensors) if tensor.shard.layout.is_here)
    order = sorted(own, key=lambda at: -tensors[at].numel() * min(tensors[at].shape))
    axes, results = tensors[0].shard.layout.axes, list(tensors)
    ranks = axes.tp.size * axes.dp.size
    for start in range(0, len(order), ranks):
        shards = [tensors[at].shard for at in order[start : start + ranks]]
        for at, shard, piece in zip(order[start:], shards, _round(function, shards), strict=False):
            results[at] = ShardedTensor(shard.beside(piece))
    return results


def _round(function: Callable[[Tensor], Tensor], shards: list[Shard]) -> list[Tensor]:
    tp, dp, like = shards[0].layout.axes.tp, shards[0].layout.axes.dp, shards[0].piece
    dealt = [shards[rank * tp.size : (rank + 1) * tp.size] for rank in range(dp.size)]
    sizes = [[shard.layout.piece_numel for shard in each] for each in dealt]
    layouts = [shard.layout for shard in dealt[dp.rank]]
    arrived = _exchange([[shard.piece for shard in each] for each in dealt], [sizes[dp.rank]] * dp.size, like, dp)
    slices = [torch.cat(parts)[: _real(at)] for at, *parts in zip(layouts, *arrived, strict=True)]
    rows = list(map(pieces.padded_rows, _on_peers(function, slices, layouts, like, tp), layouts))
    arrived = _exchange([[each[rank] for each in rows] for rank in range(dp.size)], sizes, like, dp)
    return [piece for each in arrived for piece in each]


def _on_peers(
    function: Callable[[Tensor], Tensor], slices: list[Tensor], layouts: list[Layout], like: Tensor, tp: Axis
) -> list[Tensor]:
    """Have the first peer work on the first tensor, and so on. It takes and returns flattened tp slices."""
    peers = range(tp.size)
    theirs = [layouts[tp.rank].at(rank) for rank in peers] if tp.rank < len(layouts) else []
    sent = [slices[rank : rank + 1] if rank < len(layouts) and layouts[rank].cut else [] for rank in peers]
    parts = _exchange(sent, [[_real(at) for at in theirs[rank : rank + 1] if at.cut] for rank in peers], like, tp)
    if theirs and (cut := theirs[0].cut):
        shaped = [part.view(at.slice_shape(padding=False)) for [part], at in zip(parts, theirs, strict=True)]
        result = function(collectives.joined(shaped, cut))
    elif theirs:
        result = function(slices[tp.rank].view(theirs[0].shape))
    sent = [[pieces.flat_slice(result, at) for at in theirs[rank : rank + 1]] for rank in peers]
    parts = _exchange(sent, [list(map(_real, layouts[rank : rank + 1])) for rank in peers], like, tp)
    return [part for each in parts for part in each]


def _real(layout: Layout) -> int:
    return math.prod(layout.slice_shape(padding=False))


def _exchange(sent: list[list[Tensor]], expected: list[list[int]], like: Tensor, axis: Axis) -> list[list[Tensor]]:
    """Send each rank its vectors, and return those of the `expected` lengths from each."""
    if axis.size == 1:
        return sent
    message = torch.cat([like[:0], *(vector for each in sent for vector in each)])
    to, by = [sum(map(len, each)) for each in sent], list(map(sum, expected))
    received = like.new_empty(sum(by))
    collectives.exchange(message, received, to, by, axis, "sends matrices to their owners")
    return [list(part.split_with_sizes(sizes)) for part, sizes in zip(received.split(by), expected, strict=True)]
