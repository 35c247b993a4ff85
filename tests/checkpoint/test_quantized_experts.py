"""Stacks of experts in 4 bits, against bitsandbytes' `replace_parameter_4bit` with PEFT in one process."""

import warnings
from pathlib import Path
from unittest import mock

import parity
import peft
import pytest
import torch
import transformers
import zoo
from parity import BOTH, CP2, DP2, ONE, TP2, assert_close, mesh_id
from ranks import BACKEND

import tpcompile
from tpcompile.checkpoint import files
from tpcompile.passes.ir.facts import origin
from tpcompile.passes.memory.choosing import Choice, Ladder
from tpcompile.passes.schedule import tiles
from tpcompile.tensors.sharded import stored_bytes

parametrize = pytest.importorskip("bitsandbytes.nn.parametrize")
#: Saved on tp=2 after an Adam step, with wide scales and dense stacks. Its `extra` is the next two steps' losses.
FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-2-wide-scales"
EXPERTS = 3
_WIDE = {"hidden_size": 128, "num_local_experts": EXPERTS, "head_dim": 32, "use_cache": False}
#: With tp=2, "shared" is cut within blocks and bricks, and no row of "uncut"'s second stack is whole blocks.
MODELS = {
    "mixtral": ("mixtral", _WIDE | {"intermediate_size": 128, "layers": 1}),
    "deep": ("qwen3-moe", _WIDE | {"moe_intermediate_size": 128, "layers": 4}),
    "shared": ("mixtral", _WIDE | {"intermediate_size": 200, "layers": 1}),
    "gpt-oss": ("gpt-oss", _WIDE | {"intermediate_size": 96, "layers": 1}),
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixtures")
    for folder, (name, sizes) in MODELS.items():
        torch.manual_seed(0)
        parity.randomized(zoo.build(name, **sizes)).save_pretrained(root / folder)
    return root


def _config(kind="nf4", twice=True, skipped=None):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=twice, llm_int8_skip_modules=skipped
    )


def _lora(on_stacks=True):
    return peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=STACKS if on_stacks else None)


def _stacks(model):
    return {name: each for name, each in model.named_parameters() if name.endswith(("gate_up_proj", "down_proj"))}


def _oracle(folder, config):
    """The stacks hold the parametrization's values, because PEFT cannot take its own off one that has another."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
    for stack in _stacks(model).values():
        (holder := torch.nn.Module()).stack = torch.nn.Parameter(stack.detach())
        parametrize.replace_parameter_4bit(
            holder, "stack", config.bnb_4bit_use_double_quant, config.bnb_4bit_quant_type
        )
        stack.data = holder.stack
    return model


def _ours(mesh, folder, config, lora=None, **options):
    options = {"backend": "eager", "strict": True, "quantization_config": config} | options
    return tpcompile.from_pretrained(folder, mesh, lora, dtype=torch.float32, **options).train()


def _with_equal_adapters(dense, model):
    generator = torch.Generator().manual_seed(0)
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        assert ours.requires_grad == theirs.requires_grad
        if theirs.requires_grad:
            ours.detach().copy_(theirs.detach().copy_(0.1 * torch.randn(theirs.shape, generator=generator)))
    return dense.train(), model.train()


def _pair(mesh, folder, config, lora=_lora, **options):
    dense = peft.get_peft_model(_oracle(folder, config), lora())
    return _with_equal_adapters(dense, _ours(mesh, folder, config, lora(), **options))


def _compare(mesh, dense, model):
    """Return what the forward measured, and the most elements of a floating-point tensor that it saved."""
    (expected := parity.loss_of(dense, zoo.batch())).backward()
    for _ in range(2):
        parity.loss_of(model, own := parity.own_rows(zoo.batch(), mesh))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        step = parity.measure(lambda: parity.loss_of(model, own))
    step.result.backward()
    assert_close(step.result.detach(), expected.detach(), "loss")
    parity.assert_same_gradients(model, dense, 5e-5)
    return step, [each.shape for each in saved if each.is_floating_point()]


def _trains(mesh, folder, config, on_stacks, options):
    dense, model = _pair(mesh, folder, config, lambda: _lora(on_stacks), **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        step, saved = _compare(mesh, dense, model)
    fallbacks = [str(each.message) for each in caught if each.category is tpcompile.FallbackWarning]
    assert bool(fallbacks) == (folder.name == "shared") and not any("Gathered" in each for each in fallbacks)
    assert saved and not [shape for shape in saved if len(shape) == 3 and shape[0] <= EXPERTS and min(shape[1:]) > 40]
    stacks, values = _stacks(model).values(), sum(each.numel() for each in _stacks(dense).values())
    deals = options.get("expert_parallel", False)
    share = (2 / EXPERTS if deals else 1 / (mesh.size() // mesh["tp"].size())) / mesh["tp"].size()
    allowed = 1 if folder.name in ("mixtral", "deep") else 1.4
    assert sum(map(stored_bytes, stacks)) <= 36 / 64 * values * share * allowed
    assert all(each.shard.layout.by_experts == deals for each in stacks) and ("all_to_all" in step.counts) >= deals
    if deals:
        gathered = sum(size for (kind, _), size in zip(step.collectives, step.bytes) if kind == "all_gather")  # noqa: B905
        assert gathered < 1.1 * (sum(map(stored_bytes, model.parameters())) - sum(map(stored_bytes, stacks))) + 5000
    if mesh["tp"].size() > 1 and not options:
        assert step.work < 0.7 * parity.measure(lambda: parity.loss_of(dense, zoo.batch())).work


def _in_tiles(mesh, folder):
    dense, model = _pair(mesh, folder, _config(), memory_budget=1)
    last_rung = mock.patch.object(Ladder, "choose", lambda ladder, *args: Choice(3 * ladder.blocks))
    with last_rung, mock.patch.multiple(tiles, TILES=2, _MOST_CROSSING=100):
        _compare(mesh, dense, model)
    assert any(origin(node).may_tile for node in parity.rewritten_nodes(model))


def test_rows_that_are_sorted_for_their_experts_are_not_cut_into_tiles(ranks, folders):
    ranks.run(_in_tiles, ONE, folders / "mixtral")


@pytest.mark.parametrize(
    ("shape", "name", "config", "on_stacks", "options"),
    [
        (TP2, "mixtral", _config(), True, {}),
        (DP2, "mixtral", _config("fp4", twice=False), False, {"expert_parallel": True}),
        pytest.param(
            DP2, "deep", _config(), True, {"memory_budget": 10, "expert_parallel": True}, marks=pytest.mark.slow
        ),
        pytest.param(
            DP2, "mixtral", _config(), True, {"offload": True, "expert_parallel": True}, marks=pytest.mark.slow
        ),
        pytest.param(BOTH, "shared", _config(), True, {"expert_parallel": True}, marks=pytest.mark.slow),
        pytest.param(BOTH, "gpt-oss", _config(), True, {"expert_parallel": True}, marks=pytest.mark.wide),
        pytest.param(CP2, "mixtral", _config(), False, {"recompute": "selective"}, marks=pytest.mark.wide),
        pytest.param(ONE, "mixtral", _config(), False, {"experts_implementation": "eager"}, marks=pytest.mark.wide),
        pytest.param(
            TP2, "mixtral", _config(), True, {"backend": "inductor", "sequence_parallel": True}, marks=pytest.mark.slow
        ),
    ],
    ids=mesh_id,
)
def test_loss_and_adapter_gradients_equal_bitsandbytes(ranks, folders, shape, name, config, on_stacks, options):
    ranks.run(_trains, shape, folders / name, config, on_stacks, options)


def _on_the_device(mesh, folder):
    dense, model = _pair(mesh, folder, _config(), backend=BACKEND, param_dtype=torch.bfloat16, expert_parallel=True)
    batch = parity.on_device(zoo.batch(), mesh)
    parity.assert_as_close_as_autocast(mesh, dense.to(mesh.device_type), model, batch, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.wide
def test_gradients_in_bf16_are_as_close_as_autocasts(device_ranks, folders):
    device_ranks.run(_on_the_device, DP2, folders / "mixtral")


def _generates(mesh, folder):
    prompt = {"input_ids": zoo.batch(padded=False)["input_ids"][:1], "max_new_tokens": 3, "do_sample": False}
    dense, model = _pair(mesh, folder, _config())
    assert torch.equal(model.eval().generate(**prompt), dense.eval().generate(**prompt))


@pytest.mark.wide
def test_generation(ranks, folders):
    ranks.run(_generates, TP2, folders / "mixtral")


def _loads_by_experts(mesh, folder, config):
    with mock.patch.object(files, "_read", wraps=files._read) as read:
        model = _ours(mesh, folder, config, _lora(), expert_parallel=True)
    keys = [call.args[1] for call in read.call_args_list if ".experts." in call.args[1]]
    own = EXPERTS if config.bnb_4bit_use_double_quant else 2 - mesh["dp"].get_local_rank()
    assert len(keys) == len(set(keys)) == 3 * own
    experts = model.base_model.model.model.layers[0].mlp.experts.get_base_layer()
    expected = _oracle(folder, config).model.layers[0].mlp.experts
    assert torch.equal(experts.gate_up_proj, expected.gate_up_proj) and torch.equal(
        experts.down_proj, expected.down_proj
    )


@pytest.mark.parametrize("twice", [True, False])
def test_each_expert_is_read_once_and_gets_bitsandbytes_values_bit_for_bit(ranks, folders, twice):
    ranks.run(_loads_by_experts, DP2, folders / "mixtral", _config(twice=twice))


def _chooses(mesh, folder):
    def dense_stacks(model):
        return [name.rpartition(".")[2] for name, each in _stacks(model).items() if each.is_floating_point()]

    for skipped in "experts", "model.layers.0.mlp":
        model = _ours(mesh, folder, _config(skipped=["lm_head", skipped]), _lora())
        assert dense_stacks(model) == ["gate_up_proj", "down_proj"]
    assert dense_stacks(_ours(mesh, folder, _config(skipped=["lm_head", "down_proj"]), _lora())) == ["down_proj"]
    saving = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["experts"])
    trained = [each for each in _stacks(_ours(mesh, folder, _config(), saving)).values() if each.requires_grad]
    assert len(trained) == 2
    with tpcompile.checkpoint.lazy_models.loading():  # as under the launcher
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=_config())
    assert len(dense_stacks(model)) == 2


def test_stacks_stay_dense_if_skipped_trained_or_loaded_by_transformers(ranks, folders):
    ranks.run(_chooses, ONE, folders / "mixtral")


def _adapted_later(mesh, folder):
    def every():
        return peft.LoraConfig(r=2, target_modules="all-linear")

    model = peft.get_peft_model(_ours(mesh, folder, _config()), every())
    tpcompile.integrations.installed.adopt_changes(model)
    _compare(mesh, *_with_equal_adapters(peft.get_peft_model(_oracle(folder, _config()), every()), model))
    with pytest.raises(ValueError, match="is in 4 bits, so no adapter can be merged"):
        model.base_model.model.model.layers[0].mlp.experts.merge()


def test_adapters_that_a_trainer_adds_later_train_and_refuse_to_merge(ranks, folders):
    ranks.run(_adapted_later, TP2, folders / "mixtral")


def _saves(mesh, folder, out):
    dense, model = _pair(mesh, folder, _config(), expert_parallel=True)
    tpcompile.save(out / "state", model)
    tpcompile.export(out / "adapter", model)
    tpcompile.export(out / "merged", model, merge_lora=True)
    tpcompile.export(out / "base", _ours(mesh, folder, _config()))
    return dense(**zoo.batch()).loss.item()


def _loads(mesh, folder, out, expected):
    with pytest.raises(ValueError, match=r"is nf4 in .* but fp4 in the model"):
        tpcompile.load(out / "state", _ours(mesh, folder, _config("fp4"), _lora()))
    tpcompile.load(out / "state", model := _ours(mesh, folder, _config(), _lora()))
    assert model(**zoo.batch()).loss.item() == pytest.approx(expected, rel=1e-5)
    before = tpcompile.full_state_dict(model)
    for stack in _stacks(model).values():
        stack.detach().zero_()
    tpcompile.load_weights(model, folder)
    assert all(torch.equal(stack.full_tensor(), before[key]) for key, stack in _stacks(model).items())


@pytest.mark.parametrize("name", ["mixtral", pytest.param("gpt-oss", marks=pytest.mark.wide)])
def test_save_on_one_mesh_load_on_another_and_export(ranks, folders, name, tmp_path):
    loss = ranks.run(_saves, BOTH, folders / name, tmp_path)[0]
    ranks.run(_loads, TP2, folders / name, tmp_path, loss)
    opened, oracle = transformers.AutoModelForCausalLM.from_pretrained, _oracle(folders / name, _config())
    torch.testing.assert_close(_stacks(opened(tmp_path / "base")), _stacks(oracle), rtol=0, atol=0)
    for model in peft.PeftModel.from_pretrained(oracle, tmp_path / "adapter"), opened(tmp_path / "merged"):
        assert model.train()(**zoo.batch()).loss.item() == pytest.approx(loss, rel=1e-5)


def _resumes(mesh, folder, options):
    model = _ours(mesh, folder, _config(), 1, **options)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
    assert all(each.dtype == torch.uint8 for each in _stacks(model).values())
    with pytest.warns(UserWarning, match="holds dense stacks of experts, so the model's are no longer in 4 bits"):
        losses = tpcompile.load(FIXTURE, model, optimizer)
    warnings.filterwarnings("ignore", "(?s).*o_proj.base_layer.weight stays whole")  # its rows are one block
    for expected in losses:
        (loss := model(**parity.own_rows(zoo.batch(), mesh)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.item() == pytest.approx(expected, rel=1e-5)
    for stack in _stacks(model).values():
        assert stored_bytes(stack) == 4 * stack.numel() // mesh.size() and not stack.requires_grad
        assert stack.shard.layout.by_experts == bool(options)


@pytest.mark.parametrize(("shape", "options"), [(TP2, {}), (DP2, {"expert_parallel": True})], ids=mesh_id)
def test_checkpoint_with_wide_scales_and_dense_stacks_resumes_with_its_values(ranks, tmp_path, shape, options):
    zoo.build("mixtral", layers=1, hidden_size=64, intermediate_size=32, num_local_experts=2).save_pretrained(tmp_path)
    ranks.run(_resumes, shape, tmp_path, options)


def _goes_on_training(mesh, folder, out):
    def step(model, optimizer):
        (loss := model(**zoo.batch()).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    models = [_ours(mesh, folder, _config(skipped=skipped)) for skipped in (["lm_head", "experts"], None)]
    earlier, later = ((model, torch.optim.Adam(model.parameters())) for model in models)
    step(*earlier)
    tpcompile.save(out, *earlier)
    with pytest.warns(UserWarning, match="holds dense stacks"):
        tpcompile.load(out, *later)
    assert [step(*later), step(*later)] == pytest.approx([step(*earlier), step(*earlier)], rel=1e-5)


def test_dense_stacks_that_a_checkpoint_trained_go_on_training(ranks, folders, tmp_path):
    ranks.run(_goes_on_training, TP2, folders / "deep", tmp_path)
