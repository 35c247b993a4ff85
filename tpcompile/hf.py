"""`tpcompile.hf.Trainer`: transformers' `Trainer`, for a parallelized model."""

from tpcompile.integrations.trainer import Trainer

__all__ = ["Trainer"]
