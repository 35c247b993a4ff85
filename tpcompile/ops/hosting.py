"""Blocks' saved inputs that wait for backward in the host's memory.

Each leaves the device while the next block runs, and comes back while the backward of the block after it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.tensors.transfers import Copy


class _Away:
    """One saved tensor. `earlier` is the one that backward needs next."""

    def __init__(self, tensor: Tensor, earlier: _Away | None) -> None:
        self.device, self.earlier = tensor.device, earlier
        on_host = torch.empty_like(tensor, device="cpu", pin_memory=not tensor.is_cpu)
        self.copy = Copy(on_host, tensor.detach(), to_host=True)

    def start_fetching(self) -> None:
        if not self.copy.is_live:
            self.copy = Copy(self.copy.on_host, torch.empty_like(self.copy.on_host, device=self.device), to_host=False)

    def fetched(self) -> Tensor:
        self.start_fetching()
        if self.earlier is not None:
            self.earlier.start_fetching()
        values = self.copy.values()
        self.copy.end()
        return values


class Sender:
    """Sends what one forward's blocks save."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.last: _Away | None = None
        self.leaving: list[Copy] = []

    def run(self, block: Callable[..., Any], places: Sequence[int], *args: Any) -> Any:
        """Call a block, and send what it saves: values of its own, and its arguments at `places`."""
        before, self.leaving = self.leaving, []
        others = (each for at, each in enumerate(args) if at not in places and _is_dense(each))
        staying = {StorageWeakRef(each.untyped_storage()) for each in others}

        def pack(tensor: Tensor) -> Tensor | _Away:
            can_leave = _is_dense(tensor) and tensor.is_contiguous() and tensor.device == self.device and tensor.numel()
            if not can_leave or StorageWeakRef(tensor.untyped_storage()) in staying:
                return tensor.detach()
            self.last = _Away(tensor, self.last)
            self.leaving.append(self.last.copy)
            return self.last

        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            results = block(*args)
        for each in before:
            each.end()
        return results

    def finish(self) -> None:
        for each in self.leaving:
            each.end()
        self.last, self.leaving = None, []


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided


@torch.compiler.disable
def _unpack(packed: Tensor | _Away) -> Any:
    return packed.fetched() if isinstance(packed, _Away) else packed
