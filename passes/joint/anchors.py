"""Keep a compiled region's collectives the same on all tp ranks, though each compiles a graph of its own.

A rank that holds none of some elements sends zeros, which depend on nothing. AOTAutograd would move such a collective
from backward to forward, run it in both, or merge it with its twin, and do so on that rank alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from tpcompile.compat.dispatch import as_op
from tpcompile.compat.distributed import functional
from tpcompile.ops import ordering
from tpcompile.ops.recomputing import is_costly
from tpcompile.tensors.coded import CODE

_GROUPED_PRODUCTS = ("tpcompile.looped_product.default", "aten._grouped_mm.default")
_CAST, _CLONE = torch.ops.prims.convert_element_type.default, torch.ops.aten.clone.default
_WHERE, _INDEX = torch.ops.aten.where.self, torch.ops.aten.index.Tensor
_PAD = torch.ops.aten.constant_pad_nd.default
_AFTER: Any = as_op(ordering.after)
_SEEDED = torch.Tag.nondeterministic_seeded
_GATHER = functional.all_gather_into_tensor.default
_WAIT = functional.wait_tensor.default


@dataclass(frozen=True)
class Recompute:
    """What a region's backward makes again, so that forward need not save it."""

    #: With "all" the region is an activation checkpoint. With "usual" AOTAutograd chooses as it always does.
    ops: Literal["all", "cheap", "usual"] = "usual"
    #: How many collectives at the end of a checkpoint are not run again.
    skipped_collectives: int = 0
    #: For each all-gather of forward, whether backward has one of its own.
    gathers: tuple[bool, ...] = ()

    @property
    def partitioning(self) -> dict[str, Any]:
        """The settings of AOTAutograd's partitioner."""
        if self.ops == "all":
            return {"activation_memory_budget": 0.0}
        return {"aggressive_recomputation": True} if self.ops == "cheap" else {}


def _is_collective(node: Node) -> bool:
    is_functional = getattr(node.target, "namespace", None) == "_c10d_functional"
    return is_functional and node.target is not _WAIT


def _held_back(source: Node, reader: Node, others: list[Node], serial: int) -> Node:
    with reader.graph.inserting_before(reader):
        held = reader.graph.call_function(_AFTER, (source, others, serial))
    held.meta = {**reader.meta, "val": torch.empty_like(source.meta["val"])}
    held.meta.pop("eager_input_vals", None)  # Inductor would give our operands the strides of the reader's
    return held


def _tangents(graph: Graph) -> list[Node]:
    return [node for node in graph.find_nodes(op="placeholder") if "tangents" in str(node.target)]


def anchor_collectives(graph: Graph, recompute: Recompute | None = None) -> None:
    """Tie each collective to forward or backward, on their joint graph, just before it is partitioned."""
    tangents = _tangents(graph)
    downstream, in_forward = set(tangents), []
    # Two nodes have one number if they are the same op on the same operands.
    numbers: dict[Node, int] = {}
    spellings: dict[str, int] = {}
    for serial, node in enumerate(list(graph.nodes)):
        spelling = repr((node.target, map_arg((node.args, node.kwargs), lambda source: f"%{numbers[source]}")))
        numbers[node] = spellings.setdefault(spelling, serial)
        if downstream.intersection(node.all_input_nodes):
            downstream.add(node)
        if not _is_collective(node):
            continue
        in_backward = bool(tangents) and node.meta.get("partitioner_tag") != "is_forward"
        if numbers[node] != serial or (in_backward and node not in downstream):
            source = node.all_input_nodes[0]
            node.replace_input_with(source, _held_back(source, node, tangents[:in_backward], serial))
            numbers[node] = serial
        if in_backward:
            downstream.add(node)
        elif tangents:
            in_forward.append(node)
    repeated = max(0, len(in_forward) - recompute.skipped_collectives) if recompute and recompute.ops == "all" else 0
    for node in in_forward[repeated:]:
        node.meta["partitioner_tag"] = "must_be_in_forward"
    if repeated:
        _repeat_first(in_forward[:repeated], tangents)


def _repeat_first(collectives: list[Node], tangents: list[Node]) -> None:
    """Have backward begin with all these, in their order. Else a rank would repeat each if and when it needs it."""
    if readers := [user for tangent in tangents for user in tangent.users]:
        first = min(readers)
        tangent = next(source for source in first.all_input_nodes if source in tangents)
        held = _held_back(tangent, first, [wait for node in collectives for wait in node.users], -1)
        tangent.replace_all_uses_with(held, lambda user: user is not held)


def _gather_again(graph: Graph, chosen: tuple[bool, ...]) -> None:
    """Have backward begin with the chosen all-gathers, and read their results. Forward then saves only own rows."""
    tangents = _tangents(graph)
    if not any(tangent.users for tangent in tangents):
        return
    calls = (node for node in graph.nodes if node.op == "call_function")
    in_backward = (node for node in calls if node.meta.get("partitioner_tag") == "is_backward")
    first = min(*(user for tangent in tangents for user in tangent.users), next(in_backward, graph.output_node()))
    gathers = [node for node in graph.find_nodes(op="call_function", target=_GATHER) if node < first]
    for serial, (gather, is_chosen) in enumerate(zip(reversed(gathers), reversed(chosen), strict=True)):
        if not is_chosen:
            continue
        with graph.inserting_before(first):
            source = gather.all_input_nodes[0]
            copies = {source: _held_back(source, first, tangents[:1], -2 - serial)}
            for node in (gather, *_rearrangements(gather, first, (_WAIT, _CAST, _CLONE))):
                copies[node] = graph.node_copy(node, lambda each: copies.get(each, each))  # noqa: B023
            for copy in copies.values():
                copy.meta |= {"partitioner_tag": "is_backward", "recompute": None}
        del copies[source]
        readers = [user for node in copies for user in node.users if user >= first and user.op != "output"]
        for reader in readers:
            reader.args = map_arg(reader.args, lambda each: copies.get(each, each))  # noqa: B023
        if not readers:  # this rank has no share of the product, but must send its rows
            gradient = max(node for node in graph.output_node().all_input_nodes if node >= first)
            held = _held_back(gradient, graph.output_node(), list(copies[gather].users), -2 - serial)
            held.meta["partitioner_tag"] = "is_backward"
            graph.output_node().replace_input_with(gradient, held)


def _rearrangements(node: Node, end: Node, ops: tuple[Any, ...]) -> Iterator[Node]:
    """Return the views of a value and these ops on it, and theirs, that come before `end`."""
    for user in list(node.users):
        if user < end and (user.target in ops or getattr(user.target, "is_view", False)):
            yield from (user, *_rearrangements(user, end, ops))


def _pick_rows_again(graph: Graph) -> None:
    """Have backward pick the experts' rows out of the tokens again, and mask and unsort the products' results again.

    The rows are top-k times as many to save as the tokens, and each of the others would take a pass to write.
    """
    for node in graph.nodes:
        if node.meta.get("partitioner_tag") != "is_forward" or str(node.target) not in _GROUPED_PRODUCTS:
            continue
        chain = [node.all_input_nodes[0]]
        while torch.Tag.pointwise in getattr(chain[-1].target, "tags", ()) or chain[-1].target is _CAST:
            sources = [each for each in chain[-1].all_input_nodes if isinstance(each.meta["val"], Tensor)]
            sources = [each for each in sources if each.meta["val"].ndim and each.meta["val"].is_floating_point()]
            if len(sources) != 1:
                break
            chain += sources
        after = _rearrangements(node, graph.output_node(), (_WHERE, _INDEX, _CLONE))
        for each in (*(chain if chain[-1].target is _INDEX else ()), *after):
            if each.meta.get("partitioner_tag") == "is_forward":
                each.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _transpose_weights_late(graph: Graph) -> None:
    """Have backward itself transpose a weight's codes for its product. A saved copy would outlive the gathered one."""
    for weight in graph.find_nodes(op="placeholder"):
        if getattr(weight.meta.get("val"), "dtype", None) == CODE:
            for each in _rearrangements(weight, graph.output_node(), (_CLONE, _PAD)):
                if each.meta.get("partitioner_tag") == "is_backward":
                    each.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _save_old_values(graph: Graph) -> None:
    """Give a copy to the readers of an input that forward overwrites, if backward depends on them.

    The partitioner would save the input itself, and backward would recompute from its new value with no error.
    """
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    needed: set[Node] = set()
    for node in reversed(graph.nodes) if writes else ():
        if node in needed or node.meta.get("partitioner_tag") == "is_backward":
            needed.update(node.all_input_nodes)
    for serial, write in enumerate(writes):
        source = write.all_input_nodes[0]
        if source in needed and source.op == "placeholder" and write.meta.get("partitioner_tag") != "is_backward":
            readers = [user for user in source.users if user is not write and user.op != "output"]
            copy = _held_back(source, min(readers, default=write), [], serial)
            copy.meta |= {"partitioner_tag": "must_be_in_forward", "recompute": CheckpointPolicy.MUST_SAVE}
            for reader in readers:
                reader.replace_input_with(source, copy)


def choose_what_is_saved(graph: Graph, recompute: Recompute | None) -> None:
    """Tell the partitioner what forward must save, and what backward must make again."""
    _save_old_values(graph)
    _pick_rows_again(graph)
    _transpose_weights_late(graph)
    for node in graph.nodes if recompute and recompute.ops == "cheap" else ():
        # The partitioner would draw Inductor's seeds again, which have no tag, and so get other dropout masks.
        tag, draws = node.meta.get("partitioner_tag"), _SEEDED in getattr(node.target, "tags", ())
        if (tag == "is_forward" and is_costly(node.target)) or (tag != "is_backward" and draws):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if recompute and recompute.gathers:
        _gather_again(graph, recompute.gathers)
