"""What a GPU runs. `make test-gpu` runs it on CUDA through Inductor, and `make test` on the CPU, uncompiled."""

import contextlib
from unittest import mock

import parity
import pytest
import torch
import torch.distributed as dist
import zoo
from parity import DP2, TP2, masks_of, mesh_id, pair
from ranks import BACKEND, DEVICE
from torch.distributed.device_mesh import DeviceMesh

import tpcompile

pytestmark = pytest.mark.gpu
READS = {f"aten::{name}" for name in ["item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "masked_select"]}


def _llama(kv_heads=2):
    return zoo.build("llama", layers=1, head_dim=32, num_key_value_heads=kv_heads, use_cache=False)


def _batch(seed=0, padded=True):
    return {name: tensor.to(DEVICE) for name, tensor in zoo.batch(seed=seed, padded=padded).items()}


def _reads_a_value(event):
    """Whether the op would make the host wait on a GPU. Inside another op, a read belongs to that op's CPU kernel."""
    inside_a_kernel = event.cpu_parent is not None and event.cpu_parent.name.startswith("aten::")
    return event.name in READS and not inside_a_kernel


@contextlib.contextmanager
def _host_never_waits():
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            yield profile
    finally:
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    if DEVICE == "cpu" and (reads := [event.name for event in profile.events() if _reads_a_value(event)]):
        raise RuntimeError(f"called {reads}, which are synchronizing on a GPU")


@pytest.mark.parametrize("read", [float, bool, torch.nonzero, lambda x: x.equal(-x)])
def test_a_wait_of_the_host_is_noticed(read):
    one = torch.ones(1, device=DEVICE)
    with pytest.raises(RuntimeError, match="synchronizing"), _host_never_waits():
        read(one)


@pytest.fixture
def one_rank():
    with mock.patch.object(torch.cuda, "is_available", lambda: DEVICE == "cuda"):
        mesh = tpcompile.init_mesh()
    yield mesh
    dist.destroy_process_group()


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_one_rank_in_bf16_keeps_flash_attention_and_never_waits_for_the_device(one_rank, kv_heads):
    """One KV head is what each rank of an 8B has at tp=8. Repeating it gives a view, where two heads give a copy."""
    assert one_rank.device_type == DEVICE and ("nccl" in dist.get_backend_config()) == (DEVICE == "cuda")
    dense, model = pair(lambda: _llama(kv_heads), one_rank, backend=BACKEND, param_dtype=torch.bfloat16)
    batch, optimizer = _batch(padded=False), torch.optim.AdamW(model.parameters(), 0, fused=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        dense(**batch).loss.backward()

    def step():
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        optimizer.step()

    step()
    with _host_never_waits() as profile:
        step()
    assert any("flash_attention" in event.name or "cudnn_attention" in event.name for event in profile.events())
    assert masks_of(model) == ["causal"]
    parity.assert_same_gradients(model, dense, 0.08)  # bf16 has 8 bits


def _on_one_device(mesh):
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    return DeviceMesh(DEVICE, mesh.mesh, mesh_dim_names=mesh.mesh_dim_names)


def _sharing_the_device(mesh, options):
    mesh = _on_one_device(mesh)
    dense, model = pair(_llama, mesh, backend=BACKEND, **options)
    parity.compare_training(mesh, dense, model, [_batch(seed) for seed in range(2)])
    assert sum(parameter.piece.numel() for parameter in model.parameters()) < 0.52 * dense.num_parameters()


@pytest.mark.parametrize(("shape", "options"), [(TP2, {}), (TP2, {"sequence_parallel": True}), (DP2, {})], ids=mesh_id)
def test_two_gloo_ranks_on_one_device_train_like_dense(two_ranks, shape, options):
    two_ranks.run(_sharing_the_device, shape, options)


def _checkpointed_in_bf16(mesh):
    mesh, batch = _on_one_device(mesh), _batch(padded=False)
    dense, model = pair(_llama, mesh, backend=BACKEND, param_dtype=torch.bfloat16, sequence_parallel=True)
    model.gradient_checkpointing_enable()
    with torch.autocast(DEVICE, torch.bfloat16):
        dense.train()(**batch).loss.backward()
    model.train()(**batch).loss.backward()
    assert masks_of(model) == ["causal"]
    parity.assert_same_gradients(model, dense, 0.08)


def test_recipes_options_with_one_kv_head_for_each_rank(two_ranks):
    two_ranks.run(_checkpointed_in_bf16, TP2)


def _packed(mesh, recompute):
    mesh, places = _on_one_device(mesh), torch.arange(300, device=DEVICE)
    dense, model = pair(_llama, mesh, backend=BACKEND, recompute=recompute)
    for length in (70, 140):
        ids = torch.randint(zoo.VOCABULARY, (2, 300), generator=torch.Generator().manual_seed(length)).to(DEVICE)
        positions = torch.stack([places % length, places % (length + 101)])
        batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions < 30, -100)}
        losses = dense(**batch).loss, model(**batch).loss
        sum(losses).backward()
        parity.assert_close(losses[1].detach(), losses[0].detach())
        parity.assert_same_gradients(model, dense, 1e-4)
    assert masks_of(model) == ["formula"]


@pytest.mark.parametrize("recompute", [None, "selective"])
def test_packed_rows_with_ignored_prompts(two_ranks, recompute):
    two_ranks.run(_packed, TP2, recompute)
