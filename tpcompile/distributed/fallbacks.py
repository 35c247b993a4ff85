"""Fallbacks: work that ran without being split or compiled, and the one warning in which a call reports them."""

from collections.abc import Iterable
from dataclasses import dataclass

from tpcompile.distributed import context

REMOVE_THE_BREAK = "Remove the break. TORCH_LOGS=graph_breaks says more."
KEEP_IT_WHOLE = "If that costs too much, keep the layer before it whole: overrides={name: 'replicate'}."
STILL_SHARDED = "Nothing, unless it is large. With dp or cp, its storage is still sharded."


@dataclass(frozen=True)
class Fallback:
    #: What happened and why, as a sentence.
    what: str
    #: What the user can do about it. `explain` shows it.
    advice: str


class FallbackWarning(UserWarning):
    """Part of the model ran without being split or compiled. The numbers are right; time and memory are lost."""


class FallbackError(RuntimeError):
    """With `strict=True`, a weight that is split over tp had to be gathered."""


def graph_break(where: str) -> Fallback:
    consequence = "Weights and split values are gathered where code that is not compiled reads them."
    return Fallback(f"A graph break {where}. {consequence}", REMOVE_THE_BREAK)


def recompile_limit(note: str) -> Fallback:
    return Fallback(note, "Keep the Python values and the options of its calls the same.")


def how_to_add_a_rule(op: object) -> str:
    if "." not in str(op):
        return "It is a function that is kept whole. Make it a torch.library.custom_op, for tpcompile.register_rule."
    return f"Name its dimensions, as in tpcompile.register_rule(torch.ops.{op}, '...f,f->...f')."


def warn(found: Iterable[Fallback], most: int = 8) -> None:
    if lines := list(dict.fromkeys(each.what for each in found)):
        rest = [f"{len(lines) - most} more like these."] if len(lines) > most else []
        heading = "tpcompile fell back to slower code. The numbers are still the dense model's."
        context.warn_user("\n- ".join([heading, *lines[:most], *rest]), FallbackWarning)


def report(*found: Fallback) -> None:
    """Warn of fallbacks at the end of the call in progress, or else now."""
    if context.current.call is None:
        warn(found)
    else:
        context.current.call.fallbacks += found


def report_gathered(name: str, split_over_tp: bool) -> None:
    """Note that code which is not compiled has gathered a weight during a call. With `strict` that may be an error."""
    if (call := context.current.call) is None or context.current.is_uncompiled:
        return
    if call.strict and split_over_tp:
        raise FallbackError(
            f"strict=True, but code that is not compiled reads {name}, which is split over tp. Remove the graph break "
            f"around that code, or keep the weight whole with overrides={{{name!r}: 'replicate'}}."
        )
    call.gathered[name] = None
