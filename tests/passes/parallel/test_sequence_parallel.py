"""`sequence_parallel=True`: the dense gradients at any length, no all-reduce of activations, and less saved."""

import parity
import plain_models as plain
import pytest
import torch
import zoo
from parity import BOTH, ROWS, TOKENS, TP2, TP3, assert_close, compare_step, mesh_id, pair
from ranks import wide
from torch import nn
from zoo import adapted

import tpcompile

BUILDS = {name: lambda name=name: zoo.build(name, layers=1) for name in zoo.MODELS} | {
    "lora": lambda: adapted("llama", layers=1)
}


def _architecture(mesh, name):
    dense, model = pair(BUILDS[name], mesh, sequence_parallel=True)
    with zoo.expected_breaks(name):
        step = compare_step(mesh, dense, model, zoo.batch(name if name in zoo.MODELS else "llama"))
    activation = ROWS // mesh["dp"].size() * TOKENS * zoo.WIDTH
    assert step.forward.counts["all_to_all"] >= 2
    if name != "t5":  # its decoder starts with a table of the encoder's
        assert step.forward.sized(activation) == step.backward.sized(activation) == 0
    return step.forward.counts, step.backward.counts


def test_llama_block_takes_two_reduce_scatters_and_two_all_gathers_each_way(ranks):
    forward, backward = ranks.run(_architecture, TP3, "llama")[0]  # 44 rows on 3 ranks
    assert forward == {"all_to_all": 2 + 1, "all_gather": 2 + 1 + 1}  # with the table, the head and the loss
    assert backward == {"all_to_all": 2 + 1, "all_gather": 2 + 1, "all_reduce": 2}  # the norms' weights


@pytest.mark.parametrize(
    "name", wide(["lora", "gpt2", "bert", "gemma2", "gpt-neox", "olmo2", "t5", "opt"], ["lora", "gpt2"])
)
def test_architectures(ranks, name):
    ranks.run(_architecture, BOTH if name == "gpt2" else TP2, name)


def _scaled_to_unit_length(m, x):
    """A row of zeros would give NaN."""
    h = m.first(x)
    return m.second(h / h.norm(dim=-1, keepdim=True) * m.scale)


def _lengths(mesh, backend, shapes):
    def build():
        parts = {"first": plain.gated(), "second": plain.gated(), "scale": plain.weight(plain.WIDTH)}
        return plain.WithLoss(plain.Function(_scaled_to_unit_length, **parts))

    dense, model = pair(build, mesh, sequence_parallel=True, backend=backend)
    for rows, tokens in shapes:
        step = compare_step(mesh, dense, model, plain.batch(rows=rows, tokens=tokens))
        assert step.forward.counts == {"all_to_all": 2, "all_gather": 2}


@pytest.mark.parametrize(
    ("backend", "shape", "shapes"),
    [
        ("eager", TP3, [(1, 1), (2, 5), (3, 7), (2, 2), (5, 4)]),
        pytest.param("inductor", TP2, [(3, 5), (3, 7), (3, 8)], marks=pytest.mark.wide),
    ],
    ids=mesh_id,
)
def test_any_length(ranks, backend, shape, shapes):
    ranks.run(_lengths, shape, backend, shapes)


def _saved_bytes(mesh):
    def block():
        return plain.Function(
            lambda m, x: x + m.mlp(m.norm(x)), mlp=plain.gated(), norm=torch.nn.LayerNorm(plain.WIDTH)
        )

    def saved(**options):
        storages = {}
        options["compact_tokens"] = False
        _, model = pair(lambda: plain.WithLoss(torch.nn.Sequential(*(block() for _ in range(4)))), mesh, **options)

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        model(**plain.batch(tokens=64))
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = model(**plain.batch(tokens=64))
        assert loss.requires_grad
        return sum(storages.values())

    stream = ROWS * 64 * plain.WIDTH * 4
    assert saved() - saved(sequence_parallel=True) >= 3 * stream // 2  # three norms' inputs, halved


def test_less_is_saved_for_backward(ranks):
    ranks.run(_saved_bytes, TP2)


def _dropout(mesh):
    def build():
        return plain.Function(
            lambda m, x: x + m.drop(m.mlp(x)), mlp=plain.mlp(torch.nn.GELU()), drop=torch.nn.Dropout()
        )

    dense, model = pair(build, mesh, sequence_parallel=True)
    x = plain.batch()["x"]
    output = model(x)
    kept = (output != x).detach()
    first, second = kept.flatten(0, 1).chunk(2)
    assert 0.4 < kept.float().mean() < 0.6 and 0.4 < (first == second).float().mean() < 0.6
    expected = x + dense.mlp(x) * kept * 2
    for each in (output, expected):
        each.square().sum().backward()
    assert_close(output.detach(), expected.detach())
    parity.assert_same_gradients(model, dense)
    assert any(each.kind == "reduce-scatter" for each in tpcompile.explain(model).collectives)
    return kept.tolist()


def test_each_rank_drops_its_own_tokens(ranks):
    first, second = ranks.run(_dropout, TP2)
    assert first == second


def _compiled_llama(mesh):
    """The gathered hidden states leave their region twice, as the fused loss and the deferred logits read them."""
    dense, model = pair(BUILDS["llama"], mesh, backend="inductor", sequence_parallel=True)
    parity.compare_training(mesh, dense, model, [zoo.batch(seed=seed, rows=3) for seed in range(2)])


@pytest.mark.wide
def test_llama_with_padded_rows_through_inductor(ranks):
    ranks.run(_compiled_llama, TP2)


class _Picker(nn.Module):
    """Each token picks its own features, so the ranks divide the index."""

    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))

    def forward(self, x, index):
        return self.mlp(x).gather(-1, index).square().mean()


def _bad_index(mesh):
    dense, model = pair(_Picker, mesh, sequence_parallel=True)
    torch.manual_seed(0)
    batch = {"x": torch.randn(2, 5, 8), "index": torch.randint(8, (2, 5, 3))}
    with pytest.raises(RuntimeError, match="An index is out of bounds"):
        model(batch["x"], batch["index"].index_fill(0, torch.tensor(1), 8))
    step = compare_step(mesh, dense, model, batch, loss_of=lambda each, batch: each(**batch))
    assert step.forward.counts["all_to_all"] == 1 and not step.forward.sized(5 * 8, "all_gather")


def test_index_out_of_bounds_in_one_ranks_tokens_raises_on_all(ranks):
    ranks.run(_bad_index, TP2)
