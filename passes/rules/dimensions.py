"""Following one dimension through an op, and running the op where that dimension has another size.

That is all that logits' classes, sequence parallelism's features and a split output's cut need of a rule.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from tpcompile.passes.ir import Emitter, with_operands
from tpcompile.passes.ir.facts import Size, shape
from tpcompile.passes.ir.graph import aten, is_cast, op_name, operands, touches_mutated
from tpcompile.passes.rules.kinds import Dims, Reshape, Slice
from tpcompile.passes.rules.marks import same, same_shape
from tpcompile.passes.rules.table import Trait, has_trait, rule_for


def destination(node: Node, dim: int, operand: int = 0) -> int | None:
    """Return the dimension of the result that an operand's `dim` becomes, if each index keeps to itself there."""
    before, after = shape(operands(node)[operand]), shape(node)
    found: Sequence[int] = ()
    match rule_for(node):
        case Reshape():
            found = [at for at in range(len(after)) if same(math.prod(after[at + 1 :]), math.prod(before[dim + 1 :]))]
        case Slice():
            found = [dim]
        case Dims() as dims:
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
    if isinstance(rule, Dims) and rule.grouped:
        args = (*args[:-1], sizes[1])
    return node.target, args, kwargs


def before_move(node: Node, dim: int) -> int | None:
    """Return the `source` of `dim` if the op only moves or casts, so that it can as well be done before a product."""
    moves = is_cast(node) or has_trait(node.target, Trait.MOVES)
    return source(node, dim) if moves and not touches_mutated(node) else None


def replay(emit: Emitter, steps: list[tuple[Node, int]], start: Node, dim: int) -> Node:
    """Do such ops on `start`, whose `dim` may have another size. Each comes with its result's dim, the last first."""
    width = shape(start)[dim]
    for node, at in reversed(steps):
        if not is_cast(node) and op_name(node) != "clone":
            sizes = [width if index == at else size for index, size in enumerate(shape(node))]
            op, args, kwargs = resized(node, *with_operands(node, [start]), sizes)
            start = emit(op, *args, **kwargs)
    return start
