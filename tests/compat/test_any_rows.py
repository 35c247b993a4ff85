"""A region for any rows has several versions, and a recomputation must take the one that forward took."""

import contextlib

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

from tpcompile.compat.any_rows import compile_for_any_rows


@pytest.fixture
def version_for():
    """Only the first version has a guard on its rows, so that the second fits all of them."""
    versions = []

    def backend(module, inputs):
        versions.append(number := len(versions))
        rows = next(each for each in inputs if isinstance(each, torch.SymInt))
        assert number or rows < 8
        return lambda *values: [result + number for result in module(*values)]

    run = compile_for_any_rows(torch.fx.symbolic_trace(lambda rows: (rows * 0,)), [0], backend)
    return lambda rows: run(torch.ones(rows, 3))[0][0, 0].item()


def test_rows_keep_their_version_when_a_later_one_fits_them_too(version_for):
    assert [version_for(rows) for rows in (4, 16, 4, 5, 20)] == [0, 1, 0, 0, 1]


@pytest.mark.parametrize("state", [BaseTorchFunctionMode, torch._C.DisableTorchFunctionSubclass])
def test_torch_function_state_does_not_change_the_version(version_for, state):
    states = state(), contextlib.nullcontext(), state()
    for each in states:
        with each:
            assert version_for(4) == 0


def test_grad_mode_does(version_for):
    with torch.no_grad():
        assert version_for(4) == 0
    assert version_for(4) == 1


def test_rows_that_no_version_fits_run_uncompiled_where_compiling_is_forbidden(version_for):
    version_for(4)
    with torch.compiler.set_stance("eager_on_recompile"):
        assert version_for(16) == 0
    assert version_for(16) == 1
