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
import torch
import torch.nn.functional as F
from ranks import Ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import tpcompile
from tpcompile import head_loss

HEAD = 3
MESHES = [(1, 2)] * 8 + [(2, 1), (2, 1), (1, 3), (1, 3), (2, 2), (1, 4), (2, 1, 2)]
WIDTHS = [7, 12, 18, 24]


def _heads(x):
    return x.unflatten(-1, (-1, HEAD))


def _attend(*qkv):
    return F.scaled_dot_product_attention(*(_heads(x).transpose(1, 2) for x in qkv)).transpose(1, 2).flatten(2)


def _written_out(q, k, v):
    scores = torch.einsum("bthe,bshe->bhts", _heads(q), _heads(k)).softmax(-1)
    return (scores @ _heads(v).transpose(1, 2)).transpose(1, 2).reshape(q.shape)


def _in_place(a, b, c):
    result = a * 1
    result += b
    result[:, 0] = c[:, 1]
    return result


def _through_a_view(a, b, c):
    result = a * 1
    view = result[..., 1:3]
    result.mul_(2)
    view.add_(1)
    return result + view.sum(-1, keepdim=True)


def _without_gradient(a, b, c):
    result = a * 1
    with torch.no_grad():
        result.add_(b)
    return result


#: Steps with no weights, on three values of one width.
MIXES = [
    lambda a, b, c: a.tanh(),
    lambda a, b, c: F.gelu(a),
    lambda a, b, c: a + b,
    lambda a, b, c: a + b + c,
    lambda a, b, c: a * b.sigmoid(),
    lambda a, b, c: torch.sub(a, b.cos(), alpha=2) - c,
    lambda a, b, c: a + b.detach(),
    lambda a, b, c: a - b.mean(-1, keepdim=True) + a.mean(1, keepdim=True),
    lambda a, b, c: a.flatten(0, 1).softmax(-1).view_as(a),
    lambda a, b, c: a.transpose(0, 1).sin().transpose(0, 1) + b[:, :1],
    lambda a, b, c: torch.cat([-a[..., 2:], b[..., :2]], -1),
    _in_place,
    _through_a_view,
    _without_gradient,
]


class Step(nn.Module):
    """One random step from values of `width` to one of `self.width`."""

    def __init__(self, rng, width, stream, linears):
        super().__init__()
        out, self.width = rng.choice([stream, stream, *WIDTHS]), width
        kinds = ["linear"] * 4 + ["mix"] * 6 + ["adapter", "checkpoint", "norm", "norm", "scale", "mlp", "mlp", "fused"]
        kinds += ["halves"] * (width % 2 == 0 and width > 4) + ["attention", "head norm"] * (width % HEAD == 0)
        tied = [linear for linear in linears if linear.in_features == width]
        self.kind = rng.choice(kinds + ["tied"] * bool(tied))
        if self.kind in ("linear", "adapter", "checkpoint", "tied"):
            self.linear = rng.choice(tied) if self.kind == "tied" else nn.Linear(width, out, rng.random() < 0.7)
            self.width = self.linear.out_features
            linears.append(self.linear)
        if self.kind == "adapter":
            self.down, self.up = nn.Linear(width, 2, bias=False), nn.Linear(2, out)
        elif self.kind in ("norm", "head norm"):
            self.norm = rng.choice([nn.LayerNorm, nn.RMSNorm])(width if self.kind == "norm" else HEAD, eps=1e-2)
        elif self.kind == "scale":
            self.scale = nn.Parameter(torch.randn(rng.choice([1, width])))
        elif self.kind == "mlp":
            self.gate, self.up, self.down = nn.Linear(width, out), nn.Linear(width, out), nn.Linear(out, width)
        elif self.kind == "fused":
            self.groups = rng.choice([1, 2, 3])
            self.qkv, self.out = nn.Linear(width, 4 * self.groups * HEAD), nn.Linear(2 * self.groups * HEAD, width)
        elif self.kind == "halves":
            self.width = width // 2
        self.mix = rng.choice([_attend, _written_out] if self.kind == "attention" else MIXES)

    def forward(self, a, b, c):
        if self.kind in ("linear", "tied"):
            return self.linear(a)
        if self.kind == "adapter":
            return self.linear(a) + self.up(self.down(a)) * 0.5
        if self.kind == "checkpoint":
            return checkpoint(lambda x: self.linear(x.sin()), a, use_reentrant=False)
        if self.kind in ("norm", "head norm"):
            return self.norm(a) if self.kind == "norm" else self.norm(_heads(a)).flatten(2)
        if self.kind == "scale":
            return a * self.scale
        if self.kind == "mlp":
            return b + self.down(F.silu(self.gate(a)) * self.up(a))
        if self.kind == "fused":
            q, k, v = _heads(self.qkv(a)).transpose(1, 2).split([2 * self.groups, self.groups, self.groups], 1)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return b + self.out(mixed.transpose(1, 2).flatten(2))
        if self.kind == "halves":
            return a.chunk(2, -1)[0] * a.chunk(2, -1)[1].tanh()
        return self.mix(a, b, c)


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        stream, self.words = rng.choice([6, 12]), rng.choice([13, 31])
        self.table, self.steps, self.sources = nn.Embedding(self.words, stream), nn.ModuleList(), []
        widths, linears = [stream], []
        for _ in range(rng.randint(4, 10)):
            first = len(widths) - 1 if rng.random() < 0.8 else rng.randrange(len(widths))
            alike = [index for index, width in enumerate(widths) if width == widths[first]]
            self.sources.append((first, rng.choice(alike), rng.choice(alike)))
            self.steps.append(Step(rng, widths[first], stream, linears))
            widths.append(self.steps[-1].width)
        self.out, self.head = nn.Linear(widths[-1], stream), nn.Linear(stream, self.words)
        self.returned = rng.randrange(len(widths))
        if rng.random() < 0.5:
            self.head.weight = self.table.weight
        for parameter in self.parameters():
            parameter.requires_grad_(parameter is self.out.bias or rng.random() > 0.15)

    def forward(self, x, y=None):
        values = [self.table(x)]
        for step, (a, b, c) in zip(self.steps, self.sources, strict=True):
            values.append(step(values[a], values[b], values[c]))
        logits = self.head(self.out(values[-1]))
        loss = None if y is None else F.cross_entropy(logits.flatten(0, 1), y.flatten())
        return loss, logits, values[self.returned]


def _compare(mesh, seed, inductor):
    rng = random.Random(f"options {seed}")
    options = {name: rng.random() < 0.4 for name in ("sequence_parallel", "keep_weights")}
    outside, reads_logits, reads_value, resizes, defers, outlined = (
        rng.random() < p for p in (0.2, 0.3, 0.5, 0.1, 0.3, 0.5)
    )
    rows, data_ranks = rng.choice([1, 2, 3]), mesh.size() // mesh["tp"].size()

    def loss_of(model, batch):
        loss, logits, value = model(batch["x"], None if outside else batch["y"])
        loss = F.cross_entropy(logits.view(-1, dense.words), batch["y"].view(-1)) if outside else loss
        return loss + (logits.sin().mean() if reads_logits else 0) + (value.sin().mean() if reads_value else 0)

    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        if not inductor:  # an outlined model goes through every pass of that backend, and its regions run as they are
            stack.enter_context(mock.patch.object(inductor, "compile_region", lambda module, *rest: module.forward))
            stack.enter_context(mock.patch.object(head_loss, "_compiled", lambda function, variant: function))
        backend = "inductor" if inductor or outlined else "eager"
        dense, model = parity.pair(lambda: RandomModel(seed).double(), mesh, strict=False, backend=backend, **options)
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


def check(ranks, seed, inductor=False):
    """Returns whether a weight of the random steps was split."""
    return ranks.run(_compare, random.Random(f"mesh {seed}").choice(MESHES), seed, inductor)[0]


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
