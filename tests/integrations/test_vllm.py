"""TRL's `use_vllm` on a mesh, with a stand-in for vLLM, against the stock trainer in one process.

Our run samples. The stock trainer's engine is then made to give the same completions, and scores them itself.
"""

import contextlib
import functools
import math
import warnings
from collections import defaultdict
from dataclasses import dataclass, field

import parity
import peft
import pytest
import stand_in_vllm
import torch
import transformers
import words
import zoo
from commands import as_under_torchrun
from parity import BOTH, CP_TP, DP_CP, ONE, PP_DP, TP3, assert_close
from ranks import Ranks, names_of, wide
from safetensors.torch import load_file

import tpcompile

pytestmark = pytest.mark.slow
ROWS, GROUP, STEPS = 4, 4, 2
OPTIONS = {
    "max_steps": STEPS, "gradient_accumulation_steps": 2, "logging_steps": 1, "save_strategy": "no", "use_cpu": True,
    "eval_strategy": "steps", "eval_steps": STEPS, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "bf16": False,
    "disable_tqdm": True, "num_generations": GROUP, "max_completion_length": 4, "temperature": 0.9, "use_vllm": True,
    "gradient_checkpointing": False,
}  # fmt: skip


@dataclass
class Run:
    trainer: str
    shape: tuple
    mode: str
    #: It decides how TRL sends the weights.
    version: str = "0.35.0"
    model: str = "llama"
    lora: bool = False
    takes_adapters: bool = False
    config: dict = field(default_factory=dict)


RUNS = {
    "grpo-colocated": Run("GRPO", BOTH, "colocate", lora=True, config={"vllm_enable_sleep_mode": True, "beta": 0.1}),
    "grpo-server": Run("GRPO", BOTH, "server", model="llama-tied", config={"gradient_checkpointing": True}),
    # A group spans the dp ranks. With accumulation, the logged entropy of uneven completions depends on their shuffle.
    "rloo-one-engine": Run(
        "RLOO", BOTH, "colocate", "0.36.0", config={"vllm_tensor_parallel_size": 4, "gradient_accumulation_steps": 1}
    ),
    "rloo-adapter-server": Run("RLOO", DP_CP, "server", lora=True, takes_adapters=True, config={"beta": 0.0}),
    "grpo-older-server": Run("GRPO", CP_TP, "server", "0.32.0", lora=True),
    "grpo-two-engines": Run("GRPO", CP_TP, "colocate", config={"vllm_tensor_parallel_size": 2}),
    "grpo-experts": Run("GRPO", DP_CP, "colocate", model="mixtral", config={"router_aux_loss_coef": 0.0}),
    "grpo-top-k": Run("GRPO", BOTH, "colocate", config={"top_k": 20}),
    "rloo-uneven-shares": Run("RLOO", TP3, "colocate", config={"beta": 0.0}),
    "grpo-stages": Run("GRPO", PP_DP, "colocate", config={"vllm_tensor_parallel_size": 2}),
    "grpo-stages-server": Run("GRPO", PP_DP, "server", lora=True),
}


@pytest.fixture(scope="module")
def pool():
    """Gives processes in which TRL has found the stand-in, by their number."""
    started = {}
    yield lambda size: started.setdefault(size, Ranks(size))
    for each in started.values():
        each.stop()


def _saved(name, folder, **sizes):
    torch.manual_seed(0)
    parity.randomized(zoo.build(name, layers=1, eos_token_id=1, **sizes)).save_pretrained(folder)
    return str(folder)


def _trainer(run, base, folder, data_ranks, server, adapt=lambda cls: cls, **options):
    stand_in_vllm.install(run.version)
    import trl

    def reward(prompts, completion_ids, **_):
        trainer.rollouts.append(list(zip(prompts, completion_ids, strict=True)))
        return [float(sum(ids) % 7) for ids in completion_ids]

    sizes = {"per_device_train_batch_size": ROWS // data_ranks, "per_device_eval_batch_size": ROWS // data_ranks}
    config = OPTIONS | sizes | server | run.config | {"vllm_mode": run.mode} | options
    arguments = getattr(trl, f"{run.trainer}Config")(str(folder), **config)
    data = {"train_dataset": words.dataset(["prompt"], 16), "eval_dataset": words.dataset(["prompt"], 2, seed=1)}
    lora = peft.LoraConfig(r=2, target_modules=run.lora if isinstance(run.lora, list) else "all-linear")
    torch.manual_seed(0)  # for the adapters
    trainer = adapt(getattr(trl, f"{run.trainer}Trainer"))(
        base, reward, arguments, processing_class=words.tokenizer(), peft_config=lora if run.lora else None, **data
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.rollouts = []
    return trainer


def _adapt(mesh):
    return functools.partial(tpcompile.hf.adapt, mesh=mesh, backend="eager")


def _outcome(trainer):
    left_out = "stats/", "time", "per_second", "flos"
    lines = trainer.state.log_history
    logged = [{key: value for key, value in line.items() if not any(x in key for x in left_out)} for line in lines]
    llm = getattr(trainer.vllm_generation, "llm", None)
    return {
        "logged": logged,
        "rollouts": trainer.rollouts,
        "loads": llm and list(llm.loads),
        "made": llm and llm.completed,
    }


def _ours(mesh, run, base, folder, server):
    data_ranks = mesh.size() // parity.peers(mesh)
    with as_under_torchrun(), warnings.catch_warnings():
        if "top_k" in run.config:  # TRL scores the candidates on the whole head
            warnings.simplefilter("ignore", tpcompile.FallbackWarning)
        trainer = _trainer(run, base, folder, data_ranks, server, _adapt(mesh))
        trainer.train()
        outcome = _outcome(trainer)
        tpcompile.export(folder / "trained", trainer.model, merge_lora=run.lora)
        # In a loop of tool calls, data ranks have any number of prompts: here none, or fewer than they have peers.
        prompts = [[5, 6]] if trainer.accelerator.process_index == data_ranks - 1 else []
        asked, outcome["last"], *_ = trainer.vllm_generation.generate(prompts=prompts, images=None, num_generations=1)
    assert asked == prompts and len(outcome["last"]) == len(prompts)
    return outcome


def _stock(mesh, run, base, folder, server, script):
    with as_under_torchrun():
        trainer = _trainer(run, base, folder, 1, server)
        if run.mode == "colocate":
            trainer.vllm_generation.llm.script = script
        trainer.train()
    return _outcome(trainer)


def _serving(run, base):
    return (
        stand_in_vllm.serving(base, run.takes_adapters) if run.mode == "server" else contextlib.nullcontext((None, {}))
    )


def _script(of_data_ranks):
    """Return each prompt's completions in turn."""
    script, tokenizer = defaultdict(list), words.tokenizer()
    for rollout in zip(*(outcome["rollouts"] for outcome in of_data_ranks), strict=True):
        for prompt, completion in (row for rows in rollout for row in rows):
            script[tuple(tokenizer(prompt)["input_ids"])].append(completion)
    return script


def _assert_same_weights(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        assert_close(torch.as_tensor(ours[name]), torch.as_tensor(values), name, tolerance)


@pytest.mark.parametrize("name", wide(RUNS, but=["grpo-colocated", "grpo-server"]))
def test_engine_has_the_trained_weights_and_the_steps_are_the_stock_trainers(pool, tmp_path, name):
    run = RUNS[name]
    base, size = _saved(run.model, tmp_path / "base"), math.prod(run.shape)
    sizes = dict(zip(names_of(run.shape), run.shape, strict=True))
    peers, stage = sizes.get("cp", 1) * sizes["tp"], size // sizes.get("pp", 1)
    with _serving(run, base) as (engine, server):
        outcomes = pool(size).run(_ours, run.shape, run, base, tmp_path, server)
    for rank, outcome in enumerate(outcomes):
        assert all(outcome[key] == outcomes[rank % stage - rank % peers][key] for key in ("rollouts", "last"))
    script = _script(outcomes[:stage:peers])
    for group in script.values():  # engines that shared an RNG state would repeat each other
        continued = [tuple(ids) for ids in group if len(ids) > 1]  # two may end at once by chance
        assert len(group) == GROUP and len(set(continued)) == len(continued), group
    if run.mode == "colocate":  # no two engines complete the same row
        made = sum(outcome["made"] for outcome in outcomes)
        assert made == GROUP * len(script) * run.config.get("vllm_tensor_parallel_size", 1)

    alone = Run(**vars(run) | {"config": run.config | {"vllm_tensor_parallel_size": 1}})
    with _serving(run, base) as (stock_engine, server):
        if stock_engine:
            stock_engine.script = script
        [stock] = pool(1).run(_stock, ONE, alone, base, tmp_path / "stock", server, script)
    for ours, theirs in zip(outcomes[0]["logged"], stock["logged"], strict=True):
        assert ours == pytest.approx(theirs, rel=2e-4, abs=2e-6), (ours, theirs)
    assert all(line["grad_norm"] > 0 for line in stock["logged"][:STEPS])

    expected, trained = stock["loads"] or stock_engine.loads, load_file(tmp_path / "trained" / "model.safetensors")
    for loads in [engine.loads] if engine else [outcome["loads"] for outcome in outcomes]:
        assert len(loads) > STEPS
        for ours, theirs in zip(loads, expected, strict=True):
            _assert_same_weights(ours, theirs, 1e-4)
        _assert_same_weights(loads[-1], trained, 0)


def _in_4_bits(mesh, base, folder):
    loading = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    run = Run("GRPO", BOTH, "colocate", lora=True, config={"model_init_kwargs": loading, "eval_strategy": "no"})
    with as_under_torchrun():
        (trainer := _trainer(run, base, folder, 2, {}, _adapt(mesh))).train()
        trainer.vllm_generation.sync_weights()
    tpcompile.export(folder / "trained", trainer.model, merge_lora=True)
    assert any(each.dtype == torch.uint8 for each in trainer.model.parameters())
    first, *_, last = trainer.vllm_generation.llm.loads
    _assert_same_weights(last, load_file(folder / "trained" / "model.safetensors"), 0)
    assert all((first[name] != last[name]).any() for name in last if "_proj" in name)


@pytest.mark.wide
def test_engine_gets_a_4_bit_base_dequantized_and_merged(pool, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = _saved("llama", tmp_path / "base", hidden_size=128, intermediate_size=128)
    pool(4).run(_in_4_bits, BOTH, base, tmp_path)


def _resumed(mesh, run, base, folder):
    with as_under_torchrun():
        rollouts = []
        for seed, checkpoint in ((0, None), (0, str(folder / "checkpoint-1")), (1, None)):
            options = {"save_strategy": "steps", "save_steps": 1, "seed": seed, "shuffle_dataset": False}
            (trainer := _trainer(run, base, folder, 2, {}, _adapt(mesh), **options)).train(checkpoint)
            rollouts.append(trainer.rollouts)
    whole, resumed, reseeded = rollouts
    assert resumed == whole[1:] and reseeded[0] != whole[0]


@pytest.mark.wide
def test_colocated_samples_follow_the_seed_and_resume(pool, tmp_path):
    pool(4).run(_resumed, BOTH, Run("GRPO", BOTH, "colocate"), _saved("llama", tmp_path / "base"), tmp_path)


def _refused(mesh, base, folder):
    with as_under_torchrun():
        with pytest.raises(ValueError, match="ties its head"):
            _trainer(Run("GRPO", ONE, "colocate", lora=["embed_tokens"]), base, folder, 1, {}, _adapt(mesh))
        import trl

        arguments = trl.DistillationConfig(str(folder), use_vllm=True, vllm_mode="colocate", use_cpu=True, bf16=False)
        data = {"train_dataset": words.dataset(["prompt"], 4), "processing_class": words.tokenizer()}
        with pytest.raises(ValueError, match="GRPOTrainer and RLOOTrainer, but not in DistillationTrainer"):
            _adapt(mesh)(trl.DistillationTrainer)(model=base, teacher_model=base, args=arguments, **data)


def test_adapters_on_a_tied_head_and_other_trainers_are_refused(pool, tmp_path):
    pool(1).run(_refused, ONE, _saved("llama-tied", tmp_path / "base"), tmp_path)
