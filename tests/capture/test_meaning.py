"""Capture and the rewrite keep what an op means: its memory, its errors, its kernel and its checkpoint's policy."""

import functools
import warnings

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from custom_ops import unknown
from parity import BOTH, DP2, TP2, assert_close, compare_step, measure, mesh_id, own_rows, pair
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tpcompile


def _windows(h):
    return h.as_strided((len(h) - 1, 2, *h.shape[1:]), (h.stride(0), *h.stride()))


def _written_before(m, h):
    h = h.transpose(0, 1) * 2
    h /= 3
    return _windows(h).prod(1).transpose(0, 1)


def _written_through(m, h):
    h = h.transpose(0, 1).sin()
    h.as_strided((3,), (h.stride(0) + 1,)).mul_(5)
    return h.transpose(0, 1)


def _written_after(m, h):
    h = h.transpose(0, 1).softmax(-1).transpose(0, 1).transpose(0, 1) + 1
    windows = _windows(h)
    h.mul_(2)
    return windows.sum(1).transpose(0, 1)


STRIDED = {
    "transposed": lambda m, h: _windows(h.transpose(0, 1).tanh()).prod(1).transpose(0, 1),
    "slice": lambda m, h: _windows(h.tanh()[:, 2:].transpose(0, 1)).prod(1).transpose(0, 1),
    "offset": lambda m, h: h + h.tanh()[:, 1:].as_strided((plain.HIDDEN,), (2,), 7),
    "beyond-a-slice": lambda m, h: h[..., :9].as_strided(h.shape, h.stride()).tanh() + h,
    "weight": lambda m, h: h * m.scale.as_strided((plain.HIDDEN,), (2,), 1),
    "scatter": lambda m, h: torch.as_strided_scatter(h.mT.contiguous().tanh(), m.scale[:4], (4,), (3,), 2).mT,
    "written-before": _written_before,
    "written-through": _written_through,
    "written-after": _written_after,
}


def _around(function):
    return plain.mlp(plain.Function(function, scale=plain.weight(2 * plain.HIDDEN)))


def _check_strided(mesh, function, backend, name=""):
    torch.compiler.reset()
    dense, model = pair(functools.partial(_around, function), mesh, strict=False, backend=backend)
    x = own_rows({"x": plain.batch(rows=2)["x"].repeat(mesh["dp"].size(), 1, 1)}, mesh)["x"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        outputs = [each(x) for each in (model, dense)]
    assert not any("runs as it is" in str(each.message) for each in caught), name
    assert_close(*(output.detach() for output in outputs), name)
    for output in outputs:
        output.square().mean().backward()
    parity.assert_same_gradients(model, dense)
    assert model[0].weight.shard.layout.cut is not None, name


def _strided(mesh, names, backend):
    for name in names:
        _check_strided(mesh, STRIDED[name], backend, name)


@pytest.mark.parametrize(
    ("shape", "names", "backend"),
    [
        (BOTH, list(STRIDED), "eager"),
        pytest.param(TP2, ["slice", "written-through"], "inductor", marks=pytest.mark.wide),
    ],
    ids=["eager", "inductor"],
)
def test_ops_that_read_strides_see_the_dense_memory(ranks, shape, names, backend):
    ranks.run(_strided, shape, names, backend)


def _behind_a_break(reader, mixed):
    def function(m, h):
        h = h.tanh().transpose(0, 1)
        h = unknown(h, m.scale[: plain.HIDDEN]) if mixed else h.sin()
        torch._dynamo.graph_break()
        return reader(h).transpose(0, 1)

    return function


@pytest.mark.parametrize("mixed", [False, True], ids=["split", "gathered"])
def test_strides_survive_a_graph_break(ranks, mixed):
    ranks.run(_strided_behind_a_break, TP2, mixed)


def _strided_behind_a_break(mesh, mixed):
    def as_stored(h):
        return h.as_strided((h.numel(),), (1,)).view(h.shape)

    for reader in as_stored, torch.compiler.disable(lambda h: as_stored(h.clone())):
        _check_strided(mesh, _behind_a_break(reader, mixed), "eager")


@torch.library.custom_op("tests::flat_sum", mutates_args=())
def _flat_sum(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """As a kernel does that takes pointers."""
    return (x.as_strided((x.numel(),), (1,)) + y.as_strided((x.numel(),), (1,))).view(x.shape)


_flat_sum.register_fake(lambda x, y: x.new_empty(x.shape))
_flat_sum.register_autograd(lambda ctx, grad: (grad, grad))
tpcompile.register_rule(_flat_sum, "...,...->...")


def _contiguous_for_a_kernel(mesh):
    def forward(m, x):  # a rank takes a slice of the replicated operand, and thin linears that read one input join
        split = _flat_sum(m.up(x), x.repeat(1, 1, plain.HIDDEN)[..., : plain.HIDDEN].cumsum(-1))
        return m.down(split) * _flat_sum(m.a(x), m.b(x))

    def build():
        thin = {name: nn.Linear(plain.WIDTH, 1, bias=False) for name in "ab"}
        wide = {"up": nn.Linear(plain.WIDTH, plain.HIDDEN), "down": nn.Linear(plain.HIDDEN, plain.WIDTH)}
        return plain.WithLoss(plain.Function(forward, **thin, **wide))

    with parity.outlined():
        assert compare_step(mesh, *pair(build, mesh, backend="inductor"), plain.batch()).work_share < 0.6


def test_custom_op_gets_contiguous_operands_where_the_dense_ones_are(ranks):
    ranks.run(_contiguous_for_a_kernel, TP2)


def _results_that_view_a_weight(mesh):
    """No schema says that these alias. A gathered weight's memory is freed when its block ends."""

    def forward(m, x):
        return torch.einsum("ab->ba", m.a), *torch.broadcast_tensors(m.a, m.b), *m.a.unsafe_chunk(2)

    dense, model = pair(lambda: plain.Function(forward, a=plain.weight(4, 6), b=plain.weight(6)), mesh)
    results = model(torch.ones(1))
    assert all(each.untyped_storage().nbytes() for each in results)
    for ours, theirs in zip(results, dense(None), strict=True):
        assert_close(ours.detach(), theirs.detach())


def test_results_that_view_a_weight_outlive_its_block(ranks):
    ranks.run(_results_that_view_a_weight, DP2)


def _out_of_range(mesh):
    for index in [11], [-12], 11:
        torch.compiler.reset()
        _, model = pair(lambda: plain.Function(lambda m, x: m.mlp(x)[:, index], mlp=plain.gated()), mesh)  # noqa: B023
        with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
            model(plain.batch()["x"])


def test_index_out_of_range_raises(ranks):
    ranks.run(_out_of_range, TP2)


def _max_norm(mesh):
    def build():
        model = plain.LanguageModel()
        model.tokens.max_norm = 1.0
        return model

    dense, model = pair(build, mesh, strict=False)
    with pytest.warns(tpcompile.FallbackWarning, match="writes to tokens.weight"):
        parity.compare_training(mesh, dense, model, [plain.text_batch(seed) for seed in range(2)])
    whole = torch.compile(build(), backend="tpcompile_eager", options={"mesh": mesh})
    with pytest.raises(Exception, match=r"writes into .*tokens.weight from the batch"):
        whole(**own_rows(plain.text_batch(), mesh))


@pytest.mark.parametrize("shape", [DP2, pytest.param(BOTH, marks=pytest.mark.wide)], ids=mesh_id)
def test_max_norm_reaches_the_rows_of_the_joined_batch(ranks, shape):
    ranks.run(_max_norm, shape)


def _writes_from_the_batch(mesh):
    def build(value):
        def forward(m, x):
            with torch.no_grad():
                m.shift.copy_(value(x))
            return x + m.shift

        return plain.Function(forward, shift=plain.weight(plain.WIDTH))

    x = own_rows(plain.batch(), mesh)["x"]
    dense, model = pair(lambda: build(lambda x: x.mean((0, 1))), mesh)
    with pytest.raises(ValueError, match=r"different values into shift .* each rank's batch"):
        model(x)
    assert torch.equal(model.shift.full_tensor(), dense.shift) and torch.is_grad_enabled()
    _, model = pair(lambda: build(lambda x: torch.randn(plain.WIDTH)), mesh)
    with pytest.warns(tpcompile.FallbackWarning), pytest.warns(UserWarning, match="right for noise"):
        model(x)


def test_forward_that_writes_each_ranks_batch_into_a_weight_is_refused(ranks):
    ranks.run(_writes_from_the_batch, DP2)


def _chosen_kernel(mesh, backend):
    def attend(m, x):
        q, k, v = (t.unflatten(-1, (4, -1)).transpose(1, 2) for t in m.qkv(x).chunk(3, -1))
        with sdpa_kernel(SDPBackend.MATH):
            first = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return m.out(F.scaled_dot_product_attention(first, k, v).transpose(1, 2).flatten(2))

    def build():
        parts = {"qkv": nn.Linear(plain.WIDTH, 3 * plain.WIDTH), "out": nn.Linear(plain.WIDTH, plain.WIDTH)}
        return plain.WithLoss(plain.Function(attend, **parts))

    dense, model = pair(build, mesh, backend=backend)
    step = compare_step(mesh, dense, model, plain.batch())
    with torch.profiler.profile() as profile:
        model(**plain.batch())
    assert sum(event.name == "aten::_scaled_dot_product_flash_attention_for_cpu" for event in profile.events()) == 1
    assert step.forward.counts == {"all_reduce": 1} and torch.backends.cuda.flash_sdp_enabled()


def test_sdpa_kernel_is_obeyed_and_attention_stays_split(ranks):
    ranks.run(_chosen_kernel, TP2, "eager")


def _policy(context, op, *args, **kwargs):
    products = (torch.ops.aten.addmm.default, torch.ops.aten.mm.default)
    return CheckpointPolicy.MUST_SAVE if op in products else CheckpointPolicy.PREFER_RECOMPUTE


def _selective(mesh, backend):
    flops = {}
    for name, options in (
        ("full", {}),
        ("selective", {"context_fn": functools.partial(create_selective_checkpoint_contexts, _policy)}),
    ):

        def forward(m, x, options=options):
            return checkpoint(m.block, x, use_reentrant=False, **options)

        dense, model = pair(
            lambda: plain.WithLoss(plain.Function(forward, block=nn.Sequential(plain.gated(), plain.gated()))),
            mesh,
            backend=backend if options else "eager",
        )
        with warnings.catch_warnings(record=True, action="always") as caught:
            step = compare_step(mesh, dense, model, plain.batch())
        assert any("context_fn" in str(each.message) for each in caught) == (bool(options) and backend == "inductor")
        assert step.work_share <= 0.52
        loss = model(**own_rows(plain.batch(), mesh))
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        flops[name] = counter.get_flop_counts()["Global"].get(torch.ops.aten.addmm, 0)
    assert flops["full"] > flops["selective"] == 0


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.wide)])
def test_selective_checkpoint_keeps_its_policy(ranks, backend):
    ranks.run(_selective, BOTH, backend)


def _evaluation_with_checkpointing(mesh):
    def build():
        model = zoo.build("llama", layers=1)
        model.gradient_checkpointing_enable()
        return model.eval()

    dense, model = pair(build, mesh)
    with torch.no_grad():
        model(**zoo.batch())
        ours, theirs = (measure(lambda: each(**zoo.batch()).loss) for each in (model, dense))  # noqa: B023
    assert_close(ours.result, theirs.result)
    assert ours.work <= 0.52 * theirs.work


def test_evaluation_after_gradient_checkpointing_enable_stays_split(ranks):
    ranks.run(_evaluation_with_checkpointing, TP2)
