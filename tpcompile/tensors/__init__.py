"""Tensors that have the dense shape and hold less: sharded parameters, split outputs and deferred logits."""

from tpcompile.tensors import dispatch  # noqa: F401  (it gives sharded tensors their ops)
