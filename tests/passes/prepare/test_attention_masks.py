"""A mask that is provably causal becomes `is_causal`, which flash attention needs. Any other stays."""

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import ONE, TP2, assert_close, masks_of, pair

import tpcompile


def _sequences(positions):
    numbers = (torch.diff(positions, prepend=positions[:1] - 1) != 1).cumsum(0)
    return numbers[:, None] == numbers


MASKS = [
    ("causal", lambda q, k: k <= q),
    ("causal", lambda q, k: ~(k + 3 > q + 3)),
    ("causal", lambda q, k: torch.ones(len(q), len(k), dtype=torch.bool).tril()),
    ("causal", lambda q, k: (k <= q) & _sequences(k)),
    ("none", lambda q, k: (k >= 0) | (q < 0)),
    ("mask", lambda q, k: k <= q + 1),
    ("mask", lambda q, k: k >= q),
    ("mask", lambda q, k: (k <= q) & (k > q - 8)),  # causal at the first length, and not at the second
    ("mask", lambda q, k: (k <= q) & _sequences(k % 8)),
    ("mask", lambda q, k: (k <= q) | (k[k - 1] > q)),
    ("mask", lambda q, k: (k <= q).float()),
]


def _written_out(mesh):
    def forward(m, x):
        places, h = torch.arange(x.shape[1]), m.linear(x)[:, None]
        return torch.stack(
            [F.scaled_dot_product_attention(h, h, h, mask(places[:, None], places)) for _, mask in MASKS]
        )

    dense, model = pair(lambda: plain.Function(forward, linear=torch.nn.Linear(plain.WIDTH, 4)), mesh)
    for tokens in (6, 7, 13):
        x = plain.batch(tokens=tokens)["x"]
        assert_close(model(x).detach(), dense(x).detach())
        assert masks_of(model) == [kind for kind, _ in MASKS]


def test_only_provable_masks_go(ranks):
    ranks.run(_written_out, ONE)


def _transformers(mesh, name):
    dense, model = pair(lambda: zoo.build(name, layers=1, use_cache=False), mesh)
    for padded, kind in ((False, "causal"), (True, "mask")):
        assert parity.compare_step(mesh, dense, model, zoo.batch(padded=padded)).work_share < 0.7
        assert masks_of(model) == [kind]
    assert not tpcompile.explain(model).findings


@pytest.mark.parametrize("name", ["llama-9-heads", pytest.param("qwen3", marks=pytest.mark.wide)])
def test_transformers_model_without_padding_has_no_mask(ranks, name):
    ranks.run(_transformers, TP2, name)
