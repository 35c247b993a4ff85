"""`HostTensor`: an offloaded piece. It claims its device, and its values are in the host's pinned memory.

Copies run beside the work. While one is held, the tensor's values are read from the device's side of it, so a caller
can fetch them early and hold the copy. A write ends every copy that it would outdate.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from tpcompile.compat.subclasses import make_wrapper
from tpcompile.tensors.transfers import Copy
from tpcompile.tensors.wrapper import Wrapper

#: The copies that are held until the next `release`.
_held: list[Copy] = []


class HostTensor(Wrapper):
    """`streaming` gives it its `run`."""

    memory: Tensor
    #: Those to and from its memory that someone holds. Its views share the set.
    copies: WeakSet[Copy]

    @staticmethod
    def __new__(cls, memory: Tensor, device: torch.device, copies: WeakSet[Copy] | None = None) -> HostTensor:
        self = make_wrapper(
            cls, memory.shape, memory.stride(), memory.storage_offset(), dtype=memory.dtype, device=device
        )
        self.memory, self.copies = memory, WeakSet() if copies is None else copies
        return self

    def viewing(self, memory: Tensor) -> HostTensor:
        return HostTensor(memory, self.device, self.copies)

    def full_tensor(self) -> Tensor:
        return on_device(self).clone()

    def describe(self) -> str:
        return f"offloaded from {self.device}"

    def __tensor_flatten__(self) -> tuple[list[str], torch.device]:
        _end_copies(self)  # code that another backend has compiled reads and writes the memory itself
        return ["memory"], self.device

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], device: torch.device, size: Any, stride: Any) -> HostTensor:
        return HostTensor(inner["memory"], device)


def empty(length: int, dtype: torch.dtype, device: torch.device) -> HostTensor:
    return HostTensor(torch.empty(length, dtype=dtype, device="cpu", pin_memory=device.type != "cpu"), device)


def pinned_bytes(pieces: Iterable[tuple[int, bool]], per_trained: int) -> int:
    """Return the host's memory for pieces of these bytes. One that trains brings `per_trained` more of its size.

    torch rounds each pinned allocation up to a power of two.
    """
    return sum((1 << (size - 1).bit_length()) * (1 + per_trained * trains) for size, trains in pieces if size)


def placed(piece: Tensor, is_offloaded: bool) -> Tensor:
    """Return a new piece where its model keeps them. Nothing may write to `piece` afterwards."""
    if not is_offloaded or isinstance(piece, HostTensor):
        return piece
    release()
    return sent(piece)


def sent(piece: Tensor) -> HostTensor:
    """Start copying a vector to new memory on the host, and return that."""
    store(target := empty(len(piece), piece.dtype, piece.device), piece)
    return target


def store(target: HostTensor, values: Tensor) -> None:
    """Start writing `values`, which are held until the next `release`."""
    _end_copies(target)
    target.copies.add(copy := Copy(_to_copy_with(target), values, to_host=True))
    _held.append(copy)


def hold(copies: Iterable[Copy]) -> None:
    _held.extend(copies)


def release() -> None:
    """Have later work wait for the copies that are held, and free their memory on the device."""
    while _held:
        _held.pop().end()


def copy_of(tensor: Tensor) -> Copy | None:
    """Return a copy, in either direction, that has an offloaded tensor's values on the device."""
    if not isinstance(tensor, HostTensor):
        return None
    return next((each for each in tensor.copies if each.is_live and _is_same(each.on_host, tensor.memory)), None)


def fetch(tensors: Iterable[Tensor], to_write: bool = False) -> list[Copy]:
    """Start copying those that are offloaded to the device, unless they are there. The caller holds the copies."""
    found = []
    for tensor in tensors:
        if isinstance(tensor, HostTensor):
            if (copy := copy_of(tensor)) is None or (to_write and copy.to_host):
                _end_copies(tensor)
                values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                tensor.copies.add(copy := Copy(_to_copy_with(tensor), values, to_host=False))
            found.append(copy)
    return found


def on_device(tensor: Tensor, to_write: bool = False) -> Tensor:
    """Return any tensor's values on its device. A caller that writes to an offloaded one's must `store` them."""
    return fetch([tensor], to_write)[0].values() if isinstance(tensor, HostTensor) else tensor


def memory_of(tensor: Tensor) -> Tensor:
    """Return where any tensor's values are, for code that reads or writes them there. The host waits for copies."""
    if not isinstance(tensor, HostTensor):
        return tensor
    _end_copies(tensor)
    if not tensor.is_cpu:
        torch.accelerator.current_stream(tensor.device).synchronize()
    return tensor.memory


def _to_copy_with(tensor: HostTensor) -> Tensor:
    """The host itself packs memory that is not contiguous, as soon as the copy is started."""
    return tensor.memory if tensor.memory.is_contiguous() else memory_of(tensor)


def _end_copies(tensor: HostTensor) -> None:
    start, stop = bytes_spanned(tensor.memory) if tensor.copies else (0, 0)
    for copy in list(tensor.copies):
        low, high = bytes_spanned(copy.on_host)
        if low < stop and start < high:
            copy.end()
        if not copy.is_live:
            tensor.copies.discard(copy)


def bytes_spanned(tensor: Tensor) -> tuple[int, int]:
    """Return where a tensor's elements start and end in its storage."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + last + 1) * tensor.itemsize


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.dtype == second.dtype and first.is_set_to(second))
