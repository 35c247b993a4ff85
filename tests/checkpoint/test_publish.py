"""An export over an earlier one gives the old model or the new, wherever it is stopped."""

import contextlib
import copy
import itertools
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
import zoo
from parity import ONE, randomized

import tpcompile
from tpcompile.checkpoint import publish

IDS = torch.tensor([[3, 4, 5]])


class _Killed(BaseException):
    pass


def _logits(folder):
    with torch.no_grad():
        return hf.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


def _exporter(mesh, base, kind, seed):
    """A function that exports to a folder, and the logits of what it writes."""
    dense = hf.AutoModelForCausalLM.from_pretrained(base, rms_norm_eps=0.5 if kind == "other config" else 1e-6)
    if kind in ("adapter", "merged"):
        torch.manual_seed(seed)
        dense = peft.get_peft_model(dense, peft.LoraConfig(r=2, init_lora_weights=False))
    else:
        randomized(dense, seed)
    model = tpcompile.parallelize(copy.deepcopy(dense), mesh, backend="eager")

    def export(folder):
        if kind == "pickled":
            dense.config.save_pretrained(folder)
            return torch.save(dense.state_dict(), folder / "pytorch_model.bin")
        with mock.patch("tpcompile.checkpoint.export._FILE_BYTES", 2**30 if kind == "one file" else 2**16):
            tpcompile.export(folder, model, merge_lora=kind == "merged")

    return export, dense.eval()(IDS).logits.detach()


def _stopped_everywhere(mesh, root, old, new, may_refuse):
    zoo.build("llama", layers=1).save_pretrained(root / "base")
    (export_old, before), (export_new, after) = (_exporter(mesh, root / "base", *each) for each in ((old, 1), (new, 2)))
    export_old(root / "old")
    (root / "old" / "tokenizer.json").write_text("mine")
    run = publish._run
    for stop in itertools.count():

        def until_killed(steps, stop=stop):
            if len(steps) <= stop:
                return run(steps)
            run(steps[:stop])
            raise _Killed

        folder = shutil.copytree(root / "old", root / str(stop))
        try:
            with mock.patch.object(publish, "_run", until_killed):
                export_new(folder)
            break
        except _Killed:
            pass
        try:
            found = _logits(folder)
        except (OSError, ValueError):
            assert may_refuse and [*folder.glob(".export-*/old/*"), *folder.glob("replaced-*/*")]
            continue
        assert any(torch.allclose(found, want, atol=1e-5) for want in (before, after)), stop
    assert stop > 1 and not torch.allclose(before, after, atol=1e-3)
    torch.testing.assert_close(_logits(folder), after)
    export_new(root / "fresh")
    for pattern in "*.safetensors*", "config.json", "adapter*", ".*":
        assert len(list(folder.glob(pattern))) == len(list((root / "fresh").glob(pattern))), pattern
    assert (folder / "tokenizer.json").read_text() == "mine"
    kept = [_logits(each) for each in folder.glob("replaced-*")]
    torch.testing.assert_close(kept, [before] * (new == "adapter"))


@pytest.mark.parametrize(
    ("old", "new", "may_refuse"),
    [
        ("shards", "shards", False),
        ("one file", "shards", False),
        ("shards", "one file", False),
        ("shards", "other config", True),
        ("pickled", "other config", True),
        ("adapter", "merged", True),
        ("merged", "adapter", True),
    ],
)
def test_killed_at_any_step(ranks, tmp_path, old, new, may_refuse):
    ranks.run(_stopped_everywhere, ONE, tmp_path, old, new, may_refuse)


def _interrupted_beside_the_base(mesh, root):
    zoo.build("llama", layers=1).save_pretrained(root)
    weights, move, calls = (root / "model.safetensors").read_bytes(), publish._move, itertools.count()
    export, expected = _exporter(mesh, root, "adapter", 1)

    def interrupted_once(*paths):
        if next(calls) == 1:
            raise KeyboardInterrupt
        move(*paths)

    with mock.patch.object(publish, "_move", interrupted_once), pytest.raises(KeyboardInterrupt):
        export(root)
    torch.testing.assert_close(_logits(root), expected)
    assert (root / "model.safetensors").read_bytes() == weights and not list(root.glob(".export-*"))


def test_ctrl_c_completes_the_move_and_an_adapter_keeps_its_base(ranks, tmp_path):
    ranks.run(_interrupted_beside_the_base, ONE, tmp_path)


def _base_under_a_stale_name(mesh, root):
    zoo.build("llama", layers=1).save_pretrained(root / "base")
    with contextlib.chdir(root):
        export, _ = _exporter(mesh, "base", "adapter", 1)
    _exporter(mesh, root / "base", "pickled", 2)[0](root / "pickled")
    for folder in shutil.copytree(root / "base", root / "copy"), root / "base", root / "pickled":
        before = set(folder.iterdir())
        with pytest.warns(UserWarning, match="holds a whole model too"):
            export(folder)
        assert before < set(folder.iterdir())


def test_adapter_deletes_no_model_that_may_be_its_base(ranks, tmp_path):
    ranks.run(_base_under_a_stale_name, ONE, tmp_path)
