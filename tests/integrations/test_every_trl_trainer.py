"""Each trainer that TRL ships takes the step of one process under `adapt`, or is refused by name."""

import functools
import importlib
import inspect
import pkgutil
import tempfile
import warnings
from unittest import mock

import parity
import pytest
import torch
import transformers
import words
import zoo
from commands import as_under_torchrun
from parity import BOTH, DP2, TP2, mesh_id

import tpcompile

ROWS = 4
OPTIONS = {
    "max_steps": 2, "gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0,
    "save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True, "gradient_checkpointing": False,
}  # fmt: skip
SAMPLED = {"num_generations": 2, "max_completion_length": 3}
PAIRS = ["prompt", "chosen", "rejected"]


def _model(seed=0, **sizes):
    torch.manual_seed(seed)
    return parity.randomized(zoo.build("llama", layers=1, **sizes), seed)


def _scorer():
    config = _model().config
    config.num_labels, config.pad_token_id = 1, 0
    return parity.randomized(transformers.LlamaForSequenceClassification(config))


def _reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def _chat(row):
    return {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}]}


def _teacher_ids(row, at):
    """In some batches the ranks need different teachers, and in some different numbers of them."""
    return {"teacher_id": "abc"[at * at % 7 % 3]}


def _teachers():
    return {"teacher_model": {"a": _model(1), "b": _model(2), "c": _model(3, intermediate_size=20)}}


def _rewarded():
    return {"reward_funcs": _reward}


#: The trainer's module and name, the columns of its data, a change to each row, its config, and its own arguments.
RUNS = {
    "cpo": ("experimental.cpo", "CPO", PAIRS, None, {}, dict),
    "distillation": ("", "Distillation", ["prompt"], _teacher_ids, {"max_completion_length": 3}, _teachers),
    "gkd": (
        "experimental.gkd", "GKD", PAIRS[:2], lambda row, at: _chat(row), {"max_new_tokens": 3},
        lambda: {"teacher_model": _model(1)},
    ),
    "gmpo": ("experimental.gmpo", "GMPO", ["prompt"], None, SAMPLED, _rewarded),
    "kto": (
        "", "KTO", ["prompt", "completion"], lambda row, at: {"label": at % 3 == 0}, {},
        lambda: {"ref_model": _model(1)},
    ),
    "orpo": ("experimental.orpo", "ORPO", PAIRS, None, {}, dict),
    "reward": ("", "Reward", PAIRS, None, {}, lambda: {"model": _scorer()}),
    "rloo": ("", "RLOO", ["prompt"], None, SAMPLED | {"beta": 0.0}, _rewarded),
    "sdft": ("experimental.sdft", "SDFT", ["prompt", "privileged_context"], None, SAMPLED, dict),
    "sdpo": ("experimental.sdpo", "SDPO", ["prompt"], None, SAMPLED, _rewarded),
}  # fmt: skip


def _by_place_in_group(probabilities, num_samples):
    """Stands in for sampling, so that a row's completion does not depend on its rank. Some end early."""
    rows = torch.arange(len(probabilities))
    tokens = probabilities.topk(2).indices[rows, rows % 2][:, None]
    return tokens.where(tokens % 3 > 0, words.WORDS.index("end"))


def _trained(run, named, folder, rows, adapt=lambda cls: cls):
    path, name, columns, change, config, own = RUNS[run]
    with warnings.catch_warnings(action="ignore"):
        module = importlib.import_module(f"trl.{path}".rstrip("."))
    arguments = getattr(module, f"{name}Config")(str(folder), per_device_train_batch_size=rows, **OPTIONS | config)
    data, tokenizer = words.dataset(columns, 32), words.tokenizer()
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }} end{% endfor %}"
    data = data.map(change, with_indices=True, remove_columns=columns * (run == "gkd")) if change else data
    given = {"model": named, "train_dataset": data} | own()
    trainer = adapt(getattr(module, f"{name}Trainer"))(args=arguments, processing_class=tokenizer, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    before = {key: value.clone() for key, value in tpcompile.full_state_dict(trainer.model).items()}
    with mock.patch.object(torch, "multinomial", _by_place_in_group):
        trainer.train()
    return {key: (value - before[key]).numpy() for key, value in tpcompile.full_state_dict(trainer.model).items()}


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    _model().save_pretrained(folder := tmp_path_factory.mktemp("named"))
    return str(folder)


@functools.cache
def _stock(run, named):
    with tempfile.TemporaryDirectory() as folder:
        return _trained(run, named, folder, ROWS)


def _ours(mesh, run, named, folder, expected):
    adapt = functools.partial(tpcompile.hf.adapt, mesh=mesh, backend="eager")
    with as_under_torchrun(), warnings.catch_warnings(action="ignore", category=tpcompile.FallbackWarning):
        steps = _trained(run, named, folder, ROWS // mesh["dp"].size(), adapt)
    scale = max(abs(step).max() for step in expected.values())
    assert scale > 1e-4
    for key, step in expected.items():
        assert abs(steps[key] - step).max() < 1e-3 * scale, key


def _cases(*quick):
    cases = [(run, shape) for run in RUNS for shape in (DP2, TP2)] + [("distillation", BOTH)]
    return [case if case in quick else pytest.param(*case, marks=pytest.mark.wide) for case in cases]


@pytest.mark.slow
@pytest.mark.parametrize(("run", "shape"), _cases(("gkd", DP2), ("distillation", DP2)), ids=mesh_id)
def test_weights_move_as_in_one_process(ranks, two_ranks, run, shape, named, tmp_path):
    (ranks if shape == BOTH else two_ranks).run(_ours, shape, run, named, tmp_path, _stock(run, named))


@pytest.mark.slow
def test_every_other_trainer_is_refused_by_name():
    import trl

    tested = {f"{name}Trainer" for _, name, *_ in RUNS.values()} | {"SFTTrainer", "DPOTrainer", "GRPOTrainer"}
    with warnings.catch_warnings(action="ignore"):
        names = [each.name for each in pkgutil.walk_packages(trl.__path__, "trl.") if each.name.endswith("_trainer")]
        classes = {
            cls for name in names for _, cls in inspect.getmembers(importlib.import_module(name), inspect.isclass)
        }
    shipped = {cls for cls in classes if issubclass(cls, transformers.Trainer) and cls.__module__.startswith("trl.")}
    others = [cls for cls in shipped if cls.__name__ not in tested and not cls.__name__.startswith("_")]
    assert others and tested <= {cls.__name__ for cls in shipped}
    for cls in others:
        with pytest.raises(NotImplementedError, match=f"TRL's {cls.__name__} cannot be adapted"):
            tpcompile.hf.adapt(type("Own", (cls,), {}))
