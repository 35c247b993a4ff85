"""Fine-tune a large causal language model on a text file, with transformers' Trainer.

    torchrun --nproc-per-node 8 examples/recipe.py --model NAME --text FILE --output_dir out [--lora 16] [--tp 2]

It also takes every flag of `TrainingArguments`. See docs/guides/large-models.md.
"""

from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

import tpcompile


@dataclass
class Options:
    model: str = field(metadata={"help": "a hub name or a folder"})
    text: Path = field(metadata={"help": "a UTF-8 text file"})
    tokens: int = field(default=4096, metadata={"help": "tokens to a row"})
    tp: int = field(default=1, metadata={"help": "tensor-parallel ranks; the others are data-parallel"})
    dp_replicate: int = field(default=1, metadata={"help": "copies of the sharded model, usually one for each node"})
    lora: int | None = field(default=None, metadata={"help": "train only adapters of this rank"})
    checkpointing: bool = field(default=True, metadata={"help": "recompute each block in backward"})
    backend: str = field(default="inductor", metadata={"choices": ["inductor", "eager"]})


def main() -> None:
    parser = transformers.HfArgumentParser((Options, transformers.TrainingArguments))
    parser.set_defaults(use_cpu=not torch.cuda.is_available(), per_device_train_batch_size=1, logging_steps=10)
    # With the stock settings of these two, the host waits for the GPU in every step.
    parser.set_defaults(logging_nan_inf_filter=False, accelerator_config={"non_blocking": True})
    known, _ = transformers.HfArgumentParser(Options, add_help=False).parse_known_args()
    mesh = tpcompile.init_mesh(tp=known.tp, dp_replicate=known.dp_replicate)  # before the arguments start a group
    options, arguments = parser.parse_args_into_dataclasses()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    try:
        ids = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    if len(ids) < options.tokens:
        parser.error(f"the text has {len(ids)} tokens, fewer than one row. Lower --tokens.")
    rows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, options.tokens, options.tokens)]

    transformers.set_seed(arguments.seed)
    half = torch.float16 if arguments.fp16 else torch.bfloat16
    model = tpcompile.from_pretrained(
        options.model,
        mesh,
        options.lora,
        # A frozen base can stay in bf16. Weights that train need fp32, or small updates would round away.
        dtype=half if options.lora else torch.float32,
        param_dtype=half,
        sequence_parallel=True,
        backend=options.backend,
    )
    if options.checkpointing:
        model.gradient_checkpointing_enable()

    trainer = tpcompile.hf.Trainer(
        model, arguments, transformers.default_data_collator, rows, processing_class=tokenizer
    )
    trainer.train(arguments.resume_from_checkpoint)
    trainer.save_model()
    if options.lora:
        merged = Path(arguments.output_dir, "merged")
        tpcompile.export(merged, model, merge_lora=True)
        if arguments.should_save:
            tokenizer.save_pretrained(merged)


if __name__ == "__main__":
    main()
