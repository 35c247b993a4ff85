"""Peers draw the same numbers from a generator that the model holds."""

import functools
import random
import warnings

import numpy as np
import plain_models as plain
import pytest
import torch
import torch.distributed as dist
from parity import BOTH, CP2, assert_close, assert_same_gradients, mesh_id, pair, peers
from torch import nn

import tpcompile


class _Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.generator, self.draw = plain.gated(), None, None
        self.others = {"on the host": [np.random.default_rng(), random.Random()]}

    def seed(self, number):
        self.generator = torch.Generator().manual_seed(number)
        self.draw = functools.partial(torch.rand, generator=torch.Generator().manual_seed(number + 100))
        numpy, python = self.others["on the host"]
        numpy.bit_generator.state = np.random.default_rng(number).bit_generator.state
        python.seed(number)

    @torch.compiler.disable
    def scale(self):
        return sum(each.random() for each in self.others["on the host"])

    def forward(self, x):
        if self.generator is None:
            return self.layer(x).sum()
        noise = torch.randn(x.shape, generator=self.generator)
        return (self.layer(x + noise) * self.draw(x.shape)).sum() * self.scale()


def _own_generators(mesh):
    (dense, model), x = pair(_Noisy, mesh, strict=False), plain.batch()["x"]
    for _ in range(3):  # it gets its generators late
        model(x)
    for step in range(2):
        model.seed(step + dist.get_rank())
        dense.seed(step + dist.get_rank() // peers(mesh) * peers(mesh))
        with warnings.catch_warnings(action="ignore", category=tpcompile.FallbackWarning):
            actual, expected = model(x), dense(x)
        assert_close(actual.detach(), expected.detach())
        torch.autograd.backward([actual, expected])
    if mesh["dp"].size() == 1:
        assert_same_gradients(model, dense)


@pytest.mark.parametrize("shape", [BOTH, CP2], ids=mesh_id)
def test_peers_take_the_first_ones_generators_and_data_ranks_keep_their_own(ranks, shape):
    ranks.run(_own_generators, shape)
