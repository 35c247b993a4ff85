"""The examples run as their users start them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest

ROOT = Path(__file__).parent.parent
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


def run(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400, env=os.environ | environment)


def losses(result):
    assert result.returncode == 0, result.stderr
    assert "FallbackWarning" not in result.stderr
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+)  loss ([\d.]+)", result.stdout)}


def test_finetune_saves_resumes_on_another_mesh_and_exports(tmp_path):
    text = tmp_path / "my text.txt"
    text.write_bytes("\ufeffÀ la carte, two ranks share the work.\r\n".encode() * 40)
    common = ["examples/finetune.py", "--model", "tiny", "--backend", "eager", "--lora", "--text", text, "--lr", 0.01]
    first = run(*common, "--steps", 10, "--save", tmp_path / "checkpoint")
    second = run(
        *common,
        "--steps",
        15,
        "--tp",
        1,
        "--dp",
        1,
        "--resume",
        tmp_path / "checkpoint",
        "--export",
        tmp_path / "adapter",
    )
    seen = losses(first) | losses(second)
    assert list(seen) == [1, 5, 10, 11, 15] and seen[1] > seen[10] > seen[11] > seen[15]
    assert re.search(
        r"dp=1 × tp=2.*attention, column.*tokens/s.*peak memory per rank: [\d,]+ MB, [\d,]+ MB", first.stdout, re.S
    )
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").r == 16


def test_failed_download_points_to_the_tiny_model(tmp_path):
    result = run("examples/finetune.py", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert result.returncode == 1 and "--model tiny" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(("example", "fall"), [("plain_torch", 0.5), ("distill", 0.95)])
def test_example_learns(example, fall):
    first, *_, last = losses(run(*TORCHRUN, f"examples/{example}.py", "--backend", "eager")).values()
    assert last < fall * first
