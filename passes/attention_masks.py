"""Keep flash attention, which takes no mask.

Under a compiler, transformers cannot see that a batch is not packed, so it writes the causal mask out and repeats
grouped heads. Where a mask is provably causal, or hides nothing, it goes again.
"""

from __future__ import annotations

import sympy
import torch
from torch.fx import Graph, Node

from tpcompile.passes import formulas
from tpcompile.passes.emitter import Emitter
from tpcompile.passes.graph import arg, aten, concrete, is_pinned, op_name, operands, remove_dead, shape, val
from tpcompile.passes.marks import same, same_shape
from tpcompile.passes.setting import Setting

_ATTENTION = aten.scaled_dot_product_attention.default


def attention_masks(graph: Graph, setting: Setting) -> Graph:
    kinds: dict[Node, bool | None] = {}
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        mask = arg(node, "attn_mask")
        if mask is None or arg(node, "is_causal") or is_pinned(node):
            continue
        if mask not in kinds:
            kinds[mask] = _is_causal(mask)
        if kinds[mask] is not None:
            with graph.inserting_before(node):
                node.replace_all_uses_with(_without_mask(Emitter(graph, node), node, bool(kinds[mask])))
    return remove_dead(graph)


def _is_causal(mask: Node) -> bool | None:
    """True if it shows each query the keys up to its own place, False if it shows all, and else `None`."""
    *batch, place, gap = (sympy.Dummy(integer=True, nonnegative=True) for _ in range(max(2, len(shape(mask)))))
    try:
        earlier = formulas.element(mask, [*batch, place + gap, place])
        later = formulas.element(mask, [*batch, place, place + gap + 1])
    except formulas.Unknown:
        return None
    if val(mask).dtype != torch.bool or earlier is not sympy.true:
        return None
    return {sympy.false: True, sympy.true: False}.get(later)


def _without_mask(emit: Emitter, node: Node, causal: bool) -> Node:
    query, key, value = operands(node)[:3]
    grouped = arg(node, "enable_gqa")
    sources = [_before_repeat(each) for each in (key, value)]
    # On a GPU only the flash kernels take grouped heads, and they need two-byte numbers.
    takes_groups = val(query).is_cpu or val(query).itemsize == 2
    takes_groups &= len(shape(query)) == len(shape(key)) == 4 and same(shape(key)[1], shape(query)[1])
    if sources[0] and sources[1] and takes_groups and same_shape(shape(sources[0]), shape(sources[1])):
        key, value, grouped = emit(aten.squeeze.dim, sources[0], 2), emit(aten.squeeze.dim, sources[1], 2), True
    return emit(
        _ATTENTION,
        query,
        key,
        value,
        None,
        arg(node, "dropout_p"),
        causal,
        scale=arg(node, "scale"),
        enable_gqa=grouped,
    )


def _before_repeat(node: Node) -> Node | None:
    """The `[batch, heads, 1, tokens, size]` whose heads this value repeats."""
    if op_name(node) != "reshape" or op_name(spread := operands(node)[0]) != "expand" or len(shape(node)) != 4:
        return None
    source = operands(spread)[0]
    if len(shape(source)) != 5 or concrete(shape(source)[2]) != 1 or any(map(is_pinned, (node, spread, source))):
        return None
    batch, heads, _, tokens, size = shape(source)
    repeats = shape(spread)[2]
    expected = ((spread, (batch, heads, repeats, tokens, size)), (node, (batch, heads * repeats, tokens, size)))
    return source if all(same_shape(shape(each), sizes) for each, sizes in expected) else None
