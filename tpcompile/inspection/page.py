"""The report as one HTML file that needs no network."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from tpcompile.inspection import drawing, tables
from tpcompile.inspection.diff import Section
from tpcompile.inspection.facts import Facts, ParameterRow, human, unit_for
from tpcompile.inspection.labels import LEGEND
from tpcompile.passes.memory.timeline import KINDS, Moment


class _Chart(NamedTuple):
    """Memory over the step, on 100 × 100."""

    #: The outline of each kind's band, with a step for each moment.
    areas: list[str]
    #: The height and the label of each line of the scale.
    ticks: list[tuple[float, str]]
    peak: tuple[float, float]
    #: Where backward begins.
    turn: float


def render(report: Facts) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tpcompile.inspection", "."),
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined,
    )  # fmt: skip
    reasons = {name: _reason(row, name) for row in report.parameters for name in row.names}
    return environment.get_template("page.html.jinja").render(
        report=report,
        tables=tables,
        collectives=[(*key, count, human(size)) for *key, count, size in tables.collective_totals(report.collectives)],
        chart=_chart(report.timeline),
        parameters=[_cells(row) for row in report.parameters],
        parameter_names=[[*row.names, *itertools.chain(*row.tied.values())] for row in report.parameters],
        legend=LEGEND.items(),
        sections=[
            (each, _numbers(each.repeats), drawing.of_section(each, reasons), _totals(each, report))
            for each in report.sections
        ],
        box_width=drawing.WIDTH,
        line_height=drawing.LINE,
    )


def _reason(row: ParameterRow, name: str) -> str:
    return "; ".join([f"{row.layout}, {row.reason}", *(f"tied to {other}" for other in row.tied.get(name, ()))])


def _cells(row: ParameterRow) -> tuple[str, ...]:
    name = ", ".join(filter(None, (row.name + f" × {row.count}" * (row.count > 1), tables.tied_to(row))))
    shapes = ("×".join(map(str, each)) for each in (row.shape, row.slice))
    return name, row.reason, row.pattern, row.layout, *shapes, f"{row.piece:,}"


def _numbers(titles: Sequence[str]) -> str:
    """Return which blocks are folded into a section, as in `0–11, 14`, if they are numbered in one list."""
    lists, _, numbers = zip(*(title.rpartition(".") for title in titles), strict=True)
    if len(titles) == 1 or len(set(lists)) > 1 or not all(map(str.isdecimal, numbers)):
        return ""
    runs = itertools.groupby(enumerate(numbers), lambda each: int(each[1]) - each[0])
    members = ([number for _, number in run] for _, run in runs)
    return ", ".join("–".join(dict.fromkeys((run[0], run[-1]))) for run in members)


def _totals(section: Section, report: Facts) -> list[tuple[object, ...]]:
    """Return the collectives of one block and, but on a pipeline, of all that are folded into it."""
    times, totals = len(section.repeats), tables.collective_totals(section.collectives) * (report.sides[0] == "dense")
    rows = [(*key, count, human(size), count * times, human(size * times)) for *key, count, size in totals]
    return [row[:-2] if report.pipeline else row for row in rows]


def _chart(moments: Sequence[Moment]) -> _Chart:
    totals = [moment.total for moment in moments]
    unit, name = unit_for(peak := max(*totals, 1))
    tens = 10 ** math.floor(math.log10(peak / unit / 5))
    step = next(each * tens for each in (1, 2, 5, 10) if each * tens * unit * 5 >= peak)
    count = math.ceil(peak / unit / step)

    def height(size: float) -> float:
        return round(100 - 100 * size / (count * step * unit), 1)

    def edge(kinds: int) -> list[str]:
        heights = (height(sum(moment.bytes[:kinds])) for moment in moments)
        return [f"{100 * x / len(moments):.2f},{y}" for at, y in enumerate(heights) for x in (at, at + 1)]

    return _Chart(
        [" ".join([*edge(kind + 1), *reversed(edge(kind))]) for kind in range(len(KINDS))],
        [(height(at * step * unit), f"{at * step:g} {name}") for at in range(count + 1)],
        (100 * (totals.index(max(totals)) + 0.5) / len(moments), height(peak)),
        100 * sum(moment.phase == "forward" for moment in moments) / len(moments),
    )
