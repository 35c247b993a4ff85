"""Write every cross-entropy as one op that can be split by classes, and normalize its mean over dp."""

import torch
from torch.fx import Graph, Node

from tpcompile.distributed import Axes
from tpcompile.ops import loss
from tpcompile.passes.ir import Emitter, Setting, remove_dead
from tpcompile.passes.ir.facts import is_mutated, needs_grad, origin, shape, val
from tpcompile.passes.ir.graph import CROSS_ENTROPIES, arg, aten, concrete, op_name, operands
from tpcompile.passes.rules import dimensions

_NONE, _MEAN = 0, 1


def cross_entropy(graph: Graph, setting: Setting) -> Graph:
    for node in list(graph.nodes):
        if op_name(node) in CROSS_ENTROPIES:
            with graph.inserting_before(node):
                emit, axes = Emitter(graph, node), Axes() if origin(node).own_mean else setting.mean_axes
                scores = arg(node, "self")
                dim = min(1, len(shape(scores)) - 1)
                logits = scores if op_name(node) == "cross_entropy_loss" else _logits(emit, scores, dim)
                if logits is not None and concrete(shape(logits)[dim]):
                    node.replace_all_uses_with(_loss(emit, node, logits, dim, axes))
                elif arg(node, "reduction") == _MEAN and axes:
                    node.replace_all_uses_with(_global_mean(emit, node, axes))
    return remove_dead(graph)


def _logits(emit: Emitter, node: Node, dim: int) -> Node | None:
    """Return what `log_softmax` was applied to, rearranged like its result."""
    steps = []
    while (before := dimensions.before_move(node, dim)) is not None:
        steps.append((node, dim))
        node, dim = operands(node)[0], before
    if op_name(node) not in ("log_softmax", "_log_softmax") or arg(node, "dim") % len(shape(node)) != dim:
        return None
    if is_mutated(node) or is_mutated(operands(node)[0]):
        return None
    return dimensions.replay(emit, steps, operands(node)[0], dim)


def _loss(emit: Emitter, node: Node, logits: Node, dim: int, axes: Axes) -> Node:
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
        result = emit.eager(val(result), loss.global_mean, result, emit(aten.sum.default, normalizers), axes)
    return emit.cast(result, val(node).dtype)


def _global_mean(emit: Emitter, node: Node, axes: Axes) -> Node:
    """Emit the mean over dp of a loss that cannot be split, as one over log-probabilities that come from elsewhere."""
    scores, target, weight, ignored = (arg(node, name) for name in ("self", "target", "weight", "ignore_index"))
    smoothing = [arg(node, "label_smoothing")] * (op_name(node) == "cross_entropy_loss")
    rows = emit(node.target, scores, target, weight, _NONE, ignored, *smoothing)
    wide = val(rows).new_empty((), dtype=loss.work_dtype(val(rows))).requires_grad_(needs_grad(rows))
    return emit.cast(emit.eager(wide, loss.mean_of_rows, rows, target, weight, ignored, axes), val(node).dtype)
