"""Race tpcompile against dense training, DTensor, transformers' plan and FSDP2, on one AdamW training step.

    python benchmarks/race.py [WORKLOAD ...] [--systems A,B] [--chart FILE]

It starts its own ranks, on GPUs if there are any, and prints a Markdown table. It needs no network and no install.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import lone_rank
import measuring
import torch
import torch.distributed as dist
from workloads import SUITES, WORKLOADS, Workload

ROOT = Path(__file__).resolve().parent.parent
COLUMNS = "Workload | System | Median, s | Range, s | Ratio | Peak per rank, MB | Collectives | First step, s"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} (default: those made for the device)")
    add("--systems", type=lambda text: text.split(","), help="ratios refer to the first (default: the workload's)")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--ranks", type=int, help="default: the workload's")
    add("--repeats", type=int, default=9, help="timed steps of each system")
    add("--smoke", action="store_true", help="tiny sizes and no Inductor, to check that everything runs")
    add("--profile", type=int, default=0, metavar="N", help="also list each system's N costliest kernels")
    add("--chart", type=Path, help="also draw the results into this file")
    add("--results", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def workload_of(name: str, arguments: argparse.Namespace) -> Workload:
    workload = WORKLOADS[name].shrunk() if arguments.smoke else WORKLOADS[name]
    return replace(workload, ranks=arguments.ranks or workload.ranks, systems=arguments.systems or workload.systems)


def start(workload: Workload, device: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if workload.fake:
        lone_rank.start(workload.ranks, device)
    else:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")


def race(workload: Workload, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """On every rank. All systems live in the one process, so that their steps can alternate."""
    from systems import SYSTEMS, Entry

    if unknown := set(workload.systems) - set(SYSTEMS):
        sys.exit(f"There is no system {unknown.pop()}. The systems are {', '.join(SYSTEMS)}.")
    device, results, steps = arguments.device, {}, {}
    torch._dynamo.config.recompile_limit = 64  # the peers compile the same classes
    entry, ids = Entry(workload, device, "eager" if arguments.smoke else "inductor"), workload.batch(device)
    for name in workload.systems:
        began = time.perf_counter()
        model, run = SYSTEMS[name](entry)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # One optimizer for each kind of tensor, since a fused one cannot mix DTensors with plain ones.
        kinds = [[p for p in trainable if type(p) is kind] for kind in dict.fromkeys(map(type, trainable))]
        optimizers = [torch.optim.AdamW(kind, 1e-4, fused=device == "cuda" or None) for kind in kinds]

        def step(run: Any = run, optimizers: Any = optimizers) -> torch.Tensor:
            loss = run(ids)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            return loss.detach()

        losses = [step().item()]
        first = time.perf_counter() - began
        sent = measuring.collectives(lambda step=step, losses=losses: losses.append(step().item()))
        mean = torch.tensor(losses, device=device)
        dist.all_reduce(mean)
        states = [t for optimizer in optimizers for state in optimizer.state.values() for t in state.values()]
        held = sum(map(measuring.held_bytes, [*model.parameters(), *states]))
        steps[name] = step
        results[name] = {"system": name, "first": first, "losses": (mean / workload.ranks).tolist(), "peak": held}
        results[name]["collectives"] = sent
        if not mean.isfinite().all():
            sys.exit(f"The losses of {name} are {losses}.")
    if not workload.fake:
        check_losses({name: result["losses"] for name, result in results.items()}, workload.lora, device)
    for name, times in measuring.alternating(steps, arguments.repeats, device).items():
        results[name]["times"] = times
    for name, step in steps.items() if arguments.profile else ():
        results[name]["profile"] = measuring.costliest(step, device, arguments.profile)
    for name, step in steps.items():
        peak = torch.tensor(results[name]["peak"] + measuring.peak_bytes(step, device), device=device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        results[name]["peak"] = peak.item()
    return list(results.values())


def check_losses(losses: dict[str, list[float]], lora: bool, device: str) -> None:
    """The second loss shows the first step's gradients. Systems draw adapters differently, so there it may differ."""
    (reference, expected), *others = ((name, each[: 1 if lora else 2]) for name, each in losses.items())
    tolerance = 1e-2 if device == "cuda" else 1e-4
    for name, actual in others:
        if not all(abs(a - b) <= tolerance * b for a, b in zip(actual, expected, strict=True)):
            sys.exit(f"The losses differ: {actual} with {name}, but {expected} with {reference}.")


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
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {"OMP_NUM_THREADS": "1"} | dict(os.environ) | {"PYTHONPATH": path}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.json")
        if subprocess.call([*torchrun, *local, __file__, name, *options, f"--results={file}"], env=environment):
            sys.exit(f"The race on {name} failed.")
        return json.loads(file.read_text())


def show(name: str, results: list[dict[str, Any]]) -> None:
    for result in results:
        times = result["times"]
        ratio = statistics.median(ours / theirs for ours, theirs in zip(times, results[0]["times"], strict=True))
        print(
            f"| {name} | {result['system']} | {statistics.median(times):.3g} | {min(times):.3g} to {max(times):.3g} "
            f"| {ratio:.2f} | {result['peak'] / 2**20:,.0f} | {result['collectives']} | {result['first']:.0f} |",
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
        right.set_title("peak MB per rank", loc="left", fontsize=10)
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
    for name in arguments.workloads or SUITES[arguments.device]:
        everything[name] = launch(name, arguments)
        show(name, everything[name])
    for name, results in everything.items() if arguments.profile else ():
        for result in results:
            print(f"\n{name}, {result['system']}: {result['profile']}")
    if arguments.chart:
        draw(everything, arguments.chart)


if __name__ == "__main__":
    main()
