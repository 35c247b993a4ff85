"""Rules for the user's own ops."""

import re
from typing import Any

from torch.fx import Node

from tpcompile.compat.dispatch import OpOverload, OpOverloadPacket, as_op
from tpcompile.passes.ir.facts import shape
from tpcompile.passes.ir.graph import operands
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.table import Trait, enter, from_equation


def register_rule(op: OpOverload | OpOverloadPacket | Any, signature: str) -> None:
    """Tell the compiler how an op of your own treats dimensions, so that split values can pass through it.

    `signature` is written as for einsum, with one term for each tensor argument: `"...f,f->...f"`. The op must give
    the right part of its result when it is given parts of its operands. `_` is a dimension that must stay whole. A
    letter that the result lacks is one that the op sums over, linearly.
    """
    if (key := as_op(op)) is None:
        raise TypeError(
            f"register_rule needs a torch op, such as torch.ops.mylib.myop or a custom_op, but got {op!r}. "
            "Plain Python functions are traced, and need no rule."
        )
    term = r"[a-zA-Z_]*(\.\.\.)?[a-zA-Z_]*"
    if not re.fullmatch(f"{term}(,{term})*->{term}", signature.replace(" ", "")):
        raise ValueError(f"{signature!r} is not a signature. Write one term per tensor argument, as in '...f,f->...f'.")

    def rule(node: Node) -> Dims:
        dims = from_equation(node, signature, product=False)
        if dims is None:
            shapes = [tuple(shape(operand)) for operand in operands(node)]
            raise ValueError(f"The rule {signature!r} does not fit {key}, which maps {shapes} to {tuple(shape(node))}.")
        return dims

    enter(key, rule, Trait.USERS)
