"""Which weights are gathered over dp in a narrower dtype than they are stored in, and the graph that reads them so.

That halves the traffic. It also keeps autocast's copy of the weight from being saved for backward, where nothing could
free it. A large one's gradient still comes in the dtype in which it is averaged, with no pass to cast it.
"""

import torch
from torch.fx import Graph, Node, map_arg

from tpcompile.ops import pairs
from tpcompile.ops.head_loss import head_loss
from tpcompile.ops.wide import wide_embedding, wide_gradient
from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.facts import input_of, is_mutated, needs_grad, val, with_value
from tpcompile.passes.ir.graph import arg, aten, is_cast, is_view, is_weight, op_name, operands, readers_past
from tpcompile.passes.rules.table import Trait, has_trait, is_product


def _is_plain_view(node: Node) -> bool:
    if node.target is pairs.leave:  # over cp, only a dp rank with too few rows to split has one
        return True
    return is_view(node) and has_trait(node.target, Trait.MOVES | Trait.CONVERTS) and not is_mutated(node)


def narrow_dtype(weight: Node, users: list[Node], param_dtype: torch.dtype | None) -> torch.dtype | None:
    """Return the dtype to which these users cast the weight, or its views, if that is all they do with it.

    Autocast leaves lookups alone, so those count as such a cast only under `param_dtype`.
    """

    def wanted(reader: Node) -> torch.dtype | None:
        if reader.target is aten.embedding.default:
            return param_dtype if val(weight).dtype == torch.float32 else None
        keeps_layout = is_cast(reader) and val(reader).stride() == val(operands(reader)[0]).stride()
        return val(reader).dtype if keeps_layout and not is_mutated(reader) else None

    dtype, *others = {wanted(reader) for reader in readers_past(users, _is_plain_view)[1]}
    return dtype if dtype is not None and not others and dtype.itemsize < val(weight).itemsize else None


def multiplied_narrow(dense: Graph, dtype: torch.dtype) -> set[str]:
    """Return the names of the weights that a dense graph only casts to `dtype`, for matrix products.

    A convolution's is not among them, because models read it in other ways when they decode.
    """

    def is_multiplied(weight: Node) -> bool:
        readers = readers_past(weight.users, lambda node: is_cast(node) or _is_plain_view(node))[1]
        return all(is_product(each) and "convolution" not in op_name(each) for each in readers)

    weights = (node for node in dense.find_nodes(op="placeholder") if is_weight(node) and node.users)
    return {input_of(w).name for w in weights if narrow_dtype(w, list(w.users), None) == dtype and is_multiplied(w)}


def read_narrow(users: list[Node]) -> None:
    """Remove the casts after users that now get the weight in its `narrow_dtype`."""
    views, readers = readers_past(users, _is_plain_view)
    for view in views:
        assert callable(view.target)
        args, kwargs = map_arg((view.args, view.kwargs), val)
        with_value(view, view.target(*args, **kwargs))
    for reader in readers:
        if reader.target is aten.embedding.default:
            options = (arg(reader, name) for name in ("weight", "indices", "padding_idx", "scale_grad_by_freq"))
            reader.args, reader.kwargs, reader.target = (*options, val(reader).dtype, None), {}, wide_embedding
        else:
            reader.replace_all_uses_with(operands(reader)[0])


def can_give_wide(weight: Node, users: list[Node]) -> bool:
    """Whether every reader of a weight that trains can give its gradient to a receiver."""

    def can(source: Node, reader: Node) -> bool:
        if is_cast(reader) and source is weight and val(reader).itemsize < val(weight).itemsize:
            return all(can(reader, each) for each in reader.users)
        if reader.target is aten.embedding.default:
            return val(weight).dtype == torch.float32  # so that it becomes a `wide_embedding`
        return reader.target in (aten.linear.default, head_loss) and operands(reader).index(source) == 1

    return needs_grad(weight) and all(can(weight, user) for user in users)


def give_wide(weight: Node, receiver: Node) -> list[Node]:
    """Have the weight's readers give their gradients to `receiver`. Return the nodes that this adds."""
    added = []
    for reader in [user for user in weight.users if user.users]:
        if reader.target is wide_embedding:
            reader.update_arg(len(reader.args) - 1, receiver)
        elif reader.target is head_loss:
            reader.args = (*reader.args, receiver)
        else:
            with reader.graph.inserting_before(reader):
                added.append(Emitter(reader.graph, reader)(wide_gradient, weight, receiver))
            reader.update_arg(1, added[-1])
    return added
