"""The CPU time of one decoding step of `generate`, beside that of the stock model in one process.

    torchrun --nproc-per-node 2 benchmarks/generation.py --tp 2            # SmolLM2 on the CPU
    python tests/mock_gpu/launch.py benchmarks/generation.py --tp 8        # the host's time for an 8B

Every rank has all the rows. The time is that of all threads of the slowest rank. The stock model runs on the first
rank, while the others wait.
"""

import argparse
import contextlib
import copy
import itertools
import statistics
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "mock_gpu"))
import measuring
import peft
import rehearsal
import torch
import torch.distributed as dist
import transformers

import tpcompile

#: The first steps of a `generate` record CUDA graphs, so they are not timed.
SKIPPED = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    for axis in ("dp", "tp", "cp"):
        add(f"--{axis}", type=int, default=1)
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="the mock always has the shape of Llama 3 8B")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="the mock always has bfloat16")
    add("--lora", type=int, default=0, help="the rank of adapters on all linears")
    add("--caches", type=lambda text: text.split(","), default=["dynamic", "static"])
    add("--rows", type=int, default=16)
    add("--prompt", type=int, default=32)
    add("--tokens", type=int, default=32)
    add("--repeats", type=int, default=5)
    return parser.parse_args()


def milliseconds(model: Any, request: dict[str, Any], tokens: int) -> float:
    """Return a step's time. The loop stops by a count, because the mock's tokens are garbage."""
    times: list[float] = []

    def goes_on(*args: Any, **kwargs: Any) -> bool:
        times.append(time.process_time())
        return len(times) <= tokens + SKIPPED

    generating = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    generating._has_unfinished_sequences = goes_on
    model.generate(**request, max_new_tokens=tokens + SKIPPED, do_sample=False, pad_token_id=0, synced_gpus=False)
    return 1000 * statistics.mean(after - before for before, after in itertools.pairwise(times[SKIPPED:]))


def models(arguments: argparse.Namespace, mesh: Any) -> tuple[Any, Any]:
    if measuring.is_mock(mesh.device_type):
        stock = rehearsal.llama(rehearsal.LLAMA_8B, use_cache=True).bfloat16().to_empty(device="cuda")
    else:
        stock = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    if arguments.lora:
        config = peft.LoraConfig(r=arguments.lora, target_modules="all-linear", task_type="CAUSAL_LM")
        stock = peft.get_peft_model(stock, config)
    return stock.eval().to(mesh.device_type), tpcompile.parallelize(copy.deepcopy(stock), mesh)


def race(arguments: argparse.Namespace, mesh: Any) -> None:
    (stock, ours), is_first = models(arguments, mesh), dist.get_rank() == 0
    sizes, generator = (arguments.rows, arguments.prompt), torch.Generator().manual_seed(0)
    ids = torch.randint(stock.config.vocab_size, sizes, generator=generator)
    mask = (torch.arange(arguments.prompt) >= torch.arange(arguments.rows)[:, None] % 4).long()
    batch = {"input_ids": ids.to(mesh.device_type), "attention_mask": mask.to(mesh.device_type)}
    if is_first:
        print("| Cache | Stock, ms | Ours, ms | Ratio | Range |\n|---|---|---|---|---|")
    for cache in arguments.caches:
        request, rounds = batch | {"cache_implementation": cache}, []
        for _ in range(arguments.repeats + 1):  # the first round compiles
            theirs = milliseconds(stock, request | {"disable_compile": True}, arguments.tokens) if is_first else 1.0
            dist.all_reduce(torch.zeros(1))
            dist.all_reduce(own := torch.tensor(milliseconds(ours, request, arguments.tokens)), dist.ReduceOp.MAX)
            rounds.append((theirs, own.item(), own.item() / theirs))
        theirs, own, ratio = map(statistics.median, zip(*rounds[1:], strict=True))
        ratios = sorted(each[-1] for each in rounds[1:])
        if is_first:
            print(
                f"| {cache} | {theirs:.1f} | {own:.1f} | {ratio:.2f} | {ratios[0]:.2f} to {ratios[-1]:.2f} |",
                flush=True,
            )


def main() -> None:
    arguments = parse_arguments()
    transformers.logging.set_verbosity_error()
    sizes = {axis: getattr(arguments, axis) for axis in ("dp", "tp", "cp")}
    is_mock = torch.cuda.is_available() and measuring.is_mock("cuda")
    with rehearsal.mesh_of(**sizes) if is_mock else contextlib.nullcontext(tpcompile.init_mesh(**sizes)) as mesh:
        race(arguments, mesh)


if __name__ == "__main__":
    main()
