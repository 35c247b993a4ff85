"""The graph that passes work on: its nodes' typed facts, how to add nodes, and the verifier."""

from tpcompile.passes.ir.emitter import Emitter, remove_dead, with_operands
from tpcompile.passes.ir.setting import Setting

__all__ = ["Emitter", "Setting", "remove_dead", "with_operands"]
