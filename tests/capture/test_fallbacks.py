"""What cannot be split or captured gives the dense numbers and one warning. Users can steer the plan."""

import functools
import warnings

import parity
import plain_models as plain
import pytest
import torch
import zoo
from custom_ops import around, known, unknown
from parity import BOTH, DP2, TP2, compare_step, own_rows, pair
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import tpcompile


def _warned(mesh, build, batch, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tpcompile.FallbackWarning)
        step = compare_step(mesh, *pair(build, mesh, strict=False, **options), batch)
    assert {each.filename for each in caught if each.category is tpcompile.FallbackWarning} <= {parity.__file__}
    return step, [str(each.message) for each in caught if each.category is tpcompile.FallbackWarning]


def _no_rule(mesh):
    step, (message,) = _warned(mesh, around(lambda m, x: unknown(x, m.scale)), plain.batch())
    assert "Gathered a split activation" in message and "tests.unknown" in message and "has no rule" in message
    assert "test_fallbacks.py:" in message
    assert step.work_share < 0.7


def test_op_with_no_rule(ranks):
    ranks.run(_no_rule, BOTH)


def _own_rule(mesh):
    step = compare_step(mesh, *pair(around(lambda m, x: known(x, m.scale)), mesh), plain.batch())
    assert step.work_share == 0.5 and step.forward.counts == {"all_reduce": 2}


def test_registered_rule_keeps_the_op_split(ranks):
    ranks.run(_own_rule, TP2)


def test_bad_rules_are_refused():
    with pytest.raises(TypeError, match="needs a torch op"):
        tpcompile.register_rule(torch.sin, "...->...")
    with pytest.raises(ValueError, match="not a signature"):
        tpcompile.register_rule(known, "f,f")


def _break_inside_mlp(m, x):
    torch._dynamo.graph_break()
    return x.tanh() * m.scale


@torch.compiler.disable
def _not_compiled(m, x):
    return x.tanh() * m.scale


def _graph_break(mesh):
    step, (message,) = _warned(mesh, around(_break_inside_mlp), plain.batch())
    assert "graph break" in message and "test_fallbacks.py:" in message
    assert step.work_share == 0.5
    step, (message,) = _warned(mesh, around(lambda m, x: _not_compiled(m, x)), plain.batch())
    assert (
        "Gathered body.1.1.scale, because code that is not compiled" in message
        and "Gathered a split activation" in message
    )
    assert step.work_share == 0.5


def test_graph_break(ranks):
    ranks.run(_graph_break, BOTH)


def _break_at_changing_lengths(mesh):
    def build():  # one function gets both widths, and so Dynamo makes the split size symbolic too
        between = (plain.Function(_break_inside_mlp, scale=plain.weight(1)) for _ in range(2))
        layers = [(nn.Linear(plain.WIDTH, n), next(between), nn.Linear(n, plain.WIDTH)) for n in (20, 28)]
        return plain.WithLoss(nn.Sequential(*(nn.Sequential(*each) for each in layers)))

    dense, model = pair(build, mesh, strict=False)
    with warnings.catch_warnings(action="ignore"):
        for tokens in 5, 7:
            assert compare_step(mesh, dense, model, plain.batch(tokens=tokens)).work_share == 0.5


def test_split_value_of_symbolic_size_crosses_a_graph_break(ranks):
    ranks.run(_break_at_changing_lengths, TP2)


def _branch(mesh):
    def forward(m, x):
        for layer in m.layers:
            x = layer(x) if x.abs().max() > 0 else m.other(x)
        return x

    def build():
        return plain.WithLoss(plain.Function(forward, layers=plain.encoder(), other=plain.gated()))

    step, messages = _warned(mesh, build, plain.batch())
    assert step.work_share == 0.5 and not any("Gathered" in message for message in messages)


def test_data_dependent_branch_in_the_layer_loop(ranks):
    ranks.run(_branch, BOTH)


def _layerdrop(mesh):
    dense, model = pair(lambda: zoo.build("opt", layerdrop=1e-9, use_cache=False), mesh)
    with pytest.warns(tpcompile.FallbackWarning, match="graph break"):
        assert compare_step(mesh, dense, model, zoo.batch("opt")).work_share <= 0.52
    model.model.decoder.layerdrop = 0.5
    torch.manual_seed(torch.distributed.get_rank())
    kept = []
    with warnings.catch_warnings(action="ignore", category=tpcompile.FallbackWarning):
        for _ in range(4):
            model.zero_grad()
            model(**own_rows(zoo.batch("opt"), mesh)).loss.backward()
            kept += [layer.fc1.weight.grad is not None for layer in model.model.decoder.layers]
    return kept


@pytest.mark.wide
def test_layerdrop_is_split_and_drops_the_same_layers_on_the_whole_mesh(ranks):
    first, *others = ranks.run(_layerdrop, BOTH)
    assert others == [first] * 3 and any(first) and not all(first)


def _skipping_rank(mesh):
    def forward(m, x):
        return m.layers[m.which](x)

    def build():
        return plain.Function(
            forward, layers=nn.ModuleList([plain.gated(), plain.gated()]), which=mesh["dp"].get_local_rank()
        )

    _, model = pair(build, mesh, same_path=True)
    with pytest.raises(tpcompile.CollectiveError, match=r"data axis.*different block.*layers\.[01]\."):
        model(plain.batch()["x"])


def test_dp_rank_on_another_branch_is_an_error(ranks):
    ranks.run(_skipping_rank, DP2)


def _strict(mesh):
    def build():
        return plain.Function(lambda m, x: m.mlp(x) + m.mlp[0].weight.cumsum(0)[-1], mlp=plain.mlp(nn.ReLU()))

    _, model = pair(build, mesh)
    with pytest.raises(tpcompile.FallbackError, match=r"mlp\.0\.weight would be gathered, because aten\.cumsum"):
        model(plain.batch()["x"])
    _, (message,) = _warned(mesh, lambda: plain.WithLoss(build()), plain.batch())
    assert "Gathered the weight body.mlp.0.weight" in message
    _, model = pair(around(lambda m, x: _not_compiled(m, x)), mesh, overrides={"scale": "column"})
    with pytest.raises(tpcompile.FallbackError, match=r"not compiled reads body.1.1.scale"):
        model(**plain.batch())


def test_strict_refuses_to_gather_a_weight(ranks):
    ranks.run(_strict, TP2)


class _Clipped(torch.autograd.Function):
    """Its backward is not that of its forward, and mixes features."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm(dim=-1, keepdim=True).clamp(min=1e-3)


def _custom_backward(mesh):
    _, (message,) = _warned(mesh, around(lambda m, x: _Clipped.apply(x) * m.scale), plain.batch())
    assert "autograd_function_apply" in message


def test_custom_backward_is_kept(ranks):
    ranks.run(_custom_backward, TP2)


def _modes_in_graph(m, x):
    with torch.no_grad():
        frozen = x.cos()
        m.calls += 1
    with torch.autocast("cpu", enabled=False):
        return x * frozen * m.scale * m.calls + x.detach()


def _writes_and_modes(mesh):
    def build():
        model = around(_modes_in_graph)()
        model.body[1][1].register_buffer("calls", torch.zeros(()))
        return model

    dense, model = pair(build, mesh)
    for _ in range(2):
        dense(**plain.batch()).backward()
        model(**own_rows(plain.batch(), mesh)).backward()
    parity.assert_same_gradients(model, dense)
    assert model.body[1][1].calls == 2


def test_no_grad_and_buffer_writes_inside_the_graph(ranks):
    ranks.run(_writes_and_modes, BOTH)


def _writes_to_weight(mesh):
    def clamp(m, x):
        with torch.no_grad():
            m.scale.clamp_(min=0)
        return x * m.scale

    _, (message,) = _warned(mesh, around(clamp), plain.batch())
    assert "writes to body.1.1.scale in place" in message


def test_graph_that_writes_to_a_weight_runs_as_it_is(ranks):
    ranks.run(_writes_to_weight, TP2)


def _overrides(mesh):
    wishes = {
        "layers.0.mlp": "replicate",
        "*.k_proj": "replicate",
        "layers.1.mlp.down_proj": "column",
        "q_proj": "column",
    }
    dense, model = pair(lambda: zoo.build("llama-biases"), mesh, overrides=wishes, strict=False)
    with warnings.catch_warnings(action="ignore", category=tpcompile.FallbackWarning):
        compare_step(mesh, dense, model, zoo.batch())
    first, second = model.model.layers
    assert [p.shard.layout.cut for p in (*first.mlp.parameters(), first.self_attn.k_proj.weight)] == [None] * 7
    assert second.mlp.down_proj.weight.shard.layout.cut.dim == 0
    assert second.self_attn.o_proj.weight.shard.layout.cut.dim == 1
    dense, model = pair(lambda: plain.WithLoss(nn.Linear(plain.WIDTH, 12)), mesh, overrides={"body": "row"})
    assert compare_step(mesh, dense, model, plain.batch()).forward.counts == {"all_reduce": 1}
    with pytest.raises(ValueError, match=r"'\*\.q_porj' matches no parameter. Near names: .*q_proj"):
        tpcompile.parallelize(zoo.build("llama"), mesh, overrides={"*.q_porj": "row"})
    with pytest.raises(ValueError, match="must be 'column', 'row'"):
        tpcompile.parallelize(zoo.build("llama"), mesh, overrides={"q_proj": "colwise"})


def test_overrides_force_and_forbid_cuts(ranks):
    ranks.run(_overrides, TP2)


def _widths_change_behind_a_break(mesh):
    def forward(m, x):
        hidden = m.up(x)
        torch._dynamo.graph_break()
        return m.down(hidden + 1)

    def build():
        sizes = ({"up": nn.Linear(plain.WIDTH, size), "down": nn.Linear(size, plain.WIDTH)} for size in (10, 14))
        return plain.WithLoss(nn.Sequential(*(plain.Function(forward, **parts) for parts in sizes)))

    with pytest.warns(tpcompile.FallbackWarning, match="graph break"):
        assert compare_step(mesh, *pair(build, mesh), plain.batch()).work_share < 0.6


def test_one_frame_meets_split_values_of_two_widths(ranks):
    ranks.run(_widths_change_behind_a_break, TP2)


def _checkpoints_behind_a_break(mesh):
    def forward(m, x):
        for layer in m.layers:
            torch._dynamo.graph_break()  # in a loop, so each layer is compiled inside torch's own checkpoint
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
        return x

    def build():
        return plain.WithLoss(plain.Function(forward, layers=nn.ModuleList([plain.gated(), plain.gated()])))

    step, (message,) = _warned(mesh, build, plain.batch())
    assert "graph break" in message and step.work_share < 0.52


def test_layer_that_is_first_compiled_inside_a_checkpoint(ranks):
    ranks.run(_checkpoints_behind_a_break, TP2)


def _casting_itself(mesh):
    def build():
        return plain.WithLoss(plain.Function(lambda m, x: m.layer.to(x.dtype)(x), layer=plain.gated()))

    assert parity.compare_step(mesh, *pair(build, mesh), plain.batch()).work_share <= 0.6


def test_forward_may_cast_a_module_to_its_own_dtype(ranks):
    ranks.run(_casting_itself, parity.TP2)


def _checkpoint_in_a_graph_that_runs_as_it_is(mesh, between):
    def forward(m, x):
        m.last.weight.data.clamp_(-0.2, 0.2)
        return m.last(hidden := checkpoint(m.inner, x.flatten(0, 1), use_reentrant=False)).sum(), hidden

    def build():
        inner = nn.Sequential(nn.Linear(plain.WIDTH, 8), between(), nn.Linear(8, 8, bias=False))
        return plain.Function(forward, inner=inner, last=nn.Linear(8, 1))

    _, model = pair(build, mesh, strict=False)
    with pytest.warns(tpcompile.FallbackWarning, match="A graph runs as it is"):
        loss, hidden = model(plain.batch()["x"])
    loss.backward()
    # The loss is linear in this weight, so its gradient holds the activations that backward has recomputed.
    weight = model.inner[2].weight
    expected = (hidden.detach() * model.last.weight.full_tensor()).sum()
    parity.assert_close((weight.full_tensor() * weight.grad.full_tensor()).sum().detach(), expected.detach(), "", 1e-4)


@pytest.mark.parametrize("between", [nn.Dropout, functools.partial(nn.BatchNorm1d, 8)], ids=["dropout", "batch norm"])
def test_checkpoint_in_a_graph_that_runs_as_it_is_repeats_its_forward(ranks, between):
    ranks.run(_checkpoint_in_a_graph_that_runs_as_it_is, TP2, between)


def _switches_in_a_checkpoint(mesh):
    def forward(m, x):
        def body(x):
            with sdpa_kernel(SDPBackend.MATH):
                return m.linear(x).tanh()

        m.linear.weight.data.clamp_(-0.2, 0.2)
        return checkpoint(body, x, use_reentrant=False).sum()

    _, model = pair(lambda: plain.Function(forward, linear=nn.Linear(plain.WIDTH, 8)), mesh, strict=False)
    with pytest.warns(tpcompile.FallbackWarning, match="A graph runs as it is"):
        model(plain.batch()["x"]).backward()
    assert torch.backends.cuda.flash_sdp_enabled()


def test_recomputation_leaves_nothing_switched(ranks):
    ranks.run(_switches_in_a_checkpoint, TP2)
