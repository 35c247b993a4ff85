"""A section's two graphs as boxes and edges. They are drawn at their own size, so that their text can be read.

Each is laid out twice: with up to three boxes side by side, and in one column for a narrow window.
"""

import itertools
import re
import statistics
import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from tpcompile.inspection.diff import Op, Section
from tpcompile.inspection.tables import sent_by

WIDTH, LINE = 188, 15
_COLUMN, _GAP, _MARGIN, _LETTERS = 196, 16, 10, 27
#: So many boxes fit side by side in half of a laptop's window.
_ACROSS = 3
#: In one column, the room on the right for the edges that pass boxes.
_BESIDE = 80
_JOINED = "\N{NO-BREAK SPACE}"
_PHASES = {"forward": "", "again": "again: ", "backward": "back: "}

_Point = tuple[float, float]
_Edge = tuple[int, int]


@dataclass(frozen=True)
class _Box:
    #: The row of the section, which its counterpart shares.
    row: int
    style: str
    lines: list[str]
    #: All that is known of the op, for its details and the search.
    words: str
    wide: _Point
    narrow: _Point

    @property
    def height(self) -> int:
        return _height(self.lines)


@dataclass(frozen=True)
class _Layout:
    edges: list[str]
    width: float
    height: float


@dataclass(frozen=True)
class _Drawing:
    boxes: list[_Box]
    wide: _Layout
    narrow: _Layout


def _height(lines: list[str]) -> int:
    return LINE * len(lines) + 7


def _lines(op: Op) -> list[str]:
    """Wrap a box's text. A placement stays with its axis, and a size with its unit."""
    texts = ["↻ " * op.is_repeated + op.label, " ".join([op.shape, re.sub(r"\b ", _JOINED, op.placement)])]
    texts += [_PHASES[phase] + _JOINED.join(what.rsplit(" ", 1)) for phase, what in sent_by(op.collectives)]
    lines = (line for text in texts for line in textwrap.wrap(text.strip(), _LETTERS, break_on_hyphens=False))
    return [line.replace(_JOINED, " ") for line in lines]


def _words(op: Op, reasons: Mapping[str, str]) -> str:
    """Return lines, of which the first two are the op and its value."""
    lines = [op.label, " · ".join(filter(None, (op.op, op.shape, op.placement or op.kind)))]
    lines += ["runs again in backward (recomputed)"] * op.is_repeated
    lines += [f"{phase}: {what}" for phase, what in sent_by(op.collectives)]
    lines += [f"in {op.module}"] * bool(op.module) + [f"at {op.source}"] * bool(op.source)
    for weight in op.weights:
        reason = reasons.get(weight.rpartition(" [")[0]) if op.layer else None
        lines.append(f"reads {weight}" + f": {reason}" * bool(reason))
    return "\n".join(lines)


def of_section(section: Section, reasons: Mapping[str, str]) -> list[_Drawing]:
    """Lay out both sides as their union, so that counterparts stand in the same place. `reasons` are by weight."""
    sides = [
        {op.id: (at, op) for at, row in enumerate(section.rows) if (op := getattr(row, s))} for s in ("before", "after")
    ]
    edges = [[(ops[name][0], at) for at, op in ops.values() for name in op.inputs if name in ops] for ops in sides]
    # The gathered weights feed half the block, and an edge to each reader would hide the rest.
    edges[1] = [(a, b) for a, b in edges[1] if (op := section.rows[a].after) and op.op != "flat_gather"]
    count, union = len(section.rows), sorted({edge for side in edges for edge in side if edge[0] < edge[1]})
    heights = [max(_height(_lines(op)) for op in (row.before, row.after) if op) for row in section.rows]
    wide, narrow = (_places(layers, union, heights) for layers in (_layers(count, union), list(range(count))))

    def box(at: int, op: Op) -> _Box:
        row = section.rows[at]
        style = max((each.phase for each in op.collectives), default=row.status) + " again" * op.is_repeated
        return _Box(at if row.into is None else row.into, style, _lines(op), _words(op, reasons), wide[at], narrow[at])

    def layout(places: list[_Point], curves: list[str], beside: int) -> _Layout:
        height = max(y + own for (_, y), own in zip(places, heights, strict=True)) + _MARGIN
        return _Layout(curves, max(x for x, _ in places) + WIDTH + _MARGIN + beside, height)

    drawings = []
    for ops, own in zip(sides, edges, strict=True):
        drawn = {at: _height(_lines(op)) for at, op in ops.values()}
        drawings.append(
            _Drawing(
                [box(at, op) for at, op in ops.values()],
                layout(wide, [_curve(edge, wide, drawn) for edge in own], 0),
                layout(narrow, [_arc(edge, narrow, drawn) for edge in own], _BESIDE),
            )
        )
    return drawings


def _curve(edge: _Edge, places: list[_Point], heights: dict[int, int]) -> str:
    """Return the path from the foot of one box to the head of another. `heights` has the boxes that are drawn."""
    (x, y), (u, v) = places[edge[0]], places[edge[1]]
    x, u, y = x + WIDTH / 2, u + WIDTH / 2, y + heights[edge[0]]
    passes_a_box = any(y < places[at][1] < v and abs(places[at][0] + WIDTH / 2 - x) < WIDTH / 2 for at in heights)
    bow = WIDTH * 0.68 if passes_a_box and abs(x - u) < WIDTH else 0
    return f"M{x:.0f},{y:.0f} C{x + bow:.0f},{(y + v) / 2:.0f} {u + bow:.0f},{(y + v) / 2:.0f} {u:.0f},{v:.0f}"


def _arc(edge: _Edge, places: list[_Point], heights: dict[int, int]) -> str:
    """Return an edge's path in one column. It goes round the boxes between its ends, the wider the more they are."""
    if not (passed := sum(min(edge) < at < max(edge) for at in heights)):
        return _curve(edge, places, heights)
    x, (y, v) = places[edge[0]][0] + WIDTH, (places[at][1] + heights[at] / 2 for at in edge)
    far = x + _BESIDE * 1.3 * passed / (passed + 3)
    return f"M{x:.0f},{y:.0f} C{far:.0f},{y:.0f} {far:.0f},{v:.0f} {x:.0f},{v:.0f}"


def _layers(count: int, edges: list[_Edge]) -> list[int]:
    """Put each node in the first layer that has room below its inputs or, with no input, not above the node before."""
    layers, filled = [0] * count, Counter[int]()
    for node in range(count):
        sources = [layers[source] for source, target in edges if target == node]
        layers[node] = 1 + max(sources) if sources else layers[max(0, node - 1)]
        while filled[layers[node]] >= _ACROSS:
            layers[node] += 1
        filled[layers[node]] += 1
    return layers


def _places(layers: list[int], edges: list[_Edge], heights: list[int]) -> list[_Point]:
    """Centre each layer, and order its nodes by where their inputs stand, so that few edges cross."""
    across: dict[int, float] = {}
    for layer in range(max(layers) + 1):
        pulls = {at: [across[a] for a, b in edges if b == at] for at, its in enumerate(layers) if its == layer}
        members = sorted(pulls, key=lambda at: statistics.fmean(pulls[at] or [_ACROSS]))
        across |= {at: index - len(members) / 2 for index, at in enumerate(members)}
    left = min(across.values())
    tallest = (max(h for h, its in zip(heights, layers, strict=True) if its == at) for at in range(max(layers) + 1))
    tops = list(itertools.accumulate((height + _GAP for height in tallest), initial=_MARGIN))
    return [(_MARGIN + (across[at] - left) * _COLUMN, tops[layer]) for at, layer in enumerate(layers)]
