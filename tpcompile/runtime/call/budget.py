"""Keeping a call within `memory_budget`: before a graph runs, choose what its blocks recompute and keep.

A block's variants are compiled when they are first chosen, and equal blocks share them. So another choice compiles
nothing, once each variant exists.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph

from tpcompile.compat.autograd import in_backward
from tpcompile.compat.checkpoints import in_checkpoint
from tpcompile.compat.dispatch import without_modes
from tpcompile.compat.sizes import Sizes
from tpcompile.distributed import Axes, context, turns
from tpcompile.distributed.hosts import Hosts
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import input_of, is_tensor, needs_grad, shape, val
from tpcompile.passes.ir.graph import is_view
from tpcompile.passes.ir.resizing import given_symbols, resized, symbols_of
from tpcompile.passes.ir.setting import RecomputeMode
from tpcompile.passes.memory import choosing
from tpcompile.passes.memory.choosing import Choice, Ladder
from tpcompile.passes.memory.timeline import Held
from tpcompile.passes.pipeline import History
from tpcompile.passes.schedule.regions import Variants
from tpcompile.runtime.call import recomputed
from tpcompile.runtime.call.room import Room
from tpcompile.runtime.call.versions import Versions

#: Accounts serve batches of these sizes, relative to the one for which they were worked out.
_SMALLEST, _LARGEST = 0.97, 1.15
#: A loss outside the model holds about so many bytes for each element of the results: copies in fp32, and gradients.
_LOSS_BYTES = 14


class Budget:
    """The choices of one program."""

    def __init__(self, graph: Graph, history: History, setting: Setting) -> None:
        """`graph` is the whole model's, as it runs."""
        self.history, self.setting = history, setting
        self.blocks = [node.target for node in graph.nodes if isinstance(node.target, Variants)]
        self.gathers, self.symbols = len(choosing.releases(graph)), given_symbols(graph)
        self.versions: dict[tuple[Variants, RecomputeMode], Versions[Callable[..., Any]]] = {}
        #: By the bytes of the values whose sizes follow the batch.
        self.ladders: dict[int, Ladder] = {}
        self._decided = functools.lru_cache(1024)(self._decide)

    def chosen(
        self, run: Callable[..., Any], values: Sequence[Any], peers: Axes, is_last: bool
    ) -> tuple[Callable[..., Any], bool]:
        """Return the graph's function `run` with this call's choice, and whether that recomputes anything.

        `peers` run the graph together. `is_last` says that no other graph of the call follows.
        """
        hints, room = {symbol: values[at] for symbol, at in self.symbols.items()}, None
        if not self._results or in_backward() or in_checkpoint():  # a checkpoint's two runs must save the same
            modes, keeps = [each.as_written for each in self.blocks], []
        else:
            room = Room(values, self.setting)
            self.history.choice = choice = self._agreed(hints, room, peers, is_last)
            modes, keeps = choice.modes(len(self.blocks)), choice.kept(self.gathers)
        variants = list(zip(self.blocks, modes, strict=True))
        compiled = {each: self._variant(*each, hints) for each in dict.fromkeys(variants)}

        def run_as_chosen(*values: Any) -> Any:
            with context.changed("variants", map(compiled.get, variants)), context.changed("keeps", iter(keeps)):
                results = run(*values)
            if room is not None:
                room.note_forward(recomputed.starts(results))
            return results

        return run_as_chosen, any(modes) or not modes

    def _variant(self, block: Variants, mode: RecomputeMode, hints: dict[Any, int]) -> Callable[..., Any]:
        if (block, mode) not in self.versions:
            doing = f"rewriting a block with recompute={mode!r}, for the memory budget"
            self.versions[block, mode] = Versions(doing, lambda graph, _: block.compiled(graph, mode))
        return self.versions[block, mode].fitting(block.graph, hints)

    def _agreed(self, hints: dict[Any, int], room: Room, peers: Axes, is_last: bool) -> Choice:
        """Choose with the other ranks, because recomputing and keeping both change collectives. One refuses for all."""
        choice, refusal = Choice(2 * len(self.blocks)), ""
        if turns.current():  # ranks that run different modules cannot meet here
            return choice
        if self._has_known_sizes:
            held, (budget, limit) = room.held(), room.limits()
            has_loss = any(not shape(each) for each in self._results)
            budget -= 0 if has_loss or not is_last else _LOSS_BYTES * self._elements(*hints.values())
            choice, needs = self._choice(hints, budget, room.share(is_last), held)
            refusal = choosing.refusal(needs, limit, held) if needs > limit else ""
        found = Hosts(Axes(*peers, *self._data_axes), "memory").distinct((*choice, refusal), "fits a memory budget")
        rungs, keeps, refusals = zip(*found.values(), strict=True)
        for rank, text in zip(found, refusals, strict=True):
            if text:
                raise torch.OutOfMemoryError(text if text == refusal else f"On rank {rank}: {text}")
        return Choice(max(rungs), min(keeps))

    def _choice(self, hints: dict[Any, int], budget: float, share: float, held: Held) -> tuple[Choice, int]:
        """Working out accounts takes a second or so. Those of another batch serve if it was alike, or if all fits."""
        size = max(1, self._bytes(*hints.values()))
        for known in sorted(self.ladders, key=lambda known: abs(math.log(size / known))):
            growth = max(1, math.ceil(200 * size / known) / 200)  # rounded, so that decisions are found again
            if _SMALLEST <= size / known <= _LARGEST:
                return self._decided(known, growth, budget, share, held)
            found = self._decided(known, math.ceil(growth) ** 2, budget, share, held)
            if found[0] == self.ladders[known].fastest and found[1] <= budget:
                return found
        sizes = Sizes(hints)
        graph = sizes.compile(lambda: resized(self.history.last, sizes))
        with without_modes():
            fuses, segments = self.setting.compile_region is not None, choosing.segments_of(self.history.rewritten)
            self.ladders[size] = Ladder.of(graph, segments, fuses, self.setting.recompute)
        return self._decided(size, 1, budget, share, held)

    def _decide(self, known: int, growth: float, budget: float, share: float, held: Held) -> tuple[Choice, int]:
        """Return the choice that takes `share` of the room above the smallest, and what the smallest needs."""
        ladder = self.ladders[known].scaled(growth)
        needs = ladder.needs(held)
        return ladder.choose(needs + share * (budget - needs), held), needs

    @functools.cached_property
    def _has_known_sizes(self) -> bool:
        return symbols_of(self.history.last) is not None and bool(choosing.segments_of(self.history.last))

    @functools.cached_property
    def _results(self) -> list[Any]:
        """Those from which a backward can start."""
        return list(filter(needs_grad, self.history.last.output_node().all_input_nodes))

    @functools.cached_property
    def _data_axes(self) -> Axes:
        """Those whose ranks all run this graph. Replicas send each other nothing unless a weight trains."""
        weights = [node for node in self.history.last.find_nodes(op="placeholder") if input_of(node).sharded]
        axes = self.setting.axes
        return axes.data if any(map(needs_grad, weights)) else Axes(axes.dp) if weights else Axes()

    @functools.cached_property
    def _bytes(self) -> Callable[..., int]:
        made = (val(node) for node in self.history.last.nodes if is_tensor(node) and not is_view(node))
        return self._sum([each.numel() * each.itemsize for each in made if isinstance(each.numel(), torch.SymInt)])

    @functools.cached_property
    def _elements(self) -> Callable[..., int]:
        return self._sum([val(node).numel() for node in self._results if isinstance(val(node), Tensor)])

    def _sum(self, sizes: list[Any]) -> Callable[..., int]:
        """Return their sum as a function of the values of the graph's symbols."""
        terms = Counter(size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes)
        total = sympy.Add(*(count * term for term, count in terms.items()))
        return functools.lru_cache(1024)(
            lambda *values: int(total.xreplace(dict(zip(self.symbols, map(sympy.Integer, values), strict=True))))
        )
