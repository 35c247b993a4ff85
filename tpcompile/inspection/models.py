"""The model that a command line names: a hub name, a folder with a config, or `file.py:factory`."""

import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tpcompile.capture.inputs import default_inputs
from tpcompile.checkpoint import huggingface, quantized

_DEPTHS = {
    "num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers",
}  # fmt: skip
#: Far above any real model's depth, any real batch of one rank, and any real adapter's rank.
MOST_LAYERS, MOST_TOKENS, MOST_RANK = 1024, 2**26, 2**14


@dataclass(frozen=True)
class Source:
    """A model, with where it came from."""

    model: Any
    #: How it was built, unless the user gave the module itself.
    spec: "ModelSpec | None" = None
    dtype: torch.dtype | None = None
    #: Those that its factory returned.
    inputs: Any = None


@dataclass(frozen=True)
class ModelSpec:
    name: str
    batch: int
    seq: int
    lora: int | None = None
    layers: int | None = None
    #: One of `quantized.NAMES`.
    quantize: str | None = None
    #: The share of the made-up batch that is padding, and how many tokens all its rows begin with.
    padding: float = 0
    prefix: int = 0

    @property
    def factory(self) -> tuple[Path, str] | None:
        """The file and the name of the function that builds the model, unless it is one of transformers."""
        file, colon, function = self.name.rpartition(":")
        return (Path(file), function) if colon and file.endswith(".py") else None

    def model(self, device: str, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
        """Return the model with fresh weights, and its factory's example inputs or `None`."""
        if self.name.endswith(".py"):
            raise ValueError(f"Name the function that builds the model, as in {self.name}:build.")
        if (tokens := self.batch * self.seq) > MOST_TOKENS:
            raise ValueError(f"--batch × --seq may be up to {MOST_TOKENS:,} tokens, but is {tokens:,}.")
        with torch.device(device):
            model, inputs = self._call(*self.factory) if self.factory else self._from_config(dtype)
            return huggingface.with_adapters(model, self.lora) if self.lora else model, inputs

    def on_meta(self, dtype: torch.dtype) -> Source:
        model, inputs = self.model("meta", dtype)
        return Source(model, self, dtype, inputs)

    def build(self, device: str, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
        """Return the model with fresh weights, and example inputs."""
        model, inputs = self.model(device, dtype)
        if inputs is None:
            call = default_inputs(model, self.batch, self.seq, labels=True)
            if call is None:
                raise ValueError(
                    f"Inputs cannot be made up for {self.name}. Use a factory that returns (model, inputs)."
                )
            inputs = self._ragged(call[1]) if self.padding or self.prefix else call[1]
        elif self.padding or self.prefix:
            raise ValueError("--padding and --prefix shape a made-up batch, and the factory returns its own.")
        return model, inputs

    def _ragged(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Give the rows a common prefix, and lengths that fall evenly from the first row to the last."""
        if "input_ids" not in inputs or self.prefix > self.seq:
            raise ValueError("--padding and --prefix need a model of text, and --prefix may be up to --seq.")
        ids, shortest = inputs["input_ids"].clone(), max(0, 1 - 2 * self.padding)
        ids[:, : self.prefix] = ids[0, : self.prefix].clone()
        shares = shortest + (2 - 2 * self.padding - 2 * shortest) * (torch.arange(len(ids), 0, -1) - 0.5) / len(ids)
        is_real = torch.arange(ids.shape[1]) < (shares[:, None] * ids.shape[1]).clamp(min=1)
        labels = {"labels": ids.masked_fill(~is_real, -100)} if "labels" in inputs else {}
        return inputs | {"input_ids": ids, "attention_mask": is_real.long()} | labels

    def _from_config(self, dtype: torch.dtype | None) -> tuple[nn.Module, None]:
        config = huggingface.config_of(self.name)
        text = config.get_text_config() if hasattr(config, "text_config") else config  # a tower keeps its depth
        for key, value in list(vars(text).items()) if self.layers else ():
            if key in _DEPTHS:
                setattr(text, key, self.layers)
            elif self.layers and key.endswith("layer_types") and isinstance(value, list):
                setattr(text, key, (value * self.layers)[: self.layers])
        for key, depth in vars(text).items():
            if key in _DEPTHS and isinstance(depth, int) and depth > MOST_LAYERS:
                raise ValueError(f"{key} may be up to {MOST_LAYERS:,}, but the config has {depth:,}. Use --layers.")
        in_4_bits = quantized.config_named(self.quantize, dtype or config.dtype)
        return huggingface.from_config(config, dtype, quantization=in_4_bits), None

    def _call(self, file: Path, factory: str) -> tuple[nn.Module, Any]:
        if self.layers:
            raise ValueError("--layers changes a config. For a factory, build fewer layers in it.")
        if self.quantize:
            raise ValueError("--quantize changes a transformers model. For a factory, build 4-bit linears in it.")
        if not file.is_file():
            raise FileNotFoundError(f"There is no file {file}.")
        sys.path.insert(0, str(file.resolve().parent))  # its own imports, as when it is run
        function = runpy.run_path(str(file), run_name=file.stem).get(factory)
        if not callable(function):
            raise ValueError(f"{file} has no function {factory!r}.")
        made = function()
        model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        if not isinstance(model, nn.Module):
            raise ValueError(
                f"{factory}() must return a module or (module, inputs), but returned {type(model).__name__}."
            )
        return model, inputs
