"""Optimizers that are not elementwise, or keep unusual state, against the dense update."""

from unittest import mock

import parity
import pytest
import torch
from parity import BOTH, DP2, PP2, PP3, PP_DP, PP_TP, TP2, TP3, mesh_id
from ranks import wide_rows
from torch import nn

import tpcompile
from tpcompile.compat import muon


class Network(nn.Module):
    """Slices of the first MLP's weights are whole blocks of 256, and those of the second are not."""

    def __init__(self, width):
        super().__init__()
        mlps = (nn.Sequential(nn.Linear(width, n), nn.GELU(), nn.Linear(n, width)) for n in (width, 13))
        self.mlps, self.out = nn.Sequential(*mlps), nn.Linear(width, 1)

    def forward(self, x):
        return self.out(self.mlps(x)).square().mean()


def _muon_and_adam(parameters):
    matrices = [each for each in parameters if each.ndim == 2]
    return [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW([each for each in parameters if each.ndim < 2])]


def _schedule_free(parameters):
    optimizer = pytest.importorskip("schedulefree").AdamWScheduleFree(parameters, 1e-2)
    optimizer.train()
    return [optimizer]


def _of_bitsandbytes(name):
    return lambda parameters: [getattr(pytest.importorskip("bitsandbytes").optim, name)(parameters, 1e-2)]


OPTIMIZERS = {
    "muon": _muon_and_adam,
    "adafactor": lambda parameters: [torch.optim.Adafactor(parameters, 1e-2)],
    "schedule-free": _schedule_free,
    "8-bit": _of_bitsandbytes("AdamW8bit"),
    "32-bit": _of_bitsandbytes("AdamW32bit"),
}


def _step(model, optimizers, seed):
    """Both models get the very same gradients, since Muon and 8-bit state would enlarge a rounding error."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter).copy_(torch.randn(parameter.shape, generator=generator))
    for optimizer in optimizers:
        optimizer.step()


def _planned(mesh, width=512):
    dense, model = parity.pair(lambda: Network(width), mesh)
    model(torch.ones(2, width))
    return dense, model


def _updates(mesh, name, folder):
    dense, model = _planned(mesh, 64 if name == "muon" else 512)  # its bf16 products are slow on a CPU
    theirs, ours = (OPTIMIZERS[name](list(each.parameters())) for each in (dense, model))
    for seed in range(3):
        if seed == 2:
            tpcompile.save(folder, model, ours)
            tpcompile.load(folder, model, ours := OPTIMIZERS[name](list(model.parameters())))
        _step(dense, theirs, seed)
        _step(model, ours, seed)
    for (key, actual), expected in zip(model.named_parameters(), dense.parameters(), strict=True):
        parity.assert_close(actual.detach(), expected.detach(), key)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, BOTH) for name in OPTIMIZERS), ("muon", TP3), ("8-bit", TP2), ("muon", PP_DP), ("8-bit", PP_TP),
        *wide_rows(*((name, PP2) for name in OPTIMIZERS), ("muon", PP_TP), ("muon", PP3), ("8-bit", PP_DP)),
    ],
    ids=mesh_id,
)  # fmt: skip
def test_update_equals_the_dense_one_also_after_a_checkpoint(ranks, name, shape, tmp_path):
    ranks.run(_updates, shape, name, tmp_path)


def _orthogonalized(mesh):
    model = _planned(mesh, 64)[1]
    _step(model, _muon_and_adam(list(model.parameters())), 0)
    with mock.patch.object(muon, "orthogonalized", wraps=muon.orthogonalized) as watched:
        step = parity.measure(_muon_and_adam(list(model.parameters()))[0].step)
    return [tuple(call.args[0].shape) for call in watched.call_args_list], step.counts


@pytest.mark.parametrize("shape", [DP2, BOTH], ids=mesh_id)
def test_each_matrix_has_one_owner(ranks, shape):
    shapes, counts = zip(*ranks.run(_orthogonalized, shape), strict=True)
    assert sorted(each for own in shapes for each in own) == [(1, 64), (13, 64), (64, 13), (64, 64), (64, 64)]
    assert max(own.count((64, 64)) for own in shapes) == 1
    assert counts[0] == {"all_to_all": 6 if shape == DP2 else 8}


def _8_bit_traffic(mesh):
    model = _planned(mesh)[1]
    optimizers = OPTIMIZERS["8-bit"](list(model.mlps[0].parameters()))
    _step(model, optimizers, 0)
    return sum(parity.measure(optimizers[0].step).bytes)


def test_8_bit_state_is_updated_in_pieces(ranks):
    assert ranks.run(_8_bit_traffic, BOTH)[0] < 512 * 512 // 8
