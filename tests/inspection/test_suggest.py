"""The figures of `suggest`, and its tables."""

import math

import pytest

import tpcompile


@pytest.mark.parametrize("value", [math.nan, math.inf, 0, -1, True, "2", 1e308, 10**30])
@pytest.mark.parametrize("name", ["tflops", "memory_gib", "gpus", "per_node", "seq", "batch"])
def test_a_bad_figure_is_refused_before_the_model_is_read(name, value):
    with pytest.raises(ValueError, match=rf"^{name} must be a positive [^\n]* but is [^\n]*$"):
        tpcompile.suggest("/no/such/model", **{"gpus": 2, name: value})


def test_an_unknown_figure_is_refused_with_the_known_ones():
    with pytest.raises(TypeError, match=r"flops is neither .* memory_gib, tflops"):
        tpcompile.suggest("/no/such/model", 2, flops=1)
