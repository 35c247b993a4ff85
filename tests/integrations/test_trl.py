"""TRL's trainers under `tpcompile.hf.adapt`, against the stock ones in one process, at the same global batch."""

import functools
import tempfile
from unittest import mock

import parity
import peft
import pytest
import torch
import transformers
import words
import zoo
from commands import as_under_torchrun
from parity import BOTH, CP2, DP2, PP2, PP_DP, TP2, assert_close, mesh_id
from ranks import wide
from safetensors.torch import load_file

import tpcompile
from tpcompile.ops import head_scores
from tpcompile.runtime.call import skipping

ROWS = 4
STEPS = {"max_steps": 3, "gradient_accumulation_steps": 2, "logging_steps": 1, "save_strategy": "no"}
OPTIONS = {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "use_cpu": True, "bf16": False, "disable_tqdm": True}
COMPLETIONS = 5


def _model(seed=0):
    torch.manual_seed(seed)
    return parity.randomized(zoo.build("llama", layers=1), seed)


def _adapters():
    return peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")


def _reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def _given_completions(prompts, trainer):
    """They depend on the prompt and on the place within its group, which a rank holds whole."""
    ids = trainer.processing_class(prompts)["input_ids"]
    completions = [
        [3 + (own[0] + 5 * k + at % 2) % 50 for k in range(COMPLETIONS - at % 2)] for at, own in enumerate(ids)
    ]
    return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}


#: The trainer, the columns of its data, its config's arguments, and a function that gives its own.
RUNS = {
    "sft": ("SFT", ["text"], {"eval_strategy": "steps", "eval_steps": 3}, dict),
    # TRL counts padding among `num_tokens`, so rows must be padded alike however they are batched.
    "packing": ("SFT", ["text"], {"packing": True, "max_length": 8, "pad_to_multiple_of": 8}, dict),
    "padding-free": ("SFT", ["text"], {"padding_free": True, "max_length": None}, dict),
    "completions": ("SFT", ["prompt", "completion"], {}, dict),
    "sft-nll": ("SFT", ["text"], {"loss_type": "nll"}, dict),
    "sft-dft": ("SFT", ["text"], {"loss_type": "dft"}, dict),
    "dpo": ("DPO", ["prompt", "chosen", "rejected"], {}, lambda: {"ref_model": _model(1)}),
    "dpo-own": ("DPO", ["prompt", "chosen", "rejected"], {}, dict),
    "dpo-ahead": ("DPO", ["prompt", "chosen", "rejected"], {"precompute_ref_log_probs": True}, dict),
    "grpo": (
        "GRPO",
        ["prompt"],
        {"num_generations": 2, "beta": 0.1, "temperature": 0.7, "steps_per_generation": 2},
        lambda: {"reward_funcs": _reward, "rollout_func": _given_completions},
    ),
}


def _trainer(run, model, folder, rows, adapt=lambda cls: cls, given=(), **options):
    import trl

    name, columns, config, own = RUNS[run]
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    arguments = getattr(trl, f"{name}Config")(str(folder), **STEPS | OPTIONS | sizes | config | options)
    data = {"train_dataset": words.dataset(columns, 48), "eval_dataset": words.dataset(columns, 8, seed=1)}
    torch.manual_seed(0)  # for the adapters
    trainer = adapt(getattr(trl, f"{name}Trainer"))(
        model=model, args=arguments, processing_class=words.tokenizer(), **data | own() | dict(given)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _logged(trainer):
    """While the model still equals its reference, rounding alone decides which reward is the higher."""

    def left_out(line):
        return (
            "stats/",
            "time",
            "per_second",
            "flos",
            *["rewards/accuracies"] * (abs(line.get("rewards/margins", 1)) < 1e-6),
        )

    return [
        {key: value for key, value in line.items() if not any(part in key for part in left_out(line))}
        for line in trainer.state.log_history
    ]


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    _model().save_pretrained(folder := tmp_path_factory.mktemp("named"))
    return str(folder)


@functools.cache
def _stock(run, lora, named):
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(run, named, folder, ROWS, given={"peft_config": _adapters()} if lora else {})
        trainer.train()
    return _logged(trainer), {key: value.numpy() for key, value in trainer.model.state_dict().items()}


def _ours(mesh, run, lora, named, folder, logged, weights, is_ready=False, backend="eager"):
    def trained(resume=None):
        options = {"backend": backend, "strict": True}
        model = tpcompile.from_pretrained(named, mesh, **options) if is_ready else named
        adapt = tpcompile.hf.adapt if is_ready else functools.partial(tpcompile.hf.adapt, mesh=mesh, **options)
        given = {"peft_config": _adapters()} if lora else {}
        rows = ROWS // mesh["dp"].size()
        trainer = _trainer(run, model, folder, rows, adapt, given, save_strategy="steps", save_steps=1)
        trainer.train(resume)
        state = tpcompile.full_state_dict(trainer.model)
        assert list(state) == list(weights)
        for key, expected in weights.items():
            assert_close(state[key], torch.from_numpy(expected), key, 1e-4)
        return trainer

    with as_under_torchrun():
        trainer = trained()
        for ours, theirs in zip(_logged(trainer), logged, strict=True):
            assert ours == pytest.approx(theirs, rel=2e-4, abs=2e-6), (ours, theirs)
        if mesh["tp"].size() == mesh.size() and run == "sft":
            with parity.whole_batches():
                _gathers_only_statistics(trainer)
        trainer.save_model(str(folder / "final"))
        trained(str(folder / "checkpoint-1"))


def _gathers_only_statistics(trainer):
    batch = next(iter(trainer.get_train_dataloader()))
    trainer.compute_loss(trainer.model.train(), dict(batch))
    step = parity.measure(lambda: trainer.compute_loss(trainer.model, dict(batch)))
    tokens = batch["input_ids"][:, 1:].numel()
    assert [size for kind, size in step.collectives if kind == "all_gather"] == [head_scores.STATISTICS * tokens]
    assert step.counts["all_reduce"] == 3  # the table, attention and the MLP


def _cases(*quick):
    cases = [(run, shape, lora) for run in ("sft", "dpo") for shape in (TP2, DP2, BOTH) for lora in (False, True)]
    cases = [("dpo-own" if run == "dpo" and lora else run, shape, lora) for run, shape, lora in cases]
    cases += [(run, BOTH, False) for run in RUNS if run not in ("sft", "dpo")] + [("grpo", TP2, True)]
    cases += [("dpo", CP2, False), ("dpo-own", CP2, True), ("grpo", CP2, False), ("packing", CP2, False)]
    cases += [("sft", PP2, False), ("sft", PP_DP, True), ("dpo", PP2, False), ("grpo", PP_DP, False)]
    return [case if case in quick else pytest.param(*case, marks=pytest.mark.wide) for case in cases]


@pytest.mark.slow
@pytest.mark.parametrize(("run", "shape", "lora"), _cases(("sft", TP2, True), ("sft", PP2, False)), ids=mesh_id)
def test_logs_weights_and_a_resumed_run_equal_the_stock_trainers(ranks, two_ranks, run, shape, lora, named, tmp_path):
    logged, weights = _stock(run, lora, named)
    (ranks if shape in (BOTH, PP_DP) else two_ranks).run(_ours, shape, run, lora, named, tmp_path, logged, weights)
    saved = load_file(tmp_path / "final" / ("adapter_model.safetensors" if lora else "model.safetensors"))
    expected = {key.replace(".default", ""): value for key, value in weights.items() if not lora or "lora_" in key}
    assert saved.keys() == expected.keys()
    for key, value in saved.items():
        assert_close(value, torch.from_numpy(expected[key]), key, 1e-4)


@pytest.mark.wide
@pytest.mark.parametrize(("lora", "backend"), [(True, "eager"), (False, "inductor")])
def test_parallelized_model_takes_trls_adapters_and_forward(two_ranks, lora, backend, named, tmp_path):
    two_ranks.run(_ours, TP2, "sft", lora, named, tmp_path, *_stock("sft", lora, named), True, backend)


class _Watch(transformers.TrainerCallback):
    def __init__(self):
        self.graphs = []

    def on_step_end(self, *args, **kwargs):
        self.graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def _sampled(mesh, named, folder, lora):
    """GRPO samples with its default checkpointing. It must compile in its first step only."""
    adapt = functools.partial(tpcompile.hf.adapt, mesh=mesh, backend="eager", strict=True)
    given = {"rollout_func": None} | ({"peft_config": _adapters()} if lora else {})
    with as_under_torchrun():
        trainer = _trainer("grpo", named, folder, ROWS, adapt, given, max_completion_length=4, max_steps=3)
        trainer.add_callback(watch := _Watch())
        trainer.train()
        assert trainer.args.gradient_checkpointing and len(set(watch.graphs)) == 1, watch.graphs
        trainer.args.max_steps = 1
        gathered = {size for kind, size in parity.measure(trainer.train).collectives if kind == "all_gather"}
    assert gathered and not gathered & {each.piece.numel() for each in trainer.model.parameters() if each.ndim == 2}
    return _logged(trainer)


@pytest.mark.wide
@pytest.mark.parametrize("lora", [False, True])
def test_grpo_peers_sample_alike_and_gather_no_weight(two_ranks, named, tmp_path, lora):
    logged, of_peer = two_ranks.run(_sampled, TP2, named, tmp_path, lora)
    assert logged == of_peer and logged[0]["grad_norm"] > 0


def _ragged(run, named, folder, rows, adapt=lambda cls: cls):
    data = {"train_dataset": words.dataset(RUNS[run][1], 48, longest=40)}
    trainer = _trainer(run, named, folder, rows, adapt, data, max_steps=2, eval_strategy="no")
    trainer.train()
    return trainer


def _skips(mesh, run, named, folder, logged):
    chosen, choose = [], skipping.choose

    def noted(*args):
        chosen.append((torch.is_grad_enabled(), tokens := choose(*args)))
        return tokens

    with as_under_torchrun(), mock.patch.object(skipping, "choose", noted):
        trainer = _ragged(run, named, folder, ROWS, functools.partial(tpcompile.hf.adapt, mesh=mesh, backend="eager"))
    for ours, theirs in zip(_logged(trainer), logged, strict=True):
        assert ours == pytest.approx(theirs, rel=2e-4, abs=2e-6), (ours, theirs)
    assert {has_gradients for has_gradients, tokens in chosen if tokens.inputs} == {True, run == "completions"}


@pytest.mark.slow
@pytest.mark.parametrize("run", wide(["dpo", "grpo", "completions"], but=["dpo"]))
def test_padding_and_repeated_prompts_are_skipped_also_in_the_reference_pass(two_ranks, run, named, tmp_path):
    two_ranks.run(
        _skips, DP2, run, named, tmp_path / "ours", _logged(_ragged(run, named, tmp_path / "stock", 2 * ROWS))
    )
