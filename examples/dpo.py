"""Direct preference optimisation on LoRA. The reference is the model with its adapters off, and no logits are gathered.

torchrun --nproc-per-node 2 examples/dpo.py

A tiny random model learns to prefer answers that count upwards from the prompt.
"""

import argparse

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import tpcompile

WORDS, PROMPT, ANSWER, BETA = 101, 2, 6, 0.1


def preferences(count: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    chosen = torch.randint(20, (count, 1), generator=generator) + torch.arange(PROMPT + ANSWER)
    rejected = torch.cat([chosen[:, :PROMPT], torch.randint(WORDS, (count, ANSWER), generator=generator)], 1)
    return TensorDataset(chosen, rejected)


def answer_log_probs(model: torch.nn.Module, ids: Tensor) -> Tensor:
    logits = model(input_ids=ids, use_cache=False).logits
    return tpcompile.token_log_probs(logits[:, PROMPT - 1 : -1], ids[:, PROMPT:]).sum(1)


def dpo_loss(model: peft.PeftModel, chosen: Tensor, rejected: Tensor) -> Tensor:
    ids = torch.cat([chosen, rejected])
    with torch.no_grad(), tpcompile.split_logits(), model.disable_adapter():
        reference = answer_log_probs(model, ids)
    better, worse = (answer_log_probs(model, ids) - reference).chunk(2)
    return -F.logsigmoid(BETA * (better - worse)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dp", type=int, default=1)
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    arguments = parser.parse_args()

    mesh = tpcompile.init_mesh(dp=arguments.dp)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4,
        initializer_range=0.2,
    )  # fmt: skip
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(target_modules="all-linear"))
    model = tpcompile.parallelize(model, mesh, backend=arguments.backend)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-2)
    dataset = preferences(496)
    for step, pair in enumerate(DataLoader(dataset, 16 // arguments.dp, sampler=tpcompile.sampler(dataset, mesh))):
        loss = dpo_loss(model, *(ids.to(mesh.device_type) for ids in pair))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and mesh.get_rank() == 0:
            print(f"step {step:4}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
