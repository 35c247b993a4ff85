"""How ops run on split outputs outside a graph: on this rank's part where the op's rule allows, and else gathered."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.compat.autograd import in_backward
from tpcompile.compat.dispatch import OpOverload, is_fake, is_mutable, run_composite, tree_leaves, tree_map_only
from tpcompile.distributed import context
from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.facts import NodeFacts, is_tensor, val
from tpcompile.passes.ir.graph import aten
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.table import Trait, has_trait
from tpcompile.tensors.split import SplitTensor, part_of
from tpcompile.tensors.wrapper import Args, Kwargs


def on_parts_or_dense(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    first = next(tensor for tensor in tensors if isinstance(tensor, SplitTensor))
    if op is aten.detach.default:
        alias = SplitTensor(first.part.local, first.sharding, first.shape, first.stride(), first.storage_offset())
        alias.part = first.part
        return alias
    if is_fake(first.part.local):
        args, kwargs = tree_map_only(SplitTensor, lambda t: _blank(t, t.part.local), (args, kwargs))
        return op(*args, **kwargs)
    if (result := run_composite(op, args, kwargs)) is not NotImplemented:
        return result
    if _may_stay_split(op, first, tensors, kwargs) and (result := _on_parts(op, first, args, kwargs)) is not None:
        return result
    if context.current.call is not None:
        context.note([f"Gathered a split activation, because {op} reads it in code that is not compiled."])
    keep = op.is_view or is_mutable(op)
    plain_args, plain_kwargs = tree_map_only(SplitTensor, lambda tensor: tensor.part.dense(keep), (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    return args[0] if is_mutable(op) and result is plain_args[0] else result


def _blank(like: Tensor, maker: Tensor) -> Tensor:
    return maker.new_empty_strided(like.shape, like.stride(), dtype=like.dtype)


def _may_stay_split(op: OpOverload, first: SplitTensor, tensors: list[Tensor], kwargs: Kwargs) -> bool:
    """Whether the result is still a cache entry, logits or their gradient. Users may read any other on one rank."""
    split = [tensor for tensor in tensors if isinstance(tensor, SplitTensor)]
    if any(t.part.is_dense or t.sharding != first.sharding for t in split) or is_mutable(op):
        return False
    if op is aten.add.Tensor:  # autograd sums the gradients of a value that is used twice
        return in_backward() and len(split) == 2 and split[0].shape == split[1].shape
    is_logits = first.sharding.vocabulary and context.current.call is None and len(tensors) == 1
    if is_logits and has_trait(op, Trait.MOVES | Trait.CONVERTS | Trait.SCALES):
        return kwargs.get("device") in (None, first.device)
    return has_trait(op, Trait.PICKS | Trait.USERS)


def _as_node(op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[Node, list[Tensor]]:
    """Return the call as a node on meta tensors, from which its rule can be read, and that node's operands."""
    emit, tensors, meta = Emitter(Graph()), [], torch.empty(0, device="meta")

    def operand(tensor: Tensor) -> Node:
        tensors.append(tensor)
        blank = _blank(tensor, meta).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return emit.placeholder("operand", blank, NodeFacts())

    if op is aten.index.Tensor:  # a mask is its indices
        masks = (torch.bool, torch.uint8)
        lists = [i.nonzero().unbind(1) if i is not None and i.dtype in masks else [i] for i in args[1]]
        args = args[0], [index for indices in lists for index in indices]
    args, kwargs = tree_map_only(Tensor, operand, (args, {key: kwargs[key] for key in kwargs if key != "device"}))
    return emit(op, *args, **kwargs), tensors


def _on_parts(op: OpOverload, first: SplitTensor, args: Args, kwargs: Kwargs) -> Tensor | None:
    node, tensors = _as_node(op, args, kwargs)
    split, like = first.sharding, val(node)
    places = [at for at, tensor in enumerate(tensors) if isinstance(tensor, SplitTensor)]
    dim, *others = {dimensions.destination(node, split.cut.dim, at) for at in places} if is_tensor(node) else {None}
    if dim is None or others:
        return None
    parts = {}
    for at, tensor in enumerate(tensors):
        if isinstance(tensor, SplitTensor):
            parts[id(tensor)] = tensor.part.local
        elif (along := dimensions.source(node, dim, at)) is not None:
            if not has_trait(op, Trait.USERS):
                return None
            parts[id(tensor)] = part_of(tensor, split.along(along))
    local_args, local_kwargs = tree_map_only(Tensor, lambda tensor: parts.get(id(tensor), tensor), (args, kwargs))
    sizes = [*like.shape[:dim], split.cut.widths[split.axis.rank], *like.shape[dim + 1 :]]
    local_op, local_args, local_kwargs = dimensions.resized(node, local_args, local_kwargs, sizes)
    local = local_op(*local_args, **local_kwargs)
    result = SplitTensor(local, split.along(dim), like.shape, like.stride(), like.storage_offset())
    result.part.strides = like.stride()
    result.part.base = (first.part, lambda whole: op(whole, *args[1:], **kwargs)) if op.is_view else None
    return result


SplitTensor.run = on_parts_or_dense
