"""Sharded parameters: their storage, and their gathering and averaging over dp."""

from tpcompile.sharded import dispatch
from tpcompile.sharded.tensor import Shard, ShardedTensor, stored_bytes

__all__ = ["Shard", "ShardedTensor", "dispatch", "stored_bytes"]
