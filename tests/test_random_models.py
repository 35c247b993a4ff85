"""A quick run of the random models. `make fuzz` runs a thousand."""

import random_models


def test_random_models_give_the_dense_gradients(ranks):
    assert sum(random_models.check(ranks, seed) for seed in range(8)) >= 4
