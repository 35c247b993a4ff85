"""Each feature against the dense model under Inductor, the default backend. Most other tests run the graph as it is.

A 4-bit base has its case in checkpoint/test_quantized.py, and the trainers have theirs in integrations/test_trl.py.
"""

import contextlib

import parity
import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import CP2, DP2, TP2, on_device, own_rows, pair

import tpcompile
from tpcompile.tensors.sharded import stored_bytes

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
REPLICAS = (2, 1, 1)


def _llama(name="llama", **changes):
    return zoo.build(name, layers=1, use_cache=False, **changes)


def _adapted():
    model = zoo.adapted("llama", layers=1)
    model.config.use_cache = False
    return model


def _packed():
    ids, places = zoo.batch()["input_ids"], torch.arange(parity.TOKENS)
    positions = torch.stack([places % length for length in (3, 4, 6, 11)])
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions < 1, -100)}


def _outside(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


#: The mesh, the model, the options, and a collective that its forward must send.
FEATURES = {
    "tp": (TP2, _llama, {}, "all_reduce"),
    "sequence_parallel": (TP2, _llama, {"sequence_parallel": True, "recompute": "selective"}, "all_gather"),
    "dp": (DP2, lambda: _llama("llama-tied"), {"recompute": "full"}, "all_gather"),
    "keep_weights": (DP2, _llama, {"keep_weights": True}, "all_gather"),
    "cp": (CP2, _llama, {}, "all_to_all"),
    "experts": (TP2, lambda: _llama("mixtral"), {}, "all_reduce"),
    "expert_parallel": (DP2, lambda: _llama("mixtral"), {"expert_parallel": True}, "all_to_all"),
    "lora_over_tp": (TP2, _adapted, {}, "all_reduce"),
    "lora_over_dp": (DP2, _adapted, {}, "all_gather"),
    "keep_logits": (TP2, _llama, {"keep_logits": True}, "all_gather"),
}


def _ran(step):
    """The names of a step's ops and collectives, without their underscores. Inductor's code must be among them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    names = " ".join({event.name() for event in profile.profiler.kineto_results.events()})
    assert "CompiledFxGraph" in names and "aten::silu" not in names
    return names.replace("_", "")


def _compare(mesh, build, batches, loss_of=parity.loss_of, **options):
    dense, model = pair(build, mesh, backend="inductor", **options)
    parity.compare_training(mesh, dense, model, on_device(batches, mesh), loss_of=loss_of)
    assert sum(map(stored_bytes, model.parameters())) < 0.6 * sum(map(stored_bytes, dense.parameters()))
    return model, _ran(lambda: loss_of(model, own_rows(on_device(batches[0], mesh), mesh)))


def _feature(mesh, name):
    _, build, options, collective = FEATURES[name]
    _, ran = _compare(mesh, build, [zoo.batch(seed=seed) for seed in range(2)], **options)
    assert collective.replace("_", "") in ran


@pytest.mark.parametrize("name", FEATURES)
def test_feature_trains_like_dense(device_ranks, name):
    device_ranks.run(_feature, FEATURES[name][0], name)


def _packed_rows(mesh):
    model, _ = _compare(mesh, _llama, [_packed()])
    assert parity.masks_of(model) == ["formula"]


def test_packed_rows(device_ranks):
    device_ranks.run(_packed_rows, TP2)


def _loss_outside(mesh):
    _compare(mesh, _llama, [zoo.batch(seed=seed) for seed in range(2)], _outside)


def test_loss_outside_the_model(device_ranks):
    device_ranks.run(_loss_outside, TP2)


def _mixed_precision(mesh):
    dense, model = pair(_llama, mesh, backend="inductor", param_dtype=torch.bfloat16)
    batch = on_device(zoo.batch(padded=False), mesh)
    parity.assert_as_close_as_autocast(mesh, dense, model, batch, torch.bfloat16)
    assert "allgather" in _ran(lambda: model(**own_rows(batch, mesh)))


def test_mixed_precision(device_ranks):
    device_ranks.run(_mixed_precision, DP2)


def _accumulating(mesh):
    dense, model = pair(_llama, mesh, backend="inductor")
    for defers in (True, False):
        batch = on_device(zoo.batch(seed=int(defers)), mesh)
        dense(**batch).loss.backward()
        with tpcompile.no_sync(model) if defers else contextlib.nullcontext():
            model(**own_rows(batch, mesh)).loss.backward()
    parity.assert_same_gradients(model, dense)
    _ran(lambda: model(**own_rows(batch, mesh)))


def test_replicas_accumulate(device_ranks):
    device_ranks.run(_accumulating, REPLICAS)


def _generating(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=1).eval(), mesh, backend="inductor")
    prompt = {"input_ids": on_device(zoo.batch(), mesh)["input_ids"][:2, 2:], "max_new_tokens": 2}
    assert model.generate(**prompt).equal(dense.generate(**prompt))
    assert "allreduce" in _ran(lambda: model.generate(**prompt))
    prompt |= {"max_new_tokens": 7, "min_new_tokens": 7, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = model.generate(**prompt, cache_implementation="static"), dense.generate(**prompt)
    parity.assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))  # on a GPU, from a CUDA graph


def test_greedy_generation(device_ranks):
    device_ranks.run(_generating, TP2)
