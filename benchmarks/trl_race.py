"""An update of TRL's DPO or GRPO on SmolLM2-135M, under `tpcompile.hf.adapt` and under the stock trainer's DDP.

    torchrun --nproc-per-node 2 benchmarks/trl_race.py dpo

The text is Python's language reference, which comes with Python. GRPO is given its eight completions, so that the
update alone is timed. Both trainers take the same batches, one after the other, and
 their gradients' norms must agree.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

import datasets
import torch
import transformers
import trl

import tpcompile

MODEL, COMPLETIONS, WARM_UP = "HuggingFaceTB/SmolLM2-135M", 8, 3
WORDS = " ".join(topics[name] for name in sorted(topics)).split()


def passage(draw: random.Random, fewest: int, most: int) -> str:
    start = draw.randrange(len(WORDS) - most)
    return " " + " ".join(WORDS[start : start + draw.randint(fewest, most)])


def completions(prompts: list[str], trainer: Any) -> dict[str, Any]:
    draw, tokenize = random.Random(prompts[0]), trainer.processing_class
    texts = [passage(draw, 8, 32) for _ in prompts]
    return {"prompt_ids": tokenize(prompts).input_ids, "completion_ids": tokenize(texts).input_ids, "logprobs": None}


def reward(completion_ids: list[list[int]], **others: Any) -> list[float]:
    return [float(len(ids)) for ids in completion_ids]


class Watch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def train(kind: str, steps: int, device: str, adapt: Any) -> tuple[list[float], list[float]]:
    """Return each step's seconds and its gradient's norm."""
    draw, watch = random.Random(0), Watch()
    sizes = {"prompt": (40, 120), "chosen": (15, 70), "rejected": (15, 70)} if kind == "dpo" else {"prompt": (100, 140)}
    data = {name: [passage(draw, *size) for _ in range(64 * steps)] for name, size in sizes.items()}
    options = {"max_steps": steps, "logging_steps": 1, "save_strategy": "no", "gradient_checkpointing": False}
    options |= {"use_cpu": device == "cpu", "bf16": device != "cpu", "disable_tqdm": True}
    options |= {"model_init_kwargs": {"dtype": torch.float32}, "ddp_find_unused_parameters": False}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    given = {"train_dataset": datasets.Dataset.from_dict(data), "processing_class": tokenizer, "callbacks": [watch]}
    with tempfile.TemporaryDirectory() as folder:
        if kind == "dpo":
            config = trl.DPOConfig(folder, per_device_train_batch_size=2, **options)
            trainer = adapt(trl.DPOTrainer)(MODEL, args=config, **given)
        else:
            rows = {"per_device_train_batch_size": COMPLETIONS, "num_generations": COMPLETIONS}
            config = trl.GRPOConfig(folder, **rows, **options)
            trainer = adapt(trl.GRPOTrainer)(MODEL, reward, config, rollout_func=completions, **given)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return watch.seconds, [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["dpo", "grpo"])
    parser.add_argument("--repeats", type=int, default=5, help=f"timed steps, after {WARM_UP} that are not")
    given = parser.parse_args()
    mesh = tpcompile.init_mesh(dp=int(os.environ.get("WORLD_SIZE", 1)))
    systems = (lambda trainer: trainer), (lambda trainer: tpcompile.hf.adapt(trainer, mesh))
    (theirs, expected), (ours, norms) = (
        train(given.kind, WARM_UP + given.repeats, mesh.device_type, adapt) for adapt in systems
    )
    torch.testing.assert_close(norms, expected, rtol=1e-2 if mesh.device_type == "cpu" else 0.2, atol=0)
    ratios = [own / other for own, other in zip(ours[WARM_UP:], theirs[WARM_UP:], strict=True)]
    if torch.distributed.get_rank() == 0:
        stock, adapted = (statistics.median(each[WARM_UP:]) for each in (theirs, ours))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(
            f"{given.kind}: stock {stock:.2f} s, ours {adapted:.2f} s, ratio {statistics.median(ratios):.2f} ({spread})"
        )
        print(f"The first {WARM_UP} steps: stock {sum(theirs[:WARM_UP]):.0f} s, ours {sum(ours[:WARM_UP]):.0f} s")


if __name__ == "__main__":
    main()
