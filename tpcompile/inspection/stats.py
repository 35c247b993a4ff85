"""`stats`: what a running job has done since it was last asked."""

import math
import resource
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tpcompile.compat.modules import experts_of
from tpcompile.inspection import timing
from tpcompile.inspection.facts import human
from tpcompile.runtime.call import progress
from tpcompile.runtime.call.meter import Reading
from tpcompile.runtime.call.model import runtime_of
from tpcompile.runtime.setup.planning import plan_of
from tpcompile.runtime.setup.quantized import layers_of


@dataclass(frozen=True)
class Stats:
    """One rank's figures. Its tp, cp and pp peers work on the same tokens, and other data ranks on their own."""

    #: By the host's clock, with `compile_seconds`.
    seconds: float
    #: The places of its batches, padding included, and how many of them were not computed.
    tokens: int
    tokens_skipped: int
    #: Without the time spent compiling.
    tokens_per_second: float
    #: The model FLOPs utilization: the computed tokens' products, over the GPU's 16-bit peak. `None` on other devices.
    share_of_peak: float | None
    #: Of the GPU's tensors. On the CPU it is the process's, since it started.
    peak_bytes: int
    compile_seconds: float
    #: Why each graph was compiled again.
    recompiles: tuple[str, ...]

    def __str__(self) -> str:
        share = "" if self.share_of_peak is None else f", {self.share_of_peak:.0%} of the GPU's peak"
        line = (
            f"{self.tokens_per_second:,.0f} tokens/s{share}, {self.tokens_skipped:,} of {self.tokens:,} skipped, "
            f"{human(self.peak_bytes)} at most, {self.compile_seconds:.1f} s compiling"
        )
        return "\n".join([line, *(f"  recompiled: {why}" for why in self.recompiles)])


def stats(model: nn.Module) -> Stats:
    """Return this rank's figures for the model's calls since it last asked. It neither communicates nor waits.

    On a GPU it resets torch's peak memory statistics.
    """
    return _stats(model, "user")


def for_log(model: nn.Module) -> dict[str, float]:
    """Return the figures since a trainer last asked, as numbers to log. The reasons of recompiles go to stderr."""
    found = _stats(model, "trainer")
    for why in dict.fromkeys(found.recompiles):
        progress.say(f"recompiled: {why}")
    numbers = {
        "tokens_per_second": found.tokens_per_second,
        "tokens_skipped": found.tokens_skipped,
        "share_of_peak": found.share_of_peak,
        "peak_gib": found.peak_bytes / 2**30,
        "compile_seconds": found.compile_seconds,
        "recompiles": len(found.recompiles),
    }
    return {f"stats/{name}": value for name, value in numbers.items() if value is not None}


def _stats(model: nn.Module, reader: str) -> Stats:
    setting, runtime = plan_of(model, "stats").setting, runtime_of(model)
    assert runtime is not None
    peak = _take_peak(setting.device)
    for each in runtime.meter.readings.values():
        each.peak_bytes = max(each.peak_bytes, peak)
    own = runtime.meter.take(reader)
    seconds, compiling = time.monotonic() - own.since, progress.spent - own.compiled
    running, share = max(seconds - compiling, 1e-9), None
    if gpu := timing.name_of(setting.device):
        share = _flops(model, own) / setting.axes.peers.size / running / (timing.DEVICES[gpu].tflops * 1e12)
    peak, reasons = max(peak, own.peak_bytes), tuple(own.recompiles)
    return Stats(seconds, own.tokens, own.skipped, own.tokens / running, share, peak, compiling, reasons)


def _take_peak(device: torch.device) -> int:
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def _flops(model: Any, reading: Reading) -> float:
    """Apply the usual formula: 6 for each token and trained weight, and 12 × layers × width for each pair of tokens.

    A frozen weight counts 4, and a call without gradients a third. What is recomputed does not count.
    """
    sizes: dict[Any, float] = {}
    for module in model.modules():
        if not isinstance(module, nn.Embedding):
            sizes |= {weight: weight.numel() for weight in module.parameters(recurse=False) if weight.ndim > 1}
    shapes = {layer.weight: layer.dense_shape for layer in layers_of(model).values()}
    sizes |= {weight: math.prod(shape) for weight, shape in shapes.items()}
    for experts in experts_of(model):
        for stack in experts.parameters():
            if len(shape := shapes.get(stack, stack.shape)) == 3:
                sizes[stack] = getattr(experts.config, "num_experts_per_tok", 1) * math.prod(shape[1:])
    every, trained = sum(sizes.values()), sum(size for weight, size in sizes.items() if weight.requires_grad)
    configs = (each.config for each in model.modules() if hasattr(getattr(each, "config", None), "get_text_config"))
    config = next((each.get_text_config() for each in configs), None)
    width = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
    products = reading.computed[True] * (4 * every + 2 * trained) + reading.computed[False] * 2 * every
    return products + 4 * width * (3 * reading.attended[True] + reading.attended[False])
