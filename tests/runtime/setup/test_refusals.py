"""What would train wrongly is refused by name, or made to behave as under DDP."""

import copy
import warnings

import parity
import peft
import plain_models as plain
import pytest
import torch
import torch.distributed as dist
import zoo
from parity import BOTH, DP2, DP_CP, TP2, assert_close, measure, mesh_id, own_rows, pair
from torch import nn
from torch.distributed.fsdp import fully_shard

import tpcompile


def _different_models(mesh):
    odd = dist.get_rank() == 1
    for model, message in (
        (plain.mlp(nn.GELU() if odd else nn.ReLU()), r"the module 1: 'ReLU\(\)'.*GELU.*rank 1"),
        (plain.mlp(nn.Dropout(0.2 if odd else 0.1)), r"the module 1: 'Dropout\(p=0.1"),
    ):
        with pytest.raises(ValueError, match=f"Ranks disagree on {message}"):
            tpcompile.parallelize(model, mesh)
    model = plain.Function(
        lambda m, x: m.b(m.a(x).softmax(-1) if odd else m.a(x).relu()), a=nn.Linear(4, 6), b=nn.Linear(6, 4)
    )
    with pytest.raises(ValueError, match=r"Ranks disagree on the sharding of b\.weight"):
        tpcompile.parallelize(model, mesh, example_inputs=(torch.randn(3, 4),))
    for options in ({"backend": "none" if odd else None}, {"example_inputs": (torch.randn(3, 4 + odd),)}):
        with pytest.raises((ValueError, RuntimeError), match=r"backend must be|cannot be traced"):
            tpcompile.parallelize(model, mesh, **options)


def test_one_ranks_other_model_plan_or_mistake_is_an_error_on_all(ranks):
    ranks.run(_different_models, BOTH)


def _unsupported(mesh):
    sparse = plain.gated()
    sparse.up.weight = nn.Parameter(sparse.up.weight.detach().to_sparse())
    bytewise = plain.gated()
    bytewise.down.weight = nn.Parameter(bytewise.down.weight.detach().to(torch.int8), requires_grad=False)
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.ao.quantization.quantize_dynamic(plain.gated())
    for model, message in (
        (sparse, r"up\.weight .* torch\.sparse_coo"),
        (bytewise, r"down\.weight .* torch\.int8.* not quantized"),
        (quantized, r"gate\._packed_params .* quantized"),
        (
            nn.parallel.DistributedDataParallel(plain.gated(), process_group=mesh.get_group("dp")),
            "DistributedDataParallel",
        ),
        (fully_shard(plain.gated(), mesh=mesh["dp"]), "already sharded by FSDP"),
    ):
        with pytest.raises(ValueError, match=message):
            tpcompile.parallelize(model, mesh)


def test_sparse_quantized_and_wrapped_models(ranks):
    ranks.run(_unsupported, DP2)


def _frozen_with_a_hook(mesh):
    def build():
        model = plain.build("gated")
        model.body.up.weight.register_hook(lambda grad: 2 * grad)
        model.body.up.requires_grad_(False)
        return model

    torch.manual_seed(0)
    dense = build()
    torch.manual_seed(0)
    model = tpcompile.parallelize(build(), mesh, backend="eager")
    assert not model.body.up.weight.requires_grad
    parity.compare_step(mesh, dense.requires_grad_(), model.requires_grad_(), plain.batch())


def test_frozen_parameter_keeps_its_hook(ranks):
    ranks.run(_frozen_with_a_hook, DP2)


def _double_backward(mesh):
    _, model = pair(plain.LanguageModel, mesh)
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(model(**plain.text_batch()), model.head.weight, create_graph=True)
    _, model = pair(plain.gated, mesh)
    x = plain.batch()["x"].requires_grad_()
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("shape", [TP2, DP2], ids=mesh_id)
def test_double_backward(ranks, shape):
    ranks.run(_double_backward, shape)


class _Centred(nn.Module):
    """It replaces its buffer, where BatchNorm writes to its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(plain.WIDTH))

    def forward(self, x):
        if self.training:
            self.centre = (self.centre + x.detach().mean(0)) / 2
        return x - self.centre


def _batch_norm(mesh):
    dense, model = pair(lambda: nn.Sequential(plain.gated(), nn.BatchNorm1d(plain.WIDTH), _Centred()), mesh)
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(dense), process_group=mesh.get_group("dp"))
    for seed, training in enumerate([True, True, False]):
        x = own_rows(plain.batch(seed), mesh)["x"].flatten(0, 1)
        outputs = [each.train(training)(x) for each in (model, ddp)]
        for output in outputs:
            (output * x).mean().backward()
        assert_close(*(output.detach() for output in outputs))
        for ours, theirs in zip(model.buffers(), ddp.buffers(), strict=True):
            assert_close(ours, theirs)
    parity.assert_same_gradients(model, ddp.module)


def test_buffers_that_forward_changes_behave_as_under_ddp(ranks):
    ranks.run(_batch_norm, BOTH)


def _hidden_writes(mesh):
    """One norm only keeps statistics, and the other's are frozen weights, the last of them a single number."""

    def forward(m, x):
        m.watcher(x.flatten(0, 1))
        return m.mlp(x) * nn.functional.batch_norm(x.view(-1, 1), m.mean, m.var, training=True).view_as(x)

    def build():
        frozen = {name: nn.Parameter(torch.full((1,), 2.0), requires_grad=False) for name in ("mean", "var")}
        return plain.Function(forward, mlp=plain.gated(), watcher=nn.BatchNorm1d(plain.WIDTH), **frozen)

    dense, model = pair(build, mesh, strict=False)
    x = plain.batch()["x"]
    with warnings.catch_warnings(action="ignore"):
        assert_close(model(x).detach(), dense(x).detach())
        for name, expected in dense.state_dict().items():
            assert_close(model.state_dict()[name], expected, name)
        if mesh["dp"].size() > 1:
            with pytest.raises(ValueError, match="Forward wrote different values into mean"):
                model(own_rows({"x": x}, mesh)["x"])


@pytest.mark.parametrize("shape", [TP2, DP2], ids=mesh_id)
def test_norms_write_their_statistics_though_their_schemas_do_not_say_so(ranks, shape):
    ranks.run(_hidden_writes, shape)


def _recompiling(mesh):
    _, model = pair(lambda: plain.Function(lambda m, x: m.mlp(x) * len(m.tag), mlp=plain.gated(), tag=""), mesh)
    with torch._dynamo.config.patch(recompile_limit=2):
        for model.tag in "a", "b":
            model(plain.batch()["x"])
        model.tag = "c"
        with pytest.warns(tpcompile.FallbackWarning, match="recompile limit of 2"):
            model(plain.batch()["x"])
        assert measure(lambda: model(plain.batch()["x"])).counts == {"all_reduce": 1}  # and it is still split


def test_recompile_limit_is_reported(ranks):
    ranks.run(_recompiling, TP2)


def _recompiling_under_own_compile(mesh):
    """Past its limit Dynamo would run the whole weights uncompiled, and nothing would average their gradients."""
    torch.manual_seed(0)
    dense = plain.Function(lambda m, x: m.mlp(x) * len(m.tag), mlp=plain.gated(), tag="")
    model, config = copy.deepcopy(dense), torch._dynamo.config
    compiled = torch.compile(model, backend="tpcompile_eager", options={"mesh": mesh})
    limits = config.patch(recompile_limit=2, accumulated_recompile_limit=256, fail_on_recompile_limit_hit=False)
    with limits, warnings.catch_warnings(record=True, action="always") as caught:
        for tag in "a", "bb", "ccc", "dddd":
            model.tag = dense.tag = tag
            dense(plain.batch()["x"]).square().mean().backward()
            compiled(own_rows(plain.batch(), mesh)["x"]).square().mean().backward()
            parity.assert_same_gradients(model, dense)
        config.recompile_limit = 2  # as with a limit that torch.compile itself was given
        model.tag = "eeeee"
        with pytest.raises(Exception, match="recompile_limit"):
            compiled(own_rows(plain.batch(), mesh)["x"])
    assert sum("recompile limit" in str(each.message) for each in caught) == 1


def test_recompile_limit_under_the_users_own_compile(ranks):
    ranks.run(_recompiling_under_own_compile, DP2)


def _sharing_memory(mesh):
    def with_views(first, second, trains=True):
        model, memory = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(4, 8)
        model[0].weight, model[2].weight = nn.Parameter(first(memory), trains), nn.Parameter(second(memory), trains)
        return model

    left, right, middle = (lambda memory, at=at: memory[:, at : at + 4] for at in (0, 4, 3))
    with_buffer = plain.mlp(nn.Tanh())
    with_buffer.register_buffer("row", with_buffer[0].weight.detach()[1])
    adapters = peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True)
    for model, names in (
        (with_views(left, lambda memory: left(memory).T), r"0\.weight and 2\.weight"),
        (with_views(left, middle), r"0\.weight and 2\.weight"),
        (with_buffer, r"0\.weight and row"),
        (peft.get_peft_model(zoo.build("llama-tied", layers=1), adapters), r"lora_embedding_\S+ and \S+lm_head"),
    ):
        with pytest.raises(ValueError, match=f"{names}.* in the same memory"):
            tpcompile.parallelize(model, mesh, backend="eager")
    for model in with_views(left, right), with_views(left, middle, trains=False):
        assert tpcompile.parallelize(model, mesh, backend="eager")[0].weight.piece.numel() == 8


def test_tensors_that_overlap_in_memory_are_refused_if_one_trains(ranks):
    ranks.run(_sharing_memory, DP2)


class _Counting(nn.Module):
    """No result depends on `seen` and `rows`. Evaluation reads `mean`, and `steps` steers the forward."""

    def __init__(self):
        super().__init__()
        self.layer = plain.gated()
        for name in ("seen", "rows", "calls", "mean", "steps"):
            self.register_buffer(name, torch.zeros(()))

    def forward(self, x):
        if not self.training:
            return self.layer(x - self.mean)
        with torch.no_grad():
            self.seen += (x > 0).sum()
            self.rows = self.rows + (x[..., 0] > 0).sum()
            self.share = self.seen / self.rows  # for a log
            torch._foreach_add_([self.calls], [x.flatten()[0].abs().ceil()])
            self.mean.lerp_(x.mean(), 0.5)
            self.steps += x.sum()
        return self.layer(x) * (2 if self.steps.item() > 1e9 else 1)


def _counters(mesh, backend):
    dense, model = pair(_Counting, mesh, strict=False, backend=backend)
    run = model if backend else torch.compile(model, backend="tpcompile_eager")
    batches = [plain.batch(seed)["x"] for seed in range(3)]
    for x in batches:
        with warnings.catch_warnings(action="ignore", category=tpcompile.FallbackWarning):
            run(own_rows({"x": x}, mesh)["x"]).sum().backward()
        dense(x)
    run.eval()(batches[0])
    every = [None] * mesh["dp"].size()
    torch.distributed.all_gather_object(every, dict(model.named_buffers()), group=mesh.get_group("dp"))
    first, second = every
    assert all(first[name] + second[name] == getattr(dense, name) for name in ("seen", "rows"))
    assert first["calls"] > 0 and second["calls"] > 0
    assert all(first[name] == second[name] for name in ("mean", "steps"))


@pytest.mark.parametrize(("shape", "backend"), [(BOTH, "eager"), (DP_CP, None)], ids=mesh_id)
def test_buffer_that_no_result_depends_on_stays_each_ranks_own(ranks, shape, backend):
    ranks.run(_counters, shape, backend)


def _counter_of_a_plain_model(mesh):
    def forward(m, x):
        m.seen += (x > 0).sum()
        return m.layer(x)

    model, seen = plain.Function(forward, layer=plain.gated()), 0
    model.register_buffer("seen", torch.zeros(()))
    run = torch.compile(model, backend="tpcompile_eager", options={"mesh": mesh})
    for seed in range(3):
        run(x := own_rows(plain.batch(seed), mesh)["x"]).sum().backward()
        seen += (x > 0).sum()
    assert model.seen == seen


def test_so_does_one_under_the_backend(ranks):
    ranks.run(_counter_of_a_plain_model, DP2)
