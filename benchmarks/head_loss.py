"""Head + loss, forward and backward: the fused loss beside DTensor's `loss_parallel`.

    torchrun --nproc-per-node 2 benchmarks/head_loss.py [--rows N] [--systems fused,dtensor]

Systems alternate. Peak memory is what a step adds to the weights and the hidden states; on the CPU that needs Linux.
"""

import argparse
import ctypes
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel

import tpcompile


def resident(field: str) -> int:
    return int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_bytes(step: Callable[[], float], device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(-3, 65536)  # large blocks go back to the system at once, so resident size is live size
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    step()
    return resident("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 4096, "width": 512, "classes": 128_000, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--systems", default="fused,dtensor")
    arguments = parser.parse_args()

    mesh = tpcompile.init_mesh()["tp"]
    device, vocab = mesh.device_type, tpcompile.VocabLayout.even(arguments.classes, mesh.size())
    torch.manual_seed(0)
    hidden = torch.randn(arguments.rows, arguments.width, device=device, requires_grad=True)
    labels = torch.randint(arguments.classes, (arguments.rows,), device=device)
    torch.manual_seed(1 + mesh.get_rank())
    head = (torch.randn(vocab.widths[mesh.get_rank()], arguments.width, device=device) / 20).requires_grad_()

    def finish(loss: torch.Tensor) -> float:
        loss.backward()
        hidden.grad = head.grad = None
        return loss.item()

    def fused() -> float:
        return finish(
            tpcompile.vocab_parallel_linear_cross_entropy(hidden, head, labels, vocab, mesh.get_group(), compile=True)
        )

    def dtensor() -> float:
        with loss_parallel():
            logits = F.linear(
                DTensor.from_local(hidden, mesh, [Replicate()]), DTensor.from_local(head, mesh, [Shard(0)])
            )
            return finish(F.cross_entropy(logits, labels))

    systems = {name: {"fused": fused, "dtensor": dtensor}[name] for name in arguments.systems.split(",")}
    losses = {name: step() for name, step in systems.items()}
    torch.testing.assert_close(max(losses.values()), min(losses.values()), rtol=1e-5, atol=0)
    times: dict[str, list[float]] = {name: [] for name in systems}
    for _ in range(arguments.repeats):
        for name, step in systems.items():
            dist.barrier()
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    for name, step in systems.items():
        peak, each = peak_bytes(step, device) / 2**20, times[name]
        spread = f"{statistics.median(each):.2f} s ({min(each):.2f} to {max(each):.2f})" if each else "not timed"
        if mesh.get_rank() == 0:
            print(f"{name:8} loss {losses[name]:.4f}  {spread}  peak {peak:,.0f} MB")


if __name__ == "__main__":
    main()
