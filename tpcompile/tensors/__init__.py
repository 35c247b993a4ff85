"""Tensors that have the dense shape and hold less: sharded parameters, split outputs and deferred logits."""

from tpcompile.tensors import dispatch  # it gives sharded and offloaded tensors their ops
from tpcompile.tensors.backward import require_first_order, with_backward
from tpcompile.tensors.sharded import Shard, ShardedTensor
from tpcompile.tensors.split import SplitTensor
from tpcompile.tensors.wrapper import Wrapper

__all__ = ["Shard", "ShardedTensor", "SplitTensor", "Wrapper", "dispatch", "require_first_order", "with_backward"]
