"""Thin products, such as an adapter's, read and write activations as those already are: unscaled, and in bf16.

PEFT's default is fp32 adapters on a bf16 base, which makes an fp32 copy of every activation that an adapter touches.
But an fp32 number is exactly the sum of three bf16 ones. So the small operand is split into such parts, the activation
stays as it is, and the product is summed in fp32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import is_surely_contiguous
from tpcompile.ops.products import add_product
from tpcompile.passes.joint.nodes import (
    CAST,
    PRODUCTS,
    RESHAPES,
    Before,
    arguments,
    aten,
    factor,
    is_thin,
    products,
    value,
)

_REARRANGING = (*RESHAPES, aten.permute.default)
#: With fewer elements, an activation's copy in fp32 takes less time than launching the kernels that split the other.
_LARGE = 2**22
#: Adds the nodes that make a value.
_Maker = Callable[[Before], Node]


def drop_round_trips(graph: Graph) -> None:
    """Remove casts to fp32 and back, as PEFT and autocast make of an adapter's input. Each would be a copy."""
    for back in graph.find_nodes(op="call_function", target=CAST):
        source, dtype = arguments(back)
        if source.target is CAST and source.args[1] == torch.float32:  # Inductor may have joined the two already
            source = source.args[0]
        is_same = value(source).dtype == dtype and all(is_surely_contiguous(value(each)) for each in (source, back))
        if is_same and dtype.itemsize == 2 and all(user.op != "output" for user in back.users):
            Before(back).replace_by(source)


def move_scales(graph: Graph) -> None:
    """Have a product with a thin result apply the constant factor of its large operand, as of an adapter's gradient."""
    for product in products(graph):
        if (large := _large_side(product)) is None:
            continue
        make, scale = _unscaled(arguments(product)[large], value(product).dtype)
        if make and scale != 1:
            add, operands = Before(product), list(product.args)
            operands[large] = make(add)
            sizes = add.sizes_of_product(product)
            empty = add(aten.empty.memory_format, sizes, dtype=value(product).dtype, device=value(product).device)
            add.replace_by(add(add_product, empty, *operands, beta=0.0, alpha=scale))


def read_in_bf16(graph: Graph) -> None:
    """Rewrite fp32 products with a thin result whose large operand is a cast of bf16. They keep fp32's precision."""
    for product in products(graph):
        if value(product).dtype != torch.float32 or (large := _large_side(product)) is None:
            continue
        operands, small = list(arguments(product)), 1 - large
        make, scale = _unscaled(operands[large], torch.bfloat16)
        if make and _is_large(operands[large]):
            add, width = Before(product), int(value(product).shape[small])
            operands[large], operands[small] = make(add), _parts(add, operands[small], small, _three(add))
            joined = add(aten.mm.dtype, *operands, torch.float32)
            first, *others = (add(aten.slice.Tensor, joined, small, at * width, (at + 1) * width) for at in range(3))
            add.replace_by(add.scaled(add(aten.add.Tensor, first, add(aten.add.Tensor, *others)), scale))


def write_in_bf16(graph: Graph) -> None:
    """Rewrite fp32 products over a thin dimension whose result is rounded to bf16. They keep 14 bits until then."""
    for product in products(graph):
        left, right = arguments(product)
        is_wide = value(product).dtype == torch.float32 and is_thin(value(left).shape[1])
        if is_wide and _is_large(product) and _is_rounded(product):
            add = Before(product)
            # The first two parts of each, in all pairs but the smallest.
            left = _parts(add, left, 1, add(aten.bitwise_and.Scalar, _three(add), 1))
            right = _parts(add, right, 0, add(aten.bitwise_right_shift.Tensor_Scalar, _three(add), 1))
            add.replace_by(add.cast(add(aten.mm.default, left, right), torch.float32))


def _is_large(node: Node) -> bool:
    count = value(node).numel()
    return bool((count if isinstance(count, int) else count.node.hint or _LARGE) >= _LARGE)


def _large_side(product: Node) -> int | None:
    """Return the place of the large operand, if the product's result is thin and its inner dimension is not."""
    rows, columns = map(is_thin, value(product).shape)
    return None if is_thin(value(product.args[0]).shape[1]) or not (rows or columns) else int(not columns)


def _unscaled(node: Node, dtype: torch.dtype) -> tuple[_Maker | None, float]:
    """Return how to make a value of `dtype`, and a constant, whose product is exactly the node's value."""
    first = node.args[0] if node.args else None
    if isinstance(first, Node) and (node.target is CAST or factor(node) or node.target in _REARRANGING):
        is_exact = value(first).dtype == value(node).dtype or value(node).dtype == torch.float32 != dtype
        make, scale = _unscaled(first, dtype) if is_exact else (None, 1.0)
        if make and node.target in _REARRANGING:
            op = aten.reshape.default if node.target in RESHAPES else node.target  # a cast may have changed the strides
            return lambda add: add(op, make(add), node.args[1]), scale
        if make:
            return make, scale * (factor(node) or 1)
    if value(node).dtype == dtype:
        return lambda add: node, 1.0
    if node.target is aten.mul.Tensor and isinstance(first, Node) and value(first).dtype == torch.bool:  # dropout
        kept, scale = _unscaled(node.args[1], dtype) if isinstance(node.args[1], Node) else (None, 1.0)
        return kept and (lambda add: add(aten.mul.Tensor, first, kept(add))), scale
    return None, 1.0


def _is_rounded(node: Node) -> bool:
    """Whether all readers only scale the value and add it to others that are rounded, and then cast it to bf16."""

    def rounds(user: Node) -> bool:
        if user.target is CAST:
            return user.args[1] == torch.bfloat16
        if user.target is aten.add.Tensor and user.meta.get("partitioner_tag") != "is_backward":
            # A model may use fp32 because the terms nearly cancel, as those of a squared distance do.
            return all(each is node or _is_bf16_product(each) for each in user.args) and _is_rounded(user)
        return user.target in (*RESHAPES, aten.mul.Tensor, aten.add.Tensor) and _is_rounded(user)

    return all(map(rounds, node.users))


def _is_bf16_product(node: Any) -> bool:
    if isinstance(node, Node) and node.target in (*RESHAPES, CAST):
        return _is_bf16_product(node.args[0])
    return isinstance(node, Node) and node.target in PRODUCTS and value(node).dtype == torch.bfloat16


def _three(add: Before) -> Node:
    """Return the numbers 0, 1 and 2."""
    options = {"dtype": torch.int32, "device": value(add.node).device, "requires_grad": False}
    return add(torch.ops.prims.iota.default, 3, start=0, step=1, **options)


def _parts(add: Before, matrix: Node, dim: int, chosen: Node) -> Node:
    """Return three of an fp32 matrix's parts in bf16, side by side along its thin `dim`, in one kernel.

    Part `i` has bits `8i` to `8i + 7` of each number. Inductor would drop casts that did the same.
    """
    chosen, wide = add(aten.view.default, chosen, [3, *[1] * (2 - dim)]), add(aten.unsqueeze.default, matrix, dim)
    bits = add(aten.view.dtype, wide, torch.int32)
    upper, middle = (add(aten.view.dtype, add(aten.bitwise_and.Scalar, bits, -(2**n)), torch.float32) for n in (16, 8))
    later = [add(aten.sub.Tensor, middle, upper), add(aten.sub.Tensor, wide, middle)]
    part = add(aten.where.self, add(aten.eq.Scalar, chosen, 1), *later)
    part = add.cast(add(aten.where.self, add(aten.eq.Scalar, chosen, 0), upper, part), torch.bfloat16)
    sizes = [3 * int(size) if at == dim else add.size(matrix, at) for at, size in enumerate(value(matrix).shape)]
    return add(aten.view.default, add(aten.clone.default, part, memory_format=torch.contiguous_format), sizes)
