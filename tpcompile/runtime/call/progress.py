"""Rank 0's lines on what the first step is waiting for."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

import torch.distributed as dist

#: Work that ends sooner is not shown.
_PATIENCE_S = 1.0
_stack: list[object] = []


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    """Write a line to stderr if the block lasts, and is not itself waiting for another."""
    if os.environ.get("TPCOMPILE_QUIET") or (dist.is_initialized() and dist.get_rank()):
        yield
        return

    stderr = sys.stderr  # planning redirects it

    def show() -> None:
        if _stack[-1:] == [timer]:
            print(f"tpcompile: {what}", file=stderr, flush=True)

    _stack.append(timer := threading.Timer(_PATIENCE_S, show))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _stack.remove(timer)
