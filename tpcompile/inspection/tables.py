"""A report's figures as rows and sentences, which the terminal and the page both show."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import astuple
from typing import Any

from tpcompile.inspection.facts import Facts, ParameterRow, human, unit_for
from tpcompile.inspection.stages import Pipeline
from tpcompile.inspection.traffic import Collective

COST_HEADERS = ("", "dense", "this rank", "share")
PEAK_HEADERS = ("At the peak (estimate)", "")
STAGE_NOTE = (
    "Weights are the dense bytes of the modules that a stage stores. A chunk is a run of its blocks for one "
    "micro-batch, and is held from its forward to its backward."
)
STAGE_HEADERS = ("stage", "modules", "weights", "work", "chunks held", "peak")
MESSAGE_HEADERS = ("sent", "between stages", "count", "bytes of each", "of its gradient")
#: The phase of a collective that is recomputed.
AGAIN = "again"
_CHOICES = {None: "nothing", "tiles": "full, in tiles"}


def _flop(multiplications: int) -> str:
    power = min(5, int(math.log10(max(1, 2 * multiplications))) // 3)
    return f"{2 * multiplications / 1000**power:.1f} {' KMGTP'[power].strip()}FLOP"


def collective_totals(collectives: Iterable[Collective]) -> list[tuple[str, str, str, int, int]]:
    """Return rows of phase, axis, kind, count and bytes. Those that run again have a phase of their own."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for each in sorted(
        collectives, key=lambda c: (c.phase != "forward", not c.repeated, c.axis != "tp", c.axis, c.kind)
    ):
        groups.setdefault((AGAIN if each.repeated else each.phase, each.axis, each.kind), []).append(each.bytes)
    return [(*key, len(sizes), sum(sizes)) for key, sizes in groups.items()]


def sent_by(collectives: Iterable[Collective]) -> list[tuple[str, str]]:
    """Return the phases of one op's collectives, each with those in words."""
    return [
        (phase, f"{kind} {axis} {human(size)}" if count == 1 else f"{count} {kind}s {axis}, in all {human(size)}")
        for phase, axis, kind, count, size in collective_totals(collectives)
    ]


def collective_notes(report: Facts) -> list[str]:
    notes = ["Bytes are what this rank puts in."]
    if any(each.repeated for each in report.collectives):
        notes.append(f"Those of forward that backward runs once more are listed as “{AGAIN}”.")
    if report.cp > 1:
        notes.append("Weights and their gradients travel over dp and cp together, which is listed as dp.")
    return notes


def cost_rows(report: Facts) -> list[tuple[str, str, str, str]]:
    """Return rows of a label, the dense figure, this rank's, and this rank's share."""
    labels = {"optimizer": "optimizer (Adam)", "activations": "activations (estimate)"}
    if report.is_offloaded:
        labels |= {name: f"{labels.get(name, name)}, on the host" for name in ("parameters", "gradients", "optimizer")}
    rows: list[Any] = [(labels.get(name, name), each, human) for name, each in report.memory.items()]
    rows.append(("matrix work, forward", report.work, _flop))
    return [
        (label, show(x.dense), show(x.rank), f"{x.rank / x.dense:.1%}" if x.dense else "") for label, x, show in rows
    ]


def cost_note(report: Facts) -> str:
    return (
        "The rank does not hold these all at one time, so they do not add up to its peak. Activations are all that "
        "forward saves, in the dense model as uncompiled code does. The dense bytes add up to "
        f"{human(sum(each.dense for each in report.memory.values()))}."
    )


def rank_notes(report: Facts) -> list[str]:
    """Say which rank the figures are of, and what they assume."""
    return ([_whose(report.pipeline)] if report.pipeline else []) + report.assumptions


def peak_rows(report: Facts) -> list[tuple[str, str]]:
    """Return what is held at the peak, and then the peak. They have one unit, and are rounded so as to add up."""
    unit, name = unit_for(report.peak_bytes)
    sums = [round(100 * size / unit) for size in itertools.accumulate(report.at_peak.values(), initial=0)]
    sizes = [*(after - before for before, after in itertools.pairwise(sums)), sums[-1]]
    return [(kind, f"{size / 100:.2f} {name}") for kind, size in zip([*report.at_peak, "peak"], sizes, strict=True)]


def peak_notes(report: Facts) -> list[str]:
    peak = max(report.timeline, key=lambda moment: moment.total)
    where = f"the {peak.phase} of {peak.block}" if peak.block else f"{peak.phase}, outside the blocks"
    return [
        f"The peak is in {where}.",
        *["Activations include those that are being recomputed."] * bool(report.recomputed_bytes),
        *["A stage holds its whole gradients until all micro-batches have run."] * bool(report.pipeline),
        "It is an estimate for one call with AdamW. It leaves out the CUDA context, NCCL's buffers, fragmentation and "
        "the temporaries of the optimizer's step.",
    ]


def tied_to(row: ParameterRow) -> str:
    """Return the first few of the other names of a row's parameters, or nothing."""
    others = [name for names in row.tied.values() for name in names]
    return f"tied to {', '.join(others[:3])}" + f" and {len(others) - 3} more" * (len(others) > 3) if others else ""


def addition_rows(report: Facts) -> list[tuple[str, str]]:
    """Return what experts over dp, cp and recomputation each add to a step."""

    def summed(is_counted: Callable[[Collective], bool]) -> list[str]:
        sizes = [each.bytes for each in report.collectives if is_counted(each)]
        return [f"{len(sizes)} collective{'s' * (len(sizes) > 1)} of {human(sum(sizes))} in all"] * bool(sizes)

    recomputation = [_flop(report.repeated_work)] * bool(report.repeated_work)
    rows = {
        "expert parallelism": summed(lambda each: (each.kind, each.axis) == ("all-to-all", "dp") and not each.repeated),
        "context parallelism": summed(lambda each: each.axis == "cp" and not each.repeated),
        "recomputation": recomputation
        + summed(lambda each: each.repeated)
        + [f"{human(report.recomputed_bytes)} while a block runs again"] * bool(report.recomputed_bytes),
    }
    return [(name, ", ".join(parts)) for name, parts in rows.items() if parts]


def stage_rows(pipeline: Pipeline) -> list[tuple[str, ...]]:
    """Return rows under `STAGE_HEADERS`."""
    rows: list[tuple[str, ...]] = []
    for at, own in enumerate(pipeline.stages):
        read = dict.fromkeys(f"reads {each.what}" for each in pipeline.messages if each.is_weight and each.target == at)
        figures = human(own.weight_bytes), f"{own.work:.0%}", str(own.held), human(own.peak_bytes)
        rows.append((str(at), "; ".join(filter(None, (own.modules, *read))), *figures))
    return rows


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


def _whose(pipeline: Pipeline) -> str:
    peaks = [each.peak_bytes for each in pipeline.stages]
    fullest = peaks.index(max(peaks))
    which = ", which is the fullest" if peaks[pipeline.stage] == max(peaks) else f". Stage {fullest} is the fullest"
    return f"The figures for a rank are those of stage {pipeline.stage}{which}."


def timetable_note(pipeline: Pipeline) -> str:
    count = pipeline.micro_batches
    return (
        f"With {count} micro-batch{'es' * (count > 1)}, a stage idles for {pipeline.idle_share:.0%} of the step. That "
        "is a count and not a measurement: each forward takes 1, each backward 2, and sending nothing."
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
