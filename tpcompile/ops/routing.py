"""Expert parallelism at run time: rows travel over dp to the rank that holds their expert, and the results come back.

Rank `r` holds the experts from `r * own` on. Rows arrive by sender, and are put in order of their experts.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from tpcompile.distributed import Axis, collectives, turns
from tpcompile.distributed.layout import experts_to_a_rank
from tpcompile.tensors import ShardedTensor, require_first_order


def on_host(*counts: Tensor) -> list[list[list[int]]]:
    return torch.stack(counts).tolist()


class Route:
    """Where one layer's rows go. Making it takes an all-to-all of the counts, for which the host waits."""

    def __init__(self, offsets: Tensor, rows: int, stack: ShardedTensor, numbers: Sequence[float], axis: Axis) -> None:
        """Exchange the counts, and check that all ranks are at the experts of this `stack`.

        `numbers` are those that the experts compute with. They must agree too, since other ranks' rows meet them.
        """
        name = stack.shard.name
        self.axis, self.name, self.rows = axis, name, rows
        own, device = experts_to_a_rank(len(offsets), axis.size), offsets.device
        counts = F.pad(offsets.long(), (1, 0)).diff()
        counts = F.pad(counts, (0, own * axis.size - len(counts))).view(axis.size, own)
        digests = [zlib.crc32(repr(each).encode()) for each in (stack.shard.key, list(map(float, numbers)))]
        sent, each = F.pad(F.pad(counts, (0, 1), value=digests[0]), (0, 1), value=digests[1]), [1] * axis.size
        arrived = torch.empty_like(sent)
        turns.take(f"routes to {name}")
        collectives.exchange(sent, arrived, each, each, axis, f"counts the tokens of {name}")
        leaving, coming = on_host(sent, arrived)
        if any(row[own] != leaving[0][own] for row in coming):
            raise collectives.CollectiveError(axis, f"ranks are at a different block, as this one routes to {name}")
        if any(row[-1] != leaving[0][-1] for row in coming):
            raise ValueError(
                f"The experts of {name} compute with a number that differs between dp ranks, such as a batch's size. "
                "Apply it outside the experts' products, or leave out expert_parallel."
            )
        self.leaving, self.coming = ([sum(row[:own]) for row in side] for side in (leaving, coming))
        experts = torch.arange(own, device=device).repeat(axis.size)
        experts = experts.repeat_interleave(arrived[:, :own].flatten(), output_size=sum(self.coming))
        self.order = experts.argsort(stable=True)
        self.offsets = arrived[:, :own].sum(0).cumsum(0, dtype=torch.int32)

    def there(self, rows: Tensor) -> Tensor:
        arrived = rows.new_empty(len(self.order), *rows.shape[1:])
        self._exchange(rows, arrived, self.leaving, self.coming)
        return arrived.index_select(0, self.order)

    def back(self, rows: Tensor) -> Tensor:
        results = rows.new_empty(self.rows, *rows.shape[1:])
        self._exchange(rows.new_empty(rows.shape).index_copy_(0, self.order, rows), results, self.coming, self.leaving)
        return results

    def _exchange(self, sent: Tensor, received: Tensor, to: list[int], by: list[int]) -> None:
        received[sum(by) :].zero_()
        doing = f"sends the tokens of {self.name}"
        turns.take(doing)
        collectives.exchange(sent[: sum(to)].contiguous(), received[: sum(by)], to, by, self.axis, doing)


class _Travel(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route, there: bool) -> Tensor:
        ctx.route, ctx.there = route, there
        ctx.save_for_backward(route.offsets)
        return route.there(rows) if there else route.back(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        require_first_order()
        # A checkpoint repeats its forward when a saved tensor is first read. So every rank has done so by here.
        _ = ctx.saved_tensors
        return ctx.route.back(grad) if ctx.there else ctx.route.there(grad), None, None


def own_offsets(route: Route) -> Tensor:
    return route.offsets


def dispatch(rows: Tensor, route: Route) -> Tensor:
    """Return the rows of all dp ranks that go to this rank's experts."""
    return _Travel.apply(rows, route, True)


def combine(rows: Tensor, route: Route) -> Tensor:
    """Return the results of this rank's own rows, in their order before `dispatch`."""
    return _Travel.apply(rows, route, False)


def counts_bytes(experts: int, axis: Axis) -> int:
    """Return what a rank puts into the all-to-all of the counts."""
    return axis.size * (experts_to_a_rank(experts, axis.size) + 2) * torch.int64.itemsize
