"""The report as one HTML file that needs no network."""

import statistics
from collections import Counter
from dataclasses import dataclass
from importlib import resources

import jinja2

from tpcompile.inspection.diff import Op, Section
from tpcompile.inspection.facts import Facts, collective_totals, cost_rows, human

_WIDTH, _HEIGHT, _COLUMN, _LINE, _MARGIN = 160, 36, 172, 52, 24
#: Wider layers would shrink the drawing until it cannot be read.
_ACROSS = 3


@dataclass(frozen=True)
class _Box:
    #: The row of the section, which its counterpart shares.
    row: int
    status: str
    op: Op
    x: float
    y: float


@dataclass(frozen=True)
class _Drawing:
    boxes: list[_Box]
    edges: list[str]
    width: float
    height: float


def _drawings(section: Section) -> list[_Drawing]:
    """Lay out both sides as their union, so that counterparts stand in the same place."""
    sides = [
        {op.id: (at, op) for at, row in enumerate(section.rows) if (op := getattr(row, s))} for s in ("before", "after")
    ]
    edges = [[(ops[name][0], at) for at, op in ops.values() for name in op.inputs if name in ops] for ops in sides]
    # The gathered weights feed half the block, and an edge to each reader would hide the rest.
    edges[1] = [(a, b) for a, b in edges[1] if (op := section.rows[a].after) and op.op != "flat_gather"]
    count, union = len(section.rows), sorted({edge for side in edges for edge in side if edge[0] < edge[1]})
    places = _places(_layers(count, union), union)
    width, height = (
        max(place[axis] for place in places) + size + _MARGIN for axis, size in enumerate((_WIDTH, _HEIGHT))
    )

    def curve(source: int, target: int, drawn: list[int]) -> str:
        (x, y), (u, v) = places[source], places[target]
        x, u, y = x + _WIDTH / 2, u + _WIDTH / 2, y + _HEIGHT
        passes_a_box = any(y < places[at][1] < v and abs(places[at][0] + _WIDTH / 2 - x) < _WIDTH / 2 for at in drawn)
        bow = _WIDTH * 0.85 if passes_a_box and abs(x - u) < _WIDTH else 0
        return f"M{x:.0f},{y:.0f} C{x + bow:.0f},{(y + v) / 2:.0f} {u + bow:.0f},{(y + v) / 2:.0f} {u:.0f},{v:.0f}"

    return [
        _Drawing(
            [_Box(at, section.rows[at].status, op, *places[at]) for at, op in ops.values()],
            [curve(*edge, [at for at, _ in ops.values()]) for edge in own],
            width,
            height,
        )
        for ops, own in zip(sides, edges, strict=True)
    ]


def _layers(count: int, edges: list[tuple[int, int]]) -> list[int]:
    """Put each node in the first layer below its inputs that has room, or with no input, just above its reader."""
    layers, filled = [0] * count, Counter[int]()
    readers = {target for _, target in edges}
    for node in sorted(readers):
        layers[node] = 1 + max(layers[source] for source, target in edges if target == node)
        while filled[layers[node]] >= _ACROSS:
            layers[node] += 1
        filled[layers[node]] += 1
    for node in set(range(count)) - readers:
        layers[node] = min((layers[target] - 1 for source, target in edges if source == node), default=0)
    return layers


def _places(layers: list[int], edges: list[tuple[int, int]]) -> list[tuple[float, float]]:
    """Centre each layer, and order its nodes by where their inputs stand, so that few edges cross."""
    across: dict[int, float] = {}
    for layer in range(max(layers) + 1):
        pulls = {at: [across[a] for a, b in edges if b == at] for at, its in enumerate(layers) if its == layer}
        members = sorted(pulls, key=lambda at: statistics.fmean(pulls[at] or [_ACROSS]))
        across |= {at: index - len(members) / 2 for index, at in enumerate(members)}
    left = min(across.values())
    return [(_MARGIN + (across[at] - left) * _COLUMN, _MARGIN + layer * _LINE) for at, layer in enumerate(layers)]


def render(report: Facts) -> str:
    source = resources.files("tpcompile.inspection").joinpath("page.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["human"] = human
    return environment.from_string(source).render(
        report=report,
        costs=cost_rows(report),
        collectives=collective_totals(report),
        sections=[(section, _drawings(section)) for section in report.sections],
        box_size=(_WIDTH, _HEIGHT),
    )
