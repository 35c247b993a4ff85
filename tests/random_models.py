"""Seeded random models, compared with dense on random meshes and options.

python tests/random_models.py FIRST_SEED COUNT [inductor]
"""

import contextlib
import random
import sys
import warnings
from unittest import mock

import parity
import plain_models as plain
from random_steps import RandomModel
from ranks import Ranks

import tpcompile
from tpcompile import head_loss, inductor

MESHES = [(1, 2)] * 8 + [(2, 1), (2, 1), (1, 3), (1, 3), (2, 2), (1, 4), (2, 1, 2)]


def _compare(mesh, seed, compiled):
    rng = random.Random(f"options {seed}")
    options = {name: rng.random() < 0.4 for name in ("sequence_parallel", "keep_weights")}
    outside, reads_logits, reads_value, resizes, defers, outlined = (
        rng.random() < p for p in (0.2, 0.3, 0.5, 0.1, 0.3, 0.5)
    )
    rows, data_ranks = rng.choice([1, 2, 3]), mesh.size() // mesh["tp"].size()
    if rng.random() < 0.25:  # any plan must give the right numbers
        names = [name for name, p in RandomModel(seed).named_parameters() if p.ndim == 2 and min(p.shape) >= 4]
        options["overrides"] = {name: rng.choice(["column", "row", "replicate"]) for name in rng.sample(names, 2)}
    breaks = rng.random() < 0.1 and data_ranks == 1  # behind a break, a mean loss is each dp rank's own

    def loss_of(model, batch):
        loss, logits, value = model(batch["x"], None if outside else batch["y"])
        loss = model.loss(logits, batch["y"]) if outside else loss
        return loss + (logits.sin().mean() if reads_logits else 0) + (value.sin().mean() if reads_value else 0)

    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        if not compiled:  # an outlined model goes through every pass of that backend, and its regions run as they are
            stack.enter_context(mock.patch.object(inductor, "compile_region", lambda module, *rest: module.forward))
            stack.enter_context(mock.patch.object(head_loss, "_compiled", lambda function, variant: function))
        backend = "inductor" if compiled or outlined else "eager"
        dense, model = parity.pair(lambda: RandomModel(seed).double(), mesh, strict=False, backend=backend, **options)
        model.breaks_at = 2 if breaks else None
        for step in range(2):
            batch = plain.text_batch(seed + step, rows * data_ranks, 5 + step * resizes, dense.words)
            expected = loss_of(dense, batch)
            expected.backward()
            with tpcompile.no_sync(model) if defers and not step else contextlib.nullcontext():
                actual = loss_of(model, parity.own_rows(batch, mesh))
                actual.backward()
            if not (reads_logits or reads_value) or data_ranks == 1:
                parity.assert_close(actual.detach(), expected.detach(), "loss", 1e-9)
    parity.assert_same_gradients(model, dense, 1e-8)
    return any(parameter.shard.layout.cut for name, parameter in model.named_parameters() if name.startswith("steps"))


def check(ranks, seed, compiled=False):
    """Returns whether a weight of the random steps was split."""
    return ranks.run(_compare, random.Random(f"mesh {seed}").choice(MESHES), seed, compiled)[0]


if __name__ == "__main__":
    import random_models  # so that the ranks find the functions by this name

    pool, first, count, split, failed = Ranks(), int(sys.argv[1]), int(sys.argv[2]), 0, []
    for seed in range(first, first + count):
        try:
            split += random_models.check(pool, seed, sys.argv[3:] == ["inductor"])
        except AssertionError as error:
            failed.append(seed)
            print(f"seed {seed} failed: {str(error)[-1500:]}", flush=True)
        if (seed + 1 - first) % 50 == 0 or seed + 1 == first + count:
            print(f"{seed + 1 - first} models, {split} with a split step, failed: {failed}", flush=True)
    pool.stop()
    sys.exit(bool(failed))
