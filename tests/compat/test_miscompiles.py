"""Graphs that Inductor, left to itself, compiles to other numbers."""

import torch
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tpcompile.compat.inductor import compile_region


def test_loop_that_ends_within_a_row_runs_to_its_end():
    def add(share, per_row):
        return (share + per_row.expand(3, 90).flatten()[:135],)

    inputs, mode = [torch.randn(135), torch.randn(3, 1)], FakeTensorMode(shape_env=ShapeEnv())
    fakes = [mode.from_tensor(each, static_shapes=True) for each in inputs]
    with tracing(TracingContext(mode)):
        compiled = compile_region(make_fx(add)(*inputs), fakes)
    assert torch.equal(compiled(*inputs)[0], add(*inputs)[0])
