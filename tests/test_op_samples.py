"""A few of torch's OpInfo entries. `make op-samples` runs them all."""

import op_samples
import pytest


@pytest.mark.wide
@pytest.mark.parametrize(
    "name",
    [
        "addcmul",
        "broadcast_tensors",
        "gather",
        "meshgrid.variadic_tensors",
        "nn.functional.prelu",
        "short",
        "t",
        "resize_as_",
    ],
)
def test_samples_give_the_dense_results(two_ranks, name):
    assert all(counts["samples"] for counts in op_samples.check(two_ranks, name, 6))
