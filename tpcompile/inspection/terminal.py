"""The report in a terminal. Every string from the model goes in as `Text`, so none is read as markup."""

import io
import os
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tpcompile.inspection.diff import Op, Row, Section
from tpcompile.inspection.facts import Facts, human
from tpcompile.inspection.stages import Pipeline
from tpcompile.inspection.tables import (
    AGAIN,
    COST_HEADERS,
    MESSAGE_HEADERS,
    PEAK_HEADERS,
    STAGE_HEADERS,
    STAGE_NOTE,
    addition_rows,
    choice_rows,
    collective_notes,
    collective_totals,
    cost_note,
    cost_rows,
    message_rows,
    peak_notes,
    peak_rows,
    rank_notes,
    sent_by,
    stage_rows,
    tied_to,
    timetable_note,
)

WIDTH = 100
_MARKS = {
    "kept": (" ", "dim"), "changed": ("~", "yellow"), "inserted": ("+", "green"), "removed": ("-", "red"),
    "fused": (">", "blue"),
}  # fmt: skip
#: What the short view keeps, beside collectives.
_MAIN_OPS = {
    "linear", "addmm", "mm", "matmul", "bmm", "einsum", "convolution", "embedding", "scaled_dot_product_attention",
    "sparse_attention", "quantized_product", "float8_linear", "float8_block_linear", "float8_grouped",
    "grouped_product", "head_loss", "head_scores", "cross_entropy_loss", "cross_entropy_rows", "wide_embedding",
}  # fmt: skip


def plain(report: Facts, full: bool, backward: bool) -> str:
    console = Console(file=(text := io.StringIO()), width=WIDTH, color_system=None, force_jupyter=False)
    show(report, console, full, backward)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def show(report: Facts, console: Console, full: bool, backward: bool) -> None:
    def heading(title: str) -> None:
        console.print(Text(f"\n{title}", "bold"))

    console.print(Text(f"{report.model} on {report.mesh}", "bold"))
    console.print(Text("; ".join(f"{name}: {text}" for name, text in report.about.items()), "dim"))
    heading("Whole or gathered")
    console.print(Text(report.overview))
    findings = Table.grid(padding=(0, 1))
    findings.add_column()
    findings.add_column(overflow="fold")
    for finding in report.findings:
        what = finding.what.replace(os.getcwd() + os.sep, "")
        findings.add_row(Text("!", "red"), Text(what).append(f"\nWhat to do: {finding.advice}", "cyan"))
    if report.findings:
        console.print(findings)

    if pipeline := report.pipeline:
        idles = timetable_note(pipeline)
        heading("Stages")
        console.print(_table(STAGE_HEADERS, stage_rows(pipeline), right=(2, 3, 4, 5)))
        console.print(Text(STAGE_NOTE, "dim"), "", sep="\n")
        console.print(_table(MESSAGE_HEADERS, message_rows(pipeline), right=(2, 3, 4)))
        heading("Timetable: F is forward, b is backward")
        console.print(Text("\n".join(_chart(pipeline, console.width - 5))), Text(idles, "dim"), sep="\n")
    heading("Per rank")
    for note in rank_notes(report):
        console.print(Text(note))
    console.print(_table(COST_HEADERS, cost_rows(report), right=(1, 2, 3)))
    console.print(Text(cost_note(report), "dim"), "", sep="\n")
    console.print(_table(PEAK_HEADERS, peak_rows(report), right=(1,)))
    console.print(Text(" ".join(peak_notes(report)), "dim"))
    if report.choices:
        heading("Chosen for the memory budget")
        console.print(_table(("blocks", "recompute", "weights for backward"), choice_rows(report)))
    heading("Collectives in a step")
    totals = [(*key, str(count), human(size)) for *key, count, size in collective_totals(report.collectives)]
    console.print(_table(("", "axis", "kind", "count", "bytes"), totals, right=(3, 4)) if totals else "None.")
    if totals:
        console.print(Text(" ".join(collective_notes(report)), "dim"))
    for name, added in addition_rows(report):
        console.print(Text(f"{name.capitalize()} adds {added}."))
    heading("Parameters")
    rows = [
        (
            row.name if full else row.name.removesuffix(".weight"),
            f"× {row.count}" if row.count > 1 else "",
            " ".join(dict.fromkeys(filter(None, (row.pattern, row.layout)))),
            "×".join(map(str, row.slice)),
            f"{row.piece:,}",
            "; ".join(filter(None, (row.reason, tied_to(row)))),
        )
        for row in report.parameters
        if full or len(row.shape) > 1
    ]
    console.print(_table(("", "", "over tp", "tp slice", "dp piece", "reason"), rows, right=(1, 3, 4)))

    heading("Graph" + ("" if full else ": products and collectives (--full shows every node and parameter)"))
    if any(row.after and row.after.is_repeated for section in report.sections for row in section.rows):
        console.print(Text("↻ marks what runs again in backward.", "dim"))
    graph = _table(("", "module", report.sides[0], report.sides[1]), [])
    for section in report.sections:
        count = f" × {len(section.repeats)}" if len(section.repeats) > 1 else ""
        graph.add_row("", Text(section.title + count, "bold underline"))
        for row in section.rows:
            if full or _is_main(row, backward, only_one_pass=report.sides[0] != "dense"):
                graph.add_row(*_cells(row, section, backward))
    console.print(graph)


def _chart(pipeline: Pipeline, width: int) -> list[str]:
    """Return a line for each stage. A timetable that is longer than `width` is sampled."""
    end, stages = max(pipeline.tasks).end, range(len(pipeline.stages))
    doing = {(x.stage, at): "Fb"[x.is_backward] for x in pipeline.tasks for at in range(x.start, x.end)}
    times = [column * end // min(end, width) for column in range(min(end, width))]
    return [f"{stage:>3}  " + "".join(doing.get((stage, at), ".") for at in times) for stage in stages]


def _table(headers: tuple[str, ...], rows: Sequence[Sequence[str]], right: tuple[int, ...] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
    for index, header in enumerate(headers):
        table.add_column(
            Text(header), justify="right" if index in right else "left", overflow="fold", no_wrap=index in right
        )
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def _is_main(row: Row, backward: bool, only_one_pass: bool) -> bool:
    if only_one_pass:
        return row.status != "kept"
    ops = [op for op in (row.before, row.after) if op]
    return any(op.op in _MAIN_OPS or any(backward or c.phase == "forward" for c in op.collectives) for op in ops)


def _cells(row: Row, section: Section, backward: bool) -> list[Text]:
    mark, style = _MARKS[row.status]
    op = next(op for op in (row.after, row.before) if op)
    module = (op.layer or op.module).removeprefix(section.title).lstrip(".")
    return [Text(mark, style), Text(module, "dim"), _op(row.before, style, backward), _op(row.after, style, backward)]


def _op(op: Op | None, style: str, backward: bool) -> Text:
    if op is None:
        return Text()
    name = op.op.replace("scaled_dot_product_attention", "attention")
    text = Text(" ".join(filter(None, ("↻" * op.is_repeated, name, op.shape, op.placement))), style)
    for phase, sent in sent_by(op.collectives):
        if backward or phase in ("forward", AGAIN):
            text.append(f"\n  {sent}" if phase == "forward" else f"\n  {phase} {sent}", "bold magenta")
    return text
