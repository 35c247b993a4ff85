"""Replaying a decoding step as one CUDA graph, its collectives included.

The gathered weights and a static cache stay where they are for a whole `generate`, so a recording lasts that long.
The other inputs are copied to the places that it reads.
"""

import contextlib
import copy
import functools
import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tpcompile.distributed import Axes
from tpcompile.distributed.hosts import Hosts
from tpcompile.ops.gathered import require_unchanged
from tpcompile.tensors import ShardedTensor

#: A recording needs a stream of its own. cuBLAS keeps a workspace for each stream, so all recordings share one.
_stream = functools.cache(torch.cuda.Stream)


class Recording:
    """One program's steps. The first runs as it is, the second shows whether they repeat, and the third is recorded."""

    def __init__(self, run: Callable[..., Any], written: Collection[int], peers: Axes, device: torch.device) -> None:
        """`written` are the places of the inputs that `run` writes to."""
        self.run, self.written, self.peers, self.device = run, written, peers, device
        #: Not a bound method, since such a cycle would keep the cache until Python next collects garbage.
        self.step: Callable[[Recording, Sequence[Any]], Any] = Recording._first

    def __call__(self, *values: Any) -> Any:
        return self.step(self, values)

    def _first(self, values: Sequence[Any]) -> Any:
        self.values, self.step = list(values), Recording._rehearse
        return self.run(*values)

    def _unrecorded(self, values: Sequence[Any]) -> Any:
        return self.run(*values)

    def _rehearse(self, values: Sequence[Any]) -> Any:
        """Run a step on the recording's stream. Peers must all record, or none, as NCCL requires."""
        #: The places of the inputs that are new in each step.
        self.moving = self._changed(values)
        self.values = list(values)
        with self._on_own_stream(), _noting_waits() as waits:
            results = self.run(*values)
        can_copy = all(_is_plain(values[at]) and at not in self.written for at in self.moving)
        is_on_device = all(each.device == self.device for each in values if isinstance(each, Tensor))
        cannot = Hosts(self.peers, "recording").any(bool(waits) or not (can_copy and is_on_device))
        self.step, self.values = (Recording._unrecorded, []) if cannot else (Recording._record, self.values)
        return results

    def _record(self, values: Sequence[Any]) -> Any:
        if not self._fits(values):
            return self.run(*values)
        for at in self.moving:
            like = values[at]
            self.values[at] = like.new_empty_strided(like.shape, like.stride())
        self.graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog and a data loader's, go on using the device meanwhile.
        with torch.cuda.graph(self.graph, stream=_stream(self.device), capture_error_mode="thread_local"):
            self.results = self.run(*self.values)
        self.weights, self.step = [each.shard for each in values if isinstance(each, ShardedTensor)], Recording._replay
        return self._replay(values)

    def _replay(self, values: Sequence[Any]) -> Any:
        if not self._fits(values):
            return self.run(*values)
        require_unchanged(self.weights)
        for at in self.moving:
            self.values[at].copy_(values[at])
        self.graph.replay()
        return [_copied(each) if isinstance(each, Tensor) else each for each in self.results]

    def _changed(self, values: Sequence[Any]) -> list[int]:
        others = (at for at, is_new in enumerate(map(operator.is_not, values, self.values)) if is_new)
        return [at for at in others if isinstance(values[at], Tensor) or values[at] != self.values[at]]

    def _fits(self, values: Sequence[Any]) -> bool:
        """Dynamo's guards hold, and sizes that vary are inputs too. So the new tensors have the recorded shapes."""
        return set(self._changed(values)).issubset(self.moving)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        main, own = torch.cuda.current_stream(self.device), _stream(self.device)
        own.wait_stream(main)
        with torch.cuda.stream(own):
            yield
        main.wait_stream(own)


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and value.is_contiguous()


def _copied(result: Tensor) -> Tensor:
    """Return a result in memory that the next replay does not overwrite. A split one stays split."""
    return result.clone() if type(result) is Tensor else copy.deepcopy(result)


@contextlib.contextmanager
def _noting_waits() -> Iterator[list[Any]]:
    """Give a list that, after the block, is empty unless the host has waited for the device. No graph can hold that."""
    mode, waits = torch.cuda.get_sync_debug_mode(), list[Any]()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode(mode or "warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits += [each for each in caught if "synchronizing CUDA operation" in str(each.message)]
