"""A section's two graphs as boxes and edges. They are drawn at their own size, so that their text can be read."""

import itertools
import statistics
import textwrap
from collections import Counter
from dataclasses import dataclass

from tpcompile.inspection.diff import Op, Section
from tpcompile.inspection.facts import human
from tpcompile.inspection.tables import collective_totals

WIDTH, LINE = 188, 15
_COLUMN, _GAP, _MARGIN, _LETTERS = 196, 16, 10, 28
#: So many boxes fit side by side in half of a laptop's window.
_ACROSS = 3


@dataclass(frozen=True)
class _Box:
    #: The row of the section, which its counterpart shares.
    row: int
    style: str
    lines: list[str]
    #: All that is known of the op, for its tooltip and the search.
    words: str
    x: float
    y: float

    @property
    def height(self) -> int:
        return _height(self.lines)


@dataclass(frozen=True)
class _Drawing:
    boxes: list[_Box]
    edges: list[str]
    width: float
    height: float


def _height(lines: list[str]) -> int:
    return LINE * len(lines) + 7


def _sent(op: Op) -> list[str]:
    totals = collective_totals(op.collectives)
    return [f"{phase} {f'{n} × ' * (n > 1)}{kind} {axis} {human(size)}" for phase, axis, kind, n, size in totals]


def _lines(op: Op) -> list[str]:
    value = " ".join(filter(None, (op.shape, op.kind if op.kind != "replicated" else "")))
    sent = (each.replace("forward ", "").replace("backward", "back:") for each in _sent(op))
    return [line for text in (op.label, value, *sent) for line in textwrap.wrap(text, _LETTERS)]


def _box(section: Section, at: int, op: Op, x: float, y: float) -> _Box:
    row, phases = section.rows[at], {each.phase for each in op.collectives}
    words = " · ".join(
        filter(None, (op.label, op.op, op.shape, op.kind, op.module, *op.weights, op.source, *_sent(op)))
    )
    return _Box(at if row.into is None else row.into, max(phases, default=row.status), _lines(op), words, x, y)


def of_section(section: Section) -> list[_Drawing]:
    """Lay out both sides as their union, so that counterparts stand in the same place."""
    sides = [
        {op.id: (at, op) for at, row in enumerate(section.rows) if (op := getattr(row, s))} for s in ("before", "after")
    ]
    edges = [[(ops[name][0], at) for at, op in ops.values() for name in op.inputs if name in ops] for ops in sides]
    # The gathered weights feed half the block, and an edge to each reader would hide the rest.
    edges[1] = [(a, b) for a, b in edges[1] if (op := section.rows[a].after) and op.op != "flat_gather"]
    count, union = len(section.rows), sorted({edge for side in edges for edge in side if edge[0] < edge[1]})
    heights = [max(_height(_lines(op)) for op in (row.before, row.after) if op) for row in section.rows]
    places = _places(_layers(count, union), union, heights)
    width = max(x for x, _ in places) + WIDTH + _MARGIN
    height = max(y + own for (_, y), own in zip(places, heights, strict=True)) + _MARGIN

    def curve(source: int, target: int, drawn: dict[int, Op]) -> str:
        (x, y), (u, v) = places[source], places[target]
        x, u, y = x + WIDTH / 2, u + WIDTH / 2, y + _height(_lines(drawn[source]))
        passes_a_box = any(y < places[at][1] < v and abs(places[at][0] + WIDTH / 2 - x) < WIDTH / 2 for at in drawn)
        bow = WIDTH * 0.68 if passes_a_box and abs(x - u) < WIDTH else 0
        return f"M{x:.0f},{y:.0f} C{x + bow:.0f},{(y + v) / 2:.0f} {u + bow:.0f},{(y + v) / 2:.0f} {u:.0f},{v:.0f}"

    return [
        _Drawing(
            [_box(section, at, op, *places[at]) for at, op in ops.values()],
            [curve(*edge, dict(ops.values())) for edge in own],
            width,
            height,
        )
        for ops, own in zip(sides, edges, strict=True)
    ]


def _layers(count: int, edges: list[tuple[int, int]]) -> list[int]:
    """Put each node in the first layer that has room below its inputs or, with no input, not above the node before."""
    layers, filled = [0] * count, Counter[int]()
    for node in range(count):
        sources = [layers[source] for source, target in edges if target == node]
        layers[node] = 1 + max(sources) if sources else layers[max(0, node - 1)]
        while filled[layers[node]] >= _ACROSS:
            layers[node] += 1
        filled[layers[node]] += 1
    return layers


def _places(layers: list[int], edges: list[tuple[int, int]], heights: list[int]) -> list[tuple[float, float]]:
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
