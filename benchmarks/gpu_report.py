"""Learn as much as possible from a machine with GPUs in ten minutes, with no network: `make gpu-report`.

It compares a few features with the dense model, runs the demo, and races and profiles some workloads. With several GPUs
the races are of dp, tp, cp and experts over them. The report is one Markdown file, which grows as the jobs print.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

_NEEDED = ("torch", "transformers", "peft", "psutil", "pytest", "hypothesis")
if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
    sys.exit(f'This Python lacks {", ".join(missing)}. Run `pip install ".[dev]"`, or give make another PYTHON.')

import huggingface_hub
import measuring
import psutil
import torch
from workloads import SUITES, WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
_COMPARED = "test_feature_trains_like_dense[sequence_parallel] test_feature_trains_like_dense[lora_over_dp]"
_COMPARED += " test_feature_trains_like_dense[expert_parallel] test_mixed_precision"
_WORKLOADS = ["llama-8b-dp-rank", "llama-8b-lora-dp-rank", "chat-1b"]
#: Of a job's error stream, the report keeps this many last lines, if the job fails.
_ERROR_LINES = 150
_SECONDS_TO_DIE = 10


@dataclass
class Job:
    title: str
    arguments: list[str]
    #: Whether it prints Markdown. Anything else is set as code.
    is_markdown: bool = False
    environment: dict[str, str] = field(default_factory=dict)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"of {', '.join(SUITES['cuda'] | SUITES['node'])} (default: chosen by the GPUs)")
    add("--output", type=Path, default=Path("gpu-report.md"), help="a new file (default: gpu-report.md)")
    add("--minutes", type=float, default=10, help="jobs are ended, or left out, so that it takes no longer")
    add("--only", choices=["comparisons", "demo", "races"], action="append", help="may be given several times")
    add("--smoke", action="store_true", help="tiny sizes and no Inductor, to check that everything runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(SUITES["cuda"] | SUITES["node"]):
        parser.error(f"there is no workload {min(unknown)} for GPUs")
    if not 0 < arguments.minutes < float("inf"):
        parser.error("--minutes must be a positive number")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU. `make gpu-report-on-mock` rehearses the report without one")
    return arguments


def _demos(smoke: bool) -> list[Job]:
    """Fine-tune SmolLM2 at 1.7B, from random weights if it has not been downloaded, and then also the one that has."""
    names = ["HuggingFaceTB/SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-135M"]
    large, small = (isinstance(huggingface_hub.try_to_load_from_cache(n, "model.safetensors"), str) for n in names)
    models = ["tiny"] if smoke else names[:1] if large else ["untrained-1.7b"] + names[1:] * small
    flags = ["--backend=eager", "--steps=2"] if smoke else ["--tokens=1024", "--steps=20"]
    return [Job(f"The demo, with {name}", ["examples/finetune.py", f"--model={name}", *flags]) for name in models]


def jobs(arguments: argparse.Namespace) -> list[Job]:
    """Return the jobs. With several GPUs the races come first, since no other machine can tell us as much."""
    ranks = min(8, 1 << torch.cuda.device_count().bit_length() - 1)
    tests = ["-m", "pytest", "-q", "--tb=short", *(f"tests/test_inductor.py::{name}" for name in _COMPARED.split())]
    comparisons = [Job("Comparisons with the dense model", tests, environment={"TPCOMPILE_TEST_DEVICE": "cuda"})]
    races = []
    # Expert parallelism reads its counts of tokens, and those of the mock are garbage.
    node = [name for name, each in SUITES["node"].items() if not (each.has_experts and measuring.is_mock("cuda"))]
    for name in arguments.workloads or (node if ranks > 1 else _WORKLOADS):
        flags = [f"--ranks={ranks}"] * WORKLOADS[name].scales + ["--smoke"] * arguments.smoke
        races.append(
            Job(f"The race on {name}", ["benchmarks/race.py", name, "--repeats=5", "--profile=12", *flags], True)
        )
    kinds = {
        "comparisons": comparisons * (not measuring.is_mock("cuda")),
        "demo": _demos(arguments.smoke),
        "races": races,
    }
    order = ["races", "comparisons", "demo"] if ranks > 1 else kinds
    return [job for kind in order if kind in (arguments.only or kinds) for job in kinds[kind]]


def machine() -> str:
    gpu = torch.cuda.get_device_properties(0)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _NEEDED[:3])
    lines = [
        f"{torch.cuda.device_count()} × {gpu.name} with {gpu.total_memory / 2**30:.0f} GiB; {os.cpu_count()} cores.",
        f"Python {platform.python_version()}, {versions}, CUDA {torch.version.cuda}.",
    ]
    if measuring.is_mock("cuda"):
        lines.append(
            "**This is the mock GPU.** Its values are garbage and its kernels take no time. Nothing is compared."
        )
    return "\n".join(lines)


def _end(process: psutil.Popen) -> None:
    """Kill a job with its ranks, each of which torchrun has put into a session of its own.

    It waits for them, because a rank holds its GPU's memory until it is gone, and the next job needs that.
    """
    members = []
    with contextlib.suppress(psutil.NoSuchProcess):
        members = [*process.children(recursive=True), process]
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(members, timeout=_SECONDS_TO_DIE)


def run(job: Job, seconds: float, report: TextIO) -> bool:
    """Run a job with its output going straight into the report. Returns whether it succeeded."""
    fence, began = "" if job.is_markdown else "```\n", time.monotonic()
    print(f"\n## {job.title}\n\n`python {shlex.join(job.arguments)}`\n\n{fence}", end="", file=report, flush=True)
    settings = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        environment = os.environ | settings | job.environment
        process = psutil.Popen(
            [sys.executable, *job.arguments], cwd=ROOT, env=environment, stdout=report, stderr=errors
        )
        try:
            status = process.wait(seconds)
            outcome = f"FAILED with status {status}" if status else "Done"
        except psutil.TimeoutExpired:
            outcome = "ENDED, out of time,"
        finally:
            _end(process)
        print(f"{fence}\n{outcome} after {time.monotonic() - began:.0f} s.", file=report, flush=True)
        errors.seek(0)
        if outcome != "Done":
            print(f"\n```\n{''.join(errors.readlines()[-_ERROR_LINES:])}\n```", file=report, flush=True)
    print(f"{job.title}: {outcome.rstrip(',')}", flush=True)
    return outcome == "Done"


def main() -> None:
    arguments = parse_arguments()
    deadline = psutil.Process().create_time() + 60 * arguments.minutes - 5
    try:
        arguments.output.touch(exist_ok=False)
    except OSError as error:
        sys.exit(f"Cannot start a new report: {error}. Move that file, or name another with --output.")
    waiting, succeeded = jobs(arguments), []
    with arguments.output.open("a", encoding="utf-8") as report:
        print(f"# tpcompile on a GPU\n\n{machine()}", file=report, flush=True)
        for at, job in enumerate(waiting):
            # Twice an equal share of what is left, so that one job that hangs does not cost all the others.
            seconds = (deadline - time.time()) * min(1, 2 / (len(waiting) - at))
            if seconds < 1:
                print(f"\n## {job.title}\n\nLEFT OUT: no time was left.", file=report, flush=True)
            succeeded.append(seconds >= 1 and run(job, seconds, report))
    print(f"{sum(succeeded)} of {len(succeeded)} jobs succeeded. The report is {arguments.output}.")
    sys.exit(not all(succeeded))


if __name__ == "__main__":
    main()
