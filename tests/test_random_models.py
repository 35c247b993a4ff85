"""A quick run of the random models. `make fuzz` runs a thousand."""

import pytest
import random_models


def test_random_models_give_the_dense_gradients(ranks):
    assert sum(random_models.check(ranks, seed) for seed in range(8)) >= 4


@pytest.mark.wide
@pytest.mark.parametrize("mode", [None, "partitioned"])
def test_gradient_under_dropout_is_that_of_the_loss(ranks, mode):
    assert sum(random_models.check(ranks, seed, mode, dropout=True) for seed in range(4, 8)) >= 2


def test_ranks_that_share_features_drop_the_same_ones(ranks):
    """This model drops values of a head that two ranks hold, and a graph break follows."""
    assert random_models.check(ranks, 8, dropout=True)


@pytest.mark.wide
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(21010, id="fused loops wait for the all-reduces that they read"),
        pytest.param(181013, id="a share ends within a group of a norm"),
        pytest.param(181066, id="a batch norm's gradient comes transposed"),
        pytest.param(200087, id="rows are gathered again in a backward that begins with a custom op"),
        pytest.param(200215, id="a router's product feeds a kernel that is fused with the input of the experts"),
    ],
)
def test_models_that_are_hard_on_inductor(ranks, seed):
    random_models.check(ranks, seed, "inductor")


@pytest.mark.wide
def test_step_with_other_weights_and_aliased_inputs_behind_a_graph_break(ranks):
    random_models.check(ranks, 30143)


@pytest.mark.wide
@pytest.mark.parametrize("mode", ["partitioned", "inductor"])
def test_compiled_random_models(ranks, mode):
    assert sum(random_models.check(ranks, seed, mode) for seed in (9, 39)) == 2
