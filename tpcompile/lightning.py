"""A strategy for Lightning's `Trainer` and for Fabric."""

from tpcompile.integrations.strategy import Strategy

__all__ = ["Strategy"]
