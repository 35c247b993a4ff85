"""Frozen weights that are stored in 8 bits: their memory, writes to them, checkpoints, export and FP8 files."""

import copy
import json
import re

import parity
import peft
import pytest
import torch
import transformers
import zoo
from eight_bits import at_any_size, distance, kernels, names_in_8_bits, step, stored_in_8_bits
from parity import BOTH, DP2, ONE, TP2, TP3, assert_close, measure, mesh_id, on_device, own_rows, pair, randomized
from ranks import wide_rows
from safetensors.torch import load_file, save_file

import tpcompile
from tpcompile.tensors.sharded import stored_bytes

CODE, LINEARS = torch.float8_e4m3fn, 7 * zoo.LAYERS


def _adapted(mesh, dtype=torch.float32, **options):
    return pair(lambda: zoo.adapted("llama", dtype), mesh, float8=True, **options)


def _rounded(weight):
    factor = (448 / weight.abs().max().double()).float()
    return ((weight.float() * factor).to(CODE).float() * factor.reciprocal()).to(weight.dtype)


@at_any_size
def _stored(mesh, options):
    dense, model = _adapted(mesh, torch.bfloat16, **options)
    names, batch = stored_in_8_bits(model), own_rows(zoo.batch(), mesh)
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    codes = {name: model.get_parameter(name).piece.stored for name in names}
    for _ in range(2):
        sent = measure(lambda: step(model, batch))
        optimizer.step()
    assert len(names) == LINEARS and not sent.sized(LINEARS)
    state = tpcompile.full_state_dict(copy.deepcopy(model))
    for name in names:
        weight = model.get_parameter(name)
        assert weight.piece.stored is codes[name] and stored_bytes(weight) == weight.piece.numel()
        assert weight.dtype == torch.bfloat16 and torch.equal(state[name], _rounded(dense.get_parameter(name)))
    assert stored_in_8_bits(model.float()) == names and step(model, batch)[0].isfinite()


@pytest.mark.parametrize(
    ("shape", "options"),
    [(BOTH, {}), (ONE, {"offload": True}), *wide_rows((parity.PP_DP, {}), (parity.PP2, {"offload": True}))],
    ids=mesh_id,
)
def test_a_frozen_base_is_stored_in_8_bits_and_never_cast_again(ranks, shape, options):
    ranks.run(_stored, shape, options)


@at_any_size
def _written(mesh, folder):
    _, model = _adapted(mesh)
    batch, mlp = own_rows(zoo.batch(), mesh), model.base_model.model.model.layers[0].mlp
    averaged, assigned, thawed = (each.base_layer.weight for each in (mlp.up_proj, mlp.gate_proj, mlp.down_proj))
    starts = [each.full_tensor() for each in (averaged, assigned, thawed)]
    averaged.add_(1e-5)  # before any call
    with pytest.warns(UserWarning, match="stored in 8 bits have changed.*up_proj"), tpcompile.gathered(model):
        first = step(model, batch)[0]
    optimizer = torch.optim.SGD([thawed.requires_grad_()], 1e-3)
    for _ in range(3):
        averaged.add_(1e-5)
        assigned.data = assigned.data + 1e-5
        step(model, batch)
        starts[2] -= 1e-3 * thawed.grad.full_tensor()
        optimizer.step()
    for weight, expected in zip(
        (averaged, assigned, thawed), (starts[0] + 4e-5, starts[1] + 3e-5, starts[2]), strict=True
    ):
        assert_close(weight, expected, tolerance=1e-6)
    model.load_state_dict(tpcompile.full_state_dict(model))
    averaged.zero_()
    assert distance(step(model, batch)[0], first) > 1e-3 and len(stored_in_8_bits(model)) == LINEARS - 3
    tpcompile.save(folder, model), tpcompile.load(folder, model)
    assert len(stored_in_8_bits(model)) == LINEARS - 1  # the one that trains
    assert_close(thawed, starts[2], tolerance=1e-6)


def test_small_changes_to_a_frozen_weight_are_not_rounded_away(ranks, tmp_path):
    ranks.run(_written, DP2, tmp_path)


@at_any_size
def _save(mesh, folder, name):
    _, model = pair(lambda: zoo.adapted("llama") if name == "lora" else zoo.build("llama"), mesh, float8=True)
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    step(model, own_rows(zoo.batch(), mesh)), optimizer.step()
    tpcompile.save(folder / "saved", model, optimizer)
    tpcompile.export(folder / "exported", model, merge_lora=name == "lora")
    assert len(stored_in_8_bits(model)) == LINEARS * (name == "lora")
    return tpcompile.full_state_dict(model)


@at_any_size
def _load(mesh, folder, name, expected):
    with torch.device("meta"):
        model = zoo.adapted("llama") if name == "lora" else zoo.build("llama")
    tpcompile.parallelize(model, mesh, float8=True, backend="eager")
    for _ in range(2):
        tpcompile.load(folder / "saved", model)
        assert len(stored_in_8_bits(model)) == LINEARS * (name == "lora")
        torch.testing.assert_close(tpcompile.full_state_dict(model), expected, rtol=2e-7, atol=0)
        step(model, zoo.batch())


@pytest.mark.parametrize("name", ["lora", "full"])
def test_checkpoints_open_on_another_mesh_and_export_has_the_weights_that_were_trained(ranks, tmp_path, name):
    state = ranks.run(_save, DP2, tmp_path, name)[0]
    ranks.run(_load, TP2, tmp_path, name, state)
    dense = zoo.adapted("llama") if name == "lora" else zoo.build("llama")
    dense.load_state_dict(state)
    merged = dense.merge_and_unload() if name == "lora" else dense
    torch.testing.assert_close(load_file(tmp_path / "exported" / "model.safetensors"), merged.state_dict())


def _publish(folder, name, block, **sizes):
    """Write FP8 files whose codes do not fill their range, so that casting the values again would change them."""
    torch.manual_seed(0)
    randomized(zoo.build(name, **{"moe_intermediate_size": 32} if "moe" in name else sizes)).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key, weight in [(key, each) for key, each in tensors.items() if re.search(r"_proj\.weight", key)]:
        steps = [step or size for step, size in zip(block, weight.shape, strict=True)]
        scales = (1 + torch.rand([-(-size // step) for size, step in zip(weight.shape, steps, strict=True)])) / 300
        each = scales.repeat_interleave(steps[0], 0).repeat_interleave(steps[1], 1)
        tensors[key] = (weight / each[: len(weight), : weight.shape[1]]).to(CODE)
        tensors[f"{key}_scale_inv"] = scales
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    fields = {"quant_method": "fp8", "weight_block_size": block if all(block) else None}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": fields}
    (folder / "config.json").write_text(json.dumps(config))


@at_any_size
def _published(mesh, folder, name, block, options):
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=True)
    models = []
    for float8 in (False, True):
        torch.manual_seed(0)
        models.append(tpcompile.from_pretrained(folder, mesh, lora, float8=float8, **{"backend": "eager"} | options))
    dequantized, model = models
    names, batch = names_in_8_bits(model), on_device(own_rows(zoo.batch(name, rows=6), mesh), mesh)
    assert len(names) == (6 if "moe" in name else 7) * zoo.LAYERS
    tpcompile.save(folder / "saved", model), tpcompile.load(folder / "saved", model)
    assert stored_in_8_bits(model) == names
    torch.testing.assert_close(*map(tpcompile.full_state_dict, models), rtol=0, atol=0)
    error = distance(step(model, batch)[1], step(dequantized, batch)[1])
    is_widened, ran = block != (128, 128) and (all(block) or "moe" in name), kernels(lambda: step(model, batch))
    assert error < 1e-5 if all(block) and is_widened else 0.01 < error < 0.3
    assert bool(ran["tpcompile::quantized_product"]) == is_widened
    assert ran["tpcompile::block_product"] == (2 * LINEARS - 3) * (block == (128, 128))


@pytest.mark.parametrize(
    ("shape", "name", "block", "options"),
    [
        (DP2, "llama", (0, 0), {}), (BOTH, "llama", (1, 0), {}), (BOTH, "llama", (16, 32), {}),
        (DP2, "qwen3-moe", (16, 16), {"expert_parallel": True}),
        *wide_rows(
            (TP3, "llama", (16, 32), {"offload": True}), (TP2, "qwen3-moe", (16, 16), {}),
            (TP2, "qwen3-moe", (0, 0), {}),
            ((3, 1), "qwen3-moe", (1, 0), {"expert_parallel": True}), (ONE, "llama", (1, 0), {"backend": "inductor"}),
            (DP2, "llama", (16, 32), {"backend": "inductor"}), (parity.PP_TP, "llama", (16, 32), {}),
        ),
    ],
    ids=mesh_id,
)  # fmt: skip
def test_fp8_files_keep_their_codes_and_scales(ranks, tmp_path, shape, name, block, options):
    _publish(tmp_path, name, block)
    ranks.run(_published, shape, tmp_path, name, block, options)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, pytest.param({"backend": "inductor"}, marks=pytest.mark.wide)])
def test_blocks_of_128_are_multiplied_in_float8(device_ranks, tmp_path, options):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
    _publish(tmp_path, "llama", (128, 128), **sizes, num_attention_heads=8, num_key_value_heads=8)
    device_ranks.run(_published, TP2, tmp_path, "llama", (128, 128), options)


@at_any_size
def _from_dense_files(mesh, folder):
    model = tpcompile.from_pretrained(folder, mesh, 4, float8=True, backend="eager")
    dense = transformers.AutoModelForCausalLM.from_pretrained(folder)
    names = stored_in_8_bits(model)
    assert len(names) == LINEARS
    for name in sorted(names):
        theirs = dense.get_parameter(name.removeprefix("base_model.model.").replace(".base_layer", ""))
        assert torch.equal(model.get_parameter(name).full_tensor(), _rounded(theirs))


def test_a_dense_file_is_cast_as_it_is_read(ranks, tmp_path):
    randomized(zoo.build("llama")).save_pretrained(tmp_path)
    ranks.run(_from_dense_files, BOTH, tmp_path)
