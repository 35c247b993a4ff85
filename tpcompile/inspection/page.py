"""The report as one HTML file that needs no network."""

from collections.abc import Sequence

import jinja2

from tpcompile.inspection import drawing
from tpcompile.inspection.diff import LEGEND, Section
from tpcompile.inspection.facts import Facts, human
from tpcompile.inspection.tables import (
    LEFT_OUT,
    MESSAGE_HEADERS,
    STAGE_HEADERS,
    addition_rows,
    choice_rows,
    collective_totals,
    cost_rows,
    message_rows,
    pipeline_notes,
    stage_rows,
)
from tpcompile.passes.memory.timeline import KINDS, Moment


def render(report: Facts) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tpcompile.inspection", "."),
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined,
    )  # fmt: skip
    peak, is_whole = max(report.timeline, key=lambda moment: moment.total), report.sides[0] == "dense"
    in_graph = sum(len(each.collectives) * len(each.repeats) for each in report.sections)
    return environment.get_template("page.html.jinja").render(
        report=report,
        costs=cost_rows(report),
        left_out=LEFT_OUT,
        collectives=[(*key, count, human(size)) for *key, count, size in collective_totals(report.collectives)],
        outside=(len(report.collectives) - in_graph) * (is_whole and not report.pipeline),
        additions=addition_rows(report),
        choices=choice_rows(report),
        areas=_areas(report.timeline, peak.total),
        kinds=KINDS,
        stages=report.pipeline and (STAGE_HEADERS, stage_rows(report.pipeline)),
        messages=report.pipeline and (MESSAGE_HEADERS, message_rows(report.pipeline)),
        notes=report.pipeline and pipeline_notes(report.pipeline),
        peak=f"The peak is {human(peak.total)}, in {peak.phase}{f' of {peak.block}' if peak.block else ''}.",
        parameters=[
            (row.name + f" × {row.count}" * (row.count > 1), row.pattern, row.layout,
             *("×".join(map(str, each)) for each in (row.shape, row.slice)), f"{row.piece:,}", row.reason)
            for row in report.parameters
        ],
        legend=LEGEND.items(),
        sections=[(each, drawing.of_section(each), _totals(each) * is_whole) for each in report.sections],
        box_width=drawing.WIDTH,
        line_height=drawing.LINE,
    )  # fmt: skip


def _totals(section: Section) -> list[tuple[object, ...]]:
    """Return the collectives of one block, and of all that are folded into it."""
    times, totals = len(section.repeats), collective_totals(section.collectives)
    return [(*key, count, human(size), count * times, human(size * times)) for *key, count, size in totals]


def _areas(moments: Sequence[Moment], peak: int) -> list[str]:
    """Return the outline of each kind's band in a stacked chart of 100 × 100, with a step for each moment."""

    def edge(kinds: int) -> list[str]:
        heights = (100 - 100 * sum(moment.bytes[:kinds]) / (peak or 1) for moment in moments)
        return [f"{100 * x / len(moments):.2f},{y:.1f}" for at, y in enumerate(heights) for x in (at, at + 1)]

    return [" ".join([*edge(kind + 1), *reversed(edge(kind))]) for kind in range(len(KINDS))]
