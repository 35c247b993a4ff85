"""Train a dense PyTorch model split over tp × dp and compiled, with no sharding plan: `parallelize(model, mesh)`."""

import importlib
import sys
from typing import Any

from tpcompile.compat import versions

versions.warn_if_untested()
#: Why the names below are missing, on a torch that has renamed what they need. Using one of them then raises.
_failure: Exception | None = None
try:
    from tpcompile.api import full_state_dict, no_sync, parallelize, summary
    from tpcompile.checkpoint.contents import dense_weights
    from tpcompile.checkpoint.export import export
    from tpcompile.checkpoint.initialize import init_weights
    from tpcompile.checkpoint.loading import load
    from tpcompile.checkpoint.saving import save
    from tpcompile.checkpoint.weights import load_weights
    from tpcompile.distributed import VocabLayout, layout
    from tpcompile.distributed.collectives import CollectiveError
    from tpcompile.distributed.fallbacks import FallbackError, FallbackWarning
    from tpcompile.distributed.mesh import init_mesh, sampler
    from tpcompile.inspection.explain import explain
    from tpcompile.inspection.report import Report
    from tpcompile.inspection.stats import Stats, stats
    from tpcompile.inspection.suggest import suggest
    from tpcompile.inspection.suggestion import Suggestion
    from tpcompile.inspection.verify import MismatchError, verify
    from tpcompile.integrations.pretrained import from_pretrained
    from tpcompile.ops import loss
    from tpcompile.ops.head_loss import vocab_parallel_linear_cross_entropy
    from tpcompile.ops.loss import LossTerms, vocab_parallel_cross_entropy
    from tpcompile.passes.rules.custom import register_rule
    from tpcompile.runtime.call.gathering import gathered
    from tpcompile.runtime.call.skipping import skip_padding
    from tpcompile.runtime.call.uncompiled import uncompiled
    from tpcompile.runtime.losses.logits import local_logits, split_logits, token_log_probs
except (ImportError, AttributeError) as error:
    if isinstance(error, ModuleNotFoundError) and not str(error.name).startswith("torch."):
        raise
    _failure = error
else:
    # A checkpoint's pickled `extra` may name `VocabLayout` and `LossTerms` by these paths.
    sys.modules.update({"tpcompile.layout": layout, "tpcompile.loss": loss})

__all__ = [
    "CollectiveError",
    "FallbackError",
    "FallbackWarning",
    "LossTerms",
    "MismatchError",
    "Report",
    "Stats",
    "Suggestion",
    "VocabLayout",
    "dense_weights",
    "explain",
    "export",
    "from_pretrained",
    "full_state_dict",
    "gathered",
    "init_mesh",
    "init_weights",
    "load",
    "load_weights",
    "local_logits",
    "no_sync",
    "parallelize",
    "register_rule",
    "sampler",
    "save",
    "skip_padding",
    "split_logits",
    "stats",
    "suggest",
    "summary",
    "token_log_probs",
    "uncompiled",
    "verify",
    "vocab_parallel_cross_entropy",
    "vocab_parallel_linear_cross_entropy",
]


def __getattr__(name: str) -> Any:
    integrations = ("hf", "accelerate", "lightning")  # they need libraries that are optional
    if _failure is not None and name in (*__all__, *integrations):
        raise versions.unusable(_failure) from _failure
    if name in integrations:
        return importlib.import_module(f"tpcompile.{name}")
    raise AttributeError(f"module 'tpcompile' has no attribute {name!r}")
