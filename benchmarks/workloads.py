"""The models and batches of the race."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers


def _llama(width: int, layers: int, heads: int, kv_heads: int, neurons: int, words: int, tied: bool = False) -> dict:
    return {
        "hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "intermediate_size": neurons, "vocab_size": words,
        "tie_word_embeddings": tied, "use_cache": False,
    }  # fmt: skip


def _experts(count: int, chosen: int, neurons: int, head: int) -> dict:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": neurons, "head_dim": head}


@functools.cache
def _documents(tokens: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's place in its document, and whether that is in the first half."""
    lengths = torch.tensor([0, 300, 440, 860, 1116, 1206, 1536, 1736, 2048]).mul(tokens).floor_divide(2048).diff()
    places = torch.cat([torch.arange(length) for length in lengths])
    return places.to(device), (places < lengths.repeat_interleave(lengths) // 2).to(device)


def _quantize(model: Any) -> None:
    from bitsandbytes.nn import Linear4bit

    blocks, model.is_loaded_in_4bit = model.get_decoder().layers, True
    for name, linear in [each for each in blocks.named_modules() if isinstance(each[1], torch.nn.Linear)]:
        layer = Linear4bit(*linear.weight.shape[::-1], False, quant_type="nf4", quant_storage=linear.weight.dtype)
        layer.weight.data = linear.weight.data.cpu()
        blocks.set_submodule(name, layer.to(linear.weight.device))


@dataclass(frozen=True)
class Workload:
    config: dict[str, Any]
    #: The systems that race by default, and the one that the others' ratios refer to.
    systems: list[str] = field(default_factory=list)
    rows: int = 4
    tokens: int = 256
    lora: bool = False
    ranks: int = 2
    #: Whether only the first rank runs, under torch's fake process group, whose collectives send nothing.
    fake: bool = False
    #: Whether the weights are fp32 and the work bf16, as FSDP's mixed precision has it.
    mixed: bool = False
    #: Whether a row is eight documents, and only the second half of each counts.
    packed: bool = False
    #: Whether the base's linears are NF4. Their codes pose as floats, as FSDP needs.
    quantized: bool = False

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.config

    @property
    def model_type(self) -> str:
        return "qwen3_moe" if self.has_experts else "llama"

    def dtype_on(self, device: str) -> torch.dtype:
        return torch.bfloat16 if device == "cuda" and not self.mixed else torch.float32

    def base(self, device: str) -> Any:
        """With random weights."""
        torch.manual_seed(0)
        with torch.device(device):
            config = transformers.AutoConfig.for_model(self.model_type, **self.config)
            return transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype_on(device)).train()

    def adapted(self, model: Any) -> Any:
        if not self.lora:
            return model
        import peft

        if self.quantized:
            _quantize(model)
        return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))

    def build(self, device: str) -> Any:
        return self.adapted(self.base(device))

    def batch(self, device: str) -> torch.Tensor:
        """A lone rank gets words of its own share, since no peer adds the others' rows of the table."""
        generator = torch.Generator().manual_seed(0)
        words = self.config["vocab_size"] // (self.ranks if self.fake else 1)
        return torch.randint(words, (self.rows, self.tokens), generator=generator).to(device)

    def inputs(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        if not self.packed:
            return {"input_ids": ids, "labels": ids}
        places, is_prompt = _documents(ids.shape[1], ids.device)
        return {"input_ids": ids, "position_ids": places.expand_as(ids), "labels": ids.masked_fill(is_prompt, -100)}

    def shrunk(self) -> "Workload":
        config = _llama(64, 1, 8, 8, 64, 128, self.config["tie_word_embeddings"])
        return replace(self, config=config | (_experts(8, 2, 32, 8) if self.has_experts else {}), tokens=32)


_SMALL = _llama(512, 4, 8, 4, 1408, 32_000)
_1B = _llama(2048, 16, 32, 8, 8192, 128_256, tied=True)
_8B = _llama(4096, 32, 32, 8, 14_336, 128_256)
_MOE = _SMALL | {"vocab_size": 4096} | _experts(32, 4, 256, 64)
#: Four layers of Qwen3-30B-A3B.
_WIDE_MOE = _llama(2048, 4, 32, 4, 6144, 151_936) | _experts(128, 8, 768, 128)
_PEERS = [f"{name}{how}" for name in ("dtensor", "hf_plan", "fsdp2", "dense") for how in ("+compile", "")]
WORKLOADS = {
    "llama": Workload(_SMALL, [*_PEERS, "ours-tp", "ours-tp+sp", "ours-dp", "ours-dp+keep"]),
    "llama-lora": Workload(_SMALL, ["hf_plan+compile", "ours-tp", "fsdp2+compile", "ours-dp"], lora=True),
    "llama-qlora": Workload(_SMALL, ["fsdp2", "ours-dp", "ours-tp"], lora=True, quantized=True),
    "smol-lora": Workload(_llama(576, 30, 9, 3, 1536, 49_152, tied=True), ["fsdp2+compile", "ours-dp"], lora=True),
    "llama-10x-tokens": Workload(_SMALL, ["dtensor+compile", "ours-tp", "ours-tp+sp"], rows=10, tokens=1024),
    "llama-10x-depth": Workload(
        _SMALL | {"num_hidden_layers": 40}, ["dtensor+compile", "ours-tp", "fsdp2+compile", "ours-dp"]
    ),
    "packed": Workload(_SMALL, ["dtensor+compile", "ours-tp", "fsdp2+compile", "ours-dp"], 2, 2048, packed=True),
    "long": Workload(_SMALL | {"vocab_size": 4096}, ["dtensor+compile", "ours-tp", "ours-tp+sp", "ours-cp"], 1, 4096),
    "moe": Workload(_MOE, ["hf_plan+compile", "ours-tp", "hf_fsdp+compile", "ours-ep", "ours-dp"]),
    "moe-3b": Workload(_WIDE_MOE, ["dense+compile", "ours-tp"], 2, 4096, ranks=1),
    "llama-1b": Workload(_1B, ["dense+compile", "dense", "ours-tp"], 4, 2048, ranks=1),
    "llama-8b-rank": Workload(_8B, ["dtensor+compile", "ours-tp", "ours-tp+sp"], 2, 4096, ranks=8, fake=True),
    "llama-8b-cp-rank": Workload(_8B, ["dtensor+compile", "ours-tp+sp", "ours-cp"], 1, 16_384, ranks=8, fake=True),
    "llama-8b-dp-rank": Workload(_8B, ["fsdp2+compile", "ours-dp"], 8, 4096, ranks=8, fake=True, mixed=True),
    "llama-8b-lora-dp-rank": Workload(_8B, ["fsdp2+compile", "ours-dp"], 8, 4096, lora=True, ranks=8, fake=True),
}
#: What runs by default: on the CPU, and on one GPU.
SUITES = {"cpu": list(WORKLOADS)[:9], "cuda": list(WORKLOADS)[9:]}
