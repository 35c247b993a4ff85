"""`save` and `load`: any mesh resumes what any other saved, and a failed save loses nothing."""

import errno
import os
import random
import shutil
import signal
import threading
import warnings
from pathlib import Path
from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import zoo
from hypothesis import given
from hypothesis import strategies as st
from parity import BOTH, DP2, ONE, TP2, TP3, TP4, assert_close, loss_of, mesh_id, own_rows, pair, randomized
from ranks import wide, wide_rows
from strategies import layouts
from torch.distributed.checkpoint import filesystem

import tpcompile
from tpcompile.checkpoint import saving
from tpcompile.tensors import boxes, pieces

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


def _optimizer(model, **options):
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3, **options)


def _train(model, optimizer, steps, mesh=None, name="phi3"):
    for step in steps:
        batch = zoo.batch(name, seed=step)
        loss_of(model, own_rows(batch, mesh) if mesh else batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def _first_half(mesh, folder):
    _, model = pair(lambda: zoo.build("phi3", layers=1), mesh)
    optimizer = _optimizer(model)
    _train(model, optimizer, range(2), mesh)
    optimizer.param_groups[0]["lr"] = 2e-2
    tpcompile.save(folder, model, optimizer, {"step": 2, "note": (1, "two")})


def _uninterrupted(steps):
    torch.manual_seed(0)
    dense = randomized(zoo.build("phi3", layers=1))
    optimizer = _optimizer(dense)
    _train(dense, optimizer, range(2))
    optimizer.param_groups[0]["lr"] = 2e-2
    _train(dense, optimizer, range(2, steps))
    return dense


def _resumed(mesh, folder):
    with torch.device("meta"):
        model = zoo.build("phi3", layers=1)
    optimizer = _optimizer(tpcompile.parallelize(model, mesh, backend="eager"), fused=mesh["dp"].size() > 1)
    extra = tpcompile.load(folder, model, optimizer)
    assert extra == {"step": 2, "note": (1, "two")}
    return model, optimizer, extra


def _second_half(mesh, folder):
    model, optimizer, _ = _resumed(mesh, folder)
    _train(model, optimizer, range(2, 4), mesh)
    state = tpcompile.full_state_dict(model)
    for name, expected in _uninterrupted(4).state_dict().items():
        assert_close(state[name], expected, name, 1e-4)


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    ranks.run(_first_half, BOTH, folder)
    return folder


@pytest.mark.parametrize(
    "shape",
    [TP3, DP2, pytest.param(TP4, marks=pytest.mark.wide), pytest.param((4, 1), marks=pytest.mark.wide)],
    ids=mesh_id,
)
def test_another_mesh_resumes_and_lands_on_the_dense_weights(ranks, saved, shape):
    ranks.run(_second_half, shape, saved)


def _saved_again(mesh, folder):
    tpcompile.save(folder, *_resumed(mesh, folder), wait=False).result()


@pytest.mark.parametrize(
    ("first", "between", "last"),
    [(parity.PP_DP, TP2, parity.PP3), *wide_rows((parity.PP2, parity.PP_TP, DP2), (BOTH, parity.PP3, parity.PP_TP))],
    ids=mesh_id,
)
def test_checkpoint_goes_from_stages_to_another_mesh_and_back(ranks, tmp_path, first, between, last):
    ranks.run(_first_half, first, tmp_path)
    ranks.run(_saved_again, between, tmp_path)
    ranks.run(_second_half, last, tmp_path)


def test_dense_model_loads_it_with_stock_dcp(saved):
    dense = zoo.build("phi3", layers=1)
    with warnings.catch_warnings(action="ignore"):
        dcp.load({"model": dense.state_dict()}, checkpoint_id=saved)
    for (name, actual), expected in zip(
        dense.state_dict().items(), _uninterrupted(2).state_dict().values(), strict=True
    ):
        assert_close(actual, expected, name, 1e-4)


def _bit_for_bit(mesh, folder):
    _, model = pair(lambda: zoo.build("llama-tied", layers=1, attention_dropout=0.3), mesh)
    optimizer = _optimizer(model)
    _train(model, optimizer, range(2), mesh)
    tpcompile.save(folder, model, optimizer)
    _train(model, optimizer, range(2, 4), mesh)
    expected = tpcompile.full_state_dict(model)
    optimizer = _optimizer(model)
    tpcompile.load(folder, model, optimizer)
    _train(model, optimizer, range(2, 4), mesh)
    assert all(torch.equal(value, expected[name]) for name, value in tpcompile.full_state_dict(model).items())


@pytest.mark.parametrize(
    "shape", wide([BOTH, TP4, parity.PP_DP], but=[BOTH, TP4]), ids=mesh_id
)  # on tp=4, KV heads are shared
def test_same_mesh_resumes_bit_for_bit_with_dropout(ranks, tmp_path, shape):
    ranks.run(_bit_for_bit, shape, tmp_path / "new" / "folder")


def _small(mesh, value):
    model = tpcompile.parallelize(plain.gated(), mesh, backend="eager")
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, value)
    return model


def _values(model):
    return {value for tensor in tpcompile.full_state_dict(model).values() for value in tensor.unique().tolist()}


def _save_small(mesh, folder, value, fault=None):
    model, write = _small(mesh, value), filesystem._write_item

    def failing(*args, **kwargs):
        write(*args, **kwargs)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with mock.patch.object(filesystem, "_write_item", failing if fault and dist.get_rank() == 1 else write):
        if fault == "full":
            with pytest.raises((OSError, RuntimeError), match="No space left"):
                tpcompile.save(folder, model, extra=value)
        else:
            tpcompile.save(folder, model, extra=value)


def _load_small(mesh, folder):
    model = _small(mesh, 9)
    return tpcompile.load(folder, model), _values(model)


@pytest.mark.slow
def test_full_disk_or_killed_rank_leaves_the_previous_checkpoint(ranks, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    ranks.run(_save_small, BOTH, tmp_path, 1)
    ranks.run(_save_small, BOTH, tmp_path, 2, "full")
    assert len(list(tmp_path.glob("data-*"))) == 1
    with pytest.raises(AssertionError, match=r"died|tensor axis"):
        ranks.run(_save_small, TP2, tmp_path, 3, "kill")
    assert ranks.run(_load_small, TP2, tmp_path)[0] == (1, {1})
    ranks.run(_save_small, TP2, tmp_path, 4)
    assert ranks.run(_load_small, DP2, tmp_path)[0] == (4, {4})
    assert len(list(tmp_path.glob("data-*"))) == 1 and (tmp_path / "notes.txt").read_text() == "mine"


def _order_of_a_commit(mesh, folder):
    _save_small(mesh, folder, 1)
    [old], fsync, flushed = folder.glob("data-*"), os.fsync, []

    def noting(descriptor):
        flushed.append((os.fstat(descriptor).st_ino, old.exists(), (folder / ".metadata").stat().st_ino))
        fsync(descriptor)

    before = (folder / ".metadata").stat().st_ino
    with mock.patch.object(os, "fsync", noting):
        _save_small(mesh, folder, 2)
    [new], after = folder.glob("data-*"), (folder / ".metadata").stat().st_ino
    assert {(each.stat().st_ino, True, before) for each in (new, *new.rglob("*"))} <= set(flushed)
    assert (folder.stat().st_ino, True, after) in flushed


def test_data_is_on_the_disk_before_its_index_and_that_before_the_old_data_goes(ranks, tmp_path):
    ranks.run(_order_of_a_commit, ONE, tmp_path)


def _refused(mesh, folder, message, model=None, with_optimizer=False):
    model = _small(mesh, 9) if model is None else tpcompile.parallelize(model, mesh, backend="eager")
    before = _values(model)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        tpcompile.load(folder, model, _optimizer(model) if with_optimizer else None)
    assert _values(model) == before


def test_damaged_or_unfitting_checkpoints_are_refused_before_any_change(ranks, tmp_path):
    good = tmp_path / "good"
    ranks.run(_save_small, BOTH, good, 1)
    damages = {
        "has 100 of its": lambda folder: os.truncate(next(folder.glob("data-*/3/*.distcp")), 100),
        "has 0 of its": lambda folder: shutil.rmtree(next(folder.glob("data-*/2"))),
        "no finished checkpoint": lambda folder: (folder / ".metadata").unlink(),
        "metadata is truncated": lambda folder: os.truncate(folder / ".metadata", 200),
    }
    for message, damage in damages.items():
        damage(shutil.copytree(good, tmp_path / message))
        ranks.run(_refused, TP2, tmp_path / message, message)
    ranks.run(_refused, TP2, good, "saved without an optimizer", with_optimizer=True)
    other = torch.nn.ModuleDict({"gate": torch.nn.Linear(3, 50), "side": torch.nn.Linear(2, 2, bias=False)})
    ranks.run(
        _refused, TP2, good, r"Missing: side.weight. Not in the model: up.weight.*gate.weight is \(50, 24\)", other
    )


def _flipped_bits(mesh, source, folder):
    """Each flip is refused on every rank with nothing changed, or is in a byte that means nothing."""
    model, rng, refused = tpcompile.parallelize(fixture_model(), mesh, backend="eager"), random.Random(0), 0
    optimizer = torch.optim.Adam(model.parameters())
    tpcompile.load(source, model, optimizer)
    if source != FIXTURE:  # the fixture's index has no checksum
        assert (source / ".metadata").read_bytes() != (FIXTURE / ".metadata").read_bytes()
    expected, moments = tpcompile.full_state_dict(model), [s["exp_avg"].full_tensor() for s in optimizer.state.values()]
    files = sorted(folder.rglob("*.distcp")) + [folder / ".metadata"] * (source != FIXTURE)
    for _ in range(60):
        file = rng.choice(files)
        good = (source / file.relative_to(folder)).read_bytes()
        at, bit = rng.randrange(len(good)), 1 << rng.randrange(8)
        for parameter in model.parameters():
            torch.nn.init.constant_(parameter, 9)
        if dist.get_rank() == 0:
            file.write_bytes(good[:at] + bytes([good[at] ^ bit]) + good[at + 1 :])
        dist.barrier(mesh.get_group("tp"))
        try:
            tpcompile.load(folder, model, optimizer)
            torch.testing.assert_close(tpcompile.full_state_dict(model), expected, rtol=0, atol=0)
        except ValueError as error:
            assert "is damaged" in str(error) and _values(model) == {9}
            refused += 1
        for state, moment in zip(optimizer.state.values(), moments, strict=True):
            assert torch.equal(state["exp_avg"].full_tensor(), moment)
        if dist.get_rank() == 0:
            file.write_bytes(good)
    return refused


def _save_fixture_again(mesh, folder):
    model = tpcompile.parallelize(fixture_model(), mesh, backend="eager")
    optimizer = torch.optim.Adam(model.parameters())
    tpcompile.save(folder, model, optimizer, tpcompile.load(FIXTURE, model, optimizer))


@pytest.mark.parametrize("released", [False, True])
def test_flipped_bit_is_refused_before_any_change(ranks, tmp_path, released):
    source = FIXTURE if released else tmp_path / "new"
    if not released:
        ranks.run(_save_fixture_again, TP2, source)
    first, second = ranks.run(_flipped_bits, TP2, source, shutil.copytree(source, tmp_path / "copy"))
    assert first == second >= 20


def _in_background(mesh, folder):
    _, model = pair(plain.LanguageModel, mesh)
    optimizer, batch = _optimizer(model), own_rows(plain.text_batch(), mesh)
    may_write, write, extra = threading.Event(), filesystem._write_item, {"step": 1}

    def step():
        model(**batch).backward()
        optimizer.step()
        return tpcompile.full_state_dict(model)

    def held_back(*args, **kwargs):
        assert may_write.wait(60)
        return write(*args, **kwargs)

    saved = step()
    model.zero_grad()
    with mock.patch.object(filesystem, "_write_item", held_back):
        future = tpcompile.save(folder, model, optimizer, extra, wait=False)
        extra["step"], following = 2, step()  # with its collectives, while nothing is written yet
        assert not future.done() and not (folder / ".metadata").exists()
        dist.barrier()
        may_write.set()
        assert tpcompile.load(folder, model, optimizer) == {"step": 1}  # it waits for the save
    assert future.result(0) is None
    torch.testing.assert_close(tpcompile.full_state_dict(model), saved, rtol=0, atol=0)
    model.zero_grad()
    torch.testing.assert_close(step(), following, rtol=0, atol=0)

    full = mock.Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    with (
        mock.patch.object(filesystem, "_write_item", full if dist.get_rank() == 1 else write),
        pytest.warns(RuntimeWarning, match="was not saved"),
        pytest.raises((OSError, RuntimeError), match="No space left"),
    ):
        tpcompile.save(folder, model, wait=False).result()
    assert tpcompile.load(folder, model) == {"step": 1} and len(list(folder.glob("data-*"))) == 1
    with pytest.raises(ValueError, match="Some ranks call save with wait=False"):
        tpcompile.save(folder, model, wait=dist.get_rank() > 0)


def test_training_goes_on_while_a_save_is_written(ranks, tmp_path):
    ranks.run(_in_background, BOTH, tmp_path)


def _from_the_future(mesh, folder):
    with mock.patch.object(saving, "FORMAT", 3):
        _save_small(mesh, folder, 1)
    _refused(mesh, folder, "has format 3")


def test_newer_format_is_refused(ranks, tmp_path):
    ranks.run(_from_the_future, ONE, tmp_path)


def fixture_model():
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.ReLU(), torch.nn.Linear(5, 3))


def _format_1(mesh):
    """Saved on 2×2, with parameters that count up from 0, after one Adam step at lr=0 with gradients of twice that."""
    model = tpcompile.parallelize(fixture_model(), mesh, backend="eager")
    optimizer = torch.optim.Adam(model.parameters())
    assert tpcompile.load(FIXTURE, model, optimizer) == {"step": 1}
    for parameter in model.parameters():
        expected = torch.arange(parameter.numel()).float().view(parameter.shape)
        assert torch.equal(parameter.full_tensor(), expected) and optimizer.state[parameter]["step"] == 1
        assert_close(optimizer.state[parameter]["exp_avg"], 0.2 * expected)
    assert optimizer.param_groups[0]["lr"] == 0


def test_format_1_still_opens(ranks):
    ranks.run(_format_1, TP3)


@given(data=st.data())
def test_boxes_describe_the_piece_and_cover_the_tensor_once(data):
    every = data.draw(layouts())
    dense = torch.arange(1, 1 + torch.Size(every[0].shape).numel()).view(every[0].shape)
    writers = torch.zeros_like(dense)
    for layout in every:
        piece = torch.zeros(layout.piece_numel, dtype=dense.dtype)
        for box in boxes.held(layout):
            box.within(piece).copy_(dense[box.index])
        assert torch.equal(piece, pieces.piece_of(dense, layout))
        written = {tuple(item.index.offset) for item in boxes.write_items("", layout, torch.float32)}
        for box in (box for box in boxes.held(layout) if box.offsets in written):
            writers[box.index] += 1
    assert (writers == 1).all()


def _compiled(mesh, folder):
    model = _small(mesh, 3)
    compiled = torch.compile(model, backend="tpcompile_eager")
    tpcompile.save(folder / "new", compiled)
    tpcompile.export(folder / "export", compiled)
    assert list(tpcompile.full_state_dict(compiled)) == list(model.state_dict())
    assert _load_small(mesh, folder / "new")[1] == {3}
    tpcompile.load_weights(_small(mesh, 9), folder / "export")
    with mock.patch.object(saving, "uncompiled", lambda model: model):
        tpcompile.save(folder / "prefixed", compiled)
    for name in ("new", "prefixed"):
        other = torch.compile(_small(mesh, 9), backend="tpcompile_eager")
        tpcompile.load(folder / name, other)
        assert _values(other) == {3}


def test_compiled_model_is_saved_under_the_dense_keys(ranks, tmp_path):
    ranks.run(_compiled, TP2, tmp_path)
