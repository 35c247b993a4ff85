"""Fused attention kernels other than `scaled_dot_product_attention`: which dimension of each operand is the heads."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from tpcompile.compat.dispatch import OpOverload, OpOverloadPacket, schema
from tpcompile.compat.tracing import example_value

#: flash-attention's ops from version 2 on, those of its builds on the hub, and torch's own variable-length ones.
_FLASH = re.compile(r"\w*flash_attn\w*::.*|torch_attn::_varlen_attn.*|aten::_flash_attention_(for|back)ward")
_PER_HEAD = ("alibi_slopes", "s_aux", "sinks", "learnable_sink")
#: What the autograd function around a kernel does besides. None of it mixes heads.
_HARMLESS = {"pad", "contiguous", "clone", "detach", "to", "empty_like", "zeros_like", "size", "stride"}


@dataclass(frozen=True)
class Heads:
    #: For each tensor operand, its dimension of heads, or `None` if every rank needs all of it. The first is the query.
    dims: tuple[int | None, ...]
    has_dropout: bool = False


def _flash_op(target: Any) -> OpOverload | None:
    op = getattr(target, "default", None) if isinstance(target, OpOverloadPacket) else target
    return op if isinstance(op, OpOverload) and _FLASH.fullmatch(schema(op).name) else None


def _flash_operands(
    node: Node, value_of: Callable[[Node], Any]
) -> tuple[dict[str, tuple[Node, int | None]], bool] | None:
    """Return a flash kernel's operands by name, each with its dimension of heads, and whether it has dropout."""
    if (op := _flash_op(node.target)) is None:
        return None
    names = [argument.name for argument in schema(op).arguments]
    if names[:3] not in (["q", "k", "v"], ["query", "key", "value"]):
        return None
    given, found = dict(zip(names, node.args, strict=False)) | dict(node.kwargs), {}
    for name, operand in given.items():
        if isinstance(operand, Node) and isinstance(value := value_of(operand), Tensor):
            dim = -2 if name in names[:3] else -1 if name in _PER_HEAD else None
            if dim is None and value.is_floating_point():
                return None
            found[name] = operand, dim
    return found, bool(given.get("dropout_p") or given.get("p_dropout"))


def of_op(node: Node, value_of: Callable[[Node], Any]) -> Heads | None:
    found = _flash_operands(node, value_of)
    return found and Heads(tuple(dim for _, dim in found[0].values()), found[1])


def of_function(forward: GraphModule, backward: GraphModule, arguments: Sequence[Any]) -> Heads | None:
    """Return the heads of an autograd function that is one flash kernel, from Dynamo's graphs of it."""
    calls = [node for body in (forward, backward) for node in body.graph.nodes if node.op.startswith("call")]
    kernels = [node for node in forward.graph.nodes if _flash_op(node.target)]
    inputs = forward.graph.find_nodes(op="placeholder")
    if (
        len(kernels) != 1
        or len(inputs) != len(arguments)
        or not all(_flash_op(n.target) or _keeps_heads(n) for n in calls)
    ):
        return None
    if (found := _flash_operands(kernels[0], example_value)) is None:
        return None
    dims: dict[Node, int | None] = {}
    for operand, dim in found[0].values():
        while operand.op != "placeholder" and operand.all_input_nodes:
            operand = operand.all_input_nodes[0]
        dims[operand] = dim
    tensors = [node for node, value in zip(inputs, arguments, strict=True) if isinstance(value, Tensor)]
    return Heads(tuple(dims.get(node) for node in tensors), found[1]) if dims.get(tensors[0]) == -2 else None


def _keeps_heads(node: Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    if name == "getitem":
        index: Any = node.args[1]
        of_tensor = isinstance(example_value(node.all_input_nodes[0]), Tensor)
        return not of_tensor or (isinstance(index, tuple) and len(index) == 2 and index[0] is Ellipsis)
    return name in _HARMLESS or not isinstance(example_value(node), Tensor)


def of_flex(arguments: Sequence[Any]) -> Heads:
    """Return the heads of `flex_attention`. What its score and mask functions have captured stays whole."""
    block_mask, captured = arguments[4], [*arguments[7], *arguments[8]]
    by_head = 3 + sum(isinstance(value, Tensor) for value in block_mask)
    return Heads((1,) * by_head + (None,) * sum(isinstance(value, Tensor) for value in captured))


def flex_from_head(first: int, arguments: Sequence[Any]) -> Sequence[Any]:
    """Return the arguments for a rank whose heads start at `first`, so that score and mask see dense numbers."""
    query, key, value, score, (*blocks, mask), *rest = arguments

    def local_score(value: Tensor, batch: Tensor, head: Tensor, *others: Any) -> Any:
        return score(value, batch, head + first, *others)

    def local_mask(batch: Tensor, head: Tensor, *others: Any) -> Any:
        return mask(batch, head + first, *others)

    return query, key, value, local_score, (*blocks, local_mask), *rest
