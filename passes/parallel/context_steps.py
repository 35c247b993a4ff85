"""Choose how each op is split over cp: by tokens, heads or channels, whichever moves the least."""

import operator
from dataclasses import dataclass

from torch.fx import Node

from tpcompile.distributed import Cut, named
from tpcompile.ops import pairs
from tpcompile.ops.grouped import grouped_product
from tpcompile.ops.head_loss import head_loss
from tpcompile.passes.ir.facts import shape, val
from tpcompile.passes.ir.graph import (
    arg,
    concrete,
    op_name,
    operands,
    pair_of,
    touches_mutated,
)
from tpcompile.passes.rules import parts
from tpcompile.passes.rules.kinds import Dims, Loss
from tpcompile.passes.rules.marks import same_shape
from tpcompile.passes.rules.parts import Part, Sizes, Step
from tpcompile.passes.rules.table import rule_for
from tpcompile.tensors import split

#: What it costs to give an op one of its operands.
EXCHANGE, GATHER = 1, 4


@dataclass
class Chooser:
    """It reads what the rewrite has split and moved so far."""

    weights: set[Node]
    parts: dict[Node, Part]
    moved: dict[tuple[Node, Part], Node]

    def step(self, node: Node) -> Step | None:
        """Choose the split that moves the least."""
        sources, rule = operands(node), rule_for(node)
        given = {at: self.parts[source] for at, source in enumerate(sources) if source in self.parts}
        if given and node.target is operator.getitem and not isinstance(rule, Dims):
            return Step(given[0], ((shape(sources[0]), given[0]),))
        if node.op == "output" or node in self.weights or touches_mutated(node) or not _has_elements(node):
            return None
        if (by_rows := self._starts_rows(node)) is not None:
            return _by_rows(node, *by_rows)
        if pair_of(node) and _cut_of(node) is None:
            return Step(given[0], ((shape(node), given[0]),)) if given else None
        is_work = isinstance(rule, Dims) and rule.product
        begins = is_work and op_name(node) != "convolution" and not self.weights.isdisjoint(sources)
        if not (given or begins) or extends_cache(node):
            return None
        best = self._cheapest(node, list(filter(None, parts.choices(node, rule, given))))
        return best if best and (is_work or self._cost(node, best) < GATHER * len(given)) else None

    def _cheapest(self, node: Node, steps: list[Step]) -> Step | None:
        """Of steps that need equal exchanges, take the one after which most ops need none, such as a scan's heads."""
        costs = [self._cost(node, step) for step in steps]
        tied = [step for step, cost in zip(steps, costs, strict=True) if cost == min(costs)]
        if (
            len(tied) < 2
            or not min(costs)
            or not self.weights.isdisjoint(operands(node))
            or tied[0].result == parts.rows_of(node)
        ):
            return tied[0] if tied else None
        return max(tied, key=lambda step: parts.reach(node, step.result, self.weights))

    def _starts_rows(self, node: Node) -> tuple[list[bool], int] | None:
        """For an op that always runs on tokens: which operands have them, and how many dimensions follow in the result.

        tp peers may have chosen other splits, for their numbers of heads. In their collectives the rows must agree.
        """
        sources, rule = operands(node), rule_for(node)
        if node.target in (pairs.reduce, pairs.leave, pairs.gather):
            cut = _cut_of(node)
            is_by_row = cut is None or (node.target is pairs.gather and cut.dim == len(shape(node)) - 1)
            return [is_by_row], 1
        if isinstance(rule, Loss):
            by_class = zip(sources, rule.class_dims, strict=True)
            return [dim is None or each in (sources[0], arg(node, "target")) for each, dim in by_class], 0
        if node.target is grouped_product:
            return [True, False, False], 1
        is_lookup = isinstance(rule, Dims) and rule.looks_up and sources[0] in self.weights
        return ([False, True], 1) if is_lookup else None

    def _cost(self, node: Node, step: Step) -> int:
        wishes = zip(operands(node), step.operands, strict=True)
        return sum(self.distance(source, wanted) for source, wanted in wishes if source in self.parts)

    def distance(self, source: Node, wanted: tuple[Sizes, Part] | None) -> int:
        if wanted is None or not same_shape(wanted[0], shape(source)):
            return GATHER
        part = self.parts[source]
        if wanted[1] == part or (source, wanted[1]) in self.moved:
            return 0
        return GATHER if set(wanted[1].dims) & set(part.dims) else EXCHANGE


def _has_elements(node: Node) -> bool:
    if node.target is pairs.gather:  # a tp rank with no share must still take its peers' rows
        return concrete(val(node).numel()) != 0
    values = [val(each) for each in (node, *operands(node))]
    tensors = [value[0] if isinstance(value, tuple | list) and value else value for value in values]
    return len(tensors) > 1 and all(hasattr(each, "numel") and concrete(each.numel()) != 0 for each in tensors)


def _cut_of(node: Node) -> Cut | None:
    return None if node.target in (pairs.reduce, pairs.once) else named(arg(node, "cut"))


def is_result(node: Node) -> bool:
    return node.op == "output" or node.target is split.wrap


def extends_cache(node: Node) -> bool:
    """Such a result is gathered anyway, so it is less to gather what is new."""
    return op_name(node) == "cat" and any(map(is_result, node.users))


def _by_rows(node: Node, has_rows: list[bool], trailing: int) -> Step | None:
    """Return the step on the leading dimensions, which the result shares with some operands."""
    like = arg(node, "valid") if node.target is head_loss else node
    if not any(has_rows) or (part := parts.rows_of(like, trailing)) is None:
        return None
    wishes = zip(operands(node), has_rows, strict=True)
    return Step(part, tuple((shape(source), part) if has else None for source, has in wishes))
