"""Programs that are made when a batch first needs one: to skip its tokens, or to fit a memory budget.

Dynamo has finished with the graph by then, so such a program has symbolic sizes and guards of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch.fx import Graph

from tpcompile.compat.sizes import Sizes
from tpcompile.distributed import context
from tpcompile.passes.ir.resizing import resized
from tpcompile.runtime.call import progress

Program = TypeVar("Program")


@dataclass
class Versions(Generic[Program]):
    """The programs of one kind. There is one, unless compiling has assumed something of the sizes."""

    doing: str
    #: Given a copy of the graph and symbols for the further sizes, it makes a program.
    make: Callable[[Graph, tuple[Any, ...]], Program]
    made: list[tuple[Sizes | None, Program]] = field(default_factory=list)

    def fitting(self, graph: Graph, hints: dict[Any, int], further: Sequence[int] = ()) -> Program:
        """Return a program for these values of the graph's symbols, and for these further sizes."""
        for sizes, program in self.made:
            if sizes is None or sizes.holds_for([*hints.values(), *further]):
                return program
        sizes = Sizes(hints)
        if call := context.current.call:  # it counts towards the recompile limit
            call.compiled = True
            call.rewrites.append(self.doing + ", at sizes that its earlier programs do not take" * bool(self.made))
        with progress.doing(self.doing):
            program = sizes.compile(lambda: self.make(resized(graph, sizes), tuple(map(sizes.symbol, further))))
        self.made.append((sizes, program))
        return program
