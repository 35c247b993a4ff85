"""Models that take images or sounds beside their text: both towers are split, whatever breaks the graph."""

import contextlib
import warnings

import parity
import pytest
import shrunk
import torch
import transformers as hf
from parity import BOTH, DP2, TP2, assert_close, compare_step, masks_of, pair
from ranks import wide
from torch._dynamo.utils import counters

import tpcompile
from tpcompile.checkpoint.huggingface import with_adapters
from tpcompile.ops.head_loss import head_loss
from tpcompile.runtime.call.model import runtime_of

#: Whether each reads sizes from its data, and so must break the graph.
READS_SIZES = {"llava": False, "gemma3": False, "qwen2_5_vl": True, "qwen3_vl": True, "qwen2_audio": True}


def _pair(mesh, name, **options):
    return pair(lambda: shrunk.built(name + shrunk.WITH_MEDIA), mesh, **options)


def _batch(dense, name, **sizes):
    return shrunk.batch(dense, name + shrunk.WITH_MEDIA, **sizes)


@contextlib.contextmanager
def _only_breaks(name):
    with warnings.catch_warnings(record=True, action="always", category=tpcompile.FallbackWarning) as caught:
        yield
    fallbacks = (str(each.message) for each in caught if each.category is tpcompile.FallbackWarning)
    notes = [note for each in fallbacks for note in each.split("\n- ")[1:]]
    assert bool(notes) == READS_SIZES[name] and all(note.startswith("A graph break") for note in notes), notes


def _step(mesh, name):
    dense, model = _pair(mesh, name)
    with _only_breaks(name):
        step = compare_step(mesh, dense, model, _batch(dense, name), 2e-4)
    graphs = [each.rewritten for each in runtime_of(model).last_graphs]
    assert (len(graphs) > 1) == READS_SIZES[name]
    assert sum(node.target is head_loss for graph in graphs for node in graph.nodes) == 1
    return step


@pytest.mark.parametrize("name", wide(READS_SIZES, but=["llava"]))
def test_both_towers_are_split_and_the_loss_is_fused(ranks, name):
    for step in ranks.run(_step, TP2, name):
        assert step.work_share <= 0.55 and step.forward.counts["all_gather"] == 1  # the loss's


def _sizes(mesh, name):
    dense, model = _pair(mesh, name)
    compiled = []
    with _only_breaks(name):
        for grid in [(4, 4), (16, 18), (6, 10), (8, 12), (2, 14), (30, 6)]:
            batch, before = _batch(dense, name, grid=grid), counters["stats"]["unique_graphs"]
            losses = [each(**batch).loss for each in (model, dense)]
            sum(losses).backward()
            assert_close(losses[0].detach(), losses[1].detach())
            parity.assert_same_gradients(model, dense, 2e-4)
            compiled.append(counters["stats"]["unique_graphs"] - before)
    assert masks_of(model)[:2] == ["formula"] * 2  # the tower's
    return compiled


@pytest.mark.wide
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_only_the_first_two_image_sizes_compile(ranks, name):
    for compiled in ranks.run(_sizes, TP2, name):
        assert compiled[2:] == [0] * 4


def _too_few_placeholders(mesh):
    dense, model = _pair(mesh, "llava")
    batch = _batch(dense, "llava")
    batch["input_ids"][:, 2] = 5
    with pytest.raises(RuntimeError, match=r"inputs failed .* get_placeholder_mask"):
        model(**batch)


@pytest.mark.wide
def test_a_failed_check_names_its_place(ranks):
    ranks.run(_too_few_placeholders, TP2)


def _loaded(mesh, name, folder):
    dense = with_adapters(hf.AutoModelForMultimodalLM.from_pretrained(folder), 4)
    model = tpcompile.from_pretrained(folder, mesh, lora=4, backend="eager")
    assert sum(p.shard.layout.provisional for p in model.parameters()) <= 2  # nothing reads an adapter of Gemma's
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        if theirs.requires_grad:
            theirs.data = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(0)) / 10
            ours.detach().copy_(theirs.data)
    batch = _batch(dense, name)
    with _only_breaks(name):
        compare_step(mesh, dense.train(), model.train(), batch, 2e-4)
        prompt = {key: value for key, value in batch.items() if key != "labels"} | {"use_cache": True}
        ours, theirs = (each.eval().generate(**prompt, max_new_tokens=3, do_sample=False) for each in (model, dense))
    assert torch.equal(ours, theirs)


@pytest.mark.wide
@pytest.mark.parametrize("name", READS_SIZES)
def test_loads_with_adapters_trains_and_generates(ranks, name, tmp_path):
    parity.randomized(shrunk.built(name + shrunk.WITH_MEDIA)).save_pretrained(tmp_path)
    ranks.run(_loaded, TP2, name, tmp_path)


def _one_rank_has_images(mesh, name):
    dense, model = _pair(mesh, name)
    ids = torch.arange(3, 15)[None]
    batches = [_batch(dense, name, rows=1), {"input_ids": ids, "labels": ids}]
    counts = [(each["labels"][:, 1:] != -100).sum() for each in batches]
    expected = sum(dense(**each).loss * count for each, count in zip(batches, counts, strict=True)) / sum(counts)
    with warnings.catch_warnings(action="ignore", category=tpcompile.FallbackWarning):
        actual = model(**batches[mesh["dp"].get_local_rank()]).loss
    (expected + actual).backward()
    assert_close(actual.detach(), expected.detach())
    parity.assert_same_gradients(model, dense, 2e-4)


@pytest.mark.wide
@pytest.mark.parametrize(("name", "shape"), [("qwen2_5_vl", BOTH), ("qwen2_audio", DP2), ("gemma3", DP2)])
def test_a_rank_with_text_alone_trains_beside_one_with_media(ranks, name, shape):
    ranks.run(_one_rank_has_images, shape, name)


@pytest.mark.parametrize("name", wide(READS_SIZES, but=["qwen2_audio"]))
def test_explain_makes_up_media_and_shows_both_towers_split(name):
    with torch.device("meta"):
        model = shrunk.built(name + shrunk.WITH_MEDIA)
    text = tpcompile.explain(model, tp=2).text(full=True)
    assert "Gathered" not in text and "head_loss" in text and ("graph break" in text) == READS_SIZES[name]
    assert all(tower in text for tower in ("language_model", "audio_tower" if "audio" in name else "vis"))
