"""transformers' `Trainer` for a parallelized model, and `adapt` for its subclasses, such as TRL's."""

from tpcompile.integrations.trainer import Trainer, adapt

__all__ = ["Trainer", "adapt"]
