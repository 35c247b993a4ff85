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

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcompile.compat import attention
from tpcompile.compat.dispatch import is_being_compiled
from tpcompile.ops.pairs import define

_GPU_TILE, _CPU_TILE = 128, 32
#: On the CPU one call takes at most these queries, and ends where the hidden scores would cost as much as another.
_MOST_QUERIES, _SCORES_PER_CALL = 256, 8192


def _holds(clauses: Sequence[int], true: Any, false: Any) -> Tensor:
    """Evaluate a formula, given for each comparison where it counts as true, and where as false."""
    members = (list(group) for is_clause, group in itertools.groupby(clauses, bool) if is_clause)
    literals = ([true[at - 1] if at > 0 else false[-at - 1] for at in clause] for clause in members)
    return functools.reduce(operator.and_, (functools.reduce(operator.or_, each) for each in literals))


def visible(numbers: Tensor, limits: Tensor, clauses: Sequence[int]) -> Tensor:
    """Write out `[..., queries, keys]`, from `[comparisons, ..., keys]` and `[comparisons, ..., queries]`."""
    true = numbers[..., None, :] <= limits[..., None]
    return _holds(clauses, true, ~true)


def _tiles(numbers: Tensor, limits: Tensor, clauses: Sequence[int], size: int) -> tuple[Tensor, Tensor]:
    """Return for each tile whether any of it may be visible, and whether all of it surely is."""

    def bounds(values: Tensor) -> tuple[Tensor, Tensor]:
        last = values[..., -1:].expand(-1, -1, -values.shape[-1] % size)
        return torch.cat([values, last], -1).unflatten(-1, (-1, size)).aminmax(dim=-1)

    (least, most), (tightest, widest) = bounds(numbers), bounds(limits)
    ever, always = least[..., None, :] <= widest[..., None], most[..., None, :] <= tightest[..., None]
    return _holds(clauses, ever, ~always), _holds(clauses, always, ~ever)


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


def _rectangles(starts: list[int], ends: list[int]) -> Iterator[tuple[int, int, int, int]]:
    """Join rows of tiles, each with its visible range, into rectangles: top, bottom, left and right."""
    top = 0
    while top < len(starts):
        bottom, left, right, needed = top + 1, starts[top], ends[top], ends[top] - starts[top]
        while needed > 0 and bottom < min(len(starts), top + _MOST_QUERIES // _CPU_TILE):
            wider, more = (min(left, starts[bottom]), max(right, ends[bottom])), ends[bottom] - starts[bottom]
            hidden = (bottom + 1 - top) * (wider[1] - wider[0]) - needed - more
            if more <= 0 or hidden > max(_SCORES_PER_CALL / _CPU_TILE**2, needed / 16):
                break
            bottom, (left, right), needed = bottom + 1, wider, needed + more
        if needed > 0:
            yield top, bottom, left, right
        top = bottom


def _calls(like: Tensor, numbers: Tensor, limits: Tensor, clauses: list[int]) -> Iterator[tuple[Any, Any, Any]]:
    """Return for each call of the CPU's flash kernel the index of its queries, that of its keys, and its own mask."""
    if not like.numel() or not numbers.numel():
        return
    some, full = _tiles(numbers, limits, clauses, _CPU_TILE)
    places = torch.arange(some.shape[-1])
    starts, ends = places.where(some, len(places)).amin(-1).tolist(), (places + 1).where(some, 0).amax(-1).tolist()
    for ranges, alike in itertools.groupby(range(len(some)), lambda row: (starts[row], ends[row])):
        members = list(alike)
        rows = slice(members[0], members[-1] + 1) if len(some) > 1 else slice(None)
        for top, bottom, left, right in _rectangles(*ranges):
            queries, keys = slice(top * _CPU_TILE, bottom * _CPU_TILE), slice(left * _CPU_TILE, right * _CPU_TILE)
            own_numbers, own_limits, mask = numbers[:, rows, keys], limits[:, rows, queries], None
            if partial := (~full[rows, top:bottom, left:right]).any((0, 1)).nonzero().flatten().tolist():
                edge = slice(partial[0] * _CPU_TILE, (partial[-1] + 1) * _CPU_TILE)
                mask = like.new_zeros(own_limits.shape[1], 1, own_limits.shape[2], own_numbers.shape[2])
                mask[:, 0, :, edge].masked_fill_(~visible(own_numbers[..., edge], own_limits, clauses), -torch.inf)
            yield (rows, slice(None), queries), (rows, slice(None), keys), mask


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
        result[own], lse[own] = attention.CPU_FLASH(query[own], key[seen], value[seen], attn_mask=mask, scale=scale)
    return result, lse


@torch.library.custom_op("tpcompile::attention_by_tiles_backward", mutates_args=())
def _by_tiles_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, numbers: Tensor, limits: Tensor, result: Tensor,
    lse: Tensor, clauses: list[int], scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    d_query, d_key, d_value = _blank(query), _blank(key, lse.dtype), _blank(value, lse.dtype)
    grad, query, key, value, result = _packed(grad, query, key, value, result)
    for own, seen, mask in _calls(query, numbers, limits, clauses):
        given = grad[own], query[own], key[seen], value[seen], result[own], lse[own]
        d_query[own], *terms = attention.CPU_FLASH_BACKWARD(*given, 0.0, False, attn_mask=mask, scale=scale)
        d_key[seen].add_(terms[0])
        d_value[seen].add_(terms[1])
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
        return _holds(clauses, true, [~each for each in true])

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
