"""What a memory budget chooses on the mock GPU, the allocator's peak over three steps, and a step's counted time.

.venv-mock-gpu/bin/python tests/mock_gpu/launch.py benchmarks/mock_budget.py [CASE ...]
"""

import gc
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import tpcompile

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "mock_gpu"))
import counting
import rehearsal

SHAPES = {
    "8B": transformers.LlamaConfig(**rehearsal.LLAMA_8B),
    "mixture": transformers.Qwen3MoeConfig(num_experts=32, use_cache=False),
    "30B-A3B": transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, use_cache=False),
    "8x7B": transformers.MixtralConfig(use_cache=False),
    "70B": transformers.LlamaConfig(**rehearsal.LLAMA_70B),
    "3B": transformers.Qwen2Config(
        hidden_size=2048, intermediate_size=11_008, num_hidden_layers=36, num_attention_heads=16,
        num_key_value_heads=2, tie_word_embeddings=True, use_cache=False,
    ),
}  # fmt: skip
QLORA = {"lora": 16, "quantize": "nf4-double"}
ON_ATTENTION = peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
SP = {"sequence_parallel": True}
#: The shape, its adapters, the mesh, the options, and the rows and tokens of each batch.
CASES = {
    "8b-lora": ("8B", {"lora": 16}, {"dp": 8}, {"memory_budget": 40}, [(3, 4096)]),
    "8b-tp": ("8B", {}, {"dp": 4, "tp": 2}, SP | {"memory_budget": 30}, [(2, 3000), (2, 6000), (2, 9000)]),
    "8b-long": ("8B", {"lora": 16}, {"dp": 1}, {"memory_budget": 72}, [(1, 131_072), (1, 262_144)]),
    "70b-offloaded": ("70B", {}, {"dp": 8}, {"memory_budget": 36, "offload": True}, [(1, 4096)]),
    "8b-offloaded": ("8B", {}, {"dp": 1}, {"memory_budget": 20, "offload": True}, [(1, 2048), (4, 4096)]),
    "70b-qlora": ("70B", QLORA, {"tp": 2}, SP | {"memory_budget": 22}, [(1, 2048)]),
    "30b-qlora": ("30B-A3B", QLORA | {"lora": ON_ATTENTION}, {"dp": 1}, {"memory_budget": 22}, [(1, 2048)]),
    "30b-experts": ("30B-A3B", QLORA, {"dp": 1}, {"memory_budget": 22, "offload": True}, [(1, 2048)]),
    "mixture": ("mixture", {}, {"dp": 8}, {"memory_budget": 24}, [(1, 20_000)]),
    "8x7b": ("8x7B", {}, {"dp": 16, "tp": 4}, {"memory_budget": 30}, [(2, 6000), (2, 16_000)]),
    "3b": ("3B", {}, {"dp": 4}, {"memory_budget": 22}, [(2, 1000), (2, 2500), (2, 2700), (2, 7000)]),
}  # fmt: skip


def measure(name: str, shape: str, adapters: Any, sizes: Any, options: dict[str, Any], batches: Any) -> None:
    with rehearsal.mesh_of(**sizes) as mesh:
        model = rehearsal.built(SHAPES[shape], **adapters)
        tpcompile.parallelize(model, mesh, param_dtype=torch.bfloat16, strict=True, **options)
        step = rehearsal.training_step(rehearsal.as_if_loaded(model))
        for rows, tokens in batches:
            with rehearsal.traced() as trace:  # in which a collective holds its buffers until it is waited for
                for _ in range(3):
                    step(rehearsal.text(rows, tokens))
            peak, choices = trace.peak_bytes / rehearsal.GIB, tpcompile.explain(model).choices
            with (clock := counting.Clock(0.5)).running():
                step(rehearsal.text(rows, tokens))
            modes, kept = Counter(each.recompute for each in choices), sum(each.keeps_weights for each in choices)
            figures = (
                name,
                f"{rows} × {tokens:,}",
                modes["selective"],
                modes["full"],
                modes["tiles"],
                sum(each.on_host for each in choices),
                kept,
                options["memory_budget"],
            )
            print("|", " | ".join(map(str, figures)), f"| {peak:.1f} | {clock.milliseconds.total():,.0f} |", flush=True)


if __name__ == "__main__":
    print(
        "| Case | Tokens | Selective | Full | Tiles | On the host | Weights kept | Budget, GiB | Peak, GiB |"
        " Counted, ms |\n|" + "---|" * 10
    )
    for name in sys.argv[1:] or CASES:
        measure(name, *CASES[name])
        while gc.collect():
            pass
