"""The workloads of the race: a model, a batch, and the systems that run them."""

from dataclasses import dataclass, replace
from typing import Any

import batches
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


def _quantize(model: Any) -> None:
    from bitsandbytes.nn import Linear4bit

    blocks, model.is_loaded_in_4bit = model.get_decoder().layers, True
    for name, linear in [each for each in blocks.named_modules() if isinstance(each[1], torch.nn.Linear)]:
        storage = {"quant_type": "nf4", "quant_storage": linear.weight.dtype, "compress_statistics": False}
        layer = Linear4bit(*linear.weight.shape[::-1], False, **storage)
        layer.weight.data = linear.weight.data.cpu()
        blocks.set_submodule(name, layer.to(linear.weight.device))


@dataclass(frozen=True)
class Workload:
    config: dict[str, Any]
    #: The systems that race by default. The others' ratios refer to the first.
    systems: list[str]
    #: Of the whole batch, which dp ranks share out.
    rows: int = 4
    tokens: int = 256
    #: An arrangement of `batches.drawn`.
    kind: str = "full"
    lora: bool = False
    #: Whether the base's linears are NF4. Their codes pose as floats, as FSDP needs.
    quantized: bool = False
    #: Whether the trained weights are fp32 and all work bf16, as FSDP's mixed precision has it.
    mixed: bool = False
    ranks: int = 2
    #: Whether only the first rank runs, under torch's fake process group, whose collectives send nothing.
    fake: bool = False
    #: Whether the layers are as many times fewer as the ranks, so that each GPU holds as much of the blocks.
    scales: bool = False
    #: The layers that are left at the tiny size.
    smoke_layers: int = 1

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.config

    @property
    def micro_batches(self) -> int:
        """Of every pipeline. It is our default."""
        return min(4 * self.ranks, self.rows)

    def dtype_on(self, device: str) -> torch.dtype:
        """Return the base's dtype. PEFT keeps adapters in fp32."""
        return torch.bfloat16 if device == "cuda" and (self.lora or not self.mixed) else torch.float32

    def base(self, device: str) -> Any:
        """Build the model without adapters, with the same random weights on every rank."""
        torch.manual_seed(0)
        with torch.device(device):
            config = transformers.AutoConfig.for_model("qwen3_moe" if self.has_experts else "llama", **self.config)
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

    def batch(self) -> batches.Batch:
        """Draw the whole batch. A lone rank gets words of its own share, since no peer adds the table's other rows."""
        words = self.config["vocab_size"] // (self.ranks if self.fake else 1)
        return batches.drawn(self.kind, self.rows, self.tokens, words)

    def with_layers(self, layers: int) -> "Workload":
        return replace(self, config=self.config | {"num_hidden_layers": layers})

    def on(self, ranks: int) -> "Workload":
        layers = self.config["num_hidden_layers"]
        return replace(self, ranks=ranks).with_layers(max(1, layers * ranks // self.ranks) if self.scales else layers)

    def shrunk(self) -> "Workload":
        config = _llama(64, self.smoke_layers, 8, 8, 64, 128, self.config["tie_word_embeddings"])
        return replace(self, config=config | (_experts(8, 2, 32, 8) if self.has_experts else {}), tokens=64)


_SMALL = _llama(512, 4, 8, 4, 1408, 32_000)
_FEW_WORDS = _SMALL | {"vocab_size": 4096}
#: Its head has 15% of the products. That of Llama 3.1 8B has 7%, and that of Llama 3.2 1B 21%.
_EIGHT_LAYERS = _SMALL | {"num_hidden_layers": 8, "vocab_size": 8192}
_SMOL = _llama(576, 30, 9, 3, 1536, 49_152, tied=True)
_1B = _llama(2048, 16, 32, 8, 8192, 128_256, tied=True)
_8B = _llama(4096, 32, 32, 8, 14_336, 128_256)
#: Four layers of Qwen3-30B-A3B.
_WIDE_MOE = _llama(2048, 4, 32, 4, 6144, 151_936) | _experts(128, 8, 768, 128)

_ALONE = ["dense+compile", "dense+compile+chunked", "ours-tp"]
_TP = ["dtensor+compile", "dtensor+compile+chunked", "ours-tp"]
_SP = ["dtensor+compile+sp", "dtensor+compile+sp+chunked", "ours-tp+sp"]
_DP = ["fsdp2+compile", "fsdp2+compile+chunked", "ours-dp"]
_PP = ["1f1b+compile", "1f1b+compile+whole", "ours-pp"]
_OTHERS = ["hf_plan+compile", "dense+compile", "fsdp2+compile+keep", "ours-dp+keep"]
_PACKED = ["dtensor+compile+packed", "fsdp2+compile+packed"]
_RANK: dict[str, Any] = {"ranks": 8, "fake": True}
_NODE: dict[str, Any] = {"ranks": 8, "scales": True}

SUITES = {
    "cpu": {
        "llama": Workload(_SMALL, [*_TP, *_DP, *_SP, *_OTHERS]),
        "llama-lora": Workload(_SMALL, ["hf_plan+compile", "ours-tp", *_DP], lora=True),
        "llama-qlora": Workload(_SMALL, [*_DP, "ours-tp"], lora=True, quantized=True),
        "smol-lora": Workload(_SMOL, _DP, lora=True),
        "llama-10x-tokens": Workload(_SMALL, _TP, 10, 1024),
        "llama-10x-depth": Workload(_SMALL | {"num_hidden_layers": 40}, ["dtensor+compile", "ours-tp", *_DP[::2]]),
        "packed": Workload(_SMALL, [*_TP, *_DP], 2, 2048, "packed"),
        "long": Workload(_FEW_WORDS, [*_TP, "ours-cp"], 1, 4096),
        "chat": Workload(_FEW_WORDS, [*_TP, *_DP, *_PACKED], 8, 512, "chat"),
        "groups": Workload(_FEW_WORDS, [*_TP, *_DP], 8, 512, "groups"),
        "moe": Workload(
            _FEW_WORDS | _experts(32, 4, 256, 64), ["hf_plan+compile", "ours-tp", "hf_fsdp+compile", "ours-ep"]
        ),
        "pipeline": Workload(_EIGHT_LAYERS, [*_PP, "ours-tp"], 8, 512, smoke_layers=4),
    },
    "cuda": {
        "llama-1b": Workload(_1B, _ALONE, 4, 2048, ranks=1),
        "chat-1b": Workload(_1B, [*_ALONE, "dense+compile+packed"], 8, 1024, "chat", ranks=1),
        "groups-1b": Workload(_1B, _ALONE, 8, 1024, "groups", ranks=1),
        "moe-3b": Workload(_WIDE_MOE, _ALONE, 2, 4096, ranks=1),
        "llama-8b-rank": Workload(_8B, [*_TP, *_SP], 2, 4096, **_RANK),
        "llama-8b-lora-rank": Workload(_8B, ["ours-tp", "ours-tp+sp"], 2, 4096, lora=True, mixed=True, **_RANK),
        "llama-8b-cp-rank": Workload(_8B, [*_SP, "ours-cp"], 1, 16_384, **_RANK),
        "llama-8b-dp-rank": Workload(_8B, _DP, 8, 4096, mixed=True, **_RANK),
        "llama-8b-lora-dp-rank": Workload(_8B, _DP, 8, 4096, lora=True, mixed=True, **_RANK),
        "llama-8b-fp32-lora-dp-rank": Workload(_8B, _DP, 8, 4096, lora=True, **_RANK),
        "llama-8b-qlora-dp-rank": Workload(_8B, _DP, 8, 4096, lora=True, quantized=True, mixed=True, **_RANK),
        "chat-8b-dp-rank": Workload(_8B, [*_DP, "fsdp2+compile+packed"], 64, 512, "chat", mixed=True, **_RANK),
        "groups-8b-dp-rank": Workload(_8B, _DP, 64, 512, "groups", mixed=True, **_RANK),
    },
    "node": {
        "llama-8b-dp": Workload(_8B, _DP[::2], 8, 4096, mixed=True, **_NODE),
        "llama-8b-tp": Workload(_8B, _SP[::2], 2, 4096, **_NODE),
        "llama-8b-cp": Workload(_8B, ["dtensor+compile+sp", "ours-cp"], 1, 16_384, **_NODE),
        "moe-ep": Workload(_WIDE_MOE | {"num_hidden_layers": 8}, ["hf_fsdp+compile", "ours-ep"], 8, 4096, **_NODE),
    },
}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}
