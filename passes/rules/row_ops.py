"""Ops that move or cast rows of logits and leave each row as it is, so they can as well be done before the head."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch.fx import Node

from tpcompile.passes.ir.emitter import Emitter
from tpcompile.passes.ir.graph import aten, is_cast, is_pinned, op_name, operands, shape
from tpcompile.passes.rules.kinds import Dims, Reshape, Slice
from tpcompile.passes.rules.marks import same
from tpcompile.passes.rules.table import rule_for


class Step(NamedTuple):
    node: Node
    #: The dimension of classes in the node's result.
    dim: int


def source_dim(node: Node, dim: int) -> int | None:
    """Where the result's dimension `dim` lies in the operand, if `node` is such an op."""
    if node.op != "call_function" or is_pinned(node) or len(operands(node)) != 1 or is_pinned(operands(node)[0]):
        return None
    before, after = shape(operands(node)[0]), shape(node)
    match rule_for(node):
        case Reshape() if op_name(node):
            below = math.prod(after[dim + 1 :])
            fitting = [
                d for d, n in enumerate(before) if same(n, after[dim]) and same(math.prod(before[d + 1 :]), below)
            ]
            return fitting[0] if fitting else None
        case Slice(sliced, _):
            return dim if sliced != dim or same(before[dim], after[dim]) else None
        case Dims((labels,), result) if is_cast(node) or op_name(node) in (
            "transpose",
            "permute",
            "clone",
            "slice",
            "select",
        ):
            return None if result[dim] is None else labels.index(result[dim])
    return None


def replay(emit: Emitter, steps: list[Step], source: Node, dim: int) -> Node:
    """Do `steps`, which run from the result back, on `source`. Its dimension `dim` may have another size."""
    width = shape(source)[dim]
    for node, at in reversed(steps):
        rule = rule_for(node)
        if isinstance(rule, Reshape):
            source = emit(aten.reshape.default, source, [width if d == at else n for d, n in enumerate(shape(node))])
        elif op_name(node) not in ("_to_copy", "clone") and not (isinstance(rule, Slice) and rule.dim == at):
            source = emit(node.target, source, *node.args[1:], **node.kwargs)
    return source
