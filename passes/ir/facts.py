"""What is known of each node: its fake value, and its `NodeFacts`.

Symbolic sizes stand in arguments as `SymInt`s until `regions` binds them, so no pass can mistake a local size for a
dense one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import SymInt, Tensor
from torch.fx import Node

from tpcompile.distributed import Axis, Layout, Placement, Split
from tpcompile.distributed.fallbacks import Fallback

Size = int | SymInt
#: In a folded model, the numbers of a repeat's segments and checkpoints are the first period's plus a multiple of this.
REPEATS_APART = 10**6


class ModuleCall(NamedTuple):
    #: Tells two calls of one module apart.
    key: str
    path: str
    cls: type


@dataclass(frozen=True)
class Origin:
    """A node's place in the user's model."""

    modules: tuple[ModuleCall, ...] = ()
    #: `file:line` in the user's code.
    source: str = ""
    #: Which activation checkpoint the node is in. Those that `recompute` adds are negative.
    checkpoint: int | None = None
    #: That checkpoint's `context_fn`, which may hold a policy of what to save.
    contexts: Callable[[], Any] | None = None
    #: Whether the memory budget decides, in each call, how much of that checkpoint is recomputed.
    is_optional: bool = False
    #: Whether it may also run a part of the checkpoint in tiles.
    may_tile: bool = False
    #: Whether it has decided that the checkpoint's inputs wait for backward on the host.
    is_on_host: bool = False
    #: For a node that it runs in tiles: the result's dimension of tokens, if that has one.
    tiled: tuple[int, ...] | None = None
    #: Which captured op the node is, or was made from.
    serial: int = -1
    #: For a loss: whether its labels were picked out of the batch, so that its mean is not joined over dp.
    own_mean: bool = False
    #: Whether its result shared memory with an operand. Some ops do so unannounced, as `einsum` and `unsafe_chunk`.
    aliases: bool = False


@dataclass(frozen=True)
class Input:
    """What a placeholder stands for."""

    name: str
    kind: Literal["weight", "buffer", "data"] = "data"
    #: A sharded weight's layout. For a plain weight, the one that the plan wants.
    layout: Layout | None = None
    sharded: bool = False
    split: Split | None = None
    #: Equal for plain inputs that share memory.
    storage: int | None = None
    #: For a buffer, whether forward assigns another tensor in its place.
    replaced: bool = False


@dataclass
class NodeFacts:
    origin: Origin = field(default_factory=Origin)
    input: Input | None = None
    #: By axis name. On an axis that is not listed, the value is replicated.
    placements: Mapping[str, Placement] = field(default_factory=dict)
    #: By axis name, where a pass knows it: whether ranks hold different elements. A split value may be whole on all.
    differs: Mapping[str, bool] = field(default_factory=dict)
    #: Whether it stays outside the compiled regions.
    eager: bool = False
    #: For memory that is written in place, one number on all its aliases. Passes split none but a static cache.
    mutated: int | None = None
    #: Its segment's number, which rises along the graph.
    segment: int | None = None
    #: What the user is told, if the node gathers a value that could have stayed split.
    fallbacks: tuple[Fallback, ...] = ()


def facts(node: Node) -> NodeFacts:
    return node.meta.get("tpcompile") or node.meta.setdefault("tpcompile", NodeFacts())


def val(node: Node) -> Any:
    return node.meta.get("val")


def with_value(node: Node, value: Any, known: NodeFacts | None = None) -> Node:
    node.meta.update(val=value, tpcompile=known or facts(node))
    return node


def tensor_val(node: Node) -> Tensor:
    """Return the node's tensor, or the first of several."""
    value = val(node)
    return value[0] if isinstance(value, tuple | list) else value


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(tensor_val(node).shape)


def is_tensor(node: Node) -> bool:
    return isinstance(val(node), Tensor)


def needs_grad(node: Node) -> bool:
    values = val(node) if isinstance(val(node), tuple | list) else [val(node)]
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def origin(node: Node) -> Origin:
    return facts(node).origin


def input_of(placeholder: Node) -> Input:
    given = facts(placeholder).input
    assert given is not None
    return given


def layout_of(weight: Node) -> Layout:
    layout = input_of(weight).layout
    assert layout is not None
    return layout


def is_mutated(node: Node) -> bool:
    return facts(node).mutated is not None


def placement(node: Node, axis: Axis) -> Placement:
    return facts(node).placements.get(axis.name, Placement.REPLICATED)


def placed(node: Node, axis: Axis, new: Placement) -> Node:
    facts(node).placements = {**facts(node).placements, axis.name: new}
    return node


def differing(node: Node, axis: Axis, differs: bool = True) -> Node:
    facts(node).differs = {**facts(node).differs, axis.name: differs}
    return node
