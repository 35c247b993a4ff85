"""Other libraries' training loops: which one is running, and replacing its functions for a block."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any
from unittest import mock

#: `(module or object, **attributes)`: a block in which it has these attributes.
replaced: Callable[..., Any] = mock.patch.multiple

_ADAPT = "Use tpcompile.hf.adapt({trainer}, mesh) in place of {trainer}."
_STRATEGY = "With Lightning, pass strategy=tpcompile.lightning.Strategy(dp=..., tp=...)."
_ACCELERATOR = "With accelerate, use tpcompile.accelerate.Accelerator(mesh) in place of its own."
#: By the start of a module's name. The first that is found wins.
_REMEDIES = {
    "tpcompile.integrations": "",
    "trl.": _ADAPT,
    "sentence_transformers.base.trainer": _ADAPT,
    "transformers.trainer_seq2seq": _ADAPT,
    "transformers.trainer": "Use tpcompile.hf.Trainer, or tpcompile.hf.adapt({trainer}, mesh), in place of {trainer}.",
    "lightning.": _STRATEGY,
    "pytorch_lightning.": f"{_STRATEGY} It needs the package lightning, and not pytorch_lightning.",
    "accelerate.": _ACCELERATOR,
}


def remedy(otherwise: str = "") -> str:
    """Return what to use instead of the stock trainer or accelerator whose method is running, after a space."""
    frames = traceback.walk_stack(inspect.currentframe())
    running = [type(frame.f_locals["self"]) for frame, _ in frames if "self" in frame.f_locals]
    for start, text in _REMEDIES.items():
        for kind in running:
            if any(base.__module__.startswith(start) for base in kind.__mro__):
                return f" {text.format(trainer=kind.__name__)}".rstrip()
    return f" {otherwise}".rstrip()


def require_known_weight_sync(generation: Any) -> None:
    """Raise unless TRL's `VLLMGeneration` takes the weights that it sends from the method that we override."""
    if not hasattr(generation, "_iter_named_params"):
        raise NotImplementedError("This TRL sends weights to vLLM in an unknown way. Use TRL 1.21, or no vLLM.")
