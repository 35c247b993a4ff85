"""Data ranks that run different modules, as when only one has an image, take turns.

Before each graph the ranks' hosts compare what it will send. Once that has differed they have *parted*, and compare
their *wishes* before every collective over the data axes. Where those differ, one is chosen, and the other ranks
*serve* it: they send their pieces of its weights, or zeros for its gradients. So any order gives the joined batch's
gradients. A wish that none can serve, such as a mean loss, waits until all ranks have it. All models on the same axes
share their turns, so the ranks may also be in different models.

They come back into step at the end of a call or a backward, once no rank can reach a forward in which they differed.

Equal forwards can part in backward, where code is not compiled: torch runs `linear` as one op or two, by the strides
of each rank's batch. So a backward compares everything, from its first collective of such code on.
"""

import contextlib
import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tpcompile.compat.autograd import accumulates_all, after_backward, in_backward
from tpcompile.distributed import collectives, context
from tpcompile.distributed.axes import Axes
from tpcompile.distributed.hosts import Hosts


@dataclass(frozen=True)
class Wish:
    #: For errors, such as "gathers head.weight".
    doing: str
    #: What another rank does for it, if it can do anything, and that service's arguments.
    service: str = ""
    arguments: tuple[Any, ...] = ()


#: The parameters that ranks can serve each other with, by their keys.
weights: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
#: The service of a wish that needs nothing of other ranks. It is granted only when no other can be.
_NOTHING = "nothing"


class Episode:
    """One outermost forward. Its autograd graph holds this, so it lives as long as a backward can reach that."""


class Turns:
    """The ranks along `axes`. `serve` is given their wishes."""

    def __init__(self, axes: Axes, serve: Callable[[Wish], None]) -> None:
        self.axes, self.serve = axes, serve
        self.have_parted = self.is_held = False
        #: Whether the ranks' last comparison has shown that all end their forward with the same graph.
        self.have_ended = False
        #: Whether the backward in progress compares its collectives, and its end.
        self.ends_backward = False
        #: Whether the ranks have shared a random number, and no backward has ended since they parted.
        self.have_shared_a_number = False
        #: The forward in progress, and those in which the ranks differed.
        self.episode: Episode | None = None
        self.differed: weakref.WeakSet[Episode] = weakref.WeakSet()
        #: By their codes. Both are the same on all ranks.
        self._wishes: dict[int, Wish] = {}
        self._granted: Counter[int] = Counter()

    def _codes(self, wish: Wish) -> tuple[int, dict[int, int]]:
        """Return the wish's code, and the ranks' different ones, by the lowest rank that has each."""
        code = int.from_bytes(hashlib.sha256(repr(wish).encode()).digest()[:7])
        codes, self.have_ended = Hosts(self.axes, "turns").distinct(code, wish.doing), False
        if len(codes) > 1:
            self.note_difference()
        return code, codes

    def note_difference(self) -> None:
        self.have_parted = True
        if self.episode is not None:
            self.differed.add(self.episode)

    @contextlib.contextmanager
    def forward(self, ending: Callable[[], str]) -> Iterator[None]:
        """Run a call, at whose end the ranks meet. Within another forward, some of them may not make this call."""
        if self.episode is not None:
            yield
            self.wait_for(Wish("ends a call", _NOTHING))
            return
        self.episode, self.have_ended = Episode(), False
        try:
            yield
            if not self.have_ended:
                self.wait_for(Wish(ending()))
        finally:
            self.episode = None
        self._come_back()

    def _come_back(self) -> None:
        if self.have_parted and not Hosts(self.axes, "detours").any(bool(self.differed), "ends a detour"):
            self.have_parted = False
            self._wishes.clear()
            self._granted.clear()

    def are_in_step(self, wish: Wish) -> bool:
        """Whether all ranks have this wish, and have not parted."""
        if not self.have_parted:
            self._codes(wish)
        return not self.have_parted

    def offer(self, wish: Wish) -> bool:
        """Take one turn. Return whether it is this wish's; if not, another has been served."""
        self.note_backward()
        if not self.have_parted and self.are_in_step(wish):
            return True
        own, codes = self._codes(wish)
        chosen = own if len(codes) == 1 else self._choose(wish, codes)
        self._granted[chosen] += 1
        if chosen != own and self._wishes[chosen].service != _NOTHING:
            with self.holding(), torch.inference_mode(False), torch.no_grad():
                self.serve(self._wishes[chosen])
        return chosen == own

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Make all the collectives of a block part of the turn that has just begun."""
        self.is_held = True
        try:
            yield
        finally:
            self.is_held = False

    def wait_for(self, wish: Wish) -> None:
        while not self.offer(wish):
            pass

    def tie(self, results: list[Tensor]) -> bool:
        """Have a backward from a call's results serve the other ranks. Return whether there can be one.

        This rank may have run no weight that trains, as with a frozen language model and no image.
        """
        if self.have_parted and not any(each.requires_grad for each in results):
            for each in (each for each in results if each.is_floating_point() and not each.ndim):
                each.requires_grad_()
        if self.have_parted:
            for each in (each for each in results if type(each) is Tensor and each.requires_grad):
                each.register_hook(lambda grad, kept_alive=self.episode: self.note_backward())
        return any(each.requires_grad for each in results)

    def note_backward(self) -> None:
        if in_backward() and not self.ends_backward:
            self.ends_backward = True
            after_backward(self._end_backward)

    def _end_backward(self) -> None:
        self.wait_for(Wish("ends a backward"))
        self.ends_backward = False
        self.have_shared_a_number &= not self.have_parted
        if self.episode is None:
            self._come_back()

    def _choose(self, own: Wish, codes: dict[int, int]) -> int:
        """Choose the wish that has been granted least. Its rank is on a detour, and will come to the others' block."""
        if not all(code in self._wishes for code in codes.values()):
            wishes = Hosts(self.axes, "wishes").distinct(own)
            self._wishes.update((code, wishes[rank]) for rank, code in codes.items())
        if in_backward() and not accumulates_all():
            raise RuntimeError("Data ranks ran different modules. Their gradients need a plain backward(), into .grad.")
        if not (served := [code for code in codes.values() if self._wishes[code].service]):
            doings = (f"rank {rank} {self._wishes[code].doing}" for rank, code in codes.items())
            what = "ranks are at a different block, as {} while {}".format(*doings)
            raise collectives.CollectiveError(self.axes.dp, what)
        return min(served, key=lambda code: (self._wishes[code].service == _NOTHING, self._granted[code]))


#: By the process group of dp, and then by the axes.
_turns = WeakIdKeyDictionary()


def of(axes: Axes, serve: Callable[[Wish], None]) -> Turns:
    known = _turns.setdefault(collectives.process_group(axes.dp), {})
    return known.get(axes) or known.setdefault(axes, Turns(axes, serve))


def current() -> Turns | None:
    """Return the turns that a collective must take now, if any. A graph that the ranks run in step takes none."""
    now = context.current
    turns: Turns | None = now.trained if in_backward() else now.call.turns if now.call else now.among_models
    if turns is None or turns.is_held:
        return None
    may_differ = turns.ends_backward if in_backward() else not now.in_graph
    return turns if turns.have_parted or may_differ else None


def episode() -> Episode | None:
    call = context.current.call
    return call.turns.episode if call and call.turns else None


def _can_be_served(shard: Any) -> bool:
    return (parameter := weights.get(shard.key)) is not None and parameter.shard is shard


def take(doing: str, service: str = "", shard: Any = None, *arguments: Any) -> None:
    """Wait until it is the turn of a collective over the data axes. A service needs a parameter's own `shard`."""
    if turns := current():
        turns.wait_for(Wish(doing, service, arguments) if service and _can_be_served(shard) else Wish(doing))


def take_uncompiled(doing: str, service: str, shard: Any) -> None:
    """Do as `take`, for one weight that code which is not compiled reads."""
    if in_backward() and (trained := context.current.trained) and not trained.is_held and _can_be_served(shard):
        trained.note_backward()
    take(doing, service, shard, (shard.key,))


def are_in_step(doing: str, *details: Any) -> bool:
    """Whether all data ranks do this next. If so, its collectives need take no turns."""
    turns = current()
    return turns is None or turns.are_in_step(Wish(doing, "", details))


def start_graph(details: tuple[Any, ...], is_last: bool) -> None:
    """Compare a graph's collectives. If it `is_last` in the call on all ranks, they need not meet at the call's end."""
    if turns := current():
        is_last = is_last and turns is not context.current.among_models and not in_backward()
        ending = context.stage().doing if is_last else ""
        turns.have_ended = turns.are_in_step(Wish("starts a graph", "", (*details, ending))) and is_last


def share_a_number() -> bool:
    """Whether the ranks must agree on a random number that may steer them. Once they have parted they need not."""
    is_shared, trained = are_in_step("draws a random number"), context.current.trained
    if not is_shared and (turns := current()):  # recomputation must not share it either
        turns.note_difference()
    if trained and is_shared:
        trained.have_shared_a_number = True
    elif trained and trained.have_shared_a_number and in_backward():
        raise RuntimeError(
            "A checkpoint draws a single random number, on which the dp ranks agreed before they ran different "
            "modules. It cannot be drawn again. Draw it outside the checkpoint."
        )
    return is_shared


def may_train_elsewhere() -> bool:
    """Whether a value with no gradient here may have one on another rank."""
    return (turns := current()) is not None and turns.have_parted and turns is context.current.trained
