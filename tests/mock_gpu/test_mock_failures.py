"""Time-outs, lack of memory, and GPUs without bf16."""

import contextlib
import gc
from datetime import timedelta

import pytest
import torch
from commands import run
from rehearsal import GIB, LLAMA_8B, as_first_rank, llama, mesh_of, parallelized, text, traced, training_step

import tpcompile
from tpcompile.distributed import collectives
from tpcompile.distributed.mesh import axes_of


def _timeouts(mesh):
    return {group._get_backend(torch.device("cuda")).options._timeout for group in mesh.get_all_groups()}


def test_time_out_is_ten_minutes_or_the_users():
    mesh = tpcompile.init_mesh()
    try:
        assert _timeouts(mesh) == {timedelta(minutes=10)}
    finally:
        torch.distributed.destroy_process_group()
    with as_first_rank(4, timeout=timedelta(minutes=3)):
        assert _timeouts(tpcompile.init_mesh(2, 2)) == {timedelta(minutes=3)}
        assert _timeouts(tpcompile.init_mesh(2, 2, timeout=timedelta(minutes=1))) == {timedelta(minutes=1)}


@contextlib.contextmanager
def _room_for(more):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more) / (80 * GIB))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_out_of_memory_in_a_collective_keeps_its_class():
    with mesh_of(tp=8) as mesh:
        part = torch.empty(GIB, dtype=torch.uint8, device="cuda")
        with _room_for(GIB), pytest.raises(torch.OutOfMemoryError):
            collectives.all_gather(part, axes_of(mesh).tp)


def test_training_goes_on_after_backward_has_run_out_of_memory():
    with mesh_of(dp=8) as mesh:
        model = parallelized(llama(LLAMA_8B, num_hidden_layers=3, vocab_size=512), mesh, backend="eager")
        step = training_step(model)
        step(text())
        resting, loss = torch.cuda.memory_allocated(), model(**text()).loss
        last_block = model.model.layers[-1].mlp.up_proj.weight  # its gradient arrives while earlier blocks are gathered
        too_much = last_block.register_hook(lambda _: torch.empty(20 * GIB, dtype=torch.uint8, device="cuda"))
        with too_much, _room_for(10 * GIB), pytest.raises(torch.OutOfMemoryError):
            loss.backward()
        del loss
        step(text())
        gc.collect()
        assert torch.cuda.memory_allocated() < resting + GIB / 100


def test_export_opens_no_communicator(tmp_path):
    with mesh_of(dp=4, tp=2) as mesh:
        model = parallelized(llama(), mesh, backend="eager")
        with traced() as trace:
            tpcompile.export(tmp_path, model)
    assert trace.counts["communicator"] == 0 and trace.counts["sync"] > 0
    assert (tmp_path / "model.safetensors").exists()


def _without_bf16():
    refused = pytest.raises(ValueError, match=r"is bfloat16.*compute capability 8\.0.*float16")
    with mesh_of(dp=2, tp=2) as mesh:
        for model, dtype in ((llama(), torch.bfloat16), (llama().bfloat16(), None)):
            with refused:
                tpcompile.parallelize(model, mesh, param_dtype=dtype)
        with refused, torch.autocast("cuda", torch.bfloat16):
            parallelized(llama(), mesh, None)(**text())
    rows = torch.empty(8, 8, dtype=torch.bfloat16, device="cuda")
    with refused:
        tpcompile.vocab_parallel_linear_cross_entropy(rows, rows, rows[0].long(), tpcompile.VocabLayout([8]), None)


def test_bf16_is_refused_on_a_t4():
    result = run(__file__, MOCK_GPU_SM="75", PYTHONPATH="tests")
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    _without_bf16()
