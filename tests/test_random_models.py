"""A quick run of the random models. `make fuzz` runs a thousand."""

import pytest
import random_models


def test_random_models_give_the_dense_gradients(ranks):
    assert sum(random_models.check(ranks, seed) for seed in range(8)) >= 4


@pytest.mark.wide
@pytest.mark.parametrize("mode", [None, "partitioned"])
def test_gradient_under_dropout_is_that_of_the_loss(ranks, mode):
    assert sum(random_models.check(ranks, seed, mode, dropout=True) for seed in range(4)) >= 2


@pytest.mark.wide
def test_fused_loops_wait_for_the_all_reduces_that_they_read(ranks):
    random_models.check(ranks, 21010, "inductor")


@pytest.mark.wide
def test_rank_whose_share_ends_within_a_group_of_a_norm(ranks):
    random_models.check(ranks, 181013, "inductor")


@pytest.mark.wide
def test_batch_norm_whose_gradient_comes_transposed(ranks):
    random_models.check(ranks, 181066, "inductor")


@pytest.mark.wide
def test_rows_gathered_again_in_a_backward_that_begins_with_a_custom_op(ranks):
    random_models.check(ranks, 200087, "inductor")


@pytest.mark.wide
def test_step_with_other_weights_and_aliased_inputs_behind_a_graph_break(ranks):
    random_models.check(ranks, 30143)


@pytest.mark.wide
@pytest.mark.parametrize("mode", ["partitioned", "inductor"])
def test_compiled_random_models(ranks, mode):
    assert sum(random_models.check(ranks, seed, mode) for seed in (9, 39)) == 2
