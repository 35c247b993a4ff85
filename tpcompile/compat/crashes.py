"""Ways around the cases in which Inductor fails to compile, for a GPU, what our passes write."""

import functools
from typing import Any


@functools.cache
def mend_inductor() -> None:
    """Patch Inductor for good, because a backward is compiled at its first run."""
    _compare_offsets_into_cats()
    _scatter_at_any_head_number()


def _compare_offsets_into_cats() -> None:
    """Inductor wraps an index into a `cat`, and a minimum of wrapped numbers raises. Padded shares clamp theirs."""
    from sympy.functions.elementary import miscellaneous
    from torch.utils._sympy import functions

    def unwrapped(operand: Any) -> Any:
        return operand.replace(functions.Identity, lambda inner: inner) if operand.is_number else operand

    def unwrapping(checked: Any) -> Any:
        return classmethod(lambda kind, operands: checked(kind, map(unwrapped, operands)))

    extrema: list[Any] = [miscellaneous.MinMaxBase, functions.MinMaxBase]  # torch 2.11 uses both
    for extremum in extrema:
        extremum._new_args_filter = unwrapping(extremum._new_args_filter.__func__)


def _scatter_at_any_head_number() -> None:
    """Flex attention's backward cannot broadcast an index such as `head + 2` into a captured weight's gradient."""
    from torch._inductor.select_algorithm import ModificationWrapper

    def broadcast(wrapper: Any, index: Any, shape: str) -> str:
        return f"({wrapper._process_indexing(index)} + tl.zeros({shape}, tl.int32))"

    ModificationWrapper._broadcast_index = broadcast  # type: ignore[method-assign, assignment]
