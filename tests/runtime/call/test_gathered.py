"""`gathered`: calls inside send no weights, and data ranks need not keep step."""

import gc
import warnings
import weakref

import parity
import pytest
import torch
import torch.distributed as dist
import zoo
from parity import BOTH, DP2, DP_CP, ONE, PP2, PP_DP, PP_TP, assert_close, mesh_id, own_rows, pair
from ranks import wide, wide_rows
from torch import nn

import tpcompile
from tpcompile.distributed.mesh import axes_of
from tpcompile.runtime.call.gathering import Gathering
from tpcompile.runtime.call.model import runtime_of
from tpcompile.runtime.call.room import Room


def _text(seed=0, tokens=7):
    return zoo.batch(seed=seed, tokens=tokens)


def _apart(mesh, options):
    dense, model = pair(lambda: zoo.build("llama-tied", layers=4), mesh, **options)
    rank = axes_of(mesh).data.rank
    parity.compare_step(mesh, dense, model, _text())
    with tpcompile.gathered(model), torch.no_grad():
        for call in range(3 * rank):
            batch = _text(call, 7 + call)
            ours, theirs = model(**batch), dense(**batch)
            assert_close(ours.loss, theirs.loss)
            assert_close(ours.logits, theirs.logits)
        if rank:
            request = {"input_ids": batch["input_ids"], "max_new_tokens": 3, "do_sample": False}
            assert torch.equal(model.generate(**request), dense.generate(**request))
            assert_close(
                model.model.layers[1].mlp(hidden := torch.ones(2, 3, zoo.WIDTH)), dense.model.layers[1].mlp(hidden)
            )
            with tpcompile.uncompiled():
                assert_close(model(**batch).loss, dense(**batch).loss)
    model.zero_grad(), dense.zero_grad()
    parity.compare_step(mesh, dense, model, _text())


@pytest.mark.parametrize(
    ("shape", "options"),
    [(BOTH, {}), *wide_rows((DP_CP, {}), (PP_DP, {}), ((2, 2, 1), {}), (DP2, {"offload": True, "memory_budget": 1.0}))],
    ids=mesh_id,
)
def test_one_data_rank_makes_calls_while_another_makes_none(ranks, shape, options):
    ranks.run(_apart, shape, options)


def _with_gradients(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=4), mesh)
    batch = own_rows(_text(), mesh)
    with tpcompile.gathered(model), tpcompile.gathered(model):
        parity.compare_step(mesh, dense, model, _text())
        inside = parity.measure(lambda: model(**batch).loss.backward()).counts
        with torch.inference_mode():
            model(**batch)
            assert parity.measure(lambda: model(**batch)).counts == {}
        whole = sum(each.nbytes for each in dense.parameters())
        assert tpcompile.explain(model).memory["gathered blocks"].rank == whole
        model.zero_grad()
        loss = model(**batch).loss
    loss.backward()
    dense.zero_grad(), dense(**_text()).loss.backward()
    parity.assert_same_gradients(model, dense)
    outside = parity.measure(lambda: model(**batch).loss.backward()).counts
    assert outside.pop("all_gather") > 8 and inside == outside


def test_calls_with_gradients_send_only_their_loss_and_gradients(ranks):
    ranks.run(_with_gradients, DP2)


def _narrow(mesh, by_option):
    options = {"param_dtype": torch.bfloat16} if by_option else {}
    dense, model = pair(lambda: zoo.build("qwen3-moe", layers=5), mesh, **options)
    ids = _text()["input_ids"]
    with torch.autocast("cpu", enabled=not by_option), torch.no_grad(), tpcompile.gathered(model):
        measured = parity.measure(lambda: model(ids).logits)
        held = {name: set(each.shard.gathered.copies) for name, each in model.named_parameters()}
        if not by_option and mesh.size() > 1:
            with torch.autocast("cpu", enabled=False), pytest.raises(RuntimeError, match="under the same autocast"):
                model(ids)
    with torch.autocast("cpu"), torch.no_grad():
        assert_close(measured.result, dense(ids).logits, tolerance=1e-2)
    return held


@pytest.mark.parametrize("by_option", wide([True, False], but=[True]))
def test_matrices_are_held_in_the_compute_dtype_alone(ranks, by_option):
    for name, dtypes in ranks.run(_narrow, DP2, by_option)[0].items():
        assert dtypes == {torch.bfloat16 if "_proj" in name or "lm_head" in name else torch.float32} or "mlp" in name
        assert len(dtypes) == 1 or "mlp" in name, name


def _held_by_stages(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=4), mesh, param_dtype=torch.bfloat16, memory_budget=1.0)
    ids, gathering = _text()["input_ids"], Gathering(runtime_of(model), torch.bfloat16)
    with torch.no_grad(), tpcompile.gathered(model):
        model(ids)
        measured = parity.measure(lambda: model(ids).logits)
        copies = [(each, values) for each in model.parameters() for values in each.shard.gathered.copies.values()]
    with torch.autocast("cpu"), torch.no_grad():
        assert_close(measured.result, dense(ids).logits, tolerance=2e-2)
    assert {values.dtype for each, values in copies if "_proj" in each.shard.name} == {torch.bfloat16}
    assert mesh["tp"].size() > 1 or not measured.collectives
    added = sum(values.nbytes for each, values in copies if values.data_ptr() != each.piece.data_ptr())
    room = 2**30 - Room(gathering.parameters, gathering.setting).held().state - added
    cast_of_table = dense.model.embed_tokens.weight.nbytes // 2  # which it allows for, and no call makes
    assert gathering.fits(room - cast_of_table) and not gathering.fits(room + 1)


@pytest.mark.parametrize("shape", wide([PP2, PP_TP, PP_DP], but=[PP2]), ids=mesh_id)
def test_every_stage_holds_every_weight_and_counts_them(ranks, shape):
    ranks.run(_held_by_stages, shape)


@pytest.mark.wide
def test_without_dp_the_cast_is_kept_beside_the_weight(ranks):
    assert ranks.run(_narrow, ONE, True)[0]["lm_head.weight"] == {torch.float32, torch.bfloat16}


def _changing(mesh):
    dense, model = pair(lambda: zoo.build("llama"), mesh)
    ids, weight = _text()["input_ids"], model.model.layers[1].mlp.up_proj.weight
    changes = [
        lambda weight: weight.mul_(1.5),
        lambda weight: weight[3].zero_(),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ]
    for change in changes:
        with torch.no_grad():
            with (
                pytest.raises(RuntimeError, match=r"layers.1.mlp.up_proj.weight has changed"),
                tpcompile.gathered(model),
            ):
                model(ids)
                slice_ = weakref.ref(model.lm_head.weight.shard.gathered)
                change(weight)
                model(ids)
            change(dense.model.layers[1].mlp.up_proj.weight)
            with tpcompile.gathered(model):
                assert_close(model(ids).logits, dense(ids).logits)
        gc.collect()
        assert slice_() is None
    with pytest.raises(ValueError, match="gathered needs a parallelized model"), tpcompile.gathered(dense):
        pass


@pytest.mark.parametrize("shape", wide([DP2, ONE, PP2], but=[DP2]), ids=mesh_id)
def test_a_weight_that_changes_inside_is_an_error_and_the_next_block_sees_it(ranks, shape):
    ranks.run(_changing, shape)


class _Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(8, 16), nn.Linear(16, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        hidden = self.first(x).relu()
        torch._dynamo.graph_break()
        return self.norm(self.second(hidden))


def _unplanned(mesh):
    dense, model = (each.eval() for each in pair(_Broken, mesh, strict=False))
    x = torch.arange(24.0).view(3, 8)
    with (
        warnings.catch_warnings(action="ignore", category=tpcompile.FallbackWarning),
        tpcompile.gathered(model),
        torch.no_grad(),
    ):
        for _ in range(1 + dist.get_rank() // 2):
            assert_close(model(x), dense(x))
    with warnings.catch_warnings(action="ignore", category=tpcompile.FallbackWarning), torch.no_grad():
        assert_close(model(x), dense(x))


def test_a_model_that_is_not_planned_yet_and_breaks_its_graph(ranks):
    ranks.run(_unplanned, BOTH)
