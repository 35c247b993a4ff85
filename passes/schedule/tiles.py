"""Run the part of a block in which tokens do not mix, such as its MLP, on an eighth of the tokens at a time.

Each tile is a checkpoint of its own, so backward makes the wide values of one tile again, and never those of all. The
part is the *span*: the nodes around the block's widest product through which each token keeps to itself.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import is_surely_contiguous
from tpcompile.distributed import rng
from tpcompile.ops import pairs
from tpcompile.passes.ir import Emitter, remove_dead, with_operands
from tpcompile.passes.ir.facts import facts, is_tensor, origin, shape, val
from tpcompile.passes.ir.graph import (
    Opaque,
    args_of,
    aten,
    growth,
    heads_of,
    is_random,
    operands,
    pair_of,
    touches_mutated,
)
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.marks import same, same_shape
from tpcompile.passes.rules.table import is_product, rule_for

TILES = 8
#: Tiles save nothing unless the values that enter and leave a span are less than this share of its widest.
_MOST_CROSSING = 1


def _is_split_dropout(node: Node) -> bool:
    return node.target is rng.with_rank_rng and node.args[2] is aten.dropout.default


def _keeps_leading(node: Node) -> bool:
    """Whether an op for which the table has no rule keeps all dimensions of its first operand but the last."""
    if node.target is aten.split_with_sizes.default:
        return args_of(node)[2:] == (-1,)
    return node.target in (pairs.copy, pairs.reduce, operator.getitem) or _is_split_dropout(node)


def _cut_of(node: Node, dim: int, operand: int) -> int | None:
    """Return the dimension in which an operand is cut, to give a tile of the node's `dim`. `None` reads it whole."""
    source = operands(node)[operand]
    if _keeps_leading(node):
        is_kept = operand == 0 and dim < len(shape(node)) - 1 and same(shape(source)[dim], shape(node)[dim])
        return dim if is_kept else None
    return dimensions.source(node, dim, operand) if is_tensor(source) and is_tensor(node) else None


def _cuts(dims: Mapping[Node, int], node: Node) -> list[tuple[Node, int | None]]:
    """Return a node's operands, each with the dimension in which it is cut."""
    return [(each, _cut_of(node, dims[node], at) if node in dims else None) for at, each in enumerate(operands(node))]


def _may_be_repeated(node: Node) -> bool:
    """Attention's queries keep to themselves, but its mask may follow from their places."""
    attends = heads_of(node) is not None or (isinstance(rule := rule_for(node), Dims) and rule.attention)
    is_foreign = isinstance(node.target, Opaque) or (facts(node).eager and not _is_split_dropout(node))
    is_other_pair = pair_of(node) is not None and not _keeps_leading(node)
    return not (attends or is_foreign or is_other_pair or touches_mutated(node) or val(node) is None)


def _has_tensors(node: Node) -> bool:
    return is_tensor(node) or node.target is aten.split_with_sizes.default


def _token_dims(nodes: Sequence[Node], widest: Node) -> dict[Node, int]:
    """Follow the longest leading dimension of `widest` through the nodes, both ways."""
    leading = [size if isinstance(size, int) else size.node.hint for size in shape(widest)[:-1]]
    dims, inside = {widest: leading.index(max(leading))}, set(filter(_has_tensors, nodes))
    frontier = [widest]
    while frontier:
        node = frontier.pop()
        found = [(source, _cut_of(node, dims[node], at)) for at, source in enumerate(operands(node))]
        for user in inside.intersection(node.users) - dims.keys():
            at = operands(user).index(node)
            found += [(user, dim) for dim in range(len(shape(user))) if _cut_of(user, dim, at) == dims[node]]
        for other, dim in sorted(found, key=operator.itemgetter(0)):
            if dim is not None and other in inside and other not in dims and _may_be_repeated(other):
                dims[other] = dim
                frontier.append(other)
    return dims


def find_span(nodes: Sequence[Node]) -> dict[Node, int | None]:
    """Return a checkpoint's span in order, each node with its dimension of tokens. A weight's cast has none."""
    products = [each for each in nodes if is_product(each) and _may_be_repeated(each) and len(shape(each)) > 1]
    if not products:
        return {}

    @functools.cache
    def size(node: Node) -> float:
        """Return a value's bytes, in units of the first product's elements. A list of values cannot be cut."""
        return growth(products[0], node) * val(node).itemsize if is_tensor(node) else torch.inf

    dims = _token_dims(nodes, widest := max(products, key=size))
    cuts = functools.cache(functools.partial(_cuts, dims))

    def is_sound(node: Node) -> bool:
        if node not in dims:
            return _may_be_repeated(node) and not is_random(node) and dims.keys().isdisjoint(operands(node))
        agrees = all(dims.get(each, dim) == dim for each, dim in cuts(node))
        return agrees and any(dim is not None for _, dim in cuts(node))

    def entering(span: Sequence[Node]) -> float:
        return sum(map(size, {each for node in span for each, dim in cuts(node) if dim is not None} - set(span)))

    def leaving(span: Sequence[Node]) -> float:
        """Tiles are joined into contiguous values, and later regions count on their inputs' strides."""
        results = [node for node in span if node in dims and set(node.users) - set(span)]
        is_plain = all(is_tensor(node) and is_surely_contiguous(val(node)) for node in results)
        return sum(map(size, results)) if is_plain else torch.inf

    at = nodes.index(widest)
    before, after = (len(list(itertools.takewhile(is_sound, side))) for side in (nodes[at::-1], nodes[at:]))
    if not before:
        return {}
    start = min(range(at + 1 - before, at + 1), key=lambda start: entering(nodes[start : at + after]))
    span = min((nodes[start:stop] for stop in range(at + after, at, -1)), key=leaving)
    is_closed = all(dim is None or each in dims or each not in span for node in span for each, dim in cuts(node))
    gains = entering(span) + leaving(span) < _MOST_CROSSING * size(widest)
    return {node: dims.get(node) for node in span} if is_closed and gains else {}


def new_checkpoints(graph: Graph) -> Iterator[int]:
    """Give numbers for added checkpoints that the graph does not use yet."""
    return itertools.count(min(origin(node).checkpoint or 0 for node in graph.nodes) - 1, -1)


def unroll(graph: Graph) -> Graph:
    """Write out the tiles of a block's spans. Each checkpoint becomes a segment, and so is compiled by itself."""
    numbers = new_checkpoints(graph)
    for is_span, nodes in [(key, list(run)) for key, run in itertools.groupby(list(graph.nodes), _is_in_span)]:
        if is_span:
            _unroll(graph, nodes, [next(numbers) for _ in range(TILES)])
    segment, last = 0, None
    for node in remove_dead(graph).nodes:
        if facts(node).segment is None or origin(node).checkpoint not in (None, last):
            segment += 1
        last = origin(node).checkpoint
        facts(node).segment = None if facts(node).segment is None else segment
    return graph


def _is_in_span(node: Node) -> bool:
    return origin(node).tiled is not None


def _unroll(graph: Graph, span: list[Node], checkpoints: list[int]) -> None:
    dims = {node: dim for node in span for dim in origin(node).tiled or ()}
    tokens = next(shape(node)[dim] for node, dim in dims.items())
    if tokens < 2 * TILES:  # as on a rank with short rows, which takes another rank's choice
        return
    lengths, outside = [tokens // TILES] * (TILES - 1) + [tokens - tokens // TILES * (TILES - 1)], Emitter(graph)
    copies: list[dict[Node, Node]] = [{} for _ in lengths]

    def eagerly(op: Any, *args: Any, **kwargs: Any) -> Node:
        facts(node := outside(op, *args, **kwargs)).eager = True
        return node

    cuts = functools.cache(functools.partial(_cuts, dims))

    with graph.inserting_before(span[-1].next):
        entering = {
            (each, dim): None for node in span for each, dim in cuts(node) if dim is not None and each not in span
        }
        parts = {  # each in memory of its own, which can wait on the host
            (source, dim): [
                eagerly(aten.clone.default, part, memory_format=torch.contiguous_format)
                for part in outside.items(eagerly(aten.split_with_sizes.default, source, lengths, dim))
            ]
            for source, dim in entering
        }
        for tile, own in enumerate(copies):
            for node in span:
                given = [parts[cut][tile] if cut in parts else own.get(cut[0], cut[0]) for cut in cuts(node)]
                own[node] = _on_tile(node, given, dims.get(node), lengths[tile])
                number = None if origin(node).checkpoint is None else checkpoints[tile]
                facts(own[node]).origin = replace(origin(node), checkpoint=number, tiled=None)
        for node, dim in dims.items():
            if set(node.users) - set(span):
                whole = eagerly(aten.contiguous.default, eagerly(aten.cat.default, [own[node] for own in copies], dim))
                node.replace_all_uses_with(whole, lambda user: user not in span)


def _on_tile(node: Node, given: list[Node], dim: int | None, length: Any) -> Node:
    op: Any = node.target
    emit, (args, kwargs) = Emitter(node.graph, node), with_operands(node, given)
    if dim is None:
        return emit(op, *args, **kwargs)
    sizes = [length if at == dim else size for at, size in enumerate(shape(node))]
    if _is_split_dropout(node):
        return emit.eager(val(given[0]).clone(), op, *args, **kwargs)
    call = (op, args, kwargs) if _keeps_leading(node) else dimensions.resized(node, args, kwargs, sizes)
    copy = emit(call[0], *call[1], **call[2])
    assert same_shape(shape(copy), sizes), f"{node.target} does not keep its tokens apart"
    return copy
