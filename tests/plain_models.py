"""Models in plain `torch.nn`. Each takes `x` and `y` and returns a mean cross-entropy."""

import random

import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401 (it defines the grouped product that takes any dtype)
from parity import ROWS, TOKENS
from torch import nn

WIDTH, HIDDEN, CLASSES = 24, 50, 5


class WithLoss(nn.Module):
    """The first features of the body's result are the logits, so the body is all that there is to split."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, y):
        return F.cross_entropy(self.body(x).unflatten(-1, (-1, 6)).mean(-2).flatten(0, -2), y.flatten())


class Function(nn.Module):
    """`function(self, x)`, with the given parameters and submodules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / 5)


def mlp(activation, hidden=HIDDEN, narrowed=HIDDEN):
    return nn.Sequential(nn.Linear(WIDTH, hidden), activation, nn.Linear(narrowed, WIDTH))


def gated():
    parts = {"gate": nn.Linear(WIDTH, HIDDEN), "up": nn.Linear(WIDTH, HIDDEN), "down": nn.Linear(HIDDEN, WIDTH)}
    return Function(lambda m, x: x + m.down(F.silu(m.gate(x)) * m.up(x)), **parts)


def channel_prelu(slopes):
    return Function(lambda m, x: m.prelu(x.flatten(0, 1)).view_as(x), prelu=nn.PReLU(slopes))


def swiglu_activation():
    """An activation with two projections of its own."""
    return Function(lambda m, x: F.silu(m.a(x)) * m.b(x), a=nn.Linear(HIDDEN, HIDDEN), b=nn.Linear(HIDDEN, HIDDEN))


def einsum_attention():
    def attend(m, x):
        q, k, v = (torch.einsum("btd,dhe->bthe", x, each) for each in (m.q, m.k, m.v))
        mixed = torch.einsum("bhts,bshe->bthe", torch.einsum("bthe,bshe->bhts", q, k).softmax(-1), v)
        return x + torch.einsum("bthe,hed->btd", mixed, m.out)

    return Function(attend, **{name: weight(WIDTH, 4, 6) for name in "qkv"}, out=weight(4, 6, WIDTH))


def cross_attention():
    attention = nn.MultiheadAttention(WIDTH, 4, kdim=10, vdim=10, batch_first=True)
    return Function(
        lambda m, x: m.attention(x, *[x[:, :7, :10].tanh()] * 2, need_weights=False)[0], attention=attention
    )


def encoder(**options):
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, HIDDEN, 0.0, batch_first=True, **options) for _ in range(2)]
    return nn.Sequential(*layers)


class LanguageModel(nn.Module):
    """Takes `[batch, tokens]` ids or packed `[tokens]` ids whose positions restart."""

    def __init__(self, vocabulary=131, tied=True, padding_idx=None, head_bias=False):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH, padding_idx), nn.Embedding(200, WIDTH)
        self.qkv, self.out, self.mlp = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), gated()
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary, bias=head_bias)
        if tied:
            self.head.weight = self.tokens.weight

    def hidden(self, x, positions=None):
        positions = torch.arange(x.shape[-1]) if positions is None else positions
        h = self.tokens(x) + self.positions(positions)
        q, k, v = (t.unflatten(-1, (4, -1)).transpose(-2, -3) for t in self.qkv(self.norm(h)).chunk(3, -1))
        sequence = (positions == 0).cumsum(-1)
        mask = (sequence[..., None] == sequence[..., None, :]).tril()
        h = h + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(-2, -3).flatten(-2))
        return self.norm(self.mlp(h)) / 4

    def forward(self, x, y=None, positions=None):
        logits = self.head(self.hidden(x, positions))
        return logits if y is None else F.cross_entropy(logits.flatten(0, -2), y.flatten())


ACTIVATIONS = [
    nn.GELU(),
    nn.GELU("tanh"),
    nn.ReLU(inplace=True),
    nn.LeakyReLU(0.3),
    nn.SELU(),
    nn.SiLU(inplace=True),
    nn.Sigmoid(),
    nn.Tanh(),
    nn.Hardsigmoid(),
    nn.Hardswish(),
    nn.Softplus(2.0, 1.0),
    nn.Softsign(),
    nn.ELU(0.7),
    nn.CELU(0.6),
    nn.Threshold(0.1, -0.4),
    nn.Hardshrink(0.2),
    nn.Softshrink(0.2),
    Function(lambda m, x: torch.where(x > 0, x.sin(), x.square() / 2)),
]

#: name: (body, all-reduces of the activation's size in forward)
BODIES = {
    "mlp": (lambda: mlp(nn.GELU()), 1),
    "gated": (gated, 1),
    "glu": (lambda: mlp(nn.GLU(), 2 * HIDDEN), 1),
    "every-activation": (lambda: nn.Sequential(*map(mlp, ACTIVATIONS)), len(ACTIVATIONS)),
    "prelu-shared": (lambda: mlp(nn.PReLU()), 1),
    "prelu-per-channel": (lambda: mlp(channel_prelu(HIDDEN)), 1),
    "norm-inside-mlp": (lambda: mlp(nn.Sequential(nn.LayerNorm(HIDDEN), nn.ReLU(), nn.RMSNorm(HIDDEN))), 1),
    "matmul": (
        lambda: Function(lambda m, x: (x @ m.a).relu() @ m.b.T, a=weight(WIDTH, HIDDEN), b=weight(WIDTH, HIDDEN)),
        1,
    ),
    "einsum": (einsum_attention, 1),
    "cross-attention": (cross_attention, 1),
    "attention-weights": (
        lambda: Function(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(WIDTH, 4, batch_first=True)),
        1,
    ),
    "encoder": (encoder, 4),
    "encoder-pre-norm": (lambda: encoder(norm_first=True, activation="gelu"), 4),
}


def build(name):
    return WithLoss(BODIES[name][0]())


def batch(seed=0, rows=ROWS, tokens=TOKENS):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (rows, tokens), generator=generator)
    y[0, 2:] = -100
    return {"x": torch.randn(rows, tokens, WIDTH, generator=generator), "y": y}


def text_batch(seed=0, rows=ROWS, tokens=TOKENS, vocabulary=131):
    x, y = torch.randint(vocabulary, (2, rows, tokens), generator=torch.Generator().manual_seed(seed))
    y[0, 2:] = -100
    return {"x": x, "y": y}


def ragged_batch(seed, rows, tokens, vocabulary):
    """Rows go on from earlier ones, and are padded with the id 0 on either side. Few of their labels count."""
    rng, batch = random.Random(seed), text_batch(seed, rows, tokens, vocabulary)
    x, y = batch["x"].clamp_(min=1), batch["y"]
    x[0, : rng.choice([0, 0, 1, 2])] = 0
    for row in range(1, rows):
        other, shared = rng.randrange(row), rng.choice([2, 3, 3, 4, 4, tokens])
        x[row, :shared] = x[other, :shared]
        y[row, :shared] = y[other, :shared] if rng.random() < 0.5 else y[row, :shared]
        x[row, (end := rng.randint(3, tokens)) :], y[row, end:] = 0, -100
    return batch if rng.random() < 0.3 else {"x": x, "y": y.masked_fill(x == 0, -100)}


class Experts(nn.Module):
    """A routed mixture, in one of the spellings that people use, which `rng` chooses."""

    def __init__(self, width, hidden, rng, **choices):
        super().__init__()
        drawn = {
            "count": [2, 3, 5], "top": [1, 2], "gate": [None, "halves", "interleaved", "apart"],
            "bias": [False, True], "transposed": [False, True], "shared": [False, True], "norm": [False, False, True],
            "unsort": ["copy", "index", "put", "add", "scatter", "inverse"], "weighs_first": [False, False, True],
        }  # fmt: skip
        vars(self).update({name: rng.choice(values) for name, values in drawn.items()} | choices)
        self.router = nn.Linear(width, self.count)
        sizes = [(width, hidden * (1 + (self.gate in ("halves", "interleaved")))), (hidden, width)]
        sizes += sizes[:1] * (self.gate == "apart")
        self.stacks = nn.ParameterList(torch.randn(self.count, *size[:: 1 - 2 * self.transposed]) / 4 for size in sizes)
        self.biases = nn.ParameterList(torch.zeros(self.count, size[1]) for size in sizes if self.bias)
        if self.shared:
            self.beside = nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width))

    def _product(self, at, rows, ids, offsets):
        stack = self.stacks[at].mT if self.transposed else self.stacks[at]
        result = torch.ops.transformers.grouped_mm_fallback(rows, stack, offsets)
        return result + self.biases[at][ids] if self.bias else result

    def forward(self, x):
        tokens = x.flatten(0, -2)
        scores, chosen = self.router(tokens).softmax(-1).topk(self.top)
        ids, order = chosen.flatten().sort()
        offsets = (ids <= torch.arange(self.count, device=x.device)[:, None]).sum(1, dtype=torch.int32)
        rows, weights = tokens[order // self.top], scores.flatten()[order].unsqueeze(-1)
        h = self._product(0, rows, ids, offsets)
        if self.gate == "apart":
            h = h.tanh() * self._product(2, rows, ids, offsets)
        else:
            gate, up = {None: (h, 1), "halves": h.chunk(2, -1), "interleaved": (h[:, ::2], h[:, 1::2])}[self.gate]
            h = gate.tanh() * up
        rows = self._product(1, h * weights if self.weighs_first else h, ids, offsets)
        rows = F.rms_norm(rows, rows.shape[1:], eps=1e-2) if self.norm else rows
        result = self._summed(rows if self.weighs_first else rows * weights, order, tokens).view(x.shape)
        return result + self.beside(x) if self.shared else result

    def _summed(self, rows, order, tokens):
        if self.unsort == "add":
            return torch.zeros_like(tokens).index_add(0, order // self.top, rows)
        if self.unsort == "scatter":
            return torch.zeros_like(tokens).scatter_add(0, (order // self.top)[:, None].expand_as(rows), rows)
        if self.unsort == "inverse":
            inverse = torch.empty_like(order)
            inverse[order] = torch.arange(len(order), device=order.device)
            unsorted = rows[inverse]
        elif self.unsort == "put":
            unsorted = rows.new_zeros(rows.shape)
            unsorted[order] = rows
        else:
            unsorted = (
                rows[order.argsort()]
                if self.unsort == "index"
                else rows.new_empty(rows.shape).index_copy_(0, order, rows)
            )
        return unsorted.view(len(tokens), self.top, -1).sum(1)
