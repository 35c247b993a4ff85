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
def _stream_beside(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def start_copy(target: Tensor, source: Tensor) -> Callable[[], None]:
    """Start a copy to or from pinned memory, after the work so far and beside what follows.

    Return what makes later work wait for it. Until that is called, the device's tensor must stay allocated.
    """
    device = source.device if target.is_cpu else target.device
    if device.type == "cpu":
        target.copy_(source)
        return lambda: None
    beside, work = _stream_beside(device), torch.accelerator.current_stream(device)
    beside.wait_stream(work)
    with beside:
        target.copy_(source, non_blocking=True)
    return functools.partial(work.wait_event, beside.record_event())
