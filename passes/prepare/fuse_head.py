"""Fuse a head with the scalar loss that it feeds. Logits that the graph also returns are computed when read."""

import math
import operator
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from tpcompile.distributed import Pattern
from tpcompile.ops import head_loss, loss
from tpcompile.ops.head_scores import head_scores
from tpcompile.passes.ir import Setting, remove_dead
from tpcompile.passes.ir.emitter import Emitter, subgraph
from tpcompile.passes.ir.facts import (
    Input,
    NodeFacts,
    Size,
    facts,
    input_of,
    is_mutated,
    is_tensor,
    needs_grad,
    origin,
    shape,
    val,
)
from tpcompile.passes.ir.graph import arg, aten, is_cast, op_name, operands, readers_past, weight_only
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.marks import same_shape
from tpcompile.tensors import deferred


@dataclass
class _Head:
    """Logits as `outer * tanh(inner * z)` or `inner * z`, where z is a sum of products plus a bias."""

    weights: set[Node]
    #: Every node from the products to the loss.
    nodes: list[Node] = field(default_factory=list)
    steps: list[tuple[Node, int]] = field(default_factory=list)
    #: `[inner]` or `[inner, outer]`.
    tail: list[float] = field(default_factory=lambda: [1.0])
    #: Hidden states, weight, whether the weight is transposed, and scale.
    products: list[tuple[Node, Node, bool, float]] = field(default_factory=list)
    biases: list[tuple[Node, float]] = field(default_factory=list)

    def read(self, node: Node) -> bool:
        dim = len(shape(node)) - 1
        while node.op == "call_function":
            if (before := dimensions.before_move(node, dim)) is not None:
                self.steps.append((node, dim))
                dim = before
            elif (factor := _scalar_factor(node)) is not None:
                self.tail[0] *= factor
            elif node.target is aten.tanh.default and len(self.tail) == 1:
                self.tail.insert(0, 1.0)
            else:
                break
            self.nodes.append(node)
            node = operands(node)[0]
        return dim == len(shape(node)) - 1 and self._read_sum(node, shape(node), 1.0) and bool(self.products)

    def _read_sum(self, node: Node, sizes: tuple[Size, ...], scale: float) -> bool:
        if node in self.weights and same_shape(shape(node), sizes[-1:]):
            self.biases.append((node, scale))
            return True
        if node.op != "call_function" or not same_shape(shape(node), sizes):
            return False
        self.nodes.append(node)
        sources = operands(node)
        if is_cast(node) or _scalar_factor(node) is not None:
            return self._read_sum(sources[0], sizes, scale * (1.0 if is_cast(node) else _scalar_factor(node) or 0.0))
        if node.target is aten.add.Tensor and len(sources) == 2 and arg(node, "alpha") == 1:
            return all(self._read_sum(source, sizes, scale) for source in sources)
        if op_name(node) in ("linear", "matmul", "mm") and sources[1] in self.weights and len(shape(sources[1])) == 2:
            self.products.append((sources[0], sources[1], op_name(node) != "linear", scale))
            return all(self._read_sum(bias, sizes, scale) for bias in sources[2:])
        return False


def _scalar_factor(node: Node) -> float | None:
    if node.target in (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar):
        number = node.args[1]
        if isinstance(number, int | float) and number:
            return float(number) if op_name(node) == "mul" else 1 / number
    return None


def fuse_head(graph: Graph, setting: Setting) -> Graph:
    for rows in graph.find_nodes(op="call_function", target=loss.cross_entropy_rows):
        sums = {item.args[1]: list(item.users) for item in rows.users if item.target is operator.getitem}
        weight, head = arg(rows, "weight"), _Head(weight_only(graph))
        if (
            any(user.target is not aten.sum.default for users in sums.values() for user in users)
            or val(arg(rows, "target")).is_floating_point()
            or (weight is not None and needs_grad(weight))
            # A data rank with one example could fuse where the others cannot, and so skip a gather of the head.
            or (origin(rows).own_mean and setting.axes.data)
            or not head.read(arg(rows, "logits"))
        ):
            continue
        inside, output = set(head.nodes), graph.output_node()
        returned = [node for node in head.nodes if output in node.users]
        can_defer = not setting.keep_logits and all(map(needs_grad, returned))
        read = [source for node in head.nodes for source in (node, *node.all_input_nodes)]
        if any(set(node.users) - inside - {rows, output} for node in head.nodes) or (not can_defer and returned):
            continue
        if any(map(is_mutated, read)) or any(_is_row_parallel(weight) for _, weight, *_ in head.products):
            continue
        with graph.inserting_before(rows):
            results = _fused(Emitter(graph, rows), rows, head, setting)
            for index, users in sums.items():
                for user in users:  # the logits may have been narrowed, as fp64 ones are by `.float()`
                    user.replace_all_uses_with(Emitter(graph, rows).cast(results[index], val(user).dtype))
        with graph.inserting_before(output):
            for node in returned:
                output.replace_input_with(node, _deferred(graph, node, inside | head.weights))
    for scores in graph.find_nodes(op="call_function", target=head_scores):
        _prepare_scores(scores, setting)
    return remove_dead(graph)


def _prepare_scores(scores: Node, setting: Setting) -> None:
    """Run a per-token head between the regions, and spare it the rows whose results are all overwritten."""
    for node in (scores, *scores.users):
        facts(node).eager = True
    scores.update_arg(len(scores.args) - 1, setting.compile_region is not None)
    passed, readers = readers_past(scores.users, lambda node: node.target in (operator.getitem, aten.reshape.default))
    masks, valid = {_kept_by(reader, passed) for reader in readers}, arg(scores, "valid")
    if len(masks) == 1 and (kept := masks.pop()) is not None and kept < scores:
        with scores.graph.inserting_before(scores):
            emit = Emitter(scores.graph, scores)
            both = emit(aten.logical_and.default, valid, emit(aten.reshape.default, kept, list(shape(valid))))
        scores.replace_input_with(valid, both)


def _kept_by(node: Node, values: list[Node]) -> Node | None:
    """Return `kept`, if the node is `value.masked_fill(~kept, number)` with nothing broadcast."""
    if node.target is not aten.masked_fill.Scalar:
        return None
    value, mask = operands(node)
    if value not in values or mask.target is not aten.bitwise_not.default or not same_shape(shape(value), shape(mask)):
        return None
    while (mask := operands(mask)[0]).target is aten.reshape.default:
        pass
    return None if is_mutated(mask) else mask


def _is_row_parallel(weight: Node) -> bool:
    """Whether the head ends split features, as a small classifier may. Then no rank has whole logits of any class."""
    if weight.op != "placeholder":
        return any(map(_is_row_parallel, operands(weight)))
    layout = input_of(weight).layout
    return layout is not None and layout.cut is not None and layout.pattern in (Pattern.MLP, Pattern.ATTENTION)


def _fused(emit: Emitter, rows: Node, head: _Head, setting: Setting) -> list[Node]:
    count = math.prod(shape(arg(rows, "valid")))

    def scaled(node: Node, scale: float) -> Node:
        return node if scale == 1 else emit(aten.mul.Tensor, node, scale)

    parts = []
    # The widest product comes first: it sets the dtype of the logits, and adapters are added to it.
    for hidden, weight, transposed, scale in sorted(head.products, key=lambda product: -int(shape(product[0])[-1])):
        hidden = dimensions.replay(emit, head.steps, scaled(hidden, scale), len(shape(hidden)) - 1)
        parts.append(emit(aten.reshape.default, hidden, [count, shape(hidden)[-1]]))
        parts.append(emit(aten.transpose.int, weight, 0, 1) if transposed else weight)
    if head.biases:
        bias, *others = (scaled(bias, scale) for bias, scale in head.biases)
        for other in others:
            bias = emit(aten.add.Tensor, bias, other)
        parts.append(bias)
    target, valid = (emit(aten.reshape.default, arg(rows, name), [count]) for name in ("target", "valid"))
    options = (head.tail, *rows.args[4:], setting.compile_region is not None)
    fused = emit(head_loss.head_loss, parts, target, arg(rows, "weight"), valid, *options)
    facts(fused).eager = True
    return emit.items(fused)


def _deferred(graph: Graph, result: Node, inside: set[Node]) -> Node:
    """Emit the logits as a `DeferredTensor`. Its first argument holds their dense graph, for `deferred_logits`."""
    needed, frontier = {result}, [result]
    while frontier:
        node = frontier.pop()
        fresh = [source for source in node.all_input_nodes if source not in needed] if node in inside else []
        needed.update(fresh)
        frontier += fresh
    sizes = [node for node in graph.find_nodes(op="placeholder") if not is_tensor(node)]
    inputs = sizes + [n for n in graph.nodes if n in needed and (n.op == "placeholder" or n not in inside)]
    given = {n: input_of(n) if n.op == "placeholder" and not input_of(n).split else Input(n.name) for n in inputs}
    nodes = [node for node in graph.nodes if node in needed and node not in given]
    later = subgraph({node: NodeFacts(input=each) for node, each in given.items()}, nodes, [result])
    computation = deferred.Computation(later, val(result).dtype)
    return Emitter(graph).eager(val(result), deferred.defer, computation, list(shape(result)), *given)
