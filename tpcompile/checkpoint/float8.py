"""Weights in FP8 files. They read as their dense values, and a frozen weight in float8 takes their codes and scales."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tpcompile.checkpoint.lazy import Index, Lazy
from tpcompile.tensors import Shard, boxes, hosted
from tpcompile.tensors.coded import CODE, CodedTensor, Codes, Frozen


@dataclass(frozen=True)
class Published:
    """The `origin` of such a weight. It lasts while transformers stacks experts and joins their gates and ups."""

    codes: Lazy
    #: Given a vector of indices for each dimension, it returns the scales of the elements at their crossings.
    scales_at: Callable[[Sequence[Tensor]], Tensor]
    #: How many elements share a scale along each dimension. 0 stands for all.
    block: tuple[int, ...]

    def unsqueezed(self, dim: int) -> Published:
        def scales_at(places: Sequence[Tensor]) -> Tensor:
            return self.scales_at([*places[:dim], *places[dim + 1 :]]).unsqueeze(dim)

        return Published(self.codes.unsqueeze(dim), scales_at, (*self.block[:dim], 1, *self.block[dim:]))  # type: ignore[arg-type]

    @staticmethod
    def joined(parts: Sequence[Published], dim: int) -> Published:
        ends = [0, *itertools.accumulate(part.codes.shape[dim] for part in parts)]

        def scales_at(places: Sequence[Tensor]) -> Tensor:
            found, wanted = [], places[dim]
            for part, (start, stop) in zip(parts, itertools.pairwise(ends), strict=True):
                if len(own := wanted[(start <= wanted) & (wanted < stop)] - start):
                    found.append(part.scales_at([*places[:dim], own, *places[dim + 1 :]]))
            return torch.cat(found, dim)

        block = list(map(math.gcd, *(part.block for part in parts)))
        block[dim] = math.gcd(block[dim], *ends[1:-1])
        return Published(torch.cat([part.codes for part in parts], dim), scales_at, tuple(block))  # type: ignore[arg-type]


def weight_of(codes: Lazy, scales: Lazy, key: str, usual_block: tuple[int, ...]) -> Lazy:
    """Return the weight of FP8 values that have a scale for the tensor, for each channel or for each block."""
    counts, blocks = (*scales.shape, *[1] * codes.ndim)[: codes.ndim], []
    for size, count, usual in zip(codes.shape, counts, (1,) * (codes.ndim - 2) + usual_block, strict=False):
        if -(-size // usual) != count and size % count:
            raise ValueError(f"{key} of shape {tuple(scales.shape)} does not fit blocks of {tuple(codes.shape)}.")
        blocks.append(usual if -(-size // usual) == count else size // count)

    def scales_at(places: Sequence[Tensor]) -> Tensor:
        factors = scales.whole().view(counts)
        factors = (factors.float() - 127).exp2() if factors.dtype == torch.uint8 else factors.float()
        for dim, (wanted, block) in enumerate(zip(places, blocks, strict=True)):
            factors = factors.index_select(dim, wanted // block)
        return factors

    def read(index: Index) -> Tensor:
        return scales_at([torch.arange(span.start, span.stop) for span in index]).mul_(codes.read(index).float())

    block = tuple(step * (count > 1) for step, count in zip(blocks, counts, strict=True))
    origin = Published(codes, scales_at, block) if codes.dtype == CODE else None
    return Lazy(codes.shape, torch.float32, read, origin=origin)


def take_codes(shard: Shard, source: Lazy) -> bool:
    """Give a frozen weight in float8 the codes and scales of its source, if that has any."""
    published, layout = source.origin, shard.layout
    if not isinstance(published, Published) or source.settled() is not source:
        return False
    block = [step or size for step, size in zip(published.block, layout.shape, strict=True)]
    if len(block) > 2 and tuple(block) != layout.shape:
        block[0] = 1  # so that a rank's own experts have scales of their own
    layout, device = replace(layout, scale_block=tuple(block)), shard.piece.device
    piece = torch.zeros(layout.piece_numel, dtype=CODE, device=device)
    for box in boxes.held(layout):
        box.within(piece).copy_(published.codes.read(box.index))
    places = [torch.arange(size) for size in layout.shape]
    if cut := layout.cut:
        places[cut.dim] = places[cut.dim][cut.mask[layout.axes.tp.rank]]
    scales = published.scales_at([each[::step] for each, step in zip(places, layout.own_block, strict=True)])
    codes = Codes(hosted.placed(piece, shard.is_offloaded), scales.to(device).contiguous(), layout)
    shard.piece, shard.layout = CodedTensor(Frozen(codes, shard.piece.dtype)), layout
    return True
