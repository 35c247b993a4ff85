"""How the start grows with a model's depth: CPU seconds of `parallelize` and a first step, without Inductor.

python benchmarks/start.py [--tp 2] [--dp 2], under torchrun for more than one rank. The model is a narrow Llama with
its KV cache on. Each figure is a median of alternating runs, in a process that has compiled one model before.
"""

import argparse
import statistics
import time

import torch
import transformers

import tpcompile

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


def start(mesh: torch.distributed.DeviceMesh, layers: int) -> float:
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, num_hidden_layers=layers)
    model, ids = transformers.LlamaForCausalLM(config), torch.arange(32).view(2, 16)
    before = time.process_time()
    tpcompile.parallelize(model, mesh, backend="eager")(input_ids=ids, labels=ids).loss.backward()
    return time.process_time() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"tp": 1, "dp": 1, "repeats": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    mesh = tpcompile.init_mesh(tp=given.tp, dp=given.dp)
    start(mesh, 4)
    runs = [(start(mesh, 4), start(mesh, 40)) for _ in range(given.repeats)]
    short, deep = map(statistics.median, zip(*runs, strict=True))
    if torch.distributed.get_rank() == 0:
        print(f"4 layers {short:.2f} s, 40 layers {deep:.2f} s, ratio {deep / short:.2f}")


if __name__ == "__main__":
    main()
