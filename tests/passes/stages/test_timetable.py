"""The timetable's counts, and that every order which it gives can run."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpcompile.passes.stages.timetable import idle_share, most_held, timetable


def _interleaved(ranks, count):
    return timetable((tuple(range(ranks)) * 2,) * count, ranks)


def test_four_stages_and_sixteen_micro_batches_idle_for_less_than_a_tenth():
    assert idle_share(_interleaved(4, 16), 4) == pytest.approx(1.5 / 17.5)


@pytest.mark.parametrize("count", [16, 64])
def test_a_stage_holds_about_one_micro_batch_for_each_stage(count):
    assert [most_held(_interleaved(4, count), stage).total() for stage in range(4)] == [11, 9, 7, 5]  # in halves


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple), min_size=1, max_size=9).map(tuple))
def test_each_task_runs_once_after_those_that_it_needs(routes):
    tasks = timetable(routes, 3)
    for batch, route in enumerate(routes):
        own, chunks = [task for task in tasks if task.batch == batch], list(enumerate(route))
        assert [(task.chunk, task.stage) for task in own] == chunks + chunks[::-1]
        assert [task.is_backward for task in own] == [False] * len(route) + [True] * len(route)
    for field, value in {(field, getattr(task, field)) for task in tasks for field in ("batch", "stage")}:
        own = [task for task in tasks if getattr(task, field) == value]
        assert all(first.end <= second.start for first, second in itertools.pairwise(own))
