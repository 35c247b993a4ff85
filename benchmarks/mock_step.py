"""One rank's step of an 8B-shaped Llama on the mock GPU, beside compiled FSDP2 and DTensor: `make race-mock-gpu`.

The mock's kernels do nothing, so a step's time is what the host spends on launching them.
"""

import argparse
import gc
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "mock_gpu"))
import rehearsal

Forward = Callable[..., Any]


def ours(model: Any, mesh: Any) -> Forward:
    return rehearsal.parallelized(model, mesh, sequence_parallel=True)


def as_peer(forward: Forward) -> Forward:
    """Remove two handicaps that uncompiled transformers code would give a peer.

    Its test for packed sequences reads a value, which is garbage here and would take the flash kernel away. And its
    checkpointed layers set a context variable, for which Dynamo would leave them uncompiled.
    """
    unpacked = mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda position_ids: None)
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)(unpacked(forward))


def fsdp2(model: Any, mesh: Any) -> Forward:
    for block in model.model.layers:
        block.compile(fullgraph=True)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return as_peer(model.to_empty(device="cuda").__call__)


def dtensor(model: Any, mesh: Any) -> Forward:
    """Only the blocks are split. A whole table and head cost the host least, and the device most."""
    for block in model.model.layers:
        linears = [name for name, module in block.named_modules() if isinstance(module, torch.nn.Linear)]
        ends = ("o_proj", "down_proj")
        parallelize_module(
            block, mesh["tp"], {n: RowwiseParallel() if n.endswith(ends) else ColwiseParallel() for n in linears}
        )
        block.compile(fullgraph=True)
    return as_peer(torch.autocast("cuda", torch.bfloat16)(model.to_empty(device="cuda").__call__))


#: The mesh's axis, whether blocks are checkpointed, and the peer.
RACES = {"dp": (False, fsdp2), "tp": (True, dtensor)}


def step_of(model: Any, forward: Forward, batch: dict[str, Any]) -> Callable[[], None]:
    kinds = defaultdict(list)  # torch's foreach ops take no mix of DTensors and tensors
    for parameter in model.parameters():
        kinds[type(parameter)].append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in kinds.values()], fused=True)

    def step() -> None:
        forward(**batch).loss.backward()
        for group in kinds.values():
            torch.nn.utils.clip_grad_norm_(group, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def host_milliseconds(step: Callable[[], None]) -> float:
    start = time.process_time()
    step()
    return 1000 * (time.process_time() - start)


def commonest_ops(step: Callable[[], None]) -> str:
    """Those that are called from Python or autograd, and not by another op."""
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        step()
    ops = (event for event in profile.function_events if event.name.startswith(("aten::", "triton_")))
    outermost = (event.name for event in ops if not (event.cpu_parent and event.cpu_parent.name.startswith("aten::")))
    counts = Counter("triton" if name.startswith("triton_") else name.removeprefix("aten::") for name in outermost)
    return ", ".join(f"{name} {count}" for name, count in counts.most_common(30))


def race(axis: str, arguments: argparse.Namespace) -> None:
    checkpointing, peer = RACES[axis]
    with rehearsal.mesh_of(**{axis: 8}) as mesh:
        steps, figures, batch = {}, {}, rehearsal.text(tokens=arguments.tokens)
        for system in (peer, ours):
            gc.collect()
            before = torch.cuda.memory_allocated()
            model = rehearsal.llama(rehearsal.LLAMA_8B, checkpointing, num_hidden_layers=arguments.layers)
            step = steps[system.__name__] = step_of(model, system(model, mesh), batch)
            for _ in range(3):
                with rehearsal.traced() as trace:
                    step()
            counts = " | ".join(f"{trace.counts[kind]:,}" for kind in ("product", "kernel", "sync"))
            figures[system.__name__] = f"{(trace.peak_bytes - before) / rehearsal.GIB:.1f} | {counts}"
        rounds = [{name: host_milliseconds(step) for name, step in steps.items()} for _ in range(arguments.repeats)]
        for name, step in steps.items():
            times = [each[name] for each in rounds]
            ratio = statistics.median(each[name] / each[peer.__name__] for each in rounds)
            spread = f"{statistics.median(times):.0f} | {min(times):.0f} to {max(times):.0f}"
            print(f"| {axis}=8 | {name} | {spread} | {ratio:.2f} | {figures[name]} |", flush=True)
            if arguments.profile:
                print(commonest_ops(step))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--axis", choices=list(RACES), help="default: both")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=15, help="timed steps of each system, taken in turn")
    parser.add_argument("--profile", action="store_true", help="also count each system's ops")
    arguments = parser.parse_args()
    print("| Mesh | System | Host, ms | Range, ms | Ratio | Peak, GiB | Products | Other kernels | Host waits |")
    print("|---" * 9 + "|")
    for axis in [arguments.axis] if arguments.axis else RACES:
        race(axis, arguments)
