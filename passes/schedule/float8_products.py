"""Multiply by the codes of the weights that the plan has put in float8. An input is cast once for all its products.

The weight's own node then only takes the gradient. `flat_shard` gathers the codes, and puts a receiver in its place.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.distributed import Layout
from tpcompile.ops import pairs
from tpcompile.ops.float8 import float8_factor, float8_grouped, float8_linear, to_float8
from tpcompile.ops.float8_blocks import float8_block_linear, from_float8, has_product
from tpcompile.ops.grouped import grouped_product
from tpcompile.passes.ir import Emitter, Setting, remove_dead, with_operands
from tpcompile.passes.ir.facts import facts, is_mutated, layout_of, needs_grad, origin, shape, val
from tpcompile.passes.ir.graph import arg, args_of, aten, is_cast, is_view, local_of, operands
from tpcompile.passes.planner.float8 import WEIGHT_AT, Use, uses_of
from tpcompile.tensors.coded import CODE


def codes_of(weight: Tensor) -> Tensor:
    """Stand for a weight's codes, until `flat_shard` replaces this call."""
    raise AssertionError("flat_shard has not run")


def scales_of(weight: Tensor) -> Tensor:
    """Stand for their scales."""
    raise AssertionError("flat_shard has not run")


def float8_products(graph: Graph, setting: Setting) -> Graph:
    weights = [each for each in graph.find_nodes(op="call_function", target=local_of) if _layout(each).scale_block]
    work = [(use, weight) for weight in weights for use in _uses(weight)]
    casts: dict[Any, tuple[Node, Node]] = {}
    for use, weight in sorted(work, key=lambda each: each[0].product):
        with graph.inserting_before(use.product):
            _rewrite(Emitter(graph, use.product), use, weight, casts)
    return remove_dead(graph) if work else graph


def _layout(weight: Node) -> Layout:
    return layout_of(operands(weight)[0])


def _uses(weight: Node) -> list[Use]:
    """Return none if this graph reads the weight in another way too. It is then gathered in its own dtype."""
    uses, layout = uses_of(weight) or [], _layout(weight)
    is_apart = any(facts(step).segment != facts(use.product).segment for use in uses for step in use.steps)
    return [] if is_apart or (needs_grad(weight) and layout.scale_block != layout.shape) else uses


def _rewrite(emit: Emitter, use: Use, weight: Node, casts: dict[Any, tuple[Node, Node]]) -> None:
    product, layout, views = use.product, _layout(weight), list(filter(is_view, use.steps))
    place, is_linear = WEIGHT_AT[product.target], product.target is aten.linear.default
    rows, dense = args_of(product)[place - 1 : place + 1]
    codes = emit.given(val(weight).detach().to(CODE), codes_of, weight)
    scales = emit.given(val(codes).new_empty(layout.scales_shape, dtype=torch.float32), scales_of, weight)
    is_by_rows = is_linear and not views and layout.scale_block == (1, layout.shape[1])
    is_by_blocks = is_linear and not views and has_product(shape(weight), layout.own_block, val(weight).device)
    if layout.scale_block != layout.shape and not (is_by_rows or is_by_blocks):
        return product.update_arg(place, _viewed(emit, _widened(emit, codes, scales, val(dense).dtype), views))
    while is_cast(dense):
        dense = operands(dense)[0]
    codes, receiver = _viewed(emit, codes, views), dense if needs_grad(dense) and needs_grad(product) else None
    if product.target is grouped_product:
        result = emit(float8_grouped, rows, codes, arg(product, "offsets"), scales, receiver)
    elif is_by_blocks:
        result = emit(float8_block_linear, rows, codes, scales)
    else:
        if not is_linear:
            codes, receiver = emit(aten.t.default, codes), receiver and emit(aten.t.default, receiver)
        cast = _cast_once(emit, rows, product, casts)
        result = emit(float8_linear, rows, *cast, codes, scales, receiver, _is_gathered_again(rows))
    facts(result).placements, facts(result).fallbacks = facts(product).placements, facts(product).fallbacks
    if (bias := product.args[0] if product.target is aten.addmm.default else arg(product, "bias")) is not None:
        result = emit(aten.add.Tensor, result, bias)
    facts(result).mutated = facts(product).mutated
    product.replace_all_uses_with(result)


def _widened(emit: Emitter, codes: Node, scales: Node, dtype: torch.dtype) -> Node:
    """Return the values of a weight with a scale for each block. `quantized_products` makes them for each product."""
    layout = _layout(weight := operands(codes)[0])
    if weight.kwargs:  # this rank's own experts, each of which has scales of its own
        first, count = layout.axes.dp.rank * shape(weight)[0], shape(weight)[0]
        padded = emit(aten.constant_pad_nd.default, scales, [0, 0, 0, 0, 0, first + count])
        scales = emit(aten.slice.Tensor, padded, 0, first, first + count)
    return emit(from_float8, codes, scales, list(layout.own_block), dtype)


def _viewed(emit: Emitter, node: Node, views: list[Node]) -> Node:
    for view in views:
        args, kwargs = with_operands(view, [node])
        node = emit(view.target, *args, **kwargs)
    return node


def _cast_once(emit: Emitter, rows: Node, product: Node, casts: dict[Any, tuple[Node, Node]]) -> tuple[Node, Node]:
    """Return an input's codes and its factor. Autocast gives each of its products a cast of its own."""
    source = operands(rows)[0] if is_cast(rows) else rows
    key = product if is_mutated(source) else source, val(rows).dtype, facts(product).segment, origin(product).checkpoint
    if key not in casts:
        factors = emit(float8_factor, rows)
        casts[key] = emit(to_float8, rows, factors), factors
    return casts[key]


def _is_gathered_again(rows: Node) -> bool:
    """Under sequence parallelism a rank saves only its own rows, which are fewer bytes than the codes of all."""
    while is_cast(rows) or is_view(rows):
        rows = operands(rows)[0]
    return rows.target is pairs.gather_tokens


def read_codes(weight: Node, users: list[Node], codes: Node, scales: Node, receiver: Node | None) -> list[Node]:
    """Give a weight's users what stands for it after the gather. Return the nodes that this adds."""
    added = []
    for user in users:
        if user.target in (codes_of, scales_of):
            user.replace_all_uses_with(codes if user.target is codes_of else scales)
        elif receiver is None:  # a bucket of other weights' copies, whose result for this one nothing reads
            user.replace_input_with(weight, codes)
        elif user.target in (float8_linear, float8_grouped):
            user.replace_input_with(weight, receiver)
        else:  # a view or a pair, which has the weight's own dtype
            with user.graph.inserting_before(user):
                user.replace_input_with(weight, own := Emitter(user.graph, user).cast(receiver, val(weight).dtype))
            added += [own] * (own is not receiver)
    return added
