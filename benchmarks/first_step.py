"""How long `parallelize` and the first training step take, with SmolLM2-135M at a number of layers.

    TORCHINDUCTOR_CACHE_DIR=$(mktemp -d) torchrun --nproc-per-node 2 benchmarks/first_step.py --layers 30

Run it again with the same folder for a warm cache.
"""

import argparse
import time

import torch
import transformers

import tpcompile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--dp", type=int, default=1)
    arguments = parser.parse_args()

    mesh = tpcompile.init_mesh(dp=arguments.dp)
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M", dtype=torch.float32, num_hidden_layers=arguments.layers, use_cache=False
    )
    ids = torch.arange(256, device=mesh.device_type).view(2, 128)
    start = time.perf_counter()
    optimizer = torch.optim.AdamW(tpcompile.parallelize(model.train(), mesh).parameters())
    times = [start]
    for _ in range(2):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        times.append(time.perf_counter())
    if mesh.get_rank() == 0:
        print(f"{arguments.layers} layers: first step {times[1] - start:.1f} s, second {times[2] - times[1]:.1f} s")


if __name__ == "__main__":
    main()
