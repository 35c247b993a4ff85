"""The count of a step's kernels, and the report for a machine with GPUs."""

import re
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch
import torch.nn.functional as F
from commands import ROOT, run
from rehearsal import as_first_rank

sys.path.insert(0, str(ROOT / "benchmarks"))
import counting
import gpu_report
import mock_race
from systems import Trainee
from workloads import WORKLOADS


def _half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda")


def _seconds(work):
    work()
    with (clock := counting.Clock()).running():
        work()
    return clock.milliseconds.total() / 1000 - counting.LAUNCH * clock.calls.total()


def test_each_kind_of_kernel_takes_its_arithmetic_or_its_bytes():
    x, heads, stack = _half(4096, 4096), _half(1, 8, 4096, 128), _half(4, 4096, 4096)
    offsets, fused = torch.empty(4, dtype=torch.int32, device="cuda"), torch.compile(lambda: (x.sin() + x).cos())
    product, scores = 2 * 4096**3 / counting.PRODUCTS[2], 4 * heads.numel() * 4096 / counting.ATTENTION
    assert _seconds(lambda: x @ x) == pytest.approx(product)
    assert _seconds(lambda: F.grouped_mm(x, stack, offs=offsets)) == pytest.approx(product)
    assert _seconds(lambda: F.scaled_dot_product_attention(*[heads] * 3)) == pytest.approx(scores)
    assert _seconds(lambda: F.scaled_dot_product_attention(*[heads] * 3, is_causal=True)) == pytest.approx(scores / 2)
    assert _seconds(lambda: x + x[0]) == pytest.approx((2 * x.nbytes + x[0].nbytes) / counting.MEMORY)
    assert _seconds(fused) == pytest.approx(2 * x.nbytes / counting.MEMORY)


def test_flex_attention_takes_the_tiles_that_its_mask_shows():
    causal = torch.ones(1, 512, 512, dtype=torch.bool).tril()
    assert counting.share_of_tiles(causal) == 10 / 16
    assert counting.share_of_tiles(causal & torch.block_diag(*[torch.ones(256, 256)] * 2).bool()) == 6 / 16


def test_a_product_that_the_count_misses_is_an_error():
    with pytest.raises(RuntimeError, match="launched 1 products, but 0 were counted"):
        counting.Clock().require_products(1)


def _counted(name, system):
    """Of one narrow block, with a small vocabulary."""
    workload = WORKLOADS[name].with_layers(1)
    narrow = {"vocab_size": 2048, "hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8}
    step = Trainee(system, replace(workload, config=workload.config | narrow), "cuda", "inductor")
    first, again = (mock_race.counted(step)[0].milliseconds for _ in range(2))
    assert first == again
    return first, counting.by_kind(first)


def test_4_bit_products_count_alike_for_us_and_the_peer():
    with as_first_rank(8):
        (_, theirs), (_, ours) = (_counted("llama-8b-qlora-dp-rank", each) for each in ("fsdp2", "ours-dp"))
    assert ours["products"] == pytest.approx(theirs["products"], rel=0.02)
    assert ours["4-bit"] == pytest.approx(theirs["4-bit"], rel=0.02) and ours["4-bit"] > 0


@pytest.mark.wide
def test_packed_peer_takes_half_the_products_and_runs_flex_attention():
    with as_first_rank(1):
        (_, padded), (kernels, packed) = (_counted("chat-1b", f"dense+compile{flag}") for flag in ("", "+packed"))
    assert 0.5 < packed["products"] / padded["products"] < 0.6
    assert 0 < kernels["attention", "flex_attention"] < kernels["attention", "flex_attention_backward"]


def test_report_runs_the_demo_and_a_race_on_two_gpus_and_overwrites_nothing(tmp_path):
    report = tmp_path / "my report.md"
    command = ["benchmarks/gpu_report.py", "llama-8b-dp", "--smoke", "--output", report]
    result, text = run(*command, MOCK_GPU_COUNT="2"), report.read_text(encoding="utf-8")
    assert result.returncode == 0, text
    assert re.search(r"2 × Mock GPU.*garbage.*--ranks=2.*\| fsdp2\+compile \|.*\| ours-dp \|.*step +2 ", text, re.S)
    assert "Cannot start a new report" in run(*command).stderr and report.read_text(encoding="utf-8") == text


@pytest.mark.wide
def test_report_has_a_race_for_each_axis_on_several_gpus(tmp_path):
    result = run("benchmarks/gpu_report.py", "--smoke", "--only=races", "--output", tmp_path / "a", MOCK_GPU_COUNT="2")
    text = (tmp_path / "a").read_text(encoding="utf-8")
    assert result.returncode == 0, text
    assert set(re.findall(r"\| (ours-\w+)", text)) == {
        "ours-dp",
        "ours-tp",
        "ours-cp",
    }  # test_benchmarks.py races experts


STUCK = """
import subprocess, sys, time
print("rank", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True).pid)
time.sleep(60)
"""


def test_job_that_runs_out_of_time_is_ended_with_its_ranks_and_keeps_what_it_printed(tmp_path):
    began = time.monotonic()
    with (tmp_path / "report").open("a") as report:
        assert not gpu_report.run(gpu_report.Job("Stuck", ["-c", STUCK]), 3, report)
    text = (tmp_path / "report").read_text()
    rank = int(re.search(r"^rank (\d+)", text, re.M)[1])
    assert "out of time" in text and time.monotonic() - began < 30
    assert not psutil.pid_exists(rank) or psutil.Process(rank).status() == psutil.STATUS_ZOMBIE
