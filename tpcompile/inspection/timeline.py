"""A rank's memory over one step, from the accounts of its segments and the schedule that `flat_shard` gives them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tpcompile.inspection.accounts import Account

KINDS = ("weights and optimizer", "gradients", "activations", "gathered weights", "temporaries")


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


def timeline(accounts: Sequence[Account], state: int, gradients: int, keeps: bool, accumulates: bool) -> list[Moment]:
    """Return forward's moments and then backward's.

    Args:
        state, gradients: the bytes of the rank's parameters with their optimizer state, and of all its gradients.
        keeps: whether gathered weights are kept for backward.
        accumulates: whether an earlier micro-batch has left its gradients.
    """
    saved = list(itertools.accumulate(each.saved + each.gathered * keeps for each in accounts))
    weighted = [each for each in accounts if each.gathered or each.gradients]
    none, moments = Account("", []), []
    before = dict(zip(map(id, weighted), [none, *weighted], strict=False))
    after = dict(zip(map(id, weighted), [*weighted[1:], none], strict=False))
    for own, held in zip(accounts, saved, strict=True):
        gathered = own.gathered * (not keeps) + after.get(id(own), none).gathered  # the next block's is on its way
        kinds = state, gradients * accumulates, held, gathered, own.scratch + 3 * own.largest
        moments.append(Moment("forward", own.block, kinds))
    done = 0
    for own, held in zip(reversed(accounts), reversed(saved), strict=True):
        # The later block's gradients are still being sent.
        sending, coming = after.get(id(own), none).sent_gradients, before.get(id(own), none).regathered
        summed = max(min(done, gradients), gradients * accumulates)
        at_first = (
            held + own.recomputed,
            sending + own.full_gradients // 2 + own.scratch * (not own.saved) + own.largest,
        )
        at_last = held - own.saved, sending + own.full_gradients + (own.sent_gradients or own.gradients)
        activations, temporaries = max(at_first, at_last, key=sum)
        moments.append(
            Moment("backward", own.block, (state, summed, activations, own.regathered + coming, temporaries))
        )
        done += own.gradients
    return moments
