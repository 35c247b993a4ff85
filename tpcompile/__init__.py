"""Train a dense PyTorch model split over tp × dp and compiled, with no sharding plan: `parallelize(model, mesh)`."""

from tpcompile.api import full_state_dict, local_logits, parallelize
from tpcompile.collectives import CollectiveError
from tpcompile.head_loss import vocab_parallel_linear_cross_entropy
from tpcompile.layout import VocabLayout
from tpcompile.loss import LossTerms, vocab_parallel_cross_entropy
from tpcompile.mesh import init_mesh
from tpcompile.passes.rules import register_rule
from tpcompile.scope import FallbackError, FallbackWarning

__all__ = [
    "CollectiveError",
    "FallbackError",
    "FallbackWarning",
    "LossTerms",
    "VocabLayout",
    "full_state_dict",
    "init_mesh",
    "local_logits",
    "parallelize",
    "register_rule",
    "vocab_parallel_cross_entropy",
    "vocab_parallel_linear_cross_entropy",
]
