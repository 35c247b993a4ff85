"""Following the tokens through a mixture of experts, which sorts their rows, works on them, and unsorts them.

That is right for any choice of tokens if a row's expert follows from its own key alone, and if nothing reads a row's
number or its neighbours in between.
"""

import operator

from torch.fx import Node

from tpcompile.ops.grouped import grouped_product
from tpcompile.passes.ir.facts import shape, val
from tpcompile.passes.ir.graph import arg, args_of, aten, op_name, operands
from tpcompile.passes.rules.experts import inverted_by, sort_behind
from tpcompile.passes.rules.marks import same
from tpcompile.passes.rules.parts import Part, Step
from tpcompile.passes.rules.table import reduced_dims


def _sort_of(order: Node) -> Node:
    return operands(order)[0] if order.target is operator.getitem else order


def _before_casts(node: Node) -> Node:
    while node.target is aten._to_copy.default:
        node = operands(node)[0]
    return node


class Sorting:
    """It reads the steps and the counts that have been found so far."""

    def __init__(self, steps: dict[Node, Step], counts: dict[Node, Node]) -> None:
        self.steps, self.counts = steps, counts
        #: The values whose rows are in a sort's order, and the sorts themselves, each with that sort.
        self.sorts: dict[Node, Node] = {}
        #: The values that are numbers of rows.
        self.indices: set[Node] = set()

    def counted(self, node: Node) -> Node | None:
        """Return the sort whose keys the op counts, or whose counts it sums."""
        name, sources = op_name(node), operands(node)
        if not sources or any(each in self.steps or each in self.counts for each in sources[1:]):
            return None
        if name in ("cumsum", "sum", "_to_copy") and sources[0] in self.counts:
            return self.counts[sources[0]]
        if name not in ("histc", "searchsorted") and not (name in ("le", "lt") and len(shape(node)) == 2):
            return None
        keys = _before_casts(sources[0])
        if keys.target is operator.getitem and keys.args[1] == 0 and operands(keys)[0] in self.sorts:
            return operands(keys)[0]
        return next((user for user in keys.users if self.sorts.get(user) is user and name != "searchsorted"), None)

    def step(self, node: Node) -> Step | None:
        """Return the step of an op that sorts, makes an index of the sort, moves rows by one, or multiplies them."""
        sources = operands(node)
        first = self.steps[sources[0]].result if sources and sources[0] in self.steps else None
        if first is None or first.dims != (0,):
            return None
        alike = Step(first, ((shape(sources[0]), first), *[None] * (len(sources) - 1)))
        sort = self.sorts.get(sources[0])
        if sources[0] in self.indices:
            is_index = sort_behind(node) or (inverted_by(node) is sources[0] and sort_behind(sources[0]))
            return self._noted(node, sort, alike, is_index=True) if is_index else None
        if op_name(node) in ("sort", "argsort") and sort is None:
            is_by_key = (
                len(shape(node)) == 1 and not val(sources[0]).is_floating_point() and not arg(node, "descending")
            )
            return self._noted(node, node, alike, is_index=op_name(node) == "argsort") if is_by_key else None
        if node.target is operator.getitem and sort is sources[0]:
            return self._noted(node, sort, alike, is_index=args_of(node)[1] == 1)
        if node.target is grouped_product and sort and sources[1] not in self.steps:
            return self._noted(node, sort, alike) if self._offsets_of(sources[2]) is sort else None
        if node.target is aten.index.Tensor and node.args[1] == sources[1:2] and sources[1] in self.indices:
            return self._moved(node, first, *sources)
        return None

    def _moved(self, node: Node, part: Part, rows: Node, index: Node) -> Step | None:
        sort, result = self.sorts[index], self.steps[index].result
        step = Step(result, ((shape(rows), part), (shape(index), result)))
        order, times = sort_behind(index) or (index, 0)
        if _sort_of(order) is sort:
            return (
                self._noted(node, sort, step) if rows not in self.sorts and part.inner * times == result.inner else None
            )
        is_inverse = (inverted := inverted_by(index)) is not None and _sort_of(inverted) is sort
        return step if is_inverse and self.sorts.get(rows) is sort else None

    def _offsets_of(self, offsets: Node) -> Node | None:
        """Return the sort, if the value says how many of its keys are below each of some bounds."""
        last = _before_casts(offsets)
        names = op_name(last), op_name(_before_casts(operands(last)[0])) if last in self.counts else ""
        is_sum = names in (("sum", "le"), ("sum", "lt")) and reduced_dims(last) == [1]
        return self.counts.get(last) if is_sum or names == ("cumsum", "histc") or names[0] == "searchsorted" else None

    def _noted(self, node: Node, sort: Node | None, step: Step, is_index: bool = False) -> Step:
        assert sort is not None
        self.sorts[node] = sort
        if is_index:
            self.indices.add(node)
        return step

    def allows(self, node: Node, step: Step) -> bool:
        """Whether an op that works place by place gets all its rows in one order. Its result then has that order."""
        by_row = [each for each, wanted in zip(operands(node), step.operands, strict=True) if wanted]
        sorts = {self.sorts.get(each) for each in by_row}
        if sorts <= {None}:
            return True
        keeps_rows = step.result.dims == (0,) and same(shape(node)[0], shape(by_row[0])[0])
        if len(sorts) > 1 or not keeps_rows or not self.indices.isdisjoint(by_row):
            return False
        return bool(self._noted(node, sorts.pop(), step))

    def stray_reader(self) -> Node | None:
        """Return an op that would notice that fewer rows are sorted or counted, if there is one."""
        of_rows = (user for node in self.sorts for user in node.users if user not in self.steps)
        of_counts = (user for node in self.counts for user in node.users)
        others = (user for user in of_counts if user.target is not grouped_product or user not in self.steps)
        return next((user for user in (*of_rows, *others) if user not in self.counts), None)
