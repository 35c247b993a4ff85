"""Fine-tune a causal language model on a text file, split over tp × dp.

    python examples/finetune.py [--model NAME] [--text FILE] [--tp N] [--dp N] [--cp N] [--pp N] [--lora]

Run directly, it starts one rank per GPU, or two gloo ranks where there is none. It also runs under torchrun.
"""

from __future__ import annotations

import argparse
import itertools
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers

import tpcompile

TINY = {
    "vocab_size": 256,
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
}
#: Models with random weights, which read bytes and need no download.
UNTRAINED = {
    "tiny": transformers.LlamaConfig(**TINY),
    "tiny-moe": transformers.MixtralConfig(**TINY, num_key_value_heads=6, num_local_experts=8),
    "untrained-1.7b": transformers.LlamaConfig(  # SmolLM2-1.7B's shape
        vocab_size=49_152, hidden_size=2048, intermediate_size=8192, num_hidden_layers=24, tie_word_embeddings=True
    ),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help=f"hub name, folder, or one of {', '.join(UNTRAINED)}")
    add("--text", type=Path, help="a UTF-8 text file (default: Python's reference manual)")
    add("--tp", type=positive, help="tensor-parallel ranks (default: all that --dp leaves)")
    add("--dp", type=positive, help="data-parallel ranks (default: all that --tp leaves, or 1)")
    add("--cp", type=positive, default=1, help="context-parallel ranks, which share a batch's tokens")
    add("--pp", type=positive, default=1, help="stages of a pipeline, each of which holds some of the blocks")
    add("--micro-batches", type=positive, help="the parts into which a pipeline cuts a batch (default: 4 a stage)")
    add("--expert-parallel", action="store_true", help="keep each expert on one dp rank, and send it its tokens")
    add("--lora", type=positive, nargs="?", const=16, metavar="RANK", help="train adapters only (default rank: 16)")
    add("--quantize", choices=["nf4", "fp4"], help="keep the base's linear layers in 4 bits; it needs --lora")
    add("--float8", action="store_true", help="multiply the large linear layers in 8 bits")
    add("--steps", type=positive, default=30, help="the step to stop at")
    add("--batch", type=positive, default=2, help="rows for each dp rank")
    add("--tokens", type=positive, default=128, help="tokens to a row")
    add("--lr", type=float, help="default: 1e-4, or 1e-3 with --lora or a tiny model")
    add("--backend", choices=["inductor", "eager"], default="inductor")
    add("--save", type=Path, metavar="FOLDER", help="write a checkpoint at the end")
    add("--resume", type=Path, metavar="FOLDER", help="go on from a checkpoint, on any mesh")
    add("--export", type=Path, metavar="FOLDER", help="write the model, or the adapter, for transformers or PEFT")
    arguments = parser.parse_args()
    if arguments.quantize and (not arguments.lora or arguments.model in UNTRAINED):
        parser.error("--quantize needs --lora, and a pretrained model")
    return arguments


def read_text(path: Path | None) -> str:
    try:
        return path.read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")


def load_tokenizer(name: str) -> Any:
    if name in UNTRAINED:
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {name}: {str(error).splitlines()[0]}\nWith no network, use --model tiny.")


def tokenize(arguments: argparse.Namespace, tokenizer: Any) -> torch.Tensor:
    text = read_text(arguments.text)
    ids = tokenizer(text, verbose=False).input_ids if tokenizer else list(text.encode())
    if len(ids) < 2 * arguments.tokens:
        sys.exit(f"The text has {len(ids)} tokens, but two rows take {2 * arguments.tokens}. Use fewer --tokens.")
    return torch.tensor(ids)


def launch(arguments: argparse.Namespace) -> int:
    tokenize(arguments, load_tokenizer(arguments.model))  # so that a mistake is reported once, not by every rank
    gpus, asked = torch.cuda.device_count(), (arguments.tp or 1) * (arguments.dp or 1) * arguments.cp * arguments.pp
    if asked > gpus > 0:
        sys.exit(f"--tp × --dp × --cp × --pp is {asked}, but this machine has {gpus} GPUs.")
    ranks = asked if arguments.tp and arguments.dp else max(asked, (gpus or 2) // asked * asked)
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // ranks))}
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.call([*torchrun, *local, *sys.argv], env=threads | dict(os.environ))


def param_dtype(device: str) -> torch.dtype | None:
    """bf16 on a GPU that has it, and fp16 on an older one, such as a T4."""
    if device != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def build(arguments: argparse.Namespace, mesh: Any) -> Any:
    lora = None
    if arguments.lora:
        import peft

        lora = peft.LoraConfig(r=arguments.lora, target_modules="all-linear", task_type="CAUSAL_LM")
    options = {"backend": arguments.backend, "param_dtype": param_dtype(mesh.device_type)}
    options |= {"expert_parallel": arguments.expert_parallel, "float8": arguments.float8}
    options["micro_batches"] = arguments.micro_batches
    if arguments.model in UNTRAINED:
        with torch.device(mesh.device_type):
            model = transformers.AutoModelForCausalLM.from_config(UNTRAINED[arguments.model])
        return tpcompile.parallelize(peft.get_peft_model(model, lora) if lora else model, mesh, **options)
    if arguments.quantize:
        in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=arguments.quantize)
        options["quantization_config"] = in_4_bits
    try:
        return tpcompile.from_pretrained(arguments.model, mesh, lora, dtype=torch.float32, **options)
    except OSError as error:
        sys.exit(f"Cannot load {arguments.model}: {str(error).splitlines()[0]}\nWith no network, use --model tiny.")


def peak_megabytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def train(arguments: argparse.Namespace) -> None:
    transformers.logging.disable_progress_bar()
    mesh = tpcompile.init_mesh(arguments.dp, arguments.tp, cp=arguments.cp, pp=arguments.pp)
    say = print if dist.get_rank() == 0 else lambda *_, **__: None
    tokenizer = load_tokenizer(arguments.model)
    ids = tokenize(arguments, tokenizer)
    torch.manual_seed(0)
    model = build(arguments, mesh).train()
    dtype = param_dtype(mesh.device_type) or torch.float32
    say(f"{arguments.model} in {dtype}, on {len(ids):,} tokens of text\n{tpcompile.summary(model)}\n", flush=True)

    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    lr = arguments.lr or (1e-3 if arguments.lora or arguments.model in ("tiny", "tiny-moe") else 1e-4)
    optimizer = torch.optim.AdamW(trainable, lr, fused=True)
    scaler = torch.amp.GradScaler(mesh.device_type, enabled=dtype == torch.float16)
    resumed = tpcompile.load(arguments.resume, model, optimizer) if arguments.resume else {"step": 0}
    if resumed.get("scaler"):
        scaler.load_state_dict(resumed["scaler"])
    done = resumed["step"]
    split = len(ids) - max(arguments.tokens, len(ids) // 20)
    training, held_out, dp = ids[:split], ids[split:], mesh["dp"].size()

    def batches(text: torch.Tensor, skip: int = 0) -> Iterator[torch.Tensor]:
        rows = text.unfold(0, arguments.tokens, max(1, arguments.tokens // 8))
        sampler = tpcompile.sampler(rows, mesh)

        def indices() -> Iterator[int]:
            for epoch in itertools.count():
                sampler.set_epoch(epoch)
                yield from sampler

        order = itertools.islice(indices(), skip * arguments.batch, None)
        while True:
            yield rows[list(itertools.islice(order, arguments.batch))].to(mesh.device_type, non_blocking=True)

    def loss_on(batch: torch.Tensor) -> torch.Tensor:
        return model(input_ids=batch, labels=batch, use_cache=False).loss

    losses, since = [], time.perf_counter()
    for step, batch in zip(range(done + 1, arguments.steps + 1), batches(training, done), strict=False):
        loss = loss_on(batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if step in (done + 1, arguments.steps) or step % 5 == 0:
            mean, seconds = torch.stack(losses).mean().item(), time.perf_counter() - since
            rate = f"{len(losses) * dp * arguments.batch * arguments.tokens / seconds:,.0f} tokens/s"
            rate = f"{seconds:.0f} s, with compiling" if step == done + 1 else rate
            # With gradients enabled, so that it runs the graph that is already compiled.
            unseen = loss_on(next(batches(held_out))).item()
            say(f"step {step:4}  loss {mean:.4f}  held out {unseen:.4f}  {rate}", flush=True)
            losses, since = [], time.perf_counter()

    peaks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(peaks, peak_megabytes(mesh.device_type))
    say("peak memory per rank: " + ", ".join(f"{peak:,.0f} MiB" for peak in peaks))
    if arguments.save:
        progress = {"step": max(done, arguments.steps), "scaler": scaler.state_dict()}
        tpcompile.save(arguments.save, model, optimizer, progress)
        say(f"saved to {arguments.save}")
    if arguments.export:
        tpcompile.export(arguments.export, model)
        if tokenizer and dist.get_rank() == 0:
            tokenizer.save_pretrained(arguments.export)
        say(f"exported to {arguments.export}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(parse_arguments())
    else:
        sys.exit(launch(parse_arguments()))
