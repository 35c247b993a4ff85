"""Scripts that save by themselves: `save_pretrained`, and an optimizer's dense state."""

import copy
from datetime import timedelta
from unittest import mock

import parity
import peft
import pytest
import torch
import torch.distributed as dist
import zoo
from commands import TORCHRUN, run
from parity import BOTH, pair
from safetensors.torch import load_file

import tpcompile
from tpcompile.integrations.installed import methods
from tpcompile.tensors import ShardedTensor


def _saved(mesh, folder):
    dense, model = pair(lambda: zoo.build("llama-tied", layers=1), mesh)
    model.save_pretrained(folder / "all", is_main_process=dist.get_rank() == 0, state_dict=model.state_dict())
    with pytest.raises(ValueError, match="cannot take variant"):
        model.save_pretrained(folder / "never", variant="fp16")
    with pytest.raises(ValueError, match="another state_dict"):
        model.save_pretrained(folder / "never", state_dict=dict([next(iter(model.state_dict().items()))]))
    state = tpcompile.full_state_dict(model)
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "first", state_dict=state)
        dense.save_pretrained(folder / "dense")


def test_save_pretrained_writes_the_dense_models_files(ranks, tmp_path):
    ranks.run(_saved, BOTH, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["all", "dense", "first"]
    for name in ("all", "first"):
        torch.testing.assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in (name, "dense")))


def _adapter_with_table(mesh, folder):
    _, model = pair(lambda: peft.get_peft_model(zoo.build("llama", layers=1), peft.LoraConfig(r=2)), mesh)
    for wanted in (True, False):
        model.save_pretrained(folder / str(wanted), save_embedding_layers=wanted)
        keys = load_file(folder / str(wanted) / "adapter_model.safetensors")
        assert any("embed_tokens" in key for key in keys) == wanted


def test_save_pretrained_passes_on_what_to_write(ranks, tmp_path):
    ranks.run(_adapter_with_table, BOTH, tmp_path)


def _optimizer_state(mesh, options):
    dense, model = pair(lambda: zoo.build("llama", layers=1), mesh)
    ours, theirs = (torch.optim.AdamW(each.parameters(), 1e-2, eps=1e-3, **options) for each in (model, dense))

    def step():
        for each, optimizer, rows in (model, ours, parity.own_rows(zoo.batch(), mesh)), (dense, theirs, zoo.batch()):
            each(**rows).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    step()
    state = tpcompile.full_state_dict(ours)
    torch.testing.assert_close(state["state"], theirs.state_dict()["state"])
    assert state["param_groups"] == theirs.state_dict()["param_groups"]
    assert all(isinstance(each["exp_avg"], ShardedTensor) for each in ours.state.values())
    (ours := torch.optim.AdamW(model.parameters())).load_state_dict(copy.deepcopy(state))
    assert all(isinstance(each["exp_avg"], ShardedTensor) for each in ours.state.values())
    step()
    torch.testing.assert_close(tpcompile.full_state_dict(model), dense.state_dict())


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_an_optimizers_dense_state_is_one_processs_and_loads_into_shards(ranks, options):
    ranks.run(_optimizer_state, BOTH, options)


@pytest.mark.slow
def test_save_pretrained_on_the_first_rank_alone_does_not_hang_beside_a_barrier(tmp_path):
    result = run(*TORCHRUN, __file__, tmp_path / "never", PYTHONPATH="tests:.")
    assert (
        result.returncode and "Every rank must call save_pretrained" in result.stderr and not list(tmp_path.iterdir())
    )


if __name__ == "__main__":
    import sys

    model = tpcompile.parallelize(zoo.build("llama", layers=1), tpcompile.init_mesh(dp=2), backend="eager")
    with mock.patch.object(methods, "_PATIENCE", timedelta(seconds=1)):
        if dist.get_rank() == 0:
            model.save_pretrained(sys.argv[1])
    dist.barrier()
