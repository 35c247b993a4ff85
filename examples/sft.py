"""Supervised fine-tuning of SmolLM2 with TRL, on packed rows and LoRA adapters.

torchrun --nproc-per-node 2 examples/sft.py --data chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct

Each line of `--data` is a conversation: {"messages": [{"role": "user", "content": "..."}, ...]}. The model's tokenizer
needs a chat template for those. Without `--data` it learns the text of Python's own help topics. All of `SFTConfig`'s
fields are flags, such as `--max_steps 100`.
"""

from pydoc_data.topics import topics

import datasets
import peft
import trl

import tpcompile

parser = trl.TrlParser(trl.SFTConfig)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--data", help="A JSONL file of conversations.")
parser.add_argument("--dp", type=int, default=1)
parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")

mesh = tpcompile.init_mesh(dp=parser.parse_known_args()[0].dp)
on_cpu = mesh.device_type == "cpu"
parser.set_defaults(
    output_dir="sft", use_cpu=on_cpu, bf16=not on_cpu, packing=True, max_length=256, per_device_train_batch_size=2,
    learning_rate=1e-3, max_steps=20, logging_steps=5,
)  # fmt: skip
config, flags = parser.parse_args_and_config()

if flags.data:
    rows = datasets.Dataset.from_json(flags.data)
else:
    rows = datasets.Dataset.from_dict({"text": [part for text in topics.values() for part in text.split("\n\n")]})
trainer = tpcompile.hf.adapt(trl.SFTTrainer, mesh, backend=flags.backend)(
    model=flags.model,
    args=config,
    train_dataset=rows,
    peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
