"""Which weights are multiplied in float8: those of blocks that only products read, and that are large enough to gain.

It reads no size of the batch, so all ranks choose alike.
"""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tpcompile.distributed.mesh import has_grouped_float8
from tpcompile.ops import pairs
from tpcompile.ops.float8 import GRAIN
from tpcompile.ops.grouped import grouped_product
from tpcompile.passes.ir.blocks import Path, block_of, find_blocks
from tpcompile.passes.ir.facts import input_of, is_mutated, shape, val
from tpcompile.passes.ir.graph import args_of, aten, is_cast, is_view, is_weight, operands
from tpcompile.passes.planner.plan import Decision, adapters_in
from tpcompile.passes.rules.experts import is_choice
from tpcompile.passes.rules.table import is_product

#: For each token, a weight of K × N saves time in proportion to K · N, and its casts take time in proportion to K + N.
#: At an H100's rates the two are even where K · N / (K + N) is about this.
_BREAK_EVEN = 384
#: Over tp one operand comes from a collective, so its maximum takes a pass of its own.
_OVER_TP = 4 / 3
#: The place of each product's weight among its arguments. Its rows come just before.
WEIGHT_AT: dict[Any, int] = {
    aten.linear.default: 1, aten.matmul.default: 1, aten.mm.default: 1, aten.addmm.default: 2, grouped_product: 1,
}  # fmt: skip


class Use(NamedTuple):
    """A product, and the views, casts and collective pairs through which it reads a weight."""

    product: Node
    steps: tuple[Node, ...]


def uses_of(value: Node, steps: tuple[Node, ...] = ()) -> list[Use] | None:
    """Return the products that have a value as their weight, or `None` if anything else reads it."""
    found: list[Use] = []
    for user in value.users:
        if (place := WEIGHT_AT.get(user.target)) is not None:
            is_weight_alone = operands(user).count(value) == 1 and user.args[place] is value and not user.kwargs
            if not is_weight_alone or len(shape(value)) != 2 + (user.target is grouped_product):
                return None
            found.append(Use(user, steps))
            continue
        following = [user]
        if user.target is pairs.copy_bucket:
            following = [item for item in user.users if operands(user)[args_of(item)[1]] is value]
        elif not _keeps_values(user):
            return None
        for each in following:
            if (further := uses_of(each, (*steps, each))) is None:
                return None
            found += further
    return found


def _keeps_values(node: Node) -> bool:
    if is_mutated(node) or len(operands(node)) != 1 or node.target is operator.getitem:
        return False
    is_same_dtype = isinstance(val(node), torch.Tensor) and val(node).dtype == val(operands(node)[0]).dtype
    return is_cast(node) or node.target in (pairs.copy, pairs.leave) or (is_view(node) and is_same_dtype)


def choose(
    graph: Graph, decisions: Mapping[str, Decision], vocabularies: set[int], device: torch.device
) -> dict[str, Decision]:
    """Return the decisions that change. Each says why its weight is in float8, or is not."""
    blocks = find_blocks([node for node in graph.nodes if node.op == "call_function"])
    adapters, choosing, chosen = adapters_in(graph), _scores(graph), {}
    for weight in filter(is_weight, graph.find_nodes(op="placeholder")):
        name, uses = input_of(weight).name, uses_of(weight)
        if not uses or name in adapters or not val(weight).is_floating_point():
            continue
        products = [use.product for use in uses]
        if any(each in choosing or not _is_of_a_block(each, blocks, vocabularies) for each in products):
            continue
        decision = decisions[name]
        why_not = _why_not(shape(weight), decision, any(each.target is grouped_product for each in products), device)
        reason = f"{decision.reason}; {why_not or 'in float8'}"
        chosen[name] = replace(decision, reason=reason, in_8_bits=not why_not)
    return chosen


def _is_of_a_block(product: Node, blocks: dict[Path, bool], vocabularies: set[int]) -> bool:
    """A head may stand in a list too. It is a bare linear there or as wide as a vocabulary, and no product follows."""
    if (block := block_of(product, blocks)) is None:
        return False
    may_be_head = not blocks[block] or shape(product)[-1] in vocabularies
    return not may_be_head or any(map(_leads_to_product, product.users))


def _leads_to_product(node: Node) -> bool:
    frontier, seen = [node], {node}
    while frontier:
        if is_product(each := frontier.pop()):
            return True
        frontier += (fresh := set(each.users) - seen)
        seen |= fresh
    return False


def _scores(graph: Graph) -> set[Node]:
    """Return the values from which something is chosen, as by a router, with no product in between."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if any(is_choice(user) or (user in found and not is_product(user)) for user in node.users):
            found.add(node)
    return found


def _why_not(sizes: tuple, decision: Decision, is_stack: bool, device: torch.device) -> str:
    cut = decision.cut
    sides = [cut.widths if cut and cut.dim == dim else (sizes[dim],) for dim in range(len(sizes))][-2:]
    if len(sizes) != 2 + is_stack:
        return "not in float8, since it is no matrix"
    rows, columns = map(min, sides)
    if rows * columns < _BREAK_EVEN * (_OVER_TP if cut else 1) * (rows + columns):
        return f"{rows} × {columns} is too small to gain from float8"
    if is_stack and any(width % GRAIN for side in sides for width in side):
        return f"not in float8, whose grouped product takes multiples of {GRAIN}"
    if is_stack and not has_grouped_float8(device):
        return "not in float8, for which this GPU has no grouped product"
    return ""
