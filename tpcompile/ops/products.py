"""A matrix product that is added to a value by the product's own kernel."""

import torch
from torch import Tensor


@torch.library.custom_op("tpcompile::add_product", mutates_args=())
def _add_product(total: Tensor, left: Tensor, right: Tensor, *, beta: float, alpha: float) -> Tensor:
    return torch.addmm(total, left, right, beta=beta, alpha=alpha).contiguous()


_add_product.register_fake(lambda total, left, right, *, beta, alpha: total.new_empty(total.shape))
#: As `addmm`, which Inductor would take apart again. Inductor runs this one in place, unless `total` is read later.
add_product = torch.ops.tpcompile.add_product.default
