"""What `tpcompile suggest` prints."""

import io
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from tpcompile.inspection.facts import human
from tpcompile.inspection.suggestion import Suggestion
from tpcompile.inspection.terminal import WIDTH, _table

_NOT_LISTED = ("param_dtype", "micro_batches")


def suggestions(found: Sequence[Suggestion], step: str) -> str:
    rows = [
        (
            " ".join(f"{name}={size}" for name, size in each.mesh.items()),
            " ".join(f"{k}={v}".removesuffix("=True") for k, v in each.options.items() if k not in _NOT_LISTED),
            ", ".join(f"{count} {mode}" for mode, count in each.blocks.items()),
            str(each.accumulation), human(each.peak_bytes), f"{each.step_seconds:.2f}",
        )
        for each in found
    ]  # fmt: skip
    console = Console(file=(text := io.StringIO()), width=WIDTH, color_system=None, force_jupyter=False)
    console.print(Text(f"These are estimates, for a step of {step}. None was run.\n"))
    console.print(
        _table(("mesh", "options", "recomputed blocks", "micro-batches", "peak", "seconds"), rows, right=(3, 4, 5))
    )
    if any("pp" in each.mesh for each in found):
        console.print(Text("\nWith pp, give one call the rows of all its micro-batches."))
    if found[0].host_bytes:
        console.print(
            Text(f"\nWith the first, each rank pins about {human(found[0].host_bytes)} of the host's memory.")
        )
    return "\n".join([*(line.rstrip() for line in text.getvalue().splitlines()), "", found[0].code])
