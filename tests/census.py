"""Every text and image architecture of the installed transformers, shrunk by rule, against dense on tp=2.

python tests/census.py FILE [MODEL_TYPE ...]

It adds a line of JSON to FILE for each, skips those that FILE has, and prints what is not split with the reason.
"""

import json
import re
import resource
import sys
import warnings
from collections import Counter
from pathlib import Path

import parity
import torch
import transformers as hf
import zoo
from ranks import Ranks
from transformers.models.auto import modeling_auto

import tpcompile

#: An architecture counts as the first kind that it is.
KINDS = {
    "seq2seq": ("SEQ_TO_SEQ_CAUSAL_LM", hf.AutoModelForSeq2SeqLM),
    "masked": ("MASKED_LM", hf.AutoModelForMaskedLM),
    "causal": ("CAUSAL_LM", hf.AutoModelForCausalLM),
    "image": ("IMAGE_CLASSIFICATION", hf.AutoModelForImageClassification),
}
#: The first pattern that matches a field's name gives its integer's new value.
SIZES = {
    r".*vocab_size.*": zoo.VOCABULARY,
    r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers": 2,
    r"first_k_dense_replace|num_dense_layers|n_shared_experts|n_group|topk_group": 1,
    r"(\w+_)?(key_value|kv|key)_heads|(mamba_)?n_groups": 2,
    r"(qk_rope_head|qk_nope_head|rotary)_dim|.*(state_size|d_state|chunk_size)|sliding_window": 8,
    r".*(head_dim|d_head|d_kv|head_size|lora_rank|kv_channels)": 16,
    r"mamba_(n|num)_heads": 8,
    r"(\w+_)?heads?": 4,
    r"(\w+_)?experts_per_tok(en)?|moe_(top_?)?k": 2,
    r"(\w+_)?experts": 4,
    r"hidden_size|d_model|n_embd|dim|emb(ed|edding)?_(dim|size)|word_embed_proj_dim": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|d_inner|n_inner|hidden_dim|mlp_dim)\w*": 96,
    r"image_size": 32,
}
MOST_PARAMETERS, MOST_BYTES, MOST_WORK = 30e6, 10 * 2**30, 0.7


def _shrunk(config):
    """The keywords that make a small config, with no dropout."""
    changes, depth = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, hf.PreTrainedConfig):
            changes[name] = type(value)(**_shrunk(value))
        elif type(value) is int and size and value > 0:
            changes[name] = min(size, value) if "head" not in name or "kv" in name else size
        elif value is None and size and re.fullmatch(r"head_dim|vocab_size|.*experts.*", name):
            changes[name] = size
        elif type(value) is int and name.endswith("token_id"):
            changes[name] = value % 3
        elif type(value) is float and re.search("drop|jitter", name):
            changes[name] = 0.0
        elif name == "depths":
            changes[name] = [1] * len(value)
        elif isinstance(value, list) and len(value) == depth:  # two layers, of different kinds if there are any
            changes[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
    if getattr(config, "num_key_value_heads", 0) == getattr(config, "num_attention_heads", None):
        changes["num_key_value_heads"] = 4
    if "qk_rope_head_dim" in changes:  # latent attention has no groups, and works out its own head size
        changes = {name: size for name, size in changes.items() if name not in ("head_dim", "qk_head_dim")}
        changes["num_key_value_heads"] = 4
    return changes


def _built(model_type, kind):
    config = hf.AutoConfig.for_model(model_type, **_shrunk(hf.AutoConfig.for_model(model_type)))
    config.use_cache = False
    if kind == "seq2seq" and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 1
    return KINDS[kind][1].from_config(config, dtype=torch.float32).train()


def _batch(model, kind):
    if kind != "image":
        return zoo.batch(rows=2)
    side = getattr(model.config, "image_size", 32)
    sides, generator = [side] * 2 if isinstance(side, int) else side, torch.Generator().manual_seed(0)
    return {"pixel_values": torch.randn(2, 3, *sides, generator=generator), "labels": torch.tensor([0, 1])}


def _why_unfit(model_type, kind):
    """Why the small dense model cannot serve for a comparison, if it cannot."""
    try:
        with torch.device("meta"):
            if _built(model_type, kind).num_parameters() > MOST_PARAMETERS:
                return "it stays large"
        torch.manual_seed(0)
        model = parity.randomized(_built(model_type, kind))
        first, second = (model(**_batch(model, kind)).loss for _ in range(2))
        second.backward()
        return None if torch.equal(first, second) else "its loss is random, or NaN"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _work_share(mesh, model_type, kind, dtype, tolerance):
    dense, model = parity.pair(lambda: _built(model_type, kind).to(dtype), mesh, strict=False)
    batch = {name: each.to(dtype) if each.is_floating_point() else each for name, each in _batch(dense, kind).items()}
    return parity.compare_step(mesh, dense, model, batch, tolerance).work_share


def _compare(mesh, model_type, kind):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    with warnings.catch_warnings(record=True, action="always") as caught:
        if why := _why_unfit(model_type, kind):
            return {"outcome": "does not build", "why": why}
        try:
            work = _work_share(mesh, model_type, kind, torch.float32, 1e-3)
        except AssertionError:  # BatchNorm over a few values, for one, magnifies fp32's rounding
            try:
                work = _work_share(mesh, model_type, kind, torch.float64, 1e-6)
            except AssertionError as error:
                return {"outcome": "wrong", "why": str(error)}
    notes = [str(each.message).split("\n- ")[1] for each in caught if each.category is tpcompile.FallbackWarning]
    if notes or work > MOST_WORK:
        return {"outcome": "right", "work": round(work, 2), "why": notes[0] if notes else "too little is split"}
    return {"outcome": "split", "work": round(work, 2)}


def architectures():
    """Their kinds, by model type."""
    found = {}
    for kind, (mapping, _) in KINDS.items():
        found = dict.fromkeys(getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES"), kind) | found
    return dict(sorted(found.items()))


def take(ranks, path, model_types=()):
    """Return the file's lines by model type."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    results, kinds = {each["type"]: each for each in map(json.loads, lines)}, architectures()
    for model_type in (each for each in model_types or kinds if each not in results):
        kind = kinds[model_type]
        try:
            result = ranks.run(_compare, parity.TP2, model_type, kind)[0]
        except AssertionError as error:
            result = {"outcome": "fails", "why": str(error)[-5000:]}
        results[model_type] = {"type": model_type} | result
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(results[model_type]), file=file)
    return results


if __name__ == "__main__":
    import census  # so that the ranks find the functions by this name

    pool = Ranks(2)
    results = census.take(pool, Path(sys.argv[1]), sys.argv[2:]).values()
    pool.stop()
    for each in sorted(results, key=lambda each: each["outcome"]):
        if "why" in each:
            print(f"{each['type']}: {each['outcome']}. {each['why'].strip().splitlines()[-1][:200]}")
    print(counts := dict(Counter(each["outcome"] for each in results)))
    sys.exit("wrong" in counts or "fails" in counts)
