"""The first call of a parallelized model does to Python's state what the dense model's first call does."""

import collections
import functools
import itertools
import random
import warnings

import numpy as np
import plain_models as plain
import pytest
import torch
from parity import TP2, assert_close
from torch import nn

import tpcompile
from tpcompile.capture import snapshot

CALLS, MASKS = 0, {}


class Schedule:
    steps = 0


class Slotted:
    __slots__ = ("steps",)

    def __init__(self):
        self.steps = 0


def _attribute(owner):
    owner.steps += 1
    return owner.steps + 0


def _item(container, key):
    container[key] += 1
    return float(container[key])


def _global(m):
    global CALLS
    CALLS += 1
    return CALLS


def _closure():
    steps = 0

    def count():
        nonlocal steps
        steps += 1
        return steps

    return count


#: Each counts the calls of a model, or draws, in another way.
COUNTERS = {
    "object": lambda m: _attribute(m.schedule),
    "slots": lambda m: _attribute(m.slotted),
    "class": lambda m: _attribute(Schedule),
    "tensor": _attribute,
    "nested": lambda m: _item(m.stats["train"], "steps"),
    "array": lambda m: _item(m.array, 0),
    "deque": lambda m: m.recent[0].append(1) or len(m.recent[0]),
    "global": _global,
    "closure": lambda m: m.count(),
    "random": lambda m: m.random.randrange(1000),
    "iterator": lambda m: next(m.numbers),
}


class Counting(nn.Module):
    def __init__(self, kind):
        global CALLS
        super().__init__()
        torch.manual_seed(0)
        CALLS = Schedule.steps = 0
        self.layer, self.counter, self.schedule, self.slotted = plain.gated(), COUNTERS[kind], Schedule(), Slotted()
        self.steps, self.stats, self.array = torch.zeros(()), {"train": collections.Counter()}, np.zeros(1)
        self.recent, self.count, self.random = [collections.deque()], _closure(), random.Random(0)
        self.numbers = itertools.count(1) if kind == "iterator" else None

    def forward(self, x):
        return self.layer(x).sum() * self.counter(self)


def _first_calls(mesh, early):
    x = plain.batch()["x"]
    for kind in COUNTERS:
        expected = Counting(kind)(x)
        model = tpcompile.parallelize(Counting(kind), mesh, example_inputs=(x,) if early else None, backend="eager")
        with warnings.catch_warnings(action="ignore"):
            assert_close(model(x).detach(), expected.detach(), kind)
        assert model.layer.up.weight.shard.layout.cut, kind


@pytest.mark.parametrize("early", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_no_counter_moves(ranks, early):
    ranks.run(_first_calls, TP2, early)


@functools.cache
def _ramp(length):
    return torch.arange(float(length))


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = plain.gated()

    @torch.compiler.disable
    def constants(self, length):
        if length not in MASKS:
            MASKS[length] = torch.ones(length)
        print("mask", MASKS[length].sum())
        return MASKS[length] * _ramp(length)

    def forward(self, x):
        return (self.layer(x) * self.constants(x.shape[-1])).sum()


def test_no_cache_keeps_a_fake_tensor_and_nothing_is_printed(capsys):
    tpcompile.explain(model := Caching(), 2, 1, (x := plain.batch()["x"],))
    assert not MASKS and not _ramp.cache_info().currsize and not capsys.readouterr().out
    assert type(model(x)) is torch.Tensor


def test_a_trainer_that_holds_the_model_is_not_searched():
    import lightning

    class Module(lightning.LightningModule):
        pass

    (module := Module()).trainer = lightning.Trainer(logger=False, accelerator="cpu")
    module.trainer.batches = iter([1])
    assert snapshot.can_undo(module)
    module.batches = module.trainer.batches
    assert not snapshot.can_undo(module)
