"""`suggest`'s estimate of a rank's peak, beside the allocator's on the mock GPU.

.venv-mock-gpu/bin/python tests/mock_gpu/launch.py benchmarks/mock_estimate.py [CASE ...]
"""

import gc
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import tpcompile
from tpcompile.inspection import timing
from tpcompile.inspection.estimate import estimating

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "mock_gpu"))
import rehearsal

SHAPES = {
    "8B": transformers.LlamaConfig(**rehearsal.LLAMA_8B),
    "70B": transformers.LlamaConfig(**rehearsal.LLAMA_70B),
    "8x7B": transformers.MixtralConfig(use_cache=False),
}
SP, FULL = {"sequence_parallel": True}, {"recompute": "full"}
#: The shape, its adapters, the mesh, the options and a row's tokens.
CASES = {
    "8b-dp": ("8B", {}, {"dp": 16, "tp": 1}, {}, 2048),
    "8b-cp": ("8B", {}, {"dp": 2, "cp": 4, "tp": 2}, SP | {"recompute": "selective"}, 32_768),
    "8b-lora": ("8B", {"lora": 16}, {"dp": 4, "cp": 2, "tp": 1}, {"recompute": "selective"}, 16_384),
    "70b": ("70B", {}, {"dp": 16, "tp": 4}, SP | FULL, 8192),
    "70b-qlora": ("70B", {"lora": 16, "quantize": "nf4"}, {"dp": 1, "tp": 2}, SP | FULL, 2048),
    "mixture": ("8x7B", {}, {"dp": 8, "tp": 4}, SP, 4096),
}


def compare(shape: str, adapters: dict[str, Any], sizes: dict[str, int], options: dict[str, Any], tokens: int) -> str:
    model = rehearsal.built(SHAPES[shape], **adapters)
    with estimating(model, None, 1, tokens, torch.bfloat16, timing.DEVICES["h100"], 8) as estimate:
        estimated = estimate(sizes, options, accumulation=1).peak_bytes
    with rehearsal.mesh_of(**sizes) as mesh:
        tpcompile.parallelize(model, mesh, param_dtype=torch.bfloat16, strict=True, **options)
        step = rehearsal.training_step(rehearsal.as_if_loaded(model))
        peak = rehearsal.steady(step, rehearsal.text(tokens=tokens)).peak_bytes
    return f"{estimated / rehearsal.GIB:.1f} | {peak / rehearsal.GIB:.1f} | {estimated / peak - 1:+.0%}"


if __name__ == "__main__":
    print("| Case | Estimate, GiB | Peak, GiB | Error |\n|---|---|---|---|")
    for name in sys.argv[1:] or CASES:
        print(f"| {name} | {compare(*CASES[name])} |", flush=True)
        while gc.collect():
            pass
