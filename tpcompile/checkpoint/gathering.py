"""Rank 0 reads parts of sharded tensors, in any order, and the other ranks send it what they hold of each."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from tpcompile.checkpoint.lazy import Index, Lazy, everything
from tpcompile.distributed import Axes, Layout, collectives
from tpcompile.distributed.agreement import together
from tpcompile.tensors import ShardedTensor, boxes

Result = TypeVar("Result")


@dataclass(frozen=True)
class Source:
    """A tensor of which rank 0 may read parts."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: It returns the tensor, sharded or plain. All ranks call it together, so it may be a collective.
    make: Callable[[], Tensor]


def sources_of(state: Mapping[str, Tensor]) -> dict[str, Source]:
    """Return a source for each key. Tied keys get the same one."""
    made = {id(each): Source(tuple(each.shape), each.dtype, each.detach) for each in state.values()}
    return {key: made[id(tensor)] for key, tensor in state.items()}


def on_first(work: Callable[[dict[str, Tensor]], Result], sources: Mapping[str, Source], axes: Axes) -> Result | None:
    """Run `work` on rank 0, with a lazy tensor for each source. A collective, which fails on all ranks or on none."""
    made = functools.lru_cache(1)(lambda key: sources[key].make())

    def read(key: str, index: Index) -> Tensor:
        if failures := [each for each in collectives.gather_objects((key, index), axes) if isinstance(each, str)]:
            raise RuntimeError(f"Exporting failed on another rank: {failures[0]}")
        return part_on_first(made(key), index, axes).to(sources[key].dtype)

    def serve(report: None, axes: Axes) -> list[Any]:
        """Answer each request. The round in which rank 0 makes none is the one in which `together` compares."""
        failure: Exception | None = None
        while isinstance((messages := collectives.gather_objects(failure and repr(failure), axes))[0], tuple):
            key, index = messages[0]
            try:
                if not any(messages[1:]):
                    part_on_first(made(key), index, axes)
            except Exception as error:
                failure = error
        if failure:
            raise failure
        return messages

    if axes.rank:
        return together(axes, "Exporting", lambda: None, serve)
    lazies = {id(each): Lazy(each.shape, each.dtype, functools.partial(read, key)) for key, each in sources.items()}
    return together(axes, "Exporting", lambda: work({key: lazies[id(each)] for key, each in sources.items()}))


def dense_on_first(tensor: Tensor, axes: Axes) -> Tensor:
    return part_on_first(tensor, everything(tensor.shape), axes)


def part_on_first(tensor: Tensor, index: Index, axes: Axes) -> Tensor:
    """Gather a box of a tensor on rank 0's host piece by piece, which bounds the memory. Others get a meta tensor."""
    device = "meta" if axes.rank else "cpu"
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach()[index].to(device, copy=True)
    part = torch.empty([span.stop - span.start for span in index], dtype=tensor.dtype, device=device)
    for holder, held in _holders(tensor.shard.layout):
        if wanted := [common for box in held if (common := box.cropped(index))]:
            start, stop = min(box.start for box in wanted), max(box.stop for box in wanted)
            values = collectives.send_to_first(tensor.piece[start:stop], stop - start, axes, holder)
            for box in () if axes.rank else wanted:
                part[box.index_in(index)] = box.within(values, start)
            del values  # before the next ones arrive
    return part


@functools.lru_cache(maxsize=16)
def _holders(layout: Layout) -> list[tuple[Axes, list[boxes.Box]]]:
    """Return the ranks that hold a tensor between them, each with its boxes."""
    places = ((tp, dp) for tp in range(layout.axes.tp.size if layout.cut else 1) for dp in range(layout.axes.dp.size))
    return [(theirs.axes, boxes.held(theirs)) for theirs in (layout.at(*place) for place in places)]
