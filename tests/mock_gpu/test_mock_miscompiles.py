"""Triton code that Inductor, left to itself, gets wrong before torch 2.14. `make test-oldest` has such a torch."""

import pytest
import torch
from commands import run

#: A patch lasts, so each case has a process of its own.
PADS_A_SUM = """
import sys, torch
from torch._inductor.utils import run_and_get_code
from tpcompile.compat.miscompiles import mend_inductor
if sys.argv[1] == "mended":
    mend_inductor()
offsets = torch.compile(lambda mask: torch.nn.functional.pad(mask.sum(-1), (1, 0)), options={"fx_graph_cache": False})
_, (code,) = run_and_get_code(offsets, torch.ones(1, 16384, dtype=torch.bool, device="cuda"))
(kernel,) = (each for each in code.split("@triton.jit")[1:] if "constant_pad_nd" in each.split("(")[0])
print("tl.where(" in kernel.split("'''")[0])
"""


@pytest.mark.parametrize("inductor", ["mended", "stock"])
def test_sum_is_padded_by_the_kernel_that_makes_it(inductor):
    """The stock case shows that the patch is on for just the versions that need it."""
    result = run("-c", PADS_A_SUM, inductor)
    assert result.stdout.split() == [str(inductor == "mended" or torch.__version__ >= "2.14")], result.stderr
