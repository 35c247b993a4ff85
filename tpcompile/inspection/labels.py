"""Ops and layers in the field's words."""

import re
from collections import Counter
from collections.abc import Iterable

from torch.fx import Node

from tpcompile.distributed import rng
from tpcompile.ops.quantized import quantized_product
from tpcompile.passes.ir.graph import arg, args_of

_WORDS = {
    "scaled_dot_product_attention": "attention", "sparse_attention": "attention", "chosen_attention": "attention",
    "head_loss": "head and loss", "head_scores": "head and scores", "cross_entropy_loss": "loss",
    "cross_entropy_rows": "loss", "global_mean": "mean", "wide_embedding": "embedding", "grouped_product": "experts",
    "copy": "copy (f)", "copy_bucket": "copy (f)", "reduce": "reduce (g)", "flat_gather": "gather weights",
    "release": "free weights", "scatter_tokens": "split tokens", "gather_tokens": "gather tokens",
    "exchange_tokens": "tokens ↔ heads", "defer": "deferred logits", "_to_copy": "cast", "Route": "route",
    "float8_linear": "float8 linear", "float8_grouped": "float8 experts", "float8_factor": "float8 scale",
    "to_float8": "cast to float8", "float8_block_linear": "float8 linear",
}  # fmt: skip
LEGEND = {
    "split tp, split cp": "The ranks along that axis hold different elements: as a rule, parts of the dense value.",
    "partial tp, partial cp": "Each of them holds one term of a sum.",
    "replicated": "Each holds the whole value. A box then gives only its shape.",
    "↻": "Backward runs the op again, so that forward need not save its result. Among cheap ops, Inductor has the "
    "last word.",
    "again:": "A collective of forward that runs again in backward. Bytes are what this rank puts in.",
    "back:": "A collective of backward itself: for a gradient, or to gather weights that were freed.",
    "copy (f), reduce (g)": "Megatron's pair: an all-reduce in backward, and one in forward.",
    "gather weights, free weights": "As in FSDP. Backward gathers them again where they were freed, and averages "
    "their gradients. Weights that dp and cp do not shard are only read.",
    "split tokens, gather tokens": "Where sequence or context parallelism begins and ends.",
    "tokens ↔ heads": "Context parallelism's all-to-all.",
    "route, dispatch, combine": "The all-to-alls that count the experts' tokens, send them, and bring them back.",
    "widened float8": "The weight is stored in 8 bits, and multiplied in the activations' dtype.",
    "head and loss": "The head, fused with the loss, so that the logits never exist whole.",
    "deferred logits": "They are computed only if you read them.",
}


def op_of(node: Node) -> str:
    """Return the name of the op, as torch and the passes have it."""
    target = args_of(node)[2] if node.target is rng.with_rank_rng else node.target
    return getattr(getattr(target, "overloadpacket", target), "__name__", str(target))


def word_for(node: Node) -> str:
    if node.target is quantized_product:
        stored = "4-bit" if arg(node, "scales") is None else "widened float8"
        return f"{stored} {'linear' if arg(node, 'offsets') is None else 'experts'}"
    return _WORDS.get(op_of(node), op_of(node))


def short_path(path: str) -> str:
    """Spell Dynamo's `L['self'].layers[0]` or `._modules['0']` as `named_modules` does."""
    path = re.sub(r"^L\['args'\]\[\d\]|^L\['\w+'\]|(\.forward)?(\.__self__)?\.inner(?=\.__self__)", "", path)
    path = re.sub(r"(\.__dict__\[._modules.\]|\._modules)(?=\[)|\.__self__", "", path)
    return re.sub(r"\['?([^]']+)'?\]", r".\1", path).lstrip(".")


def endings(paths: Iterable[str]) -> dict[str, str]:
    """Return for each path the shortest end that tells it from the others: `q_proj`, or `attn.c_proj`."""
    # PEFT's wrappers are left off, and an adapter keeps its layer: `q_proj.lora_A`.
    parts = {path: re.sub(r"(\.base_layer)+$|(\.lora_\w+).*", r"\2", path).split(".") for path in paths}
    counts = Counter(tuple(own[-length:]) for own in parts.values() for length in range(1, len(own) + 1))
    found = {}
    for path, own in parts.items():
        ends = [tuple(own[-length:]) for length in range(1 + own[-1].startswith("lora_"), len(own) + 1)]
        found[path] = next((".".join(end) for end in ends if counts[end] == 1), path)
    return found
