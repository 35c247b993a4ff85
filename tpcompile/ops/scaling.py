"""Casting weights to float8: once after each change, on their pieces, so that dp gathers the codes.

A weight has one scale, from the largest of all its elements, and so the same on every mesh and on every stage. One that
trains keeps its codes beside its master. One that was frozen when it was sharded keeps only them, as a `CodedTensor`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat.dispatch import foreach_norm
from tpcompile.distributed import Axes, Layout, collectives, context, turns
from tpcompile.distributed.hosts import Hosts
from tpcompile.ops.float8 import factor_for
from tpcompile.ops.keeping import Stamp
from tpcompile.tensors import Shard, ShardedTensor, coded, hosted
from tpcompile.tensors.coded import CODE, CodedTensor, Codes, Frozen

#: cuBLAS wants a scale's address to be a multiple of 16 bytes.
_APART = 4


def codes_of(shard: Shard) -> Codes:
    return shard.piece.frozen.codes if isinstance(shard.piece, CodedTensor) else shard.cast[0]


def piece_in(shard: Shard, dtype: torch.dtype) -> Tensor:
    """Return what a gather in this dtype reads."""
    return codes_of(shard).piece if dtype == CODE else coded.plain(shard.piece)


def scales_of(parameter: ShardedTensor) -> Tensor:
    return codes_of(parameter.shard).scales


def in_8_bits(values: Iterable[Any]) -> list[Shard]:
    """Return the shards of those values that are weights in float8, in an order on which all ranks agree."""
    found = {each.shard.key: each.shard for each in values if type(each) is ShardedTensor}
    return [found[key] for key in sorted(found) if found[key].layout.scale_block]


def is_stored_in_8_bits(value: Any) -> bool:
    is_frozen = type(value) is ShardedTensor and value.shard.is_frozen and not value.requires_grad
    return is_frozen and value.shard.layout.scale_block is not None


def store(parameters: Iterable[Any]) -> None:
    """Leave frozen weights that have just been given their values with their codes alone. A collective."""
    shards = [shard for shard in in_8_bits(filter(is_stored_in_8_bits, parameters)) if not shard.is_blank]
    for shard in shards:
        shard.is_rounded, shard.cast = False, None
    update(shards)
    for shard in shards:  # also those that have got their codes from a file
        shard.is_rounded = True


def before_reading(shards: Sequence[Shard]) -> None:
    """`update`, for a graph that is about to run. Data ranks that run another serve it."""
    turns.take(f"scales {shards[0].name}", "scale", shards[0], tuple(shard.key for shard in shards))
    update(shards)


@torch.inference_mode(False)
@torch.no_grad()
def update(shards: Sequence[Shard]) -> None:
    """Cast those that have changed on any rank. One exchange between hosts, and then one all-reduce for each axis."""
    if not shards:
        return
    axes = axes_of([shard.layout for shard in shards])
    own = [at for at, shard in enumerate(shards) if _has_changed(shard)]
    changed = set[int]().union(*Hosts(axes, "scales").distinct(own, f"scales {shards[0].name}").values())
    if not (shards := [shards[at] for at in sorted(changed)]):
        return
    largest = torch.cat([_largest([shard]) for shard in shards]) if _are_coded(shards) else _largest(shards)
    for axis in axes:
        largest = collectives.all_reduce(largest, axis, "max")
    factors = factor_for(largest)[:, None]
    scales = factors.reciprocal().repeat(1, _APART)[:, :1]
    if opened := [shard.name for shard in shards if shard.is_rounded and isinstance(shard.piece, CodedTensor)]:
        context.warn_user(
            f"Weights that were stored in 8 bits have changed: {context.listed(opened, 2)}. To keep the change, they "
            "now take their own dtype's memory too. To merge adapters without that, use tpcompile.export."
        )
    for shard, factor, scale in zip(shards, factors, scales, strict=True):
        _cast(shard, factor, scale)
    hosted.release()


def axes_of(layouts: Sequence[Layout]) -> Axes:
    """Return the axes over which these weights' scales are found. A tp rank may run a module without cuts by itself."""
    axes = layouts[0].axes
    return axes.sharding if any(layout.cut for layout in layouts) else Axes(axes.dp, axes.pp)


def _are_coded(shards: Sequence[Shard]) -> bool:
    return any(isinstance(shard.piece, CodedTensor) for shard in shards)


def _has_changed(shard: Shard) -> bool:
    """A frozen weight to which its own values were written, as by resuming, goes on with the codes that it has."""
    if not isinstance(shard.piece, CodedTensor):
        return shard.cast is None or not shard.cast[1].holds_for(shard)
    frozen = shard.piece.frozen
    if frozen.written is not None and torch.equal(hosted.on_device(frozen.written), frozen.codes.values(frozen.dtype)):
        frozen.written = None
    return frozen.written is not None


def _largest(shards: Sequence[Shard]) -> Tensor:
    """Return the largest magnitude in each piece, without its padding. NaN counts as infinite, which `max` keeps."""
    parts = []
    for shard in shards:
        piece, (start, stop) = coded.plain(shard.piece), shard.layout.span
        parts.append(
            piece.new_zeros(1) if stop == start else piece if stop - start == len(piece) else piece[: stop - start]
        )
    return torch.stack(foreach_norm(parts, math.inf)).float().nan_to_num(math.inf, math.inf)


def _cast(shard: Shard, factor: Tensor, scale: Tensor) -> None:
    shard.cast, is_offloaded, layout = None, shard.is_offloaded, shard.layout
    values = hosted.on_device(coded.plain(shard.piece))
    piece = torch.mul(values, factor, out=torch.empty_like(values, dtype=CODE))  # one pass, which rounds once
    codes = Codes(hosted.placed(piece, is_offloaded), scale.expand(layout.scales_shape).contiguous(), layout)
    if shard.is_frozen and not shard.is_rounded:
        shard.piece, shard.is_rounded = CodedTensor(Frozen(codes, values.dtype)), True
        return
    if isinstance(shard.piece, CodedTensor):  # a small change, as of a moving average, would vanish in 8 bits
        shard.piece = hosted.placed(values, is_offloaded)
    shard.cast = codes, Stamp(shard)
