"""`dense_weights` gives every rank what the dense model's `save_pretrained` writes."""

import copy
import weakref

import parity
import peft
import plain_models as plain
import pytest
import same_files
import shrunk
import torch
import torch.distributed as dist
import transformers as hf
import zoo
from parity import BOTH, CP_TP, DP2, DP_CP, ONE, TP2, TP3, assert_close, mesh_id, own_rows, pair, randomized
from ranks import wide
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import tpcompile

REPLICAS = (2, 1, 2)
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def _built(name, **sizes):
    return lambda: zoo.build(name, layers=1, **sizes)


def _adapted(name, **options):
    return lambda: zoo.adapted(name, layers=1, **options)


#: How to build the model, the mesh, and the options of `parallelize`.
CASES = {
    "tied": (_built("llama-tied"), BOTH, {"param_dtype": torch.bfloat16}),
    "alone": (_built("mixtral"), ONE, {}),
    "fused": (_built("gpt2"), TP3, {}),
    "shared-head": (_built("llama-1-kv-head"), CP_TP, {}),
    "experts": (_built("mixtral", num_local_experts=3), BOTH, {"expert_parallel": True}),
    "replicas": (_built("deepseek-moe"), REPLICAS, {}),
    "offload": (_built("mixtral"), DP_CP, {"offload": True}),
    "whole-stacks": (_built("gpt-oss"), BOTH, {}),
    "renamed": (lambda: shrunk.built("gemma3+media"), DP2, {"strict": False}),
    "lora": (_adapted("llama-biases", modules_to_save=["lm_head"]), BOTH, {}),
    "lora-offload": (_adapted("mixtral", target_modules=["q_proj"], target_parameters=STACKS), DP2, {"offload": True}),
    "dora": (_adapted("gpt2", use_dora=True), TP2, {"strict": False}),
    "lora-experts": (
        _adapted("mixtral", target_modules=["q_proj"], target_parameters=STACKS), BOTH, {"expert_parallel": True},
    ),
    "stages": (_built("llama-tied"), parity.PP_TP, {}),
    "three-stages": (_built("llama"), parity.PP3, {"offload": True}),
    "stages-replicas": (_built("gpt2"), parity.PP_REPLICAS, {}),
    "stages-dora": (_adapted("gpt2", use_dora=True), parity.PP_CP, {"strict": False}),
    "stages-lora": (
        _adapted("mixtral", target_modules=["q_proj"], target_parameters=STACKS), parity.PP_DP,
        {"expert_parallel": True},
    ),
}  # fmt: skip


def _taken(model, **options):
    """Also see that no tensor is the model's own, or is kept once the next is given."""
    taken, last = {}, lambda: None
    for name, tensor in tpcompile.dense_weights(model, **options):
        assert type(tensor) is torch.Tensor and tensor.is_contiguous() and not tensor.requires_grad
        assert name not in taken and last() is None
        taken[name], last = tensor.clone(), weakref.ref(tensor.zero_())
    return taken


def _exported(model, folder, **options):
    tpcompile.export(folder, model, **options)
    [file] = folder.glob("*.safetensors")
    return load_file(file)


def _like_the_files(mesh, case, folder):
    build, _, options = CASES[case]
    dense, model = pair(build, mesh, **options)
    is_adapted = isinstance(dense, peft.PeftModel)
    with torch.autocast("cpu"), torch.inference_mode():
        taken = _taken(model)
    merged = copy.deepcopy(dense).merge_and_unload() if is_adapted else dense
    expected = load_file(same_files.saved(merged, folder / "theirs", mesh) / "model.safetensors")
    assert taken.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(taken[name], value, name, 1e-6 * is_adapted)
    same_files.assert_same(taken, _exported(model, folder / "ours", merge_lora=is_adapted), "dense_weights")
    same_files.assert_same(_taken(model, merge_lora=False), _exported(model, folder / "unmerged"), "unmerged")
    same_files.assert_same(tpcompile.full_state_dict(model), dense.state_dict(), "the model")
    return list(taken)


@pytest.mark.parametrize(
    "case", wide(CASES, but=["tied", "replicas", "offload", "lora", "dora", "lora-experts", "stages", "stages-lora"])
)
def test_every_rank_gets_the_tensors_of_the_files_in_one_order(ranks, tmp_path, case):
    first, *others = ranks.run(_like_the_files, CASES[case][1], case, tmp_path)
    assert all(names == first for names in others)


def _in_4_bits(mesh, folder):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=STACKS[:1])
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"backend": "eager", "dtype": torch.float32, "quantization_config": config, "expert_parallel": True}
    model = tpcompile.from_pretrained(folder / "source", mesh, lora, **options)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.detach().add_(0.05)
    same_files.assert_same(taken := _taken(model), _exported(model, folder / "ours", merge_lora=True), "dense_weights")
    engine = hf.MixtralForCausalLM.from_pretrained(
        None, config=hf.AutoConfig.from_pretrained(folder / "source"), state_dict=taken
    )
    with torch.no_grad():
        assert_close(model(**own_rows(zoo.batch(), mesh)).logits, engine(**own_rows(zoo.batch(), mesh)).logits)


@pytest.mark.parametrize("shape", wide([BOTH, parity.PP2, parity.PP_DP], but=[BOTH]), ids=mesh_id)
def test_4_bit_linears_and_stacks_are_dequantized_and_merged(ranks, tmp_path, shape):
    pytest.importorskip("bitsandbytes")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_local_experts": 3}
    randomized(zoo.build("mixtral", layers=1, **sizes)).save_pretrained(tmp_path / "source")
    ranks.run(_in_4_bits, shape, tmp_path)


def _largest_share_of_a_stack(mesh):
    _, model = pair(_built("mixtral", num_local_experts=9), mesh)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            sizes.extend([result.nbytes] if type(result) is torch.Tensor and not result.is_meta else [])
            return result

    with Watch():
        assert sum(".experts." in name for name, _ in tpcompile.dense_weights(model)) == 27
    return max(sizes) / model.model.layers[0].mlp.experts.gate_up_proj.nbytes


def test_no_rank_holds_a_stack_of_experts(ranks):
    assert max(ranks.run(_largest_share_of_a_stack, BOTH)) < 0.3


def _own_buffers(mesh):
    dense, model = pair(plain.LanguageModel, mesh)
    model.register_buffer("counts", torch.full((3,), 5 + dist.get_rank()))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    expected = dense.state_dict() | {"counts": torch.full((3,), 5)}
    same_files.assert_same(_taken(torch.compile(model)), expected, "dense_weights")
    assert model.counts[0] == 5 + dist.get_rank()


def test_plain_model_gives_its_state_with_the_first_ranks_buffers(ranks):
    ranks.run(_own_buffers, BOTH)


def _stopped_by_all(mesh):
    dense, model = pair(_built("llama"), mesh)
    model.generation_config.temperature = 0.5  # with no sampling, which transformers refuses to save
    name, tensor = next(tpcompile.dense_weights(model))
    assert torch.equal(tensor, dense.get_parameter(name))
    assert_close(model(**own_rows(zoo.batch(), mesh)).loss.detach(), dense(**zoo.batch()).loss.detach())
    same_files.assert_same(_taken(model), dense.state_dict(), "dense_weights")


def test_all_ranks_may_stop_early(ranks):
    ranks.run(_stopped_by_all, BOTH)


def _stopped_by_one(mesh):
    _, model = pair(_built("llama"), mesh)
    with pytest.raises(tpcompile.CollectiveError, match="dense_weights"):
        for _ in tpcompile.dense_weights(model):
            if dist.get_rank():
                break
        model(**own_rows(zoo.batch(), mesh))


@pytest.mark.slow
@pytest.mark.parametrize("shape", wide([DP2, TP2], but=[TP2]), ids=mesh_id)
def test_rank_that_stops_alone_raises_on_all(two_ranks, shape):
    try:
        two_ranks.run(_stopped_by_one, shape)
    finally:
        two_ranks.stop()


def _several_adapters(mesh):
    def build():
        model = zoo.adapted("llama", layers=1, target_modules=["q_proj"])
        model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
        return model

    dense, model = pair(build, mesh)
    for name in ("default", "other"):
        model.set_adapter(name)
        expected = peft.get_peft_model_state_dict(dense, adapter_name=name)
        same_files.assert_same(_taken(model, merge_lora=False), expected, name)
    model.base_model.set_adapter(["default", "other"])
    with pytest.raises(ValueError, match="active adapters"):
        tpcompile.dense_weights(model, merge_lora=False)
    with pytest.raises(ValueError, match="dense_weights"):
        tpcompile.dense_weights(dense)


def test_unmerged_gives_the_one_active_adapter(ranks):
    ranks.run(_several_adapters, TP2)
