"""Matrix products that Inductor must run as they are written."""

import torch
from torch import Tensor

from tpcompile.compat.dispatch import onednn_linear


@torch.library.custom_op("tpcompile::add_product", mutates_args=())
def _add_product(total: Tensor, left: Tensor, right: Tensor, *, beta: float, alpha: float) -> Tensor:
    return torch.addmm(total, left, right, beta=beta, alpha=alpha).contiguous()


_add_product.register_fake(lambda total, left, right, *, beta, alpha: total.new_empty(total.shape))
#: As `addmm`, which Inductor would take apart again. Inductor runs this one in place, unless `total` is read later.
add_product = torch.ops.tpcompile.add_product.default


@torch.library.custom_op("tpcompile::linear_by_onednn", mutates_args=())
def _linear_by_onednn(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """An op of its own, because Inductor takes oneDNN's only with constant weights. It has no backward."""
    assert onednn_linear is not None
    return onednn_linear(source.contiguous(), weight.contiguous(), bias, "none", [], "")


@_linear_by_onednn.register_fake
def _(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return source.new_empty(*source.shape[:-1], len(weight))


linear_by_onednn = torch.ops.tpcompile.linear_by_onednn.default
