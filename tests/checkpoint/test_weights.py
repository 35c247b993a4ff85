"""Meta models, `load_weights`, `from_pretrained`, `init_weights` and `export`."""

import copy
import ctypes
import gc
import re
from pathlib import Path

import peft
import plain_models as plain
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import zoo
from parity import BOTH, DP2, PP_DP, TP2, TP3, assert_close, mesh_id, own_rows, pair, randomized
from ranks import wide
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import adapted

import tpcompile


def _on_meta(mesh, build):
    with torch.device("meta"):
        model = build()
    return tpcompile.parallelize(model, mesh, backend="eager")


def _assert_same_weights(model, dense):
    state = tpcompile.full_state_dict(model)
    assert all(torch.equal(state[key], value.to(state[key].dtype)) for key, value in dense.state_dict().items())


def _load(mesh, name, source, folder):
    dense = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = _on_meta(mesh, lambda: zoo.build(name, layers=1))
    with pytest.raises(RuntimeError, match=r"meta device.*embed_tokens.*load_weights"):
        model(**zoo.batch())
    tpcompile.load_weights(model, source)
    _assert_same_weights(model, dense)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (name == "llama-tied")
    assert torch.equal(model.model.rotary_emb.inv_freq, dense.model.rotary_emb.inv_freq)
    assert_close(model(**own_rows(zoo.batch(), mesh)).loss.detach(), dense(**zoo.batch()).loss.detach())


@pytest.mark.parametrize(
    ("name", "shard_size", "source"),
    [
        pytest.param("llama-tied", "1GB", "model.safetensors", marks=pytest.mark.wide),
        ("phi3", "20KB", "model.safetensors.index.json"),
        ("mixtral", "50KB", ""),
    ],
)
def test_meta_model_loads_bf16_files(ranks, tmp_path, name, shard_size, source):
    randomized(zoo.build(name, layers=1)).bfloat16().save_pretrained(tmp_path, max_shard_size=shard_size)
    ranks.run(_load, BOTH, name, tmp_path / source, tmp_path)


def _bad_files(mesh, folder):
    _, model = pair(lambda: zoo.build("llama"), mesh)
    before = copy.deepcopy(model.lm_head.weight.piece)
    cases = {
        "unfitting.safetensors": r"Missing: model.norm.weight.*model: bogus.*shape: lm_head.weight is \(7, 48\)",
        "truncated.safetensors": "truncated.safetensors is truncated",
        "": "several sets of weights",
        "empty": "no safetensors file",
        "nowhere/at/all": "neither a path nor a hub model",
    }
    for name, message in cases.items():
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            tpcompile.load_weights(model, folder / name)
    assert torch.equal(before, model.lm_head.weight.piece)


def test_bad_files_are_named_and_change_nothing(ranks, tmp_path):
    state = zoo.build("llama").state_dict() | {"bogus": torch.ones(1), "lm_head.weight": torch.ones(7, 48)}
    del state["model.norm.weight"]
    save_file(state, tmp_path / "unfitting.safetensors")
    (tmp_path / "truncated.safetensors").write_bytes((tmp_path / "unfitting.safetensors").read_bytes()[:-10])
    (tmp_path / "empty").mkdir()
    ranks.run(_bad_files, TP2, tmp_path)


def _plain_round_trip(mesh, folder):
    def build(persistent):
        model = plain.LanguageModel()
        model.register_buffer("table", torch.arange(3.0), persistent=persistent)
        return model

    dense, model = pair(lambda: build(True), mesh)
    tpcompile.export(folder, model)
    assert load_file(folder / "model.safetensors").keys() == dense.state_dict().keys()
    loaded = _on_meta(mesh, lambda: build(True)).to_empty(device="cpu")
    tpcompile.load_weights(loaded, folder)
    assert_close(loaded(**plain.text_batch()).detach(), dense(**plain.text_batch()).detach())
    _assert_same_weights(loaded, dense)
    with pytest.raises(ValueError, match="table"):
        tpcompile.init_weights(_on_meta(mesh, lambda: build(False)))


def test_plain_model_exports_and_loads(ranks, tmp_path):
    ranks.run(_plain_round_trip, TP3, tmp_path)


def _with_adapters(mesh, folder, options):
    dense = hf.AutoModelForCausalLM.from_pretrained(folder)
    lora = peft.LoraConfig(r=16, **options) if options else 16
    model = tpcompile.from_pretrained(folder, mesh, lora, backend="eager")
    assert_close(model(**own_rows(zoo.batch(), mesh)).loss.detach(), dense(**zoo.batch()).loss.detach())
    row_factor = model.model.model.layers[0].mlp.down_proj.lora_A.default.weight
    assert (
        row_factor.requires_grad and 0.097 < row_factor.full_tensor().abs().max() <= 0.1
    )  # from the dense fan-in, 100
    return [p.piece.tolist() for name, p in model.named_parameters() if "lora_A" in name and not p.shard.layout.cut]


@pytest.mark.parametrize(
    "options", [None, {"use_dora": True, "target_modules": ["down_proj", "v_proj"], "modules_to_save": ["lm_head"]}]
)
def test_from_pretrained_starts_adapters_as_peft_does(ranks, tmp_path, options):
    randomized(zoo.build("llama", layers=1)).save_pretrained(tmp_path)
    first, second = ranks.run(_with_adapters, TP2, tmp_path, options)
    assert first and first == second  # the replicated factors, though the ranks have different seeds


def _from_scratch(mesh):
    for build in (lambda: zoo.build("gpt2", n_embd=96), lambda: zoo.build("llama"), plain.encoder):
        torch.manual_seed(0)  # equal on all ranks, which is when shards could repeat each other
        dense, model = build(), _on_meta(mesh, build)
        tpcompile.init_weights(model)
        for (name, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
            values = ours.full_tensor()
            if theirs.std() == 0:
                assert torch.equal(values, theirs), name
            else:
                assert values.std().item() == pytest.approx(theirs.std().item(), rel=4 / theirs.numel() ** 0.5), name
                assert len(values.unique()) > 0.97 * len(theirs.unique()), name
        assert all(torch.equal(*both) for both in zip(model.buffers(), dense.buffers(), strict=True))


def _own_initializer(mesh):
    model = _on_meta(mesh, plain.einsum_attention)
    with pytest.raises(ValueError, match="Nothing initialises q, k, v, out"):
        tpcompile.init_weights(model)
    tpcompile.init_weights(model, lambda module: [nn.init.normal_(p) for p in module.parameters(recurse=False)])
    assert model.out.full_tensor().std() > 0.8


@pytest.mark.parametrize("shape", wide([BOTH, PP_DP], but=[BOTH]), ids=mesh_id)
def test_init_from_scratch_has_the_dense_distributions(ranks, shape):
    ranks.run(_from_scratch, shape)


def test_init_fills_what_no_module_initializes(ranks):
    ranks.run(_own_initializer, BOTH)


def _loss(model):
    return model.eval()(**zoo.batch()).loss.detach()


def _export(mesh, folder, name):
    dense, model = pair(lambda: zoo.build(name), mesh)
    tpcompile.export(folder, model)
    loaded, report = hf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and torch.equal(_loss(loaded), _loss(dense))
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == dense.config.tie_word_embeddings
    dist.barrier()
    assert sorted(path.name for path in folder.iterdir()) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]


@pytest.mark.parametrize("name", ["gpt2", "falcon", "mixtral"])
def test_export_opens_in_transformers(ranks, tmp_path, name):
    (tmp_path / "model-00001-of-00002.safetensors").write_text("from an earlier export")
    ranks.run(_export, BOTH, tmp_path, name)


def _one_by_one(mesh, folder):
    """Returns the most elements that any op made, loading and exporting, beside those of a stack."""
    with torch.device("meta"):
        model = zoo.build("mixtral", layers=1, num_local_experts=9)
    tpcompile.parallelize(model, mesh, backend="eager")
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            sizes.extend([result.numel()] if type(result) is torch.Tensor and not result.is_meta else [])
            return result

    with Watch():
        tpcompile.load_weights(model, folder / "stock")
        tpcompile.export(folder / "ours", model)
    return max(sizes) / model.model.layers[0].mlp.experts.gate_up_proj.numel()


def test_experts_are_read_and_written_one_by_one_as_transformers_stores_them(ranks, tmp_path):
    randomized(zoo.build("mixtral", layers=1, num_local_experts=9)).save_pretrained(tmp_path / "stock")
    assert max(ranks.run(_one_by_one, BOTH, tmp_path)) < 0.3
    stock, ours = (load_file(tmp_path / name / "model.safetensors") for name in ("stock", "ours"))
    assert stock.keys() == ours.keys() and all(torch.equal(ours[key], value) for key, value in stock.items())


def _export_prompts(mesh, folder):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
    dense, model = pair(lambda: peft.get_peft_model(zoo.build("llama", layers=1), config), mesh)
    tpcompile.export(folder, model)
    stored = load_file(folder / "adapter_model.safetensors")
    assert_close(stored["prompt_embeddings"], dense.get_prompt_embedding_to_save("default"))
    with pytest.raises(ValueError, match="Learned prompts"):
        tpcompile.export(folder, model, merge_lora=True)


def test_export_learned_prompts(ranks, tmp_path):
    ranks.run(_export_prompts, BOTH, tmp_path)


def _not_to_be_merged(mesh, folder):
    prompts = peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1)
    for build, message in (
        (
            lambda: adapted("llama-tied", target_modules=["lm_head"], trainable_token_indices=[3]),
            "two kinds of adapter",
        ),
        (lambda: peft.get_peft_model(zoo.build("llama", layers=1), prompts), "Learned prompts"),
    ):
        with pytest.raises(ValueError, match=message):
            tpcompile.export(folder, pair(build, mesh)[1], merge_lora=True)
    assert not list(folder.glob("*.safetensors"))


def test_merge_refuses_what_would_lose_an_adapter(ranks, tmp_path):
    ranks.run(_not_to_be_merged, BOTH, tmp_path)


def _export_adapters(mesh, folder, name, options):
    dense, model = pair(lambda: adapted(name, **options), mesh)
    tpcompile.export(folder / "adapter", model)
    tpcompile.export(folder / "merged", model, merge_lora=True)
    _assert_same_weights(model, dense)
    base = zoo.build(name)
    base.load_state_dict(copy.deepcopy(dense).unload().state_dict())
    assert torch.equal(_loss(peft.PeftModel.from_pretrained(base, folder / "adapter")), _loss(dense))
    assert_close(_loss(hf.AutoModelForCausalLM.from_pretrained(folder / "merged")), _loss(dense))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"use_dora": True}),
        ("llama-tied", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": [3, 4, 5]}),
        pytest.param(
            "llama-tied", {"target_modules": ["q_proj"], "trainable_token_indices": [3]}, marks=pytest.mark.wide
        ),
    ],
)
def test_export_adapter_and_merged_model(ranks, tmp_path, name, options):
    ranks.run(_export_adapters, BOTH, tmp_path, name, options)


def _casts(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=1), mesh)
    model(**own_rows(zoo.batch(), mesh)).loss.backward()
    model.load_state_dict(randomized(dense, seed=5).state_dict())
    _assert_same_weights(model, dense)
    assert model.to(torch.bfloat16) is model and model.lm_head.weight.piece.dtype == model.lm_head.weight.grad.dtype
    assert_close(model(**own_rows(zoo.batch(), mesh)).loss.detach(), _loss(dense.to(torch.bfloat16)), tolerance=1e-2)
    with pytest.raises(RuntimeError, match="full_state_dict"):
        model.to("meta")


def test_load_state_dict_and_to(ranks):
    ranks.run(_casts, DP2)


def _memory(field):
    return int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _big_round_trip(mesh, folder):
    tpcompile.export(folder / "warm", tpcompile.from_pretrained(folder / "small", mesh, backend="eager"))  # imports
    libc = ctypes.CDLL("libc.so.6")
    gc.collect()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _memory("VmRSS")
    model = tpcompile.from_pretrained(folder / "big", mesh, backend="eager")
    tpcompile.export(folder / "exported", model)
    sizes = [parameter.numel() * parameter.itemsize for parameter in model.parameters()]
    return _memory("VmHWM") - before, sum(sizes), max(sizes)


@pytest.mark.wide
def test_loading_and_exporting_a_gigabyte_needs_a_share_and_two_tensors(ranks, tmp_path):
    zoo.build("llama").save_pretrained(tmp_path / "small")
    with torch.device("meta"):
        big = hf.LlamaForCausalLM(
            hf.LlamaConfig(
                vocab_size=32000, hidden_size=1024, intermediate_size=2816, num_hidden_layers=16, num_attention_heads=8
            )
        )
    big.config.architectures = ["LlamaForCausalLM"]
    big.config.save_pretrained(tmp_path / "big")
    state = {key: torch.full(value.shape, float(index)) for index, (key, value) in enumerate(big.state_dict().items())}
    save_file(state, tmp_path / "big" / "model.safetensors")
    for rise, total, largest in ranks.run(_big_round_trip, BOTH, tmp_path):
        print(f"rise {rise / 2**20:.0f} MB, allowed {(total / 4 + 2 * largest) / 2**20:.0f} MB")
        assert total > 2**30 and total / 4 <= rise <= total / 4 + 2 * largest
    exported = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "exported").state_dict()
    assert all(torch.equal(exported[key], value) for key, value in state.items())
    for folder in ("big", "exported"):
        for file in (tmp_path / folder).iterdir():
            file.unlink()


def _shared_module_on_meta(mesh, folder):
    def build():
        layer = nn.Linear(plain.WIDTH, plain.WIDTH)
        return nn.Sequential(layer, nn.Tanh(), layer, nn.Flatten(0, 1), nn.BatchNorm1d(plain.WIDTH)).eval()

    dense, saved = pair(build, mesh, strict=False)
    tpcompile.save(folder, saved)
    with torch.device("meta"):
        model = build()
    tpcompile.load(folder, tpcompile.parallelize(model, mesh, backend="eager"))
    torch.testing.assert_close(tpcompile.full_state_dict(model), dense.state_dict(), rtol=0, atol=0)


def test_module_with_two_names_is_filled(ranks, tmp_path):
    ranks.run(_shared_module_on_meta, TP2, tmp_path)
