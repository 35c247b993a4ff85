"""Any architecture of transformers, made small by rule, and a batch for it."""

import re

import torch
import transformers as hf
import zoo
from transformers.models.auto import modeling_auto

from tpcompile.capture.inputs import default_inputs

#: An architecture counts as the first kind that it is.
KINDS = {
    "seq2seq": ("SEQ_TO_SEQ_CAUSAL_LM", hf.AutoModelForSeq2SeqLM),
    "masked": ("MASKED_LM", hf.AutoModelForMaskedLM),
    "causal": ("CAUSAL_LM", hf.AutoModelForCausalLM),
    "image": ("IMAGE_CLASSIFICATION", hf.AutoModelForImageClassification),
}
#: It follows the type of a model that gets an image or a sound with its text.
WITH_MEDIA = "+media"
#: The ids that stand for media in the text. No other text has them.
PLACEHOLDERS = {"image": zoo.VOCABULARY, "audio": zoo.VOCABULARY + 1, "video": zoo.VOCABULARY + 2}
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
#: For models with media, whose towers are wider than their fields' names tell.
MEDIA_SIZES = {
    r".*vocab_size.*": zoo.VOCABULARY + len(PLACEHOLDERS),
    r"\w+_(hidden_size|embed_dim|output_dim)|projection_dim|output_channels|projector_input_dim": 64,
    r"depth": 2,
    r"patch_size": 8,
    r"mm_tokens_per_image": 4,
    r"max_source_positions": 32,
}


def _shrunk(config, sizes):
    """The keywords that make a small config, with no dropout."""
    changes, depth = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, hf.PreTrainedConfig):
            changes[name] = type(value)(**_shrunk(value, sizes))
        elif type(value) is int and size and value > 0:
            changes[name] = min(size, value) if "head" not in name or "kv" in name else size
        elif value is None and size and re.fullmatch(r"head_dim|vocab_size|.*experts.*", name):
            changes[name] = size
        elif sizes is not SIZES and (medium := re.fullmatch(r"(image|audio|video)_token_(id|index)", name)):
            changes[name] = PLACEHOLDERS[medium[1]]
        elif type(value) is int and re.search("token_(id|index)$", name):
            changes[name] = value % 3
        elif type(value) is float and re.search("drop|jitter", name):
            changes[name] = 0.0
        elif name == "rope_parameters" and value and "mrope_section" in (config.ignore_keys_at_rope_validation or ()):
            changes[name] = value | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
        elif name == "image_grid_pinpoints":
            changes[name] = [[32, 32]]
        elif re.fullmatch(r"\w+_indexes|vision_feature_layers", name) and value:
            changes[name] = [1] if name.endswith("indexes") else [-1, -2]
        elif name == "depths":
            changes[name] = [1] * len(value)
        elif isinstance(value, list) and len(value) == depth:  # two layers, of different kinds if there are any
            changes[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
    if getattr(config, "num_key_value_heads", 0) == getattr(config, "num_attention_heads", None):
        changes["num_key_value_heads"] = 4
    if "qk_nope_head_dim" in changes:  # latent attention has no groups, and works out its own head size
        changes = {name: size for name, size in changes.items() if name not in ("head_dim", "qk_head_dim")}
        changes["num_key_value_heads"] = 4
    return changes


def built(name):
    model_type, kind = name.removesuffix(WITH_MEDIA), architectures()[name]
    sizes = SIZES | MEDIA_SIZES if kind == "media" else SIZES
    config = hf.AutoConfig.for_model(model_type, **_shrunk(hf.AutoConfig.for_model(model_type), sizes))
    config.use_cache = config.get_text_config().use_cache = False
    if (kind == "seq2seq" or config.is_encoder_decoder) and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 1
    return (
        (hf.AutoModelForMultimodalLM if kind == "media" else KINDS[kind][1])
        .from_config(config, dtype=torch.float32)
        .train()
    )


def architectures():
    """Their kinds, by name."""
    found = {}
    for kind, (mapping, _) in KINDS.items():
        found = dict.fromkeys(getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES"), kind) | found
    found |= {each + WITH_MEDIA: "media" for each in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES}
    return dict(sorted(found.items()))


def batch(model, name, rows=2, grid=(4, 4)):
    if (kind := architectures()[name]) == "media":
        made_up = default_inputs(model, rows, labels=True, grid=grid)
        assert made_up and {"pixel_values", "input_features"} & set(made_up[1]), "its media have a form of their own"
        return made_up[1] | {"attention_mask": torch.ones_like(made_up[1]["input_ids"])}
    if kind != "image":
        return zoo.batch(rows=rows)
    side = getattr(model.config, "image_size", 32)
    sides, generator = [side] * 2 if isinstance(side, int) else side, torch.Generator().manual_seed(0)
    return {"pixel_values": torch.randn(rows, 3, *sides, generator=generator), "labels": torch.arange(rows) % 2}
