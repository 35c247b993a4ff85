"""Tiny random transformers models, with an odd vocabulary, and batches for them."""

import torch
import transformers as hf
from parity import ROWS, TOKENS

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
}


def config_of(name, **changes):
    model_type, kind, options = MODELS[name]
    config = hf.AutoConfig.for_model(model_type, **({} if kind == "image" else _IDS), **{**options, **changes})
    for key, value in vars(config).items():
        if ("drop" in key or key.endswith("jitter_noise")) and isinstance(value, float) and key not in changes:
            setattr(config, key, 0.0)
    return config


def build(name, attention=None, **changes):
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
