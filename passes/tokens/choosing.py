"""Choose a batch's tokens on the host, from the findings of its survey.

Rows are sorted so that those with a common prefix are neighbours, and each gives the live places that the row before it
does not share. A token then stands for a run of rows, from its `first` to its `last`.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpcompile.ops.sparse_attention import holds
from tpcompile.passes.tokens.survey import Findings, Head, Mask

Array = NDArray[Any]
#: Skipping is worth its indices and its second compile if the dense work is this many times as much.
_GAIN = 1.1
_SEES_ALL = "A padded place is read, and attention's mask is a bias, under which that place may see every token."


@dataclass
class Tokens:
    """What the host has found out about a batch."""

    #: How many places are computed, and why no more are skipped, as sentences.
    notes: list[str]
    #: The inputs of the compact graph, in its order. There are none if the batch runs as it is.
    inputs: list[Array] = field(default_factory=list)
    #: The counts of tokens and of each head's rows, in units.
    sizes: list[int] = field(default_factory=list)
    #: For each place, whether it is computed. `None` if all are that deferred logits hold.
    computed: Array | None = None
    #: How many places are not computed.
    skipped: int = 0

    def __str__(self) -> str:
        return " ".join(self.notes)


def choose(findings: Findings, unit: int, skips_padding: bool, keeps_logits: bool, is_whole: bool = True) -> Tokens:
    """`unit` is what counts are rounded up to. With `keeps_logits`, deferred logits are taken to be read.

    Unless the graph `is_whole`, its results go on to more of the model, which may mix the places.
    """
    rows, columns = grid = findings.grid.shape[:2]
    masks = [_for_all_rows(mask, rows) for mask in findings.masks]
    seen = np.logical_or.reduce([np.zeros(grid, bool), *map(_seen, masks)])
    # A hidden place before a visible one predicts it, which a loss outside the model may count.
    shown = seen | np.pad(seen[:, 1:], ((0, 0), (0, 1))) if masks else np.ones(grid, bool)
    needed, held, notes = np.zeros(grid, bool), np.zeros(grid, bool), list[str]()
    for kind, reader, places in findings.reads:
        marks = np.zeros(rows * columns + 1, bool)
        marks[places] = True
        read = marks[:-1].reshape(grid)
        if kind != "op" and skips_padding and is_whole:
            read &= shown
        elif kind == "deferred" and not keeps_logits:
            held |= read
            continue
        needed |= read
        if (read & ~shown).any() and not notes:
            notes.append(_why_padding_is_computed(kind, reader, is_whole))
    is_causal = not any(map(_sees_ahead, masks))
    is_before_read = np.logical_or.accumulate(needed[:, ::-1], 1)[:, ::-1]
    live = needed | ((seen | findings.looks_back) & (is_before_read if is_causal else is_before_read[:, :1]))
    if any(mask.is_soft and (live & ~_may_hold(mask, *[mask.numbers] * 2, *[mask.limits] * 2)).any() for mask in masks):
        return Tokens([f"All {rows * columns:,} are computed.", *notes, _SEES_ALL])
    order, first, last = _runs_of_equal_rows(findings, masks, is_causal)
    if rows > 1 and (why := findings.never_equal or (None if is_causal else "tokens see later ones")):
        notes.append(f"No prefix is shared, because {why}.")

    before = np.cumsum(np.pad(live[order], ((1, 0), (0, 0))), 0)
    is_live = np.take_along_axis(before, last + 1, 0) > np.take_along_axis(before, first, 0)
    is_token = is_live & (first == np.arange(rows)[:, None])
    count, places = int(is_token.sum()), rows * columns
    # Full rows share their first token, and their last ones have no label.
    if not count or count * _GAIN > places or places - count <= 2 * rows:
        return Tokens([f"All {places:,} are computed.", *notes])
    numbers = np.take_along_axis(np.cumsum(is_token).reshape(grid) - 1, first, 0)
    # A dead place gets any token, and no gradient. Different ones keep a GPU's additions of zeros apart.
    spread, computed = np.empty(grid, np.int64), np.empty(grid, bool)
    spread[order], computed[order] = np.where(is_live, numbers, np.arange(places).reshape(grid) % count), is_live
    picked = _padded((order[:, None] * columns + np.arange(columns))[is_token], unit)
    inputs, sizes = [picked, spread.ravel()], [len(picked) // unit]
    run = [_padded(each[is_token], unit, rows) for each in (first, last)]
    for mask in (mask for mask in masks if not mask.is_soft):
        own_numbers, own_limits = (each.reshape(len(each), -1)[:, picked] for each in mask[:2])
        inputs += [
            np.stack([*own_numbers, run[0], -run[1]])[:, None],
            np.stack([*own_limits, run[0], -run[0]])[:, None],
        ]
    for head in findings.heads:
        inputs += _rows_of(head, spread.ravel(), unit, bool((first != last).any()))
        sizes.append(len(inputs[-2]) // unit)
    notes.insert(0, f"{count:,} of {places:,} are computed.")
    return Tokens(notes, inputs, sizes, computed if (held & ~computed).any() else None, places - count)


def _for_all_rows(mask: Mask, rows: int) -> Mask:
    numbers, limits = (np.broadcast_to(each, (len(each), rows, each.shape[2])) for each in mask[:2])
    return Mask(numbers, limits, *mask[2:])


def _why_padding_is_computed(kind: str, reader: str, is_whole: bool) -> str:
    if kind == "op":
        return f"Padding is computed, because {reader} reads it."
    if not is_whole:
        return "Padding is computed, because the model reads the results behind a graph break."
    if kind == "deferred":
        return "Padding is computed, because the logits are read. Call the model inside skip_padding()."
    advice = "Call the model inside skip_padding(), or pass use_cache=False if that is a KV cache."
    return f"Padding is computed, because {reader} holds it. {advice}"


def _may_hold(mask: Mask, least: Array, most: Array, tightest: Array, widest: Array) -> Array:
    """Return whether the formula may hold for numbers and limits within these bounds."""
    return np.asarray(holds(mask.clauses, least <= widest, most > tightest))


def _seen(mask: Mask) -> Array:
    """Return the places that any query of their row may see."""
    bounds = mask.limits.min(-1, keepdims=True), mask.limits.max(-1, keepdims=True)
    return _may_hold(mask, mask.numbers, mask.numbers, *bounds)


def _sees_ahead(mask: Mask) -> bool:
    later, limits = mask.numbers[..., :0:-1], mask.limits[..., -2::-1]
    return bool(
        _may_hold(mask, np.minimum.accumulate(later, -1), np.maximum.accumulate(later, -1), limits, limits).any()
    )


def _runs_of_equal_rows(findings: Findings, masks: list[Mask], is_causal: bool) -> tuple[Array, Array, Array]:
    """Return an order of the rows and, for each place in that order, the first and last row that has an equal one."""
    rows, columns = findings.grid.shape[:2]
    order, common = np.arange(rows), np.zeros(rows + 1, np.int64)
    if findings.never_equal is None:
        keys = [each.transpose(1, 2, 0) for mask in masks for each in mask[:2]]
        for key in findings.keys:
            key = key.view(np.int64) if key.dtype == np.float64 else key
            key = key if key.shape[1] > 1 else np.unique(key, axis=0, return_inverse=True)[1].reshape(rows, 1, 1)
            keys.append(np.broadcast_to(key, (rows, columns, key.shape[2])))
        table = np.concatenate([findings.grid, *keys], 2, dtype=np.int64)
        order = np.array(sorted(range(rows), key=lambda row: table[row].tobytes()))
        agrees = np.logical_and.accumulate((table[order[1:]] == table[order[:-1]]).all(2), 1)
        common[1:-1] = agrees.sum(1) if is_causal else agrees[:, -1] * columns
    is_new, numbers = np.arange(columns) >= common[:, None], np.arange(rows)[:, None]
    first = np.maximum.accumulate(np.where(is_new[:-1], numbers, 0), 0)
    return order, first, np.minimum.accumulate(np.where(is_new[1:], numbers, rows)[::-1], 0)[::-1]


def _rows_of(head: Head, spread: Array, unit: int, has_equals: bool) -> list[Array]:
    """Return the tokens of a head's distinct rows, their labels, how often each counts, and each dense row's number."""
    table = np.stack([*(spread[places[:, 0]] for places in head.places), head.target])[:, head.valid]
    order, is_new = np.arange(table.shape[1]), np.ones(table.shape[1], bool)
    if has_equals and head.merges:
        table = table[:, order := np.lexsort(table[::-1])]
        is_new[1:] = (table[:, 1:] != table[:, :-1]).any(0)
    numbers, back = np.cumsum(is_new) - 1, np.arange(len(head.valid)) % max(1, is_new.sum())
    back[np.flatnonzero(head.valid)[order]] = numbers
    return [*(_padded(each, unit, 0) for each in (*table[:, is_new], np.bincount(numbers))), back]


def _padded(values: Array, unit: int, fill: int | None = None) -> Array:
    """Fill a vector up to whole units, and to two at least. By default the last value is repeated."""
    length = max(2, -(-len(values) // unit)) * unit
    return np.concatenate([values, np.full(length - len(values), values[-1] if fill is None else fill)])
