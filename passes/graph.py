"""What the passes know about a graph, and how they add nodes to it.

A node's `meta` holds `val`, its fake value, and `origin`, its place in the user's model. Symbolic sizes stand in
arguments as `SymInt`s until `regions` binds them, so no pass can mistake a local size for a dense one.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import SymInt, Tensor
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node, map_arg

from tpcompile.layout import Axes, Layout, Split
from tpcompile.passes import kernels

aten = torch.ops.aten
Size = int | SymInt


def source_line(file: str, line: int | str) -> str:
    """`file:line`, with a library's file named by its place in the package."""
    return f"{re.sub(r'.*(site|dist)-packages.', '', file)}:{line}"


class ModuleCall(NamedTuple):
    #: Tells two calls of one module apart.
    key: str
    path: str
    cls: type


@dataclass(frozen=True)
class Origin:
    modules: tuple[ModuleCall, ...] = ()
    #: `file:line` in the user's code.
    source: str = ""
    #: Which activation checkpoint the node is in.
    checkpoint: int | None = None
    #: Which captured op the node is, or was made from.
    serial: int = -1


@dataclass(frozen=True)
class Input:
    """A placeholder's `meta["input"]`."""

    name: str
    kind: Literal["weight", "buffer", "data"] = "data"
    #: A sharded weight's layout. For a plain weight, the cut that the plan wants.
    layout: Layout | None = None
    sharded: bool = False
    split: Split | None = None


@dataclass(frozen=True)
class Setting:
    """What every pass is given beside the graph."""

    axes: Axes
    device: torch.device
    strict: bool = False
    check_batches: bool = False
    keep_logits: bool = False
    keep_weights: bool = False
    sequence_parallel: bool = False
    #: Whether code of ours receives the results, so that every split one may stay split.
    results_stay_split: bool = True
    #: Whether plain weights have their gradients averaged over dp.
    average_plain_weights: bool = False
    #: Compiles a region, given fake inputs. `None` runs the graph as it is.
    compile_region: Callable[[GraphModule, list[Any]], Callable[..., Any]] | None = None
    #: The sizes of the model's vocabularies. A result of such a width is taken for logits.
    vocabularies: set[int] = field(default_factory=set)
    #: Where passes report fallbacks.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False, repr=False)
class Opaque:
    """A call that capture kept whole, such as a custom autograd function."""

    name: str
    #: Takes `first_head` and then the node's arguments.
    call: Callable[..., Any]
    #: Equal for two calls that do the same.
    code: str
    pointwise: bool = False
    heads: kernels.Heads | None = None
    #: For a kernel that numbers its heads, the dense number of this rank's first.
    first_head: int | None = None

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *args: Any) -> Any:
        return self.call(self.first_head, *args)

    def __repr__(self) -> str:
        return self.name


#: Entries of `meta` that a node passes on to the nodes that replace it.
_INHERITED = ("origin", "segment")


class Emitter:
    """Adds nodes at the graph's insertion point, and works out their fake values."""

    def __init__(self, graph: Graph, like: Node | None = None) -> None:
        self.graph, self.like = graph, like

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        values, keyword_values = map_arg((args, kwargs), val)
        return self.given(op(*values, **keyword_values), op, *args, **kwargs)

    def given(self, value: Any, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = new_call(self.graph, op, args, kwargs)
        if self.like is not None:
            node.meta.update({key: self.like.meta[key] for key in _INHERITED if key in self.like.meta})
        node.meta["val"] = value
        return node

    def eager(self, value: Any, op: Any, *args: Any, **kwargs: Any) -> Node:
        """A node that stays outside the compiled regions."""
        node = self.given(value, op, *args, **kwargs)
        node.meta["eager"] = True
        return node

    def items(self, node: Node) -> list[Node]:
        items = [self.given(value, operator.getitem, node, index) for index, value in enumerate(val(node))]
        for item in items:
            item.meta["eager"] = is_eager(node)
        return items

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if val(node).dtype == dtype else self(aten._to_copy.default, node, dtype=dtype)

    def placeholder(self, name: str, meta: Mapping[str, Any]) -> Node:
        node = self.graph.placeholder(name)
        node.meta.update(meta)
        return node


def new_call(graph: Graph, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    node = graph.create_node("call_function", target)
    node.args, node.kwargs = args, kwargs  # given to `create_node`, a symbolic size would draw a warning
    return node


def copy_nodes(graph: Graph, nodes: Iterable[Node], copies: dict[Node, Node]) -> None:
    """Append copies of `nodes`. `copies` maps what they read from outside, and gains each of them."""
    for node in nodes:
        if node.op == "call_function":
            copy = new_call(graph, node.target, *map_arg((node.args, node.kwargs), copies.__getitem__))
        else:
            copy = graph.create_node(node.op, node.target)
            copy.args = map_arg(node.args, copies.__getitem__)
        copy.meta, copies[node] = dict(node.meta), copy


def val(node: Node) -> Any:
    return node.meta["val"]


def tensor_val(node: Node) -> Tensor:
    """The node's tensor, or the first of several."""
    value = val(node)
    return value[0] if isinstance(value, tuple | list) else value


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(tensor_val(node).shape)


def origin(node: Node) -> Origin:
    return node.meta.get("origin", Origin())


def is_eager(node: Node) -> bool:
    return bool(node.meta.get("eager"))


def is_pinned(node: Node) -> bool:
    """Whether the node's memory is written in place. Such a value stays replicated, and passes leave it alone."""
    return "pinned" in node.meta


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def needs_grad(node: Node) -> bool:
    value = node.meta.get("val")
    return any(
        isinstance(t, Tensor) and t.requires_grad for t in (value if isinstance(value, tuple | list) else [value])
    )


def args_of(node: Node) -> Any:
    """Ours also hold objects that FX's types do not foresee."""
    return node.args


def operands(node: Node) -> list[Node]:
    """The node's tensor arguments in order, repeats included."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def arg(node: Node, name: str) -> Any:
    """An op's argument by its name in the schema."""
    assert isinstance(node.target, OpOverload)
    for index, argument in enumerate(node.target._schema.arguments):
        if argument.name == name:
            return node.args[index] if index < len(node.args) else node.kwargs.get(name, argument.default_value)
    return None


def op_name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def concrete(size: Size) -> int | None:
    """The size, if it is the same in every call of this graph. Adds no guard."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def is_cast(node: Node) -> bool:
    """A change of floating-point dtype, and of nothing else."""
    if node.target is not aten._to_copy.default:
        return False
    before, after = val(operands(node)[0]), val(node)
    return before.is_floating_point() and after.is_floating_point() and before.device == after.device


def heads_of(node: Node) -> kernels.Heads | None:
    return node.target.heads if isinstance(node.target, Opaque) else kernels.of_op(node)


def is_random(node: Node) -> bool:
    if heads := heads_of(node):
        return heads.has_dropout
    if node.target is aten.scaled_dot_product_attention.default:
        return bool(arg(node, "dropout_p"))
    return isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags


def local_of(weight: Tensor) -> Tensor:
    """Stands for a sharded weight's tp slice until `flat_shard` replaces it."""
    raise AssertionError("flat_shard has not run")


def weight_only(graph: Graph) -> set[Node]:
    """The values that do not depend on the batch: weights, buffers, constants and what is made of them alone."""
    found: set[Node] = set()
    for node in graph.nodes:
        if is_pinned(node):  # the batch may be written into it later
            continue
        if node.op == "placeholder":
            if node.meta["input"].kind != "data":
                found.add(node)
        elif all(source in found for source in node.all_input_nodes):
            found.add(node)
    return found


def remove_dead(graph: Graph) -> Graph:
    def has_effect(node: Node) -> bool:
        if node.op != "call_function" or val(node) is None:
            return True
        return isinstance(node.target, OpOverload) and node.target._schema.is_mutable

    for node in reversed(graph.nodes):
        if not node.users and not has_effect(node):
            graph.erase_node(node)
    return graph


def describe(node: Node) -> str:
    """The op and its place in the user's code, for messages."""
    where = origin(node).source
    return f"{node.target}" + (f" at {where}" if where else "")
