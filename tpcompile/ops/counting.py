"""How many rows of a loss are ignored. The host must know that to skip them, and a GPU must not idle meanwhile."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tpcompile.tensors.transfers import start_to_host

#: For each mask that was announced, what waits for its count.
_announced = WeakIdKeyDictionary()


def announce(valid: Tensor) -> Tensor:
    """Start a count on its way from the GPU to the host, and return the mask to give to the loss."""
    _announced[mask := valid.detach()] = start_to_host([(~valid).sum()])
    return mask


def ignored_rows(valid: Tensor) -> int:
    """Return a lower bound on the rows that do not count. On a GPU it is 0, unless the mask was announced."""
    if valid.is_cpu:
        return valid.tolist().count(False)
    if valid not in _announced:
        return 0
    [count] = _announced[valid]()  # if it waits, the host is a whole forward ahead, and the GPU has that queued
    return int(count) if 0 <= int(count) <= len(valid) else 0
