"""A rank's memory over one step, from the accounts of its segments and the steps of its schedule."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass

from tpcompile.passes.memory.accounts import Account
from tpcompile.passes.schedule import steps
from tpcompile.passes.schedule.steps import Action
from tpcompile.tensors.streaming import FETCHED_EARLY

KINDS = ("weights and optimizer", "gradients", "activations", "gathered weights", "temporaries")


@dataclass(frozen=True)
class Held:
    """What a rank holds apart from a step's own values."""

    #: The bytes on the device of its parameters with their optimizer state, and of all its gradients.
    state: int
    gradients: int
    #: Whether an earlier micro-batch has left its gradients.
    accumulates: bool = False
    #: The bytes of all those that are offloaded.
    on_host: int = 0


@dataclass(frozen=True)
class Moment:
    """The most that is in use while one segment runs."""

    #: "forward" or "backward".
    phase: str
    block: str
    #: For each of `KINDS`.
    bytes: tuple[int, ...]

    @property
    def total(self) -> int:
        return sum(self.bytes)


def timeline(accounts: Sequence[Account], held_before: Held) -> list[Moment]:
    """Return forward's moments and then backward's."""
    state, gradients, accumulates, _ = astuple(held_before)
    saved = list(itertools.accumulate(each.saved + each.kept for each in accounts))
    moments, done, travelling = [], 0, [0, 0]
    for own, held, gathered, _ in _runs(steps.forward, accounts, saved, lambda each: (each.gathered, each.fetched)):
        gathered -= own.kept  # those count as saved
        kinds = state, gradients * accumulates, held, gathered, own.scratch + own.dequantized + 3 * own.largest
        moments.append(Moment("forward", own.block, kinds))
    for own, held, gathered, sending in _runs(steps.backward, accounts, saved, _again):
        summed = max(min(done, gradients), gradients * accumulates)
        # Offloaded gradients stay for two more segments. So do those that they are added to.
        summed += sum(travelling)
        scratch = own.scratch * (not own.saved) + own.dequantized
        at_first = held + own.recomputed, own.full_gradients // 2 + scratch + own.working - own.spared
        at_last = held - own.saved, own.full_gradients + (own.sent_gradients or own.gradients)
        activations, temporaries = max(at_first, at_last, key=sum)
        moments.append(Moment("backward", own.block, (state, summed, activations, gathered, sending + temporaries)))
        done += own.gradients
        added_to = own.added_to if accumulates else min(own.added_to, FETCHED_EARLY)  # a tied weight's, in chunks
        travelling = [travelling[-1], own.offloaded_gradients + added_to] if own.offloaded_gradients else travelling
    return moments


def _again(own: Account) -> tuple[int, int]:
    return own.regathered, own.refetched


def _runs(
    schedule: Callable[..., Iterator[steps.Step]], accounts: Sequence[Account], saved: list[int],
    weights: Callable[[Account], tuple[int, int]],
) -> Iterator[tuple[Account, int, int, int]]:  # fmt: skip
    """Give each segment as it runs, with the bytes that are saved, gathered, and on their way as gradients."""
    gathered, sending = sum(each.lasting for each in accounts), 0
    for action, at in schedule(accounts, lambda each: each.gathered or each.gradients):
        buffers, fetched = weights(accounts[at])
        gathered += buffers * {Action.START_GATHER: 1, Action.FREE: -1}.get(action, 0)
        gathered += fetched * {Action.OPEN: 1, Action.START_FETCH: 1, Action.WAIT_FOR_GATHER: -1}.get(action, 0)
        sending += accounts[at].sent_gradients * {Action.START_REDUCE: 1, Action.WAIT_FOR_REDUCE: -1}.get(action, 0)
        if action is Action.RUN:
            yield accounts[at], saved[at], gathered, sending
