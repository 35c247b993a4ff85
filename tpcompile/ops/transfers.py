"""Small copies between the host and a device, through pinned memory, so that the host waits only when it reads."""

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
