"""Weights whose tp slices stay on the device for a whole `gathered` block, so that dp and pp send none of them."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tpcompile.distributed import collectives, identifiers
from tpcompile.ops import scaling, staging
from tpcompile.ops.keeping import Stamp
from tpcompile.tensors import Shard, ShardedTensor, coded

#: The weights are gathered about so many bytes at a time, which bounds the staging copies.
_BUCKET_BYTES = 2**28


class Slice:
    """One weight's tp slice: as it was gathered, and cast once to each other dtype in which it is read."""

    def __init__(self, shard: Shard, values: Tensor) -> None:
        self.stamp, self.dtype, self.copies = Stamp(shard), values.dtype, {values.dtype: values}

    def of(self, shard: Shard, dtype: torch.dtype) -> Tensor:
        if not self.stamp.holds_for(shard):
            raise _changed(shard)
        if dtype not in self.copies and self.dtype == coded.CODE:  # as by code that is not compiled
            codes, scales = self.copies[self.dtype], scaling.codes_of(shard).scales
            return coded.widened(codes.view(-1), scales, codes.shape, shard.layout.own_block, dtype).view(codes.shape)
        if dtype not in self.copies:
            if self.dtype != shard.piece.dtype:
                raise RuntimeError(
                    f"{shard.name} was gathered in {self.dtype}, but is now read in {dtype}. Enter tpcompile.gathered "
                    "under the same autocast as the calls inside it."
                )
            with torch.inference_mode(False), torch.no_grad():
                self.copies[dtype] = self.copies[self.dtype].to(dtype)
        return self.copies[dtype]


def _changed(shard: Shard) -> RuntimeError:
    return RuntimeError(
        f"{shard.name} has changed inside tpcompile.gathered or generate, which keep it gathered. Step the optimizer, "
        "and load or merge weights, outside that block."
    )


def slice_of(parameter: ShardedTensor, dtype: torch.dtype) -> Tensor:
    """Return a gathered weight's tp slice. A graph without gradients calls this in place of a block's gather."""
    if (gathered := (shard := parameter.shard).gathered) is None:
        raise _changed(shard)
    return gathered.of(shard, dtype)


def require_unchanged(shards: Sequence[Shard]) -> None:
    for shard in shards:
        if shard.gathered is None or not shard.gathered.stamp.holds_for(shard):
            raise _changed(shard)


def is_whole(shard: Shard) -> bool:
    """Whether the piece is the tp slice already, and on the device."""
    return shard.layout.is_here and shard.layout.axes.dp.size == 1 and not shard.is_offloaded


def nbytes(shard: Shard, dtype: torch.dtype) -> int:
    return math.prod(shard.layout.slice_shape()) * dtype.itemsize


@contextlib.contextmanager
def holding(shards: Sequence[Shard], dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Gather these weights for a block, those that `dtypes` names in that dtype. A collective over dp and pp.

    Each stage gathers its own over dp, and then broadcasts them to the others.
    """
    wanted = {shard.key: dtypes.get(shard.name, shard.piece.dtype) for shard in shards}
    scaling.update([shard for shard in shards if shard.layout.scale_block])
    sent = [shard for shard in shards if shard.layout.is_here and not is_whole(shard)]
    ends = itertools.accumulate(nbytes(shard, wanted[shard.key]) for shard in sent)
    try:
        with torch.inference_mode(False), torch.no_grad():
            for shard in filter(is_whole, shards):
                piece = scaling.piece_in(shard, wanted[shard.key]).to(wanted[shard.key])
                shard.gathered = Slice(shard, piece.view(shard.layout.slice_shape()).detach())
            for _, bucket in itertools.groupby(zip(ends, sent, strict=True), lambda at: at[0] // _BUCKET_BYTES):
                _gather([shard for _, shard in bucket], wanted)
            for shard in shards:
                _share_with_stages(shard, wanted[shard.key])
        yield
    finally:
        for shard in shards:
            shard.gathered = None


def _share_with_stages(shard: Shard, dtype: torch.dtype) -> None:
    layout = shard.layout
    if layout.is_here:
        collectives.broadcast(shard.gathered.of(shard, dtype), layout.axes.pp, source=layout.stage)
    else:
        blank = torch.empty(layout.slice_shape(), dtype=dtype, device=shard.piece.device)
        shard.gathered = Slice(shard, collectives.broadcast(blank, layout.axes.pp, source=layout.stage))


def _gather(shards: list[Shard], dtypes: Mapping[str, torch.dtype]) -> None:
    layouts, keys = tuple(shard.layout for shard in shards), tuple(shard.key for shard in shards)
    axes, pieces = layouts[0].axes, [scaling.piece_in(shard, dtypes[shard.key]) for shard in shards]
    alone = tuple(at for at, layout in enumerate(layouts) if layout.piece_numel * axes.dp.size >= staging.LARGE)
    spec = staging.BlockSpec(axes, layouts, tuple(map(dtypes.__getitem__, keys)), (True,) * len(shards), alone)
    buffer = staging.Buffer(spec, spec.groups[0], pieces[0].device)
    if axes.dp.size == 1:
        staging.fill([buffer], pieces)
    else:
        staging.start_filling([buffer], pieces, keys, spec, identifiers.Checks(axes.dp, at_once=True))()
    for at, values in buffer.weights().items():
        shards[at].gathered = Slice(shards[at], values)
