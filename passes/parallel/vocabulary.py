"""The rewrite of lookups and losses where the vocabulary is split."""

from collections.abc import Sequence

from torch.fx import Node

from tpcompile.distributed import Cut
from tpcompile.passes.ir.facts import shape
from tpcompile.passes.ir.graph import arg, aten, describe, operands
from tpcompile.passes.parallel.rank_graph import RankGraph
from tpcompile.passes.parallel.values import Value
from tpcompile.passes.rules import ownership


def _vocabulary_cut(rank: RankGraph, node: Node, dim: int) -> Cut | None:
    owners = rank.owners(node)
    cut = ownership.as_cut(owners) if owners and owners.dims == [dim] else None
    return cut if cut and cut.is_consecutive else None


def lookup(rank: RankGraph, node: Node) -> Value | None:
    """Emit a vocab-parallel embedding: each rank looks up its own ids, with zeros for the rest. One all-reduce."""
    table, ids = operands(node)
    cut, emit = _vocabulary_cut(rank, table, 0), rank.move.local
    if cut is None or (table not in rank.padded and not all(cut.widths)):
        return None
    rows = rank.padded[table][0] if table in rank.padded else rank.value(table).node
    ids = rank.whole(ids, f"{describe(node)} indexes with it")
    start, width = sum(cut.widths[: rank.axis.rank]), cut.widths[rank.axis.rank]

    def outside(low: int, high: int) -> Node:
        return emit(aten.logical_or.default, emit(aten.lt.Scalar, ids, low), emit(aten.ge.Scalar, ids, high))

    foreign = outside(start, start + width)
    index = emit(aten.masked_fill.Scalar, emit(aten.sub.Tensor, ids, start), foreign, 0)
    # An id outside the vocabulary becomes one outside every rank's rows, so each fails as the dense model does.
    index = emit(aten.masked_fill.Scalar, index, outside(0, cut.size), shape(rows)[0])
    padding = arg(node, "padding_idx") - start
    found = emit(aten.embedding.default, rows, index, padding if 0 <= padding < width else -1)
    return Value(rank.reduced(emit(aten.masked_fill.Scalar, found, emit(aten.unsqueeze.default, foreign, -1), 0)))


def loss(rank: RankGraph, node: Node, class_dims: Sequence[int | None]) -> Value | None:
    """Emit a vocab-parallel loss. It gathers its own statistics, so the result is replicated."""
    sources = operands(node)
    cuts = {s: _vocabulary_cut(rank, s, dim) for s, dim in zip(sources, class_dims, strict=True) if dim is not None}
    cut = next((cut for cut in cuts.values() if cut), None)
    if cut is None:
        return None
    padded = [rank.padded[source][1] for source in cuts if source in rank.padded]
    # The kernel needs a column on each rank, so a rank without classes gets one of padding.
    widths = list(padded[0]) if padded else [max(1, width) for width in cut.widths]
    parts = []
    for source, dim in zip(sources, class_dims, strict=True):
        same_cut = dim is not None and (own := cuts[source]) is not None and own.ranges == cut.ranges
        if not same_cut:
            whole = rank.whole(source, f"{describe(node)} needs it whole")
        if dim is None:  # hidden states get one term of their gradient from each rank
            parts.append(rank.part(source, ownership.everywhere(rank.axis.size, shape(whole)), gather=True))
        elif same_cut and source in rank.padded:
            parts.append(rank.padded[source][0])
        else:
            wanted = ownership.of_cut(Cut(dim, cut.size, cut.ranges), shape(source))
            part, missing = (
                rank.part(source, wanted, not same_cut),
                widths[rank.axis.rank] - cut.widths[rank.axis.rank],
            )
            padding = [0, 0] * (len(shape(part)) - 1 - dim) + [0, missing]
            parts.append(rank.emit(aten.constant_pad_nd.default, part, padding) if missing else part)
    return Value(rank.call(node, parts, widths=widths, rank=rank.axis.rank, group=rank.axis.group))
