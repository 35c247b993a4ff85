"""A rank that has waited a minute says what it is waiting in, and which ranks have not come.

On a GPU a rank waits wherever its host next needs a result, which is seldom in our code. So a thread watches how many
collectives the rank has started. If that stands still, it writes its counts to the store. A rank that is blocked, and
has started more than another, is waiting for that one.
"""

import atexit
import contextlib
import functools
import json
import sys
import threading
import traceback
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from tpcompile.compat.distributed import collectives_started, main_frame
from tpcompile.distributed import context
from tpcompile.distributed.ledger import Ledger

_TICK_S = 5.0
#: After this many ticks without a new collective a rank writes its counts, and after this many it reads the others'.
_WRITES, _READS = 6, 12
#: For each process group that has one, the name of its axis and its `Ledger`.
watched = WeakIdKeyDictionary()


@functools.cache
def start() -> None:
    stop = threading.Event()
    thread = threading.Thread(target=_Watcher().run, args=(stop,), name="tpcompile-watch", daemon=True)
    thread.start()
    atexit.register(thread.join, 1)  # a thread that is inside torch at exit aborts the process
    atexit.register(stop.set)


class _Note(NamedTuple):
    """What a rank writes when it stands still."""

    started: int = -1
    checksum: int = 0
    #: The innermost line of its main thread that is neither ours nor torch's.
    line: str = ""


class _Watcher:
    def __init__(self) -> None:
        #: What the last tick saw, for how many ticks the counts have stood still, and whether it has read since.
        self.counts: list[int] = []
        self.stack: list[str] = []
        self.ticks, self.has_read = 0, False
        #: The line that its notes name.
        self.line = ""

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(_TICK_S):
            with contextlib.suppress(RuntimeError, ValueError, KeyError):  # a group or the store may be gone
                self.tick()

    def tick(self) -> None:
        axes = list(watched.items())
        counts = [ledger.count + collectives_started(group) for group, (_, ledger) in axes]
        stack = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(main_frame())]
        is_stale = self.ticks >= _WRITES and counts != self.counts
        self.ticks, self.has_read = (self.ticks + 1, self.has_read) if counts == self.counts else (0, False)
        reads = self.ticks >= _READS and stack == self.stack and not self.has_read
        self.counts, self.stack, self.has_read = counts, stack, self.has_read or reads
        line = next((line for line in stack if not line.startswith(context.LIBRARIES)), "")
        if writes := self.ticks == _WRITES or (self.ticks > 0 and self.ticks % _WRITES == 0 and line != self.line):
            self.line = line
        for (group, (axis, ledger)), count in zip(axes, counts, strict=True):
            own, store = _Note(count, ledger.checksum, line), dist.PrefixStore("waiting", ledger.store)
            if writes:
                store.set(str(ledger.rank), json.dumps(own))
            elif is_stale:  # or a rank that idles later would take this one for late
                store.delete_key(str(ledger.rank))
            if not reads:
                continue
            if others := _awaited(dist.get_process_group_ranks(group), store, own, _is_stuck(stack, ledger)):
                waited = f"rank {dist.get_rank()} has waited {self.ticks * _TICK_S:.0f} s on the {axis} axis"
                sys.stderr.write(f"tpcompile: {waited}, at {line}, where it {ledger.doing}. {others}\n")


def _is_stuck(stack: list[str], ledger: Ledger) -> bool:
    """Whether a blocked rank is known to need the others. It may be uploading a file, while they have finished."""
    is_busy = ledger.gpu is not None and not torch.cuda.default_stream(ledger.gpu).query()
    return is_busy or stack[0].startswith(context.LIBRARIES)


def _awaited(ranks: list[int], store: dist.Store, own: _Note, is_stuck: bool) -> str:
    """Say which ranks this one is waiting for. Of the ranks with one count, only the first to ask reads the store."""
    if store.add(f"asked/{own.started}", 1) > 1:
        return ""
    notes = {
        rank: _Note(*json.loads(store.get(str(at)))) if has_written else _Note()
        for at, rank in enumerate(ranks)
        if (has_written := store.check([str(at)])) or is_stuck
    }
    if late := [rank for rank, note in notes.items() if note.started < own.started]:
        last = min(late, key=notes.__getitem__)
        where = f"last stood still at {notes[last].line}" if notes[last].started >= 0 else "has not answered"
        return f"These ranks have not come: {context.listed_ranks(late)}. Rank {last} {where}."
    odd = [rank for rank, note in notes.items() if note.started == own.started and note.checksum != own.checksum]
    return f"These ranks have started other collectives: {context.listed_ranks(odd)}." if odd else ""
