"""Find the ops that treat each place by itself, and so can run on any choice of places.

The places are a `Part` of each value, and follow the ops' rules as the parts of context parallelism do. They start at
the first lookup or product on the grid. They leave for the dense layout where an op mixes them, and come back if
`mixing` can follow that. If it cannot, all that comes after keeps the dense layout.
"""

import operator
from dataclasses import dataclass, field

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
from tpcompile.passes.rules.parts import Part, Sizes, Step
from tpcompile.passes.rules.table import is_product, rule_for
from tpcompile.passes.tokens.experts import Sorting
from tpcompile.passes.tokens.mixing import Mixed, Mixing

#: The ops with which a model hides places in its results.
_MASKING = ("mul", "masked_fill", "where")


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
    #: The ops that count the tokens' rows for each expert, each with the sort of those rows.
    counts: dict[Node, Node] = field(default_factory=dict)
    #: The values whose rows are in such a sort's order, and the sorts themselves.
    sorts: dict[Node, Node] = field(default_factory=dict)
    #: The ops that mix places in the dense layout between those, and their other operands that run along the rows.
    mixed: dict[Node, Mixed] = field(default_factory=dict)
    by_row: list[tuple[Node, Sizes, Part]] = field(default_factory=list)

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
        return [user for user in node.users if not (user in self.steps or user in self.counts or user in self.mixed)]


def is_attention(node: Node) -> bool:
    return node.target is sparse_attention or op_name(node) == "scaled_dot_product_attention"


def is_lookup(node: Node) -> bool:
    """Whether the op picks rows of its first operand by the numbers in its second."""
    if node.target is aten.index.Tensor:
        sources = operands(node)
        return len(sources) == 2 and node.args[1] == sources[1:] and val(sources[1]).itemsize > 1
    return isinstance(rule := rule_for(node), Dims) and rule.looks_up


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
    return _Labeller(graph).run()


class _Labeller:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.found, self.weights = graph, Labelling(*grid_of(graph)), weight_only(graph)
        self.sorting, self.mixing = Sorting(self.found.steps, self.found.counts), Mixing(self.found.columns)
        self.before_work = _before_work(graph)
        #: What follows an op that has mixed the places in an unknown way, each with that op.
        self.lost: dict[Node, Node] = {}

    def run(self) -> Labelling:
        found = self.found
        for node in list(self.graph.nodes):
            if node.op == "call_function" and node not in self.weights:
                self._visit(node)
        if stray := self.sorting.stray_reader():
            raise CannotSkip(f"{describe(stray)} reads rows that are sorted by expert")
        left = list(filter(is_product, self.lost))
        if len(left) >= sum(map(is_product, found.steps)):
            raise CannotSkip(f"{describe(self.lost[left[0]])} may mix tokens" if left else "no product reads tokens")
        for node, mixed in reversed(self.mixing.values.items()):
            if any(user in found.steps or user in found.mixed for user in node.users):
                found.mixed[node] = mixed
        found.sorts = self.sorting.sorts
        found.by_row = [each for node in found.mixed for each in self.mixing.others.get(node, ())]
        return found

    def _visit(self, node: Node) -> None:
        found, sources = self.found, operands(node)
        given = {at: each for at, each in enumerate(sources) if each in found.steps or each in self.mixing.values}
        if earlier := next(filter(None, map(self.lost.get, sources)), None):
            self.lost[node] = earlier
        elif sort := self.sorting.counted(node):
            found.counts[node] = sort
        elif step := self._step(node, given):
            found.steps[node] = step
        elif given and not self._is_mixed(node, given):
            if node not in self.before_work or any(map(is_product, found.steps)):
                self.lost[node] = node
            else:  # begin again, as when images are placed among the embeddings
                for each in (found.steps, found.attentions, found.cross_attentions, self.mixing.values):
                    each.clear()

    def _is_mixed(self, node: Node, given: dict[int, Node]) -> bool:
        known = {at: self.mixing.values.get(each) or self._as_mixed(each) for at, each in given.items()}
        mixed = {at: each for at, each in known.items() if each}
        return node in self.before_work and len(mixed) == len(given) and self.mixing.follow(node, mixed)

    def _as_mixed(self, node: Node) -> Mixed | None:
        part = self.found.steps[node].result
        if node in self.sorting.sorts or not self._is_grid(node, part):
            return None
        return Mixed(Part(part.dims[:1]) if part.dims[1:] else None, frozenset({part.dims[-1] - len(shape(node))}))

    def _is_grid(self, node: Node, part: Part) -> bool:
        grid = [size for size in (self.found.rows, self.found.columns) if concrete(size) != 1]
        return part.inner == 1 and same_shape([shape(node)[dim] for dim in part.dims], grid)

    def _part(self, node: Node) -> Part | None:
        """Return where a value has the places, if each depends on no later one and so may enter the tokens."""
        if (mixed := self.mixing.values.get(node)) is None:
            return self.found.steps[node].result
        rows, (column, *others) = mixed.rows or Part(()), [dim + len(shape(node)) for dim in mixed.columns]
        part = Part((*rows.dims, column), rows.inner)
        return part if self._is_grid(node, part) and is_tensor(node) and not others and (mixed.lead or 0) <= 0 else None

    def _step(self, node: Node, sources: dict[int, Node]) -> Step | None:
        given = {at: part for at, each in sources.items() if (part := self._part(each))}
        if touches_mutated(node) or val(node) is None or not (given or _begins(node, self.weights)):
            return None
        # Equal tokens add their gradients up before a custom backward, which need not be linear.
        if len(given) != len(sources) or (isinstance(node.target, Opaque) and node.target.name != "requires_grad_"):
            return None
        if is_attention(node):
            return _attention(node, self.found, given)
        if step := self.sorting.step(node):
            return step
        step = _by_place(node, given) if given else _first(node, self.found)
        if step is None or not self.sorting.allows(node, step):
            return None
        for at, part in given.items():
            if not ((wanted := step.operands[at]) and wanted[1] == part and same_shape(wanted[0], shape(sources[at]))):
                return None
        # A mask on a result must see the dense layout, where it tells which places are read.
        is_mask = op_name(node) in _MASKING and any(each and at not in given for at, each in enumerate(step.operands))
        return None if is_mask and node not in self.before_work else step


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
    if at == 1 and is_lookup(node):
        return _lookup(node, part)
    is_plain = is_tensor(node) or all(user.target is operator.getitem for user in node.users)
    return parts.carried(node, rule, at, part) if is_plain else None


def _attention(node: Node, found: Labelling, given: dict[int, Part]) -> Step | None:
    part = found.grid_at(node, 0, 2) if len(shape(node)) == 4 else None
    if part is None or given not in ({0: part}, dict.fromkeys(range(3), part)):
        return None
    (found.attentions if len(given) == 3 else found.cross_attentions).append(node)
    return Step(part, tuple((shape(each), part) if at in given else None for at, each in enumerate(operands(node))))
