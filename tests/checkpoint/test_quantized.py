"""4-bit bases against bitsandbytes with PEFT in one process, and FP8 and MXFP4 files against their values."""

import copy
import functools
import json
import warnings

import parity
import peft
import pytest
import ragged
import torch
import transformers
import zoo
from parity import BOTH, DP2, PP2, PP_DP, PP_TP, TP2, TP3, assert_close, mesh_id
from ranks import BACKEND, wide
from safetensors.torch import load_file, save_file

import tpcompile
from tpcompile.tensors.sharded import stored_bytes

bitsandbytes = pytest.importorskip("bitsandbytes")
#: With tp=2 its attention is cut between blocks, and its MLP within one.
WIDE = {"hidden_size": 128, "intermediate_size": 192}
MODELS = {"llama": WIDE, "llama-biases": {}, "gpt2": {"n_embd": 128}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    for name, sizes in MODELS.items():
        torch.manual_seed(0)
        parity.randomized(zoo.build(name, layers=1, **sizes)).save_pretrained(root / name)
    _stock(root / "llama", _config(twice=True)).save_pretrained(root / "stored")
    return root


def _config(kind="nf4", twice=False):
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=twice)


def _stock(folder, config):
    options = {"quantization_config": config} if config else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def _lora(**options):
    return peft.LoraConfig(r=2, target_modules="all-linear", **options)


def _adapters(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _pair(mesh, folder, config, lora=None, **options):
    """The oracle and ours, with equal adapters that are not zero."""
    dense = peft.get_peft_model(_stock(folder, config), lora or _lora()).train()
    options = {"backend": "eager", "strict": True, "quantization_config": config} | options
    model = tpcompile.from_pretrained(folder, mesh, lora or _lora(), dtype=torch.float32, **options).train()
    generator = torch.Generator().manual_seed(0)
    for ours, theirs in zip(_adapters(model).values(), _adapters(dense).values(), strict=True):
        ours.detach().copy_(theirs.detach().copy_(0.1 * torch.randn(theirs.shape, generator=generator)))
    return dense, model


def _compare(mesh, dense, model):
    batch = zoo.batch()
    expected = parity.loss_of(dense, batch)
    expected.backward()
    for _ in range(2):
        parity.loss_of(model, own := parity.own_rows(batch, mesh))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda t: t):
        step = parity.measure(lambda: parity.loss_of(model, own))
    step.result.backward()
    assert_close(step.result.detach(), expected.detach(), "loss")
    parity.assert_same_gradients(model, dense, 5e-5)
    return step, saved


def _trains(mesh, folder, config, options):
    dense, model = _pair(mesh, folder, config, **options)
    step, saved = _compare(mesh, dense, model)
    codes = [parameter for parameter in model.parameters() if parameter.dtype == torch.uint8]
    values = sum(layer.in_features * layer.out_features for layer in model.modules() if hasattr(layer, "blocksize"))
    assert len(codes) == 7 and sum(map(stored_bytes, codes)) < 0.31 * 2 * values / mesh.size()
    assert (sum(each.numel() for each in codes) < 35 / 64 * values) == (not config or config.bnb_4bit_use_double_quant)
    assert not [shape for shape in saved if tuple(shape) in {(128, 96), (96, 128), (192, 128), (128, 192)}]
    assert step.sized(parity.ROWS // mesh["dp"].size() * parity.TOKENS * 128) == 3 * (mesh["tp"].size() > 1)
    gathered = sum(size for (kind, _), size in zip(step.collectives, step.bytes, strict=True) if kind == "all_gather")
    assert gathered < 1.1 * sum(map(stored_bytes, model.parameters())) + 5000


@pytest.mark.parametrize(
    ("shape", "name", "config", "options"),
    [
        (TP2, "llama", _config(), {}),
        (TP2, "llama", _config(twice=True), {}),
        (DP2, "llama", _config("fp4", twice=True), {"recompute": "full"}),
        pytest.param(BOTH, "stored", None, {"recompute": "selective"}, marks=pytest.mark.wide),
        pytest.param(BOTH, "llama", _config(), {"backend": "inductor"}, marks=pytest.mark.slow),
    ],
    ids=mesh_id,
)
def test_loss_and_adapter_gradients_equal_bitsandbytes(ranks, folders, shape, name, config, options):
    ranks.run(_trains, shape, folders / name, config, options)


def _trains_in_stages(mesh, folder, config, saved):
    dense, model = _pair(mesh, folder, config)
    tpcompile.save(saved, model), tpcompile.load(saved, model)
    _compare(mesh, dense, model)
    return sum(stored_bytes(each) > 0 for each in model.parameters() if each.dtype == torch.uint8)


@pytest.mark.parametrize("shape", wide([PP2, PP_TP, PP_DP], but=[PP2]), ids=mesh_id)
def test_one_stage_stores_a_layers_codes_and_trains_its_adapters(ranks, folders, tmp_path, shape):
    counts = ranks.run(_trains_in_stages, shape, folders / "llama", _config(twice=True), tmp_path)
    assert counts[0] + counts[-1] == 7


def _skipping(mesh, folder):
    dense, model = _pair(mesh, folder, _config())
    for each in (dense, model):
        each.config.use_cache = False
    notes = ragged.same_step(dense, model, ragged.ragged_batch(), mesh)
    assert notes == f"{ragged.distinct_tokens()} of 96 are computed."


@pytest.mark.slow
def test_padding_and_shared_prompts_are_skipped(ranks, folders):
    ranks.run(_skipping, TP2, folders / "llama")


def _on_the_device(mesh, folder, config, dtype):
    dense, model = _pair(mesh, folder, config, backend=BACKEND, param_dtype=dtype)
    batch = parity.on_device(zoo.batch(), mesh)
    if dtype:
        parity.assert_as_close_as_autocast(mesh, dense, model, batch, dtype)
    else:
        torch.autograd.backward([dense(**batch).loss, model(**parity.own_rows(batch, mesh)).loss])
        parity.assert_same_gradients(model, dense, 5e-5)


@pytest.mark.gpu
@pytest.mark.wide
@pytest.mark.parametrize(
    ("shape", "config", "dtype"),
    [(BOTH, _config(), torch.bfloat16), (TP2, _config("fp4", twice=True), None)],
    ids=mesh_id,
)
def test_the_devices_kernels_give_bitsandbytes_gradients(device_ranks, folders, shape, config, dtype):
    device_ranks.run(_on_the_device, shape, folders / "llama", config, dtype)


def _prepared(mesh, folders, folder):
    dense = peft.prepare_model_for_kbit_training(
        _stock(folders / "llama", _config(twice=True)), gradient_checkpointing_kwargs={"use_reentrant": False}
    )
    torch.manual_seed(0)
    dense = peft.get_peft_model(dense, _lora(init_lora_weights=False)).train()
    model = copy.deepcopy(dense)
    with pytest.raises(ValueError, match="backend"):
        tpcompile.parallelize(model, mesh, backend="none")
    assert sum(type(each) is bitsandbytes.nn.Params4bit for each in model.parameters()) == 7
    tpcompile.parallelize(model, mesh, backend="eager", strict=True)
    _compare(mesh, dense, model)
    prompt = {"input_ids": zoo.batch(padded=False)["input_ids"][:1], "max_new_tokens": 2, "do_sample": False}
    assert torch.equal(model.eval().generate(**prompt), dense.eval().generate(**prompt))


@pytest.mark.wide
def test_model_that_is_quantized_and_prepared_already(ranks, folders, tmp_path):
    ranks.run(_prepared, TP2, folders, tmp_path)


def _uncut(mesh, folder):
    dense, model = _pair(mesh, folder, _config())
    with pytest.warns(tpcompile.FallbackWarning, match=r"o_proj.base_layer.weight stays whole over tp, because its sc"):
        _compare(mesh, dense, model)
    assert model.get_submodule("base_model.model.model.layers.0.mlp.up_proj").weight.shard.layout.cut


def test_weight_whose_blocks_span_rows_stays_whole_and_is_reported(ranks, folders):
    ranks.run(_uncut, TP2, folders / "llama-biases")


class _Alone(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.scale = torch.nn.Parameter(torch.rand(128))
        self.layer = bitsandbytes.nn.Linear4bit(128, width, compress_statistics=True, quant_type="nf4").to("cpu")

    def forward(self, x):
        return self.layer(x * self.scale).sort().values.square().mean()


def _alone(mesh, width):
    dense, x = _Alone(width), torch.linspace(-1, 1, 3 * 128).view(3, 128)
    model = tpcompile.parallelize(_Alone(width), mesh, example_inputs=(x,), backend="eager", strict=True)
    torch.autograd.backward([dense(x), model(x)])
    parity.assert_same_gradients(model, dense)
    _assert_halved_if_whole_bricks(model.layer.weight, width)


def _assert_halved_if_whole_bricks(weight, rows):
    assert len(weight) == rows // 8 and weight.numel() / stored_bytes(weight) == (1 if rows % 16 else 2)


@pytest.mark.parametrize("width", [32, 24])
def test_lone_linear_is_cut_by_bricks(ranks, width):
    ranks.run(_alone, TP2, width)


def _head(mesh, folder):
    config = _config(twice=True)
    config.llm_int8_skip_modules = ["nothing"]
    dense, model = _pair(mesh, folder, config)
    _compare(mesh, dense, model)
    _assert_halved_if_whole_bricks(model.get_output_embeddings().weight, model.config.vocab_size)


@pytest.mark.parametrize("vocabulary", [144, 136])
def test_4_bit_head_is_cut_by_bricks(ranks, tmp_path, vocabulary):
    parity.randomized(zoo.build("llama", layers=1, vocab_size=vocabulary, **WIDE)).save_pretrained(tmp_path)
    ranks.run(_head, TP2, tmp_path)


def _other_form(mesh, folders, out):
    """A model that has run takes the form of each file in turn."""
    dense, model = _pair(mesh, folders / "llama", _config(twice=True))
    _compare(mesh, dense, model)
    tpcompile.save(out / "small", model)
    small, adapters = sum(map(stored_bytes, model.parameters())), tpcompile.full_state_dict(model)
    tpcompile.load_weights(model, out / "wide")
    model.load_state_dict({key: adapters[key] for key in _adapters(model)}, strict=False)
    model.zero_grad()
    _compare(mesh, _pair(mesh, out / "wide", None)[0], model)
    assert 1.0 < sum(map(stored_bytes, model.parameters())) / small < 1.05
    tpcompile.load(out / "small", model)
    for each in dense, model:
        each.zero_grad()
    _compare(mesh, dense, model)
    assert sum(map(stored_bytes, model.parameters())) == small


def test_weights_take_the_form_of_the_scales_that_are_loaded(ranks, folders, tmp_path):
    _stock(folders / "llama", _config()).save_pretrained(tmp_path / "wide")
    ranks.run(_other_form, TP2, folders, tmp_path)


def _dora(mesh, folder):
    with warnings.catch_warnings(action="ignore"):
        _compare(mesh, *_pair(mesh, folder, _config(), _lora(use_dora=True), strict=False))


@pytest.mark.wide
def test_dora_reads_the_dequantized_weight(ranks, folders):
    ranks.run(_dora, TP2, folders / "llama")


def _saves(mesh, folder, out):
    dense, model = _pair(mesh, folder, _config())
    tpcompile.save(out / "state", model)
    tpcompile.export(out / "adapter", model)
    tpcompile.export(out / "merged", model, merge_lora=True)
    return dense(**zoo.batch()).loss.item(), {k: v.numpy() for k, v in tpcompile.full_state_dict(model).items()}


def _loads(mesh, folder, out, expected):
    blank = functools.partial(tpcompile.from_pretrained, folder, mesh, _lora(), backend="eager")
    with pytest.raises(ValueError, match=r"is nf4 in .* but fp4 in the model"):
        tpcompile.load(out / "state", blank(quantization_config=_config("fp4")))
    tpcompile.load(out / "state", model := blank(quantization_config=_config(twice=True)))
    assert all((value.numpy() == expected[key]).all() for key, value in tpcompile.full_state_dict(model).items())


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.wide)])
def test_save_on_one_mesh_load_on_another_and_export(ranks, folders, name, tmp_path):
    loss, state = ranks.run(_saves, BOTH, folders / name, tmp_path)[0]
    ranks.run(_loads, (1, 2), folders / name, tmp_path, state)
    adapted = peft.PeftModel.from_pretrained(_stock(folders / name, _config()), tmp_path / "adapter").train()
    for model in adapted, _stock(tmp_path / "merged", None):
        assert model(**zoo.batch()).loss.item() == pytest.approx(loss, rel=1e-5)


def _rewritten(folder, model, quantization, change):
    """Save the model with `change` of each tensor, which gives the tensors to store and the values that they mean."""
    model.save_pretrained(folder / "plain")
    model.save_pretrained(folder)
    changed = {key: change(key, value) for key, value in load_file(folder / "model.safetensors").items()}
    save_file({k: v for stored, _ in changed.values() for k, v in stored.items()}, folder / "model.safetensors")
    save_file({key: values for key, (_, values) in changed.items()}, folder / "plain" / "model.safetensors")
    fields = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(fields))


def _in_fp8(key, value):
    if ".layers." not in key or value.ndim != 2 or "gate.w" in key:
        return {key: value}, value
    codes, scales = (20 * value).to(torch.float8_e4m3fn), torch.rand([-(-size // 32) for size in value.shape])
    spread = torch.kron(scales, torch.ones(32, 32))[: len(value), : value.shape[1]]
    return {key: codes, f"{key}_scale_inv": scales}, codes.float() * spread


def _in_mxfp4(key, value):
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {key: value}, value
    experts, width, columns = value.shape
    codes, scales = (
        torch.randint(16, (experts, columns, width // 32, 32)),
        torch.randint(120, 128, (experts, columns, 2)),
    )
    numbers = (
        torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2) * 2.0 ** (scales[..., None] - 127)
    )
    stored = {f"{key}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), f"{key}_scales": scales.byte()}
    return stored, numbers.flatten(2).mT.contiguous()


def _dequantized(mesh, folder, **options):
    model = tpcompile.from_pretrained(folder, mesh, torch_dtype="float32", use_cache=False, backend="eager", **options)
    assert not model.config.use_cache and not hasattr(model.config, "quantization_config")
    torch.testing.assert_close(
        tpcompile.full_state_dict(model), _stock(folder / "plain", None).state_dict(), rtol=0, atol=0
    )


def test_fp8_experts_load_dequantized(ranks, tmp_path):
    quantization = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    _rewritten(tmp_path, zoo.build("mixtral", layers=1), quantization, _in_fp8)
    ranks.run(_dequantized, BOTH, tmp_path)


def test_mxfp4_experts_load_dequantized(ranks, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 32, "head_dim": 8}
    config = transformers.GptOssConfig(**sizes, num_attention_heads=6, num_key_value_heads=3, num_local_experts=4)
    _rewritten(tmp_path, transformers.GptOssForCausalLM(config), {"quant_method": "mxfp4"}, _in_mxfp4)
    ranks.run(_dequantized, TP3, tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))


def _refusals(mesh, folder):
    saving = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    for error, message, options in (
        (ValueError, "down_proj.* cannot train", {"lora": saving, "quantization_config": _config()}),
        (TypeError, "cannot take device_map", {"device_map": "auto"}),
        (ValueError, "bitsandbytes in 8 bits", {"quantization_config": transformers.BitsAndBytesConfig(True)}),
        (ValueError, "quantized with gptq", {"quantization_config": {"quant_method": "gptq"}}),
    ):
        with pytest.raises(error, match=message):
            tpcompile.from_pretrained(folder, mesh, **options)


def test_other_formats_and_keywords_are_refused_by_name(ranks, folders):
    ranks.run(_refusals, TP2, folders / "llama")


def _exports_into_its_base(mesh, root):
    model = tpcompile.from_pretrained(root, mesh, 2, subfolder="base", backend="eager")
    tpcompile.export(root / "base", model)


def test_adapter_of_a_subfolder_leaves_its_base(ranks, tmp_path):
    zoo.build("llama", layers=1).save_pretrained(tmp_path / "base")
    ranks.run(_exports_into_its_base, TP2, tmp_path)
    assert {"model.safetensors", "adapter_model.safetensors"} <= {file.name for file in (tmp_path / "base").iterdir()}


def _published_in_fp8(scale):
    def change(key, value):
        if not key.endswith("_proj.weight"):
            return {key: value}, value
        codes, layer = (64 * value).to(torch.float8_e4m3fn), key.removesuffix("weight")
        of_the_cache = {layer.replace("k_proj.", "k_scale"): torch.ones(1)} if "k_proj" in key else {}
        return {key: codes, layer + scale: torch.full((1, 1), 1 / 64)} | of_the_cache, codes.float() / 64

    return change


def _into_a_built_model(mesh, folder):
    _dequantized(mesh, folder)
    tpcompile.load_weights(model := parity.pair(lambda: zoo.build("llama", layers=1), mesh)[1], folder)
    torch.testing.assert_close(tpcompile.full_state_dict(model), _stock(folder / "plain", None).state_dict())


@pytest.mark.parametrize(
    ("quantization", "scale"),
    [
        ({"quant_method": "compressed-tensors", "format": "naive-quantized"}, "weight_scale"),
        ({"quant_method": "fp8"}, "scale"),
        ({"quant_method": "fp8"}, "qscale_weight"),
    ],
)
def test_fp8_scales_under_their_published_names(ranks, tmp_path, quantization, scale):
    _rewritten(tmp_path, zoo.build("llama", layers=1), quantization, _published_in_fp8(scale))
    ranks.run(_into_a_built_model, TP2, tmp_path)


def _unknown_scale(mesh, folder):
    with pytest.raises(ValueError, match=r"Not in the model: .*down_proj\.inverse_scale"):
        tpcompile.from_pretrained(folder, mesh)


def test_scale_of_an_unknown_name_is_refused(ranks, tmp_path):
    _rewritten(tmp_path, zoo.build("llama", layers=1), {"quant_method": "fp8"}, _published_in_fp8("inverse_scale"))
    ranks.run(_unknown_scale, TP2, tmp_path)


def _stays_dense(mesh, folder, layer, expected):
    model = tpcompile.from_pretrained(folder, mesh, backend="eager")
    stored = load_file(folder / "model.safetensors")[f"{layer}.weight"]
    assert torch.equal(model.get_submodule(layer).weight.full_tensor(), stored)
    assert any(each.dtype == torch.uint8 for each in model.parameters())
    assert model.train()(**zoo.batch()).loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "layer"), [("llama", "model.layers.0.mlp.down_proj"), ("gpt2", "transformer.h.0.mlp.c_proj")]
)
def test_layer_that_a_4_bit_file_keeps_dense_stays_dense(ranks, folders, tmp_path, name, layer):
    config = _config()
    config.llm_int8_skip_modules = [layer, "lm_head"]
    (stock := _stock(folders / name, config)).save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    fields["quantization_config"]["llm_int8_skip_modules"] = ["under.an.older.name"]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    ranks.run(_stays_dense, TP2, tmp_path, layer, stock.train()(**zoo.batch()).loss.item())


def _exports_dequantized(mesh, folder, out):
    model = _stock(folder, None)
    expected = model.train()(**zoo.batch()).loss.item()
    tpcompile.export(out, tpcompile.parallelize(model, mesh, backend="eager"))
    assert _stock(out, None)(**zoo.batch()).loss.item() == pytest.approx(expected, rel=1e-5)


def test_model_that_transformers_loaded_in_4_bits_is_exported_dequantized(ranks, folders, tmp_path):
    ranks.run(_exports_dequantized, TP2, folders / "stored", tmp_path)
