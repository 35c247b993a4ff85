"""Distil a teacher into a smaller student with soft labels. Neither model's logits are ever gathered.

torchrun --nproc-per-node 2 examples/distill.py
"""

import argparse

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.utils.data import DataLoader

import tpcompile

VOCABULARY = 1001


def llama(width: int, layers: int, spread: float) -> transformers.LlamaForCausalLM:
    sizes = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=spread, **sizes)
    )


def split_softmax(logits: Tensor, group: dist.ProcessGroup) -> Tensor:
    """This rank's columns of the softmax. Ranks exchange one number per row."""
    own = logits.logsumexp(-1, keepdim=True)
    every = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(every, own, group)
    return (logits - torch.stack(every).logsumexp(0)).exp()


def distillation_loss(
    student: torch.nn.Module, teacher: torch.nn.Module, ids: Tensor, group: dist.ProcessGroup
) -> Tensor:
    # Logits stay split while gradients are enabled. The teacher is frozen, so it still records nothing.
    soft_labels = split_softmax(tpcompile.local_logits(teacher(ids).logits)[0], group)
    logits, vocab = tpcompile.local_logits(student(ids).logits)
    return tpcompile.vocab_parallel_cross_entropy(logits, soft_labels, vocab, group)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    backend = parser.parse_args().backend

    mesh = tpcompile.init_mesh()
    teacher = tpcompile.parallelize(llama(64, 2, spread=0.3).requires_grad_(False), mesh, backend=backend)
    student = tpcompile.parallelize(llama(32, 1, spread=0.02), mesh, backend=backend)
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-2)
    dataset = torch.randint(20, (61 * 8, 4), generator=torch.Generator().manual_seed(0))
    for step, ids in enumerate(DataLoader(dataset, 8, sampler=tpcompile.sampler(dataset, mesh))):
        loss = distillation_loss(student, teacher, ids.to(mesh.device_type), mesh.get_group("tp"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 and mesh.get_rank() == 0:
            print(f"step {step:4}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
