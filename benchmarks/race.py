"""Race tpcompile against dense training, DTensor, transformers' plan, FSDP2 and 1F1B, on one AdamW training step.

    python benchmarks/race.py [WORKLOAD ...] [--systems A,B] [--chart FILE]

It starts its own ranks, on GPUs if there are any, and prints a Markdown table. It needs no network and no install.
systems.py says what the systems' names mean.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that the checkout's package needs no install
import lone_rank
import measuring
import torch
import torch.distributed as dist
from systems import Trainee, problem_with
from workloads import SUITES, WORKLOADS, Workload

COLUMNS = (
    "Workload | System | Median, s | Range, s | Ratio | Peak per rank, MiB | Collectives | Sent, MiB | First step, s"
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} (default: those made for the device)")
    add("--systems", type=lambda text: text.split(","), help="ratios refer to the first (default: the workload's)")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--ranks", type=int, help="default: the workload's")
    add("--repeats", type=int, default=9, help="timed steps of each system")
    add("--smoke", action="store_true", help="tiny sizes and no Inductor, to check that everything runs")
    add("--profile", type=int, default=0, metavar="N", help="also list the N costliest kernels and idle gaps")
    add("--chart", type=Path, help="also draw the results into this file")
    add("--results", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    if arguments.repeats < 1 or arguments.profile < 0 or (arguments.ranks is not None and arguments.ranks < 1):
        parser.error("--repeats and --ranks must be at least 1, and --profile at least 0")
    if arguments.chart and not arguments.chart.parent.is_dir():
        parser.error(f"there is no folder {arguments.chart.parent} for the chart")
    arguments.workloads = arguments.workloads or list(SUITES[arguments.device])
    for name in arguments.workloads:
        workload = workload_of(name, arguments)
        for problem in filter(None, (problem_with(system, workload) for system in workload.systems)):
            parser.error(f"{name}: {problem}")
    return arguments


def workload_of(name: str, arguments: argparse.Namespace) -> Workload:
    workload = WORKLOADS[name].on(arguments.ranks or WORKLOADS[name].ranks)
    return replace(workload.shrunk() if arguments.smoke else workload, systems=arguments.systems or workload.systems)


def start(workload: Workload, device: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if workload.fake:
        lone_rank.start(workload.ranks, device)
    else:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")


def started(name: str, workload: Workload, arguments: argparse.Namespace) -> tuple[Trainee, dict[str, Any]]:
    """Set a system up and take its first steps. It says what they gave at once, in case the race is cut short."""
    device, began, norms = arguments.device, time.perf_counter(), []
    step = Trainee(name, workload, device, "eager" if arguments.smoke else "inductor")
    losses = [step(lambda: norms.append(0.0 if workload.fake else step.gradient_norm())).item()]
    first = time.perf_counter() - began
    collectives, sent = measuring.collectives(lambda: losses.append(step().item()))
    dist.all_reduce(total := torch.tensor(losses, device=device))
    losses, third = (total / workload.ranks).tolist(), measuring.seconds(step, device)
    if dist.get_rank() == 0:
        print(f"{name}: first step {first:.0f} s, third {third:.3g} s, losses {losses}", file=sys.stderr, flush=True)
    states = [tensor for state in step.optimizer.state.values() for tensor in state.values()]
    held = sum(map(measuring.held_bytes, [*step.model.parameters(), *states]))
    result = {"system": name, "first": first, "losses": losses, "norm": norms[0], "peak": held}
    return step, result | {"collectives": collectives, "sent": most(sent) if device == "cpu" else None}


def most(figures: Any) -> Any:
    """Return the largest over the ranks of a number, or of each in a list. The stages of a pipeline differ."""
    dist.all_reduce(largest := torch.tensor(figures, dtype=torch.float64), dist.ReduceOp.MAX)
    return largest.tolist()


def race(workload: Workload, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """On every rank. All systems live in the one process, so that their steps can alternate."""
    device, results, steps = arguments.device, {}, {}
    torch._dynamo.config.recompile_limit = 64  # the peers compile the same classes
    for name in workload.systems:
        steps[name], results[name] = started(name, workload, arguments)
    if not measuring.is_mock(device):
        check_numbers(results, workload, device)
    for name, times in measuring.alternating(steps, arguments.repeats, device).items():
        results[name]["times"] = most(times)
    for name, step in steps.items() if arguments.profile else ():
        results[name]["profile"] = measuring.profiled(step, device, arguments.profile)
    for name, step in steps.items():
        results[name]["peak"] = most(results[name]["peak"] + measuring.peak_bytes(step, device))
    return list(results.values())


def check_numbers(results: dict[str, dict[str, Any]], workload: Workload, device: str) -> None:
    """Require that the systems agree on their first two losses, and on the norm of their first gradient.

    transformers' plans draw other adapters, so there only the first loss must. A lone rank's need only be finite.
    """
    tolerance, firsts = 1e-2 if device == "cuda" else 1e-4, {}
    for name, result in results.items():
        figures = dict(zip(("first loss", "second loss"), result["losses"], strict=True)) | {"norm": result["norm"]}
        if not all(map(math.isfinite, figures.values())):
            sys.exit(f"{name} gives {figures}.")
        compared = [] if workload.fake else ["first loss"] if workload.lora and name.startswith("hf_") else figures
        for what in compared:
            reference, expected = firsts.setdefault(what, (name, figures[what]))
            if abs(figures[what] - expected) > tolerance * expected:
                sys.exit(f"The {what} is {figures[what]} with {name}, but {expected} with {reference}.")


def launch(name: str, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    workload = workload_of(name, arguments)
    processes = 1 if workload.fake else workload.ranks
    if arguments.device == "cuda" and processes > torch.cuda.device_count():
        sys.exit(f"{name} needs {processes} GPUs, but this machine has {torch.cuda.device_count()}. Try --ranks.")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = [f"--device={arguments.device}", f"--ranks={workload.ranks}", f"--repeats={arguments.repeats}"]
    options += [f"--systems={','.join(workload.systems)}", f"--profile={arguments.profile}"]
    options += ["--smoke"] * arguments.smoke
    environment = {"OMP_NUM_THREADS": "1", "KINETO_LOG_LEVEL": "6"} | dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.json")
        if subprocess.call([*torchrun, *local, __file__, name, *options, f"--results={file}"], env=environment):
            sys.exit(f"The race on {name} failed.")
        return json.loads(file.read_text())


def show(name: str, results: list[dict[str, Any]]) -> None:
    for result in results:
        times = result["times"]
        ratio = statistics.median(ours / theirs for ours, theirs in zip(times, results[0]["times"], strict=True))
        sent = "" if result["sent"] is None else f"{result['sent'] / 2**20:,.1f}"
        print(
            f"| {name} | {result['system']} | {statistics.median(times):.3g} | {min(times):.3g} to {max(times):.3g} "
            f"| {ratio:.2f} | {result['peak'] / 2**20:,.0f} | {result['collectives']} | {sent} "
            f"| {result['first']:.0f} |",
            flush=True,
        )


def draw(everything: dict[str, list[dict[str, Any]]], file: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(results) + 1 for results in everything.values()]
    figure = Figure(figsize=(9, 0.27 * sum(heights) + 1.5), layout="constrained")
    rows = figure.subplots(len(everything), 2, squeeze=False, sharey="row", height_ratios=heights)
    for (name, results), (left, right) in zip(everything.items(), rows, strict=True):
        results = sorted(results, key=lambda result: -statistics.median(result["times"]))
        labels, medians = [r["system"] for r in results], [statistics.median(r["times"]) for r in results]
        colors = ["#d9480f" if label.startswith("ours") else "#868e96" for label in labels]
        spread = [[abs(end(r["times"]) - m) for r, m in zip(results, medians, strict=True)] for end in (min, max)]
        left.barh(labels, medians, color=colors, xerr=spread)
        right.barh(labels, [r["peak"] / 2**20 for r in results], color=colors)
        left.set_title(f"{name}: seconds per step", loc="left", fontsize=10)
        right.set_title("peak MiB per rank", loc="left", fontsize=10)
    figure.savefig(file, dpi=90)


def main() -> None:
    arguments = parse_arguments()
    if arguments.results:
        workload = workload_of(arguments.workloads[0], arguments)
        start(workload, arguments.device)
        results = race(workload, arguments)
        if dist.get_rank() == 0:
            arguments.results.write_text(json.dumps(results))
        dist.destroy_process_group()
        return
    print(f"| {COLUMNS} |\n|{'---|' * (COLUMNS.count('|') + 1)}", flush=True)
    everything = {}
    for name in arguments.workloads:
        everything[name] = launch(name, arguments)
        show(name, everything[name])
    for name, results in everything.items() if arguments.profile else ():
        for result in results:
            print(f"\n{name}, {result['system']}:\n\n```\n{result['profile']}\n```")
    if arguments.chart:
        draw(everything, arguments.chart)


if __name__ == "__main__":
    main()
