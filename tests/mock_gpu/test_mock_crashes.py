"""Graphs that Inductor, left to itself, fails to compile for a GPU."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.attention.flex_attention import flex_attention

from tpcompile.compat.crashes import mend_inductor


@pytest.fixture(autouse=True)
def mended():
    mend_inductor()


def _code(function, *inputs):
    compiled = torch.compile(function, options={"fx_graph_cache": False})
    return "".join(run_and_get_code(lambda: compiled(*inputs).sum().backward())[1])


def test_padded_share_is_a_part_of_a_cat():
    def joined(rows, others):
        last_share = rows[torch.arange(45, device="cuda").clamp(max=43)][30:]
        return torch.cat([last_share.flatten() * 2, others]).sin()

    rows, others = torch.ones(44, 8, device="cuda"), torch.ones(480, device="cuda", requires_grad=True)
    assert "triton_poi_fused_arange_cat_clamp" in _code(joined, rows, others)


def test_flex_attention_trains_a_weight_that_a_later_rank_reads_at_its_dense_head_number():
    def attend(x, slopes):
        return flex_attention(x, x, x, lambda score, batch, head, query, key: score + slopes[head + 2] * (query - key))

    x, slopes = (torch.ones(size, device="cuda", requires_grad=True) for size in [(1, 2, 16, 16), (4,)])
    assert "tl.atomic_add" in _code(attend, x, slopes)
