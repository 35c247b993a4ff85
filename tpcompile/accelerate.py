"""accelerate's `Accelerator`, for a mesh."""

from tpcompile.integrations.accelerator import Accelerator

__all__ = ["Accelerator"]
