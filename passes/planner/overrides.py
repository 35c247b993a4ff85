"""From the user's name patterns to a wish for each parameter."""

import difflib
import fnmatch
from collections.abc import Mapping

from torch import nn

from tpcompile.distributed import VocabLayout
from tpcompile.passes.planner.plan import Override


def resolve(model: nn.Module, overrides: Mapping[str, Override], ranks: int) -> dict[str, Override]:
    """Return the wish for each parameter. A pattern is a glob for any run of a name's parts, and later ones win."""
    canonical = {parameter: name for name, parameter in model.named_parameters()}
    names = {name: canonical[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
    wishes: dict[str, Override] = {}
    for pattern, wish in overrides.items():
        if not isinstance(wish, VocabLayout) and wish not in ("column", "row", "replicate"):
            raise ValueError(
                f"overrides[{pattern!r}] must be 'column', 'row', 'replicate' or a VocabLayout, not {wish!r}."
            )
        if isinstance(wish, VocabLayout) and len(wish.widths) != ranks:
            raise ValueError(f"overrides[{pattern!r}] has {len(wish.widths)} widths, but the mesh has tp={ranks}.")
        matched = [name for name in names if any(fnmatch.fnmatchcase(part, pattern) for part in _runs(name))]
        if not matched:
            known = {part for name in names for part in _runs(name)}
            near = difflib.get_close_matches(pattern.strip("*."), sorted(known), cutoff=0.5) or list(names)[:3]
            raise ValueError(f"overrides pattern {pattern!r} matches no parameter. Near names: {', '.join(near)}.")
        wishes |= {names[name]: wish for name in matched}
    return wishes


def _runs(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:stop]) for start in range(len(parts)) for stop in range(start + 1, len(parts) + 1)]
