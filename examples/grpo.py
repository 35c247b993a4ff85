"""GRPO on SmolLM2 with TRL and LoRA adapters. Rollouts run on the split model.

torchrun --nproc-per-node 2 examples/grpo.py

It is rewarded for going on with digits. All of `GRPOConfig`'s fields are flags, such as `--max_steps 100`.
"""

import datasets
import peft
import trl

import tpcompile


def digits(completions: list[str], **others: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


parser = trl.TrlParser(trl.GRPOConfig)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--dp", type=int, default=1)
parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")

mesh = tpcompile.init_mesh(dp=parser.parse_known_args()[0].dp)
on_cpu = mesh.device_type == "cpu"
parser.set_defaults(
    output_dir="grpo", use_cpu=on_cpu, bf16=not on_cpu, per_device_train_batch_size=16, num_generations=8,
    max_completion_length=8, learning_rate=2e-3, max_steps=12, logging_steps=4,
)  # fmt: skip
config, flags = parser.parse_args_and_config()

prompts = [f"Number {number} is followed by" for number in range(10, 100)]
trainer = tpcompile.hf.adapt(trl.GRPOTrainer, mesh, backend=flags.backend)(
    model=flags.model,
    args=config,
    reward_funcs=digits,
    train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
    peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
