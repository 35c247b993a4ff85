"""What the passes know about a graph's nodes.

A node's `meta` holds `val`, its fake value, and `origin`, its place in the user's model. Symbolic sizes stand in
arguments as `SymInt`s until `regions` binds them, so no pass can mistake a local size for a dense one.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node, map_arg

from tpcompile.compat.dispatch import OpOverload, is_mutable, schema
from tpcompile.distributed.layout import Layout, Split
from tpcompile.passes.ir import kernels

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
    for index, argument in enumerate(schema(node.target).arguments):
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
    return node.target.heads if isinstance(node.target, Opaque) else kernels.of_op(node, val)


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
        return is_mutable(node.target)

    for node in reversed(graph.nodes):
        if not node.users and not has_effect(node):
            graph.erase_node(node)
    return graph


def describe(node: Node) -> str:
    """The op and its place in the user's code, for messages."""
    where = origin(node).source
    return f"{node.target}" + (f" at {where}" if where else "")


def steering_numbers(graph: Graph) -> set[Node]:
    """Single random numbers on which the model may branch, as in LayerDrop. All data ranks must draw them alike.

    A draw for each row, as in DropPath, meets the batch. That tells it apart where a rank's batch has one row.
    """
    draws = [node for node in graph.nodes if is_random(node) and not operands(node)]
    single = [node for node in draws if concrete(tensor_val(node).numel()) == 1]
    apart = weight_only(graph) if single else set()
    for node in reversed(graph.nodes) if single else ():
        if any(user.op != "output" and user not in apart for user in node.users):
            apart.discard(node)
    return {node for node in single if not shape(node) or (len(shape(node)) == 1 and node in apart)}
