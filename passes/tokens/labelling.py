"""Find the ops that treat each place by itself, and so can run on any choice of places.

The places are a `Part` of each value, and follow the ops' rules as the parts of context parallelism do. They start at
the first lookup or product on the grid. What follows an op that mixes them in an unknown way keeps the dense layout.
"""

import operator
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from tpcompile.ops.sparse_attention import sparse_attention
from tpcompile.passes.ir.facts import Size, is_tensor, shape, val
from tpcompile.passes.ir.graph import (
    Opaque,
    aten,
    concrete,
    describe,
    op_name,
    operands,
    touches_mutated,
    weight_only,
)
from tpcompile.passes.rules import parts
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.marks import same_shape
from tpcompile.passes.rules.parts import Part, Step
from tpcompile.passes.rules.table import is_product, rule_for
from tpcompile.passes.tokens.experts import Sorting

#: The ops with which a model hides places in its results.
MASKING = ("mul", "masked_fill", "where")


class CannotSkip(Exception):
    """No skip can be proved in a graph. The message says why, as a clause."""


@dataclass
class Labelling:
    rows: Size
    columns: Size
    #: For each op that runs on the tokens, where its result and its operands have them.
    steps: dict[Node, Step] = field(default_factory=dict)
    #: Those of them that are attention among the places of a row, and those that attend to something else.
    attentions: list[Node] = field(default_factory=list)
    cross_attentions: list[Node] = field(default_factory=list)
    #: The ops that count the tokens' rows for each expert.
    counts: list[Node] = field(default_factory=list)

    def part(self, node: Node) -> Part | None:
        return self.steps[node].result if node in self.steps else None

    def grid_at(self, node: Node, row: int, column: int) -> Part | None:
        """Return the places, if these two dimensions of a value are the grid."""
        sizes = shape(node)
        if len(sizes) <= column or not same_shape((sizes[row], sizes[column]), (self.rows, self.columns)):
            return None
        return Part((column,) if concrete(self.rows) == 1 else (row, column))

    def exits(self, node: Node) -> list[Node]:
        """Return the users of a value that read it in the dense layout."""
        return [user for user in node.users if user not in self.steps and user not in self.counts]


def is_attention(node: Node) -> bool:
    return node.target is sparse_attention or op_name(node) == "scaled_dot_product_attention"


def grid_of(graph: Graph) -> tuple[Size, Size]:
    """Return the rows and columns of the last attention's queries, or else of the last lookup or product."""
    weights = weight_only(graph)
    calls = [node for node in reversed(graph.nodes) if node.op == "call_function" and node not in weights]
    queries = (shape(node)[::2] for node in calls if is_attention(node) and len(shape(node)) == 4)
    others = (shape(node)[:2] for node in calls if _begins(node, weights) and len(shape(node)) == 3)
    if (grid := next(queries, None) or next(others, None)) is None or concrete(grid[1]) == 1:
        raise CannotSkip("the model does not work on rows of several tokens")
    return grid[0], grid[1]


def label(graph: Graph) -> Labelling:
    found, weights = Labelling(*grid_of(graph)), weight_only(graph)
    before_work, sorting = _before_work(graph), Sorting(found.steps)
    #: What follows an op that has read the dense layout, each with that op.
    after_exit: dict[Node, Node] = {}
    has_product = False
    for node in graph.nodes:
        if node.op != "call_function" or node in weights:
            continue
        sources = node.all_input_nodes
        if earlier := next(filter(None, map(after_exit.get, sources)), None):
            after_exit[node] = earlier
        elif sorting.is_count(node):
            found.counts.append(node)
        elif step := _step(node, found, sorting, weights, node in before_work):
            found.steps[node] = step
            has_product |= is_product(node)
        elif not found.steps.keys().isdisjoint(sources):
            if has_product or node not in before_work:
                after_exit[node] = node
            else:  # as when images are placed among the embeddings
                found.steps.clear()
    if stray := sorting.stray_reader(found.counts):
        raise CannotSkip(f"{describe(stray)} reads rows that are sorted by expert")
    left = [node for node in after_exit if is_product(node)]
    if len(left) >= sum(map(is_product, found.steps)):
        raise CannotSkip(f"{describe(after_exit[left[0]])} may mix tokens" if left else "no product runs on the tokens")
    return found


def _begins(node: Node, weights: set[Node]) -> bool:
    """Whether the op looks ids up in a table, or multiplies by a weight."""
    if not isinstance(rule := rule_for(node), Dims) or op_name(node) == "convolution":
        return False
    return operands(node)[0] in weights if rule.looks_up else rule.product and not weights.isdisjoint(operands(node))


def _before_work(graph: Graph) -> set[Node]:
    """Return the values that a product depends on."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in found or is_product(node):
            found.update(node.all_input_nodes)
    return found


def _step(node: Node, found: Labelling, sorting: Sorting, weights: set[Node], is_before_work: bool) -> Step | None:
    sources = operands(node)
    given = {at: found.steps[source].result for at, source in enumerate(sources) if source in found.steps}
    if touches_mutated(node) or val(node) is None or not (given or _begins(node, weights)):
        return None
    # Equal tokens add their gradients up before a custom backward, which need not be linear.
    if isinstance(node.target, Opaque) and node.target.name != "requires_grad_":
        return None
    if is_attention(node):
        return _attention(node, found, given)
    if step := sorting.step(node):
        return step
    step = _by_place(node, given) if given else _first(node, found)
    if step is None or not sorting.allows(node, step):
        return None
    for at, part in given.items():
        if not ((wanted := step.operands[at]) and wanted[1] == part and same_shape(wanted[0], shape(sources[at]))):
            return None
    # A mask on a result must see the dense layout, where it tells which places are read.
    is_mask = op_name(node) in MASKING and any(wanted and at not in given for at, wanted in enumerate(step.operands))
    return None if is_mask and not is_before_work else step


def _first(node: Node, found: Labelling) -> Step | None:
    rule = rule_for(node)
    assert isinstance(rule, Dims)
    if len(shape(node)) != 3 or (part := found.grid_at(node, 0, 1)) is None:
        return None
    return _lookup(node, part) if rule.looks_up else parts.along(node, rule, [rule.result[dim] for dim in part.dims])


def _lookup(node: Node, part: Part) -> Step:
    return Step(part, (None, (shape(operands(node)[1]), part)))


def _by_place(node: Node, given: dict[int, Part]) -> Step | None:
    (at, part), sources, rule = next(iter(given.items())), operands(node), rule_for(node)
    if node.target is operator.getitem or (op_name(node) == "cat" and len(sources) == 1):
        return Step(part, ((shape(sources[0]), part),))
    picks_rows = node.target is aten.index.Tensor and node.args[1] == sources[1:] and len(sources) == 2
    if at == 1 and ((isinstance(rule, Dims) and rule.looks_up) or (picks_rows and val(sources[1]).dtype != torch.bool)):
        return _lookup(node, part)
    is_plain = is_tensor(node) or all(user.target is operator.getitem for user in node.users)
    return parts.carried(node, rule, at, part) if is_plain else None


def _attention(node: Node, found: Labelling, given: dict[int, Part]) -> Step | None:
    part = found.grid_at(node, 0, 2) if len(shape(node)) == 4 else None
    if part is None or given not in ({0: part}, dict.fromkeys(range(3), part)):
        return None
    (found.attentions if len(given) == 3 else found.cross_attentions).append(node)
    return Step(part, tuple((shape(each), part) if at in given else None for at, each in enumerate(operands(node))))
