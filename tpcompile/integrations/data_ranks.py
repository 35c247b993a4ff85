"""What libraries do over all their processes, done over the data ranks. tp peers count as one process."""

import functools
from typing import Any

import torch
from torch import Tensor

from tpcompile.distributed import Axes, collectives, turns
from tpcompile.distributed.hosts import Hosts
from tpcompile.tensors import with_backward


def stacked(tensor: Tensor, axes: Axes) -> Tensor:
    """Return every data rank's tensor, on a new first dimension. Backward sums their gradients of this one's."""

    def forward(own: Tensor) -> Tensor:
        turns.take("gathers a value of the training loop")
        return functools.reduce(collectives.all_gather, axes.data, own).reshape(axes.data.size, *own.shape).clone()

    def backward(grad: Tensor) -> Tensor:
        turns.take("sums the gradient of a gathered value")
        return functools.reduce(collectives.all_reduce, axes.data, grad)[axes.data.rank]

    return with_backward(forward, backward, tensor)


def joined(tensor: Tensor, axes: Axes) -> Tensor:
    """Return every data rank's rows, with no gradient."""
    return stacked(torch.atleast_1d(tensor.detach()), axes).flatten(0, 1)


def joined_lists(items: Any, axes: Axes) -> list[Any]:
    turns.take("gathers objects of the training loop")
    return [item for part in Hosts(axes.data).gather(items) for item in part]


def seed_workers(loader: Any, axes: Axes) -> None:
    """Have a loader that seeds its workers by the process's rank seed them by its data rank."""
    if isinstance(seed := getattr(loader, "worker_init_fn", None), functools.partial) and "rank" in seed.keywords:
        loader.worker_init_fn = functools.partial(seed, rank=axes.data.rank)
