"""Tiny random transformers models, with an odd vocabulary, and batches for them."""

import contextlib

import peft
import pytest
import tokenizers
import torch
import transformers as hf
from packaging.version import Version
from parity import ROWS, TOKENS

import tpcompile

hf.logging.set_verbosity_error()
VOCABULARY, WIDTH, LAYERS = 131, 48, 2
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 100, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": WIDTH, "intermediate_size": 100, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
_GROUPED = {**_SIZES, "num_key_value_heads": 2}
_HEADS = {**_GROUPED, "head_dim": 12}
_GPT = {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": 4}
_BART = {"d_model": WIDTH, "decoder_start_token_id": 1} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": LAYERS, "attention_heads": 4, "ffn_dim": 100}.items()
}
_T5 = {"d_model": WIDTH, "d_kv": 12, "d_ff": 100, "num_layers": LAYERS, "num_heads": 4, "decoder_start_token_id": 1}
_IMAGE = {**_SIZES, "image_size": 16, "patch_size": 4, "num_labels": 5}
_SPEECH = {**_BART, "num_mel_bins": 6, "max_source_positions": TOKENS, "begin_suppress_tokens": None}
_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
_KINDS = {
    "causal": hf.AutoModelForCausalLM,
    "masked": hf.AutoModelForMaskedLM,
    "seq2seq": hf.AutoModelForSeq2SeqLM,
    "image": hf.AutoModelForImageClassification,
    "speech": hf.AutoModelForSpeechSeq2Seq,
}

#: name: (model type, kind, configuration)
MODELS = {
    "llama": ("llama", "causal", _GROUPED),
    "llama-tied": ("llama", "causal", {**_GROUPED, "tie_word_embeddings": True}),
    "llama-biases": ("llama", "causal", {**_GROUPED, "attention_bias": True, "mlp_bias": True}),
    "llama-1-kv-head": ("llama", "causal", {**_SIZES, "num_key_value_heads": 1}),
    "llama-9-heads": (
        "llama",
        "causal",
        {**_SIZES, "hidden_size": 54, "num_attention_heads": 9, "num_key_value_heads": 3},
    ),
    "qwen3": ("qwen3", "causal", _HEADS),
    "olmo2": ("olmo2", "causal", _GROUPED),
    "gemma2": ("gemma2", "causal", {**_HEADS, "sliding_window": 6, "final_logit_softcapping": 3.0}),
    "phi3": ("phi3", "causal", _GROUPED),
    "gpt2": ("gpt2", "causal", _GPT),
    "gpt-neox": ("gpt_neox", "causal", {**_SIZES, "rotary_pct": 0.5}),
    "bloom": ("bloom", "causal", {"hidden_size": WIDTH, "n_layer": LAYERS, "n_head": 4}),
    "falcon": ("falcon", "causal", {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 4}),
    "opt": ("opt", "causal", {**_SIZES, "ffn_dim": 100, "word_embed_proj_dim": WIDTH}),
    "bert": ("bert", "masked", _SIZES),
    "t5": ("t5", "seq2seq", _T5),
    "vit": ("vit", "image", _IMAGE),
    "whisper": ("whisper", "speech", _SPEECH),
    "mixtral": ("mixtral", "causal", {**_GROUPED, **_EXPERTS}),
    "mistral": ("mistral", "causal", {**_GROUPED, "sliding_window": 6}),
    "qwen2-moe": (
        "qwen2_moe",
        "causal",
        {
            **_GROUPED,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 100,
        },
    ),
    "qwen3-moe": ("qwen3_moe", "causal", {**_HEADS, **_EXPERTS, "moe_intermediate_size": 16}),
    "deepseek-moe": (
        "deepseek_v3",
        "causal",
        {
            **_SIZES,
            **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "moe_intermediate_size"], 16),
            **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "n_routed_experts"], 8),
            **dict.fromkeys(["num_experts_per_tok", "topk_group"], 2),
            "num_key_value_heads": 4,
            "n_group": 4,
            "first_k_dense_replace": 0,
        },
    ),
    "llama4": ("llama4_text", "causal", {**_HEADS, **_EXPERTS, "intermediate_size_mlp": 100}),
    "gemma3": ("gemma3_text", "causal", {**_HEADS, "num_key_value_heads": 1}),
    "cohere": ("cohere", "causal", {**_GROUPED, "use_qk_norm": True}),
    "phi": ("phi", "causal", _GROUPED),
    "stablelm": ("stablelm", "causal", {**_GROUPED, "partial_rotary_factor": 0.5, "qk_layernorm": True}),
    "starcoder2": ("starcoder2", "causal", _GROUPED),
    "granite": ("granite", "causal", {**_GROUPED, "logits_scaling": 4.0, "residual_multiplier": 0.5}),
    "glm4": ("glm4", "causal", _HEADS),
    "persimmon": ("persimmon", "causal", _SIZES),
    "gptj": ("gptj", "causal", {**_GPT, "rotary_dim": 4}),
    "codegen": ("codegen", "causal", {**_GPT, "rotary_dim": 4}),
    "gpt-bigcode": ("gpt_bigcode", "causal", _GPT),
    "gpt-neo": (
        "gpt_neo",
        "causal",
        {"hidden_size": WIDTH, "num_layers": LAYERS, "num_heads": 4, "attention_types": [[["global", "local"], 1]]},
    ),
    "mpt": ("mpt", "causal", {"d_model": WIDTH, "n_layers": LAYERS, "n_heads": 4}),
    "falcon-grouped": (
        "falcon",
        "causal",
        {
            "hidden_size": WIDTH,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": 4,
            "num_kv_heads": 2,
            "new_decoder_architecture": True,
        },
    ),
    "deepseek-v3": (
        "deepseek_v3",
        "causal",
        {
            **_SIZES,
            "num_key_value_heads": 4,
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 8,
            "v_head_dim": 12,
        },
    ),
    "gpt-oss": ("gpt_oss", "causal", {**_HEADS, **_EXPERTS, "intermediate_size": 16}),
    "xglm": ("xglm", "causal", {"d_model": WIDTH, "ffn_dim": 100, "num_layers": LAYERS, "attention_heads": 4}),
    "roberta": ("roberta", "masked", _SIZES),
    "albert": ("albert", "masked", {**_SIZES, "embedding_size": 16}),
    "distilbert": ("distilbert", "masked", {"dim": WIDTH, "hidden_dim": 100, "n_layers": LAYERS, "n_heads": 4}),
    "modernbert": ("modernbert", "masked", {**_SIZES, "cls_token_id": 1, "sep_token_id": 2}),
    "deberta-v2": (
        "deberta-v2",
        "masked",
        {**_SIZES, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    ),
    "mpnet": ("mpnet", "masked", _SIZES),
    "bart": ("bart", "seq2seq", _BART),
    "dinov2": ("dinov2", "image", _IMAGE),
    "beit": ("beit", "image", {**_IMAGE, "use_relative_position_bias": True}),
    "swin": (
        "swin",
        "image",
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 24,
            "depths": [2, 1],
            "num_heads": [2, 4],
            "window_size": 2,
            "num_labels": 5,
        },
    ),
}


IS_OLD = Version(hf.__version__) < Version("5.27")


def expected_breaks(name):
    """In transformers 5.17 these break the graph: they draw for LayerDrop when it is off, or copy their config."""
    breaks = IS_OLD and name in ("opt", "t5", "whisper", "bart", "xglm")
    return pytest.warns(tpcompile.FallbackWarning, match="graph break") if breaks else contextlib.nullcontext()


def config_of(name, **changes):
    model_type, kind, options = MODELS[name]
    config = hf.AutoConfig.for_model(model_type, **({} if kind == "image" else _IDS) | options | changes)
    for key, value in vars(config).items():
        if ("drop" in key or key.endswith("jitter_noise")) and isinstance(value, float) and key not in changes:
            setattr(config, key, 0.0)
    return config


def build(name, attention=None, layers=LAYERS, **changes):
    if layers != LAYERS:
        changes |= {key: layers for key in MODELS[name][2] if key.endswith(("layers", "n_layer"))}
    return _KINDS[MODELS[name][1]].from_config(config_of(name, **changes), attn_implementation=attention).train()


def batch(name="llama", seed=0, rows=ROWS, tokens=TOKENS, padded=True):
    """Rows of unequal length, so that dp ranks count different numbers of labels."""
    kind, generator = MODELS[name][1], torch.Generator().manual_seed(seed)
    if kind == "image":
        pixels = torch.randn(rows, 3, 16, 16, generator=generator)
        return {"pixel_values": pixels, "labels": torch.randint(5, (rows,), generator=generator)}
    ids = torch.randint(3, VOCABULARY, (rows, tokens), generator=generator)
    ids[:, 1] = _IDS["pad_token_id"]
    mask = torch.arange(tokens) < (tokens - 2 * torch.arange(rows)[:, None] * padded).clamp(min=3)
    labels = ids.masked_fill(~mask, -100)
    if kind == "speech":
        return {"input_features": torch.randn(rows, 6, 2 * TOKENS, generator=generator), "labels": labels}
    return {"input_ids": ids, "labels": labels} | ({"attention_mask": mask.long()} if padded else {})


def adapted(name, dtype=torch.float32, layers=LAYERS, **options):
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "fan_in_fan_out": name == "gpt2"} | options
    base = build(name, layers=layers).to(dtype)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def save_tiny_pretrained(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    build("llama", layers=1).save_pretrained(folder)
