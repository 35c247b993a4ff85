"""Attention under a mask that is never written out, on kernels that skip the tiles which it hides.

The mask is a formula of *comparisons*. Each has a number for every key and a limit for every query, and holds where
the number is at most the limit. Causal order, padding, documents and windows are all made of those. The formula is in
conjunctive normal form, written as in DIMACS: comparisons count from 1, a minus negates one, and 0 ends a clause.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tpcompile.compat import attention
from tpcompile.compat.dispatch import is_being_compiled
from tpcompile.ops.pairs import define

_GPU_TILE, _CPU_TILE = 128, 32
#: On the CPU one call takes at most these queries, and ends where the hidden scores would cost as much as another.
_MOST_QUERIES, _SCORES_PER_CALL = 256, 8192


def holds(clauses: Sequence[int], true: Any, false: Any) -> Any:
    """Evaluate a formula, given for each comparison where it counts as true, and where as false."""
    members = (list(group) for is_clause, group in itertools.groupby(clauses, bool) if is_clause)
    literals = ([true[at - 1] if at > 0 else false[-at - 1] for at in clause] for clause in members)
    return functools.reduce(operator.and_, (functools.reduce(operator.or_, each) for each in literals))


def visible(numbers: Tensor, limits: Tensor, clauses: Sequence[int]) -> Tensor:
    """Write out `[..., queries, keys]`, from `[comparisons, ..., keys]` and `[comparisons, ..., queries]`."""
    true = numbers[..., None, :] <= limits[..., None]
    return holds(clauses, true, ~true)


def _tiles(numbers: Tensor, limits: Tensor, clauses: Sequence[int], size: int) -> tuple[Tensor, Tensor]:
    """Return for each tile whether any of it may be visible, and whether all of it surely is."""

    def bounds(values: Tensor) -> tuple[Tensor, Tensor]:
        last = values[..., -1:].expand(-1, -1, -values.shape[-1] % size)
        return torch.cat([values, last], -1).unflatten(-1, (-1, size)).aminmax(dim=-1)

    (least, most), (tightest, widest) = bounds(numbers), bounds(limits)
    ever, always = least[..., None, :] <= widest[..., None], most[..., None, :] <= tightest[..., None]
    return holds(clauses, ever, ~always), holds(clauses, always, ~ever)


@torch.library.custom_op("tpcompile::visible_tiles", mutates_args=())
def _visible_tiles(numbers: Tensor, limits: Tensor, clauses: list[int]) -> list[Tensor]:
    """Return the tables of flex attention's `BlockMask`: counts and places of partial and full tiles, both ways."""
    some, full = _tiles(numbers, limits, clauses, _GPU_TILE)
    full[:, limits.shape[-1] // _GPU_TILE :] = False  # as in torch's own masks, a tile past the end is partial
    full[..., numbers.shape[-1] // _GPU_TILE :] = False
    tables = []
    for tiles in (some & ~full, full, (some & ~full).mT, full.mT):
        places = (~tiles).contiguous().argsort(stable=True)
        tables += [tiles.sum(-1, dtype=torch.int32)[:, None], places.int()[:, None]]
    return tables


@_visible_tiles.register_fake
def _(numbers: Tensor, limits: Tensor, clauses: list[int]) -> list[Tensor]:
    rows, columns = ((each.shape[-1] + _GPU_TILE - 1) // _GPU_TILE for each in (limits, numbers))
    sizes = [(rows,), (rows, columns)] * 2 + [(columns,), (columns, rows)] * 2
    return [numbers.new_empty((numbers.shape[1], 1, *each), dtype=torch.int32) for each in sizes]


def _groups(seen: list[int]) -> Iterator[tuple[int, int]]:
    """Join rows of tiles, each with a bit for every tile that it sees. Give each group's top and bottom."""
    top = 0
    while top < len(seen):
        bottom, joined, needed = top + 1, seen[top], seen[top].bit_count()
        while needed and bottom < min(len(seen), top + _MOST_QUERIES // _CPU_TILE):
            wider, more = joined | seen[bottom], seen[bottom].bit_count()
            hidden = (bottom + 1 - top) * wider.bit_count() - needed - more
            if not more or hidden > max(_SCORES_PER_CALL / _CPU_TILE**2, needed / 16):
                break
            bottom, joined, needed = bottom + 1, wider, needed + more
        if needed:
            yield top, bottom
        top = bottom


def _calls(like: Tensor, numbers: Tensor, limits: Tensor, clauses: list[int]) -> Iterator[tuple[Any, Any, Any]]:
    """Give for each call of the CPU's flash kernel the index of its queries, that of its keys, and its own mask."""
    if not like.numel() or not numbers.numel():
        return
    some, full = (each.numpy() for each in _tiles(numbers, limits, clauses, _CPU_TILE))
    bits = [[int.from_bytes(row, "little") for row in rows] for rows in np.packbits(some, -1, "little")]
    for seen, alike in itertools.groupby(range(len(some)), bits.__getitem__):
        members = list(alike)
        rows = slice(members[0], members[-1] + 1) if len(some) > 1 else slice(None)
        for top, bottom in _groups(seen):
            tiles = np.flatnonzero(some[members[0], top:bottom].any(0))
            queries, keys = slice(top * _CPU_TILE, bottom * _CPU_TILE), _keys_in(tiles, numbers.shape[-1])
            own_numbers, own_limits, mask = numbers[:, rows, keys], limits[:, rows, queries], None
            if len(partial := np.flatnonzero(~full[rows, top:bottom, tiles].all((0, 1)))):
                edge = slice(partial[0] * _CPU_TILE, (partial[-1] + 1) * _CPU_TILE)
                mask = like.new_zeros(own_limits.shape[1], 1, own_limits.shape[2], own_numbers.shape[2])
                mask[:, 0, :, edge].masked_fill_(~visible(own_numbers[..., edge], own_limits, clauses), -torch.inf)
            yield (rows, slice(None), queries), (rows, slice(None), keys), mask


def _keys_in(tiles: Any, count: int) -> slice | Tensor:
    """Return the index of the keys in these tiles. It copies them only across a gap, as after a shared prefix."""
    if tiles[-1] - tiles[0] == len(tiles) - 1:
        return slice(tiles[0] * _CPU_TILE, (tiles[-1] + 1) * _CPU_TILE)
    keys = (tiles[:, None] * _CPU_TILE + np.arange(_CPU_TILE)).ravel()
    return torch.from_numpy(keys[keys < count])


def _taken(tensor: Tensor, index: Any) -> Tensor:
    rows, _, keys = index
    return (
        tensor[index] if isinstance(keys, slice) else tensor[rows].transpose(1, 2).index_select(1, keys).transpose(1, 2)
    )


def _add_at(total: Tensor, index: Any, term: Tensor) -> None:
    rows, _, keys = index
    if isinstance(keys, slice):
        total[index].add_(term)
    else:
        total[rows].transpose(1, 2).index_add_(1, keys, term.transpose(1, 2).to(total.dtype))


def _blank(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return zeros with the tokens outside the heads in memory, as attention's kernels have them."""
    return like.new_zeros(like.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)


def _blank_results(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _blank(query), query.new_zeros(query.shape[:-1], dtype=torch.promote_types(query.dtype, torch.float32))


def _packed(*tensors: Tensor) -> Iterator[Tensor]:
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors)


@torch.library.custom_op("tpcompile::attention_by_tiles", mutates_args=())
def _by_tiles(
    query: Tensor, key: Tensor, value: Tensor, numbers: Tensor, limits: Tensor, clauses: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    (result, lse), (query, key, value) = _blank_results(query), _packed(query, key, value)
    for own, seen, mask in _calls(query, numbers, limits, clauses):
        given = query[own], _taken(key, seen), _taken(value, seen)
        result[own], lse[own] = attention.CPU_FLASH(*given, attn_mask=mask, scale=scale)
    return result, lse


@torch.library.custom_op("tpcompile::attention_by_tiles_backward", mutates_args=())
def _by_tiles_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, numbers: Tensor, limits: Tensor, result: Tensor,
    lse: Tensor, clauses: list[int], scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    d_query, d_key, d_value = _blank(query), _blank(key, lse.dtype), _blank(value, lse.dtype)
    grad, query, key, value, result = _packed(grad, query, key, value, result)
    for own, seen, mask in _calls(query, numbers, limits, clauses):
        given = grad[own], query[own], _taken(key, seen), _taken(value, seen), result[own], lse[own]
        d_query[own], *terms = attention.CPU_FLASH_BACKWARD(*given, 0.0, False, attn_mask=mask, scale=scale)
        _add_at(d_key, seen, terms[0])
        _add_at(d_value, seen, terms[1])
    return d_query, d_key.to(key.dtype), d_value.to(value.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[5:]


_by_tiles.register_fake(_blank_results)
_by_tiles_backward.register_fake(lambda grad, *inputs: tuple(map(_blank, inputs[:3])))
_by_tiles.register_autograd(
    lambda ctx, grad, _: (*_by_tiles_backward(grad, *ctx.saved_tensors, *ctx.options), *[None] * 4), setup_context=_save
)


def has_kernel(query: Tensor, value: Tensor) -> bool:
    sizes = query.shape[-1], value.shape[-1]
    if not all(isinstance(size, int) for size in sizes):
        return False
    return query.is_cpu or (query.is_cuda and query.dtype != torch.float64 and 16 <= min(sizes) <= max(sizes) <= 256)


def _sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, numbers: Tensor, limits: Tensor, tiles: list[Tensor],
    clauses: list[int], scale: float,
) -> Tensor:  # fmt: skip
    def is_visible(row: Tensor, head: Tensor, own: Tensor, seen: Tensor, *vectors: Tensor) -> Tensor:
        row = row if len(vectors[0]) > 1 else torch.zeros_like(row)
        true = [number[row, seen] <= limit[row, own] for number, limit in zip(vectors[::2], vectors[1::2], strict=True)]
        return holds(clauses, true, [~each for each in true])

    if query.is_cpu:
        width = max(query.shape[-1], value.shape[-1])  # the kernel takes one width
        padded = (F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x for x in (query, key, value))
        result = _by_tiles(*padded, numbers, limits, clauses, scale)[0][..., : value.shape[-1]]
    elif is_being_compiled(query) and query.shape[1]:
        vectors = tuple(each for pair in zip(numbers, limits, strict=True) for each in pair)
        result = attention.flex(query, key, value, tiles, _GPU_TILE, is_visible, vectors, scale)
    else:  # uncompiled, flex attention would hold all scores
        key, value = (x.repeat_interleave(query.shape[1] // max(1, x.shape[1]), 1) for x in (key, value))
        mask = visible(numbers, limits, clauses)[:, None]
        result = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return result.transpose(1, 2).contiguous().transpose(1, 2)


visible_tiles = torch.ops.tpcompile.visible_tiles.default
#: Heads may be grouped. `tiles` are `visible_tiles` on a GPU, which all layers share, and none on the CPU.
sparse_attention = define(
    "sparse_attention(Tensor query, Tensor key, Tensor value, Tensor numbers, Tensor limits, Tensor[] tiles, "
    "int[] clauses, float scale) -> Tensor",
    _sparse_attention,
)
