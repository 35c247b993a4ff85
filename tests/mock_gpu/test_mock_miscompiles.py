"""Triton code that Inductor, left to itself, gets wrong before torch 2.14."""

import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from tpcompile.compat.miscompiles import mend_inductor


def test_sum_is_padded_by_the_kernel_that_makes_it():
    mend_inductor()
    offsets = torch.compile(lambda mask: F.pad(mask.sum(-1), (1, 0)), options={"fx_graph_cache": False})
    _, (code,) = run_and_get_code(offsets, torch.ones(1, 16384, dtype=torch.bool, device="cuda"))
    (kernel,) = (each for each in code.split("@triton.jit")[1:] if "constant_pad_nd" in each.split("(")[0])
    assert "tl.where(" in kernel.split("'''")[0]
