"""An axis is a row of roles, and adding one changes no pass."""

import copy
import pickle
from unittest import mock

import parity
import plain_models as plain
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tpcompile
from tpcompile.distributed import Axes, Axis, axes


def test_roles_choose_the_axes():
    tp, dp, replicate = Axis("tp", 2, 1), Axis("dp", 3, 2), Axis("dp_replicate", 4, 3)
    mesh = Axes(replicate, tp, dp)
    assert list(mesh) == [tp, dp, replicate] and (mesh.size, mesh.rank) == (24, 23)
    assert (mesh.peers, mesh.data, mesh.averaging) == (Axes(tp), Axes(dp, replicate), Axes(dp, replicate))
    assert (mesh.sharding, mesh.replicas, mesh.data.rank) == (Axes(tp, dp), Axes(replicate), 11)
    assert Axes(Axis("tp"), dp) == Axes(dp) and Axes(dp).tp.size == 1


def _with_a_spare_axis(mesh, folder):
    """Ranks along an axis with no role repeat each other's work: the same batch, RNG state and weights."""
    mesh = DeviceMesh("cpu", mesh.mesh, mesh_dim_names=("spare", "tp"))
    with mock.patch.dict(axes.ROLES, spare=axes.Role(0)):
        dense, model = parity.pair(plain.LanguageModel, mesh)
        model(**plain.text_batch())  # compiling is not measured
        ours, theirs = (parity.measure(lambda m=m: m(**plain.text_batch()).backward()) for m in (model, dense))
        parity.assert_same_gradients(model, dense)
        assert ours.work < 0.52 * theirs.work
        norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 1) for each in (model, dense)]
        parity.assert_close(*norms)

        tpcompile.save(folder / "saved", model)
        tpcompile.export(folder, model)
        fresh = tpcompile.parallelize(plain.LanguageModel(), mesh, backend="eager")
        tpcompile.load(folder / "saved", fresh)
        for state in (tpcompile.full_state_dict(fresh), safetensors.torch.load_file(folder / "model.safetensors")):
            torch.testing.assert_close(dict(state), dict(dense.state_dict()), rtol=0, atol=0)

        torch.manual_seed(dist.get_rank())
        dropping = tpcompile.parallelize(torch.nn.Sequential(plain.gated(), torch.nn.Dropout()), mesh, backend="eager")
        return tuple(tpcompile.sampler(range(9), mesh)), tuple((dropping(plain.batch()["x"]) == 0).flatten().tolist())


def test_new_axis_is_one_row_of_the_table(ranks, tmp_path):
    [(samples, dropped)] = set(ranks.run(_with_a_spare_axis, parity.BOTH, tmp_path))
    assert len(samples) == 9 and 0 < sum(dropped) < len(dropped)


def _on_a_mesh_and_its_cp_axis(mesh):
    shares = []
    for each in mesh, mesh["cp"]:
        torch.manual_seed(0)
        dense = parity.randomized(plain.LanguageModel())
        model = tpcompile.parallelize(copy.deepcopy(dense), each, backend="eager", strict=True)
        model(**plain.text_batch())  # compiling is not measured
        ours, theirs = (parity.measure(lambda m=m: m(**plain.text_batch()).backward()) for m in (model, dense))
        parity.assert_same_gradients(model, dense)
        shares.append(ours.work / theirs.work)
    return max(shares)


def test_cp_group_serves_one_model_beside_dp_and_another_alone(ranks):
    assert max(ranks.run(_on_a_mesh_and_its_cp_axis, parity.DP_CP)) < 0.6


def test_public_classes_unpickle_from_their_first_paths():
    """As in the `extra` of a format-1 checkpoint."""
    assert pickle.loads(b"ctpcompile.layout\nVocabLayout\n.") is tpcompile.VocabLayout
    assert pickle.loads(b"ctpcompile.loss\nLossTerms\n.") is tpcompile.LossTerms
