"""Several ranks against the dense model, on NCCL under `make test-gpu`. `make test-wide` rehearses them on gloo.

Ranks that share a GPU take turns on it, so each collective ends long after its start, and a missing wait would show.
"""

import contextlib

import parity
import peft
import pytest
import random_models
import torch
import torch.distributed as dist
import transformers
import zoo
from parity import BOTH, CP2, CP_TP, DP2, DP_CP, ONE, TP2, TP3, assert_close, mesh_id, on_device, own_rows, pair
from ranks import BACKEND

import tpcompile

pytestmark = [pytest.mark.gpu, pytest.mark.wide]
REPLICAS = (2, 2, 1)


def _batches(mesh, name="llama", count=2, **options):
    return [on_device(zoo.batch(name, seed, **options), mesh) for seed in range(count)]


def _assert_is_split(model, dense, share):
    assert sum(p.piece.numel() for p in model.parameters()) < share * sum(p.numel() for p in dense.parameters())


def _wide(name="llama", layers=2, **changes):
    """With heads that the fused attention kernels take."""
    sizes = {48: 256, 12: 64, 100: 512}
    wider = {key: sizes[size] for key, size in zoo.MODELS[name][2].items() if type(size) is int and size in sizes}
    return zoo.build(name, layers=layers, **wider, use_cache=False, **changes)


def _with_experts():
    """Each token takes all of them, so that rounding changes no route."""
    return _wide("mixtral", num_local_experts=3, num_experts_per_tok=3)


def _with_adapters():
    return peft.get_peft_model(_wide(), peft.LoraConfig(r=8, target_modules="all-linear"))


def _half(mesh, name, dtype, padded, checkpointed, options):
    with zoo.expected_breaks(name):
        build = {"lora": _with_adapters, "experts": _with_experts}.get(name, lambda: _wide(name))
        dense, model = pair(build, mesh, backend=BACKEND, param_dtype=dtype, **options)
        if checkpointed:
            model.gradient_checkpointing_enable()
            model.disable_input_require_grads()
        for batch in _batches(mesh, tokens=136, padded=padded):
            parity.assert_as_close_as_autocast(mesh, dense, model, batch, dtype)
    _assert_is_split(model, dense, 0.6)


@pytest.mark.parametrize(
    ("shape", "name", "dtype", "padded", "checkpointed", "options"),
    [
        (BOTH, "llama", torch.bfloat16, False, True, {"sequence_parallel": True}),
        (TP2, "llama", torch.bfloat16, True, False, {}),
        (DP2, "llama-tied", torch.float16, False, False, {}),
        (BOTH, "lora", torch.bfloat16, False, True, {}),
        (TP3, "experts", torch.bfloat16, False, False, {}),
        (BOTH, "experts", torch.bfloat16, False, True, {"expert_parallel": True}),
        (CP_TP, "llama", torch.bfloat16, False, False, {"sequence_parallel": True, "recompute": "selective"}),
        (TP2, "gemma2", torch.bfloat16, True, False, {}),
        (TP2, "gpt2", torch.bfloat16, False, False, {}),
        (TP2, "bert", torch.bfloat16, True, False, {}),
    ],
    ids=mesh_id,
)
def test_half_precision_is_as_close_as_autocast(device_ranks, shape, name, dtype, padded, checkpointed, options):
    device_ranks.run(_half, shape, name, dtype, padded, checkpointed, options)


def _long_rows(mesh, name, options):
    """Enough tokens for several chunks of the loss, and for tiles of attention that are full, partial and hidden."""
    sizes = {"vocab_size": 1003, "sliding_window": 400}
    dense, model = pair(lambda: _wide(name, 1, **sizes), mesh, backend=BACKEND, param_dtype=torch.bfloat16, **options)
    places = torch.arange(1301)
    for length in (500, 777):
        ids = torch.randint(1003, (2, len(places)), generator=torch.Generator().manual_seed(length))
        positions = torch.stack([places % length, places % (length + 301)])
        batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions < 60, -100)}
        parity.assert_as_close_as_autocast(mesh, dense, model, on_device(batch, mesh), torch.bfloat16)
    assert parity.masks_of(model) == ["formula"]


@pytest.mark.parametrize(
    ("shape", "name", "options"),
    [(ONE, "llama", {}), (TP2, "mistral", {"recompute": "full"}), (CP2, "mistral", {})],
    ids=mesh_id,
)
def test_long_packed_rows(device_ranks, shape, name, options):
    device_ranks.run(_long_rows, shape, name, options)


def _training(mesh, name, layers, options):
    with zoo.expected_breaks(name):
        cache = {"use_cache": False} if "cp" in mesh.mesh_dim_names else {}
        dense, model = pair(lambda: zoo.build(name, layers=layers, **cache), mesh, **options)
        parity.compare_training(mesh, dense, model, _batches(mesh, name), _fused)
    _assert_is_split(model, dense, 0.6)


def _fused(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3, fused=True)


@pytest.mark.parametrize(
    ("shape", "name", "options"),
    [
        (BOTH, "llama-tied", {"backend": BACKEND}),
        (BOTH, "llama", {"sequence_parallel": True, "keep_weights": True}),
        (REPLICAS, "llama", {}),
        (REPLICAS, "gpt-oss", {"expert_parallel": True}),
        (DP_CP, "mixtral", {"expert_parallel": True, "recompute": "full"}),
        (TP3, "llama-9-heads", {"sequence_parallel": True}),
    ],
    ids=mesh_id,
)
def test_meshes_and_options_train_like_dense(device_ranks, shape, name, options):
    device_ranks.run(_training, shape, name, 4, options)


def _accumulating(mesh):
    dense, model = pair(lambda: zoo.build("llama"), mesh)
    for index, batch in enumerate(_batches(mesh, count=3)):
        dense(**batch).loss.backward()
        with tpcompile.no_sync(model) if index == 1 else contextlib.nullcontext():
            model(**own_rows(batch, mesh)).loss.backward()
    parity.assert_same_gradients(model, dense)


def test_gradients_accumulate(device_ranks):
    device_ranks.run(_accumulating, REPLICAS)


def _overflowing(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=1), mesh, param_dtype=torch.float16)
    scaler, optimizer = torch.amp.GradScaler(mesh.device_type, 1024), _fused(model.parameters())
    scaler.scale(model(**own_rows(_batches(mesh)[0], mesh)).loss).backward()
    if dist.get_rank() == 3:
        model.lm_head.weight.grad.piece[0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 512 and model.lm_head.weight.full_tensor().equal(dense.lm_head.weight)


def test_all_ranks_skip_a_step_that_overflows_on_one(device_ranks):
    device_ranks.run(_overflowing, BOTH)


def _with_dropout(mesh, backend):
    """Returns the gradients of the weights that tp peers replicate, which must be equal to the bit."""
    _, model = pair(lambda: _wide("gpt2", 1, attn_pdrop=0.3, resid_pdrop=0.3), mesh, backend=backend)
    batch, gradients = _batches(mesh, tokens=24, padded=False)[0], []
    for seed, checkpointed in ((1, False), (0, False), (0, True)):
        if checkpointed:
            model.gradient_checkpointing_enable()
        torch.manual_seed(10 * seed + dist.get_rank())
        model.zero_grad()
        model(**batch).loss.backward()
        gradients.append(model.transformer.wpe.weight.grad.full_tensor())
    assert not torch.allclose(gradients[0], gradients[1], atol=1e-2 * gradients[1].abs().max())
    assert_close(gradients[2], gradients[1])
    return [p.grad.piece.tolist() for p in model.parameters() if p.shard.layout.cut is None]


@pytest.mark.parametrize("backend", dict.fromkeys(["eager", BACKEND]))
def test_peers_and_recomputation_share_dropout_masks(device_ranks, backend):
    first, second = device_ranks.run(_with_dropout, TP2, backend)
    assert first and first == second


def _generating(mesh):
    dense, model = pair(lambda: zoo.build("llama").eval(), mesh)
    prompt = {"input_ids": _batches(mesh)[0]["input_ids"][:2, 2:], "max_new_tokens": 4}
    assert model.generate(**prompt).equal(dense.generate(**prompt))
    return model.generate(**prompt, do_sample=True).tolist()


def test_generation_is_greedy_like_dense_and_samples_alike_on_peers(device_ranks):
    first, second = device_ranks.run(_generating, TP2)
    assert first == second


def _steps(mesh, folder, batches):
    """The dense model takes all the steps, and ours the last, from a checkpoint unless it is the first."""
    dense, model = pair(lambda: zoo.build("llama-tied"), mesh)
    theirs, ours = _fused(dense.parameters()), _fused(model.parameters())
    if batches > 1:
        tpcompile.load(folder / "checkpoint", model, ours)
    for batch in _batches(mesh, count=batches):
        theirs.zero_grad()
        dense(**batch).loss.backward()
        theirs.step()
    model(**own_rows(batch, mesh)).loss.backward()
    ours.step()
    written = tpcompile.save(folder / "checkpoint", model, ours, wait=False)
    tpcompile.export(folder / "export", model)
    written.result()
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder / "export").to(mesh.device_type)
    for loaded in (stock, tpcompile.from_pretrained(folder / "export", mesh, backend="eager")):
        for (name, actual), expected in zip(loaded.named_parameters(), dense.parameters(), strict=True):
            assert_close(actual, expected, name, 1e-4)


def test_checkpoint_resumes_on_another_mesh_and_exports(device_ranks, tmp_path):
    device_ranks.run(_steps, BOTH, tmp_path, 1)
    device_ranks.run(_steps, TP3, tmp_path, 2)


def _verified(mesh):
    model = parity.randomized(zoo.build("llama", layers=1, use_cache=False))
    assert tpcompile.verify(model, mesh, zoo.batch(), strict=True).gradients == len(list(model.parameters()))


def test_verify_passes(device_ranks):
    device_ranks.run(_verified, CP_TP)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_architecture_trains_like_dense(device_ranks, name):
    device_ranks.run(_training, BOTH, name, 2 if name == "gpt-neo" else 1, {})  # its layers come in pairs


@pytest.mark.parametrize(
    ("seed", "mode"),
    [*((seed, None) for seed in range(16)), (16, "inductor"), (17, "inductor")],
)
def test_random_model(device_ranks, seed, mode):
    random_models.check(device_ranks, seed, mode)


@pytest.mark.parametrize(("seed", "mode"), [(0, None), (1, None), (2, "inductor"), (3, "inductor")])
def test_random_model_with_dropout(device_ranks, seed, mode):
    random_models.check(device_ranks, seed, mode, dropout=True)
