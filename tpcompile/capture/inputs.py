"""Made-up inputs, for a model that describes its own as transformers' models do. They use no global RNG state."""

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tpcompile.capture.guessing import Guessing
from tpcompile.capture.trace import Arguments, trace_with
from tpcompile.compat import dynamo
from tpcompile.compat.modules import without_input_checks
from tpcompile.distributed import Axes
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.graph import aten

#: The fewest tokens of text beside an image or a sound.
_TEXT = 8


def as_arguments(inputs: Any) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def default_inputs(
    model: Any, rows: int = 2, tokens: int = 7, labels: bool = False, grid: tuple[int, int] = (8, 8)
) -> Arguments | None:
    """Return a batch, or `None` for a model that does not describe one.

    A model that takes images or sounds beside its text gets one in each row, if it takes one of the usual forms. An
    image has `grid` patches, where the config leaves that open.
    """
    config: Any = getattr(model, "config", None)
    name = getattr(model, "main_input_name", None)
    for medium, media in _media(model, rows, grid) if "input_ids" in _parameters(model) else ():
        if fitted := _fitted(model, medium, media, (rows, tokens, labels), math.prod(grid) // 4):
            return (), fitted
    if name == "input_ids":
        inputs: Any = {}
    elif name == "pixel_values" and isinstance(getattr(config, "image_size", None), int):
        inputs = {name: _pixels(model, config, rows)}
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        inputs = {name: _sounds(model, config, rows)}
    else:
        return None
    text = _text(model, _ids(model, rows, tokens), labels)
    if labels and "use_cache" in _parameters(model):  # as in training
        inputs["use_cache"] = False
    return (), inputs | {key: ids for key, ids in text.items() if key != "input_ids" or key == name}


def _parameters(model: Any) -> list[str]:
    base = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    return list(inspect.signature(base.forward).parameters) if hasattr(type(base), "base_model_prefix") else []


def _noise(model: Any, rows: int, *sizes: int) -> Tensor:
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    distinct = rows if rows <= 8 else 1  # a large batch is only ever traced
    noise = torch.randn(distinct, *sizes, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")
    return noise.expand(rows, *sizes)


def _pixels(model: Any, config: Any, rows: int) -> Tensor:
    side = getattr(config, "image_size", None) or 32
    return _noise(model, rows, getattr(config, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side))


def _sounds(model: Any, config: Any, rows: int) -> Tensor:
    return _noise(model, rows, getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 32))


def _ids(model: Any, rows: int, tokens: int) -> Tensor:
    """Return ids, none of which stands for a medium."""
    whole: Any = getattr(model, "config", None)
    config = whole.get_text_config() if hasattr(whole, "get_text_config") else whole
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(getattr(config, "vocab_size", 2), (rows, tokens), generator=generator, device="cpu")
    fields = getattr(whole, "__dict__", {})
    taken = [each for name, each in fields.items() if re.search("(image|audio|video|vision).*token_i", name)]
    for each in filter(lambda each: isinstance(each, int), taken):
        ids.masked_fill_(ids == each, next(free for free in range(len(taken) + 1) if free not in taken))
    return ids


def _text(model: Any, ids: Tensor, labels: bool) -> dict[str, Tensor]:
    inputs = {"input_ids": ids}
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = ids.clone()
    if labels and hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None:
        inputs["labels"] = ids.clone()
    return inputs


def _media(model: Any, rows: int, grid: tuple[int, int]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield the forms in which transformers' processors give one image or sound for each row."""
    names = _parameters(model)
    vision, audio = (getattr(model.config, f"{each}_config", None) or model.config for each in ("vision", "audio"))

    def each_row(**values: Any) -> dict[str, Tensor]:
        return {name: torch.tensor([value] * rows, device="cpu") for name, value in values.items() if name in names}

    if "image_grid_thw" in names:
        patch, frames = getattr(vision, "patch_size", 1), getattr(vision, "temporal_patch_size", 1)
        grids = each_row(image_grid_thw=[1, *grid], image_merge_sizes=2)
        for sizes in [(3 * frames * patch**2,), (3, patch, patch)] if isinstance(patch, int) else ():
            yield "image", {"pixel_values": _noise(model, rows, math.prod(grid), *sizes).flatten(0, 1)} | grids
    elif "pixel_values" in names:
        pixels = _pixels(model, vision, rows)
        for images in (pixels, pixels[:, None]):
            yield "image", {"pixel_values": images} | each_row(qformer_input_ids=[5, 6, 7])
        if sizes_of_images := each_row(image_sizes=list(pixels.shape[2:])):
            for images in (pixels, *(torch.stack([pixels] * tiles, 1) for tiles in (2, 3))):
                yield "image", {"pixel_values": images} | sizes_of_images
    if "input_features" in names:
        sounds = _sounds(model, audio, rows)
        masks = each_row(**dict.fromkeys(["feature_attention_mask", "input_features_mask"], [1] * sounds.shape[2]))
        for features in (sounds, sounds.mT):
            yield "audio", {"input_features": features} | masks


class _Counting(Guessing):
    """It notes how many rows the model first writes into its text's embeddings."""

    count: int | None = None

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        writes = op in (aten.masked_scatter.default, aten.masked_scatter_.default, aten.index_put_.default)
        if writes and self.count is None and args[0].ndim == 3 and args[0].is_floating_point() and args[2].ndim > 1:
            self.count = args[2].numel() // args[0].shape[-1]
        return super().run_op(op, args, kwargs)


def _fitted(
    model: Any, medium: str, media: dict[str, Tensor], text: tuple[int, int, bool], count: int
) -> dict[str, Tensor] | None:
    """Return the media with a text that has as many placeholders as they need, if the model can be traced on that."""
    (rows, tokens, labels), cpu = text, torch.device("cpu")
    placeholder = getattr(model.config, f"{medium}_token_id", None)
    for _ in range(2):
        ids = _ids(model, rows, max(tokens, count + _TEXT))
        is_medium = torch.zeros_like(ids, dtype=torch.bool)
        is_medium[:, 2 : 2 + count] = isinstance(placeholder, int)
        inputs = _text(model, ids.masked_fill(is_medium, placeholder or 0), False) | media
        inputs |= {name: is_medium.long() for name in _parameters(model) if name.endswith("token_type_ids")}
        if labels and "labels" in _parameters(model):
            inputs["labels"] = ids.masked_fill(is_medium, -100)
        recorder, traced = _Counting(False, cpu), True
        with dynamo.settings(limit_is_error=False), without_input_checks():
            try:
                trace_with(recorder, model, ((), inputs), Setting(Axes(), cpu))
            except Exception:
                traced = False
        if recorder.count in (None, rows * count):
            return inputs if traced else None
        count = (recorder.count or 0) // rows
    return None
