"""How ops run on split outputs outside a graph: on this rank's part where the op's rule allows, and else gathered."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.compat.autograd import in_backward
from tpcompile.compat.dispatch import OpOverload, is_fake, is_mutable, run_composite, tree_leaves, tree_map_only
from tpcompile.distributed import context
from tpcompile.distributed.fallbacks import REMOVE_THE_BREAK, Fallback, report
from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.facts import NodeFacts, is_tensor, val
from tpcompile.passes.ir.graph import aten
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.table import Trait, has_trait, rule_for
from tpcompile.tensors.split import SplitTensor, gives_copies, part_of
from tpcompile.tensors.wrapper import Args, Kwargs

_GIVES_PLAIN = (aten.squeeze.default, aten.squeeze.dims)
#: Each op's last call and its node. The layers of a cache repeat one call, and a meta op takes far longer than theirs.
_last_calls: dict[OpOverload, Any] = {}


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
    if op is aten.zero_.default and not (
        gives_copies(first) or first.part.base or first.requires_grad
    ):  # a cache's reset
        first.part.local.zero_()
        return first
    if (result := run_composite(op, args, kwargs)) is not NotImplemented:
        return result
    if _may_stay_split(op, first, tensors, args) and (result := _on_parts(op, first, args, kwargs)) is not None:
        return result
    if context.current.call is not None:
        what = f"Gathered a split activation, because {op} reads it in code that is not compiled."
        report(Fallback(what, REMOVE_THE_BREAK))
    keep = op.is_view or is_mutable(op)
    plain_args, plain_kwargs = tree_map_only(SplitTensor, lambda tensor: tensor.part.dense(keep), (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    return args[0] if is_mutable(op) and result is plain_args[0] else result


def _blank(like: Tensor, maker: Tensor) -> Tensor:
    blank = maker.new_empty_strided(like.shape, like.stride(), dtype=like.dtype)
    return blank.as_strided(like.shape, like.stride(), like.storage_offset()) if blank.is_meta else blank


def _may_stay_split(op: OpOverload, first: SplitTensor, tensors: list[Tensor], args: Args) -> bool:
    """Whether the result is still a cache entry, logits or their gradient. Users may read any other on one rank."""
    split = [tensor for tensor in tensors if isinstance(tensor, SplitTensor)]
    if any(t.part.is_dense or t.sharding != first.sharding for t in split) or op in _GIVES_PLAIN or is_mutable(op):
        return False
    if op is aten.add.Tensor:  # autograd sums the gradients of a value that is used twice
        return in_backward() and len(split) == 2 and split[0].shape == split[1].shape
    if op is aten.index.Tensor:  # only a choice of rows, as in beam search
        return len(args[1]) == 1 and type(args[1][0]) is Tensor and args[1][0].ndim == 1
    is_logits = first.sharding.vocabulary and context.current.call is None and len(tensors) == 1
    keeps_logits = Trait.MOVES | Trait.CONVERTS | Trait.SCALES if is_logits else Trait(0)
    return has_trait(op, Trait.PICKS | Trait.USERS | keeps_logits)


def _as_node(op: OpOverload, args: Args, kwargs: Kwargs) -> Node:
    """Return the call as a node on meta tensors, from which its rule can be read."""
    if op is aten.index.Tensor and args[1][0].dtype in (torch.bool, torch.uint8):  # a mask is its indices
        args = args[0], [args[1][0].nonzero()[:, 0]]
    call = args, {name: value for name, value in kwargs.items() if name != "device"}
    key = repr(tree_map_only(Tensor, lambda t: (t.shape, t.stride(), t.storage_offset(), t.dtype), call))
    if op not in _last_calls or _last_calls[op][0] != key:
        emit, meta = Emitter(Graph()), torch.empty(0, device="meta")
        args, kwargs = tree_map_only(Tensor, lambda t: emit.placeholder("x", _blank(t, meta), NodeFacts()), call)
        _last_calls[op] = key, emit(op, *args, **kwargs)
    return _last_calls[op][1]


def _on_parts(op: OpOverload, first: SplitTensor, args: Args, kwargs: Kwargs) -> Tensor | None:
    node, split = _as_node(op, args, kwargs), first.sharding
    like, rule = val(node), rule_for(node)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    places = [at for at, tensor in enumerate(tensors) if isinstance(tensor, SplitTensor)]
    dim, *others = {dimensions.destination(node, split.cut.dim, at) for at in places} if is_tensor(node) else {None}
    if dim is None or others or kwargs.get("device") not in (None, first.device):
        return None
    parts = [tensor.part.local if isinstance(tensor, SplitTensor) else tensor for tensor in tensors]
    for at in sorted(set(range(len(tensors))) - set(places)):
        if isinstance(rule, Dims) and rule.result[dim] in rule.operands[at]:  # a plain operand runs along the split
            size = tensors[at].shape[along := rule.operands[at].index(rule.result[dim])]
            if size not in (1, split.cut.size) or not has_trait(op, Trait.USERS):
                return None
            parts[at] = parts[at] if size == 1 else part_of(parts[at], split.along(along)).contiguous()
    sizes = [*like.shape[:dim], split.cut.widths[split.axis.rank], *like.shape[dim + 1 :]]
    local_args, local_kwargs = tree_map_only(Tensor, lambda _: parts.pop(0), (args, kwargs))
    local_op, local_args, local_kwargs = dimensions.resized(node, local_args, local_kwargs, sizes)
    local = local_op(*local_args, **local_kwargs)
    result = SplitTensor(local, split.along(dim), like.shape, like.stride(), like.storage_offset())
    result.part.strides = like.stride()
    result.part.base = (first.part, lambda whole: op(whole, *args[1:], **kwargs)) if op.is_view else None
    return result


SplitTensor.run = on_parts_or_dense
