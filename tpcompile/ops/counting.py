"""How many rows of a loss are ignored. The host must know that to skip them, and a GPU must not idle meanwhile."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

#: For each mask that was announced: its count in pinned memory, and the event that follows the copy.
_announced = WeakIdKeyDictionary()


def announce(valid: Tensor) -> Tensor:
    """Start a count on its way from the GPU to the host, and return the mask to give to the loss."""
    count, arrival = torch.empty((), dtype=torch.int64, device="cpu", pin_memory=True), torch.Event(valid.device)
    count.copy_((~valid).sum(), non_blocking=True)
    arrival.record()
    _announced[mask := valid.detach()] = count, arrival
    return mask


def ignored_rows(valid: Tensor) -> int:
    """Return a lower bound on the rows that do not count. On a GPU it is 0, unless the mask was announced."""
    if valid.is_cpu:
        return valid.tolist().count(False)
    if valid not in _announced:
        return 0
    count, arrival = _announced[valid]
    if not arrival.query():  # the host is a whole forward ahead, and the GPU has all of that queued
        arrival.synchronize()
    return int(count) if 0 <= int(count) <= len(valid) else 0
