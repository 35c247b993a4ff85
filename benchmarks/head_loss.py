"""Head + loss, forward and backward: the fused loss beside the race's peers, at once and in chunks.

    torchrun --nproc-per-node 2 benchmarks/head_loss.py [--rows N] [--systems fused,dtensor,chunked]

Systems alternate. Peak memory is what a step adds to the weights and the hidden states; on the CPU that needs Linux.
"""

import argparse
import statistics
from collections.abc import Callable

import peer_losses
import torch
from measuring import alternating, peak_bytes
from torch.distributed.tensor import DTensor, Partial

import tpcompile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 4096, "width": 512, "classes": 128_000, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--systems", default="fused,dtensor,chunked")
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

    rank, group = mesh.get_rank(), mesh.get_group().group_name
    split = torch.compile(lambda logits, labels: peer_losses.Split.apply(logits, labels, rank, group), dynamic=False)

    def peer(with_head: Callable[..., torch.Tensor]) -> float:
        whole = DTensor.from_local(hidden, mesh, run_check=False).to_local(grad_placements=[Partial()])
        return finish(with_head(whole, head, labels, split, len(labels)))

    known = {
        "fused": fused,
        "dtensor": lambda: peer(peer_losses.at_once),
        "chunked": lambda: peer(peer_losses.InChunks.apply),
    }
    systems = {name: known[name] for name in arguments.systems.split(",")}
    losses = {name: step() for name, step in systems.items()}
    torch.testing.assert_close(max(losses.values()), min(losses.values()), rtol=1e-5, atol=0)
    times = alternating(systems, arguments.repeats, device)
    for name, step in systems.items():
        peak, each = peak_bytes(step, device) / 2**20, times[name]
        spread = f"{statistics.median(each):.2f} s ({min(each):.2f} to {max(each):.2f})" if each else "not timed"
        if mesh.get_rank() == 0:
            print(f"{name:8} loss {losses[name]:.4f}  {spread}  peak {peak:,.0f} MiB")


if __name__ == "__main__":
    main()
