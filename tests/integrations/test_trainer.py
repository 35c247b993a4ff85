"""`tpcompile.hf.Trainer` against the stock Trainer in one process, at the same global batch."""

import copy
import fractions
import functools
import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import parity
import peft
import pytest
import torch
import transformers
import words
import zoo
from commands import as_under_torchrun
from parity import BOTH, DP2, DP_CP, PP_DP, TP2, assert_close, mesh_id
from ranks import DEVICE
from safetensors.torch import load_file
from zoo import adapted

import tpcompile
from tpcompile.checkpoint import pickles

ROWS = 4
STEPS = {
    "max_steps": 3,
    "gradient_accumulation_steps": 2,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 3,
}
OPTIONS = {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "weight_decay": 0.1, "disable_tqdm": True}
OPTIONS["use_cpu"] = DEVICE == "cpu"


def _model(lora):
    torch.manual_seed(0)
    return parity.randomized(adapted("llama", layers=1) if lora else zoo.build("llama", layers=1))


def _rows(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, parity.TOKENS, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(3, zoo.VOCABULARY, (length,), generator=generator)} for length in lengths]


def _padded(rows):
    labels = torch.stack(
        [torch.nn.functional.pad(r["input_ids"], (0, 11 - len(r["input_ids"])), value=-100) for r in rows]
    )
    return {"input_ids": labels.abs(), "attention_mask": (labels >= 0).long(), "labels": labels}


def _metrics(prediction):
    rows = len(prediction.predictions)
    return {"rows": rows, "logit": float(prediction.predictions[:, 0, 0] @ range(rows))}


def _trainer(kind, model, folder, rows, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=rows,
        **copy.deepcopy(STEPS | OPTIONS | options),
    )
    trainer = kind(model, arguments, _padded, _rows(16, 0), _rows(ROWS * 2, 1), compute_metrics=_metrics)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _logged(trainer):
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_rows", "eval_logit", "epoch")
    return [{key: line[key] for key in keys if key in line} for line in trainer.state.log_history]


@functools.cache
def _stock(lora):
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(transformers.Trainer, _model(lora), folder, ROWS, save_strategy="no")
        trainer.train()
    return _logged(trainer), {key: value.cpu().numpy() for key, value in trainer.model.state_dict().items()}


def _ours(mesh, lora, folder, logged, weights):
    def check(trainer):
        assert len(_logged(trainer)) == len(logged)
        for ours, theirs in zip(_logged(trainer), logged, strict=True):
            assert ours == pytest.approx(theirs, rel=1e-4)
        state = tpcompile.full_state_dict(trainer.model)
        for key, expected in weights.items():
            assert_close(state[key].cpu(), torch.from_numpy(expected), key, 1e-4)
        return state

    model, rows = tpcompile.parallelize(_model(lora), mesh, backend="eager", strict=True), ROWS // mesh["dp"].size()
    accumulation = {"gradient_accumulation_kwargs": {"sync_each_batch": not lora}}
    with as_under_torchrun():
        trainer = _trainer(tpcompile.hf.Trainer, model, folder, rows, save_steps=1, accelerator_config=accumulation)
        trainer.train()
        whole = check(trainer)
        assert trainer.get_total_train_batch_size(trainer.args) == 2 * ROWS
        trainer.save_model(folder / "final")

        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.detach().zero_()
        resumed = _trainer(tpcompile.hf.Trainer, model, folder / "again", rows, accelerator_config=accumulation)
        with mock.patch.object(pickles, "index_from", wraps=pickles.index_from) as unpickled:
            resumed.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
        assert unpickled.call_count == 1
        assert all(torch.equal(value, whole[key]) for key, value in check(resumed).items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "lora"),
    [(TP2, False), (DP2, True)]
    + [pytest.param(*case, marks=pytest.mark.wide) for case in [(TP2, True), (DP2, False)]]
    + [
        pytest.param(*case, marks=[pytest.mark.wide, pytest.mark.gpu])
        for case in [(BOTH, False), (BOTH, True), (DP_CP, False), (PP_DP, True)]
    ],
    ids=mesh_id,
)
def test_logs_weights_and_a_resumed_run_equal_the_stock_trainers(device_ranks, two_ranks, shape, lora, tmp_path):
    logged, weights = _stock(lora)
    (two_ranks if shape in (TP2, DP2) else device_ranks).run(_ours, shape, lora, tmp_path, logged, weights)
    saved = load_file(tmp_path / "final" / ("adapter_model.safetensors" if lora else "model.safetensors"))
    expected = {key.replace(".default", ""): value for key, value in weights.items() if not lora or "lora_" in key}
    assert saved.keys() == expected.keys()
    for key, value in saved.items():
        assert_close(value, torch.from_numpy(expected[key]), key, 1e-4)


def _cut_short(mesh, folder):
    model = tpcompile.parallelize(_model(False), mesh, backend="eager")
    with as_under_torchrun():
        trainer = _trainer(tpcompile.hf.Trainer, model, folder, 2, save_steps=1, eval_strategy="no")
        assert trainer.last_checkpoint() is None
        trainer.train()
        if mesh.get_rank() == 0:
            (folder / "checkpoint-3" / "trainer_state.json").write_text('{"global_')
            (folder / "checkpoint-2" / "trainer_state.json").unlink()
            (folder / "checkpoint-10").mkdir()
        assert trainer.last_checkpoint() == str(folder / "checkpoint-1")
        with pytest.raises(ValueError, match="checkpoint-2 is not finished"):
            trainer.train(str(folder / "checkpoint-2"))
        with parity.exchanges() as exchanges:
            trainer.train(resume_from_checkpoint=True)
        assert trainer.last_checkpoint() == str(folder / "checkpoint-3")
        assert (
            sum(call.args[1] == "lowest turns" for call in exchanges.call_args_list) == 2 * 2
        )  # steps × micro-batches
        weights = tpcompile.full_state_dict(model)
        trainer.train(resume_from_checkpoint=True)  # as after a crash in the final export
        assert trainer.state.global_step == 3
        torch.testing.assert_close(tpcompile.full_state_dict(model), weights, rtol=0, atol=0)


@pytest.mark.slow
def test_resuming_passes_over_checkpoints_that_a_crash_has_cut_short(two_ranks, tmp_path):
    two_ranks.run(_cut_short, DP2, tmp_path)


BEST = {"eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True, "metric_for_best_model": "loss"}


def _best_then_predict(kind, model, folder, rows, bf16):
    """The highest loss counts as best, so that it is not the last."""
    trainer = _trainer(kind, model, folder, rows, **BEST, greater_is_better=True, bf16=bf16)
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return os.path.basename(trainer.state.best_model_checkpoint), losses, trainer.predict(_rows(7, 2)).predictions


def _ours_best_then_predict(mesh, folder, bf16):
    model = tpcompile.parallelize(_model(False), mesh, backend="eager", strict=True)
    with as_under_torchrun():
        return _best_then_predict(tpcompile.hf.Trainer, model, folder, ROWS // mesh["dp"].size(), bf16)


@pytest.mark.wide
@pytest.mark.parametrize(("shape", "bf16"), [(BOTH, False), (TP2, True)], ids=mesh_id)
def test_best_model_predictions_and_bf16(ranks, two_ranks, shape, bf16, tmp_path):
    best, losses, predictions = _best_then_predict(transformers.Trainer, _model(False), tmp_path / "stock", ROWS, bf16)
    assert best != "checkpoint-3"
    for ours in (ranks if shape == BOTH else two_ranks).run(_ours_best_then_predict, shape, tmp_path / "ours", bf16):
        assert ours[0] == best and ours[1] == pytest.approx(losses, rel=1e-2 if bf16 else 1e-4)
        logits = torch.from_numpy(ours[2])
        assert_close(logits, torch.from_numpy(predictions), "predictions", 5e-2 if bf16 else 1e-4)
        assert torch.equal(logits, logits.bfloat16().float()) == bf16


class _Freeze(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= "mlp" not in name


def _two_stages(mesh, folder, lora):
    def stage(steps, resume=None, **options):
        model = _model(lora)
        if resume and options:
            _Freeze().on_step_end(None, None, None, model)
        model = tpcompile.parallelize(model, mesh, backend="eager")
        options |= {"max_steps": steps, "save_steps": 1, "eval_strategy": "no"}
        trainer = _trainer(tpcompile.hf.Trainer, model, folder, 2, **options)
        trainer.add_callback(_Freeze())
        trainer.train(resume and str(folder / resume))
        return {key: value for key, value in tpcompile.full_state_dict(model).items() if "mlp" in key}

    with as_under_torchrun():
        learnt = stage(1)  # with the optimizer, which holds parameters that are frozen by now
        assert any(not torch.equal(value, _model(lora).state_dict()[key]) for key, value in learnt.items())
        stage(1, save_only_model=True)
        for steps in (2, 3):
            resumed = stage(steps, f"checkpoint-{steps - 1}", save_only_model=True)
            torch.testing.assert_close(resumed, learnt, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_what_a_frozen_layer_has_learnt_is_saved_and_resumed(two_ranks, tmp_path, lora):
    two_ranks.run(_two_stages, DP2, tmp_path, lora)


def fixture_model(lora):
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config)
    return peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["q_proj", "up_proj"])) if lora else model


def _released(mesh, folder, lora):
    """Saved on dp=2 with `save_only_model`, when every weight was 0.5 and the MLP had been frozen."""
    checkpoint = Path(__file__).parents[1] / "fixtures" / ("trainer-format-1" + "-lora" * lora)
    model = tpcompile.parallelize(fixture_model(lora), mesh, backend="eager")
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 4
    with as_under_torchrun():
        arguments = transformers.TrainingArguments(folder, max_steps=2, **OPTIONS | {"learning_rate": 0.0})
        trainer = tpcompile.hf.Trainer(model, arguments, train_dataset=rows)
        trainer.train(str(checkpoint))
    weights = [value for key, value in tpcompile.full_state_dict(model).items() if "lora_" in key or not lora]
    assert len(weights) == (4 if lora else 12) and all((value == 0.5).all() for value in weights)


@pytest.mark.parametrize("lora", [False, True])
def test_released_checkpoint_resumes_with_its_frozen_weights(two_ranks, tmp_path, lora):
    two_ranks.run(_released, TP2, tmp_path, lora)


def _own_adapter(mesh, folder):
    def trained(resume=None):
        (model := _model(False)).add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"]))
        tpcompile.parallelize(model, mesh, backend="eager")
        _trainer(tpcompile.hf.Trainer, model, folder, 2, max_steps=2, save_steps=1, eval_strategy="no").train(resume)
        return tpcompile.full_state_dict(model)

    with as_under_torchrun():
        torch.testing.assert_close(trained(), trained(str(folder / "checkpoint-1")), rtol=0, atol=0)
    assert (folder / "checkpoint-1" / "adapter_config.json").exists()


def test_adapter_from_transformers_add_adapter_resumes(two_ranks, tmp_path):
    two_ranks.run(_own_adapter, TP2, tmp_path)


class _Counting(torch.nn.Linear):
    calls = 0

    def forward(self, input_ids, labels, attention_mask):
        return {"loss": super().forward(input_ids.float()).square().mean()}

    def get_extra_state(self):
        return torch.zeros(self.calls)

    def set_extra_state(self, state):
        self.calls = len(state)


def _with_objects(mesh, folder):
    def trainer_of(model):
        optimizer = torch.optim.SGD(tpcompile.parallelize(model, mesh, backend="eager").parameters())
        optimizer.param_groups[0]["share"] = fractions.Fraction(1, 3)
        trainer = _trainer(tpcompile.hf.Trainer, model, folder, 2, max_steps=2, save_steps=1, eval_strategy="no")
        trainer.optimizer = optimizer
        return trainer

    with as_under_torchrun():
        (model := _Counting(11, 2)).calls = 7
        trainer_of(model).train()
        with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
            trainer_of(_Counting(11, 2)).train(str(folder / "checkpoint-1"))
        trainer_of(model := _Counting(11, 2)).train(str(folder / "checkpoint-1"), weights_only=False)
    assert model.calls == 7


def test_resuming_unpickles_objects_only_if_told_to_and_restores_extra_state(two_ranks, tmp_path):
    two_ranks.run(_with_objects, DP2, tmp_path)


class _Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return ({"input_ids": torch.arange(8) + row + 3} for row in range(self.count))


class _SizedStream(_Stream):
    def __len__(self):
        return self.count


def _streamed(mesh, folder):
    model = tpcompile.parallelize(_model(False), mesh, backend="eager")
    with as_under_torchrun():
        trainer = _trainer(tpcompile.hf.Trainer, model, folder, 2)
        for stream in _Stream(5), _Stream(1), _Stream(8), _SizedStream(7):
            result = trainer.predict(stream)
            assert result.label_ids[:, 0].tolist() == [row + 3 for row in range(stream.count)]
            assert trainer.evaluate(stream)["eval_rows"] == len(result.predictions) == stream.count


def test_each_streamed_row_is_predicted_once(two_ranks, tmp_path):
    two_ranks.run(_streamed, DP2, tmp_path)


def _mixture():
    torch.manual_seed(0)
    return parity.randomized(zoo.build("mixtral", layers=1, output_router_logits=True, router_aux_loss_coef=1.0))


def _balanced(mesh, folder):
    """All rows are equal, so every rank and micro-batch has the balancing loss of the whole."""
    dense, model = _mixture(), tpcompile.parallelize(_mixture(), mesh, backend="eager", expert_parallel=True)
    rows = _rows(1, 0) * 8
    expected = dense(**_padded(rows)).loss
    expected.backward()
    with as_under_torchrun():
        trainer = _trainer(tpcompile.hf.Trainer, model, folder, 2, max_steps=1, eval_strategy="no", save_strategy="no")
        trainer.train_dataset = rows
        trainer.train()
    line, norm = _logged(trainer)[0], torch.nn.utils.clip_grad_norm_(dense.parameters(), 1)
    assert (line["loss"], line["grad_norm"]) == pytest.approx((expected.item(), norm.item()), rel=1e-4)


def test_balancing_loss_keeps_its_weight_over_dp_and_accumulation(two_ranks, tmp_path):
    two_ranks.run(_balanced, DP2, tmp_path)


def _rows_in(files):
    yield from ({"input_ids": row["input_ids"].tolist()} for count in files for row in _rows(count, count))


def _train_on_files(kind, model, folder, rows):
    """An epoch of 12 rows ends halfway through the second step."""
    import datasets

    trainer = _trainer(kind, model, folder, rows, eval_strategy="no", save_strategy="no")
    stream = datasets.IterableDataset.from_generator(_rows_in, gen_kwargs={"files": [10, 2]})
    trainer.train_dataset = stream.shuffle(seed=0).with_format("torch")
    trainer.train()
    return [line["grad_norm"] for line in _logged(trainer) if "grad_norm" in line]


def _unequal_files(mesh, folder):
    model = tpcompile.parallelize(_model(False), mesh, backend="eager")
    with as_under_torchrun():
        return _train_on_files(tpcompile.hf.Trainer, model, folder, ROWS // 2)


def test_stream_of_unequal_files_trains_as_in_one_process(two_ranks, tmp_path):
    expected = _train_on_files(transformers.Trainer, _model(False), tmp_path, ROWS)
    assert len(expected) == 3
    assert two_ranks.run(_unequal_files, DP2, tmp_path) == [pytest.approx(expected, rel=1e-4)] * 2


def _refusals(mesh, folder):
    import accelerate
    import trl

    model = tpcompile.parallelize(_model(False), mesh, backend="eager")
    with as_under_torchrun():
        stock = _trainer(transformers.Trainer, model, folder, ROWS)
        with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*tpcompile\.hf\.Trainer"):
            stock.train()
        with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*tpcompile\.accelerate\.Accelerator"):
            accelerate.Accelerator(cpu=True).prepare(model)
        config, rows = trl.SFTConfig(folder, use_cpu=True, bf16=False), words.dataset(["text"], 4)
        with pytest.raises(RuntimeError, match=r"tpcompile\.hf\.adapt\(SFTTrainer, mesh\)"):
            trl.SFTTrainer(model, config, train_dataset=rows, processing_class=words.tokenizer()).train()
        with pytest.raises(ValueError, match="not parallelized, so pass the mesh"):
            tpcompile.hf.adapt(trl.SFTTrainer)(_model(False))
        with pytest.raises(ValueError, match="needs a parallelized model"):
            _trainer(tpcompile.hf.Trainer, _model(False), folder, ROWS)
        with pytest.raises(ValueError, match=r"for 1 processes on cpu, but the mesh has 2.*use_cpu=True"):
            _trainer(tpcompile.hf.Trainer, model, folder, ROWS, use_cpu=False)


def test_stock_trainer_and_accelerate_say_what_to_use(two_ranks, tmp_path):
    two_ranks.run(_refusals, TP2, tmp_path)
