"""Seeded random models, compared with dense on random meshes and options.

python tests/random_models.py FIRST_SEED COUNT [partitioned | inductor] [dropout]

With TPCOMPILE_TEST_DEVICE=cuda they run on GPUs, over NCCL.
"""

import contextlib
import os
import random
import statistics
import sys
import warnings
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import eight_bits
import parity
import plain_models as plain
import pytest
import torch
from functorch.compile import make_boxed_func
from random_steps import RandomModel, Step
from ranks import DEVICE, Ranks
from torch._inductor import compile_fx

import tpcompile
from tpcompile.distributed import layout
from tpcompile.distributed.mesh import axes_of
from tpcompile.ops import chunks
from tpcompile.passes.memory.choosing import Choice, Ladder
from tpcompile.passes.schedule import tiles
from tpcompile.runtime.call.gathering import writes_to
from tpcompile.runtime.call.model import runtime_of

MESHES = [(1, 2)] * 8 + [(2, 1), (2, 1), (1, 3), (1, 3), (2, 2), (1, 4), (2, 1, 2)]
WITH_CP = [parity.CP2, parity.CP3, parity.CP_TP, parity.CP_TP, parity.DP_CP]
WITH_PP = [parity.PP2, parity.PP2, parity.PP2, parity.PP3, parity.PP_TP, parity.PP_DP, parity.PP_DP, parity.PP_CP]
PP_SHARE = float(os.environ.get("TPCOMPILE_TEST_PP_SHARE", 0.2))
CP_SHARE = float(os.environ.get("TPCOMPILE_TEST_CP_SHARE", 0.2))
RAGGED_SHARE = float(os.environ.get("TPCOMPILE_TEST_RAGGED_SHARE", 0.4))
RECOMPUTE = [None, None, "selective", "full"]
BUDGET_SHARE = float(os.environ.get("TPCOMPILE_TEST_BUDGET_SHARE", 0.3))
OFFLOAD_SHARE = float(os.environ.get("TPCOMPILE_TEST_OFFLOAD_SHARE", 0.2))
GATHERED_SHARE = float(os.environ.get("TPCOMPILE_TEST_GATHERED_SHARE", 0.25))
FLOAT8_SHARE = float(os.environ.get("TPCOMPILE_TEST_FLOAT8_SHARE", 0.2))
#: Where the ranks' graphs differ most.
UNEVEN = [(1, 2), (1, 3), (1, 3), (1, 4)]


def _interpreted(module, inputs, **options):
    return make_boxed_func(module.forward)


def _unfused_weight_norm(module, lengths, rows):
    return rows * (lengths / rows.norm(dim=1, keepdim=True))


def _shortcuts(mode):
    """Generating code takes half a minute for a model, so most models stop short of it.

    With no mode, regions run as the passes leave them. `partitioned` adds AOTAutograd and Inductor's joint passes.
    """
    if mode != "inductor":
        yield mock.patch.object(chunks, "compiled", lambda function, *args, **kwargs: function)
    if mode and DEVICE == "cuda":  # the dense model's fused kernel takes its root in fp32
        yield mock.patch.object(torch.nn.utils.parametrizations._WeightNorm, "forward", _unfused_weight_norm)
    if mode == "partitioned":
        yield torch.compiler.config.patch(force_disable_caches=True)
        yield torch._inductor.config.patch(fallback_random=True)  # interpreted, Inductor's own ops ignore their seeds
        yield mock.patch.object(compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=_interpreted))
    elif mode is None:
        yield parity.outlined()


def _any_choice(seed):
    """Each rank would take another rung of a memory budget's ladder, and keep other weights."""

    def choose(ladder, *given):
        shared, own = random.Random(f"choice {seed}"), random.Random(f"choice {seed} {torch.distributed.get_rank()}")
        rung = max(ladder.fastest.rung, shared.randint(ladder.fastest.rung, 4 * ladder.blocks) - own.randint(0, 2))
        sends = own.randint(0, ladder.blocks) * (rung >= 2 * ladder.blocks)
        return Choice(min(rung, 3 * ladder.blocks), own.randint(ladder.gathers // 2, ladder.gathers), sends)

    return mock.patch.object(Ladder, "choose", choose)


def _any_tiles():
    """These batches have few tokens, and few of these layers are wide enough to gain from tiles."""
    return mock.patch.multiple(tiles, TILES=2, _MOST_CROSSING=100)


def _shares(dense, batches):
    """What each dp rank's mean weighs in that of the joined batch, times their number."""
    classes = torch.ones_like(dense.head.bias) if dense.classes is None else dense.classes
    counts = torch.stack([classes[batch["y"][batch["y"] >= 0]].sum() for batch in batches])
    return counts / counts.mean()


@dataclass
class Job:
    """How a model is parallelized and called."""

    options: dict = field(default_factory=dict)
    rows: int = 3
    #: Whether the loss is taken outside the model, and whether it also reads the logits, or the value from inside.
    outside: bool = False
    reads_logits: bool = False
    reads_value: bool = False
    #: Whether the second step has longer rows, and whether dp ranks' batches differ in shape.
    resizes: bool = False
    ragged: bool = False
    #: Whether the first step is under `no_sync`.
    defers: bool = False
    #: Whether shares and the loss are aligned as at real sizes, on a GPU.
    aligns: bool = False
    #: Whether backward runs twice through each forward.
    twice: bool = False
    #: With one, a third step has no label that counts, and its loss is multiplied by this.
    empty_scale: float | None = None
    #: Whether rows are padded and share prefixes.
    repeats: bool = False
    #: Whether the second step is inside `gathered`, where the data ranks first make different calls without gradients.
    gathers: bool = False


@torch.no_grad()
def _call_alone(dense, model, batches):
    for batch in batches:
        for ours, theirs in zip(*(each(batch["x"], batch["y"])[:2] for each in (model, dense)), strict=True):
            parity.assert_close(ours, theirs, "a result inside gathered", 1e-9)


def compare(mesh, build, job, mode, seed=0):
    """Take two steps with a `TextModel`, which must give the dense losses and gradients. Returns our model."""
    data_ranks, own = axes_of(mesh).data.size, axes_of(mesh).data.rank
    is_joined = job.options.get("joined_loss", True)

    def loss_of(model, batch, share=1.0):
        loss, logits, value = model(batch["x"], None if job.outside else batch["y"])
        loss = model.loss(logits, batch["y"]) if job.outside else loss
        read = [logits] * job.reads_logits + [value] * job.reads_value
        return loss * share + sum(each.sin().mean() for each in read)

    def backward(loss):
        if job.twice:
            (loss / 3).backward(retain_graph=True)
        loss.backward()

    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        for shortcut in (*_shortcuts(mode), _any_choice(seed), _any_tiles()):
            stack.enter_context(shortcut)
        if job.aligns:
            stack.enter_context(mock.patch.multiple(layout, _WIDE=2, _GRAIN=2))
            stack.enter_context(mock.patch.object(chunks, "_width_multiple", lambda device: 4))
        options = {"backend": "inductor", "strict": False} | job.options
        if options.get("float8"):
            stack.enter_context(eight_bits.without_rounding())
            options["finish"] = eight_bits.on_the_grid
        dense, model = parity.pair(lambda: build().double(), mesh, **options)
        writes = writes_to(model)
        for step in range(2):
            sizes = [(job.rows + job.ragged * at, 5 + step * job.resizes + job.ragged * at) for at in range(data_ranks)]
            words, draw = dense.table.num_embeddings, plain.ragged_batch if job.repeats else plain.text_batch
            batches = [draw(seed + step + 9 * at, *size, words) for at, size in enumerate(sizes)]
            batches = parity.on_device(batches, mesh)
            shares = _shares(dense, batches) if is_joined else [1.0] * data_ranks
            expected = torch.stack([loss_of(dense, *each) for each in zip(batches, shares, strict=True)])
            backward(expected.mean())
            with contextlib.ExitStack() as around:
                if job.defers and not step:
                    around.enter_context(tpcompile.no_sync(model))
                if job.gathers and step and writes_to(model) == writes:  # it refuses a forward that writes
                    around.enter_context(tpcompile.gathered(model))
                    _call_alone(dense, model, batches[: own + 1])
                actual = loss_of(model, batches[own])
                backward(actual)
            if not is_joined:
                parity.assert_close(actual.detach(), expected[own].detach(), "loss", 1e-9)
            elif not (job.reads_logits or job.reads_value) or data_ranks == 1:
                parity.assert_close(actual.detach(), expected.mean().detach(), "loss", 1e-9)
        for each in (dense, model) if job.empty_scale is not None else ():
            each.divides, x = True, batches[own]["x"]
            (each(x, torch.full_like(x, -100))[0] * job.empty_scale).backward()
    parity.assert_same_gradients(model, dense, 1e-8)
    return model


def _compare_drawn(mesh, seed, mode):
    rng = random.Random(f"options {seed}")
    job = Job(options := {name: rng.random() < 0.4 for name in ("sequence_parallel", "keep_weights")})
    job.outside, job.reads_logits, job.reads_value, job.resizes, job.defers, outlined = (
        rng.random() < p for p in (0.2, 0.3, 0.5, 0.1, 0.3, 0.5)
    )
    job.rows = rng.choice([1, 2, 3])
    if rng.random() < 0.25:  # any plan must give the right numbers
        names = [name for name, p in RandomModel(seed).named_parameters() if p.ndim == 2 and min(p.shape) >= 4]
        chosen = rng.sample(names, min(2, len(names)))
        options["overrides"] = {name: rng.choice(["column", "row", "replicate"]) for name in chosen}
    breaks_at, job.aligns = 2 if rng.random() < 0.1 else None, rng.random() < 0.4
    options["joined_loss"], job.ragged = rng.random() < 0.8, rng.random() < 0.4
    fewest = min([3, *(each.count for each in RandomModel(seed).modules() if isinstance(each, plain.Experts))])
    options["expert_parallel"] = (
        rng.random() < 0.7 and mesh.size() // mesh["tp"].size() // axes_of(mesh).pp.size <= fewest
    )
    options["recompute"], options["backend"] = rng.choice(RECOMPUTE), "inductor" if mode or outlined else "eager"
    job.twice, job.empty_scale = rng.random() < 0.2, rng.choice([None] * 9 + [0.0, 1.0, torch.inf])
    job.repeats = rng.random() < RAGGED_SHARE
    options["memory_budget"] = 64 if rng.random() < BUDGET_SHARE else None
    options["offload"] = rng.random() < OFFLOAD_SHARE
    job.gathers = rng.random() < GATHERED_SHARE
    options["float8"] = rng.random() < FLOAT8_SHARE
    job.rows += 3 * job.repeats
    options["micro_batches"] = rng.choice([None, None, 2, 3])

    def build():
        model = RandomModel(seed, breaks_at)
        if job.repeats:
            model.is_padded, model.returned = True, model.returned if job.reads_value else None
        return model

    model = compare(mesh, build, job, mode, seed)
    return _has_split_step(model), parity.skips_tokens(model)


def _slopes(model, batch, seed):
    """The loss's slope along one direction of the weights, by its gradient and by a difference, with the same masks."""

    def loss():
        torch.manual_seed(seed)
        loss, _, value = model(batch["x"], batch["y"])
        return loss if value is None else loss + value.sin().mean()

    def whole(tensor):
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()

    for step in filter(lambda each: isinstance(each, Step), model.modules()):
        step.dropout = 0.2
    loss().backward()
    trained, generator = [p for p in model.parameters() if p.grad is not None], torch.Generator().manual_seed(0)
    # A step that writes its weight holds it at 0.2.
    moves = [torch.randn(p.shape, generator=generator).to(p.device) * (whole(p).abs() != 0.2) for p in trained]
    losses = []
    for size in 1e-7, -2e-7:
        for parameter, move in zip(trained, moves, strict=True):
            parameter.data.add_(move.double(), alpha=size)
        losses.append(loss().item())
    by_gradient = sum((whole(p.grad) * move).sum().item() for p, move in zip(trained, moves, strict=True))
    return by_gradient, (losses[0] - losses[1]) / 2e-7


def _with_dropout(mesh, seed, mode):
    """No dense model draws our masks. But the gradient must be that of the loss, as it is for the dense model."""
    rng, rank = random.Random(f"dropout {seed}"), torch.distributed.get_rank()
    options = {name: rng.random() < 0.4 for name in ("sequence_parallel", "keep_weights")}
    options |= {"backend": "inductor" if rng.random() < 0.5 or mode else "eager", "recompute": rng.choice(RECOMPUTE)}
    options["memory_budget"] = 64 if random.Random(f"budget {seed}").random() < BUDGET_SHARE else None
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        for shortcut in (*_shortcuts(mode), _any_choice(seed), _any_tiles()):
            stack.enter_context(shortcut)
        dense, model = parity.pair(lambda: RandomModel(seed).double(), mesh, strict=False, **options)
        model.breaks_at = 2 if rng.random() < 0.2 else None
        model.checkpointed = [each or rng.random() < 0.2 for each in model.checkpointed]
        dense.is_padded = model.is_padded = rng.random() < RAGGED_SHARE
        if model.is_padded:
            dense.returned = model.returned = None
        draw = partial(plain.ragged_batch, rows=6) if model.is_padded else partial(plain.text_batch, rows=2)
        batch = parity.on_device(draw(seed + axes_of(mesh).data.rank, tokens=7, vocabulary=model.words), mesh)
        slopes = _slopes(dense, batch, rank), _slopes(model, batch, rank)
        return *slopes, (_has_split_step(model), parity.skips_tokens(model))


def _has_split_step(model):
    layouts = [parameter.shard.layout for name, parameter in model.named_parameters() if name.startswith("steps")]
    return any(layout.cut for layout in layouts) or any(x.micro_batches > 1 for x in runtime_of(model).last_graphs)


def check(ranks, seed, mode=None, dropout=False):
    """Returns whether a weight of the random steps or else the batch was split, and whether tokens were skipped."""
    meshes = UNEVEN if mode == "partitioned" else MESHES
    if random.Random(f"cp {seed}").random() < CP_SHARE:
        meshes = WITH_CP
    if random.Random(f"pp {seed}").random() < PP_SHARE:
        meshes = WITH_PP
    shape = random.Random(f"mesh {seed}").choice(meshes)
    if not dropout:
        return ranks.run(_compare_drawn, shape, seed, mode)[0]
    theirs, ours, splits = zip(*ranks.run(_with_dropout, shape, seed, mode), strict=True)
    if any(by_gradient != pytest.approx(by_difference, rel=1e-5, abs=1e-6) for by_gradient, by_difference in theirs):
        return False, False  # the model detaches something
    assert ours[0][0] == pytest.approx(statistics.mean(each[1] for each in ours), rel=1e-4, abs=1e-5), ours
    return splits[0]


if __name__ == "__main__":
    import random_models  # so that the ranks find the functions by this name

    pool, first, count, passed, failed = Ranks(device=DEVICE), int(sys.argv[1]), int(sys.argv[2]), [], []
    mode = next((each for each in sys.argv[3:] if each != "dropout"), None)
    for seed in range(first, first + count):
        try:
            passed.append(random_models.check(pool, seed, mode, "dropout" in sys.argv))
        except AssertionError as error:
            failed.append(seed)
            pool.stop()  # a collective may be left over
            print(f"seed {seed} failed: {error}", flush=True)
        if (seed + 1 - first) % 10 == 0 or seed + 1 == first + count:
            split, skipped = (sum(each[at] for each in passed) for at in range(2))
            print(
                f"{seed + 1 - first} models, {split} with a split step, {skipped} skip tokens, failed: {failed}",
                flush=True,
            )
    pool.stop()
    sys.exit(bool(failed))
