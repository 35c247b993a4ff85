"""Seeded random models, compared with dense on random meshes and options.

python tests/random_models.py FIRST_SEED COUNT [partitioned | inductor | dropout]

With TPCOMPILE_TEST_DEVICE=cuda they run on GPUs, over NCCL.
"""

import contextlib
import itertools
import os
import random
import sys
import warnings
from functools import partial
from unittest import mock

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
from tpcompile.ops import chunks

MESHES = [(1, 2)] * 8 + [(2, 1), (2, 1), (1, 3), (1, 3), (2, 2), (1, 4), (2, 1, 2)]
WITH_CP = [parity.CP2, parity.CP3, parity.CP_TP, parity.CP_TP, parity.DP_CP]
CP_SHARE = float(os.environ.get("TPCOMPILE_TEST_CP_SHARE", 0.2))
RECOMPUTE = [None, None, "selective", "full"]
#: Where the ranks' graphs differ most.
UNEVEN = [(1, 2), (1, 3), (1, 3), (1, 4)]


def _interpreted(module, inputs, **options):
    return make_boxed_func(module.forward)


def _shortcuts(mode):
    """Generating code takes half a minute for a model, so most models stop short of it.

    With no mode, regions run as the passes leave them. `partitioned` adds AOTAutograd and Inductor's joint passes.
    """
    if mode != "inductor":
        yield mock.patch.object(chunks, "compiled", lambda function, variant: function)
    if mode == "partitioned":
        yield torch.compiler.config.patch(force_disable_caches=True)
        yield mock.patch.object(compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=_interpreted))
    elif mode is None:
        yield parity.outlined()


def _shares(dense, batches):
    """What each dp rank's mean weighs in that of the joined batch, times their number."""
    classes = dense.head.bias.new_ones(dense.words) if dense.classes is None else dense.classes
    counts = torch.stack([classes[batch["y"][batch["y"] >= 0]].sum() for batch in batches])
    return counts / counts.mean()


def _compare(mesh, seed, mode):
    rng = random.Random(f"options {seed}")
    options = {name: rng.random() < 0.4 for name in ("sequence_parallel", "keep_weights")}
    outside, reads_logits, reads_value, resizes, defers, outlined = (
        rng.random() < p for p in (0.2, 0.3, 0.5, 0.1, 0.3, 0.5)
    )
    rows, data_ranks = rng.choice([1, 2, 3]), mesh.size() // parity.peers(mesh)
    if rng.random() < 0.25:  # any plan must give the right numbers
        names = [name for name, p in RandomModel(seed).named_parameters() if p.ndim == 2 and min(p.shape) >= 4]
        chosen = rng.sample(names, min(2, len(names)))
        options["overrides"] = {name: rng.choice(["column", "row", "replicate"]) for name in chosen}
    breaks = rng.random() < 0.1
    aligns = rng.random() < 0.4  # as at real sizes, on a GPU
    options["joined_loss"], ragged = rng.random() < 0.8, rng.random() < 0.4
    options["expert_parallel"] = rng.random() < 0.7 and mesh.size() // mesh["tp"].size() < 4  # some have 3 experts
    options["recompute"] = rng.choice(RECOMPUTE)
    own = torch.distributed.get_rank() // parity.peers(mesh)

    def loss_of(model, batch, share=1.0):
        loss, logits, value = model(batch["x"], None if outside else batch["y"])
        loss = model.loss(logits, batch["y"]) if outside else loss
        return loss * share + (logits.sin().mean() if reads_logits else 0) + (value.sin().mean() if reads_value else 0)

    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        for shortcut in _shortcuts(mode):
            stack.enter_context(shortcut)
        if aligns:
            stack.enter_context(mock.patch.multiple(layout, _WIDE=2, _GRAIN=2))
            stack.enter_context(mock.patch.object(chunks, "_width_multiple", lambda device: 4))
        backend = "inductor" if mode or outlined else "eager"
        dense, model = parity.pair(lambda: RandomModel(seed).double(), mesh, strict=False, backend=backend, **options)
        model.breaks_at = 2 if breaks else None
        for step in range(2):
            sizes = [(rows + ragged * at, 5 + step * resizes + ragged * at) for at in range(data_ranks)]
            batches = [plain.text_batch(seed + step + 9 * at, *size, dense.words) for at, size in enumerate(sizes)]
            batches = parity.on_device(batches, mesh)
            shares = _shares(dense, batches) if options["joined_loss"] else [1.0] * data_ranks
            expected = torch.stack([loss_of(dense, *each) for each in zip(batches, shares, strict=True)])
            expected.mean().backward()
            with tpcompile.no_sync(model) if defers and not step else contextlib.nullcontext():
                actual = loss_of(model, batches[own])
                actual.backward()
            if not options["joined_loss"]:
                parity.assert_close(actual.detach(), expected[own].detach(), "loss", 1e-9)
            elif not (reads_logits or reads_value) or data_ranks == 1:
                parity.assert_close(actual.detach(), expected.mean().detach(), "loss", 1e-9)
    parity.assert_same_gradients(model, dense, 1e-8)
    return _has_split_step(model)


def _compare_with_dropout(mesh, seed):
    """No dense model draws our masks. But recomputing must change nothing, and peers must agree."""
    rng, runs = random.Random(f"dropout {seed}"), []
    options = {name: rng.random() < 0.4 for name in ("sequence_parallel", "keep_weights")}
    backend, breaks, recompute = rng.choice(["eager", "inductor"]), rng.random() < 0.2, rng.choice(RECOMPUTE)
    checkpointed = [rng.random() < (0.3 if recompute else 0.8) for _ in range(10)]
    own = torch.distributed.get_rank() // parity.peers(mesh)
    saves_all = mock.patch.object(torch.utils.checkpoint, "_checkpoint_hook", contextlib.nullcontext)
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        for shortcut in _shortcuts(None):
            stack.enter_context(shortcut)
        for repeats in False, True:
            options |= {"strict": False, "backend": backend, "recompute": recompute if repeats else None}
            _, model = parity.pair(lambda: RandomModel(seed).double(), mesh, **options)
            model.checkpointed = checkpointed[: len(model.steps)]
            model.breaks_at = 2 if breaks else None
            for step in filter(lambda each: isinstance(each, Step), model.modules()):
                step.dropout = 0.2
            batch = parity.on_device(plain.text_batch(seed + own, 2, 5, model.words), mesh)
            torch.manual_seed(torch.distributed.get_rank())
            with contextlib.nullcontext() if repeats else saves_all:
                loss, _, value = model(batch["x"], batch["y"])
            (loss := loss + value.sin().mean()).backward()
            runs.append([loss.detach(), *(p.grad.full_tensor() for p in model.parameters() if p.grad is not None)])
    for kept, recomputed in zip(*runs, strict=True):
        parity.assert_close(recomputed, kept, "a result", 1e-8, max(1, kept.abs().max().item()))
    return own, [each.sum().item() for each in runs[1]], _has_split_step(model)


def _has_split_step(model):
    return any(parameter.shard.layout.cut for name, parameter in model.named_parameters() if name.startswith("steps"))


def check(ranks, seed, mode=None):
    """Returns whether a weight of the random steps was split."""
    meshes = UNEVEN if mode == "partitioned" else MESHES
    if random.Random(f"cp {seed}").random() < CP_SHARE:
        meshes = WITH_CP
    shape = random.Random(f"mesh {seed}").choice(meshes)
    if mode != "dropout":
        return ranks.run(_compare, shape, seed, mode)[0]
    results = ranks.run(_compare_with_dropout, shape, seed)
    for (first, theirs, _), (second, ours, _) in itertools.pairwise(results):
        assert first != second or ours == pytest.approx(theirs, rel=1e-9, abs=1e-9), "peers differ"
    return results[0][2]


if __name__ == "__main__":
    import random_models  # so that the ranks find the functions by this name

    pool, first, count, split, failed = Ranks(device=DEVICE), int(sys.argv[1]), int(sys.argv[2]), 0, []
    for seed in range(first, first + count):
        try:
            split += random_models.check(pool, seed, *sys.argv[3:])
        except AssertionError as error:
            failed.append(seed)
            print(f"seed {seed} failed: {error}", flush=True)
        if (seed + 1 - first) % 10 == 0 or seed + 1 == first + count:
            print(f"{seed + 1 - first} models, {split} with a split step, failed: {failed}", flush=True)
    pool.stop()
    sys.exit(bool(failed))
