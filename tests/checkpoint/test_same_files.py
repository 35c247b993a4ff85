"""Our files are transformers' and PEFT's files, in both directions."""

import copy
import json
import sys

import peft
import pytest
import same_files
import shrunk
import torch
import transformers as hf
import zoo
from parity import BOTH, DP2, PP_DP, TP2, TP3, assert_close, mesh_id, pair, randomized
from safetensors.torch import load_file, save_file
from torch import nn

import tpcompile

pytestmark = pytest.mark.slow


def _architecture(mesh, name, folder):
    torch.manual_seed(0)
    same_files.compare(mesh, randomized(shrunk.built(name)), folder)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("deepseek_v3", BOTH),  # stacked experts, and a router's bias that stays in fp32
        ("gemma3+media", DP2),  # other names in its files
        pytest.param("qwen3_vl_moe+media", TP3, marks=pytest.mark.wide),
        pytest.param("deepseek_v3", PP_DP, marks=pytest.mark.wide),
        pytest.param("marian", TP2, marks=pytest.mark.wide),  # tables that no file holds
    ],
    ids=mesh_id,
)
def test_loading_and_exporting_equal_transformers(ranks, tmp_path, name, shape):
    ranks.run(_architecture, shape, name, tmp_path)


def _loaded_alike(mesh, kind, folder, **options):
    dense, model = same_files.assert_same_load(mesh, kind, folder / "source", **options)
    same_files.assert_same_export(mesh, dense, model, folder)
    return model.config.dtype


def _published(folder, dense, change=lambda state: state, **fields):
    (source := folder / "source").mkdir()
    (source / "config.json").write_text(json.dumps(dense.config.to_dict() | fields))
    state = {
        key: value.clone(memory_format=torch.contiguous_format) for key, value in change(dense.state_dict()).items()
    }
    save_file(state, source / "model.safetensors", {"format": "pt"})
    return state


def test_transposed_experts_under_the_models_own_names(ranks, tmp_path):
    dense = randomized(shrunk.built("qwen3_vl_moe+media"))
    _published(tmp_path, dense, lambda state: {k: v.mT if ".experts." in k else v for k, v in state.items()})
    ranks.run(_loaded_alike, TP2, type(dense), tmp_path)


def _refused_into_a_tied_model(mesh, folder):
    with pytest.raises(ValueError, match=r"ties lm_head.weight to model.embed_tokens.weight.*different values"):
        tpcompile.load_weights(pair(lambda: zoo.build("llama-tied", layers=1), mesh)[1], folder)


def test_files_decide_the_dtype_and_whether_the_head_is_tied(ranks, tmp_path):
    def change(state):
        changed = state | {"lm_head.weight": state["lm_head.weight"] + 1, "unknown.weight": torch.ones(2)}
        return {key: value.bfloat16() for key, value in changed.items()}

    state = _published(tmp_path, zoo.build("llama-tied", layers=1), change, dtype=None)
    assert ranks.run(_loaded_alike, TP2, hf.LlamaForCausalLM, tmp_path) == [torch.bfloat16] * 2
    del state["unknown.weight"]
    save_file(state, tmp_path / "untied.safetensors")
    ranks.run(_refused_into_a_tied_model, TP2, tmp_path / "untied.safetensors")


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_weights(ranks, tmp_path, is_zip):
    state = _published(tmp_path, zoo.build("gpt2", layers=1))
    (tmp_path / "source" / "model.safetensors").unlink()
    torch.save(state, tmp_path / "source" / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    ranks.run(_loaded_alike, TP2, hf.GPT2LMHeadModel, tmp_path)


def _new_and_missing(mesh, folder):
    options = {"model_class": hf.AutoModelForSequenceClassification, "num_labels": 1, "backend": "eager"}
    state = tpcompile.full_state_dict(tpcompile.from_pretrained(folder / "whole", mesh, **options))
    stored = load_file(folder / "whole" / "model.safetensors")
    assert all(torch.equal(value, stored[key]) for key, value in state.items() if key != "score.weight")
    with pytest.raises(ValueError, match=r"Missing: model\.norm\.weight"):
        tpcompile.from_pretrained(folder / "source", mesh)
    return state["score.weight"].tolist()


def test_another_tasks_head_is_new_but_the_same_models_weights_must_all_be_there(ranks, tmp_path):
    (dense := randomized(zoo.build("llama", layers=1))).save_pretrained(tmp_path / "whole")
    _published(tmp_path, dense, lambda state: {k: v for k, v in state.items() if k != "model.norm.weight"})
    first, second = ranks.run(_new_and_missing, DP2, tmp_path)
    assert first == second and 0.01 < torch.tensor(first).std() < 0.03


OWN_CODE = """
import torch
import transformers

class ScorerConfig(transformers.PreTrainedConfig):
    model_type = "scorer"

class Scorer(transformers.PreTrainedModel):
    config_class = ScorerConfig

    def __init__(self, config):
        super().__init__(config)
        self.up, self.down = torch.nn.Linear(8, 16), torch.nn.Linear(16, 1)
        self.post_init()
"""


def _own_code(mesh, folder):
    sys.path.insert(0, str(folder))
    import scorer

    sys.path.pop(0)
    scorer.ScorerConfig.register_for_auto_class()
    scorer.Scorer.register_for_auto_class("AutoModel")
    dense, model = pair(lambda: scorer.Scorer(scorer.ScorerConfig()), mesh)
    same_files.assert_same_export(mesh, dense, model, folder)
    assert (folder / "ours" / "scorer.py").exists()


def test_export_holds_the_models_own_code(ranks, tmp_path):
    (tmp_path / "scorer.py").write_text(OWN_CODE)
    ranks.run(_own_code, TP2, tmp_path)


def _with_own_adapter():
    model = zoo.build("llama", layers=1)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"]))
    return model


def _own_adapter(mesh, folder):
    dense, model = pair(_with_own_adapter, mesh)
    same_files.assert_same_export(mesh, dense, model, folder)
    assert (folder / "ours" / "adapter_model.safetensors").exists()
    tpcompile.export(folder / "merged", model, merge_lora=True)
    merged = hf.AutoModelForCausalLM.from_pretrained(folder / "merged")
    assert_close(merged(**zoo.batch()).loss.detach(), dense.eval()(**zoo.batch()).loss.detach())


def test_adapter_from_transformers_add_adapter(ranks, tmp_path):
    ranks.run(_own_adapter, BOTH, tmp_path)


def _adapters_folders(mesh, folder):
    for source in (folder / "adapter", folder / "source"):
        dense, model = same_files.assert_same_load(mesh, hf.AutoModelForCausalLM, source)
        assert any("lora_B" in key for key in dense.state_dict())
    same_files.assert_same_export(mesh, dense, model, folder)


def test_adapters_folder_with_and_without_its_base(ranks, tmp_path):
    randomized(zoo.build("llama", layers=1)).save_pretrained(tmp_path / "base")
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.save_pretrained(tmp_path / "source")
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    for name in ("adapter", "source"):
        tuned.save_pretrained(tmp_path / name)
    ranks.run(_adapters_folders, TP2, tmp_path)


def _other_methods(mesh, folder):
    prompts = peft.MultitaskPromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, num_tasks=2)
    dense, model = pair(lambda: peft.get_peft_model(zoo.build("llama", layers=1), prompts), mesh)
    same_files.assert_same_export(mesh, dense, model, folder)
    shared = peft.VeraConfig(r=2, target_modules=["q_proj"])
    _, model = pair(lambda: peft.get_peft_model(zoo.build("llama", layers=1), shared), mesh)
    tpcompile.export(folder / "merged", model, merge_lora=True)
    assert load_file(folder / "merged" / "model.safetensors").keys() == zoo.build("llama", layers=1).state_dict().keys()


def test_adapters_with_weights_outside_the_layers(ranks, tmp_path):
    ranks.run(_other_methods, TP2, tmp_path)


def _pruned(mesh, folder):
    torch.manual_seed(0)
    config = peft.AdaLoraConfig(init_r=6, target_r=3, total_step=3, tfinal=1, target_modules="all-linear")
    dense = peft.get_peft_model(zoo.build("llama", layers=1), config)
    for step in (1, 2):  # the last of which prunes
        dense(**zoo.batch()).loss.backward()
        torch.optim.SGD(dense.parameters(), 1.0).step()
        dense.base_model.update_and_allocate(step)
    tpcompile.export(folder / "ours", tpcompile.parallelize(copy.deepcopy(dense), mesh, backend="eager"))
    theirs = load_file(same_files.saved(dense, folder / "theirs", mesh) / "adapter_model.safetensors")
    same_files.assert_same(load_file(folder / "ours" / "adapter_model.safetensors"), theirs, "the export")
    assert len({len(value) for key, value in theirs.items() if "lora_A" in key}) > 1


def test_pruned_adapter(ranks, tmp_path):
    ranks.run(_pruned, TP2, tmp_path)


class _Shared(nn.Sequential):
    def __init__(self, state):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4))
        self[0].norm = self[1].norm = nn.BatchNorm1d(4)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def _plain(mesh, folder):
    dense, model = pair(lambda: _Shared(torch.arange(3)), mesh)
    tpcompile.export(folder, model)
    same_files.assert_same(load_file(folder / "model.safetensors"), dense.state_dict(), "the export")
    tpcompile.load_weights(other := tpcompile.parallelize(_Shared(None), mesh, backend="eager"), folder)
    same_files.assert_same(tpcompile.full_state_dict(other), dense.state_dict(), "load_weights")
    model.state = {"step": 1}
    with pytest.raises(ValueError, match="_extra_state is a dict"):
        tpcompile.export(folder, model)


def test_plain_model_with_a_shared_buffer_and_extra_state(ranks, tmp_path):
    ranks.run(_plain, BOTH, tmp_path)
