"""Following one dimension through an op, and running the op where that dimension has another size.

That is all that logits' classes, sequence parallelism's features and a split output's cut need of a rule.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from tpcompile.passes.ir.facts import Size, shape
from tpcompile.passes.ir.graph import aten, operands
from tpcompile.passes.rules.kinds import Concatenate, Dims, Reshape, Slice
from tpcompile.passes.rules.marks import same, same_shape
from tpcompile.passes.rules.table import rule_for


def destination(node: Node, dim: int, operand: int = 0) -> int | None:
    """Return the dimension of the result that an operand's `dim` becomes, if each index keeps to itself there."""
    before, after = shape(operands(node)[operand]), shape(node)
    found: Sequence[int] = ()
    match rule_for(node):
        case Reshape():
            found = [at for at in range(len(after)) if same(math.prod(after[at + 1 :]), math.prod(before[dim + 1 :]))]
        case Slice():
            found = [dim]
        case Concatenate(_, dims) | (Dims() as dims):
            label = dims.operands[operand][dim]
            found = [at for at, its in enumerate(dims.result) if its == label and its not in (None, *dims.normalized)]
    return next((at for at in reversed(found) if same(after[at], before[dim])), None)


def source(node: Node, dim: int, operand: int = 0) -> int | None:
    """Return the operand's dimension whose `destination` is `dim`."""
    dims = range(len(shape(operands(node)[operand])))
    return next((at for at in dims if destination(node, at, operand) == dim), None)


def resized(
    node: Node, args: Sequence[Any], kwargs: dict[str, Any], sizes: Sequence[Size]
) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    """Return the op and arguments that do what `node` does, to other operands, with a result of the shape `sizes`."""
    rule = rule_for(node)
    if isinstance(rule, Reshape) or (isinstance(rule, Slice) and same_shape(shape(node), shape(operands(node)[0]))):
        return aten.reshape.default, (args[0], list(sizes)), {}
    if isinstance(rule, Dims) and rule.sized:
        args = (args[0], list(sizes), *args[2:])
    return node.target, args, kwargs
