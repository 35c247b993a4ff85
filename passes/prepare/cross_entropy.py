"""Write every cross-entropy as one op that can be split by classes, and normalize its mean over dp."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from tpcompile.ops import loss
from tpcompile.passes.ir.emitter import Emitter
from tpcompile.passes.ir.facts import is_mutated, shape, val
from tpcompile.passes.ir.graph import arg, aten, concrete, op_name, operands, remove_dead
from tpcompile.passes.ir.setting import Setting
from tpcompile.passes.prepare.rows import replay, source_dim

_NONE, _MEAN = 0, 1


def cross_entropy(graph: Graph, setting: Setting) -> Graph:
    for node in list(graph.nodes):
        if op_name(node) in ("cross_entropy_loss", "nll_loss_nd", "nll_loss", "nll_loss2d"):
            with graph.inserting_before(node):
                emit = Emitter(graph, node)
                dim = min(1, len(shape(arg(node, "self"))) - 1)
                logits = (
                    arg(node, "self")
                    if op_name(node) == "cross_entropy_loss"
                    else _logits(emit, arg(node, "self"), dim)
                )
                if logits is not None and concrete(shape(logits)[dim]):
                    node.replace_all_uses_with(_loss(emit, node, logits, dim, setting))
                elif arg(node, "reduction") == _MEAN and setting.axes.data:
                    node.replace_all_uses_with(_global_mean(emit, node, setting))
    return remove_dead(graph)


def _logits(emit: Emitter, node: Node, dim: int) -> Node | None:
    """What `log_softmax` was applied to, rearranged like its result."""
    steps = []
    while (before := source_dim(node, dim)) is not None:
        steps.append((node, dim))
        node, dim = operands(node)[0], before
    if op_name(node) not in ("log_softmax", "_log_softmax") or arg(node, "dim") % len(shape(node)) != dim:
        return None
    if is_mutated(node) or is_mutated(operands(node)[0]):
        return None
    return replay(emit, steps, operands(node)[0], dim)


def _loss(emit: Emitter, node: Node, logits: Node, dim: int, setting: Setting) -> Node:
    target, classes = arg(node, "target"), int(shape(logits)[dim])

    def classes_last(tensor: Node) -> Node:
        order = [*(d for d in range(len(shape(tensor))) if d != dim), dim]
        return tensor if order == sorted(order) else emit(aten.permute.default, tensor, order)

    logits = classes_last(logits)
    if val(target).is_floating_point():
        target = classes_last(target)
        valid = emit(aten.full.default, list(shape(logits)[:-1]), True, dtype=torch.bool, device=val(logits).device)
    else:
        target = emit.cast(emit(aten.reshape.default, target, list(shape(logits)[:-1])), torch.int64)
        valid = emit(aten.ne.Scalar, target, arg(node, "ignore_index"))
    smoothing = float(arg(node, "label_smoothing") or 0)
    rows = emit(
        loss.cross_entropy_rows, logits, target, arg(node, "weight"), valid, smoothing, [classes], classes, 0, ""
    )
    result, normalizers = emit.items(rows)
    if arg(node, "reduction") != _NONE:
        result = emit(aten.sum.default, result)
    if arg(node, "reduction") == _MEAN:
        result = emit.eager(val(result), loss.global_mean, result, emit(aten.sum.default, normalizers), setting.axes)
    return emit.cast(result, val(node).dtype)


def _global_mean(emit: Emitter, node: Node, setting: Setting) -> Node:
    """A mean over log-probabilities that come from elsewhere: a sum, over the sum of the same call on all -1."""
    given = [arg(node, name) for name in ("self", "target", "weight")]
    # As wide as in `_loss`, which a rank with other shapes may be running.
    dtype = loss.work_dtype(*(each and val(each) for each in given))
    scores, target, weight = (emit.cast(x, dtype) if x and val(x).is_floating_point() else x for x in given)
    rest = (target, weight, 2, arg(node, "ignore_index"))
    if op_name(node) == "cross_entropy_loss":
        total = emit(node.target, scores, *rest, arg(node, "label_smoothing"))
    else:
        total = emit(node.target, scores, *rest)
    if val(arg(node, "target")).is_floating_point():
        rows = val(scores).numel() // shape(scores)[min(1, len(shape(scores)) - 1)]
        count = emit(aten.full.default, [], rows, dtype=val(total).dtype, device=val(total).device)
    else:
        count = emit(aten.nll_loss_nd.default, emit(aten.full_like.default, scores, -1), *rest)
    return emit.cast(emit.eager(val(total), loss.global_mean, total, count, setting.axes), val(node).dtype)
