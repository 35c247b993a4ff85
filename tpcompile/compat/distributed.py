"""Process groups, functional collectives and distributed checkpoints."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from datetime import timedelta
from types import FrameType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch import _weights_only_unpickler
from torch.distributed import distributed_c10d as c10d
from torch.distributed.checkpoint import Metadata, StorageWriter, _nested_dict, filesystem, state_dict_saver

#: The collectives that AOTAutograd and Inductor can trace. They take a group's name.
functional = torch.ops._c10d_functional
group_named: Any = c10d._resolve_process_group
store_of = c10d._get_process_group_store
#: torch 2.14 has the first name, and deprecates the second.
set_timeout = getattr(dist, "set_timeout", None) or c10d._set_pg_timeout
#: Where a checkpoint's item lies in its file.
StorageInfo = filesystem._StorageInfo
#: From nested dicts to a checkpoint's flat keys with their paths, and back.
flattened, unflattened = _nested_dict.flatten_state_dict, _nested_dict.unflatten_state_dict
#: gloo connects the ranks of a group up to this size at once. A lazy one needs the store until its first use, and is
#: slow to notice a rank that has died before then.
_EAGER_RANKS, _LAZY = 16, "TORCH_GLOO_LAZY_INIT"


def start_all_gather(output: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup) -> dist.Work:
    return group._allgather_base(output, part)


def start_all_gathers(outputs: list[torch.Tensor], parts: list[torch.Tensor], group: Any) -> dist.Work:
    """Start several all-gathers in one call."""
    start = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
    return start(outputs, parts, c10d.AllgatherOptions())


def start_averaging_scatters(outputs: list[torch.Tensor], wholes: list[torch.Tensor], group: Any) -> dist.Work:
    """Start several reduce-scatters to the mean in one call."""
    options = c10d.ReduceScatterOptions()
    options.reduceOp = dist.ReduceOp.AVG  # type: ignore[assignment]
    start = getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
    return start(outputs, wholes, options)


def _known_backends(group: Any) -> list[Any]:
    backends = map(group._get_backend, group._device_types)
    return [backend for backend in backends if backend.name().startswith(("gloo", "nccl"))]


def timeout_of(group: Any) -> timedelta:
    """Return a group's time-out. A backend without one, such as torch's fake one, has the default."""
    return max((backend.options._timeout for backend in _known_backends(group)), default=dist.default_pg_timeout)


def collectives_started(group: Any) -> int:
    return sum(backend._get_sequence_number_for_group() for backend in _known_backends(group))


@contextlib.contextmanager
def starting_groups() -> Iterator[None]:
    """Have the process groups that start in this block cost no more with more ranks.

    Each rank must be in one group of each set, as along an axis. Where NCCL's communicators are split from the world's,
    a set then takes one split, and not one for each group. A large group's gloo opens a socket when it first uses it.
    `split_group` would hand its device on to the new group, but a lazy device serves only one. So we do not call that,
    and the user's calls are given another device.
    """
    stock = c10d._new_process_group_helper

    def start(size: int, rank: int | None, *others: Any, **options: Any) -> Any:
        if rank is None and not c10d._is_barrier_after_init():
            return dist.GroupMember.NON_GROUP_MEMBER, None
        # Only gloo's plain TCP transport can be lazy, which is Linux's default.
        is_set = any(name in os.environ for name in (_LAZY, "GLOO_DEVICE_TRANSPORT"))
        if rank is None or size <= _EAGER_RANKS or is_set or sys.platform != "linux":
            return stock(size, rank, *others, **options)
        with mock.patch.dict(os.environ, {_LAZY: "1"}):
            group, store = stock(size, rank, *others, **options)
        for backend in _known_backends(group):
            if backend.name() == "gloo":
                backend.options._devices = _gloo_devices()
        return group, store

    with mock.patch.object(c10d, "_new_process_group_helper", start):
        yield


@functools.cache
def _gloo_devices() -> Any:
    """Return devices on the interface that torch would choose, which many groups can share."""
    with mock.patch.dict(os.environ, {_LAZY: "0"}):
        alone: Any = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, dist.default_pg_timeout)
    return alone.options._devices


def gloo_for_two(store: dist.Store, rank: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout, options._threads = _gloo_devices()[:1], timeout, 1
    return dist.ProcessGroupGloo(store, rank, 2, options)


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Keep transfers from the profiler. One that outlives a profile would write its end into freed memory."""
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)


def main_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]


def save_alone(state: dict[str, Any], writer: StorageWriter) -> Metadata:
    """Do `dcp.save(no_dist=True)` without its warning, which a thread cannot silence for itself alone."""
    return state_dict_saver._save_state_dict(state, writer, no_dist=True)


def safe_globals() -> dict[str, Any]:
    """Return what `torch.load` lets a pickle name under `weights_only=True`, with the user's additions."""
    return _weights_only_unpickler._get_allowed_globals() | _weights_only_unpickler._get_user_allowed_globals()
