"""A small transformer in plain `torch.nn` learns to sort digits. It has no annotations and gives no example inputs.

torchrun --nproc-per-node 2 examples/plain_torch.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import tpcompile

DIGITS, LENGTH, WIDTH = 10, 8, 64


class Sorter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits, self.positions = nn.Embedding(DIGITS, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(2)]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(WIDTH, DIGITS)

    def forward(self, digits: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(self.layers(self.digits(digits) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dp", type=int, default=1)
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    arguments = parser.parse_args()

    mesh = tpcompile.init_mesh(dp=arguments.dp)
    model = tpcompile.parallelize(Sorter(), mesh, backend=arguments.backend)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    dataset = torch.randint(DIGITS, (101 * 32, LENGTH), generator=torch.Generator().manual_seed(0))
    for step, digits in enumerate(DataLoader(dataset, 32 // arguments.dp, sampler=tpcompile.sampler(dataset, mesh))):
        digits = digits.to(mesh.device_type)
        loss = model(digits, digits.sort().values)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 and mesh.get_rank() == 0:
            print(f"step {step:4}  loss {loss.item():.4f}")
    if mesh.get_rank() == 0:
        print(tpcompile.summary(model))


if __name__ == "__main__":
    main()
