"""Messages between the hosts of a group's ranks, which stand in a binary tree. So a rank has three links at most.

A link is a gloo group of two ranks. It needs no GPU, and no request to the store once it is open.
"""

import contextlib
import pickle
import sys
import time
import uuid
from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tpcompile.compat.distributed import gloo_for_two, unprofiled
from tpcompile.distributed.context import listed_ranks

#: A message starts with a frame of this many bytes, the first of which hold its length. The rest follows apart.
_FRAME, _HEADER = 512, 8
_FRAMES, _RESTS = 0, 1  # gloo's tags
#: How many frames can arrive before any is read, and how many more may wait at the sender.
_INBOX, _OUTBOX = 4, 256
#: After this long, a rank that waits to meet the others says so.
_PATIENCE_S = 60


def meet(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Wait for all ranks, and return a part of the store to which no earlier process has written.

    torchrun keeps its store when it restarts a job, and its nodes count restarts apart. So the first rank draws a
    name. An old name has been entered by this rank's predecessor, or else it was never opened.
    """
    key, name, is_new, has_spoken = f"tpcompile/{size}", "", False, False
    if rank == 0:
        store.set(key, uuid.uuid4().hex)

    def absent() -> str:
        ranks = [each for each in range(size) if not part.check([f"entered/{each}"])] if is_new else [0]
        return f"These of a group's {size} ranks have not come: {listed_ranks(ranks)}"

    pause, start = 0.001, time.monotonic()
    while (waited := time.monotonic() - start) < timeout.total_seconds():
        if store.check([key]) and (newest := store.get(key).decode()) != name:
            name, part = newest, dist.PrefixStore(newest, store)
            if is_new := part.add(f"entered/{rank}", 1) == 1:
                part.add("entered", 1)
        if rank == 0 and part.add("entered", 0) == size:
            part.set("opened", "")
        time.sleep(pause := min(1.2 * pause, 0.5))
        if is_new and part.check(["opened"]):
            return part
        if waited > _PATIENCE_S and not has_spoken and rank == (0 if is_new else 1):
            has_spoken = True
            sys.stderr.write(f"tpcompile: rank {rank} has waited {waited:.0f} s to start. {absent()}.\n")
    raise dist.DistStoreError(f"Not all ranks have met within {timeout}" + (f". {absent()}" if rank < 2 else ""))


class Link:
    """One rank's end. Messages are any values that can be pickled, and keep their order."""

    def __init__(self, store: dist.Store, rank: int, other: int, timeout: timedelta) -> None:
        self.gloo = gloo = gloo_for_two(dist.PrefixStore(f"link/{max(rank, other)}", store), int(rank > other), timeout)
        self.other = int(other > rank)
        self.inbox = deque(self._start(gloo.recv, bytearray(_FRAME), _FRAMES) for _ in range(_INBOX))
        self.outbox: deque[tuple[bytearray, dist.Work]] = deque()

    def _start(self, transfer: Any, data: bytearray, tag: int) -> tuple[bytearray, dist.Work]:
        with unprofiled():
            return data, transfer([torch.frombuffer(data, dtype=torch.uint8)], self.other, tag)

    def send(self, message: Any, timeout: timedelta) -> None:
        """Start sending. It waits only for a rank that is very far behind."""
        data = pickle.dumps(message)
        data = len(data).to_bytes(_HEADER) + data
        self.outbox.append(self._start(self.gloo.send, bytearray(data[:_FRAME].ljust(_FRAME)), _FRAMES))
        if len(data) > _FRAME:
            self.outbox.append(self._start(self.gloo.send, bytearray(data[_FRAME:]), _RESTS))
        self.flush(timeout, _OUTBOX)

    def flush(self, timeout: timedelta, but: int = 0) -> None:
        while len(self.outbox) > but:
            self.outbox[0][1].wait(timeout)
            self.outbox.popleft()

    def has_message(self) -> bool:
        """gloo cannot be asked without waiting, but its thread writes the frame as soon as it comes."""
        return bool(self.inbox) and any(self.inbox[0][0][:_HEADER])

    def receive(self, timeout: timedelta) -> Any:
        data, work = self.inbox.popleft() if self.inbox else self._start(self.gloo.recv, bytearray(_FRAME), _FRAMES)
        work.wait(timeout)
        if (missing := _HEADER + int.from_bytes(data[:_HEADER]) - _FRAME) > 0:
            rest, work = self._start(self.gloo.recv, bytearray(missing), _RESTS)
            work.wait(timeout)
            data = data + rest
        with contextlib.suppress(RuntimeError):  # that may have been the other rank's last message
            self.inbox.append(self._start(self.gloo.recv, bytearray(_FRAME), _FRAMES))
        return pickle.loads(data[_HEADER:])


def open_links(store: dist.Store, rank: int, size: int, timeout: timedelta) -> tuple[list[Link], list[Link]]:
    """Return the link to this rank's parent, if it has one, and those to its children. A collective."""
    store = meet(store, rank, size, timeout)
    above = [Link(store, rank, (rank - 1) // 2, timeout)] if rank else []
    return above, [Link(store, rank, child, timeout) for child in (2 * rank + 1, 2 * rank + 2) if child < size]
