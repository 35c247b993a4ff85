"""Norms and means written with sums, for when the dimension that they run over is split.

The rewrite then reduces each sum, which is one number per row. Each function adds dense nodes and returns the last.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.facts import shape, val
from tpcompile.passes.ir.graph import arg, aten, op_name, operands


def with_sums(emit: Emitter, node: Node, dims: list[int]) -> Node:
    source, name = operands(node)[0], op_name(node)
    count = math.prod(shape(source)[dim] for dim in dims)
    x = emit.cast(source, torch.promote_types(val(node).dtype, torch.float32))

    def total(value: Node, divisor: Any = None) -> Node:
        summed = emit(aten.sum.dim_IntList, value, dims, True)
        return summed if divisor is None else emit(aten.div.Tensor, summed, divisor)

    if name in ("layer_norm", "var", "std"):
        x = emit(aten.sub.Tensor, x, total(x, count))
    if name == "mean":
        result = total(x, count)
    elif name in ("var", "std"):
        correction = arg(node, "correction") if arg(node, "unbiased") is None else int(arg(node, "unbiased"))
        result = total(emit(aten.square.default, x), count - (1 if correction is None else correction))
        result = result if name == "var" else _root(emit, result)
    elif name in ("layer_norm", "rms_norm"):
        eps = torch.finfo(val(x).dtype).eps if arg(node, "eps") is None else arg(node, "eps")
        variance = emit(aten.add.Tensor, total(emit(aten.square.default, x), count), eps)
        result = emit(aten.mul.Tensor, x, emit(aten.rsqrt.default, variance))
        for op, parameter in ((aten.mul.Tensor, arg(node, "weight")), (aten.add.Tensor, arg(node, "bias"))):
            result = result if parameter is None else emit(op, result, parameter)
    else:
        result = _root(emit, total(emit(aten.square.default, x)))
    return emit.cast(emit(aten.reshape.default, result, list(shape(node))), val(node).dtype)


def _root(emit: Emitter, squares: Node) -> Node:
    """Return a square root whose gradient at zero is zero, like a norm's."""
    zero = emit(aten.eq.Scalar, squares, 0)
    root = emit(aten.sqrt.default, emit(aten.masked_fill.Scalar, squares, zero, 1))
    return emit(aten.masked_fill.Scalar, root, zero, 0)
