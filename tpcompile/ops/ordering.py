"""An op that holds a value back in a compiled graph, until other values exist."""

import torch
from torch import Tensor


@torch.library.custom_op("tpcompile::after", mutates_args=())
def after(tensor: Tensor, others: list[Tensor], serial: int) -> Tensor:
    """Return a copy of `tensor`. A compiler cannot make it before `others`, or merge two of different `serial`."""
    return tensor.clone()


@after.register_fake
def _(tensor: Tensor, others: list[Tensor], serial: int) -> Tensor:
    return torch.empty_like(tensor)
