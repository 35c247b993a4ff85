"""Gather all that the host must know of a batch to choose its tokens, as nodes that the batch's integers alone make."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tpcompile.ops.head_loss import head_loss
from tpcompile.ops.head_scores import head_scores
from tpcompile.ops.sparse_attention import sparse_attention
from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.facts import shape, val
from tpcompile.passes.ir.graph import arg, aten, concrete, describe
from tpcompile.passes.prepare import comparisons
from tpcompile.passes.prepare.sorted_rows import spell_as_reads
from tpcompile.passes.tokens.equality import keys_of
from tpcompile.passes.tokens.host import Known
from tpcompile.passes.tokens.labelling import CannotSkip, Labelling, label
from tpcompile.passes.tokens.reading import Read, Reads


class Mask(NamedTuple):
    """Attention's mask, as `sparse_attention` takes it."""

    numbers: Any
    limits: Any
    clauses: list[int]
    #: Whether hidden scores may be only very low. A query that sees nothing then gets all keys alike.
    is_soft: bool = False
    #: Whether scores get a bias besides, which may differ between rows.
    has_other_rows: bool = False


class Head(NamedTuple):
    """A fused head's rows: for each of its hidden states their places, and their labels."""

    places: list[Any]
    target: Any
    valid: Any
    #: Whether rows with one token and one label may become one. fp16 has no room for their summed gradient.
    merges: bool


class Findings(NamedTuple):
    """Its values are nodes, and NumPy's arrays once the host has run them."""

    #: An empty `[rows, columns, 0]`.
    grid: Any
    reads: list[Read]
    masks: list[Mask]
    #: Whether an op mixes in earlier places with no mask, as a causal convolution does.
    looks_back: bool
    heads: list[Head]
    keys: list[Any]
    #: Why no places are equal, as a clause, unless some may be.
    never_equal: str | None


@dataclass
class Survey:
    labelling: Labelling
    findings: Findings
    #: For each attention, the number of its mask.
    masks: dict[Node, int]
    #: For each of `findings.heads`, its op, and the values on the tokens that it reads.
    heads: dict[Node, list[Node]]


def survey(graph: Graph) -> Survey:
    """Add the nodes of the findings to the graph, where nothing uses them.

    Raise `CannotSkip` if no batch could gain.
    """
    spell_as_reads(graph)
    found, known, emit = label(graph), Known(), Emitter(graph)
    with graph.inserting_before(graph.output_node()):
        reads = Reads(emit, found, known)
        reads.follow_exits()
        distinct: dict[Any, Mask] = {}
        kinds = {node: _kind_of_mask(node) for node in found.attentions}
        for node, kind in kinds.items():
            if kind not in distinct:
                distinct[kind] = _mask(emit, node, found)
        for formula in (each.mask for each in found.mixed.values() if each.mask):
            distinct[formula.numbers] = Mask(
                formula.numbers, formula.limits, formula.clauses, True, formula.has_other_rows
            )
        if not all(known[mask.numbers] and known[mask.limits] for mask in distinct.values()):
            raise CannotSkip("attention's mask does not follow from the batch's integers alone")
        try:
            if any(mask.has_other_rows for mask in distinct.values()):
                raise CannotSkip("attention's bias may differ between rows")
            keys, never_equal = keys_of(emit, found, known), None
        except CannotSkip as reason:
            keys, never_equal = [], str(reason)
        grid = emit(aten.zeros.default, [found.rows, found.columns, 0], dtype=torch.int64, device=torch.device("cpu"))
    # What is left are the ends of rows that no label reads, which are not worth a wait for the device.
    if never_equal and distinct and all(isinstance(kind, bool) for kind in distinct):
        raise CannotSkip(f"attention has no mask for padding, and {never_equal}")
    heads, starts = [], {}
    for node in (node for node in graph.nodes if node.target in (head_loss, head_scores)):
        hiddens, target = arg(node, "operands")[:-1:2], arg(node, "target")
        if known[target] and all(each in reads.hiddens and _is_rows(found, reads.hiddens[each][0]) for each in hiddens):
            starts[node], places = map(list, zip(*map(reads.hiddens.__getitem__, hiddens), strict=True))
            heads.append(Head(places, target, arg(node, "valid"), val(hiddens[0]).dtype != torch.float16))
    looks_back = any(each.lead is not None for each in found.mixed.values())
    findings = Findings(grid, list(reads.reads.values()), list(distinct.values()), looks_back, heads, keys, never_equal)
    return Survey(found, findings, {node: list(distinct).index(kind) for node, kind in kinds.items()}, starts)


def _is_rows(found: Labelling, node: Node) -> bool:
    """Whether a value on the tokens is one vector for each."""
    part, sizes = found.steps[node].result, shape(node)
    others = [size for dim, size in enumerate(sizes[:-1]) if dim not in part.dims]
    return part.inner == 1 and len(sizes) - 1 not in part.dims and all(concrete(size) == 1 for size in others)


def _kind_of_mask(attention: Node) -> Any:
    if attention.target is sparse_attention:
        return arg(attention, "numbers"), arg(attention, "limits"), *arg(attention, "clauses")
    mask, is_causal = arg(attention, "attn_mask"), bool(arg(attention, "is_causal"))
    return is_causal if mask is None else (mask, is_causal)


def _mask(emit: Emitter, attention: Node, found: Labelling) -> Mask:
    if attention.target is sparse_attention:
        return Mask(*(arg(attention, name) for name in ("numbers", "limits", "clauses")))
    written, is_causal = arg(attention, "attn_mask"), bool(arg(attention, "is_causal"))
    if written is None:
        columns = emit(aten.arange.default, found.columns, device=torch.device("cpu"))
        numbers = emit(aten.mul.Scalar, emit(aten.reshape.default, columns, [1, 1, -1]), int(is_causal))
        return Mask(numbers, numbers, [1, 0])
    if is_causal or (formula := comparisons.of_hiding(written, found.columns)) is None:
        raise CannotSkip(f"the mask of {describe(attention)} is no formula of the batch's integers")
    return Mask(
        formula.numbers, formula.limits, formula.clauses, val(written).is_floating_point(), formula.has_other_rows
    )
