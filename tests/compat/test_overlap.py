"""Kernels that are moved beside a collective still run before those that read them."""

import torch
from parity import TP2
from test_miscompiles import assert_same

from tpcompile.compat.distributed import functional
from tpcompile.passes.joint import pipeline


def _two_sums(mesh):
    def summed(tensor):
        return functional.wait_tensor(functional.all_reduce(tensor, "sum", mesh["tp"].get_group().group_name))

    def step(x, first, second):
        """The second sum has no product beside it. It can take none: their reader is fused with the sine."""
        whole = summed(x * 2)
        return summed(whole.sin() @ first) + (whole * (x @ first) * (x @ second)) @ second

    assert_same(step, *(torch.randn(8, 8).double() for _ in range(3)), options=pipeline._OVERLAP)


def test_product_is_not_postponed_past_what_reads_a_kernel_fused_with_its_reader(ranks):
    ranks.run(_two_sums, TP2)
