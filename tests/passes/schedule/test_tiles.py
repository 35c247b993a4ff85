"""Tiles: a memory budget's last choice gives the dense numbers, and backward holds one tile's wide values."""

from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from late_copies import late_copies
from parity import BOTH, CP2, DP2, ONE, TP2, TP3, compare_step, mesh_id, pair
from torch import nn

import tpcompile
from tpcompile.passes.memory.choosing import GIB, Choice, Ladder
from tpcompile.passes.schedule import tiles

BLOCKS, NEURONS = 3, 256


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.mix, self.norm, self.middle = nn.Linear(plain.WIDTH, plain.WIDTH), nn.LayerNorm(plain.WIDTH), middle
        self.gate, self.up = nn.Linear(plain.WIDTH, NEURONS), nn.Linear(plain.WIDTH, NEURONS)
        self.down = nn.Linear(NEURONS, plain.WIDTH)

    def forward(self, x):
        x = x + self.mix(x.cumsum(1) / x.shape[1])
        h = self.norm(x)
        return x + self.down(self.middle(F.silu(self.gate(h)) * self.up(h), x))


def stack(middle=lambda wide, x: wide):
    def forward(m, x):
        for block in m.blocks:
            x = block(x)
        return x

    return plain.WithLoss(plain.Function(forward, blocks=nn.ModuleList(Block(middle) for _ in range(BLOCKS))))


def last_rung(step=3):
    return mock.patch.object(Ladder, "choose", lambda ladder, *args: Choice(step * ladder.blocks, 0, ladder.blocks - 1))


def unrolled():
    """Counts the nodes that are written out for a tile."""
    return mock.patch.object(tiles, "_on_tile", side_effect=tiles._on_tile)


def chosen(model):
    return {each.recompute for each in tpcompile.explain(model).choices}


def _as_dense(mesh, options):
    dense, model = pair(stack, mesh, memory_budget=1, **options)
    with last_rung(), late_copies(), unrolled() as written:
        for tokens in 70, 99, 3:
            found = compare_step(mesh, dense, model, plain.batch(tokens=tokens))
            if tokens == 70:
                sent = [each for each in tpcompile.explain(model).collectives if each.axis == "tp"]
                assert mesh.size() > 2 or len(sent) == len(found.forward.collectives + found.backward.collectives)
    assert chosen(model) == {"tiles"} and written.call_count


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (TP2, {}),
        (BOTH, {"sequence_parallel": True, "offload": True}),
        pytest.param(TP2, {"backend": "inductor"}, marks=pytest.mark.slow),
    ],
    ids=mesh_id,
)
def test_tiles_give_the_dense_gradients(ranks, shape, options):
    ranks.run(_as_dense, shape, options)


def _peak_of_backward(model, batch):
    model.zero_grad(), model(**batch).backward()
    loss, used, most = model(**batch), 0, 0
    with torch.profiler.profile(profile_memory=True) as profile:
        loss.backward()
    events = (each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]")
    for event in sorted(events, key=lambda each: each.start_ns()):
        most = max(most, used := used + event.nbytes())
    return most


def _less_memory(mesh):
    peaks, estimates = [], []
    for step in 2, 3:
        _, model = pair(stack, mesh, memory_budget=1, compact_tokens=False)
        with last_rung(step):
            peaks.append(_peak_of_backward(model, plain.batch(tokens=512)))
        estimates.append(tpcompile.explain(model).peak_bytes)
    assert peaks[1] < 0.3 * peaks[0] and estimates[1] < 0.4 * estimates[0], (peaks, estimates)


def test_backward_holds_one_tile(ranks):
    ranks.run(_less_memory, ONE)


def _places(x):
    return torch.arange(x.shape[1]).view(-1, 1)


#: What stands between the wide products, and whether each token keeps to itself there.
MIDDLES = {
    "scaled by place": (lambda wide, x: wide * _places(x).cos(), None),
    "gated by the stream": (lambda wide, x: wide * x[..., :1].sigmoid(), True),
    "softmax over features": (lambda wide, x: wide.softmax(-1), True),
    "sequence first": (lambda wide, x: wide.transpose(0, 1).tanh().transpose(0, 1), True),
    "softmax over tokens": (lambda wide, x: wide.softmax(1), False),
    "running sum": (lambda wide, x: wide.cumsum(1) / 9, False),
    "less the mean": (lambda wide, x: wide - wide.mean(1, keepdim=True), False),
    "less the first": (lambda wide, x: wide - wide[:, :1], False),
    "shifted": (lambda wide, x: F.pad(wide, (0, 0, 1, -1)), False),
    "rolled": (lambda wide, x: wide.roll(1, 1), False),
    "flipped": (lambda wide, x: wide + wide.flip(1), False),
    "triangle": (lambda wide, x: wide.triu(), False),
    "tokens times tokens": (lambda wide, x: (wide @ wide.mT / 99).tanh() @ wide, False),
    "attention": (lambda wide, x: F.scaled_dot_product_attention(wide, wide, wide, is_causal=True), False),
}


def _middles(mesh):
    for name, (middle, is_tiled) in MIDDLES.items():
        torch.compiler.reset()
        dense, model = pair(lambda: stack(middle), mesh, memory_budget=1, compact_tokens=False)  # noqa: B023
        with last_rung(), unrolled() as written:
            for each in dense, model:
                each(**plain.batch(tokens=40)).backward()
        parity.assert_same_gradients(model, dense)
        assert is_tiled in (None, bool(written.call_count)), name


def test_only_work_that_keeps_tokens_apart_is_tiled(ranks):
    ranks.run(_middles, ONE)


def _with_dropout(mesh):
    """No dense model draws these masks, but the gradient must be that of the loss."""
    _, model = pair(lambda: stack(lambda wide, x: F.dropout(wide, 0.5)).double(), mesh, memory_budget=1)
    batch, weight = plain.batch(tokens=40), model.body.blocks[0].up.weight
    batch["x"] = batch["x"].double()
    move = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)).double()

    def loss(size):
        weight.data.add_(move, alpha=size), torch.manual_seed(0)
        return model(**batch)

    with last_rung(), unrolled() as written:
        loss(0).backward()
        slope = (loss(1e-7).item() - loss(-2e-7).item()) / 2e-7
    assert written.call_count and (weight.grad.full_tensor() * move).sum().item() == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize("shape", [ONE, TP2], ids=mesh_id)
def test_backward_repeats_each_tiles_dropout(ranks, shape):
    ranks.run(_with_dropout, shape)


def _uneven(mesh):
    dense, model = pair(stack, mesh, memory_budget=1)
    with last_rung():
        compare_step(mesh, dense, model, plain.batch(tokens=40))
    assert chosen(model) == {"full"}


def test_uneven_shares_are_not_tiled(ranks):
    ranks.run(_uneven, TP3)


def _transformer(mesh, adapters, options):
    def build():
        import peft

        model = zoo.build("llama", use_cache=False, intermediate_size=768)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")) if adapters else model

    dense, model = pair(build, mesh, memory_budget=1, **options)
    with last_rung(), unrolled() as written, parity.outlined():
        compare_step(mesh, dense, model, zoo.batch(tokens=40))
    assert chosen(model) == {"tiles"} and written.call_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "adapters", "options"),
    [(TP2, True, {"backend": "inductor"}), (CP2, False, {}), (DP2, True, {})],
    ids=mesh_id,
)
def test_transformer_in_tiles(ranks, shape, adapters, options):
    ranks.run(_transformer, shape, adapters, options)


def test_explain_takes_tiles_only_when_nothing_else_fits():
    def report(**options):
        return tpcompile.explain(stack(), example_inputs=plain.batch(tokens=512), compact_tokens=False, **options)

    full = report(recompute="full").peak_bytes
    assert "tiles" not in report(memory_budget=1.05 * full / GIB).text()
    tight = report(memory_budget=0.5 * full / GIB)
    assert "in tiles" in tight.text() and tight.peak_bytes <= 0.5 * full
