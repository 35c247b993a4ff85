"""`tpcompile run` on scripts that never name us, against the same scripts in one process."""

import functools
import json
import re
import shutil

import parity
import pytest
import torch
import words
import zoo
from click.testing import CliRunner
from commands import TORCHRUN, run
from ranks import wide
from safetensors.torch import load_file

from tpcompile import cli

SCRIPT, RUN = "tests/launcher/unchanged.py", ["-m", "tpcompile", "run", "--backend", "eager"]
python = functools.partial(run, PYTHONPATH="tests:.")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    for part in parity.randomized(zoo.build("llama", layers=1)), words.tokenizer():
        part.save_pretrained(folder := tmp_path_factory.getbasetemp() / "launched")
    return folder


def _succeeded(result):
    assert result.returncode == 0 and "reads all its weights" not in result.stderr, result.stderr[-4000:]
    return result


def _weights(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


@functools.cache
def _alone(job, base):
    _succeeded(python(SCRIPT, job, base, out := base.parent / f"alone-{job}", 4))
    return _weights(out)


def _assert_same(ours, theirs, base):
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        parity.assert_close(ours[key], expected, key, 1e-4)
    start = _weights(base)
    assert any(key not in start or not torch.equal(start[key], value) for key, value in theirs.items()), "no training"


JOBS = ["sft", "dpo", "reward", "qlora", "accelerator", "lightning", "fabric"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", wide([f"{job}-{axis}" for job in JOBS for axis in ("tp", "dp")], but=["sft-tp", "dpo-dp"])
)
def test_script_lands_on_its_own_weights(base, tmp_path, case):
    job, axis = case.split("-")
    flags = [f"--{axis}", 2, "--no-strict" if job == "qlora" else "--strict"]  # its rows are not whole 4-bit blocks
    result = _succeeded(python(*RUN, *flags, SCRIPT, job, base, tmp_path, 4 if axis == "tp" else 2))
    _assert_same(_weights(tmp_path), _alone(job, base), base)
    assert len(re.findall(f"running with .*{axis}=2", result.stderr)) == 1
    assert case == "qlora-tp" or "FallbackWarning" not in result.stderr
    if job in JOBS[:4]:
        assert "the global batch is 8 rows" in result.stderr and "stats/tokens_per_second" in result.stdout
    if job == "lightning":
        assert "stats/tokens_per_second" in (tmp_path / "logs/version_0/metrics.csv").read_text()


@pytest.mark.wide
@pytest.mark.parametrize("job", ["accelerator", "sft"])
def test_stages_of_one_data_rank_get_the_same_batches(base, tmp_path, job):
    result = _succeeded(python(*RUN, "--pp", 2, "--ranks", 4, "--micro-batches", 2, SCRIPT, job, base, tmp_path, 2))
    _assert_same(_weights(tmp_path), _alone(job, base), base)
    assert re.search("running with pp=2, dp=2, .*micro_batches=2", result.stderr) and "2 data ranks" in result.stderr


@pytest.mark.slow
def test_joins_torchrun_and_chooses_also_if_one_rank_asks_first(base, tmp_path):
    result = _succeeded(python(*TORCHRUN, "-m", "--", *RUN[1:], SCRIPT, "accelerator", base, tmp_path, 0))
    assert "as estimated for micro-batches of" in result.stderr and "the global batch is 4 rows" in result.stderr
    _assert_same(_weights(tmp_path), _alone("accelerator", base), base)


@pytest.mark.wide
def test_chooses_for_a_model_that_the_trainer_loads_by_name(base, tmp_path):
    result = _succeeded(python(*RUN, "--ranks", 2, SCRIPT, "reward", base, tmp_path, 2))
    assert "as estimated for micro-batches of 2 × 1024 tokens" in result.stderr


@pytest.mark.wide
@pytest.mark.parametrize(("command", "columns"), [("sft", ["text"]), ("dpo", ["prompt", "chosen", "rejected"])])
def test_trls_command_with_a_yaml_file(base, tmp_path, command, columns):
    words.dataset(columns, 16).to_json(tmp_path / "data/train.jsonl")
    fields = {"model_name_or_path": str(base), "dataset_name": str(tmp_path / "data"), "max_steps": 2, "bf16": False}
    fields |= {"learning_rate": 0.01, "adam_epsilon": 0.001, "per_device_train_batch_size": 4, "save_strategy": "no"}
    (config := tmp_path / "job.yaml").write_text("\n".join(f"{key}: {json.dumps(x)}" for key, x in fields.items()))
    _succeeded(python("-m", f"trl.scripts.{command}", "--config", config, "--output_dir", tmp_path / "alone"))
    _succeeded(python(*RUN, "--tp", 2, "trl", command, "--config", config, "--output_dir", tmp_path / "ours"))
    _assert_same(_weights(tmp_path / "ours"), _weights(tmp_path / "alone"), base)


@pytest.mark.wide
def test_a_rank_that_loads_a_policy_and_its_reference_holds_about_its_shares(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}
    for part in words.tokenizer(), (model := zoo.build("llama", layers=24, **sizes)):
        part.save_pretrained(tmp_path / "base")
    shares = 2 * 4 * model.num_parameters() / 4
    result = _succeeded(python(*RUN, "--dp", 4, SCRIPT, "loading", tmp_path / "base", tmp_path / "out", 1))
    rises = list(map(int, re.findall(r"rise (\d+)", result.stdout)))
    print(f"rises of {[rise >> 20 for rise in rises]} MB, for shares of {shares / 2**20:.0f} MB")
    assert len(rises) == 4 and all(shares < rise < 1.3 * shares for rise in rises)
    shutil.rmtree(tmp_path / "base")


@pytest.mark.wide
def test_an_accelerator_takes_a_loader_without_a_length():
    result = _succeeded(python(*RUN, "--dp", 2, SCRIPT, "stream", "", "", 2))
    assert result.stdout.count("batches: 2") == 2 and "the global batch is 4 rows" in result.stderr


REFUSED = {
    "own_loop": "trains in a loop of its own",
    "from_scratch": "trains in a loop of its own",
    "ddp": "trains in a loop of its own",
    "batch_finder": "auto_find_batch_size cannot be used",
}


@pytest.mark.parametrize("job", wide(REFUSED, but=["own_loop"]))
def test_refuses_before_any_weight_is_read(base, tmp_path, job):
    result = python(*RUN, SCRIPT, job, shutil.copytree(base, tmp_path / "base"), tmp_path / "out", 4)
    assert result.returncode and REFUSED[job] in result.stderr.splitlines()[-1], result.stderr


@pytest.mark.wide
def test_exit_status_and_arguments_are_the_scripts(tmp_path):
    (script := tmp_path / "my script.py").write_text("import sys; print(sys.argv[1:], flush=True); sys.exit(3)")
    result = python(*RUN, "--dp", 2, script, "--dp", "-m", "a b", "--help")
    assert result.returncode == 3 and "['--dp', '-m', 'a b', '--help']" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "There is no file absent.py"),
        (["-m", "absent.module"], "There is no module absent.module"),
        (["trl", "sfft"], "There is no module trl.scripts.sfft"),
        (["--tp", "2", "--ranks", "3", SCRIPT], "tp=2 does not fit 3 ranks"),
        (["--tp", "2", "--dp", "2", "--ranks", "8", SCRIPT], "does not fit 8 ranks"),
        (["--tp", "0", SCRIPT], "--tp must be a positive integer"),
    ],
)
def test_mistakes_show_before_any_rank_starts(monkeypatch, arguments, message):
    monkeypatch.syspath_prepend("tests")  # so that it is restored
    result = CliRunner().invoke(cli.main, ["run", *arguments])
    assert result.exit_code == 1 and message in result.output


@pytest.mark.wide
def test_colocated_engines_get_the_trained_weights(base, tmp_path):
    _succeeded(python(*RUN, "--tp", 2, "--strict", SCRIPT, "grpo", base, tmp_path, 4))
    for rank in range(2):
        _assert_same(load_file(tmp_path / f"engine-{rank}"), _weights(tmp_path), base)
