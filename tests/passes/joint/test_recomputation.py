"""Checkpointed blocks under Inductor, which recomputes them itself where it can."""

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import DP2, ROWS, TOKENS, TP2, compare_step, mesh_id, pair
from torch import nn
from torch.utils.checkpoint import checkpoint

#: Uneven on two ranks.
NEURONS = 51


def _block(dropout=0.0):
    def forward(m, x):
        h = m.norm(x)
        return x + m.down(F.dropout(F.silu(m.gate(h)) * m.up(h), dropout))

    parts = {name: nn.Linear(plain.WIDTH, NEURONS) for name in ("gate", "up")}
    return plain.Function(forward, norm=nn.LayerNorm(plain.WIDTH), down=nn.Linear(NEURONS, plain.WIDTH), **parts)


def _stack(recomputes=True, dropout=0.0):
    def forward(m, x):
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=False) if m.recomputes else block(x)
        return x

    blocks = nn.ModuleList(_block(dropout) for _ in range(3))
    return plain.WithLoss(plain.Function(forward, blocks=blocks, recomputes=recomputes))


def _saved_activations(model, batch):
    """The widths of the saved tensors that have a row for each token."""
    saved, rows = [], batch["y"].numel()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        model(**batch)
    return {tensor.shape[-1] for tensor in saved if tensor.ndim > 1 and tensor.numel() == rows * tensor.shape[-1]}


def _compiled(mesh, options):
    dense, model = pair(_stack, mesh, backend="inductor", **options)
    step = compare_step(mesh, dense, model, plain.batch())
    neurons = model.body.blocks[0].up.weight.shard.layout.slice_shape()[0]
    product = ROWS // mesh["dp"].size() * TOKENS * plain.WIDTH * neurons
    assert step.forward.work == 3 * 3 * product
    assert step.backward.work == 3 * (2 + 2 * 3) * product  # `down` is not run again
    saved = _saved_activations(model, parity.own_rows(plain.batch(), mesh))
    assert plain.WIDTH in saved and not saved & {neurons, 2 * neurons}
    return step.backward.counts


@pytest.mark.parametrize(
    ("shape", "options", "counts"),
    [
        # Each block's gradient is gathered, and so is its input again. The first block's is whole.
        (TP2, {"sequence_parallel": True}, {"all_gather": 3 + 2, "all_to_all": 2, "all_reduce": 3}),
        (TP2, {}, {"all_reduce": 3}),
        (DP2, {}, {"all_gather": 3, "all_to_all": 3, "all_reduce": 1}),
    ],
    ids=mesh_id,
)
@pytest.mark.wide
def test_backward_repeats_only_what_it_reads(ranks, shape, options, counts):
    assert ranks.run(_compiled, shape, options) == [counts] * 2


def _with_dropout(mesh):
    """A checkpoint that draws keeps torch's own, which restores the generators."""
    gradients = []
    for recomputes in (True, False):
        _, model = pair(lambda: _stack(recomputes, 0.5), mesh, backend="inductor")  # noqa: B023
        torch.manual_seed(0)
        model(**plain.batch()).backward()
        gradients.append([parameter.grad.full_tensor() for parameter in model.parameters()])
    for recomputed, kept in zip(*gradients, strict=True):
        parity.assert_close(recomputed, kept)


@pytest.mark.wide
def test_dropout_is_drawn_the_same_again(ranks):
    ranks.run(_with_dropout, TP2)


def _llama(mesh):
    def build():
        model = zoo.build("llama-9-heads", use_cache=False)
        model.gradient_checkpointing_enable()
        model.disable_input_require_grads()
        return model.train()

    dense, model = pair(build, mesh, backend="inductor", sequence_parallel=True)
    parity.compare_training(mesh, dense, model, [zoo.batch(seed=seed, tokens=9 + seed) for seed in range(3)])


@pytest.mark.wide
def test_llama_with_uneven_heads_at_changing_lengths(ranks):
    ranks.run(_llama, TP2)


def _overwritten(mesh):
    def forward(m, x):
        result = m.linear(x) * m.queue.sin()
        m.queue.mul_(2)
        return result

    def build():
        body = plain.Function(forward, linear=nn.Linear(plain.WIDTH, plain.WIDTH))
        body.register_buffer("queue", torch.arange(float(plain.WIDTH)))
        return plain.WithLoss(body)

    dense, model = pair(build, mesh, backend="inductor")
    for each in (dense, model):
        parity.loss_of(each, plain.batch()).backward()
    parity.assert_same_gradients(model, dense)
    parity.assert_close(model.body.queue, dense.body.queue)


def test_backward_does_not_recompute_from_a_buffer_that_forward_has_overwritten(ranks):
    ranks.run(_overwritten, parity.ONE)
