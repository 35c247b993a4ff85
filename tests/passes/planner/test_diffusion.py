"""Diffusion transformers, whose modulation layers are a large share of their weights."""

import diffusers
import pytest
import torch
from parity import TP2, compare_step, pair
from ranks import wide


def _noise(*sizes):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(len(sizes)))


def _flux():
    return diffusers.FluxTransformer2DModel(
        in_channels=8, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=4,
        joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 4, 8),
    )  # fmt: skip


def _flux_loss(model, batch):
    places = {"img_ids": _noise(16, 3), "txt_ids": _noise(6, 3)}
    return model(**batch, **places).sample.square().mean()


def _dit():
    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}
    return diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=10).eval()  # training drops labels at random


_TEXT = {"encoder_hidden_states": _noise(2, 6, 32), "pooled_projections": _noise(2, 32)}
_STEPS = {"timestep": torch.tensor([1, 2]), "class_labels": torch.tensor([3, 4])}
MODELS = {
    "flux": (_flux, {"hidden_states": _noise(2, 16, 8), "timestep": torch.tensor([0.1, 0.7])} | _TEXT, _flux_loss),
    "dit": (_dit, {"hidden_states": _noise(2, 4, 8, 8)} | _STEPS, lambda m, batch: m(**batch).sample.square().mean()),
}


def _step(mesh, name):
    build, batch, loss_of = MODELS[name]
    dense, model = pair(build, mesh)
    step = compare_step(mesh, dense, model, batch, 2e-4, loss_of)
    modulations = [p for name, p in model.named_parameters() if "norm" in name and name.endswith("linear.weight")]
    assert len(modulations) >= 2 and all(p.shard.layout.cut for p in modulations)
    return step


@pytest.mark.parametrize("name", wide(MODELS, but=["flux"]))
def test_blocks_and_modulation_are_split(ranks, name):
    for step in ranks.run(_step, TP2, name):
        assert step.work_share < 0.55 and step.bytes_share < 0.6 and "all_gather" not in step.forward.counts
