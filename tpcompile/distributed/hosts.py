"""Exchanges of Python values between the hosts of a mesh's ranks. No host waits for its device in one."""

import operator
import pickle
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from tpcompile.distributed import collectives, context
from tpcompile.distributed.axes import Axes


class Hosts:
    """The ranks along `axes`. Each method is one exchange, which raises unless all ranks give the same `topic`.

    With `beside`, what a thread does beside training, they have links of their own, which that thread may use.
    `patience` is how long this rank waits, in place of the mesh's time-out.
    """

    def __init__(
        self, axes: Axes, topic: str = "values", beside: context.Stage | None = None, patience: timedelta | None = None
    ) -> None:
        self.axes, self.topic = axes, topic
        self.ledgers = {axis: ledger for axis in axes if (ledger := collectives.ledger_of(axis, True, beside))}
        for ledger in self.ledgers.values():
            ledger.timeout = patience or ledger.timeout

    def distinct(self, value: Any, doing: str = "") -> dict[int, Any]:
        """Return the ranks' different values, by the lowest `Axes.rank` that has each, and in that order.

        Messages do not grow with the number of ranks that agree. Equal values that pickle differently may repeat.
        """
        found = self.lowest([pickle.dumps(value)], doing)
        return {rank: pickle.loads(data) for data, rank in sorted(found.items(), key=operator.itemgetter(1))}

    def lowest(self, keys: Iterable[Any], doing: str = "") -> dict[Any, int]:
        """Return the lowest rank that has given each key."""
        return self._merged("lowest", dict.fromkeys(keys, self.axes.rank), _lowest, doing)

    def any(self, is_true: bool, doing: str = "") -> bool:
        return True in self.distinct(bool(is_true), doing).values()

    def first(self, value: Any) -> Any:
        """Return the first rank's value."""
        return self.distinct(None if self.axes.rank else value)[0]

    def gather(self, value: Any, is_for_first: bool = False) -> list[Any]:
        """Return every rank's value, in the order of `Axes.rank`. With `is_for_first`, other ranks get none."""
        own = pickle.dumps(value)
        found = self._merged("gather", {self.axes.rank: own}, operator.or_, "", is_for_first)
        ranks = () if is_for_first and self.axes.rank else range(self.axes.size)
        return [pickle.loads(found.get(rank, own)) for rank in ranks]  # torch's fake backend has no other ranks

    def _merged(
        self, kind: str, value: Any, merge: Callable[[Any, Any], Any], doing: str, is_for_first: bool = False
    ) -> Any:
        for axis, ledger in self.ledgers.items():
            with collectives.on_axis(axis):
                value = ledger.exchange(f"{kind} {self.topic}", doing, value, merge, is_for_first)
        return value


def _lowest(own: dict[Any, int], other: dict[Any, int]) -> dict[Any, int]:
    return own | {key: min(rank, own.get(key, rank)) for key, rank in other.items()}
