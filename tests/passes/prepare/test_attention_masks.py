"""A mask that is provably causal becomes `is_causal`, which flash attention needs. Most others become formulas."""

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import BOTH, DP2, ONE, TP2, assert_close, masks_of, pair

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
    ("formula", lambda q, k: k <= q + 1),
    ("formula", lambda q, k: k >= q),
    ("formula", lambda q, k: (k <= q) & (k > q - 8)),  # causal at the first length, and not at the second
    ("formula", lambda q, k: (k <= q) & _sequences(k % 8)),
    ("formula", lambda q, k: (k <= q) | (k[k - 1] > q)),
    ("formula", lambda q, k: (q - k).abs() < 3),
    ("formula", lambda q, k: ((q - k).abs() <= 2**63 - 1) & (k <= q + 1)),
    ("formula", lambda q, k: (q // 4 == k // 4) & (k % 3 != 0)),
    ("formula", lambda q, k: (k <= q) & (k >= 4)),  # the first queries see nothing
    ("formula", lambda q, k: torch.ones(len(q), len(k), dtype=torch.bool).tril().triu(-2)),
    ("formula", lambda q, k: torch.zeros(len(q), len(k)).masked_fill(k > q + 2, -torch.inf)),
    ("mask", lambda q, k: torch.zeros(len(q), len(k)).masked_fill(k > q - 2, -1e9)),  # a row may see all, evenly
    ("mask", lambda q, k: (q + k) % 2 == 0),
    ("mask", lambda q, k: (k <= q).float()),
]


def _written_out(mesh):
    def forward(m, x):
        places, h = torch.arange(x.shape[1]), m.linear(x)[:, None]
        return torch.stack(
            [F.scaled_dot_product_attention(h, h, h, mask(places[:, None], places)) for _, mask in MASKS]
        )

    dense, model = pair(lambda: plain.Function(forward, linear=torch.nn.Linear(plain.WIDTH, 4)), mesh)
    for tokens in (6, 7, 13, 150):
        x = plain.batch(tokens=tokens)["x"]
        assert_close(model(x).detach(), dense(x).detach())
        assert masks_of(model) == [kind for kind, _ in MASKS]


def test_masks_go_where_that_is_provably_the_same(ranks):
    ranks.run(_written_out, ONE)


def _transformers(mesh, name):
    dense, model = pair(lambda: zoo.build(name, layers=1, use_cache=False), mesh)
    for padded, kind in ((False, "causal"), (True, "formula")):
        assert parity.compare_step(mesh, dense, model, zoo.batch(padded=padded)).work_share < 0.7
        assert masks_of(model) == [kind]
    assert not tpcompile.explain(model).findings


@pytest.mark.parametrize("name", ["llama-9-heads", pytest.param("qwen3", marks=pytest.mark.wide)])
def test_transformers_model_has_no_mask(ranks, name):
    ranks.run(_transformers, TP2, name)


def _long_batch(kind, seed, tokens=400):
    """Its rows have many tiles, and no border falls on a tile's."""
    generator = torch.Generator().manual_seed(seed)
    ids, places = torch.randint(zoo.VOCABULARY, (2, tokens), generator=generator), torch.arange(tokens).expand(2, -1)
    borders = torch.randint(1, tokens, (2, 6), generator=generator)
    if kind == "packed":
        starts = torch.zeros_like(ids).scatter(1, borders, borders).cummax(1).values
        return {"input_ids": ids, "labels": ids, "position_ids": places - starts}
    kept = places >= borders[:, :1] if kind == "left" else places < borders[:, :1]
    return {"input_ids": ids, "labels": ids} | ({} if kind == "window" else {"attention_mask": kept.long()})


def _long_rows(mesh, kind, backend):
    name, options = ("mistral", {"sliding_window": 45}) if kind == "window" else ("llama-9-heads", {})
    dense, model = pair(lambda: zoo.build(name, layers=1, use_cache=False, **options), mesh, backend=backend)
    for seed, stance in enumerate(["default", "fail_on_recompile"]):  # padded places count in the loss too
        expected = parity.loss_of(dense, batch := _long_batch(kind, seed))
        with torch.compiler.set_stance(stance):
            actual = parity.loss_of(model, own := parity.own_rows(batch, mesh))
        (expected + actual).backward()
        assert_close(actual.detach(), expected.detach())
        parity.assert_same_gradients(model, dense)
    assert masks_of(model) == ["formula"]
    with torch.profiler.profile(record_shapes=True) as profile:
        model(**own)
    calls = [event.input_shapes for event in profile.events() if event.name.endswith("flash_attention_for_cpu")]
    scores = sum(query[0] * query[2] * key[2] for query, key, *_ in calls)
    assert 0 < scores < {"packed": 0.5, "window": 0.4}.get(kind, 0.7) * own["labels"].numel() * 400
    assert not any(shape[-2:] == [400, 400] for event in profile.events() for shape in event.input_shapes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mesh", "backend"),
    [
        ("packed", BOTH, "eager"),
        ("left", TP2, "eager"),
        ("right", DP2, "eager"),
        ("window", TP2, "eager"),
        pytest.param("packed", TP2, "inductor", marks=pytest.mark.wide),
    ],
    ids=parity.mesh_id,
)
def test_padding_packing_and_windows_are_skipped_with_no_mask_and_no_recompile(ranks, kind, mesh, backend):
    ranks.run(_long_rows, mesh, kind, backend)
