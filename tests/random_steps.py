"""A seeded generator of small models, from the ops that transformers are made of."""

import random

import plain_models as plain
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

HEAD = 3


WIDTHS = [7, 12, 18, 24]


def _heads(x):
    return x.unflatten(-1, (-1, HEAD))


def _attend(*qkv, mask=None):
    return F.scaled_dot_product_attention(*(_heads(x).transpose(1, 2) for x in qkv), mask).transpose(1, 2).flatten(2)


def _in_a_window(q, k, v):
    places = torch.arange(q.shape[1], device=q.device)
    return _attend(q, k, v, mask=(places[:, None] - places).abs() < 2)


def _by_documents(q, k, v):
    """Each row has its own borders, and keys that are padding. Some queries see nothing."""
    documents, places = (v[..., 0] > 0.123).cumsum(1), torch.arange(q.shape[1], device=q.device)
    mask = (documents[:, :, None] == documents[:, None]) & (places <= places[:, None]) & (k[:, None, :, 0] < 0.456)
    return _attend(q, k, v, mask=mask[:, None])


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


def _by_strides(a, b, c):
    """Each token and the next, read from memory that is not contiguous."""
    memory = torch.cat([a, b[:, :1]], 1).transpose(0, 1).tanh()
    return (
        memory.as_strided((a.shape[1], 2, *memory.shape[1:]), (memory.stride(0), *memory.stride()))
        .prod(1)
        .transpose(0, 1)
    )


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].square()  # not the derivative, so tracing through it would show


def _rotated(q, k, v):
    angles = torch.arange(q.shape[1], dtype=q.dtype, device=q.device)[:, None, None]
    q, k = ((x * angles.cos() + x.roll(1, -1) * angles.sin()).flatten(2) for x in map(_heads, (q, k)))
    return _attend(q, k, v)


def _folded_heads(q, k, v):
    rows, tokens, width = q.shape
    q, k, v = (_heads(x).transpose(1, 2).reshape(-1, tokens, HEAD) for x in (q, k, v))
    hidden = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device).triu(1)
    mixed = torch.bmm(torch.bmm(q, k.mT).masked_fill(hidden, -torch.inf).softmax(-1), v)
    return mixed.view(rows, -1, tokens, HEAD).permute(0, 2, 1, 3).reshape(rows, tokens, width)


def _one_kv_head(q, k, v):
    k, v = (x[..., :HEAD].repeat(1, 1, q.shape[-1] // HEAD) for x in (k, v))
    return _attend(q, k, v)


ATTENTIONS = [_attend, _written_out, _rotated, _folded_heads, _one_kv_head, _in_a_window, _by_documents]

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
    lambda a, b, c: torch.where(b > 0, a, c),
    lambda a, b, c: a * (b.var(-1, keepdim=True) + 1).rsqrt(),
    lambda a, b, c: F.normalize(a + 1, dim=-1, eps=0.1) + b.cumsum(1) / 4,
    lambda a, b, c: a - b.logsumexp(-1, keepdim=True) + c.flip(-1),
    lambda a, b, c: torch.stack([a, b], -1).flatten(2)[..., 1::2] + F.pad(c, (0, 0, 1, -1)),
    lambda a, b, c: a.gather(1, torch.zeros_like(a, dtype=torch.long)) + b[:, [0]] + c.sum((1, 2), keepdim=True) / 50,
    lambda a, b, c: (a @ b.mT / a.shape[-1]).tanh() @ c,
    lambda a, b, c: _Cube.apply(a.sin()),
    lambda a, b, c: F.relu(a + 0.1, inplace=True).clamp(max=2),
    _in_place,
    _through_a_view,
    _without_gradient,
    _by_strides,
]


class Step(nn.Module):
    """One random step from values of `width` to one of `self.width`."""

    #: With one, fused attention writes its causal mask out.
    scores_scale = None
    #: How it mixes the tokens of a padded batch.
    padding_form = 0

    def __init__(self, rng, width, stream, linears):
        super().__init__()
        out, self.width = rng.choice([stream, stream, *WIDTHS]), width
        kinds = ["linear"] * 4 + ["mix"] * 6 + ["adapter", "checkpoint", "norm", "norm", "scale", "mlp", "mlp", "fused"]
        kinds += ["raw", "convolution", "prelu", "parallel", "experts", "normed weight", "positions", "written"]
        kinds += ["routed", "routed", "batched"]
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
        elif self.kind == "raw":
            self.matrix, self.width = nn.Parameter(torch.randn(width, out + 2) / 4), out
        elif self.kind == "convolution":
            groups = rng.choice([each for each in (1, 2, 3, width) if width % each == 0])
            norms = [nn.Identity(), nn.BatchNorm1d(width, 1e-2), nn.GroupNorm(groups, width, 1e-2)]
            self.inner = nn.Sequential(nn.Conv1d(width, width, 3, padding=1, groups=groups), rng.choice(norms))
        elif self.kind == "prelu":
            self.inner = nn.PReLU(rng.choice([1, width]))
        elif self.kind == "parallel":
            self.inner = nn.ModuleList(
                nn.Sequential(nn.Linear(width, size), nn.Tanh(), nn.Linear(size, width)) for size in (out, 9)
            )
        elif self.kind == "experts":
            self.router, self.matrix = nn.Linear(width, 3), nn.Parameter(torch.randn(3, width, width) / 4)
        elif self.kind == "batched":
            self.router, self.bias = nn.Linear(width, 3), nn.Parameter(torch.zeros(3, 1, out))
            self.stacks = nn.ParameterList(torch.randn(3, *size) / 4 for size in ((width, out), (out, width)))
        elif self.kind == "routed":
            self.inner = plain.Experts(width, out, rng)
        elif self.kind == "normed weight":
            self.inner, self.width = nn.utils.parametrizations.weight_norm(nn.Linear(width, out)), out
        elif self.kind == "written":
            self.inner, self.width = nn.Linear(width, out), out
        elif self.kind == "positions":
            self.inner = nn.Embedding(8, width)
        self.mix, self.dropout = rng.choice(ATTENTIONS if self.kind == "attention" else MIXES), 0.0

    def dropped(self, x):
        return F.dropout(x, self.dropout) if self.dropout else x

    def _padded_attention(self, a, keep):
        q, k, v = _heads(self.qkv(a)).transpose(1, 2).split([2 * self.groups, self.groups, self.groups], 1)
        k, v = (each.repeat_interleave(2, 1) for each in (k, v))
        places, keys = torch.arange(a.shape[1], device=a.device), keep[:, None, None]
        behind = places[:, None] - places
        mask = keys & [behind >= 0, (behind >= 0) & (behind < 3), behind >= -1, behind > -99][self.padding_form % 4]
        if self.padding_form < 4:
            return F.scaled_dot_product_attention(q, k, v, mask, self.dropout)
        return self.dropped((q @ k.mT).masked_fill(~mask, -1e30).softmax(-1)) @ v

    def forward(self, a, b, c, keep=None):
        a = self.dropped(a)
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
            return b + self.down(self.dropped(F.silu(self.gate(a))) * self.up(a))
        if self.kind == "fused" and keep is not None:
            return b + self.out(self._padded_attention(a, keep).transpose(1, 2).flatten(2))
        if self.kind == "fused":
            q, k, v = _heads(self.qkv(a)).transpose(1, 2).split([2 * self.groups, self.groups, self.groups], 1)
            mask = None if self.scores_scale is None else a.new_ones(a.shape[1], a.shape[1], dtype=torch.bool).tril()
            options = {"is_causal": mask is None, "scale": self.scores_scale, "enable_gqa": True}
            mixed = F.scaled_dot_product_attention(q, k, v, mask, self.dropout, **options)
            return b + self.out(mixed.transpose(1, 2).flatten(2))
        if self.kind == "halves":
            return a.chunk(2, -1)[0] * a.chunk(2, -1)[1].tanh()
        if self.kind == "raw":
            return a @ self.matrix[:, 1:-1]
        if self.kind == "convolution" and keep is not None and self.padding_form % 2:
            return self.inner[0](F.pad(a.mT, (self.padding_form // 2, 0)))[..., : a.shape[1]].mT
        if self.kind == "convolution":
            return self.inner(a.mT).mT
        if self.kind == "prelu":
            return self.inner(a.flatten(0, 1)).view_as(a)
        if self.kind == "parallel":
            return b + self.inner[0](a) * 0.5 - self.inner[1](a)
        if self.kind == "experts":
            return torch.einsum("bte,btf,efg->btg", self.router(a).softmax(-1), b, self.matrix)
        if self.kind == "batched":
            hidden = (a.flatten(0, 1).expand(3, -1, -1).bmm(self.stacks[0]) + self.bias).tanh()
            shares = self.router(a).softmax(-1).flatten(0, 1).T[..., None]
            return b + (hidden @ self.stacks[1] * shares).sum(0).view_as(a)
        if self.kind == "routed":
            return b + self.inner(a)
        if self.kind == "normed weight":
            return self.inner(a)
        if self.kind == "written":  # twice is as once, so it may be recomputed
            self.inner.weight.data.clamp_(-0.2, 0.2)
            return self.inner(a)
        if self.kind == "positions":
            return a + self.inner(torch.arange(a.shape[1], device=a.device))
        return self.mix(a, b, c)


class _Block(nn.Module):
    def __init__(self, seed, stream):
        super().__init__()
        self.step = Step(random.Random(f"twin {seed}"), stream, stream, [])
        self.back = nn.Linear(self.step.width, stream)

    def forward(self, x):
        return x + self.back(self.step(x, x.tanh(), x.cos())).tanh()


class TextModel(nn.Module):
    """A `table` and a `head` around `hidden`, which also gives a value from inside. It returns that, and the logits."""

    cap, smoothing, picks_rows = None, 0.0, False
    #: Whether the loss is a sum that the model divides by its count of labels, as under transformers' Trainer.
    divides = False
    #: Whether the id 0 is padding, which `hidden` is told of.
    is_padded = False

    def forward(self, x, y=None):
        hidden, value = self.hidden(self.table(x), *[x != 0] * self.is_padded)
        logits = self.head(hidden)
        logits = logits if self.cap is None else (logits / self.cap).tanh() * self.cap
        return None if y is None else self.loss(logits, y), logits, value

    def loss(self, logits, y):
        if self.divides:
            options = {"reduction": "sum", "label_smoothing": self.smoothing}
            return F.cross_entropy(logits.flatten(0, 1), y.flatten(), self.classes, **options) / (y >= 0).sum()
        if self.picks_rows:
            return F.cross_entropy(logits[y >= 0], y[y >= 0], self.classes, label_smoothing=self.smoothing)
        return F.cross_entropy(logits.flatten(0, 1), y.flatten(), self.classes, label_smoothing=self.smoothing)


class RandomModel(TextModel):
    def __init__(self, seed, breaks_at=None):
        super().__init__()
        rng = random.Random(seed)
        stream, self.words = rng.choice([6, 12]), rng.choice([13, 31])
        self.table = nn.Embedding(self.words, stream, rng.choice([None, 0, self.words - 2]))
        self.steps, self.sources = nn.ModuleList(), []
        self.cap, self.smoothing = rng.choice([None, None, 3.0]), rng.choice([0.0, 0.0, 0.1])
        self.register_buffer("classes", rng.choice([None, None, torch.linspace(0.5, 2, self.words)]))
        #: The step before which the graph breaks.
        self.breaks_at = breaks_at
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
        share = rng.choice([0, 0, 0.7])
        self.checkpointed = [rng.random() < share for _ in self.steps]
        #: Equal blocks, of which Dynamo traces one and the passes see four. One may be frozen.
        self.blocks = nn.ModuleList(_Block(seed, stream) for _ in range(rng.choice([0, 0, 0, 6])))
        if self.blocks and rng.random() < 0.3:
            rng.choice(self.blocks).requires_grad_(False)
        self.picks_rows = rng.random() < 0.2
        for step in self.steps:
            step.scores_scale = rng.choice([None, None, 0.0, -0.5])
        for step in self.steps:
            step.padding_form = rng.choice([0, 0, 0, 1, 2, 3, 4, 4, 5, 6, 7])

    def hidden(self, x, keep=None):
        values = [x]
        for index, (step, (a, b, c)) in enumerate(zip(self.steps, self.sources, strict=True)):
            if index == self.breaks_at:
                torch._dynamo.graph_break()
            inputs = values[a], values[b], values[c], keep
            values.append(checkpoint(step, *inputs, use_reentrant=False) if self.checkpointed[index] else step(*inputs))
        hidden = self.out(values[-1])
        for block in self.blocks:
            hidden = block(hidden)
        return hidden, None if self.returned is None else values[self.returned]
