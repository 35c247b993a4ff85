"""A real step does what the schedule says, in its order."""

import contextlib
from unittest import mock

import plain_models as plain
from parity import DP2, own_rows, pair
from torch import nn

from tpcompile.ops import averaging, flat
from tpcompile.passes.schedule import steps
from tpcompile.passes.schedule.steps import Action

DEPTH = 6
WATCHED = {
    Action.START_GATHER: (flat.Block, "_start"),
    Action.START_REDUCE: (averaging.Averaging, "start"),
    Action.WAIT_FOR_REDUCE: (averaging.Averaging, "finish"),
}


def _observed(mesh):
    _, model = pair(lambda: nn.Sequential(*(plain.gated() for _ in range(DEPTH))), mesh)
    seen = []

    def noting(action, real):
        return lambda own, *args, **kwargs: seen.append((action, int(own.name[0]))) or real(own, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for action, (owner, name) in WATCHED.items():
            stack.enter_context(mock.patch.object(owner, name, noting(action, getattr(owner, name))))
        model(own_rows(plain.batch(), mesh)["x"]).sum().backward()
    return seen


def test_gathers_and_reductions_follow_the_schedule(ranks):
    planned = [*steps.forward([1] * DEPTH, bool), *steps.backward([1] * DEPTH, bool)]
    assert ranks.run(_observed, DP2)[0] == [step for step in planned if step.action in WATCHED]
