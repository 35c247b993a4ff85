"""Find what can be split, by following features through the graph.

Each output feature of a product with a weight gets an id. Ids that meet are merged. The next product with a weight
ends the *component*, and the classes of ids that remain are its *units*: neurons or heads. No names are read.
"""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import networkx as nx
import numpy as np
from torch.fx import Graph, Node

from tpcompile.ops.quantized import dequantize
from tpcompile.passes.ir.facts import input_of, is_mutated, shape, tensor_val, val
from tpcompile.passes.ir.graph import aten, concrete, describe, op_name, operands, weight_only
from tpcompile.passes.planner.forest import Forest
from tpcompile.passes.rules.kinds import Dims, Loss, Reshape, Rule, Slice, carried
from tpcompile.passes.rules.marks import Marks, aligned, concatenated
from tpcompile.passes.rules.table import Trait, has_trait, rule_for

#: A weight's name and one of its dimensions.
WeightDim = tuple[str, int]


@dataclass(frozen=True)
class Binding:
    """Index `indices[i]` of a weight's dimension is used with feature `ids[i]`."""

    weight: WeightDim
    indices: np.ndarray
    ids: np.ndarray
    role: str


@dataclass
class Product:
    """A product with a weight, and what happens to the features that it starts."""

    node: Node
    number: int
    ids: np.ndarray
    #: The size of its weight.
    numel: int
    #: A bit for each product upstream, itself included.
    upstream: int
    bindings: list[Binding] = field(default_factory=list)
    #: The products that end these features, with the ids that reach each.
    ends: list[tuple[int, np.ndarray]] = field(default_factory=list)
    #: Ids that several others meet, beside those others: a KV head and its query heads.
    sharing: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    #: The ops that need all these features at once, and whether each has a rule.
    blocks: list[tuple[str, bool]] = field(default_factory=list)
    #: What the features pass through: "attention", "norm", "loss", "add", or any other "work".
    passes: set[str] = field(default_factory=set)
    #: Whether they pass a convolution too, as those of a state-space layer do.
    is_convolved: bool = False


@dataclass
class Matches:
    products: list[Product]
    #: The products whose features meet.
    components: list[list[Product]]
    units: Forest
    #: Tables whose rows are looked up by the batch, with the input that holds the ids, if they come straight from one.
    tables: list[tuple[WeightDim, int | None]]
    shapes: dict[str, tuple[int, ...]]
    #: The classes of the weights that a loss takes as they are, as an op that fuses a head does.
    classes: list[WeightDim]
    #: The weights that are codes. Their last dimension is bytes, and another's index may be several features.
    quantized: set[str]


@dataclass(frozen=True)
class _Flow:
    ids: Marks
    start: Product
    #: Whether the value is still the product's result, at most scaled, cast or reshaped.
    bare: bool = False


def match(graph: Graph) -> Matches:
    walk = _Walk(graph)
    for node in graph.nodes:
        walk.visit(node)
    groups = defaultdict(list)
    for product in walk.products:
        product.bindings = [b for b in product.bindings if b.role != "follows" or b.weight not in walk.needed_whole]
        groups[walk.joined[product.number]].append(product)
    stored = (operands(node)[0] for node in graph.find_nodes(op="call_function", target=dequantize))
    quantized = {input_of(node).name for node in stored if node.op == "placeholder"}
    return Matches(walk.products, list(groups.values()), walk.units, walk.tables, walk.shapes, walk.classes, quantized)


@functools.lru_cache(maxsize=64)
def _positions(size: int) -> np.ndarray:
    """Return the indices of a dimension as `[1, size]`. All weights of that size share them."""
    indices = np.arange(size)[None]
    indices.flags.writeable = False
    return indices


def _distinct(ids: np.ndarray) -> int:
    """Count the distinct ids. `np.unique` hashes them, which is many times slower."""
    return 1 + int(np.count_nonzero(np.diff(np.sort(ids, None))))


class _Walk:
    def __init__(self, graph: Graph) -> None:
        self.weight_only = weight_only(graph)
        self.units, self.joined = Forest(), nx.utils.UnionFind()
        self.products: list[Product] = []
        self.tables: list[tuple[WeightDim, int | None]] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.classes: list[WeightDim] = []
        self.flows: dict[Node, _Flow] = {}
        #: For a value made of weights, which index of each weight each of its elements comes from.
        self.positions: dict[Node, dict[WeightDim, Marks]] = defaultdict(dict)
        #: For an integer value that is an input's ids, rearranged or clamped, that input's number.
        self.ids_of: dict[Node, int] = {}
        self.upstream: dict[Node, int] = {}
        #: Weights that an op with no rule reads. Cutting a bias or a scale saves too little to gather it there.
        self.needed_whole: set[WeightDim] = set()

    def visit(self, node: Node) -> None:
        self.upstream[node] = 0
        for source in node.all_input_nodes:
            self.upstream[node] |= self.upstream[source]
        if node.op == "placeholder":
            self._input(node)
        elif node.op == "call_function":
            rule = rule_for(node)
            self._follow_ids(node, rule)
            if node in self.weight_only or self._picks_weights(node):
                self._follow_positions(node, rule)
            elif flow := self._follow_features(node, rule):
                if is_mutated(node):
                    flow.start.blocks.append((f"a write in place after {describe(node)}", True))
                else:
                    self.flows[node] = flow

    def _input(self, node: Node) -> None:
        given, value = input_of(node), val(node)
        if given.kind == "weight":
            self.shapes[given.name] = sizes = tuple(int(size) for size in value.shape)
            for dim, size in enumerate(sizes):
                if size > 1:
                    self.positions[node][given.name, dim] = Marks.along(dim, _positions(size), sizes)
        elif given.kind == "data" and hasattr(value, "dtype") and not value.is_floating_point():
            self.ids_of[node] = len(self.upstream)

    def _follow_ids(self, node: Node, rule: Rule | None) -> None:
        sources = [self.ids_of[source] for source in node.all_input_nodes if source in self.ids_of]
        keeps_ids = isinstance(rule, Reshape) or has_trait(node.target, Trait.MOVES | Trait.CONVERTS | Trait.KEEPS_IDS)
        if sources and keeps_ids:
            self.ids_of[node] = min(sources)
        if isinstance(rule, Dims) and rule.looks_up:
            table, ids = operands(node)
            if ids not in self.weight_only:
                self.tables += [(at, self.ids_of.get(ids)) for at, m in self.positions[table].items() if m.dims == [0]]

    def _picks_weights(self, node: Node) -> bool:
        """Whether the batch only chooses among weights, as it does each token's expert or that expert's bias."""
        keeps = has_trait(node.target, Trait.PICKS | Trait.MOVES | Trait.CONVERTS) and not is_mutated(node)
        floats = [each for each in operands(node) if tensor_val(each).is_floating_point()] if keeps else []
        return len(floats) == 1 and bool(self.positions[floats[0]])

    def _follow_positions(self, node: Node, rule: Rule | None) -> None:
        for index, operand in enumerate(operands(node)):
            for weight, marks in self.positions[operand].items():
                if (moved := carried(node, rule, marks, index)) is not None and moved.dims:
                    self.positions[node].setdefault(weight, moved)
                elif rule is None:
                    self.needed_whole.add(weight)

    def _follow_features(self, node: Node, rule: Rule | None) -> _Flow | None:
        flows = {index: self.flows[operand] for index, operand in enumerate(operands(node)) if operand in self.flows}
        match rule:
            case Dims(product=True) if self._weight_operand(node, rule) is not None:
                return self._weight_product(node, rule, flows)
            case Loss(class_dims):
                self._loss(node, class_dims, flows)
                return None
            case _ if not flows:
                return None
            case Reshape() | Slice() if (ids := carried(node, rule, flows[0].ids)) is not None:
                return replace(flows[0], ids=ids)
            case Dims(joins=int(dim)) if (
                len(flows) == len(operands(node))
                and any(dim in f.ids.dims for f in flows.values())
                and (ids := concatenated([flow.ids for flow in flows.values()], dim, shape(node)))
            ):
                self.joined.union(*(flow.start.number for flow in flows.values()))
                return _Flow(ids, flows[0].start)
            case Dims() as dims:
                return self._through(node, dims, flows)
        for flow in flows.values():
            flow.start.blocks.append((describe(node), rule is not None or is_mutated(node)))
        return None

    def _loss(self, node: Node, class_dims: tuple[int | None, ...], flows: dict[int, _Flow]) -> None:
        for at, (operand, dim) in enumerate(zip(operands(node), class_dims, strict=True)):
            if class_dims[0] is None:  # hidden states, and not logits
                self.classes += [weight for weight, marks in self.positions[operand].items() if marks.dims == [dim]]
            if flow := flows.get(at):
                if dim is None:
                    flow.start.blocks.append((describe(node), True))
                elif _distinct(self.units.find(flow.ids.array)) == len(flow.start.ids):
                    flow.start.passes.add("loss")

    def _weight_operand(self, node: Node, rule: Dims) -> int | None:
        if rule.attention:
            return None
        weights = [i for i, operand in enumerate(operands(node)) if self.positions[operand] and i != rule.addend]
        return max(weights, key=lambda at: (operands(node)[at] in self.weight_only, at), default=None)

    def _weight_product(self, node: Node, rule: Dims, flows: dict[int, _Flow]) -> _Flow | None:
        index = self._weight_operand(node, rule)
        assert index is not None
        weight, labels = operands(node)[index], rule.operands[index]
        factors = {at: flow for at, flow in flows.items() if at != rule.addend}
        for at, flow in factors.items():
            kept = [dim for dim in flow.ids.dims if rule.operands[at][dim] in rule.result]
            is_plain = flow.start.passes <= {"work", "add"}  # a bias and an activation
            if kept and rule.groups and flow.start.node.target is node.target and is_plain:
                factors[at] = replace(flow, ids=self._merged_along(flow.ids, kept))  # an MLP in each group
            elif kept and not (rule.groups and "norm" in flow.start.passes):  # the residual stream ends at any groups
                return self._through(node, rule, flows)  # a weight for each head, or one that mixes tokens
        number = len(self.products)
        for at, flow in factors.items():
            flow.start.ends.append((number, flow.ids.array.ravel()))
            if all(rule.operands[at][dim] is not None and rule.operands[at][dim] in labels for dim in flow.ids.dims):
                self._bind(weight, flow.ids.relabel(rule.operands[at], labels, shape(weight)), flow.start, "row")
        others = {label for at, each in enumerate(rule.operands) if at not in (index, rule.addend) for label in each}
        counts = [
            concrete(size) or 1 if label is not None and label in labels and label not in others - {rule.groups} else 1
            for label, size in zip(rule.result, shape(node), strict=True)
        ]
        self.upstream[node] |= 1 << number
        numel = math.prod(concrete(size) or 1 for size in shape(weight))
        product = Product(node, number, self.units.add(math.prod(counts)), numel, self.upstream[node])
        self.products.append(product)
        ids = Marks(product.ids.reshape(1, *counts), (1,) * len(counts), shape(node))
        self._bind_operands(node, rule, ids, product, "column")
        return _Flow(ids, product, bare=True)

    def _through(self, node: Node, rule: Dims, flows: dict[int, _Flow]) -> _Flow | None:
        """Carry features through an op that neither starts nor ends them."""
        arriving = []
        for index, flow in flows.items():
            ids, labels = self._current(flow.ids), rule.operands[index]
            lost = [dim for dim in ids.dims if labels[dim] is None or labels[dim] not in rule.result]
            normalized = [dim for dim in ids.dims if labels[dim] in rule.normalized]
            flow.start.is_convolved |= op_name(node) == "convolution"
            if rule.product:  # attention: only batch dimensions, which every factor has, can be split
                flow.start.passes.add("attention")
                factors = [each for at, each in enumerate(rule.operands[:2]) if at != rule.addend]
                is_free = self._weight_operand(node, rule) is not None or self._is_scan(rule, flows, index)
                lost = [
                    dim for dim in ids.dims if dim in lost or not (is_free or all(labels[dim] in f for f in factors))
                ]
            elif (lost or normalized) and len({*lost, *normalized}) == len(ids.dims):
                if any(labels[dim] is None for dim in lost):
                    flow.start.blocks.append((describe(node), True))
                    continue
                flow.start.passes.add("norm")
                if lost:
                    continue
                normalized = []
            ids = self._merged_along(ids, [*lost, *normalized])
            arriving.append(replace(flow, ids=ids.relabel(labels, rule.result, shape(node))))
        if not arriving:
            return None
        result = arriving[0]
        for flow in arriving[1:]:
            result = self._meet(node, result, flow)
        self._bind_operands(node, rule, result.ids, result.start, "follows")
        keeps_bare = Trait.MOVES | Trait.CONVERTS | Trait.SCALES | Trait.LINEAR
        if len(flows) == 1 and not rule.product and has_trait(node.target, keeps_bare):
            return result
        for flow in arriving:
            flow.start.passes.add("add" if flow.bare and node.target is aten.add.Tensor else "work")
        return replace(result, bare=False)

    def _is_scan(self, rule: Dims, flows: dict[int, _Flow], index: int) -> bool:
        """Whether the other factor's features are all summed over, as when a state-space layer reads its state out."""
        others = [rule.operands[at][dim] for at, flow in flows.items() if at != index for dim in flow.ids.dims]
        return not rule.attention and bool(others) and not set(others) & set(rule.result)

    def _current(self, ids: Marks) -> Marks:
        return ids.holding(self.units.find(ids.array))

    def _merged_along(self, ids: Marks, dims: list[int]) -> Marks:
        for dim in dims:
            self.units.union(ids.array, ids.array.take([0], dim + 1))
        return self._current(ids) if dims else ids

    def _meet(self, node: Node, first: _Flow, second: _Flow) -> _Flow:
        pair = aligned([self._current(first.ids), self._current(second.ids)])
        if pair is None or (pair[0].dims and pair[1].dims and not set(pair[0].dims) & set(pair[1].dims)):
            first, second = sorted((first, second), key=lambda flow: -flow.ids.array.size)
            second.start.blocks.append((describe(node), True))
            return first
        self.joined.union(first.start.number, second.start.number)
        left, right = (array.ravel() for array in np.broadcast_arrays(pair[0].array, pair[1].array))
        if np.array_equal(left, right):
            return first
        pairs, lefts, rights = map(_distinct, (left * len(self.units) + right, left, right))
        if pairs == lefts > rights:
            first.start.sharing.append((right, left))
            return first
        if pairs == rights > lefts:
            first.start.sharing.append((left, right))
            return second
        self.units.union(left, right)
        return first

    def _bind_operands(self, node: Node, rule: Dims, ids: Marks, product: Product, role: str) -> None:
        for index, operand in enumerate(operands(node)):
            for weight, marks in self.positions[operand].items():
                if (moved := carried(node, rule, marks, index)) is not None:
                    self._bind_marks(weight, moved, ids, product, role)

    def _bind(self, operand: Node, ids: Marks, product: Product, role: str) -> None:
        for weight, marks in self.positions[operand].items():
            self._bind_marks(weight, marks, ids, product, role)

    def _bind_marks(self, weight: WeightDim, positions: Marks, ids: Marks, product: Product, role: str) -> None:
        if set(positions.dims) & set(ids.dims) and (pair := aligned([positions, ids])):
            indices, features = (array.ravel() for array in np.broadcast_arrays(pair[0].array, pair[1].array))
            product.bindings.append(Binding(weight, indices, features, role))
