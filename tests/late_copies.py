"""Copies between the host and the device that complete only when they are waited for, as on a GPU they may."""

import contextlib
import ctypes
import gc
from dataclasses import dataclass, field
from unittest import mock

from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.tensors import transfers


@dataclass
class Copies:
    #: The bytes of each copy that was started, and how many were in flight then, with it.
    sizes: list = field(default_factory=list)
    beside: list = field(default_factory=list)
    in_flight: int = 0
    #: What a wait has found. One in a destructor could not raise.
    faults: list = field(default_factory=list)


@contextlib.contextmanager
def late_copies():
    """Until its wait, a copy's target holds NaNs, and both tensors must stay allocated and unwritten."""
    copies, stock = Copies(), transfers.start_copy

    def start_copy(target, source):
        if not (target.is_contiguous() and source.is_contiguous()):
            return stock(target, source)
        to, start, size = target.data_ptr(), source.data_ptr(), source.nbytes
        ctypes.memset(to, 0xFF, size)
        expected, memories = (
            ctypes.string_at(start, size),
            [StorageWeakRef(t.untyped_storage()) for t in (target, source)],
        )
        copies.in_flight += 1
        copies.sizes.append(size), copies.beside.append(copies.in_flight)

        def wait():
            copies.in_flight -= 1
            if any(each.expired() for each in memories):
                return copies.faults.append("freed in flight")
            if ctypes.string_at(start, size) != expected or ctypes.string_at(to, size) != b"\xff" * size:
                copies.faults.append("written in flight")
            ctypes.memmove(to, start, size)

        return wait

    with mock.patch.object(transfers, "start_copy", start_copy):
        yield copies
    assert not copies.faults, copies.faults


def bytes_on_device():
    """On a CPU, a copy's side on the device is told from the host's by its holder."""
    live = (each for each in gc.get_objects() if type(each) is transfers.Copy and each.is_live)
    return sum(each.on_host.nbytes for each in live)
