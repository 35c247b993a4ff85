"""Work that Dynamo would repeat for each layer of a model, and need not."""

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables.builder import SourcelessBuilder

from tpcompile.compat.tracing import guard_by
from tpcompile.compat.versions import patched_if_present

_originals: dict[str, Any] = {}


@contextlib.contextmanager
def taken() -> Iterator[None]:
    caches = sys.modules.get("transformers.cache_utils")
    _originals["layers"] = _originals.get("layers") or getattr(caches, "get_layer_types_and_kwargs", None)
    with (
        patched_if_present(caches, "get_layer_types_and_kwargs", _layers_of_cache),
        patched_if_present(SideEffects, "_format_side_effect_message", lambda effects, value: str(value)),
    ):
        yield


def _layers_of_cache(config: Any) -> Any:
    """Read a config for a new KV cache in plain Python. Tracing that takes as long as all else that a layer costs."""
    result = None
    if torch.compiler.is_dynamo_compiling():
        comptime(_read_now)
    return result or _originals["layers"](config)


def _read_now(frame: Any) -> None:
    tx = frame._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    config = tx.symbolic_locals["config"].realize()
    if config.source is not None and not tx.output.side_effects.is_modified(config):
        result = _originals["layers"](config.value)
        guard_by(functools.partial(_still_gives, copy.deepcopy(vars(config.value)), result), [config.source])
        tx.symbolic_locals["result"] = SourcelessBuilder.create(tx, result)


def _still_gives(fields: dict[str, Any], result: Any, config: Any) -> bool:
    return vars(config) == fields or bool(_originals["layers"](config) == result)
