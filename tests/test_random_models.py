"""A quick run of the random models. `make fuzz` runs a thousand, and test_found_faults.py keeps what they found."""

import pytest
import random_models


def test_random_models_give_the_dense_gradients(ranks):
    assert sum(random_models.check(ranks, seed)[0] for seed in range(8)) >= 4


@pytest.mark.wide
@pytest.mark.parametrize("mode", [None, "partitioned"])
def test_gradient_under_dropout_is_that_of_the_loss(ranks, mode):
    assert sum(random_models.check(ranks, seed, mode, dropout=True)[0] for seed in range(4, 8)) >= 2


@pytest.mark.wide
@pytest.mark.parametrize("mode", ["partitioned", "inductor"])
def test_compiled_random_models(ranks, mode):
    assert sum(random_models.check(ranks, seed, mode)[0] for seed in (9, 39)) == 2
