"""Blocks' saved inputs that wait for backward in the host's memory.

Each leaves the device while the next block runs, and comes back while the backward of the block after it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.ops import transfers


class _Away:
    """One saved tensor. `earlier` is the one that backward needs next."""

    def __init__(self, tensor: Tensor, earlier: _Away | None) -> None:
        self.wait: Callable[[], None] | None = None
        #: It is held while a copy reads or writes it.
        self.on_device: Tensor | None = tensor.detach()
        self.device, self.earlier = tensor.device, earlier
        self.on_host = torch.empty_like(tensor, device="cpu", pin_memory=not tensor.is_cpu)
        self.wait = transfers.start_copy(self.on_host, self.on_device)

    def finish(self) -> Tensor | None:
        """Wait for the copy in progress, and give up the device's tensor."""
        if self.wait is not None:
            self.wait()
        tensor, self.on_device, self.wait = self.on_device, None, None
        return tensor

    def __del__(self) -> None:
        """A backward may end before it reads what it has asked for."""
        self.finish()

    def start_fetching(self) -> None:
        if self.on_device is None:
            self.on_device = torch.empty_like(self.on_host, device=self.device)
            self.wait = transfers.start_copy(self.on_device, self.on_host)

    def fetched(self) -> Tensor | None:
        self.start_fetching()
        if self.earlier is not None:
            self.earlier.start_fetching()
        return self.finish()


class Sender:
    """Sends the inputs of one forward's blocks."""

    def __init__(self) -> None:
        self.last: _Away | None = None
        self.leaving: list[_Away] = []

    def run(self, block: Callable[..., Any], places: Sequence[int], *args: Any) -> Any:
        """Call a block, and send what it saves of its arguments at `places`."""
        before, self.leaving = self.leaving, []
        memories = {StorageWeakRef(args[at].untyped_storage()) for at in places}

        def pack(tensor: Tensor) -> Tensor | _Away:
            is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_contiguous()
            if not is_dense or StorageWeakRef(tensor.untyped_storage()) not in memories:
                return tensor.detach()
            self.last = _Away(tensor, self.last)
            self.leaving.append(self.last)
            return self.last

        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            results = block(*args)
        for each in before:
            each.finish()
        return results

    def finish(self) -> None:
        for each in self.leaving:
            each.finish()
        self.last, self.leaving = None, []


@torch.compiler.disable
def _unpack(packed: Tensor | _Away) -> Any:
    return packed.fetched() if isinstance(packed, _Away) else packed
