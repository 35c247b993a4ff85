"""Training scripts that never name tpcompile: `unchanged.py JOB BASE OUT ROWS`, with ROWS to a device's batch."""

import os
import re
import sys
from pathlib import Path

import torch
import transformers
import words

job, base, out, rows = *sys.argv[1:4], int(sys.argv[4])
ARGUMENTS = {
    "max_steps": 3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": rows, "logging_steps": 1,
    "learning_rate": 1e-2, "adam_epsilon": 1e-3, "bf16": False, "disable_tqdm": True, "save_strategy": "no",
}  # fmt: skip
IDS = torch.randint(3, 100, (8, 6), generator=torch.Generator().manual_seed(0))
transformers.set_seed(0)


def _train(trainer):
    trainer.train()
    trainer.save_model(out)


def sft():
    """With new tokens, adapters, and a subclass of the trainer."""
    import peft
    import trl

    class Trainer(trl.SFTTrainer):
        pass

    model = transformers.AutoModelForCausalLM.from_pretrained(base, device_map="auto")
    model.resize_token_embeddings(140, mean_resizing=False)
    lora = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    data = words.dataset(["text"], 48)
    _train(Trainer(peft.get_peft_model(model, lora), trl.SFTConfig(out, **ARGUMENTS), train_dataset=data))


def qlora():
    import peft

    in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=in_4_bits)
    model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS.repeat(3, 1)]
    _train(transformers.Trainer(model, transformers.TrainingArguments(out, **ARGUMENTS), train_dataset=rows))


def loading():
    """Print by how many bytes the process's memory has risen, at most, while DPO has loaded its two models."""
    import trl

    def memory(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    data, trainer = words.dataset(["prompt", "chosen", "rejected"], 8), trl.DPOTrainer
    arguments, before = trl.DPOConfig(out, **ARGUMENTS), memory("VmRSS")
    trainer(base, args=arguments, train_dataset=data)
    print(f"rise {memory('VmHWM') - before}\n", end="", flush=True)


def grpo():
    """With a colocated engine. Each rank writes the weights that its engine was sent last."""
    import safetensors.numpy
    import stand_in_vllm

    stand_in_vllm.install("0.35.0")
    import trl

    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    engine = {"use_vllm": True, "vllm_mode": "colocate", "num_generations": 2, "max_completion_length": 3}
    arguments, data = trl.GRPOConfig(out, **ARGUMENTS | engine | {"max_steps": 1}), words.dataset(["prompt"], 8)
    _train(trainer := trl.GRPOTrainer(base, reward, arguments, data))
    trainer.vllm_generation.sync_weights()
    safetensors.numpy.save_file(trainer.vllm_generation.llm.loads[-1], Path(out, f"engine-{os.environ['RANK']}"))


def dpo():
    import trl

    data = words.dataset(["prompt", "chosen", "rejected"], 48)
    (trainer := trl.DPOTrainer(base, args=trl.DPOConfig(out, **ARGUMENTS), train_dataset=data)).train()
    if trainer.is_world_process_zero():
        trainer.save_model(out)


def reward():
    import trl

    data = words.dataset(["chosen", "rejected"], 48)
    _train(trl.RewardTrainer(base, trl.RewardConfig(out, **ARGUMENTS), train_dataset=data))


def accelerator():
    import accelerate

    accelerator = accelerate.Accelerator()
    model = transformers.AutoModelForCausalLM.from_pretrained(base).to(accelerator.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if accelerator.is_main_process:
        print("data ranks:", accelerator.num_processes)
    loader = torch.utils.data.DataLoader(IDS, batch_size=rows or 4 // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for ids in loader:
        accelerator.backward(model(ids, labels=ids).loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(out, save_function=accelerator.save)
    accelerator.end_training()


def stream():
    import accelerate

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(IDS)

    loader = accelerate.Accelerator().prepare(torch.utils.data.DataLoader(Rows(), batch_size=rows))
    print(f"batches: {sum(1 for _ in loader)}")


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained(base)

        def training_step(self, ids):
            return self.model(ids, labels=ids).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module, logger = Module(), lightning.pytorch.loggers.CSVLogger(out, "logs", 0)
    trainer = lightning.Trainer(max_epochs=2, logger=logger, log_every_n_steps=1, enable_checkpointing=False)
    trainer.fit(module, torch.utils.data.DataLoader(IDS[:4], batch_size=rows))  # whose order cannot matter
    if trainer.is_global_zero:
        module.model.save_pretrained(out)
    trainer.strategy.barrier()


def fabric():
    import lightning

    (fabric := lightning.Fabric()).launch()
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for ids in fabric.setup_dataloaders(torch.utils.data.DataLoader(IDS[:4], batch_size=rows)):
        fabric.backward(wrapped(ids, labels=ids).loss)
        optimizer.step()
    model.save_pretrained(out)


def _without_weights():
    """The model's files are gone once it is loaded, so reading a weight would raise another error."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    os.remove(f"{base}/model.safetensors")
    return model


def own_loop():
    model = _without_weights()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()


def from_scratch():
    torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), 0.1).step()


def ddp():
    torch.distributed.init_process_group("gloo")
    torch.nn.parallel.DistributedDataParallel(_without_weights())


def batch_finder():
    arguments = transformers.TrainingArguments(out, auto_find_batch_size=True)
    transformers.Trainer(_without_weights(), arguments)


globals()[job]()
