"""How far `explain`'s activation estimate is from what rank 0 really saves for backward.

torchrun --nproc-per-node 2 benchmarks/activations.py
"""

import sys
from pathlib import Path

import torch
from torch.multiprocessing.reductions import StorageWeakRef

import tpcompile

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import zoo


def saved_bytes(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> int:
    saved = {}

    def save(tensor: torch.Tensor) -> torch.Tensor:
        saved[StorageWeakRef(tensor.untyped_storage())] = tensor
        return tensor

    model(**batch)  # compile
    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        model(**batch)
    weights = {StorageWeakRef(parameter.piece.untyped_storage()) for parameter in model.parameters()}
    return sum(tensor.untyped_storage().nbytes() for storage, tensor in saved.items() if storage not in weights)


mesh = tpcompile.init_mesh()
for name in ("llama", "gpt2", "bert"):
    # Without labels, because a fused loss keeps its gradients where the hooks cannot see them.
    batch = {"input_ids": zoo.batch(name, tokens=128)["input_ids"]}
    estimate = tpcompile.explain(zoo.build(name), mesh.size(), 1, batch).memory["activations"].rank
    for backend in ("eager", "inductor"):
        measured = saved_bytes(tpcompile.parallelize(zoo.build(name), mesh, backend=backend), batch)
        if mesh.get_rank() == 0:
            print(
                f"{name:6} {backend:9} estimate {estimate:,} B, measured {measured:,} B: {estimate / measured - 1:+.0%}"
            )
