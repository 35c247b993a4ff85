"""A report's figures as rows and sentences, which the terminal and the page both show."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import astuple
from typing import Any

from tpcompile.inspection.facts import Amount, Facts, human
from tpcompile.inspection.stages import Pipeline
from tpcompile.inspection.traffic import Collective

LEFT_OUT = (
    "The peak is an estimate for one call with AdamW. It leaves out the CUDA context, NCCL's buffers and "
    "fragmentation. Dense activations are those of uncompiled code."
)
STAGE_HEADERS = ("stage", "modules", "weights", "work", "chunks held", "peak")
MESSAGE_HEADERS = ("sent", "between stages", "count", "bytes of each", "of its gradient")
_CHOICES = {None: "nothing", "tiles": "full, in tiles"}


def _flop(multiplications: int) -> str:
    power = min(5, int(math.log10(max(1, 2 * multiplications))) // 3)
    return f"{2 * multiplications / 1000**power:.1f} {' KMGTP'[power].strip()}FLOP"


def collective_totals(collectives: Iterable[Collective]) -> list[tuple[str, str, str, int, int]]:
    """Return rows of phase, axis, kind, count and bytes."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for each in sorted(collectives, key=lambda c: (c.phase != "forward", c.axis != "tp", c.kind)):
        groups.setdefault((each.phase, each.axis, each.kind), []).append(each.bytes)
    return [(*key, len(sizes), sum(sizes)) for key, sizes in groups.items()]


def cost_rows(report: Facts) -> list[tuple[str, str, str, str]]:
    """Return rows of a label, the dense figure, this rank's, and this rank's share."""
    labels = {"optimizer": "optimizer (Adam)", "activations": "activations (estimate)"}
    if report.is_offloaded:
        labels |= {name: f"{labels.get(name, name)}, on the host" for name in ("parameters", "gradients", "optimizer")}
    rows: list[Any] = [(labels.get(name, name), each, human) for name, each in report.memory.items()]
    dense = sum(each.dense for each in report.memory.values())
    rows.append(("peak (estimate)", Amount(dense, report.peak_bytes), human))
    rows.append(("matrix work, forward", report.work, _flop))
    return [
        (label, show(x.dense), show(x.rank), f"{x.rank / x.dense:.1%}" if x.dense else "") for label, x, show in rows
    ]


def addition_rows(report: Facts) -> list[tuple[str, str]]:
    """Return what experts over dp, cp and recomputation each add to a step."""

    def summed(is_counted: Callable[[Collective], bool]) -> list[str]:
        sizes = [each.bytes for each in report.collectives if is_counted(each)]
        return [f"{len(sizes)} collectives of {human(sum(sizes))} in all"] * bool(sizes)

    recomputation = [f"{_flop(report.repeated_work)}"] * bool(report.repeated_work) + summed(lambda each: each.repeated)
    rows = {
        "expert parallelism": summed(lambda each: (each.kind, each.axis) == ("all-to-all", "dp") and not each.repeated),
        "context parallelism": summed(lambda each: each.axis == "cp" and not each.repeated),
        "recomputation": recomputation
        + [f"{human(report.recomputed_bytes)} for one block"] * bool(report.recomputed_bytes),
    }
    return [(name, ", ".join(parts)) for name, parts in rows.items() if parts]


def stage_rows(pipeline: Pipeline) -> list[tuple[str, ...]]:
    """Return rows under `STAGE_HEADERS`."""
    return [
        (str(at), each.modules, human(each.weight_bytes), f"{each.work:.0%}", str(each.held), human(each.peak_bytes))
        for at, each in enumerate(pipeline.stages)
    ]


def message_rows(pipeline: Pipeline) -> list[tuple[str, ...]]:
    """Return rows under `MESSAGE_HEADERS`. Equal messages share one."""
    groups: dict[tuple[Any, ...], Counter[str]] = {}
    for each in pipeline.messages:
        groups.setdefault((each.what, each.bytes, each.gradient_bytes), Counter())[f"{each.source}→{each.target}"] += (
            each.count
        )
    return [
        (what, ", ".join(ways), str(ways.total()), human(size), human(back) if back else "")
        for (what, size, back), ways in groups.items()
    ]


def pipeline_notes(pipeline: Pipeline) -> tuple[str, str]:
    """Return a text on the stage that the figures are of, and one on the timetable."""
    peaks, count = [each.peak_bytes for each in pipeline.stages], pipeline.micro_batches
    fullest = peaks.index(max(peaks))
    which = ", which is the fullest" if peaks[pipeline.stage] == max(peaks) else f". Stage {fullest} is the fullest"
    return (
        f"The figures for a rank are those of stage {pipeline.stage}{which}.",
        f"With {count} micro-batch{'es' * (count > 1)}, a stage idles for {pipeline.idle_share:.0%} of the step. That "
        "is a count and not a measurement: each forward takes 1, each backward 2, and sending nothing.",
    )


def choice_rows(report: Facts) -> list[tuple[str, str, str]]:
    """Return a row for each run of blocks for which the memory budget has chosen alike."""
    rows = []
    for (mode, keeps, on_host), run in itertools.groupby(report.choices, lambda each: astuple(each)[1:]):
        names = [each.block for each in run]
        weights = "kept" if keeps else "gathered again" if "gathered blocks" in report.memory else "not gathered"
        recomputed = (_CHOICES.get(mode) or str(mode)) + ", with its input on the host" * on_host
        rows.append((" to ".join(dict.fromkeys((names[0], names[-1]))), recomputed, weights))
    return rows
