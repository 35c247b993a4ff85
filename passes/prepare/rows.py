"""Ops that move or cast rows of logits and leave each row as it is, so they can as well be done before the head."""

from __future__ import annotations

from torch.fx import Node

from tpcompile.passes.ir.emitter import Emitter
from tpcompile.passes.ir.facts import shape
from tpcompile.passes.ir.graph import is_cast, op_name, touches_mutated, with_operands
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.table import Trait, has_trait

#: A node, and the dimension of classes in its result.
Step = tuple[Node, int]


def source_dim(node: Node, dim: int) -> int | None:
    """Return where the result's dimension `dim` lies in the operand, if `node` is such an op."""
    moves = is_cast(node) or has_trait(node.target, Trait.MOVES)
    return dimensions.source(node, dim) if moves and not touches_mutated(node) else None


def replay(emit: Emitter, steps: list[Step], source: Node, dim: int) -> Node:
    """Do `steps`, which run from the result back, on `source`. Its dimension `dim` may have another size."""
    width = shape(source)[dim]
    for node, at in reversed(steps):
        if not is_cast(node) and op_name(node) != "clone":
            sizes = [width if index == at else size for index, size in enumerate(shape(node))]
            op, args, kwargs = dimensions.resized(node, *with_operands(node, [source]), sizes)
            source = emit(op, *args, **kwargs)
    return source
