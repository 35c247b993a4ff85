"""Questions about a graph and its ops."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from tpcompile.compat.dispatch import OpOverload, schema, written_arguments
from tpcompile.distributed import Axis, name_of
from tpcompile.distributed.fallbacks import Fallback
from tpcompile.ops import pairs, recomputing
from tpcompile.ops.pairs import Pair
from tpcompile.passes.ir import kernels
from tpcompile.passes.ir.facts import Size, facts, input_of, is_mutated, origin, shape, tensor_val, val

aten = torch.ops.aten
CROSS_ENTROPIES = ("cross_entropy_loss", "nll_loss_nd", "nll_loss", "nll_loss2d")


def source_line(file: str, line: int | str) -> str:
    """`file:line`, with a library's file named by its place in the package."""
    return f"{re.sub(r'.*(site|dist)-packages.', '', file)}:{line}"


@dataclass(frozen=True, eq=False, repr=False)
class Opaque:
    """A call that capture kept whole, such as a custom autograd function."""

    name: str
    #: Takes `numbering` and then the node's arguments.
    call: Callable[..., Any]
    #: Equal for two calls that do the same.
    code: str
    pointwise: bool = False
    may_draw: bool = False
    heads: kernels.Heads | None = None
    numbering: kernels.Numbering | None = None

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *args: Any) -> Any:
        return self.call(self.numbering, *args)

    def __repr__(self) -> str:
        return self.name


def args_of(node: Node) -> Any:
    """Return the node's arguments untyped, because ours hold objects that FX's types do not foresee."""
    return node.args


def operands(node: Node) -> list[Node]:
    """Return the node's tensor arguments in order, repeats included."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def arg(node: Node, name: str) -> Any:
    """Return an op's argument by its name in the schema."""
    assert isinstance(node.target, OpOverload)
    for index, argument in enumerate(schema(node.target).arguments):
        if argument.name == name:
            return node.args[index] if index < len(node.args) else node.kwargs.get(name, argument.default_value)
    return None


def op_name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def concrete(size: Size) -> int | None:
    """Return the size, if it is the same in every call of this graph. Adds no guard."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def growth(before: Node, after: Node) -> float:
    """Return the ratio of two values' sizes, in the call that is being traced. Adds no guard."""
    sizes = (tensor_val(node).numel() for node in (after, before))
    top, bottom = (size if isinstance(size, int) else size.node.hint for size in sizes)
    return float(top / bottom) if top and bottom else 1.0


def is_cast(node: Node) -> bool:
    """Whether the node changes a floating-point dtype, and nothing else."""
    if node.target is not aten._to_copy.default:
        return False
    before, after = val(operands(node)[0]), val(node)
    return before.is_floating_point() and after.is_floating_point() and before.device == after.device


def pair_of(node: Node) -> Pair | None:
    return pairs.describe(node.target, node.args)


def is_pair(node: Node, op: OpOverload, axis: Axis) -> bool:
    """Whether the node is this collective pair, on this axis."""
    return node.target is op and node.args[-1] == name_of(axis)


def is_weight(node: Node) -> bool:
    return node.target is local_of or (node.op == "placeholder" and input_of(node).kind == "weight")


def written(node: Node) -> list[Node]:
    """Return the operands that the node writes to."""
    found: list[Node] = []
    if isinstance(node.target, OpOverload):
        map_arg(written_arguments(node.target, node.args, node.kwargs), found.append)
    return found


def reads_strides(node: Node) -> bool:
    """Whether the op addresses its first operand's memory, and not its elements."""
    return op_name(node) in ("as_strided", "as_strided_copy", "as_strided_scatter", "_reshape_alias")


def touches_mutated(node: Node) -> bool:
    return any(map(is_mutated, (node, *node.all_input_nodes)))


def readers_past(users: Iterable[Node], passes: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
    """Walk on from `users` through the nodes that `passes` accepts. Return those in graph order, and the others."""
    passed, readers, frontier = [], [], list(users)
    while frontier:
        if passes(node := frontier.pop()):
            passed.append(node)
            frontier += node.users
        else:
            readers.append(node)
    return sorted(passed), readers


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def steps_to(value: Node, is_source: Callable[[Node], bool], is_step: Callable[[Node], bool]) -> list[Node]:
    """Return the one source that such steps make a value of, and those steps, in graph order. Else nothing."""
    found, sources = [value], 0
    for node in found:
        if is_source(node):
            sources += 1
        elif is_step(node):
            found += [operand for operand in node.all_input_nodes if operand not in found]
        else:
            return []
    return sorted(found) if sources == 1 else []


def fallbacks(graph: Graph) -> list[Fallback]:
    return [each for node in graph.nodes for each in facts(node).fallbacks]


def has_policy(node: Node) -> bool:
    """Whether the node is in a checkpoint with a `context_fn`. That must see each op, so the node is not compiled."""
    return origin(node).checkpoint is not None and origin(node).contexts not in (None, recomputing.selective)


def is_selective(node: Node) -> bool:
    """Whether the node is in a checkpoint of `recompute="selective"`."""
    return origin(node).checkpoint is not None and origin(node).contexts is recomputing.selective


def heads_of(node: Node) -> kernels.Heads | None:
    return node.target.heads if isinstance(node.target, Opaque) else kernels.of_op(node, val)


def runs_foreign_code(node: Node) -> bool:
    """Whether the node runs code that is neither torch's nor ours, and may mix elements."""
    if isinstance(node.target, Opaque):
        return not node.target.pointwise
    return isinstance(node.target, OpOverload) and node.target.namespace not in ("aten", "prims", "tpcompile")


def is_random(node: Node) -> bool:
    if heads := heads_of(node):
        return heads.has_dropout
    if isinstance(node.target, Opaque):
        return node.target.may_draw
    if op_name(node) == "scaled_dot_product_attention":
        return bool(arg(node, "dropout_p"))
    return isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags


def local_of(weight: Tensor, own_experts: bool = False) -> Tensor:
    """Stand for a sharded weight's tp slice, or this dp rank's experts of it, until `flat_shard` replaces this call."""
    raise AssertionError("flat_shard has not run")


def weight_only(graph: Graph) -> set[Node]:
    """Return the values that do not depend on the batch: weights, buffers, constants and what they alone make."""
    found: set[Node] = set()
    for node in graph.nodes:
        if is_mutated(node):  # the batch may be written into it later
            continue
        if node.op == "placeholder":
            if input_of(node).kind != "data":
                found.add(node)
        elif all(source in found for source in node.all_input_nodes):
            found.add(node)
    return found


def spelled(graph: Graph, name: Callable[[Node], Any]) -> str:
    """Return a text that is equal for two graphs whose nodes have the same `name` and the same arguments."""
    numbers = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    return repr([(name(node), map_arg((node.args, node.kwargs), numbers.get)) for node in graph.nodes])


def describe(node: Node) -> str:
    """Return the op and its place in the user's code, for messages."""
    where = origin(node).source
    return f"{node.target}" + (f" at {where}" if where else "")


def steering_numbers(graph: Graph) -> set[Node]:
    """Return the single random numbers on which the model may branch, as in LayerDrop. Data ranks must share them.

    A number for each row, as in DropPath, meets the batch. That tells it apart where a rank's batch has one row.
    """
    numbers = [node for node in graph.nodes if is_random(node) and not operands(node)]
    single = [node for node in numbers if concrete(tensor_val(node).numel()) == 1]
    apart = weight_only(graph) if single else set()
    for node in reversed(graph.nodes) if single else ():
        if any(user.op != "output" and user not in apart for user in node.users):
            apart.discard(node)
    return {node for node in single if not shape(node) or (len(shape(node)) == 1 and node in apart)}
