"""Symbolic sizes for a graph that is compiled after Dynamo has finished with it, and so must check its own guards."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch._dynamo.convert_frame import preserve_global_state
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from tpcompile.compat import dynamo
from tpcompile.compat.dispatch import without_modes

Result = TypeVar("Result")


class Sizes:
    """A fake mode whose symbols are new, and stand for those of another."""

    def __init__(self, hints: Mapping[Any, int], fixed: Mapping[Any, int] = {}) -> None:
        """`hints` has a value for each of the other mode's symbols. Those in `fixed` become these numbers."""
        self._shapes, self._symbols = ShapeEnv(duck_shape=False), list[Any]()
        self.mode = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self._known = {symbol: self.symbol(hint) for symbol, hint in hints.items() if symbol not in fixed}
        self._known |= fixed

    def symbol(self, hint: int) -> Any:
        source = LocalSource(f"size_{len(self._symbols)}")
        make = self._shapes.create_symbol if hint > 1 else self._shapes.create_unspecified_symbol
        self._symbols.append(self._shapes.create_symintnode(make(hint, source, DimDynamic.DYNAMIC), hint=hint))
        return self._symbols[-1]

    def translated(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
            return size
        if (expression := size.node.expr) not in self._known:
            is_fixed = not expression.free_symbols
            self._known[expression] = (
                size.node.pytype(expression) if is_fixed else dynamo.evaluate(expression, self._known)
            )
        return self._known[expression]

    def compile(self, work: Callable[[], Result]) -> Result:
        """Do `work` in this fake mode as Dynamo would: outside the user's modes, and keeping the RNG state."""
        with without_modes(), dynamo.as_if_compiling():
            return preserve_global_state(functools.partial(self._in_mode, work))()

    def _in_mode(self, work: Callable[[], Result]) -> Result:
        with tracing(TracingContext(self.mode)), self.mode, dynamo.running_passes():
            return work()

    @functools.cached_property
    def _guards(self) -> str | None:
        return self._shapes.produce_guards_expression(self._symbols)

    def holds_for(self, values: Sequence[int]) -> bool:
        """Whether all that compiling has assumed is true of these values of the symbols. Ask only once it is over."""
        try:
            return self._guards is None or bool(self._shapes.evaluate_guards_expression(self._guards, values))
        except ZeroDivisionError:  # a size that was assumed to be positive, by a guard that comes later
            return False
