"""Time, memory and collectives of a step, measured in the same way for every system."""

import ctypes
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

Step = Callable[[], object]
_MOST_SPOILT_ROUNDS = 5
#: The bytes of an element, by the profiler's name for its type.
_ITEM_SIZES = {
    "double": 8, "long int": 8, "float": 4, "int": 4, "c10::BFloat16": 2, "c10::Half": 2, "short int": 2,
    "unsigned char": 1, "signed char": 1, "bool": 1, "c10::Float8_e4m3fn": 1, "c10::Float8_e5m2": 1,
}  # fmt: skip


def _start_together(device: str) -> None:
    dist.all_reduce(torch.zeros(1, device=device))
    torch.get_device_module(device).synchronize()


def _run(step: Step, device: str) -> float:
    start = time.perf_counter()
    step()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def seconds(step: Step, device: str) -> float:
    _start_together(device)
    return _run(step, device)


def alternating(steps: dict[str, Step], repeats: int, device: str) -> dict[str, list[float]]:
    """One step of each in turn, so that a machine's drift falls on all alike. No round in which one compiles counts."""
    rounds, spoilt = [], 0
    while len(rounds) < repeats:
        before = counters["frames"]["total"]
        times = {name: seconds(step, device) for name, step in steps.items()}
        dist.all_reduce(compiled := torch.tensor(counters["frames"]["total"] - before, device=device))
        if is_mock(device) or not compiled:
            rounds.append(times)
        elif (spoilt := spoilt + 1) > _MOST_SPOILT_ROUNDS:
            raise RuntimeError("A system keeps compiling, so its times would mean nothing. See TORCH_LOGS=recompiles.")
    return {name: [each[name] for each in rounds] for name in steps}


def _resident(field: str) -> int:
    return int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_bytes(step: Step, device: str) -> int:
    """The most that the step adds. On the CPU this needs Linux, and slows every later step, so it is measured last."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(-3, 65536)  # large blocks go back to the system at once, so resident size is live size
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    step()
    return _resident("VmHWM") - before


def held_bytes(tensor: torch.Tensor) -> int:
    """What this rank stores of a tensor that may be distributed."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.nbytes
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return sum(held_bytes(part) for part in parts if isinstance(part, torch.Tensor))


def collectives(step: Step) -> tuple[int, int]:
    """Return the number of a step's collectives, and the bytes that this rank gives to gloo in them.

    Each input counts once and in full, also a broadcast's on a rank that receives it. A `recv` counts for no bytes.
    """
    # Kineto cannot start on the mock GPU.
    with torch.autograd.profiler.profile(use_kineto=False, record_shapes=True) as profile:
        step()
    events = profile.kineto_results.events()
    sends = [event for event in events if event.name().startswith("gloo:") and "recv" not in event.name()]
    inputs = [pair for event in sends for pair in zip(event.shapes(), event.dtypes(), strict=True)]
    sent = sum(math.prod(shape) * _ITEM_SIZES[dtype] for shape, dtype in inputs)
    return sum(event.name().startswith("c10d::") for event in events), sent


def is_mock(device: str) -> bool:
    """Whether this is the mock GPU of the tests, whose values are garbage."""
    return device == "cuda" and torch.cuda.get_device_name() == "Mock GPU"


def costliest(milliseconds: dict[str, float], calls: dict[str, int], count: int) -> list[str]:
    ranked = sorted(milliseconds, key=lambda name: -milliseconds[name])[:count]
    return [f"{milliseconds[name]:9.2f} ms {calls[name]:5} × {name[:150]}" for name in ranked]


def idle_gaps(kernels: list[tuple[float, float, str]]) -> Iterator[tuple[float, str]]:
    """Give each span in which none of these `(start, end, name)` runs, on any stream, with the kernel that ends it."""
    busy_until = min(kernels)[0]
    for start, end, name in sorted(kernels):
        if start > busy_until:
            yield start - busy_until, name
        busy_until = max(busy_until, end)


def _ranked(spans: list[tuple[float, str]], count: int) -> list[str]:
    took: Counter[str] = Counter()
    for milliseconds, name in spans:
        took[name] += milliseconds
    return costliest(took, Counter(name for _, name in spans), count)


def timeline(kernels: list[tuple[float, float, str]], whole: float, count: int) -> list[str]:
    """List the costliest of a step's `(start, end, name)` on a GPU, and the longest times in which that was idle."""
    if not kernels:
        return ["The profiler saw no kernels."]
    spans, gaps = [(end - start, name) for start, end, name in kernels], list(idle_gaps(kernels))
    busy, idle = (sum(milliseconds for milliseconds, _ in each) for each in (spans, gaps))
    at_ends = whole - (max(end for _, end, _ in kernels) - min(kernels)[0])
    return [
        f"{busy:.1f} ms in {len(kernels):,} kernels, of a profiled step of {whole:.1f} ms",
        *_ranked(spans, count),
        f"Idle: {at_ends:.1f} ms at the step's ends, and {idle:.1f} ms before these kernels",
        *_ranked(gaps, count),
    ]


def profiled(step: Step, device: str, count: int) -> str:
    """Describe one step: its costliest kernels and idle gaps on a GPU, or its costliest ops on the CPU."""
    if is_mock(device):
        return "The mock GPU has no profiler. mock_race.py counts its kernels."
    kind = torch.autograd.DeviceType.CUDA if device == "cuda" else torch.autograd.DeviceType.CPU
    _start_together(device)
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind.name)]) as profile:
        whole = 1000 * _run(step, device)
    events = [event for event in profile.events() if event.device_type == kind and not event.is_user_annotation]
    if device == "cuda":
        kernels = [(event.time_range.start / 1000, event.time_range.end / 1000, event.name) for event in events]
        return "\n".join(timeline(kernels, whole, count))
    spans = [(event.self_cpu_time_total / 1000, event.name) for event in events]
    return "\n".join([f"{sum(span[0] for span in spans):.1f} ms in {len(spans):,} ops", *_ranked(spans, count)])
