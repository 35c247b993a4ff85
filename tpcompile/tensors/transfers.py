"""Copies between the host and a device, through pinned memory, so that the host waits only when it reads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type != "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def start_to_host(values: Sequence[Any]) -> Callable[[], list[Any]]:
    """Start copying those of the values that are on a device. Return what waits for them all, and gives them."""
    away = {at: each for at, each in enumerate(values) if isinstance(each, Tensor) and not each.is_cpu}
    if not away:
        return lambda: list(values)
    copies = {at: torch.empty_like(each, device="cpu", pin_memory=True) for at, each in away.items()}
    for at, each in away.items():
        copies[at].copy_(each, non_blocking=True)
    arrival, results = torch.Event(each.device), [copies.get(at, each) for at, each in enumerate(values)]
    arrival.record()

    def arrived() -> list[Any]:
        if not arrival.query():
            arrival.synchronize()
        return results

    return arrived


@functools.cache
def _stream_beside(device: torch.device, to_host: bool) -> torch.Stream:
    """One for each direction, since a device copies both ways at once."""
    return torch.Stream(device)


def start_copy(target: Tensor, source: Tensor) -> Callable[[], None]:
    """Start a copy to or from pinned memory, after the work so far and beside what follows.

    Return what makes later work wait for it. Until that is called, the device's tensor must stay allocated.
    """
    device = source.device if target.is_cpu else target.device
    if device.type == "cpu":
        target.copy_(source)
        return lambda: None
    beside, work = _stream_beside(device, target.is_cpu), torch.accelerator.current_stream(device)
    beside.wait_stream(work)
    with beside:
        target.copy_(source, non_blocking=True)
    return functools.partial(work.wait_event, beside.record_event())


class Copy:
    """A `start_copy` that holds both its tensors, until it is ended or dropped."""

    def __init__(self, on_host: Tensor, on_device: Tensor, to_host: bool) -> None:
        self.on_host, self.to_host = on_host, to_host
        self._on_device: Tensor | None = on_device
        self._wait: Callable[[], None] | None = None
        self._wait = start_copy(on_host, on_device) if to_host else start_copy(on_device, on_host)

    @property
    def is_live(self) -> bool:
        return self._on_device is not None

    def values(self) -> Tensor:
        """Return the device's tensor, which later work may read. It may write to one that has come from the host."""
        assert self._on_device is not None
        if not self.to_host:
            self._finish()
        return self._on_device

    def end(self) -> None:
        """Have later work wait for the copy, and let go of the device's tensor."""
        self._finish()
        self._on_device = None

    def _finish(self) -> None:
        wait, self._wait = self._wait, None
        if wait is not None:
            wait()

    __del__ = end
