"""A checkpoint gives back all that it was given, to each rank, and runs no code of its own unless told to."""

import copy
import fractions
import os
import pickle
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parity import BOTH, DP2, ONE, TP2, TP3, mesh_id
from torch import nn

import tpcompile
from tpcompile.checkpoint import storage

FIXTURES = Path(__file__).parents[1] / "fixtures"
TRAINED = {"step": 9, "by layer": {0: 3.0}, "mean": torch.ones(2), "history": [1, 2]}


class Stateful(nn.Module):
    def __init__(self, state=None):
        super().__init__()
        self.up, self.down = nn.Linear(3, 4), nn.Linear(4, 3)
        self.registers = nn.Parameter(torch.zeros(1, 0, 4))
        self.register_buffer("seen", torch.zeros(2))
        self.state = {"step": 0, "by layer": {0: 0.0}, "mean": None} if state is None else copy.deepcopy(state)

    def forward(self, x):
        return self.down(self.up(x).relu() + self.registers.sum(1)).sum()

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def _parallel(mesh, state=None, device="cpu"):
    with torch.device(device):
        model = Stateful(state)
    return tpcompile.parallelize(model, mesh, example_inputs=(torch.ones(2, 3),), backend="eager")


def _entries(mesh, folder):
    kinds = [TRAINED, torch.arange(5), {}, ("a", {1: {2}}), {"rank": mesh["dp"].get_local_rank()}]
    for trained in kinds:
        tpcompile.save(folder, _parallel(mesh, trained))
        tpcompile.load(folder, model := _parallel(mesh, torch.zeros(1) if torch.is_tensor(trained) else None))
        assert repr(model.state) == repr(trained)


def test_extra_state_comes_back_whatever_the_new_models_looks_like(ranks, tmp_path):
    ranks.run(_entries, BOTH, tmp_path)


def _empty(mesh, folder):
    model = _parallel(mesh, TRAINED)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 3)).backward()
    optimizer.step()
    tpcompile.save(folder, model, optimizer)
    other = _parallel(mesh, device="meta")
    tpcompile.load(folder, other, optimizer := torch.optim.Adam(other.parameters()))
    assert torch.equal(other(torch.ones(2, 3)), model(torch.ones(2, 3)))
    assert optimizer.state[other.registers]["exp_avg"].shape == (1, 0, 4)
    with warnings.catch_warnings(action="ignore"):
        dcp.load({"model": (dense := Stateful(TRAINED)).state_dict()}, checkpoint_id=folder, no_dist=True)
    assert torch.equal(dense.up.weight, model.up.weight.full_tensor())


def test_empty_parameter_resumes(ranks, tmp_path):
    ranks.run(_empty, BOTH, tmp_path)


def save_by_rank(mesh, folder):
    """This wrote the fixture of format 2, on 2×2."""
    model, dp, tp = _parallel(mesh, TRAINED), mesh["dp"].get_local_rank(), mesh["tp"].get_local_rank()
    nn.init.constant_(model.up.weight, 0.5)
    model.seen.fill_(dp + 1)
    model(torch.ones(2, 3)).backward()
    (optimizer := torch.optim.Adam(model.parameters(), 0.0)).step()
    tpcompile.save(folder, model, optimizer, {"place": (dp, tp), "average": model.up.weight.detach() * 4})


def _load_by_rank(mesh, folder):
    model = _parallel(mesh)
    with warnings.catch_warnings(record=True, action="always") as caught:
        extra = tpcompile.load(folder, model, optimizer := torch.optim.Adam(model.parameters()))
    assert optimizer.param_groups[0]["lr"] == 0
    torch.testing.assert_close(optimizer.state[model.down.bias]["exp_avg"].full_tensor(), torch.full((3,), 0.2))
    assert extra["average"].shard.layout == model.up.weight.shard.layout
    assert (extra["average"].full_tensor() == 2).all() and (model.up.weight.full_tensor() == 0.5).all()
    assert repr(model.state) == repr(TRAINED)
    return extra["place"], model.seen[0].item(), any("get rank 0's" in str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (BOTH, [((dp, tp), dp + 1, False) for dp in (0, 1) for tp in (0, 1)]),
        (DP2, [((0, 0), 1, False), ((1, 0), 2, False)]),
        (TP3, [((0, 0), 1, True)] * 3),
    ],
    ids=lambda each: mesh_id(each) if isinstance(each, tuple) else "",
)
def test_each_rank_gets_its_own_extra_and_buffers(ranks, tmp_path, shape, expected):
    ranks.run(save_by_rank, BOTH, tmp_path)
    assert ranks.run(_load_by_rank, shape, tmp_path) == expected
    assert ranks.run(_load_by_rank, shape, FIXTURES / "format-2") == expected


def _shared(mesh, folder):
    model, large = _parallel(mesh), torch.arange(100_000.0)
    tpcompile.save(folder, model, extra=large)
    assert sum(file.stat().st_size for file in folder.rglob("*.distcp")) < 2 * large.nbytes
    assert torch.equal(tpcompile.load(folder, model), large)
    tpcompile.save(folder, model, extra=None if dist.get_rank() else "of the first")
    assert tpcompile.load(folder, model) == "of the first"
    with pytest.raises(ValueError, match="Ranks disagree on the sharded tensors in extra"):
        tpcompile.save(folder, model, extra=None if dist.get_rank() else model.up.weight)


def test_equal_extras_are_stored_once_and_none_stands_for_the_first_ranks(ranks, tmp_path):
    ranks.run(_shared, BOTH, tmp_path)


def _in_any_order(mesh, folder):
    model = _parallel(mesh)
    averages = {name: torch.full_like(model.up.weight.detach(), value) for name, value in (("fast", 1), ("slow", 2))}
    tpcompile.save(folder, model, extra=dict(sorted(averages.items(), reverse=bool(dist.get_rank()))))
    with warnings.catch_warnings(action="ignore"):
        dcp.load(
            stored := {f"tpcompile.sharded.extra['{k}']": torch.zeros(4, 3) for k in averages}, checkpoint_id=folder
        )
    assert [each.unique().tolist() for each in stored.values()] == [[1], [2]]


def test_ranks_may_order_the_sharded_tensors_differently(two_ranks, tmp_path):
    two_ranks.run(_in_any_order, DP2, tmp_path)


class _Touches:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


def _objects(mesh, folder):
    touched = folder / "touched"
    for place in ("extra", "state", "optimizer"):
        model = _parallel(mesh)
        optimizer = torch.optim.SGD(model.parameters())
        own = {"hook": _Touches(touched) if dist.get_rank() or place == "optimizer" else 0}
        {"extra": {}, "state": model.state, "optimizer": optimizer.param_groups[0]}[place].update(own)
        tpcompile.save(folder, model, optimizer, own if place == "extra" else None)
        nn.init.constant_(model.up.weight, 9)
        with pytest.raises((pickle.UnpicklingError, RuntimeError), match=r"holds a os\.makedirs.*weights_only=False"):
            tpcompile.load(folder, model, optimizer)
        assert not touched.exists() and (model.up.weight.full_tensor() == 9).all()
    dist.barrier(mesh.get_group("tp"))
    tpcompile.load(folder, model, optimizer, weights_only=False)
    assert touched.exists()
    tpcompile.save(folder, model := _parallel(mesh), extra=fractions.Fraction(1, 3))
    with torch.serialization.safe_globals([fractions.Fraction]):
        assert tpcompile.load(folder, model) == fractions.Fraction(1, 3)


def test_other_objects_need_weights_only_false(ranks, tmp_path):
    ranks.run(_objects, TP2, tmp_path)


def _index(mesh, folder):
    tpcompile.save(folder, model := _parallel(mesh))
    index = storage.Reader(folder).index
    index.planner_data["hook"] = _Touches(folder / "touched")
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(ValueError, match="is damaged"):
        tpcompile.load(folder, model)
    assert not (folder / "touched").exists()


def test_index_runs_no_code(ranks, tmp_path):
    ranks.run(_index, ONE, tmp_path)


def _format_1(mesh):
    """Saved on dp=2 with `TRAINED`, after an Adam step at lr=0, with an `extra` of a tensor and a `Fraction`."""
    model, folder = _parallel(mesh, device="meta"), FIXTURES / "format-1-objects"
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(pickle.UnpicklingError, match=r"holds a fractions\.Fraction.*weights_only=False"):
        tpcompile.load(folder, model, optimizer)
    expected = repr({"order": torch.arange(3), "share": fractions.Fraction(1, 3)})
    assert repr(tpcompile.load(folder, model, optimizer, weights_only=False)) == expected
    with torch.serialization.safe_globals([fractions.Fraction]):
        assert repr(tpcompile.load(folder, model, optimizer)) == expected
    assert repr(model.state) == repr(TRAINED) and optimizer.state[model.registers]["step"] == 1
    assert (model.up.weight.full_tensor() == 0.5).all() and model(torch.ones(2, 3)).isfinite()


def test_format_1_opens_with_its_extra_state_and_empty_parameter(ranks):
    ranks.run(_format_1, TP2)
