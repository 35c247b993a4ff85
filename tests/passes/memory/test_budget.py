"""`memory_budget`: the dense numbers with every choice, and no more recomputed than the budget needs."""

import gc
import re
import warnings
from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from accelerate.utils.memory import should_reduce_batch_size
from late_copies import late_copies
from parity import BOTH, DP2, ONE, TP2, compare_step, mesh_id, pair
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tpcompile
from tpcompile.passes.memory.choosing import GIB, Choice, Ladder
from tpcompile.passes.schedule.regions import Variants
from tpcompile.runtime.call import room
from tpcompile.runtime.call.room import Room

BLOCKS, NEURONS = 6, 96


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(plain.WIDTH), dropout
        self.gate, self.up = nn.Linear(plain.WIDTH, NEURONS), nn.Linear(plain.WIDTH, NEURONS)
        self.down = nn.Linear(NEURONS, plain.WIDTH)

    def forward(self, x):
        h = self.norm(x)
        wide = (F.silu(self.gate(h)) * self.up(h)).flip(1)  # tokens mix, so that there are no tiles
        return x + F.dropout(self.down(F.dropout(wide, self.dropout)), self.dropout)


def stack(dropout=0.0, checkpoints=False, breaks=False):
    def forward(m, x):
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=False) if checkpoints else block(x)
            if breaks:
                torch._dynamo.graph_break()
        return x

    return plain.WithLoss(plain.Function(forward, blocks=nn.ModuleList(Block(dropout) for _ in range(BLOCKS))))


def limited(size):
    """Gives each call a budget of so many bytes, with no new model to compile."""
    return mock.patch.object(Room, "limits", lambda self: (size, size))


def forced(rung, keeps=0, sends=0):
    return mock.patch.object(Ladder, "choose", lambda *args: Choice(rung, keeps, sends))


def chosen(model):
    return [each.recompute for each in tpcompile.explain(model).choices]


def needed(model, batch):
    with limited(1), pytest.raises(torch.OutOfMemoryError) as refusal:
        parity.loss_of(model, batch)
    return int(re.search(r"\(([\d,]+) bytes\)", str(refusal.value))[1].replace(",", ""))


def step(model, batch):
    """Two, since the first leaves room for a second forward."""
    for _ in range(2):
        model.zero_grad()
        parity.loss_of(model, batch).backward()


def _every_choice(mesh, options, checkpoints):
    dense, model = pair(lambda: stack(checkpoints=checkpoints), mesh, memory_budget=1, **options)
    batch, work, gathers = plain.batch(tokens=32), [], []
    for at, (rung, *others) in enumerate([(0, 0), (0, 2), (2, 6), (BLOCKS + 2, 3), (2 * BLOCKS, 0, 4)]):
        with forced(rung, *others), limited(GIB + at):
            found = compare_step(mesh, dense, model, batch)
            loss = parity.loss_of(model, parity.own_rows(batch, mesh))
        with FlopCounterMode(display=False) as counter:  # the profiler would count products that a checkpoint answers
            loss.backward()
        assert chosen(model) == Choice(rung).modes(BLOCKS)
        work.append(counter.get_total_flops())
        gathers.append(found.backward.counts.get("all_gather", 0))
    assert work[0] == work[1] == work[2] < work[3] < work[4], work
    if mesh["dp"].size() > 1 and not options.get("sequence_parallel"):
        assert [gathers[0] - each for each in gathers] == [0, 2, 6, 3, 0], gathers


@pytest.mark.parametrize(
    ("shape", "options", "checkpoints"),
    [
        (DP2, {}, True),
        (TP2, {"sequence_parallel": True}, False),
        pytest.param(BOTH, {"backend": "inductor"}, False, marks=pytest.mark.slow),
    ],
    ids=mesh_id,
)
def test_every_choice_gives_the_dense_gradients(ranks, shape, options, checkpoints):
    ranks.run(_every_choice, shape, options, checkpoints)


def _with_dropout(mesh):
    _, plainly = pair(lambda: stack(0.5), mesh, sequence_parallel=True)
    _, model = pair(lambda: stack(0.5), mesh, sequence_parallel=True, memory_budget=1)

    def gradients(each):
        each.zero_grad(), torch.manual_seed(0)
        (each(**plain.batch()) + each(**plain.batch())).backward()
        return [*(parameter.grad.full_tensor() for parameter in each.parameters()), torch.rand(3)]

    expected = gradients(plainly)
    for rung in 0, 3, BLOCKS + 3, 2 * BLOCKS:
        with forced(rung, sends=BLOCKS * (rung == 2 * BLOCKS)), limited(GIB + rung):
            for actual, wanted in zip(gradients(model), expected, strict=True):
                parity.assert_close(actual, wanted)
        assert chosen(model) == Choice(rung).modes(BLOCKS)


def test_dropout_is_drawn_the_same_with_every_choice(ranks):
    ranks.run(_with_dropout, TP2)


def _allocated(model, batch, forwards=1):
    """The bytes that a forward has not freed."""
    model.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = sum(parity.loss_of(model, batch) for _ in range(forwards))
    loss.backward()
    return sum(event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")


def _less_room(mesh):
    _, model = pair(stack, mesh, memory_budget=1, compact_tokens=False)
    step(model, batch := plain.batch(tokens=256))
    assert chosen(model) == [None] * BLOCKS
    model.zero_grad()
    most, least, held = tpcompile.explain(model).peak_bytes, needed(model, batch), []
    for share in 0.7, 0.4, 0.15, 0:
        with limited(budget := least + share * (most - least)):
            step(model, batch)
            held.append(_allocated(model, batch))
        assert held[-1] < tpcompile.explain(model).peak_bytes <= budget
    assert held == sorted(set(held), reverse=True) and chosen(model)[:-1] == ["full"] * (BLOCKS - 1)
    model.zero_grad()
    with limited(least - 1), pytest.raises(torch.OutOfMemoryError, match="shorter rows") as refusal:
        parity.loss_of(model, batch)
    assert should_reduce_batch_size(refusal.value)


def test_less_room_holds_less_and_too_little_is_refused(ranks):
    ranks.run(_less_room, ONE)


def _rows_grow(mesh):
    dense, model = pair(stack, mesh, memory_budget=1, compact_tokens=False)
    rank, recomputed = mesh["dp"].get_local_rank(), []
    budget = 1.05 * needed(model, plain.batch(tokens=400))
    with limited(budget), mock.patch.object(Variants, "compiled", autospec=True, side_effect=Variants.compiled) as made:
        for tokens in 20, 50, 120, 200, 300, 400, 30:
            batches = [plain.batch(at, tokens=length) for at, length in enumerate((tokens, 11))]
            dense.zero_grad(), step(model, batches[rank])
            counts = [(batch["y"] >= 0).sum() for batch in batches]
            (sum(count * dense(**batch) for count, batch in zip(counts, batches, strict=True)) / sum(counts)).backward()
            parity.assert_same_gradients(model, dense)
            recomputed.append(sum(map([None, "selective", "full"].index, chosen(model))))
    assert recomputed[0] == recomputed[-1] == 0 < recomputed[3] < recomputed[5], recomputed
    assert made.call_count <= 6  # three variants of the first block, whose input has no gradient, and of the others
    model.zero_grad()
    with limited(budget), pytest.raises(torch.OutOfMemoryError, match="On rank 0" if rank else "^This step"):
        parity.loss_of(model, plain.batch(tokens=11 if rank else 800))
    step(model, plain.batch(tokens=20))


def test_choice_follows_the_longest_rows_of_any_rank(ranks):
    ranks.run(_rows_grow, DP2)


def _several_forwards(mesh):
    _, model = pair(stack, mesh, memory_budget=1, compact_tokens=False)
    step(model, batch := plain.batch(tokens=256))
    with limited(budget := 1.05 * tpcompile.explain(model).peak_bytes):
        step(model, batch)
        assert not any(chosen(model))
        model.zero_grad()
        with pytest.raises(torch.OutOfMemoryError):  # the first has taken all the room
            sum(parity.loss_of(model, batch) for _ in range(3))
    gc.collect()
    sum(parity.loss_of(model, batch) for _ in range(3)).backward()
    with limited(budget):
        assert _allocated(model, batch, forwards=3) < 0.9 * budget and any(chosen(model))


def test_forward_leaves_room_for_those_that_came_before_the_last_backward(ranks):
    ranks.run(_several_forwards, ONE)


def _graph_for_each_block(mesh):
    with warnings.catch_warnings(action="ignore"):
        dense, model = pair(lambda: stack(breaks=True), mesh, memory_budget=1, compact_tokens=False, strict=False)
        step(model, batch := plain.batch(tokens=256))
        with limited(budget := 0.6 * _allocated(model, batch)):
            assert _allocated(model, batch) < 0.7 * budget
            compare_step(mesh, dense, model, batch)


def test_blocks_that_are_graphs_of_their_own_leave_room_for_the_rest(ranks):
    ranks.run(_graph_for_each_block, ONE)


def _gathered(model, batch):
    """The bytes that a forward and a backward put into all-gathers."""
    found = parity.measure(lambda: parity.loss_of(model, batch).backward())
    return sum(size for (kind, _), size in zip(found.collectives, found.bytes, strict=True) if kind == "all_gather")


def _kept_weights(mesh):
    def build():
        model = stack()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("norm" in name)
        return model

    dense, model = pair(build, mesh, memory_budget=1)
    batch = parity.own_rows(whole := plain.batch(), mesh)
    everything = _gathered(model, batch)
    assert _gathered(model, batch) == 0 < everything
    model.zero_grad()
    fused = lambda parameters: torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3, fused=True)  # noqa: E731
    parity.compare_training(mesh, dense, model, [plain.batch(seed) for seed in range(3)], fused)
    assert 0 < _gathered(model, batch) < everything / 20  # the norms
    for change in (
        lambda p: p.data.mul_(2),
        lambda p: p.detach()[0].zero_(),
        lambda p: setattr(p, "data", p.data + 1),
        lambda p: p.piece[:1].add_(not mesh.get_rank()) if hasattr(p, "piece") else p.view(-1)[:1].add_(1),
        lambda p: (not mesh.get_rank() and p.piece[:1].add_(1)) if hasattr(p, "piece") else p.view(-1)[:1].add_(1),
    ):
        for each in dense, model:
            change(each.body.blocks[3].up.weight)
        compare_step(mesh, dense, model, whole)
    with torch.no_grad():
        parity.loss_of(model, batch)
    assert _gathered(model, batch) == everything


def test_gathered_weights_are_kept_until_they_change(ranks):
    ranks.run(_kept_weights, DP2)


def _late_copies(mesh, backend, dropout):
    def gradients(sends, start):
        model.zero_grad(), torch.manual_seed(0)
        with forced(2 * BLOCKS, 0, sends), limited(GIB + sends), late_copies() as copies:
            loss = model(**plain.batch())
            assert not copies.in_flight
            for again in True, False:
                loss.backward(inputs=list(model.body.blocks[start:].parameters()), retain_graph=again)
            del loss
        assert not copies.in_flight
        return [parameter.grad.full_tensor() for parameter in model.body.blocks[start:].parameters()], copies

    _, model = pair(lambda: stack(dropout), mesh, memory_budget=1, backend=backend)
    for start in 0, 3:
        (sent, copies), (kept, _) = gradients(BLOCKS, start), gradients(0, start)
        assert all(map(torch.equal, sent, kept))
        assert max(copies.beside) >= 2 and (start or len(copies.sizes) == 3 * (BLOCKS - 1)), copies


@pytest.mark.parametrize(
    ("backend", "dropout"), [("eager", 0.5), pytest.param("inductor", 0.0, marks=pytest.mark.slow)]
)
def test_copies_to_the_host_and_back_may_complete_late(ranks, backend, dropout):
    ranks.run(_late_copies, DP2, backend, dropout)


def _floor(mesh):
    _, model = pair(stack, mesh, memory_budget="auto", recompute="selective")
    step(model, plain.batch())
    assert chosen(model) == ["selective"] * BLOCKS


def test_recompute_is_the_least_that_a_budget_recomputes(ranks):
    ranks.run(_floor, ONE)


def _without_adam(mesh):
    _, model = pair(stack, mesh, memory_budget="auto")
    needs, weights = needed(model, batch := plain.batch(tokens=2)), sum(each.nbytes for each in model.parameters())
    with mock.patch.object(room, "memory_of_rank", lambda device: needs - 2 * weights):  # SGD has no moments
        parity.loss_of(model, batch).backward()
    model.zero_grad()
    with mock.patch.object(room, "memory_of_rank", lambda device: weights), pytest.raises(torch.OutOfMemoryError):
        parity.loss_of(model, batch)


def test_automatic_budget_refuses_no_job_for_the_state_of_an_optimizer_that_it_may_not_have(ranks):
    ranks.run(_without_adam, ONE)


def test_no_more_is_sent_to_the_host_than_it_has_room_for():
    def choice(**figures):
        return tpcompile.suggest(model, 1, seq=2**14, param_dtype=None, memory_gib=0.8 * full / GIB, **figures)[0]

    with torch.device("meta"):
        model = zoo.build("llama", use_cache=False, num_hidden_layers=64)
    batch = {name: torch.zeros(1, 2**14, dtype=torch.long, device="meta") for name in ("input_ids", "labels")}
    full = tpcompile.explain(model, example_inputs=batch, recompute="full").peak_bytes
    sending = choice()
    assert 0 < sending.blocks["host"] < 64 and "offload" not in sending.options
    assert 1 <= sending.host_bytes / (sending.blocks["host"] * 2**14 * zoo.WIDTH * 4) < 2  # and the rotary tables
    with pytest.raises(ValueError, match="Nothing fits"):
        choice(host_gib=sending.host_bytes / 4 / GIB)


def _transformer(mesh, name, options, checkpoints):
    def build():
        model = zoo.build(name, use_cache=False)
        if checkpoints:
            model.gradient_checkpointing_enable()
        return model.train()

    dense, model = pair(build, mesh, memory_budget=1, **options)
    for rung in 0, 3:
        with forced(rung, 1), limited(GIB + rung):
            compare_step(mesh, dense, model, zoo.batch())
        assert set(chosen(model)) - {None} == ({"selective", "full"} if rung else set()), chosen(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "name", "options", "checkpoints"),
    [(BOTH, "llama", {"sequence_parallel": True}, True), (DP2, "mixtral", {"expert_parallel": True}, False)],
    ids=mesh_id,
)
def test_transformer_with_a_budget(ranks, shape, name, options, checkpoints):
    ranks.run(_transformer, shape, name, options, checkpoints)


def test_explain_shows_the_choice_for_each_block():
    def report(**options):
        return tpcompile.explain(stack(), dp=2, example_inputs=plain.batch(tokens=256), **options)

    most, least = report(keep_weights=True), report(recompute="full")
    roomy, tight = (report(memory_budget=size / GIB) for size in (2 * most.peak_bytes, 1.3 * least.peak_bytes))
    assert most.peak_bytes <= roomy.peak_bytes < 1.1 * most.peak_bytes and len(roomy.collectives) == len(
        most.collectives
    )
    assert re.search(r"blocks\.0 to \S*blocks\.5 +nothing +kept", roomy.text()) and 'id="choices"' in roomy.html()
    assert (
        least.peak_bytes < tight.peak_bytes <= 1.3 * least.peak_bytes and 0 < tight.repeated_work < least.repeated_work
    )
    with pytest.raises(ValueError, match="needs a memory_budget of") as refusal:
        report(memory_budget=0.5 * least.peak_bytes / GIB)
    assert report(memory_budget=float(re.search(r"of ([\d.]+) GiB", str(refusal.value))[1])).repeated_work


@pytest.mark.parametrize("budget", [0, -1, True, "40", "Auto", float("nan"), float("inf")])
def test_budget_is_a_size_or_auto(budget):
    with pytest.raises(ValueError, match="memory_budget must be"):
        tpcompile.explain(stack(), memory_budget=budget)
