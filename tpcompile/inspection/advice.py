"""What `tpcompile suggest` prints: where each mesh's time and memory go, and how to start the fastest."""

import io
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from tpcompile.inspection.facts import human
from tpcompile.inspection.suggestion import Suggestion

#: The options that are the same for all meshes, or that another column shows.
_NOT_LISTED = ("param_dtype", "micro_batches", "memory_budget", "float8", "expert_parallel")
_CAUSES = {
    "tp": "collectives of activations",
    "cp": "attention's all-to-alls",
    "dp": "gathering weights and reducing gradients",
    "dp_replicate": "all-reducing gradients between nodes",
    "pp": "sends between stages",
    "experts": "sending tokens to their experts",
    "bubble": "stages idle while the pipeline fills and drains, or for a slower one",
    "launches": "the host starts kernels too slowly, which a larger --batch mends",
    "offload": "copies to and from the host",
}


def suggestions(found: Sequence[Suggestion], gpus: str, width: int) -> str:
    """`gpus` says what they were estimated for. Lines to paste are left as they are, whatever the `width`."""
    best = found[0]
    step = f", of {round(best.tokens_per_second * best.step_seconds):,} tokens" if best.tokens_per_second else ""
    longest = {cause for mesh in found for cause in list(mesh.waits)[:1]}

    def prose(text: str) -> str:
        return textwrap.fill(text, width, break_on_hyphens=False)

    unit, times = _times(found)
    parts = [
        prose(
            f"These are estimates for one step on {gpus}{step}. None was run, and meshes that do not fit are left out. "
            f"Times are in {unit}, and step = work + recompute + waiting."
        ),
        _table(times, ("mesh", "mostly for"), width),
        "\n".join(prose(f"{cause}: {text}") for cause, text in _CAUSES.items() if cause in longest),
        _table(list(_memory(found)), ("options", "recomputed blocks"), width),
    ]
    if best.command and best.script:
        parts += [
            prose("To run the first with a script that has a Trainer, an Accelerator or Lightning:"),
            best.command,
        ]
        parts += ["The script itself must set what the estimate assumes:", best.script]
    parts += ["Or start a loop of your own:" if best.command else "To run the first:", best.torchrun]
    parts += ["Begin train.py with:", best.code, "\n".join(map(prose, best.notes))]
    return "\n\n".join(filter(None, parts))


def _times(found: Sequence[Suggestion]) -> tuple[str, list[dict[str, str]]]:
    """Return a unit, and the rows. The fastest step has three digits, and all others as many decimals."""
    unit, scale = ("seconds", 1) if found[0].step_seconds >= 1 else ("ms", 1000)
    decimals = max(0, 2 - math.floor(math.log10(scale * found[0].step_seconds)))
    rows = []
    for place, mesh in enumerate(found, 1):
        sizes = [f"{axis}={size}" for axis, size in mesh.mesh.items()]
        row = {"": str(place), "mesh": " ".join(sizes + ["expert_parallel"] * ("expert_parallel" in mesh.options))}
        row |= {"tokens/s": f"{mesh.tokens_per_second:,.0f}"} if mesh.tokens_per_second else {}
        parts = {"work": mesh.work_seconds, "recompute": mesh.recompute_seconds, "waiting": mesh.waiting_seconds}
        shown = {part: round(scale * seconds, decimals) for part, seconds in parts.items()}
        row |= {name: f"{time:,.{decimals}f}" for name, time in ({"step": sum(shown.values())} | shown).items()}
        rows.append(row | {"mostly for": next(iter(mesh.waits), "")})
    return unit, rows


def _memory(found: Sequence[Suggestion]) -> Iterator[dict[str, str]]:
    for place, mesh in enumerate(found, 1):
        yield {
            "": str(place),
            "peak": human(mesh.peak_bytes),
            "micro-batches": str(mesh.accumulation),
            "recomputed blocks": ", ".join(f"{count} {mode}" for mode, count in mesh.blocks.items()) or "none",
            "options": " ".join(name for name in mesh.options if name not in _NOT_LISTED),
        }


def _table(rows: Sequence[Mapping[str, str]], words: tuple[str, ...], width: int) -> str:
    """The columns named in `words` may wrap, and the others are figures."""
    columns = (
        Column(name, overflow="fold") if name in words else Column(name, justify="right", no_wrap=True)
        for name in rows[0]
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*row.values())
    Console(file=(text := io.StringIO()), width=width, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
