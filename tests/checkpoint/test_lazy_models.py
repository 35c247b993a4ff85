"""Models whose weights are still in their files: what users do to them, and what a rank then reads."""

import copy
import io
import shutil
from unittest import mock

import parity
import peft
import pytest
import torch
import transformers as hf
import zoo
from parity import BOTH, DP2, PP2, TP2, assert_close, mesh_id
from safetensors.torch import load_file

import tpcompile
from tpcompile.checkpoint import files, lazy_models
from tpcompile.checkpoint.lazy import Lazy
from tpcompile.integrations.installed import adopt_changes
from tpcompile.tensors.sharded import stored_bytes


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("lazy")
    for name in ("llama", "llama-tied", "gpt2", "mixtral", "bert"):
        parity.randomized(zoo.build(name, layers=1)).save_pretrained(root / name)
    return root


def _lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", **options))


def _resized(model):
    model.resize_token_embeddings(140)
    return model


def _edited(model):
    with torch.no_grad():
        model.get_input_embeddings().weight[5] = torch.randn(zoo.WIDTH)
        model.lm_head.weight.data = model.lm_head.weight.data * torch.rand(())
    return model


CHANGES = {
    "nothing": lambda model: model,
    "cast": lambda model: model.double().float().to("cpu"),
    "copy": copy.deepcopy,
    "resized": _resized,
    "edited": _edited,
    "lora": lambda model: _lora(model, modules_to_save=["norm"]),
    "pissa": lambda model: _lora(model, init_lora_weights="pissa"),
    "merged": lambda model: _lora(model, init_lora_weights=False).merge_and_unload().requires_grad_(),
}


def _loaded(folder, change, is_lazy=True, seed=0, **options):
    with lazy_models.loading() if is_lazy else torch.device("cpu"):
        model = hf.AutoModelForCausalLM.from_pretrained(folder, **options)
    torch.manual_seed(seed)
    return CHANGES[change](model)


def _assert_same_step(model, dense, mesh=None):
    batch = zoo.batch(padded=False)
    losses = model(**parity.own_rows(batch, mesh) if mesh else batch).loss, dense(**batch).loss
    for loss in losses:
        loss.backward()
    assert_close(*losses)
    parity.assert_same_gradients(model, dense)


def _parallelized(mesh, folder, change):
    dense, model = _loaded(folder, change, False), _loaded(folder, change, seed=torch.distributed.get_rank())
    before = list(model.parameters())
    tpcompile.parallelize(model, mesh, backend="eager", strict=True)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    for (key, ours), theirs in zip(tpcompile.full_state_dict(model).items(), dense.state_dict().values(), strict=True):
        assert torch.equal(ours, theirs), key
    _assert_same_step(model, dense, mesh)


@pytest.mark.parametrize("change", CHANGES)
def test_changed_and_then_parallelized_it_has_the_first_ranks_dense_values(ranks, folders, change):
    ranks.run(_parallelized, BOTH, folders / ("llama-tied" if change in ("resized", "copy") else "llama"), change)


def _bytes_read(mesh, folder, change):
    sizes, stock = [], files._read

    def read(*args):
        sizes.append((values := stock(*args)).nbytes)
        return values

    with mock.patch.object(files, "_read", read):
        model = _loaded(folder, change)
        assert not sizes
        tpcompile.parallelize(model, mesh, backend="eager")
    assert 0 < sum(sizes) <= sum(map(stored_bytes, model.parameters()))


@pytest.mark.parametrize(("name", "change"), [("llama", "lora"), ("mixtral", "cast"), ("gpt2", "copy")])
def test_a_rank_reads_its_shards_and_nothing_before(ranks, folders, name, change):
    ranks.run(_bytes_read, BOTH, folders / name, change)


def test_a_stage_reads_its_own_weights_alone(ranks, folders):
    ranks.run(_bytes_read, parity.PP_TP, folders / "llama", "lora")


@pytest.mark.parametrize("change", ["nothing", "lora", "merged"])
def test_called_first_it_becomes_an_ordinary_model(folders, change):
    dense, model = (_loaded(folders / "llama-tied", change, is_lazy) for is_lazy in (False, True))
    before = list(model.parameters())
    with pytest.warns(UserWarning, match="reads all its weights"), torch.inference_mode():
        model(**zoo.batch())
    assert all(
        old is new and type(new) is torch.nn.Parameter for old, new in zip(before, model.parameters(), strict=True)
    )
    assert not any(module._forward_pre_hooks for module in model.modules())
    _assert_same_step(model, dense)


@pytest.mark.parametrize(("name", "change"), [("mixtral", "nothing"), ("llama-tied", "merged"), ("gpt2", "resized")])
def test_saved_without_a_call_it_writes_its_values(folders, tmp_path, name, change):
    dense, model = (_loaded(folders / name, change, is_lazy) for is_lazy in (False, True))
    dense.save_pretrained(tmp_path / "dense")
    model.save_pretrained(tmp_path / "lazy")
    torch.testing.assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in ("lazy", "dense")))
    torch.save(model.state_dict(), file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), dense.state_dict())


def _refused(mesh, folder):
    model = _loaded(folder, "nothing")
    with pytest.raises(ValueError, match="absent"):
        tpcompile.parallelize(model, mesh, overrides={"absent": "row"})
    assert all(isinstance(each, Lazy) for each in model.parameters())
    _assert_same_step(tpcompile.parallelize(model, mesh, backend="eager"), _loaded(folder, "nothing", False), mesh)
    with pytest.raises(ValueError, match=r"resize_token_embeddings\(140\)"):
        tpcompile.from_pretrained(folder, mesh, vocab_size=140, ignore_mismatched_sizes=True)
    with pytest.raises(ValueError, match="tp_plan cannot be used"):
        _loaded(folder, "nothing", tp_plan="auto")


def test_a_refusal_leaves_it_as_it_was(ranks, folders):
    ranks.run(_refused, TP2, folders / "llama")


def _other_head(mesh, folder, tmp_path):
    kind = hf.AutoModelForSequenceClassification
    tpcompile.export(tmp_path, tpcompile.from_pretrained(folder, mesh, model_class=kind, num_labels=2, backend="eager"))
    options = {"num_labels": 3, "ignore_mismatched_sizes": True}
    torch.manual_seed(0)
    dense = kind.from_pretrained(tmp_path, **options)
    torch.manual_seed(torch.distributed.get_rank())
    model = tpcompile.from_pretrained(tmp_path, mesh, model_class=kind, backend="eager", **options)
    torch.testing.assert_close(tpcompile.full_state_dict(model), dense.state_dict(), rtol=0, atol=0)


def test_a_head_of_another_shape_starts_anew_if_asked(ranks, folders, tmp_path):
    ranks.run(_other_head, DP2, folders / "llama", tmp_path)


def _resized_in_shards(mesh, folder, lora):
    model = tpcompile.from_pretrained(folder, mesh, lora, backend="eager", strict=True)
    dense = getattr(hf, model.config.architectures[0]).from_pretrained(folder)
    dense = _lora(dense).eval() if lora else dense
    dense.load_state_dict(tpcompile.full_state_dict(model))
    _assert_same_step(model, dense, mesh)
    for each, seed in (dense, 0), (model, torch.distributed.get_rank()):
        torch.manual_seed(seed)
        each.resize_token_embeddings(133, pad_to_multiple_of=8)
        each.zero_grad()
    torch.testing.assert_close(tpcompile.full_state_dict(model), dense.state_dict(), rtol=0, atol=0)
    _assert_same_step(model, dense, mesh)
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    assert (head is table) == dense.config.tie_word_embeddings
    for each in (table, head):
        layout = each.shard.layout
        assert stored_bytes(each) == layout.is_here * 136 * zoo.WIDTH * 4 * layout.axes.pp.size // mesh.size()


@pytest.mark.parametrize(
    ("name", "lora", "shape"),
    [
        ("llama", 0, BOTH),
        ("llama-tied", 2, TP2),
        ("bert", 0, DP2),
        pytest.param("llama", 2, PP2, marks=pytest.mark.wide),
    ],
    ids=mesh_id,
)
def test_a_sharded_model_takes_new_tokens(ranks, folders, name, lora, shape):
    ranks.run(_resized_in_shards, shape, folders / name, lora or None)


def _adapted_later(mesh):
    dense, model = (_lora(each) for each in parity.pair(lambda: zoo.build("llama", layers=5), mesh))
    adopt_changes(model)
    dense.load_state_dict(tpcompile.full_state_dict(parity.randomized(model)))
    _assert_same_step(model, dense, mesh)
    return [{each.shard.layout.stage for each in block.parameters()} for block in model.model.model.layers]


@pytest.mark.wide
def test_adapters_that_are_added_later_join_their_blocks_stage(ranks):
    stages = ranks.run(_adapted_later, PP2)[0]
    assert {0} in stages and {1} in stages and {0, 1} not in stages


def _held(mesh, folder):
    dense, model = _loaded(folder, "nothing", False), _loaded(folder, "nothing")
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, dense)]
    held = [model.lm_head.weight[:3], model.model.norm.weight.norm()]
    for each in model, dense:
        each.get_input_embeddings().weight.detach().numpy()[:50] += 0.1
    if torch.distributed.get_rank() == 0:
        with pytest.warns(UserWarning, match="reads all its weights"):
            held.append(model.model.layers[0].mlp(torch.ones(zoo.WIDTH)))
    with pytest.warns(UserWarning, match="replaced by new objects, also in optimizers"):
        tpcompile.parallelize(model, mesh, backend="eager")
    _assert_same_step(model, dense, mesh)
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close(tpcompile.full_state_dict(model), dense.state_dict())


def test_an_earlier_optimizer_trains_weights_that_were_held_written_or_called_on_one_rank(ranks, folders):
    ranks.run(_held, BOTH, folders / "llama")


def test_it_keeps_its_values_when_its_files_are_replaced_and_notices_a_write_to_them(folders, tmp_path):
    folder = shutil.copytree(folders / "llama", tmp_path / "model")
    dense, model = _loaded(folders / "llama", "nothing", False), _loaded(folder, "nothing")
    shutil.rmtree(folder)
    shutil.copytree(folders / "llama-tied", folder)
    torch.testing.assert_close({key: value.whole() for key, value in model.state_dict().items()}, dense.state_dict())
    model = _loaded(folder, "nothing")
    shutil.copyfile(folders / "llama" / "model.safetensors", folder / "model.safetensors")
    with pytest.raises(OSError, match="has been written to since its model was loaded"):
        model.lm_head.weight.sum()
