"""Every op rule by itself against the dense op, with generated shapes and cuts."""

import numpy as np
import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
from custom_ops import known
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import assert_close
from strategies import random_cut
from torch._subclasses import FakeTensorMode

from tpcompile.capture.recorder import Recorder, stand_in
from tpcompile.distributed.axes import Axes
from tpcompile.distributed.collectives import take
from tpcompile.distributed.layout import Split
from tpcompile.distributed.mesh import axes_of
from tpcompile.passes import pipeline
from tpcompile.passes.ir.facts import Input, shape
from tpcompile.passes.ir.graph import aten, fallbacks, op_name
from tpcompile.passes.ir.module import as_module
from tpcompile.passes.ir.setting import Setting
from tpcompile.passes.rules import table
from tpcompile.runtime.call.model import runtime_of
from tpcompile.tensors import split


def _write(x):
    y = x * 1
    y.transpose(0, 1)[1:3].mul_(2)
    y[:, 0] = x[:, 1]
    return y


def _grouped(stack, rows):
    """The first expert gets no row, and the last rows get no expert."""
    return torch.ops.transformers.grouped_mm_fallback(rows, stack, torch.arange(len(stack)).clamp(max=2))


def _whole(name):
    return "abc", lambda x: getattr(x, name)(1), "ac"


#: name: (the operands' dimensions, function, the first operand's dimensions that may be cut without a gather)
CASES = {
    "add": ("abc,bc", torch.add, "abc"),
    "where": ("abc,ac", lambda x, y: torch.where(x > 0, x, y[:, None]).masked_fill(x > 1, 2), "abc"),
    "activations": (
        "abc",
        lambda x: (
            sum(
                f(x)
                for f in (
                    F.selu,
                    F.celu,
                    F.elu,
                    F.hardswish,
                    F.hardsigmoid,
                    F.hardtanh,
                    F.hardshrink,
                    F.softshrink,
                    F.softplus,
                    F.leaky_relu,
                    F.relu6,
                    F.mish,
                    F.silu,
                    F.gelu,
                    F.logsigmoid,
                    torch.square,
                    torch.special.expit,
                    torch.special.erf,
                    torch.special.ndtr,
                )
            )
            + F.threshold(x, 0.1, 2)
        ),
        "abc",
    ),
    "logic": (
        "abc",
        lambda x: x * (((x > 0) & (x < 1)) | (x.isfinite() ^ x.isclose(x * x))) + (1 - x) ** 2 + x.detach() // 1,
        "abc",
    ),
    "like": (
        "abc",
        lambda x: (
            x.float() + torch.zeros_like(x) + torch.ones_like(x) + torch.full_like(x, 2) + torch.empty_like(x).fill_(1)
        ),
        "abc",
    ),
    "arithmetic": ("abc,c", lambda x, y: -x / (2 + y.clamp(-1, 1)) * x.remainder(3), "abc"),
    "prelu": ("abc,b", F.prelu, "abc"),
    "expand": ("abc", lambda x: x.unsqueeze(1).expand(-1, 2, -1, -1), "abc"),
    "merge": ("abc", lambda x: x.flatten(0, 1) * 2, "abc"),
    "merge-and-meet": ("abc,abc", lambda x, y: (x.flatten() * y.flatten()).view_as(x)[None].squeeze(0), "abc"),
    "regroup": ("abc", lambda x: x.reshape(x.shape[1], x.shape[0], -1), "c"),
    "permute": ("abc", lambda x: x.permute(2, 0, 1).transpose(0, 1), "abc"),
    "slice": ("abc", lambda x: x[:, 1::2] + x[:, -1:], "ac"),
    "split": ("abc", lambda x: torch.stack(x.unbind(1)[:2]) + x.split([1, x.shape[1] - 1], 1)[0][:, 0], "ac"),
    "cat": ("abc,adc", lambda x, y: torch.cat([x, y, x], 1), "abc"),
    "write": ("abc", _write, "ac"),
    "softmax": (
        "abc",
        lambda x: (
            x.softmax(1)
            + x.log_softmax(1)
            + aten._softmax(x, 1, False)
            + aten._log_softmax(x, 1, False)
            + aten._safe_softmax(x, 1)
        ),
        "ac",
    ),
    **{
        name: _whole(name)
        for name in [
            "cumsum",
            "cumprod",
            "logcumsumexp",
            "argsort",
            "amax",
            "amin",
            "argmax",
            "argmin",
            "logsumexp",
            "prod",
        ]
    },
    "truth": ("abc", lambda x: (x > 0).any(1) ^ (x > 0).all(1), "ac"),
    "order": ("abc", lambda x: x.sort(1)[0][:, :2] + x.topk(2, 1)[0] + x.max(1, True)[0] + x.min(1, True)[1], "ac"),
    "max-of-two": ("abc,c", torch.max, "abc"),
    "flip-and-roll": ("abc", lambda x: x.flip(1) + x.roll(1, 1), "ac"),
    "triangles": ("abc", lambda x: x.tril() + 2 * x.triu(1), "a"),
    "pad": ("abc", lambda x: F.pad(x, (0, 0, 1, 2)) + aten.constant_pad_nd(x, (0, 0, 2, 1), 1.0), "ac"),
    "repeat": ("abc", lambda x: x.repeat(2, 1, 3, 1), "ac"),
    "repeat-interleave": ("abc", lambda x: x.repeat_interleave(2, 1), "abc"),
    "complex": ("abc", lambda x: torch.view_as_real(torch.view_as_complex(torch.stack([x, x.cos()], -1)) * 1j), "abc"),
    "polar": ("abc,abc", lambda x, y: torch.view_as_real(torch.polar(x.exp(), y)), "abc"),
    "index": ("abc", lambda x: x[:, torch.tensor([2, 0])] + x.index_select(1, torch.tensor([1, 1])) + x[:, [-1]], "ac"),
    "scatter": ("abc,abc", lambda x, y: x.scatter(1, y.argsort(1), y).scatter(1, y.argsort(1)[:, :1], 2.0), "ac"),
    "gather": ("abc,abc", lambda x, y: x.gather(1, y.argsort(1)), "ac"),
    "placed": (
        "abc,abc",
        lambda x, y: x.index_copy(1, y[0, :, 0].argsort(), y).index_add(1, y[1, :, 0].argsort(), y),
        "ac",
    ),
    "placed-anywhere": (
        "abc,abc",
        lambda x, y: x.scatter_add(1, y.argsort(1), y).index_put((y[:, 0, 0].argsort(),), y),
        "",
    ),
    "placed-at": ("abc,abc", lambda x, y: aten.index_put(x, [None, torch.arange(x.shape[1]).flip(0)], y), "ac"),
    "grouped": ("abc,db", _grouped, "bc"),
    "sum": ("abc", lambda x: x.sum((0, 1, 2)) + x.sum(), "abc"),
    "mean": ("abc", lambda x: x.mean(1, keepdim=True) + x.mean(), "abc"),
    "spread": ("abc", lambda x: x.var(1) + x.std(1, unbiased=False) + x.var(1, correction=2), "abc"),
    "spread-and-mean": ("abc", lambda x: sum(torch.var_mean(x, 1)) + sum(torch.std_mean(x, 1)), "ac"),
    "two-norm": ("abc", lambda x: x.norm(dim=1) + torch.linalg.norm(x, dim=1) + aten.norm(x, 2, [1]), "abc"),
    "one-norm": ("abc", lambda x: x.norm(1, dim=1), "ac"),
    "layer-norm": ("abc,bc,bc", lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-2), "abc"),
    "rms-norm": ("abc,c", lambda x, w: F.rms_norm(x, w.shape, w), "abc"),
    "linear": ("abc,dc,d", F.linear, "abc"),
    "linear-weight": ("dc,abc,d", lambda w, x, b: F.linear(x, w, b), "dc"),
    "addmm": ("cd,ac,d", lambda w, x, b: torch.addmm(b, x, w) + torch.addmm(b, x, w, beta=2, alpha=3), "cd"),
    "matmul": ("abc,acd,c", lambda x, y, v: x @ y + x.bmm(y) + (x @ v)[..., None], "abc"),
    "vectors": ("bc,c", lambda x, v: x.mv(v) + x.mm(v[:, None])[:, 0] + x.sum(0).dot(v), "bc"),
    "einsum": (
        "abc,dca",
        lambda x, y: torch.einsum("a...c,dca->da...", x, y) + torch.einsum("abc,dca", x, y).T[:, None],
        "abc",
    ),
    "keyword-value": ("abc,abc,abc", lambda x, y, z: torch.addcmul(x, y, z, value=0.5), "abc"),
    "convolution": ("abc,dbe,d", lambda x, w, b: F.conv1d(x, w, b, padding=3), "ab"),
    "convolution-depthwise": (
        "abc,b",
        lambda x, b: F.conv1d(x, b[:, None, None].expand(-1, 1, 2), b, groups=len(b)),
        "ab",
    ),
    "convolution-grouped": (
        "abcd,bec",
        lambda x, w: F.conv1d(x.flatten(1, 2), w.flatten(0, 1)[..., None], groups=len(w)),
        "a",
    ),
    "batch-norm": ("abc,b,b", lambda x, w, b: F.batch_norm(x, b.detach(), w.detach().exp(), w, b), "b"),
    "group-norm": ("abc,b", lambda x, w: F.group_norm(x, 1, w), "abc"),
    "im2col": ("abcd", lambda x: F.unfold(x, (2, 3), (2, 1), (1, 2), (1, 2)), "ab"),
    "upsample": (
        "abcd",
        lambda x: (
            sum(
                F.interpolate(x if mode.startswith("bi") else x[..., 0], 5, mode=mode).flatten(2).sum(-1)
                for mode in ("nearest", "linear", "bilinear", "bicubic")
            )
            + F.interpolate(x, 5).sum((2, 3))
        ),
        "ab",
    ),
    "masked-scatter": ("abc,abc", lambda x, y: x.masked_scatter(y > 0, y), ""),
    "pool": (
        "abc",
        lambda x: sum(pool(x, 1).sum(-1) for pool in (F.avg_pool1d, F.max_pool1d, F.adaptive_avg_pool1d)),
        "ab",
    ),
    "pool-2d": ("abcd", lambda x: F.avg_pool2d(x, 2) + F.max_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 1), "ab"),
    "unfold": ("abc", lambda x: x.unfold(1, 2, 1), "ac"),
    "solve": ("abc", lambda x: torch.linalg.solve_triangular(x @ x.mT / 9, x, upper=False, unitriangular=True), "a"),
    "convolution-weight": ("dbe,abc,d", lambda w, x, b: F.conv1d(x, w, b, padding=3), "db"),
    "attention": ("abcd,abed,abed,bce", F.scaled_dot_product_attention, "ab"),
    "embedding": ("ab", lambda table: F.embedding(torch.tensor([[0, 2, 1]]), table, padding_idx=2), "b"),
    "cat-after-empty": ("abc", lambda x: torch.cat([x.new_empty(0), x.float()], 1), "abc"),
    "glu": ("abc", lambda x: F.glu(torch.cat([x, x.sin()], 1), 1), "abc"),
    "loss": ("abc", lambda x: F.cross_entropy(x, x.detach().cos().softmax(1), label_smoothing=0.1), ""),
}
#: Random ops have no dense value to compare with, and `test_randomness` covers their rule, the pointwise one.
#: `select` is kept only with a symbolic index, `copy` is never recorded, and `test_loss_pass` covers the fused head.
ELSEWHERE = {
    "dropout",
    "native_dropout",
    "rand_like",
    "randn_like",
    "bernoulli",
    "select",
    "copy",
    "head_loss",
    "head_scores",
}
#: `test_quantized` splits these.
ELSEWHERE |= {"dequantize", "quantized_product"}
#: These are made after the work is split. `test_float8` runs a block with them in tiles.
ELSEWHERE |= {"float8_factor", "to_float8", "float8_linear", "float8_block_linear", "float8_grouped"}
#: Only split outputs meet these, and `test_outside_loss` sees that they gather nothing.
ELSEWHERE |= {"view", "_unsafe_view", "alias", "slice_backward", "select_backward"}
#: Capture puts these in, for a chosen attention kernel and a custom op, and `test_meaning` sees that both stay split.
ELSEWHERE |= {"scaled_dot_product_attention", "contiguous"}
#: A pass puts this in, and `test_attention_masks` sees that it is split.
ELSEWHERE |= {"sparse_attention"}


def dense_graph(function, tensors, inputs):
    recorder, stand_ins = Recorder(), [stand_in(tensor) for tensor in tensors]
    for traced, given_as in zip(stand_ins, inputs, strict=True):
        recorder.add_input(stand_in(traced).requires_grad_(), given_as, traced)
    with recorder.recording():
        results = [function(*stand_ins)]
    return recorder.finish(results)


def _check(mesh, name, seed, in_graph):
    signature, function, free = CASES[name]
    random, axes = np.random.default_rng(seed), axes_of(mesh)
    sizes, terms = dict(zip("abcde", random.integers(3, 7, 5).tolist(), strict=True)), signature.split(",")
    torch.manual_seed(seed)
    for dim, letter in enumerate(terms[0]):
        tensors = [
            torch.randn([sizes[each] for each in term], dtype=torch.float64, requires_grad=True) for term in terms
        ]
        shared, splits = random.random() < 0.4, [None] * len(terms)
        splits[0] = Split(random_cut(random, dim, sizes[letter], axes.tp.size, shared), axes.tp, not in_graph)
        clashes = len(terms) > 1 and random.random() < 0.3
        if clashes:
            other = int(random.integers(len(terms[1])))
            splits[1] = Split(random_cut(random, other, sizes[terms[1][other]], axes.tp.size, shared), axes.tp)
        setting = Setting(axes, torch.device("cpu"))
        gathered, program = [], lambda *values: [function(*values)]
        if in_graph:
            with FakeTensorMode():
                graph = dense_graph(function, tensors, [Input("x", split=each) for each in splits])
                graph = pipeline.run([*pipeline.PREPARE, *pipeline.REWRITE], graph, setting)
                gathered, program = fallbacks(graph), as_module(graph)
        given_as = [
            t
            if at is None
            else split.SplitTensor(take(t.detach(), at.cut.dim, at.cut.ranges[axes.tp.rank]), at).requires_grad_()
            for t, at in zip(tensors, splits, strict=True)
        ]
        (actual,), expected = program(*given_as), function(*tensors)
        what = f"{name}, cut by {splits}"
        assert_close(
            actual.detach(), expected.detach(), what, 1e-10, scale=1 + expected.abs().max().item()
        ) if expected.is_floating_point() else None
        assert expected.is_floating_point() or torch.equal(actual, expected), what
        if expected.requires_grad:
            upstream = torch.randn_like(expected)
            ours, theirs = (
                torch.autograd.grad(y, x, upstream, allow_unused=True)
                for y, x in ((actual, given_as), (expected, tensors))
            )
            for mine, dense, at in zip(ours, theirs, splits, strict=True):
                assert (mine is None) == (dense is None), what
                if dense is not None and isinstance(mine, split.SplitTensor):  # each rank's own part, shared or not
                    mine, dense = mine.local, take(dense, at.cut.dim, at.cut.ranges[axes.tp.rank])
                if dense is not None:
                    assert_close(
                        mine, dense, what, 1e-6 if name == "like" else 1e-10, scale=1 + dense.abs().max().item()
                    )
        # A shared input channel goes to its first holder, which may leave another with none.
        may_be_empty = shared and name.startswith("convolution") and letter == "b"
        if letter in free and not clashes and not may_be_empty:
            assert not gathered, what


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=3)
@given(seed=st.integers(0, 10**6))
def test_rule(ranks, name, seed):
    ranks.run(_check, parity.TP3 if seed % 2 else parity.TP2, name, seed, in_graph=True)


def test_convolution_where_a_rank_has_no_channel(ranks):
    """With this seed the operands' cuts share none on one rank. torch would give it an empty result."""
    ranks.run(_check, parity.TP3, "convolution-weight", 4431, in_graph=True)


def _on_outputs(mesh):
    for seed, name in enumerate(CASES):
        _check(mesh, name, seed, in_graph=False)


def test_every_case_on_split_logits_outside_a_graph(ranks):
    ranks.run(_on_outputs, parity.TP3)


def _taught_once(mesh):
    def forward(m, x):
        """The op meets a split of the features, then of the tokens, and then the logits that the user holds."""
        h = m.down(known(m.up(m.table(x)), m.inner))
        return m.head(m.norm(known(h, m.outer)))

    def build():
        scales = {"inner": plain.weight(plain.HIDDEN), "outer": plain.weight(plain.WIDTH)}
        sizes = {"up": (plain.WIDTH, plain.HIDDEN), "down": (plain.HIDDEN, plain.WIDTH), "head": (plain.WIDTH, 131)}
        linears = {name: torch.nn.Linear(*each) for name, each in sizes.items()}
        table, norm = torch.nn.Embedding(131, plain.WIDTH), torch.nn.LayerNorm(plain.WIDTH)
        return plain.Function(forward, table=table, norm=norm, **linears, **scales)

    def loss_of(model, batch):
        return F.cross_entropy(known(model(batch["x"]), torch.linspace(1, 2, 131)).flatten(0, 1), batch["y"].flatten())

    dense, model = parity.pair(build, mesh, sequence_parallel=True)
    step = parity.compare_step(mesh, dense, model, plain.text_batch(), loss_of=loss_of)
    [graph] = (history.rewritten for history in runtime_of(model).last_graphs)
    rows = parity.ROWS * parity.TOKENS
    assert [shape(node) for node in graph.nodes if op_name(node) == "known"] == [
        (parity.ROWS, parity.TOKENS, plain.HIDDEN // 2),
        (1, rows // 2, plain.WIDTH),
    ]
    assert step.forward.collectives[-2:] == [("all_gather", rows // 2 * plain.WIDTH), ("all_gather", 6 * rows)]


def test_one_registered_rule_serves_features_tokens_and_outputs(ranks):
    ranks.run(_taught_once, parity.TP2)


def test_every_rule_has_a_case():
    seen = set()
    for signature, function, _ in CASES.values():
        tensors = [torch.empty([4] * len(term), dtype=torch.float64) for term in signature.split(",")]
        with FakeTensorMode():
            graph = dense_graph(function, tensors, [Input("x")] * len(tensors))
            graph = pipeline.run(pipeline.PREPARE, graph, Setting(Axes(), torch.device("cpu")))
        seen |= {getattr(node.target, "overloadpacket", None) for node in graph.nodes}
    names = {getattr(op, "overloadpacket", op) for op in table._table}
    assert {op.__name__ for op in names - seen if not str(op).startswith("tests.")} == ELSEWHERE
