"""Ranks that start different collectives hang or abort: dp ranks on different branches, or one that reads logits alone.

So each *enters* what it will start, by telling its neighbours in a tree. If any two ranks differ, then two neighbours
do. They tell the others, and all raise. Most collectives are only counted, unless they are the first of a
`context.Stage`, and nobody waits for an entry.

An *exchange* is an entry with a value. The values are merged on their way up the tree, and the result comes down.
"""

import contextlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from tpcompile.compat.distributed import store_of, timeout_of
from tpcompile.distributed import context
from tpcompile.distributed.links import Link, open_links

#: A rank that is more entries ahead than this is not compared.
_KEPT = 256
#: How long a rank tries to tell its neighbours why it stops.
_LAST_WORDS = timedelta(seconds=1)


class Parted(dist.DistError):
    """Two ranks have entered different collectives."""


@dataclass(frozen=True)
class Entry:
    #: How many exchanges have ended, and how many collectives have been counted since.
    place: tuple[int, int]
    #: A checksum, so that an entry fits into the frame that a link sends at once.
    signature: int
    #: For errors, such as "rank 1 runs backward".
    what: str
    is_exchange: bool = False
    value: Any = None


class Ledger:
    """One rank's, for one process group. A thread that works beside training has its own, with a fixed `stage`."""

    def __init__(self, group: dist.ProcessGroup, stage: context.Stage | None = None) -> None:
        """A collective."""
        self.store, self.timeout, self.fixed_stage = store_of(group), timeout_of(group), stage
        self.rank, self.gpu = group.rank(), torch.cuda.current_device() if torch.cuda.is_initialized() else None
        store = dist.PrefixStore("beside" if stage else "main", self.store)
        self.above, self.below = open_links(store, self.rank, group.size(), self.timeout)
        #: The places of this rank's last collective and of its parent's last entry, and the stage of the first.
        self.place = self.parents_place = (0, 0)
        self.stage: context.Stage | None = None
        #: How many collectives it has counted in all, a checksum of them, and what the last one was for.
        self.count, self.checksum, self.doing = 0, 0, ""
        #: For each place the first entry that was seen, and the parts of an exchange that have come early.
        self.seen: dict[tuple[int, int], Entry] = {}
        self.early: dict[Link, Entry] = {}
        #: Why it cannot be used, if so.
        self.note = ""

    def close(self) -> None:
        self.above, self.below, self.early, self.note = [], [], {}, "this rank has left the job"

    def enter(self, signature: str, doing: str, follows: bool) -> None:
        """Count the next collective, and raise if another rank is known to start a different one.

        With `follows` it is always entered, and only after the parent's. All ranks that start it then agree.
        """
        stage = context.stage()
        is_first = stage is not self.stage
        if is_first and stage.is_read:  # it is easily made on one rank alone, and must not start then
            self.exchange(signature, doing, None, lambda own, other: None)
            return
        own = self._next(signature, doing)
        if is_first or follows:
            self._send(self.above, own)
            self._compare(own)
            while follows and self.above and self.parents_place < own.place:
                self._receive(self.above[0])
            self._send(self.below, own)
        self.look()

    def exchange(
        self, signature: str, doing: str, value: Any, merge: Callable[[Any, Any], Any], is_for_first: bool = False
    ) -> Any:
        """Return all ranks' values, merged. With `is_for_first`, other ranks get only those from below them."""
        own = replace(self._next(signature, doing), is_exchange=True)
        self._compare(own)
        for link in self.below:
            value = merge(value, self._part_of(link, own))
        for link in self.above:
            self._send([link], replace(own, value=value))
            whole = self._part_of(link, own)
            value = value if is_for_first else whole
        self._send(self.below, replace(own, value=None if is_for_first else value))
        for link in self.above + self.below:
            link.flush(self.timeout)
        self.place = self.parents_place = own.place[0] + 1, 0
        self.seen.clear()
        return value

    def look(self) -> None:
        """Compare the entries that have come."""
        for link in self.above + self.below:
            while link.has_message():
                self._receive(link)

    def _next(self, signature: str, doing: str) -> Entry:
        if self.note:
            raise Parted(self.note)
        self.stage = stage = self.fixed_stage or context.stage()
        self.place, self.count = (self.place[0], self.place[1] + 1), self.count + 1
        self.checksum = zlib.crc32(signature.encode(), self.checksum)
        if stage.is_read:  # gathering a head for its logits looks like gathering it for the next call
            signature, doing = f"read:{signature}", stage.doing
        self.doing = doing or stage.doing
        return Entry(self.place, zlib.crc32(signature.encode()), f"rank {self.rank} {self.doing[:200]}")

    def _send(self, links: list[Link], entry: Entry) -> None:
        for link in links:
            with contextlib.suppress(RuntimeError):  # a host may finish before its device. A wait would raise again.
                link.send(entry, self.timeout)

    def _receive(self, link: Link) -> Entry:
        entry: Entry | str = link.receive(self.timeout)
        if isinstance(entry, str):
            self._stop(entry)
        self._compare(entry)
        if entry.is_exchange:
            self.early[link] = entry
        elif link in self.above:
            self.parents_place = entry.place
        return entry

    def _part_of(self, link: Link, own: Entry) -> Any:
        """Wait for a neighbour's value in the exchange that `own` starts."""
        while link not in self.early:
            if not (entry := self._receive(link)).is_exchange and entry.place >= own.place:
                self._differ(entry, own)
        if (entry := self.early.pop(link)).signature != own.signature:
            self._differ(entry, own)
        return entry.value

    def _compare(self, entry: Entry) -> None:
        if (first := self.seen.setdefault(entry.place, entry)).signature != entry.signature:
            self._differ(first, entry)
        if len(self.seen) > _KEPT:
            del self.seen[next(iter(self.seen))]

    def _differ(self, first: Entry, second: Entry) -> NoReturn:
        self._stop(f"ranks are at a different block, as {first.what} while {second.what}")

    def _stop(self, note: str) -> NoReturn:
        self.note = note
        for link in self.above + self.below:
            with contextlib.suppress(RuntimeError):
                link.send(note, _LAST_WORDS)
                link.flush(_LAST_WORDS)
        raise Parted(note)
