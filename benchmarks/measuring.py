"""Time, memory and collectives of a step, measured in the same way for every system."""

import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

Step = Callable[[], object]


def seconds(step: Step, device: str) -> float:
    module = torch.get_device_module(device)
    dist.all_reduce(torch.zeros(1, device=device))  # the ranks start together
    module.synchronize()
    start = time.perf_counter()
    step()
    module.synchronize()
    return time.perf_counter() - start


def alternating(steps: dict[str, Step], repeats: int, device: str) -> dict[str, list[float]]:
    """One step of each in turn, so that a machine's drift falls on all alike."""
    rounds = [{name: seconds(step, device) for name, step in steps.items()} for _ in range(repeats)]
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


def collectives(step: Step) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    return sum(event.name().startswith("c10d::") for event in profile.profiler.kineto_results.events())


def costliest(step: Step, device: str, count: int) -> str:
    """A table of the kernels that take most of a step on a GPU, or of the ops on the CPU."""
    kind = torch.autograd.DeviceType.CUDA if device == "cuda" else torch.autograd.DeviceType.CPU
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind.name)]) as profile:
        seconds(step, device)
    rows = [
        ((each.self_device_time_total if device == "cuda" else each.self_cpu_time_total) / 1000, each.count, each.key)
        for each in profile.key_averages()
        if each.device_type == kind
    ]
    lines = [f"{took:9.2f} ms {calls:5} × {name[:150]}" for took, calls, name in sorted(rows, reverse=True)[:count]]
    return "\n".join([f"{sum(row[0] for row in rows):.1f} ms in {sum(row[1] for row in rows):,} calls", *lines])
