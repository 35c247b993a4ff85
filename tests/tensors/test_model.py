"""The model stays the user's model, and what cannot be done is refused with the model left as it was."""

import copy
import inspect
import types
import weakref
from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import zoo
from parity import BOTH, DP2, ONE, TP2, assert_close, own_rows, pair
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import tpcompile
from tpcompile.ops import flat
from tpcompile.tensors import pieces


def _described(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return type(model), list(model.state_dict()), [(n, p.shape, p.dtype, p.requires_grad, id(p)) for n, p in parameters]


def _same_model(mesh):
    model, seen = zoo.build("llama-tied"), []
    model.model.norm.weight.requires_grad_(False)
    model.model.layers[0].register_forward_hook(lambda module, args, output: seen.append("early"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before, signature, text = _described(model), inspect.signature(model.forward), repr(model)
    assert tpcompile.parallelize(model, mesh, backend="eager") is model
    assert (_described(model), inspect.signature(model.forward)) == (before, signature)
    assert isinstance(model.lm_head.weight, nn.Parameter) and seen == []
    printed = parity.measure(lambda: (repr(model), str(list(model.parameters())), f"{model.lm_head.weight}"))
    assert printed.collectives == [] and printed.result[0] == text

    with pytest.warns(tpcompile.FallbackWarning, match="model.layers.0, which logs|A graph break"):
        model(**own_rows(zoo.batch(), mesh))
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: seen.append("late"))
    with pytest.warns(tpcompile.FallbackWarning, match="model.layers.1.mlp, which logs|A graph break"):
        model(**own_rows(zoo.batch(), mesh)).loss.backward()
    assert seen == ["early", "early", "late"]
    old = model.lm_head.weight.full_tensor()
    optimizer.step()  # it was made before parallelize
    state = tpcompile.full_state_dict(model)
    assert (
        not torch.equal(old, state["lm_head.weight"]) and state["lm_head.weight"] is state["model.embed_tokens.weight"]
    )


def test_class_names_ties_hooks_and_optimizer_are_kept(ranks):
    ranks.run(_same_model, BOTH)


def _rank_zeros(mesh):
    def build():
        model = plain.gated()
        model.register_buffer("noise", torch.randn(5), persistent=False)
        model.slope = plain.weight(1)  # fewer elements than ranks
        return model

    dense, model = pair(build, mesh)
    assert torch.equal(model.noise, dense.noise)
    assert all(torch.equal(value, dense.state_dict()[name]) for name, value in tpcompile.full_state_dict(model).items())
    assert model.slope.piece.shape == (1,)


def test_ranks_take_rank_zeros_weights_and_buffers(ranks):
    ranks.run(_rank_zeros, BOTH)


def _writes(mesh):
    dense, model = pair(plain.LanguageModel, mesh, example_inputs=(plain.text_batch()["x"],))
    for each in (dense, model):
        weight = each.qkv.weight
        weight.data[0].zero_()
        weight.data[3:40, 2] += 1
        weight.data.t()[1].fill_(2)
        weight.data.view(-1)[-5:] = 3
        weight.data = weight.data * 2
        with torch.no_grad():
            each.out.weight.add_(torch.arange(plain.WIDTH))
            each.tokens.weight.renorm_(2, 0, 1.0)
            nn.init.eye_(each.mlp.up.weight)
    for name, value in tpcompile.full_state_dict(model).items():
        assert torch.equal(value, dense.state_dict()[name]), name
    assert torch.equal(model.qkv.weight.detach().t()[3] + 0, dense.qkv.weight.detach().t()[3])
    for order in (1, 2, 3, torch.inf):
        assert_close(model.qkv.bias.detach().norm(order), dense.qkv.bias.detach().norm(order))

    torch.manual_seed(0)  # with equal seeds, drawing piece by piece would repeat numbers
    assert len(nn.init.normal_(model.qkv.weight).full_tensor().unique()) > 0.99 * model.qkv.weight.numel()
    torch.manual_seed(torch.distributed.get_rank())
    return nn.init.uniform_(model.norm.weight).full_tensor().tolist()


def test_writes_reach_the_shards_and_replicas_agree(ranks):
    first, *others = ranks.run(_writes, BOTH)
    assert others == [first] * 3


def _copies_and_casts(mesh, folder):
    dense, model = pair(plain.LanguageModel, mesh)
    parity.compare_step(mesh, dense, model, plain.text_batch())
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.out.weight)
    parity.compare_step(mesh, dense, twin, plain.text_batch())
    twin.zero_grad()
    parity.compare_step(mesh, dense.double(), twin.double().to("cpu"), plain.text_batch(), 1e-12)
    assert twin.head.weight is twin.tokens.weight
    with pytest.raises(RuntimeError, match=r"tpcompile.save"):
        torch.save(model.state_dict(), file := folder / str(torch.distributed.get_rank()))
    assert not file.exists()
    torch.save(dense.state_dict(), file)
    with pytest.raises(RuntimeError, match=r"tpcompile.save"):
        torch.save({"step": 2, "run": types.SimpleNamespace(weights=model.state_dict())}, str(file))
    torch.testing.assert_close(torch.load(file), dense.state_dict())
    with pytest.raises(RuntimeError, match="already averages"):
        torch.distributed.all_reduce(twin.out.weight.grad, group=mesh.get_group("dp"))
    loss = twin(**own_rows(plain.text_batch(), mesh))
    nn.init.zeros_(twin.out.weight)
    with pytest.raises(RuntimeError, match=r"out.weight was modified"):
        loss.backward()


def test_deepcopy_cast_and_misuse(ranks, tmp_path):
    ranks.run(_copies_and_casts, BOTH, tmp_path)


def _alive(mesh, training):
    _, model = pair(lambda: zoo.build("llama", layers=4), mesh)
    blocks, peaks, finish = {}, [], flat.Block._finish

    def counting(block):
        finish(block)
        blocks[block.order] = [weakref.ref(buffer._storage) for buffer in block.buffers]
        peaks.append(alive())

    def alive():
        return sum(any(ref() is not None and ref().nbytes() for ref in storages) for storages in blocks.values())

    with torch.set_grad_enabled(training):
        model(**own_rows(zoo.batch(), mesh))
        with mock.patch.object(flat.Block, "_finish", counting):
            forward = parity.measure(lambda: model(**own_rows(zoo.batch(), mesh)).loss)
            backward = parity.measure(forward.result.backward).counts if training else None
    assert max(peaks) == 1 + training  # the next one's bytes are on their way, in backward into a known buffer
    assert alive() == 0
    return forward.counts, backward


def test_one_gather_and_one_reduce_scatter_per_block_and_weights_are_freed(ranks):
    segments = 4 + 2
    forward = {"all_gather": segments, "all_reduce": 1}
    backward = {"all_gather": segments - 1, "all_to_all": segments, "all_reduce": 1}  # it does not read the table
    assert ranks.run(_alive, DP2, True)[0] == (forward, backward)
    assert ranks.run(_alive, DP2, False)[0] == (forward, None)


def _refusals(mesh):
    model, x = plain.gated(), plain.batch()["x"]
    expected = model(x).detach()
    odd_mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("pp", "tp"))
    cases = [
        (TypeError, "must be a DeviceMesh", {"mesh": 2}),
        (ValueError, "'pp' of size 2 has no role", {"mesh": odd_mesh}),
        (ValueError, "backend must be", {"backend": "cudagraphs"}),
        (ValueError, "param_dtype must be", {"param_dtype": torch.int8}),
        (ValueError, "cannot be traced on example_inputs", {"example_inputs": {"z": x}}),
        (ValueError, "disagree on keep_logits", {"keep_logits": torch.distributed.get_rank() == 2}),
    ]
    for error, message, options in cases:
        with pytest.raises(error, match=message):
            tpcompile.parallelize(model, **{"mesh": mesh, **options})
    with (
        torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}),
        pytest.raises(RuntimeError, match=r"C\+\+ compiler.*'eager'"),
    ):
        tpcompile.parallelize(model, mesh)
    with pytest.raises(ValueError, match=r"disagree on 0\.weight: \(\(50, 24\).*\(\(51, 24\).*rank 3"):
        tpcompile.parallelize(plain.mlp(nn.ReLU(), 50 + (torch.distributed.get_rank() == 3)), mesh)
    with pytest.raises(ValueError, match="dp=3 × tp=2 needs 6 processes, but this job has 4"):
        tpcompile.init_mesh(dp=3, tp=2)
    assert all(type(p) is nn.Parameter for p in model.parameters()) and "forward" not in vars(model)
    assert torch.equal(model(x), expected)

    expected = tpcompile.parallelize(model, mesh, backend="eager")(x).detach()
    with pytest.raises(ValueError, match="already parallelized"):
        tpcompile.parallelize(model, mesh)
    assert torch.equal(model(x), expected)


def test_refusals_leave_the_model_usable(ranks):
    ranks.run(_refusals, BOTH)


def _mesh_forms(mesh):
    meshes = {
        (1, 4): [DeviceMesh("cpu", [0, 1, 2, 3]), tpcompile.init_mesh()],
        (4, 1): [DeviceMesh("cpu", [0, 1, 2, 3], mesh_dim_names=("fsdp",)), tpcompile.init_mesh(tp=1)],
        (2, 2): [
            DeviceMesh("cpu", [[0, 1], [2, 3]]),
            DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("tp", "dp_shard")),
        ],
    }
    for sizes, forms in meshes.items():
        for form in forms:
            dense, model = pair(plain.gated, form)
            axes = model.up.weight.shard.layout.axes
            assert (axes.dp.size, axes.tp.size) == sizes
            assert_close(model(plain.batch()["x"]).detach(), dense(plain.batch()["x"]).detach())


def test_named_unnamed_and_partial_meshes(ranks):
    ranks.run(_mesh_forms, BOTH)


def _trace_leaves_nothing(mesh):
    def forward(m, x):
        m.calls += 1
        if m.table is None:
            m.table = torch.arange(plain.WIDTH).cos()
        return m.mlp(x) * m.table

    model = plain.Function(forward, mlp=plain.gated(), calls=0, table=None).eval()
    tpcompile.parallelize(model, mesh, backend="eager", example_inputs={"x": plain.batch()["x"]})
    assert (model.calls, model.table, model.training) == (0, None, False)
    assert model(plain.batch()["x"]).isfinite().all() and model.calls == 1


@pytest.mark.parametrize("shape", [ONE, TP2], ids=parity.mesh_id)
def test_planning_leaves_no_trace_on_the_model(ranks, shape):
    ranks.run(_trace_leaves_nothing, shape)


def _swapped_and_noisy(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=1), mesh)
    for each, batch in ((dense, zoo.batch()), (model, parity.own_rows(zoo.batch(), mesh))):
        each.losses, kept = [each(**batch).loss.detach()], [p.data for p in each.parameters()]
        for parameter in each.parameters():  # as for evaluating with a moving average
            parameter.data = parameter.data * 0.5
        each.losses.append(each(**batch).loss.detach())
        for parameter, data in zip(each.parameters(), kept, strict=True):
            parameter.data = data
        each(**batch).loss.backward()
    assert_close(torch.stack(model.losses), torch.stack(dense.losses))
    parity.assert_same_gradients(model, dense)
    assert model.model.layers[0].self_attn.k_proj.weight.shard.layout.cut.is_shared == (mesh["tp"].size() == 4)
    assert_close(*(torch.nn.utils.clip_grad_norm_(each.parameters(), 1) for each in (model, dense)))

    torch.manual_seed(torch.distributed.get_rank())
    for parameter in model.parameters():
        parameter.data.add_(torch.randn(parameter.shape))
        parameter.data = parameter.full_tensor() + torch.randn(parameter.shape)
        assert torch.equal(parameter.piece, pieces.piece_of(parameter.full_tensor(), parameter.shard.layout))
    return [parameter.full_tensor().tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("shape", [parity.TP4, (2, 1, 2)], ids=parity.mesh_id)
def test_data_can_be_swapped_and_noise_keeps_replicas_equal(ranks, shape):
    first, *others = ranks.run(_swapped_and_noisy, shape)
    assert all(other == first for other in others)
