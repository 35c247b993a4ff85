"""Gathering objects from a thread of its own, through the job's store. The process groups belong to training."""

import base64
import pickle
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from tpcompile.compat.distributed import store_of_world, timeout_of_world
from tpcompile.distributed.axes import Axes

_POLL_SECONDS = 0.05


class Mailbox:
    """`name` is the same on the ranks that use it, and is used once."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.store = dist.PrefixStore(name, store_of_world())
        self.timeout, self.rounds = timeout_of_world(device) or dist.default_pg_timeout, 0
        self.is_broken = False

    def gather(self, value: Any, axes: Axes) -> list[Any]:
        """Do as `collectives.gather_objects`."""
        keys = [f"{self.rounds}/{rank}" for rank in range(axes.size)]
        self.rounds += 1
        self.store.set(keys[axes.rank], base64.b64encode(pickle.dumps(value)).decode())
        self._until(lambda: self.store.check(keys))
        return [pickle.loads(base64.b64decode(self.store.get(key))) for key in keys]

    def close(self, axes: Axes) -> None:
        """Leave. The first rank goes last and clears up, because its process may host the store."""
        if self.is_broken:
            return
        self.store.add("left", 1)
        if axes.rank == 0:
            self._until(lambda: self.store.add("left", 0) == axes.size)
            for key in ("left", *(f"{turn}/{rank}" for turn in range(self.rounds) for rank in range(axes.size))):
                self.store.delete_key(key)

    def _until(self, done: Callable[[], bool]) -> None:
        """Poll, because a store's own wait would lock out the main thread."""
        deadline = time.monotonic() + self.timeout.total_seconds()
        while not done():
            if time.monotonic() > deadline:
                self.is_broken = True
                raise TimeoutError(f"Another rank has not answered in {self.timeout}. It may have died.")
            time.sleep(_POLL_SECONDS)
