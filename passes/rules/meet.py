"""Which part of an op each rank computes, given how its operands are split."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tpcompile.passes.ir.facts import Size
from tpcompile.passes.ir.graph import concrete
from tpcompile.passes.rules import ownership
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.marks import Labels, Marks, aligned, same


@dataclass(frozen=True)
class Meeting:
    #: What each rank needs of each operand.
    operands: list[Marks]
    #: What each rank gets of the result, or `None` if each gets a term of a sum.
    result: Marks | None


def meet(
    rule: Dims, owners: Sequence[Marks | None], shapes: Sequence[Sequence[Size]], result: Sequence[Size]
) -> Meeting | None:
    """Give each rank the elements that it holds of every split operand, or return `None` if work would be left."""
    sizes = dict(zip(rule.result, result, strict=True))
    for labels, operand in zip(rule.operands, shapes, strict=True):
        for label, size in zip(labels, operand, strict=True):
            if label not in sizes or concrete(sizes[label]) == 1:
                sizes[label] = size
    sizes.pop(None, None)
    space: Labels = tuple(sizes)
    split = [(marks, labels) for marks, labels in zip(owners, rule.operands, strict=True) if marks is not None]
    if any(labels[dim] is None for marks, labels in split for dim in marks.dims):
        return None
    moved = aligned([marks.relabel(labels, space, list(sizes.values())) for marks, labels in split])
    if moved is None or max(len(marks.dims) for marks in moved) < len({dim for marks in moved for dim in marks.dims}):
        return None
    joint = moved[0].holding(np.logical_and.reduce(np.broadcast_arrays(*(marks.array for marks in moved))))
    if not ownership.is_boxes(joint) or (
        len(split) > 1 and ownership.has_idle_rank(joint) > any(map(ownership.has_idle_rank, moved))
    ):
        return None
    summed = [space[dim] not in rule.result for dim in joint.dims]
    if any(summed):  # an element that ranks share is counted by its primary owner
        joint = Marks(joint.array & (joint.array.cumsum(0) == 1), joint.inner, joint.shape)
        if not all(summed) or not ownership.is_boxes(joint):
            return None
    needed = [_needed(joint, space, labels, operand) for labels, operand in zip(rule.operands, shapes, strict=True)]
    if any(marks is None for marks in needed):
        return None
    return Meeting([m for m in needed if m], None if any(summed) else joint.relabel(space, rule.result, result))


def _needed(joint: Marks, space: Labels, labels: Labels, shape: Sequence[Size]) -> Marks | None:
    for dim in joint.dims:
        size = shape[labels.index(space[dim])] if space[dim] in labels else 1
        if concrete(size) == 1:
            joint = Marks(np.asarray(joint.array.any(dim + 1, keepdims=True)), joint.inner, joint.shape)
        elif not same(size, joint.shape[dim]):  # grouped heads: a rank must use each of its KV heads equally often
            spread, groups = joint.spread(dim), concrete(size)
            if spread is None or groups is None or len(joint.dims) > 1:
                return None
            uses = ownership.held(spread, dim).reshape(len(joint.array), groups, -1).sum(2)
            if ((uses != 0) & (uses != uses.max(1, keepdims=True))).any():
                return None
            joint = Marks.along(dim, uses != 0, (*joint.shape[:dim], groups, *joint.shape[dim + 1 :]))
    if not joint.dims:
        return ownership.everywhere(len(joint.array), shape)
    return joint.relabel(space, labels, shape)
