"""The race's GPU workloads on the mock GPU, one rank of each: `make race-mock-gpu`.

It gives counting.py's estimate of a step's kernels on an H100, the allocator's peak and the launches, which are the
same in every run. The mock's kernels do nothing, so a step's measured time is what the host spends on launching them.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "mock_gpu"))
import batches
import counting
import measuring
import rehearsal
import torch
from systems import Trainee, problem_with
from workloads import SUITES, Workload

import tpcompile.ops.counting
from tpcompile.ops.sparse_attention import visible
from tpcompile.runtime.call import skipping

COLUMNS = "Workload | System | Counted, ms | Ratio | Peak, GiB | Launches | Host, ms | Counted by kind, ms"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("workloads", nargs="*", default=list(SUITES["cuda"]), help=f"of {', '.join(SUITES['cuda'])} (default: all)")
    add("--systems", type=lambda text: text.split(","), help="ratios refer to the first (default: the workload's)")
    add("--layers", type=int, help="default: the workload's")
    add("--profile", type=int, nargs="?", const=20, default=0, metavar="N", help="also list the N costliest kernels")
    add("--repeats", type=int, default=0, help="also time the host over this many steps of each system, in turn")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        if name not in SUITES["cuda"]:
            parser.error(f"there is no workload {name} for one GPU")
        for problem in filter(None, (problem_with(system, SUITES["cuda"][name]) for system in arguments.systems or ())):
            parser.error(f"{name}: {problem}")
    return arguments


def counted(step: Trainee) -> tuple[counting.Clock, rehearsal.Trace]:
    """Count a third step. What a real GPU would compute from the batch's values is given from the host's copy."""
    batch = step.entry.batch
    is_plain = not batch.keys() & {"position_ids", "attention_mask"}
    clock = counting.Clock(0.5 if is_plain else counting.share_of_tiles(batches.visible(batch)))
    ignored = 1 - batches.counted(batch) / batch["labels"].numel()
    read, choose = tpcompile.ops.counting.ignored_rows, skipping.choose

    def ignored_rows(valid: torch.Tensor) -> int:
        read(valid)
        return round(ignored * len(valid))

    def tokens_of(findings: Any, *options: Any) -> Any:
        """Where tokens are skipped, the head gets no ignored row, and attention another mask."""
        nonlocal ignored
        if (tokens := choose(findings, *options)).inputs:
            numbers, limits = map(torch.from_numpy, tokens.inputs[2:4])
            clauses = [*findings.masks[0].clauses, len(numbers) - 1, 0, len(numbers), 0]
            ignored, clock.flex_share = 0, counting.share_of_tiles(visible(numbers, limits, clauses))
        return tokens

    with (
        mock.patch.object(tpcompile.ops.counting, "ignored_rows", ignored_rows),
        mock.patch.object(skipping, "choose", tokens_of),
    ):
        step(), step()
        with rehearsal.traced() as trace:
            step()
        with clock.running():
            step()
    clock.require_products(trace.counts["product"])
    return clock, trace


def host_milliseconds(step: Callable[[], Any]) -> float:
    start = time.process_time()
    step()
    return 1000 * (time.process_time() - start)


def race(name: str, workload: Workload, arguments: argparse.Namespace) -> list[str]:
    """Print the workload's rows, and return its systems' profiles."""
    steps, clocks, figures, profiles = {}, {}, {}, []
    with rehearsal.as_first_rank(workload.ranks), torch._dynamo.config.patch(recompile_limit=64):
        for system in arguments.systems or workload.systems:
            while gc.collect():
                pass
            before = torch.cuda.memory_allocated()
            steps[system] = Trainee(system, workload, "cuda", "inductor")
            clocks[system], trace = counted(steps[system])
            launches = trace.counts["product"] + trace.counts["kernel"]
            figures[system] = f"{(trace.peak_bytes - before) / rehearsal.GIB:.1f} | {launches:,}"
        rounds = [{system: host_milliseconds(step) for system, step in steps.items()} for _ in range(arguments.repeats)]
    first = next(iter(clocks.values())).milliseconds.total()
    for system, clock in clocks.items():
        total, parts = clock.milliseconds.total(), counting.by_kind(clock.milliseconds).most_common()
        kinds = ", ".join(f"{kind} {milliseconds:.0f}" for kind, milliseconds in parts)
        host = f"{statistics.median(times[system] for times in rounds):.0f}" if rounds else "not timed"
        print(f"| {name} | {system} | {total:.0f} | {total / first:.2f} | {figures[system]} | {host} | {kinds} |")
        took, calls = ({": ".join(key): n for key, n in table.items()} for table in (clock.milliseconds, clock.calls))
        profiles.append("\n".join([f"\n{name}, {system}:", *measuring.costliest(took, calls, arguments.profile)]))
    sys.stdout.flush()
    return profiles


def main() -> None:
    arguments, profiles = parse_arguments(), []
    if not (torch.cuda.is_available() and measuring.is_mock("cuda")):
        sys.exit("This needs the mock GPU. Run `make race-mock-gpu`.")
    print(f"| {COLUMNS} |\n|{'---|' * (COLUMNS.count('|') + 1)}", flush=True)
    for name in arguments.workloads:
        workload = SUITES["cuda"][name]
        profiles += race(name, workload.with_layers(arguments.layers) if arguments.layers else workload, arguments)
    if arguments.profile:
        print(*profiles, sep="\n")


if __name__ == "__main__":
    main()
