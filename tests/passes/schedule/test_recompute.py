"""`recompute`: the same numbers, with less saved for backward."""

import gc
import itertools

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import BOTH, ONE, TP2, compare_step, mesh_id, pair
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tpcompile

MODES = (None, "selective", "full")
NEURONS = 96


def _stack(dropout=0.0, norm=nn.LayerNorm):
    def block():
        def forward(m, x):
            h = m.norm(x.flatten(0, 1)).view_as(x)
            return x + F.dropout(m.down(F.dropout(F.silu(m.gate(h)) * m.up(h), dropout)), dropout)

        parts = {name: nn.Linear(plain.WIDTH, NEURONS) for name in ("gate", "up")}
        return plain.Function(forward, norm=norm(plain.WIDTH), down=nn.Linear(NEURONS, plain.WIDTH), **parts)

    return plain.WithLoss(nn.Sequential(*(block() for _ in range(3))))


def _allocated(model, batch):
    """A loss, and the bytes that its forward has not freed. gloo's threads would free memory out of sight."""
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = parity.loss_of(model, batch)
    return loss, sum(event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")


def _saved(model, batch):
    """A loss, and the bytes of the activations that its forward has saved. torch's checkpoints would hide theirs."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        loss = parity.loss_of(model, batch)
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    return loss, sum(
        size for at, size in storages.items() if at not in {p.piece.data_ptr() for p in model.parameters()}
    )


def _step(mesh, backend, **options):
    """The bytes held for backward, and its work and collectives."""
    dense, model = pair(_stack, mesh, backend=backend, compact_tokens=False, **options)
    step = compare_step(mesh, dense, model, batch := plain.batch(tokens=64))
    loss, held = (_saved if backend == "inductor" else _allocated)(model, batch)
    with FlopCounterMode(display=False) as counter:  # the profiler would count products that a checkpoint answers
        loss.backward()
    return held, counter.get_total_flops(), step.backward.counts


def _modes(mesh, backend):
    held, work, counts = zip(*(_step(mesh, backend, recompute=mode) for mode in MODES), strict=True)
    assert held[1] < 0.9 * held[0] and held[2] < 0.4 * held[1], held
    assert work[0] == work[1] and 1.3 * work[0] < work[2] <= 1.51 * work[0], work
    assert counts[0] == counts[1] == counts[2], counts  # a block's last all-reduce is not run again


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "backend"),
    [(ONE, "eager"), (TP2, "inductor")],
    ids=mesh_id,
)
def test_selective_repeats_no_product_and_full_saves_least(ranks, shape, backend):
    ranks.run(_modes, shape, backend)


def _sequence_parallel(mesh):
    (whole, _, _), (split, _, counts) = (_step(mesh, "inductor", sequence_parallel=each) for each in (False, True))
    stream = parity.ROWS * 64 * plain.WIDTH * 4
    assert whole - split >= 2 * stream, (
        whole,
        split,
    )  # half of a norm's input and of its result, in each block but the first
    assert counts["all_gather"] == 3 + 2, counts


def test_sequence_parallel_saves_own_rows_and_gathers_them_again(ranks):
    ranks.run(_sequence_parallel, TP2)


def _with_dropout(mesh):
    gradients = []
    for mode in MODES:
        _, model = pair(lambda: _stack(0.5), mesh, recompute=mode, sequence_parallel=True)
        torch.manual_seed(0)
        (model(**plain.batch()) + model(**plain.batch())).backward()
        gradients.append([*(parameter.grad.full_tensor() for parameter in model.parameters()), torch.rand(3)])
    for kept, *recomputed in zip(*gradients, strict=True):
        for each in recomputed:
            parity.assert_close(each, kept)


def test_dropout_is_drawn_the_same_again(ranks):
    ranks.run(_with_dropout, TP2)


def _batch_norm(mesh, mode):
    dense, model = pair(lambda: _stack(norm=nn.BatchNorm1d), mesh, recompute=mode)
    parity.compare_training(mesh, dense, model, [plain.batch(seed) for seed in range(2)], lambda p: torch.optim.SGD(p))


@pytest.mark.parametrize("mode", MODES[1:])
def test_running_statistics_are_updated_once(ranks, mode):
    ranks.run(_batch_norm, ONE, mode)


def _buffer_written_later(mesh):
    def build():
        forward = lambda m, x: m.down((m.up(x) * m.scale.exp()).tanh())  # noqa: E731
        model = plain.Function(forward, up=nn.Linear(plain.WIDTH, 8), down=nn.Linear(8, plain.WIDTH))
        model.register_buffer("scale", torch.zeros(8))
        return plain.WithLoss(model)

    dense, model = pair(build, mesh, recompute="full")
    for each in (dense, model):
        loss = each(**plain.batch())
        each.body.scale.data.add_(1)
        loss.backward()
    parity.assert_same_gradients(model, dense)


def test_buffer_may_change_before_backward(ranks):
    ranks.run(_buffer_written_later, TP2)


def _tables_written_later(mesh, mode):
    def forward(m, batch):
        # The views are taken outside the checkpoint.
        hidden = m.blocks[0]((m.embed(batch["x"]), m.table[:8], m.scale, m.shift[:8]))
        logits = m.head(hidden * m.outside.exp())
        return F.cross_entropy(logits.flatten(0, 1), batch["y"].flatten()), logits

    def block(m, inputs):
        x, *factors = inputs
        return x + m.down((m.up(x) * sum(factors).exp()).tanh())

    def build():
        blocks = nn.ModuleList([plain.Function(block, up=nn.Linear(plain.WIDTH, 8), down=nn.Linear(8, plain.WIDTH))])
        embed, head = nn.Embedding(131, plain.WIDTH), nn.Linear(plain.WIDTH, 131)
        model = plain.Function(forward, embed=embed, blocks=blocks, head=head)
        model.register_buffer("table", torch.arange(2**17) / 2**17)
        model.register_buffer("shift", torch.zeros(16))
        model.scale, model.outside = torch.zeros(8), torch.zeros(plain.WIDTH)
        return model

    dense, model = pair(build, mesh, recompute=mode)
    for each in dense, model:
        loss, _ = each(plain.text_batch())
        each.outside.data.add_(1)
        each.table.data.mul_(1)
        each.scale = each.scale + 1
        loss.backward()
    parity.assert_same_gradients(model, dense)
    writes = [
        ("table", lambda: model.table.add_(1)),
        ("table", lambda: model.table.data.fill_(1)),
        ("table", lambda: model.table.numpy().put(3, 0.5)),
        ("table", lambda: model.table.data.copy_(model.table.roll(1))),
        ("shift", lambda: model.shift.data.add_(1)),
        ("scale", lambda: setattr(model.scale, "data", model.scale + 1)),
    ]
    for (name, write), result in itertools.product(writes, range(2)):
        model.table.copy_(torch.arange(2**17) / 2**17)
        with tpcompile.skip_padding():  # or reading the logits would run the model again
            loss = model(plain.text_batch())[result].sum()
        write()
        with pytest.raises(RuntimeError, match=f"{name} has changed since forward"):
            loss.backward()


@pytest.mark.parametrize(("shape", "mode"), [(TP2, "full"), (ONE, "selective")], ids=mesh_id)
def test_write_to_what_is_not_copied_makes_backward_raise(ranks, shape, mode):
    ranks.run(_tables_written_later, shape, mode)


def _transformer(mesh, name, options):
    dense, model = pair(lambda: zoo.build(name, use_cache=False), mesh, **options)
    return compare_step(mesh, dense, model, zoo.batch()).work_share


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("llama", {"recompute": "selective", "sequence_parallel": True}, marks=pytest.mark.wide),
        ("mixtral", {"recompute": "full", "expert_parallel": True}),
        pytest.param("mixtral", {"recompute": "selective", "expert_parallel": True}, marks=pytest.mark.wide),
    ],
)
def test_it_composes(ranks, name, options):
    assert max(ranks.run(_transformer, BOTH, name, options)) < 0.85


def test_explain_counts_what_is_saved():
    model = zoo.build("llama", layers=4, use_cache=False)
    kept, selective, full = (tpcompile.explain(model, 2, recompute=mode).memory["activations"].rank for mode in MODES)
    assert full < 0.5 * selective < 0.45 * kept


def test_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="'selective' or 'full', but is True"):
        tpcompile.explain(zoo.build("llama"), tp=2, recompute=True)
