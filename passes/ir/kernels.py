"""Other packages' fused attention and convolution kernels: which dimension of each operand is the heads or channels."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, is_tensor
from torch.fx import GraphModule, Node

from tpcompile.compat.dispatch import OpOverload, OpOverloadPacket, schema
from tpcompile.compat.tracing import example_value

#: flash-attention's ops from version 2 on, those of its builds on the hub, and torch's own variable-length ones.
_FLASH = re.compile(r"\w*flash_attn\w*::.*|torch_attn::_varlen_attn.*|aten::_flash_attention_(for|back)ward")
_FLASH_DIMS = dict.fromkeys(["q", "k", "v", "query", "key", "value"], -2)
_FLASH_DIMS |= dict.fromkeys(["alibi_slopes", "s_aux", "sinks", "learnable_sink"], -1)
#: causal-conv1d's ops. They write into an argument, and so are known only inside their autograd function.
_CONVOLUTION = re.compile(r"\w+::_causal_conv1d_(fwd|bwd)_cpp")
_CONVOLUTION_DIMS = {"x": 1, "weight": 0, "bias": 0, "initial_states": 1, "out": 1}
#: What the autograd function around a kernel does besides. None of it mixes heads.
_HARMLESS = {"pad", "contiguous", "clone", "detach", "to", "type_as", "empty_like", "zeros_like", "size", "stride"}


@dataclass(frozen=True)
class Heads:
    #: For each tensor operand, its dimension of heads, or `None` if every rank needs all of it. The first is the query.
    dims: tuple[int | None, ...]
    has_dropout: bool = False
    #: If not, it is a depthwise convolution, whose channels count as heads.
    attends: bool = True


@dataclass(frozen=True)
class Numbering:
    """The dense numbers of a rank's heads, for a kernel that hands them to the user's functions."""

    first: int = 0
    #: Heads from this number on are padding. They repeat the last `group`, as their block masks do.
    end: int | None = None
    group: int = 1

    def dense(self, head: Tensor) -> Tensor:
        number = head + self.first
        if self.end is None:
            return number
        return number.where(number < self.end, head % self.group + (self.end - self.group))


def _op_among(target: Any, *families: re.Pattern[str]) -> OpOverload | None:
    op = getattr(target, "default", None) if isinstance(target, OpOverloadPacket) else target
    return op if isinstance(op, OpOverload) and any(each.fullmatch(schema(op).name) for each in families) else None


def _operands(node: Node, op: OpOverload, value_of: Callable[[Node], Any]) -> tuple[list[Node], Heads] | None:
    """Return a kernel's tensor operands, and their heads."""
    names, attends = [argument.name for argument in schema(op).arguments], bool(_op_among(op, _FLASH))
    if attends and names[:3] not in (["q", "k", "v"], ["query", "key", "value"]):
        return None
    given, dims = dict(zip(names, node.args, strict=False)) | node.kwargs, _FLASH_DIMS if attends else _CONVOLUTION_DIMS
    tensors = {name: each for name, each in given.items() if isinstance(each, Node) and is_tensor(value_of(each))}
    if any(name not in dims and value_of(each).is_floating_point() for name, each in tensors.items()):
        return None
    has_dropout = bool(given.get("dropout_p") or given.get("p_dropout"))
    return list(tensors.values()), Heads(tuple(map(dims.get, tensors)), has_dropout, attends)


def of_op(node: Node, value_of: Callable[[Node], Any]) -> Heads | None:
    op = _op_among(node.target, _FLASH)
    found = None if op is None else _operands(node, op, value_of)
    return found and found[1]


def of_function(forward: GraphModule, backward: GraphModule, arguments: Sequence[Any]) -> Heads | None:
    """Return the heads of an autograd function that is one known kernel, from Dynamo's graphs of it."""
    calls = [node for body in (forward, backward) for node in body.graph.nodes if node.op.startswith("call")]
    ops = {node: op for node in calls if (op := _op_among(node.target, _FLASH, _CONVOLUTION))}
    kernels, inputs = [node for node in ops if node.graph is forward.graph], forward.graph.find_nodes(op="placeholder")
    if len(kernels) != 1 or len(inputs) != len(arguments) or not all(n in ops or _keeps_heads(n) for n in calls):
        return None
    if (found := _operands(kernels[0], ops[kernels[0]], example_value)) is None:
        return None
    dims: dict[Node, int | None] = {}
    for operand, dim in zip(found[0], found[1].dims, strict=True):
        while operand.op != "placeholder" and operand.all_input_nodes:
            operand = operand.all_input_nodes[0]
        dims[operand] = dim
    own = tuple(dims.get(node) for node, value in zip(inputs, arguments, strict=True) if isinstance(value, Tensor))
    return replace(found[1], dims=own) if own[0] == found[1].dims[0] else None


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


def flex_on_own_heads(numbering: Numbering | None, arguments: Sequence[Any]) -> Sequence[Any]:
    """Return the arguments with which flex attention's score and mask functions see dense numbers."""
    if numbering is None or numbering == Numbering():
        return arguments
    query, key, value, score, (*blocks, mask), *rest = arguments

    def local_score(value: Tensor, batch: Tensor, head: Tensor, *others: Any) -> Any:
        return score(value, batch, numbering.dense(head), *others)

    def local_mask(batch: Tensor, head: Tensor, *others: Any) -> Any:
        return mask(batch, numbering.dense(head), *others)

    return query, key, value, local_score, (*blocks, local_mask), *rest
