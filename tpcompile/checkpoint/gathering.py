"""Reading parts of sharded tensors: rank 0 alone and in any order, while the others serve it, or all ranks together."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from tpcompile.checkpoint.lazy import Index, Lazy, everything
from tpcompile.distributed import Axes, collectives
from tpcompile.distributed.agreement import require_no_failure, together
from tpcompile.distributed.hosts import Hosts
from tpcompile.tensors import ShardedTensor, boxes

Result = TypeVar("Result")
#: The most that a rank holds of a tensor on its way to rank 0, besides its own piece.
_CHUNK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Source:
    """A tensor of which parts may be read."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: It returns the tensor, sharded or plain. All ranks call it together, so it may be a collective.
    make: Callable[[], Tensor]
    #: Whether each rank has values of its own, as of a buffer. Rank 0's count.
    is_own: bool = False


def sources_of(state: Mapping[str, Tensor]) -> dict[str, Source]:
    """Return a source for each key. Tied keys get the same one."""
    made = {id(x): Source(tuple(x.shape), x.dtype, x.detach, not isinstance(x, ShardedTensor)) for x in state.values()}
    return {key: made[id(tensor)] for key, tensor in state.items()}


def _lazies(sources: Mapping[str, Source], read: Callable[[str, Index], Tensor]) -> dict[str, Tensor]:
    lazies = {id(x): Lazy(x.shape, x.dtype, functools.partial(read, key)) for key, x in sources.items()}
    return {key: lazies[id(x)] for key, x in sources.items()}


def _maker(sources: Mapping[str, Source], device: torch.device) -> Callable[[str], Tensor]:
    """Return a function that makes a source's tensor, and keeps the last, whose other parts are often read next."""

    @functools.lru_cache(1)
    def made(key: str) -> Tensor:
        with torch.autocast(device.type, enabled=False):  # which would round the products of adapters
            return sources[key].make()

    return made


def on_all(sources: Mapping[str, Source], axes: Axes, device: torch.device) -> dict[str, Tensor]:
    """Return a lazy tensor for each source. All ranks must read the same parts, and get copies on `device`."""
    made = _maker(sources, device)

    def read(key: str, index: Index) -> Tensor:
        part = _part_on_all(made(key), index, axes).to(device, sources[key].dtype)
        return collectives.broadcast(part, *axes) if sources[key].is_own else part

    return _lazies(sources, read)


def on_first(
    work: Callable[[dict[str, Tensor]], Result], sources: Mapping[str, Source], axes: Axes, device: torch.device
) -> Result | None:
    """Run `work` on rank 0, with a lazy tensor for each source. A collective, which fails on all ranks or on none."""
    made, hosts = _maker(sources, device), Hosts(axes, "Exporting")

    def read(key: str, index: Index) -> Tensor:
        require_no_failure(hosts.distinct((key, index)), "Exporting")
        return part_on_first(made(key), index, axes).to(sources[key].dtype)

    if axes.rank == 0:
        return together(hosts, "Exporting", lambda: work(_lazies(sources, read)))
    # The others answer each request. The round in which rank 0 makes none is the one in which `together` compares.
    failure: Exception | None = None
    while isinstance((messages := hosts.distinct(failure and repr(failure)))[0], tuple):
        key, index = messages.pop(0)
        try:
            if not any(messages.values()):
                part_on_first(made(key), index, axes)
        except Exception as error:
            failure = error
    if failure:
        raise failure
    require_no_failure(messages, "Exporting")
    return None


def dense_on_first(tensor: Tensor, axes: Axes) -> Tensor:
    return part_on_first(tensor, everything(tensor.shape), axes)


def part_on_first(tensor: Tensor, index: Index, axes: Axes) -> Tensor:
    """Gather a box of a tensor on rank 0's host. Others get a meta tensor. One reduction for each chunk and axis."""
    device = "meta" if axes.rank else "cpu"
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach()[index].to(device, copy=True)
    part, layout = torch.empty(_sizes(index), dtype=tensor.dtype, device=device), tensor.shard.layout
    if axes.replicas.rank or (layout.cut is None and axes.tp.rank) or not part.numel():
        return part
    for chunk in _chunks(index, _CHUNK_BYTES // tensor.element_size()):
        values = _own_elements(tensor, chunk)
        collectives.join_on_first(values, axes.dp, *[axes.tp] * (layout.cut is not None), axes.pp)
        if axes.rank == 0:
            part[tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(chunk, index, strict=True))] = values
    return part


def _part_on_all(tensor: Tensor, index: Index, axes: Axes) -> Tensor:
    """Gather a box of a tensor on every rank. One collective for each axis."""
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach()[index].clone()
    if index == everything(tensor.shape):
        return tensor.full_tensor()
    values = _own_elements(tensor, index)  # adding their bytes keeps every bit
    joined = functools.reduce(collectives.all_reduce, axes, collectives.bytes_of(values))
    return joined.view(values.dtype).view(values.shape)


def _own_elements(tensor: ShardedTensor, index: Index) -> Tensor:
    """Return a box of a tensor, with zeros for the elements that other ranks give."""
    values = tensor.piece.new_zeros(_sizes(index))
    for box in filter(None, (box.cropped(index) for box in boxes.written(tensor.shard.layout))):
        values[box.index_in(index)] = box.within(tensor.piece)
    return values


def _sizes(index: Index) -> list[int]:
    return [span.stop - span.start for span in index]


def _chunks(index: Index, most: int) -> Iterator[Index]:
    """Give boxes of `most` elements at most that make up a box."""
    if math.prod(_sizes(index)) <= most:
        yield index
        return
    rows, step = index[0], max(1, most // math.prod(_sizes(index[1:])))
    for start in range(rows.start, rows.stop, step):
        yield from ((slice(start, min(start + step, rows.stop)), *rest) for rest in _chunks(index[1:], most))
