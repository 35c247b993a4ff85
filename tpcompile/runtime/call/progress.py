"""Rank 0's lines on what the first step is waiting for, and the time that such work has taken."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

import torch.distributed as dist

#: Work that ends sooner is not shown.
_PATIENCE_S = 1.0
_stack: list[object] = []
#: The seconds that the process has spent in all such work.
spent = 0.0


def _is_quiet() -> bool:
    return bool(os.environ.get("TPCOMPILE_QUIET") or (dist.is_initialized() and dist.get_rank()))


def say(what: str, file: TextIO | None = None) -> None:
    if not _is_quiet():
        print(f"tpcompile: {what}", file=file or sys.stderr, flush=True)


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    """Write a line to stderr if the block lasts, and is not itself waiting for another."""
    global spent
    stderr = sys.stderr  # planning redirects it

    def show() -> None:
        if _stack[-1:] == [timer]:
            say(what, stderr)

    _stack.append(timer := threading.Timer(_PATIENCE_S, show))
    if not _is_quiet():
        timer.start()
    start = time.monotonic()
    try:
        yield
    finally:
        timer.cancel()
        _stack.remove(timer)
        spent += (time.monotonic() - start) * (not _stack)
