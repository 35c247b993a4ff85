"""Graphs that Inductor, left to itself, compiles to other numbers."""

import pytest
import torch
import torch.nn.functional as F
from ranks import DEVICE
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tpcompile.passes.joint.pipeline import compile_region


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(function, *inputs, options=None, **tolerances):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    fakes = [mode.from_tensor(each, static_shapes=True) for each in inputs]
    with tracing(TracingContext(mode)):
        compiled = compile_region(make_fx(lambda *args: (function(*args),))(*inputs), fakes, options=options)
    torch.testing.assert_close(compiled(*inputs)[0], function(*inputs), **tolerances)


def test_loop_that_ends_within_a_row_runs_to_its_end():
    def add(share, per_row):
        return share + per_row.expand(3, 90).flatten()[:135]

    assert_same(add, torch.randn(135), torch.randn(3, 1), rtol=0, atol=0)


def test_rows_of_a_tile_do_not_share_a_buffer():
    def between_two_sums(a, b):
        y = (b * (a.T * b).sum(1, keepdim=True) + a.T).tanh()
        return y + y.sum(1, keepdim=True) * a.T

    assert_same(between_two_sums, torch.randn(16, 32).double(), torch.randn(32, 16).double())


def test_last_tile_of_a_reduction_stays_within_its_row():
    def weighted(q, k, weights):
        return (q * weights.T * k).sum(2)

    q, k = (torch.randn(18, 5, 32).double().transpose(0, 1) for _ in range(2))
    assert_same(weighted, q, k, torch.randn(32, 18).double())


def test_scatter_on_two_threads_adds_to_its_own_rows():
    def scatter(table, places, values, weights):
        return table.index_add(1, places, values * weights.T)

    values, weights = torch.randn(64, 512).double(), torch.randn(512, 64).double()
    table, places = torch.zeros(64, 40).double(), torch.randint(40, (512,))
    assert_same(scatter, table, places, values, weights, options={"cpp.threads": 2})


def test_minimum_and_maximum_of_bytes_see_no_zeros():
    def extremes(positive, negative):
        found = positive.amin(1), positive.argmin(1), negative.amax(1), negative.argmax(1)
        return torch.stack([each.long() for each in found])

    values = torch.stack([torch.randperm(70) + 3 for _ in range(3)])
    assert_same(extremes, values.to(torch.uint8), -values.to(torch.int8))


def test_expm1_keeps_the_digits_of_a_small_number():
    assert_same(lambda x: (x * 1e-9).expm1() * 1e9, torch.randn(64))


@pytest.mark.gpu
def test_offsets_of_one_long_row_start_at_zero():
    assert_same(lambda mask: F.pad(mask.sum(-1).cumsum(0), (1, 0)), torch.ones(1, 16384, device=DEVICE).bool())
