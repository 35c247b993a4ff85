"""The lines that start the job which `suggest` has estimated. Names and paths enter them only through `repr`."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from tpcompile.checkpoint import huggingface, quantized
from tpcompile.inspection.facts import human
from tpcompile.inspection.models import Source
from tpcompile.inspection.suggestion import Suggestion
from tpcompile.runtime.setup.quantized import Quantized, QuantizedStack, layers_of, standing_in

_WIDTH = 80
_MODULES = ("copy", "runpy", "sys", "peft", "torch", "transformers", "tpcompile")


@dataclass(frozen=True)
class Job:
    """What all meshes were estimated for."""

    trained: Source
    #: It may be `trained` itself.
    reference: Source | None
    gpus: int
    per_node: int
    #: The bytes of the host's memory for each GPU.
    host_room: float
    #: Of a micro-batch. Inputs without token ids have no length.
    rows: int
    length: int | None

    def with_lines(self, found: Suggestion) -> Suggestion:
        is_one_call = "pp" in found.mesh
        rows, calls = (self.rows * found.accumulation, 1) if is_one_call else (self.rows, found.accumulation)
        return replace(
            found,
            command=None if self._against_launcher else self._command(found),
            script=None if self._against_launcher else self._script(rows, calls),
            torchrun=_shell([*self._torchrun, "train.py"]),
            code=self._code(found, rows, calls),
            notes=self._notes(found),
        )

    @cached_property
    def _sources(self) -> dict[str, Source]:
        """The models that have weights of their own, by their variables' names."""
        is_shared = self.reference is self.trained and huggingface.has_adapters(self.trained.model)
        return {"model": self.trained} | ({"reference": self.reference} if self.reference and not is_shared else {})

    @cached_property
    def _against_launcher(self) -> str:
        """Why a script under `tpcompile run` would not run as estimated, if so."""
        specs = [(source, source.spec) for source in self._sources.values() if source.spec]
        layers = (layer for source, spec in specs if not spec.factory for layer in _in_4_bits(source))
        if any(isinstance(layer, QuantizedStack) for layer in layers):
            return "transformers' own from_pretrained leaves the experts out of the 4 bits"
        whole = sum(weight.nbytes for source, spec in specs if spec.factory for weight in source.model.parameters())
        if whole > self.host_room:
            return f"each rank would build all {human(whole)} of the weights in the host's memory"
        return ""

    @property
    def _torchrun(self) -> list[str]:
        if self.gpus == self.per_node:
            return ["torchrun", f"--nproc-per-node {self.gpus}"]
        nodes = f"--nnodes {self.gpus // self.per_node}", '--node-rank "$NODE"', f"--nproc-per-node {self.per_node}"
        return ["torchrun", *nodes, '--master-addr "$FIRST_NODE"', "--master-port 29500"]

    def _command(self, found: Suggestion) -> str:
        start = ["tpcompile run"] if self.gpus == self.per_node else [*self._torchrun, "-m -- tpcompile run"]
        flags = (
            f"--{name.replace('_', '-')}" + ("" if value is True else f" {str(value).removeprefix('torch.')}")
            for name, value in (found.mesh | found.options).items()
            if value is not torch.float32  # as a param_dtype it changes nothing
        )
        return _shell([*start, *flags, "train.py"])

    def _script(self, rows: int, calls: int) -> str:
        lines = [line for name, source in self._sources.items() for line in _dense(name, source)]
        if not huggingface.is_transformers(huggingface.base_of(self.trained.model)):
            return _program([*lines, *self._sizes(rows, calls)])
        sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": calls}
        lines += [f"# DPO counts pairs of rows, so its batch size is {rows // 2}."] * bool(self.reference and rows > 1)
        return _program([*lines, _call("args = transformers.TrainingArguments", *_keywords(sizes))])

    def _code(self, found: Suggestion, rows: int, calls: int) -> str:
        lines = [_call("mesh = tpcompile.init_mesh", *_keywords(found.mesh))]
        lines += [*_sharded("model", self.trained, found.options), "model.train()"]
        if reference := self._sources.get("reference"):
            is_copy = reference is self.trained and not (reference.spec and not reference.spec.factory)
            lines += (
                ["reference = copy.deepcopy(model)"] if is_copy else _sharded("reference", reference, found.options)
            )
            lines.append("reference.eval()")
        lines.append("optimizer = torch.optim.AdamW(model.parameters(), fused=True)")
        return _program([*lines, *self._sizes(rows, calls)])

    def _sizes(self, rows: int, calls: int) -> list[str]:
        return [f"batch_size, accumulation = {rows}, {calls}  # for each data rank"]

    def _notes(self, found: Suggestion) -> list[str]:
        notes = [f"Keep rows to {self.length:,} tokens."] if self.length else []
        config = getattr(self.trained.model, "config", None)
        if (self.length or 0) > (positions := getattr(config, "max_position_embeddings", None) or math.inf):
            notes = [f"The estimate is for rows of {self.length:,} tokens, but the config has {positions:,} positions."]
        if self.gpus > self.per_node:
            last = self.gpus // self.per_node - 1
            notes.append(f"Start it on each node, with NODE from 0 to {last}, and node 0's address in FIRST_NODE.")
        if "pp" in found.mesh and not self.reference:
            notes.append("Have the model take the loss, from labels. With a loss outside it, a stage holds more.")
        if self._against_launcher:
            notes.append(
                f"tpcompile run does not suit this job, because {self._against_launcher}. For a Trainer, give the "
                "model of these lines to tpcompile.hf.adapt(Trainer)."
            )
        elif any(source.spec and source.spec.factory for source in self._sources.values()):
            notes.append("Under tpcompile run, each rank holds a factory's whole model until the trainer shards it.")
        if "reference" in self._sources:
            notes.append(
                "Call the reference under torch.no_grad(). Under tpcompile run, give it to the trainer or to "
                "accelerator.prepare, or else it is not sharded."
            )
        elif self.reference:
            notes.append("For the reference, call the model under torch.no_grad() with its adapters switched off.")
        if self.reference:
            notes.append("A pair of DPO is two rows: estimate with an even batch, and give the trainer half of it.")
        if found.host_bytes:
            notes.append(f"Each rank pins about {human(found.host_bytes)} of the host's memory.")
        return notes


def _dense(name: str, source: Source) -> list[str]:
    """Return the lines that make a model as a script does that knows nothing of tpcompile."""
    if (spec := source.spec) is None:
        return []
    if spec.factory:
        return [*_factory(source), *_built(name, source)]
    kind = huggingface.class_for(source.model.config).__name__
    loaded = _call(f"{name} = transformers.{kind}.from_pretrained", repr(spec.name), *_loading(source))
    return [*_quantization(source), loaded, *_adapters(name, source)]


def _sharded(name: str, source: Source, options: Mapping[str, Any]) -> list[str]:
    """Return the lines that make a model in shards, of which no rank ever holds all."""
    spec, lines = source.spec, list[str]()
    if spec and not spec.factory:
        adapters = ["lora=lora"] if spec.lora else []
        arguments = repr(spec.name), "mesh", *adapters, *_loading(source), *_keywords(options)
        return [*_quantization(source), *_lora(source), _call(f"{name} = tpcompile.from_pretrained", *arguments)]
    if spec:
        lines += [*_factory(source), "with torch.device('meta'):", *(f"    {line}" for line in _built(name, source))]
    inputs = ["example_inputs=inputs"] if source.inputs is not None else []
    lines.append(_call(f"{name} = tpcompile.parallelize", name, "mesh", *inputs, *_keywords(options)))
    if any(weight.is_meta for weight in source.model.parameters()):
        load = f"tpcompile.load_weights({name}, folder)"
        lines.append(load if _in_4_bits(source) else f"tpcompile.init_weights({name})  # or {load}")
    return lines


def _factory(source: Source) -> list[str]:
    assert source.spec and source.spec.factory
    file, function = source.spec.factory
    return [f"sys.path.insert(0, {str(file.parent)!r})", f"build = runpy.run_path({str(file)!r})[{function!r}]"]


def _built(name: str, source: Source) -> list[str]:
    return [f"{name}{', inputs' * (source.inputs is not None)} = build()", *_adapters(name, source)]


def _lora(source: Source) -> list[str]:
    rank = source.spec and source.spec.lora
    return [f"lora = peft.LoraConfig(r={rank}, target_modules='all-linear')"] if rank else []


def _adapters(name: str, source: Source) -> list[str]:
    return [*lora, f"{name} = peft.get_peft_model({name}, lora)"] if (lora := _lora(source)) else []


def _quantization(source: Source) -> list[str]:
    if (config := quantized.config_named(source.spec.quantize if source.spec else None, source.dtype)) is None:
        return []
    names = "load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype"
    fields = {name: getattr(config, name) for name in names}
    return [_call("in_4_bits = transformers.BitsAndBytesConfig", *_keywords(fields))]


def _loading(source: Source) -> list[str]:
    """Return the keywords that transformers' `from_pretrained` and ours both take."""
    cache = {"use_cache": False} if hasattr(source.model.config, "use_cache") else {}
    return _keywords({"dtype": source.dtype} | cache) + ["quantization_config=in_4_bits"] * bool(_quantization(source))


def _in_4_bits(source: Source) -> list[Quantized]:
    with standing_in(source.model):
        return list(layers_of(source.model).values())


def _keywords(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in values.items()]


def _call(function: str, *arguments: str) -> str:
    if len(line := f"{function}({', '.join(arguments)})") <= _WIDTH:
        return line
    return "\n    ".join([f"{function}(", *_filled(f"{argument}," for argument in arguments)]) + "\n)"


def _shell(words: Iterable[str]) -> str:
    return " \\\n    ".join(_filled(words))


def _filled(words: Iterable[str]) -> list[str]:
    """Join words into lines that leave room for an indent and a backslash. No word is broken."""
    lines = list[str]()
    for word in words:
        if lines and len(f"    {lines[-1]} {word} \\") <= _WIDTH:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _program(lines: list[str]) -> str:
    """Put the imports that the lines need before them."""
    text = "\n".join(lines)
    used = [module for module in _MODULES if re.search(rf"(?:^|[ =]){module}\.\w", text, re.MULTILINE)]
    return f"import {', '.join(used)}\n{text}" if used else text
