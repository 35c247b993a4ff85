"""The one decision of a memory budget: what each block recomputes, and which blocks keep their gathered weights.

The choices form a ladder. On rung 0 nothing is recomputed. Each further rung makes one more block selective. Once all
are, each makes one more full, and after that each runs one more in tiles. Before any block is tiled, what full blocks
save goes to the host. The first blocks go first, because their values are held longest. Room that is left on the lowest
rung that fits goes to the last blocks' gathered weights.
"""

import bisect
import decimal
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from tpcompile.ops import flat
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import REPEATS_APART, facts
from tpcompile.passes.ir.graph import args_of
from tpcompile.passes.ir.setting import Options, RecomputeMode
from tpcompile.passes.memory.accounts import Account, accounts_of
from tpcompile.passes.memory.timeline import Held, timeline
from tpcompile.passes.schedule.checkpoints import Mode, settle
from tpcompile.passes.schedule.segments import by_segment, optional_segments
from tpcompile.tensors import streaming

GIB = 2**30
RECOMPUTE: tuple[RecomputeMode, ...] = (None, "selective", "full")
MODES: tuple[Mode, ...] = (*RECOMPUTE, "tiles")
#: The share of a budget that the estimate may fill. The rest is for its error.
_FILLED = 0.98
#: The share of a device's memory that tensors may take. The context, NCCL and fragmentation need the rest.
USABLE = 0.9


class Choice(NamedTuple):
    rung: int
    #: How many of the last blocks keep their gathered weights.
    keeps: int = 0
    #: How many of the first blocks send what they save to the host.
    sends: int = 0

    def modes(self, blocks: int) -> list[Mode]:
        """Return what each of so many blocks recomputes."""
        return [MODES[min(len(MODES) - 1, (self.rung - at + blocks - 1) // blocks)] for at in range(blocks)]

    def kept(self, blocks: int) -> list[bool]:
        return [at >= blocks - self.keeps for at in range(blocks)]


@dataclass
class Ladder:
    """The accounts of a graph's segments, in order, at one size of its batch."""

    #: Each segment has one for each of `MODES`, or else only one.
    accounts: list[Sequence[Account]]
    #: The least that is recomputed.
    floor: RecomputeMode
    #: The bytes that the rank may pin in the host's memory. None are of use where that is the device's too.
    host_room: float = math.inf

    @staticmethod
    def of(graph: Graph, fuses: bool, floor: RecomputeMode, effects: dict[Any, Any] | None = None) -> "Ladder":
        found: dict[Any, list[Account]] = {number: [] for number in segments_of(graph)}
        optional, effects = (
            {facts(each[0]).segment for each in optional_segments(graph)},
            {} if effects is None else effects,
        )
        for mode in MODES if optional else MODES[:1]:
            settle((copy := subgraph({}, graph.nodes)).nodes, mode)
            for own in accounts_of(copy, fuses, effects):
                number = facts(own.nodes[-1]).segment
                if number in optional or (number is not None and mode is None):
                    found[number].append(own)
        return Ladder(list(found.values()), floor)

    def unfolded(self, short: Graph, whole: Graph) -> "Ladder":
        """Return the whole model's ladder, given the folded one's."""
        by_number = dict(zip(segments_of(short), self.accounts, strict=True))
        return replace(self, accounts=[by_number[number % REPEATS_APART] for number in segments_of(whole)])

    def scaled(self, growth: float) -> "Ladder":
        """Return the ladder of a batch that is larger by this factor."""

        def grown(own: Account) -> Account:
            sizes: Any = {
                name: int(getattr(own, name) * growth)
                for name in ("saved", "recomputed", "largest", "scratch", "sendable", "passed", "shared")
            }
            return replace(own, **sizes)

        return replace(self, accounts=[list(map(grown, each)) for each in self.accounts])

    def of_block(self, block: int, mode: Mode) -> Account:
        return [each for each in self.accounts if len(each) > 1][block][MODES.index(mode)]

    def correct(self, block: int, mode: Mode, saved: int) -> None:
        """Put what a block was seen to save in place of the estimate. Its backward is taken to need no less."""
        own = self.of_block(block, mode)
        self._put(block, mode, replace(own, saved=saved, recomputed=own.recomputed + max(0, own.saved - saved)))

    def lessen(self, block: int, mode: Mode, share: float) -> None:
        """Take a block's backward to need only this share of what it was estimated to make."""
        own = self.of_block(block, mode)
        self._put(block, mode, replace(own, spared=int((1 - share) * (own.recomputed + own.working))))

    def _put(self, block: int, mode: Mode, own: Account) -> None:
        at = [at for at, each in enumerate(self.accounts) if len(each) > 1][block]
        self.accounts[at] = [own if its == mode else each for its, each in zip(MODES, self.accounts[at], strict=True)]

    @property
    def blocks(self) -> int:
        return sum(len(each) > 1 for each in self.accounts)

    @property
    def gathers(self) -> int:
        return sum(each[0].gathered > 0 for each in self.accounts)

    @property
    def fastest(self) -> Choice:
        return Choice(MODES.index(self.floor) * self.blocks, self.gathers)

    def smallest(self, held: Held) -> Choice:
        """Tiles save more than full blocks do, so they are of use only if the host has room or the blocks are few."""
        last = (self._with_host(step * self.blocks, held) for step in (2, 3))
        return min(last, key=lambda choice: self.peak(choice, held))

    def _with_host(self, rung: int, held: Held) -> Choice:
        """Return a rung's smallest choice. Only when all blocks are full do some send their values to the host."""
        blocks = zip((each for each in self.accounts if len(each) > 1), Choice(rung).modes(self.blocks), strict=True)
        totals = itertools.accumulate(each[MODES.index(mode)].sendable for each, mode in blocks)
        return Choice(
            rung, 0, sum(total < self.host_room - held.on_host for total in totals) * (rung >= 2 * self.blocks)
        )

    def chosen(self, choice: Choice) -> list[Account]:
        modes, keeps = enumerate(choice.modes(self.blocks)), iter(choice.kept(self.gathers))
        found = []
        for each in self.accounts:
            at, mode = next(modes) if len(each) > 1 else (math.inf, None)
            own = each[MODES.index(mode)].sent() if at < choice.sends else each[MODES.index(mode)]
            if own.gathered and next(keeps):
                own = replace(own, lasting=own.gathered, gathered=0, kept=0, regathered=0, fetched=0, refetched=0)
            found.append(own)
        return found

    def peak(self, choice: Choice, held: Held) -> int:
        accounts = self.chosen(choice)
        peak = max(moment.total for moment in timeline(accounts, held))
        lasting = sum(each.lasting for each in accounts)
        # The optimizer's step. torch's default AdamW makes a tensor for each weight, and offloaded ones pass in chunks.
        passing = min(streaming.MOST_BYTES, 4 * sum(each.offloaded_gradients for each in accounts))
        return max(peak, held.state + 2 * held.gradients + lasting + passing) if lasting or passing else peak

    def needs(self, held: Held) -> int:
        """Return the smallest budget that is not refused. With offloading, it holds for later micro-batches too."""
        held = replace(held, accumulates=True) if held.on_host else held
        return budget_for(self.peak(self.smallest(held), held))

    def saved(self, choice: Choice) -> int:
        """Return the bytes that stay from forward to backward."""
        return sum(each.saved + each.kept + each.lasting for each in self.chosen(choice))

    def choose(self, budget: float, held: Held, share: float = 1) -> Choice:
        """Return the fastest choice that fits, or else the smallest.

        Beyond what the smallest saves, it may save only `share` of the room that the smallest leaves.
        """
        smallest = self.smallest(held)
        most = self.saved(smallest) + share * (budget - self.needs(held)) if share < 1 else math.inf

        def fits(choice: Choice) -> bool:
            return self.saved(choice) <= most and self.peak(choice, held) <= _FILLED * budget

        def first(numbers: range, is_enough: Callable[[int], bool]) -> int:
            return numbers.start + bisect.bisect_left(numbers, True, key=is_enough)

        rung = first(range(self.fastest.rung, smallest.rung), lambda rung: fits(self._with_host(rung, held)))
        sends = first(range(self._with_host(rung, held).sends), lambda sends: fits(Choice(rung, 0, sends)))
        keeps = first(range(self.gathers), lambda keeps: not fits(Choice(rung, keeps + 1, sends)))
        return Choice(rung, keeps, sends)


def budget_for(peak: int) -> int:
    """Return the smallest budget into which an estimated peak fits."""
    return int(peak / _FILLED)


def pipeline_choices(options: Options, micro_batches: int, rows: int) -> list[tuple[RecomputeMode, int]]:
    """Return what a pipeline may recompute, with a number of micro-batches, from the fastest to the smallest.

    All its blocks take one mode. Unless the user has given their number, more micro-batches come before recomputing.
    """
    counts = [micro_batches]
    while options.micro_batches is None and counts[-1] < rows:
        counts.append(min(rows, 2 * counts[-1]))
    return list(itertools.product(RECOMPUTE[RECOMPUTE.index(options.recompute) :], counts))


def segments_of(graph: Graph) -> list[int]:
    return [facts(nodes[0]).segment or 0 for nodes in by_segment(graph)]


def gathering_blocks(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target is flat.Block and args_of(node)[0].gathers]


def as_chosen(graph: Graph, choice: Choice) -> Graph:
    """Return a copy of a rank's graph that shows what a call with this choice runs."""
    copy = subgraph({}, graph.nodes)
    segments, gathers = optional_segments(copy), gathering_blocks(copy)
    for at, (nodes, mode) in enumerate(zip(segments, choice.modes(len(segments)), strict=True)):
        settle(nodes, mode, at < choice.sends)
    for block, keeps in zip(gathers, choice.kept(len(gathers)), strict=True):
        if keeps:
            block.update_arg(0, replace(args_of(block)[0].keeping(), lasts=True))
    return copy


def refusal(needs: int, budget: float, held: Held) -> str:
    """Say that a step does not fit, and what would help most. accelerate knows the error by its first sentence."""
    state = held.state + held.gradients
    advice = "Shard over more ranks, use offload=True, or train adapters on a frozen or 4-bit base"
    if state < _FILLED * budget:
        advice = "Use fewer or shorter rows, split them with cp or sequence_parallel, or shard over more ranks"
    enough = decimal.Context(prec=3, rounding=decimal.ROUND_UP).divide(needs, GIB)
    return (
        f"This step would run out of memory. It needs a memory_budget of {enough:f} GiB ({needs:,} bytes) even with "
        f"every block recomputed, and has {budget / GIB:.3g} GiB. Of that need, {state / GIB:.3g} GiB are weights, "
        f"gradients, Adam's state and other tensors that the rank already holds. {advice}."
    )
