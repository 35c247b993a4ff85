"""Collectives over one axis of the mesh, and the slicing that goes with them. Nothing here is differentiable."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from tpcompile.layout import Axes, Axis, Cut, Ranges

_functional = torch.ops._c10d_functional
_AXIS_NAMES = {"tp": "tensor", "dp": "data"}


class CollectiveError(RuntimeError):
    """A collective failed, or the ranks did not agree on which one to run."""

    def __init__(self, axis: Axis, what: str) -> None:
        super().__init__(
            f"A collective on the {_AXIS_NAMES[axis.name]} axis ({axis.name}, rank {axis.rank} of {axis.size}) failed: "
            f"{what}. Every rank must be alive and run the same calls in the same order."
        )


@contextlib.contextmanager
def on_axis(axis: Axis) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CollectiveError(axis, str(error).partition("\n")[0]) from error


def process_group(axis: Axis) -> dist.ProcessGroup:
    return _resolve_process_group(axis.group)  # type: ignore[arg-type]


def all_reduce(tensor: Tensor, axis: Axis, op: str = "sum") -> Tensor:
    if axis.size == 1:
        return tensor
    with on_axis(axis):
        return _functional.wait_tensor(_functional.all_reduce(tensor.contiguous(), op, axis.group))


def all_gather(tensor: Tensor, axis: Axis) -> Tensor:
    """Every rank's tensor, stacked on a new first dimension."""
    if axis.size == 1:
        return tensor[None]
    with on_axis(axis):
        pending = _functional.all_gather_into_tensor(tensor.contiguous().view(-1), axis.size, axis.group)
        return _functional.wait_tensor(pending).view(axis.size, *tensor.shape)


def average_scatter(rows: Tensor, axis: Axis) -> Tensor:
    """The mean over the ranks of this rank's row of `rows`, which is `[ranks, n]`."""
    if axis.size == 1:
        return rows[0]
    with on_axis(axis):
        if rows.is_cpu:  # gloo runs a reduce-scatter as an all-reduce of the whole buffer, with twice the traffic
            received = torch.empty_like(rows)
            dist.all_to_all_single(received, rows, group=process_group(axis))
            return received.mean(0)
        return _functional.wait_tensor(_functional.reduce_scatter_tensor(rows.view(-1), "avg", axis.size, axis.group))


def broadcast(tensor: Tensor, *axes: Axis) -> Tensor:
    """The tensor of the rank that is first on each of `axes`."""
    for axis in axes:
        if axis.size > 1 and tensor.numel():
            data = tensor.contiguous().view(-1).view(torch.uint8)
            with on_axis(axis):
                data = _functional.wait_tensor(_functional.broadcast(data, 0, axis.group))
            tensor = data.view(tensor.dtype).view(tensor.shape)
    return tensor


def send_to_first(tensor: Tensor, numel: int, axes: Axes, sender: Axes) -> Tensor:
    """On the mesh's first rank, the vector of the rank at `sender`. Other ranks get anything."""
    for axis, source, takes_part in (
        (axes.dp, sender.dp.rank, axes.tp.rank == sender.tp.rank),
        (axes.tp, sender.tp.rank, axes.dp.rank == 0),
    ):
        if source and takes_part and numel:
            with on_axis(axis):
                if axis.rank == source:
                    dist.send(tensor, group=process_group(axis), group_dst=0)
                elif axis.rank == 0:
                    dist.recv(tensor := tensor.new_empty(numel), group=process_group(axis), group_src=source)
    return tensor


def gather_objects(value: Any, axes: Axes) -> list[Any]:
    """Every rank's value, in (dp, tp) order."""
    values = [pickle.dumps(value)]
    for axis in axes.active:
        parts: list[Any] = [None] * axis.size
        with on_axis(axis):
            dist.all_gather_object(parts, values, group=process_group(axis))
        values = [item for part in parts for item in part]
    return [pickle.loads(item) for item in values]


def take(tensor: Tensor, dim: int, ranges: Ranges) -> Tensor:
    parts = [tensor.narrow(dim, start, stop - start) for start, stop in ranges or ((0, 0),)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def place(part: Tensor, dim: int, ranges: Ranges, size: int) -> Tensor:
    """The inverse of `take`, with zeros outside `ranges`."""
    parts, taken, end = [], 0, 0
    for start, stop in (*ranges, (size, size)):
        parts.append(part.new_zeros((*part.shape[:dim], start - end, *part.shape[dim + 1 :])))
        parts.append(part.narrow(dim, taken, stop - start))
        taken, end = taken + stop - start, stop
    return torch.cat(parts, dim)


def join(part: Tensor, cut: Cut, axis: Axis) -> Tensor:
    """The dense tensor, from each rank's part of it. One all-gather."""
    widest, width = max(cut.widths), cut.widths[axis.rank]
    parts = all_gather(part if width == widest else place(part, cut.dim, ((0, width),), widest), axis)
    runs = [parts[rank].narrow(cut.dim, start, stop - start) for rank, start, stop in cut.sources]
    return torch.cat(runs, cut.dim).contiguous()
