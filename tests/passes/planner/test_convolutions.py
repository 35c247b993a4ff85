"""Convolutions are split as products are, through their norms."""

from functools import partial

import parity
import pytest
import torch
from parity import TP2, TP3, compare_step, compare_training, pair
from ranks import BACKEND
from torch import nn
from torch.utils.checkpoint import checkpoint

#: What stands between a convolution into 24 channels and one out of them.
BETWEEN = {
    "batch norm": lambda: nn.BatchNorm2d(24),
    "frozen batch norm": lambda: nn.BatchNorm2d(24).eval(),
    "batch norm with no statistics": lambda: nn.BatchNorm2d(24, track_running_stats=False),
    "group norm": lambda: nn.GroupNorm(6, 24),
    "grouped convolution": lambda: nn.Conv2d(24, 24, 3, padding=1, groups=6),
    "upsample": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
}


class _Net(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 24, 3, bias=False), BETWEEN[name](), nn.GELU(), nn.Conv2d(24, 5, 2))

    def forward(self, x):
        return self.layers(x).square().mean()


def _trained(mesh, name):
    batches = [{"x": torch.randn(4, 3, 7, 6, generator=torch.Generator().manual_seed(seed))} for seed in range(2)]
    dense, model = pair(lambda: _Net(name), mesh)
    compare_training(mesh, dense, model, batches)  # it also compares the running statistics
    return compare_step(mesh, dense, model, batches[0], 1e-4)


@pytest.mark.parametrize("name", BETWEEN)
def test_channels_stay_split_to_one_all_reduce(ranks, name):
    shape = TP3 if name.startswith("group") else TP2
    for step in ranks.run(_trained, shape, name):
        assert step.work_share < 1.05 / shape[1] and step.forward.counts["all_reduce"] == 1
        gathered = [size for kind, size in step.forward.collectives if kind == "all_gather"]
        assert gathered == ([12, 12] if name == "batch norm" else [])


def _on_the_device(mesh, name, memory_format):
    x = torch.randn(4, 3, 7, 6, generator=torch.Generator().manual_seed(0)).to(memory_format=memory_format)
    dense, model = pair(lambda: _Net(name).to(memory_format=memory_format), mesh, backend=BACKEND)
    compare_training(mesh, dense, model, parity.on_device([{"x": x}, {"x": x.cos()}], mesh))
    assert model.layers[0].weight.shard.layout.cut


@pytest.mark.gpu
@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "memory_format"), [("batch norm", torch.channels_last), ("group norm", torch.contiguous_format)], ids=str
)
def test_the_devices_kernels_train_like_dense(device_ranks, name, memory_format):
    device_ranks.run(_on_the_device, TP2, name, memory_format)


class _Normed(nn.Module):
    """It writes through a view that exists only because the norm's result is contiguous."""

    def __init__(self, norm, checkpoints):
        super().__init__()
        self.linear, self.norm, self.checkpoints = nn.Linear(4, 8), norm, checkpoints

    def block(self, x):
        hidden = self.norm(self.linear(x).mT)
        hidden.flatten(1).relu_()
        return hidden.pow(3).mean()

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False) if self.checkpoints else self.block(x)


def _in_both_modes(mesh, norm, checkpoints):
    x = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))
    dense, model = pair(lambda: _Normed(norm(), checkpoints), mesh, overrides={"*": "replicate"})
    for each in (dense, model):
        ((0 if checkpoints else each.eval()(x)) + each.train()(x)).backward()
    parity.assert_same_gradients(model, dense, 1e-4)
    for ours, theirs in zip(model.buffers(), dense.buffers(), strict=True):
        parity.assert_close(ours, theirs)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("norm", [partial(nn.BatchNorm1d, 8), partial(nn.GroupNorm, 2, 8)], ids=["batch", "group"])
def test_norm_keeps_torchs_layout_and_its_updates_of_statistics(ranks, norm, checkpoints):
    ranks.run(_in_both_modes, TP2, norm, checkpoints)


class _GroupedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.norm = nn.Linear(3, 6), nn.LayerNorm(6)
        self.mlp = nn.Sequential(nn.Conv1d(6, 96, 1, groups=3), nn.GELU(), nn.Conv1d(96, 6, 1, groups=3))

    def forward(self, x):
        stream = self.norm(self.into(x))
        return (stream + self.mlp(stream.mT).mT).square().mean()


def _grouped_mlp(mesh):
    x = torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(0))
    return compare_step(mesh, *pair(_GroupedMLP, mesh), {"x": x})


def test_two_grouped_convolutions_are_an_mlp_in_each_group(ranks):
    for step in ranks.run(_grouped_mlp, TP2):
        assert step.work_share < 0.55 and step.forward.counts == step.backward.counts == {"all_reduce": 1}
