"""Keep attention on fused kernels, with no tokens × tokens mask and no repeat of grouped heads.

Under a compiler, transformers cannot see that a batch is not packed, so it writes the causal mask out and repeats
grouped heads. A mask that is provably causal, or hides nothing, goes again, which keeps flash attention. One of
padding, documents or windows becomes a formula, for a kernel that skips what it hides.
"""

import functools
import math

import sympy
import torch
from torch.backends import cuda
from torch.fx import Graph, Node

from tpcompile.ops import pairs
from tpcompile.ops.sparse_attention import has_kernel, sparse_attention
from tpcompile.passes.ir import Emitter, Setting, remove_dead
from tpcompile.passes.ir.facts import is_mutated, needs_grad, shape, val
from tpcompile.passes.ir.graph import arg, aten, concrete, is_cast, is_view, op_name, operands
from tpcompile.passes.prepare import comparisons, formulas
from tpcompile.passes.rules.marks import same, same_shape


def _attentions(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if op_name(node) == "scaled_dot_product_attention"]


def attention_masks(graph: Graph, setting: Setting) -> Graph:
    is_causal, comparisons_of = functools.cache(_is_causal), functools.cache(comparisons.of_mask)
    for node in _attentions(graph):
        mask, causal = arg(node, "attn_mask"), arg(node, "is_causal")
        scale = arg(node, "scale")
        # The kernels for a causal mask multiply its -inf by the scale.
        if is_mutated(node) or (mask is not None and (causal or not (scale is None or 0 < scale < math.inf))):
            continue
        if mask is not None:
            causal = is_causal(mask)
        with graph.inserting_before(node):
            if causal is not None:
                _without_mask(Emitter(graph, node), node, causal)
            elif _is_one_query(node):
                _without_repeat(Emitter(graph, node), node)
            elif fits_sparse_attention(node) and (found := comparisons_of(mask)):
                _with_comparisons(Emitter(graph, node), node, found)
    return remove_dead(graph)


def _is_one_query(node: Node) -> bool:
    """Whether it is the attention of a decoding step: one query for each row, under one mask for all heads."""
    query, key, value, *mask = operands(node)
    if needs_grad(node) or arg(node, "is_causal") or arg(node, "dropout_p") or "backends" in node.kwargs:
        return False
    is_plain = all(len(shape(each)) == 4 and same(shape(each)[0], shape(query)[0]) for each in (query, key, value))
    return (
        is_plain
        and all(concrete(size) == 1 for each in mask for size in shape(each)[-3:-1])
        and concrete(shape(query)[2]) == 1
    )


def _without_repeat(emit: Emitter, node: Node) -> None:
    if (groups := _groups(emit, node)) and same(*(shape(each)[1] for each in operands(node)[:2])):
        options = {**node.kwargs, "enable_gqa": True}
        node.replace_all_uses_with(emit(node.target, operands(node)[0], *groups, arg(node, "attn_mask"), **options))


def group_queries(graph: Graph, setting: Setting) -> Graph:
    """In a decoding step, make the query heads that share a KV head the queries of one head.

    Every kernel takes that, with a mask too, and it reads the cache once.
    """
    for node in filter(_is_one_query, _attentions(graph)):
        query, key, value = operands(node)[:3]
        (rows, heads, _, size), groups = shape(query), shape(key)[1]
        if arg(node, "enable_gqa") and concrete(groups) and same(groups, shape(value)[1]):
            with graph.inserting_before(node):
                emit, options = Emitter(graph, node), {**node.kwargs, "enable_gqa": False}
                queries = emit(aten.reshape.default, query, [rows, groups, heads // groups, size])
                mixed = emit(node.target, queries, key, value, arg(node, "attn_mask"), **options)
                node.replace_all_uses_with(emit(aten.reshape.default, mixed, list(shape(node))))
            graph.erase_node(node)
    return graph


def attention_strides(graph: Graph, setting: Setting) -> Graph:
    """On a GPU, write out an operand of attention that may be broadcast, such as the one KV head of a rank.

    torch predicts wrong strides for its gradient under flash attention, and Inductor's code then fails an assertion.
    """
    for node in _attentions(graph):
        on_gpu = val(node).is_cuda and needs_grad(node)
        for operand in filter(_may_be_broadcast, dict.fromkeys(operands(node)[:3]) if on_gpu else ()):
            with graph.inserting_before(node):
                written = Emitter(graph, node)(aten.clone.default, operand, memory_format=torch.contiguous_format)
            node.replace_input_with(operand, written)
    return graph


def _may_be_broadcast(node: Node) -> bool:
    """Whether the value, or one that it views, has a stride of zero. Its own may date from before `place_copies`."""
    dims = zip(shape(node), val(node).stride(), strict=True)
    if any(concrete(stride) == 0 and concrete(size) != 1 for size, stride in dims):
        return True
    return (is_view(node) or node.target in (pairs.copy, pairs.leave)) and _may_be_broadcast(operands(node)[0])


def _is_causal(mask: Node) -> bool | None:
    """Return `True` for a causal mask, `False` for one that hides nothing, and `None` for any other."""
    *batch, place, gap = (sympy.Dummy(integer=True, nonnegative=True) for _ in range(max(2, len(shape(mask)))))
    try:
        earlier = formulas.element(mask, [*batch, place + gap, place])
        later = formulas.element(mask, [*batch, place, place + gap + 1])
    except formulas.Unknown:
        return None
    if val(mask).dtype != torch.bool or earlier is not sympy.true:
        return None
    return {sympy.false: True, sympy.true: False}.get(later)


def _without_mask(emit: Emitter, node: Node, causal: bool) -> None:
    (query, key, value), grouped = operands(node)[:3], arg(node, "enable_gqa")
    # The chosen kernels may take no groups.
    if "backends" not in node.kwargs and (groups := _groups(emit, node)) and _takes_groups(query, key, value):
        (key, value), grouped = groups, True
    elif arg(node, "attn_mask") is None:
        return
    options = {**node.kwargs, "enable_gqa": grouped}
    node.replace_all_uses_with(emit(node.target, query, key, value, None, arg(node, "dropout_p"), causal, **options))


def fits_sparse_attention(node: Node) -> bool:
    """Whether `sparse_attention` can do this attention. It has no dropout, and broadcasts nothing but the mask."""
    query, key, value, *mask = operands(node)
    if "backends" in node.kwargs or arg(node, "dropout_p") or len(shape(query)) != 4 or len(shape(key)) != 4:
        return False
    alike = (shape(query)[:-1], shape(node)[:-1]), (shape(key)[:-1], shape(value)[:-1])
    fits = all(same_shape(*each) for each in alike) and same(shape(query)[0], shape(key)[0])
    return fits and not any(map(needs_grad, mask)) and has_kernel(val(query), val(value))


def scale_of(attention: Node) -> float:
    scale = arg(attention, "scale")
    return int(shape(operands(attention)[0])[-1]) ** -0.5 if scale is None else scale


def _with_comparisons(emit: Emitter, node: Node, mask: comparisons.Comparisons) -> None:
    given = *(_groups(emit, node) or operands(node)[1:3]), mask.numbers, mask.limits, mask.tiles, mask.clauses
    node.replace_all_uses_with(emit(sparse_attention, operands(node)[0], *given, scale_of(node)))


def _groups(emit: Emitter, node: Node) -> list[Node] | None:
    """Emit the keys and values as they were before their heads were repeated, if they were."""
    query, *repeated = operands(node)[:3]
    sources = [source for source in map(_before_repeat, repeated) if source]
    if len(sources) != 2 or not same_shape(*((*shape(each)[:2], shape(each)[-1]) for each in sources)):
        return None
    return [emit.cast(emit(aten.squeeze.dim, each, 2), val(query).dtype) for each in sources]


def _takes_groups(query: Node, key: Node, value: Node) -> bool:
    """Whether a fused kernel takes grouped heads here. On a GPU only flash does, and else all scores are stored."""
    if len(shape(query)) != 4 or not same(shape(key)[1], shape(query)[1]):
        return False
    if not val(query).is_cuda:
        return bool(val(query).is_cpu)
    # Small stand-ins, because asking about the real sizes would add guards.
    size = concrete(shape(query)[-1]) if same(shape(query)[-1], shape(value)[-1]) else None
    heads, shared = (val(query).new_empty(1, count, 8, size or 0, requires_grad=needs_grad(query)) for count in (2, 1))
    return size is not None and cuda.can_use_flash_attention(
        cuda.SDPAParams(heads, shared, shared, None, 0, False, True)
    )


def _before_repeat(node: Node) -> Node | None:
    """Return the `[batch, heads, 1, tokens, size]` whose heads this value repeats, before any casts."""
    node = _before_copies(node)
    if op_name(node) != "reshape" or len(shape(node)) != 4:
        return None
    if op_name(spread := _before_copies(operands(node)[0])) != "expand":
        return None
    source = operands(spread)[0]
    if len(shape(source)) != 5 or concrete(shape(source)[2]) != 1 or any(map(is_mutated, (node, spread, source))):
        return None
    batch, heads, _, tokens, size = shape(source)
    repeats = shape(spread)[2]
    expected = ((spread, (batch, heads, repeats, tokens, size)), (node, (batch, heads * repeats, tokens, size)))
    return source if all(same_shape(shape(each), sizes) for each, sizes in expected) else None


def _before_copies(node: Node) -> Node:
    """Look through clones, and through casts that lose nothing which a later cast would keep."""
    narrowest = val(node).dtype
    while not is_mutated(node) and (is_cast(node) or op_name(node) == "clone"):
        if torch.promote_types(val(node).dtype, narrowest) != val(node).dtype:
            break
        node = operands(node)[0]
    return node
