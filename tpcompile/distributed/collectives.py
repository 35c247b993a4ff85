"""Collectives over one axis of the mesh, and the slicing that goes with them. Nothing here is differentiable."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tpcompile.compat.dispatch import is_fake
from tpcompile.compat.distributed import (
    functional,
    group_named,
    start_all_gather,
    start_all_gathers,
    start_averaging_scatters,
    timeout_of,
)
from tpcompile.distributed import context, waiting
from tpcompile.distributed.axes import ROLES, Axes, Axis, Role
from tpcompile.distributed.layout import Cut, Ranges
from tpcompile.distributed.ledger import Ledger, Parted

#: Errors of a device or an allocator that torch gives no class of their own.
_DEVICE_ERROR = re.compile(r"CUDA (driver )?error|can't allocate memory|synchronizing CUDA operation")
#: How long a rank waits on gloo before it looks into the ledger again.
_PATIENCE = timedelta(seconds=1)
#: On gloo, a rank's share of this size goes to each other rank as a message of its own, which is not copied.
_LARGE_BYTES = 2**22
#: A collective that has started. Calling it waits, and gives the result.
Pending = Callable[[], Tensor]
#: As `waiting.watched`, for a thread that works beside training.
_beside = WeakIdKeyDictionary()


class CollectiveError(RuntimeError):
    """A collective failed, or the ranks did not agree on which one to run."""

    def __init__(self, axis: Axis | Axes, what: str) -> None:
        kinds = {Role.SPLITS_FEATURES: "tensor", Role.SPLITS_TOKENS: "context", Role.SPLITS_BLOCKS: "pipeline"}
        places = " or ".join(
            f"the {kinds.get(ROLES[each.name], 'data')} axis ({each.name}, rank {each.rank} of {each.size})"
            for each in (axis if isinstance(axis, Axes) else [axis])
        )
        super().__init__(
            f"A collective on {places} failed: "
            f"{what}. Every rank must be alive and run the same calls in the same order."
        )
        self._given = axis, what

    def __reduce__(self) -> Any:
        return type(self), self._given, vars(self)


@contextlib.contextmanager
def on_axis(axis: Axis | Axes) -> Iterator[None]:
    """Raise a collective's failure as `CollectiveError`. Device errors, like lack of memory, stay as they are."""
    try:
        yield
    except RuntimeError as error:
        is_unspecific = type(error) is RuntimeError and not _DEVICE_ERROR.search(str(error))
        if not (is_unspecific or isinstance(error, dist.DistError)):
            raise
        what, stage = str(error).partition("\n")[0], context.stage()
        names_read = stage.is_read and not isinstance(error, Parted)
        raise CollectiveError(axis, f"{what}, while this rank {stage.doing}" if names_read else what) from error


@contextlib.contextmanager
def among_other_work(axes: Axes) -> Iterator[None]:
    """Do as `on_axis` around compiled code, whose other errors pass as they are."""
    try:
        yield
    except RuntimeError as error:
        if not (axes and (isinstance(error, dist.DistError) or "gloo" in str(error))):
            raise
        with on_axis(axes):
            raise


def process_group(axis: Axis) -> dist.ProcessGroup:
    return group_named(axis.group)


def _has_backend(axis: Axis, device: str, backend: str = "") -> bool:
    return f"{device}:{backend}" in dist.get_backend_config(process_group(axis))


def _is_gloo(tensor: Tensor, axis: Axis) -> bool:
    """Whether gloo carries the tensor. For a CPU tensor it asks no process group, of which `explain` has none."""
    return tensor.is_cpu or _has_backend(axis, tensor.device.type, "gloo")


def ledger_of(axis: Axis, opens: bool = False, beside: context.Stage | None = None) -> Ledger | None:
    """Return the ledger of an axis, if it has one. With `opens` only fake ranks have none, and it is a collective."""
    group, known = process_group(axis), _beside if beside else waiting.watched
    if group not in known:
        if not opens or _has_backend(axis, "", "fake"):
            return None
        with on_axis(axis):
            known[group] = axis.name, Ledger(group, beside)
        waiting.start()
    ledger: Ledger = known[group][1]
    ledger.timeout = timeout_of(group)
    return ledger


def announce(signature: str, axis: Axis, doing: str = "", follows: bool = False) -> None:
    """Raise if the ledger shows that another rank starts something else. A loss on the user's own group opens none."""
    if ledger := ledger_of(axis, opens=follows):
        with on_axis(axis):
            ledger.enter(signature, doing, follows)


def _announce(kind: str, tensors: list[Tensor], axis: Axis, doing: str) -> bool:
    """Announce a collective over data ranks. Return whether gloo carries it, which aborts if their sizes differ."""
    on_gloo = _is_gloo(tensors[0], axis) and _has_backend(axis, tensors[0].device.type, "gloo")
    announce(":".join([kind, *(str(tensor.nbytes) for tensor in tensors)]), axis, doing, on_gloo)
    return on_gloo


def _announce_between_calls(kind: str, tensor: Tensor, axis: Axis) -> None:
    """Inside a call or a backward, the same collective may be part of a peer's compiled code, which counts none.

    A hook that runs between graphs easily reads a weight on one rank alone, so there all must say that they have come.
    """
    if torch.compiler.is_compiling() or is_fake(tensor):
        return
    if not context.computing():
        announce(f"{kind}:{tensor.nbytes}", axis)
    elif context.current.hook and not context.current.in_graph and (ledger := ledger_of(axis)):
        ledger.exchange(kind, f"reads a weight in {context.current.hook}", None, lambda own, other: None)


def all_reduce(tensor: Tensor, axis: Axis, op: str = "sum") -> Tensor:
    if axis.size == 1:
        return tensor
    with on_axis(axis):
        _announce_between_calls("all_reduce", tensor, axis)
        return functional.wait_tensor(functional.all_reduce(tensor.contiguous(), op, axis.group))


def all_gather(tensor: Tensor, axis: Axis) -> Tensor:
    """Return every rank's tensor, stacked on a new first dimension."""
    if axis.size == 1:
        return tensor[None]
    if tensor.dtype == torch.int16:  # which neither gloo nor NCCL carries
        return all_gather(bytes_of(tensor), axis).view(tensor.dtype).view(axis.size, *tensor.shape)
    if not tensor.is_cpu and _is_gloo(tensor, axis):  # gloo's functional all-gather reads host memory alone
        return all_gather(tensor.cpu(), axis).to(tensor.device)
    with on_axis(axis):
        _announce_between_calls("all_gather", tensor, axis)
        pending = functional.all_gather_into_tensor(tensor.contiguous().view(-1), axis.size, axis.group)
        return functional.wait_tensor(pending).view(axis.size, *tensor.shape)


def all_to_all(rows: Tensor, axis: Axis) -> Tensor:
    """Send each rank its row of `rows`, which is `[ranks, ...]`, and return those that arrive."""
    ones = [1] * axis.size
    with on_axis(axis):
        return functional.wait_tensor(functional.all_to_all_single(rows.contiguous(), ones, ones, axis.group))


def sum_scatter(rows: Tensor, axis: Axis) -> Tensor:
    """Reduce-scatter `rows`, which is `[ranks, ...]`, and return the sum of this rank's row."""
    if _is_gloo(rows, axis):  # gloo runs a reduce-scatter as an all-reduce of the whole, with twice the traffic
        return all_to_all(rows, axis).sum(0)
    with on_axis(axis):
        pending = functional.reduce_scatter_tensor(rows.contiguous(), "sum", axis.size, axis.group)
        return functional.wait_tensor(pending)[0]


def _awaiting(axis: Axis, works: list[Any], announced: bool, result: Callable[[], Tensor]) -> Pending:
    def finish() -> Tensor:
        ledger = ledger_of(axis) if announced else None
        with on_axis(axis):
            for work in works:
                while ledger and not _ends_well_soon(work):
                    ledger.look()  # also after an error, because a rank that has exited may have said why
                    if work.is_completed():
                        break
                work.wait()
        return result()

    return finish


def _ends_well_soon(work: Any) -> bool:
    with contextlib.suppress(RuntimeError):  # its own error comes again at the next wait
        return bool(work.wait(_PATIENCE))
    return False


def _shifted(sent: Tensor, received: Tensor, axis: Axis, step: int) -> Any:
    """Start sending to the rank `step` ahead. Of gloo's collectives only this one makes no copies."""

    def only(peer: int, tensor: Tensor) -> list[int]:
        return [len(tensor) * (rank == peer % axis.size) for rank in range(axis.size)]

    sizes = only(axis.rank - step, received), only(axis.rank + step, sent)
    return dist.all_to_all_single(received, sent, *sizes, process_group(axis), async_op=True)


def start_gather(parts: list[Tensor], rows: list[Tensor], axis: Axis, name: str) -> Pending:
    """Fill each of `rows`, which is `[ranks, n]`, with every rank's vector of `parts`. The result is the last one.

    A vector may be this rank's own row. Errors give `name`, a weight's.
    """
    announced = _announce("gather", parts, axis, f"gathers {name or 'a tensor'}")
    with on_axis(axis):
        if _is_gloo(parts[0], axis):
            works = [work for pair in zip(parts, rows, strict=True) for work in _gather_on_gloo(*pair, axis)]
        else:
            works = [start_all_gathers([each.view(-1) for each in rows], parts, process_group(axis))]
    return _awaiting(axis, works, announced, lambda: rows[-1])


def _gather_on_gloo(part: Tensor, rows: Tensor, axis: Axis) -> list[Any]:
    if part.nbytes < _LARGE_BYTES:
        return [start_all_gather(rows.view(-1), part, process_group(axis))]
    rows[axis.rank] = part
    return [_shifted(part, rows[axis.rank - step], axis, step) for step in range(1, axis.size)]


def start_average_scatter(wholes: list[Tensor], axis: Axis, name: str) -> Pending:
    """Start reduce-scattering tensors of `[ranks, n]`. The result has the means of this rank's rows, end to end."""
    announced = _announce("scatter", wholes, axis, f"averages the gradient of {name or 'a weight'}")
    wholes, widths = [rows.contiguous() for rows in wholes], [rows.shape[1] for rows in wholes]
    means = (joined := wholes[0].new_empty(sum(widths))).split_with_sizes(widths)
    with on_axis(axis):
        if not _is_gloo(joined, axis):
            work = start_averaging_scatters(list(means), [rows.view(-1) for rows in wholes], process_group(axis))
            return _awaiting(axis, [work], announced, lambda: joined)
        started = [_scatter_on_gloo(*pair, axis) for pair in zip(wholes, means, strict=True)]

    def added() -> Tensor:
        for _, add in started:
            add()
        return joined.div_(axis.size)

    return _awaiting(axis, [work for works, _ in started for work in works], announced, added)


def _scatter_on_gloo(rows: Tensor, total: Tensor, axis: Axis) -> tuple[list[Any], Pending]:
    """Start sending each rank its row. Return the works, and what then adds up the rows that have come, in `total`."""
    if total.nbytes < _LARGE_BYTES:
        received = torch.empty_like(rows)
        work = dist.all_to_all_single(received, rows, group=process_group(axis), async_op=True)
        return [work], lambda: torch.sum(received, 0, out=total)
    terms = [total, *(torch.empty_like(total) for _ in range(2, axis.size))]
    works = [_shifted(rows[(axis.rank + at) % axis.size], term, axis, at) for at, term in enumerate(terms, 1)]
    return works, lambda: functools.reduce(Tensor.add_, [*terms, rows[axis.rank]])


def start_average(tensor: Tensor, axis: Axis, name: str) -> Pending:
    """Overwrite a contiguous tensor with its mean over the ranks."""
    if axis.size == 1:
        return lambda: tensor
    announced = _announce("reduce", [tensor], axis, f"averages the gradient of {name or 'a weight'}")
    sums = _is_gloo(tensor, axis)
    with on_axis(axis):
        op = dist.ReduceOp.SUM if sums else dist.ReduceOp.AVG
        work = dist.all_reduce(tensor, op, process_group(axis), async_op=True)
    return _awaiting(axis, [work], announced, lambda: tensor.div_(axis.size) if sums else tensor)


def exchange(sent: Tensor, received: Tensor, to: list[int], by: list[int], axis: Axis, doing: str) -> None:
    """Run an all-to-all in which `to` rows go to each rank, and `by` come from each."""
    announced = _announce("exchange", [sent[:0]], axis, doing)
    with on_axis(axis):
        work = dist.all_to_all_single(received, sent, by, to, process_group(axis), async_op=True)
    _awaiting(axis, [work], announced, lambda: received)()


def total(tensor: Tensor, axes: Axes, doing: str) -> Tensor:
    """Return the sum over data axes, at a point that their ranks may fail to reach together."""
    for axis in axes:
        if is_fake(tensor) or not _announce("total", [tensor], axis, doing):
            tensor = all_reduce(tensor, axis)
        else:
            with on_axis(axis):
                work = dist.all_reduce(tensor := tensor.clone(), dist.ReduceOp.SUM, process_group(axis), async_op=True)
            _awaiting(axis, [work], True, tensor.detach)()
    return tensor


def bytes_of(tensor: Tensor) -> Tensor:
    """Return the elements' bytes. A single element is contiguous at any stride, which `view` would refuse."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def broadcast(tensor: Tensor, *axes: Axis, source: int = 0) -> Tensor:
    """Return the tensor of the rank that is at `source` on each of `axes`."""
    for axis in axes:
        if axis.size > 1 and tensor.numel():
            data = bytes_of(tensor)
            with on_axis(axis):
                data = functional.wait_tensor(functional.broadcast(data, source, axis.group))
            tensor = data.view(tensor.dtype).view(tensor.shape)
    return tensor


def in_buckets(tensors: Sequence[Tensor], collective: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Run an elementwise collective on all the tensors, as one call for each dtype."""
    results = list(tensors)
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        members = {index: tensor for index, tensor in enumerate(tensors) if tensor.dtype == dtype}
        if len(members) == 1:
            parts: Sequence[Tensor] = [collective(*members.values())]
        else:
            flat = collective(torch.cat([tensor.reshape(-1) for tensor in members.values()]))
            parts = flat.split([tensor.numel() for tensor in members.values()])
        for (index, tensor), part in zip(members.items(), parts, strict=True):
            results[index] = part.view(tensor.shape)
    return results


def join_on_first(tensor: Tensor, *axes: Axis) -> None:
    """Give the first rank the others' elements, in place. The tensor is contiguous, and zero on all ranks but one.

    Adding bytes keeps every bit. Unlike a gather, a reduction uses the connections that training has opened.
    """
    for axis in (axis for axis in axes if axis.size > 1):
        with on_axis(axis):
            dist.reduce(bytes_of(tensor), group=process_group(axis), group_dst=0)
        if axis.rank:
            return


def take(tensor: Tensor, dim: int, ranges: Ranges) -> Tensor:
    parts = [tensor.narrow(dim, start, stop - start) for start, stop in ranges or ((0, 0),)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def place(part: Tensor, dim: int, ranges: Ranges, size: int) -> Tensor:
    """Undo `take`, with zeros outside `ranges`."""
    parts, taken, end = [], 0, 0
    for start, stop in (*ranges, (size, size)):
        parts.append(part.new_zeros((*part.shape[:dim], start - end, *part.shape[dim + 1 :])))
        parts.append(part.narrow(dim, taken, stop - start))
        taken, end = taken + stop - start, stop
    return torch.cat(parts, dim)


def join(part: Tensor, cut: Cut, axis: Axis) -> Tensor:
    """Return the dense tensor, from each rank's part of it. One all-gather."""
    widest, width = max(cut.widths), cut.widths[axis.rank]
    return joined(all_gather(part if width == widest else place(part, cut.dim, ((0, width),), widest), axis), cut)


def joined(parts: Sequence[Tensor] | Tensor, cut: Cut) -> Tensor:
    """Return the dense tensor, from all ranks' parts."""
    runs = [parts[rank].narrow(cut.dim, start, stop - start) for rank, start, stop in cut.sources]
    return torch.cat(runs, cut.dim).contiguous()
