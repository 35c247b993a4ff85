"""What a rule can say about an op, and how marks follow it."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch.fx import Node

from tpcompile.passes.ir.facts import shape
from tpcompile.passes.rules.marks import Labels, Marks


@dataclass(frozen=True)
class Dims:
    """Labels as in einsum, for each tensor operand and the result.

    `None` is a dimension that must stay whole. A label that the result lacks is summed over.
    """

    operands: tuple[Labels, ...]
    result: Labels
    #: Whether the operands are multiplied, as in a matrix product.
    product: bool = False
    #: The operand that is added after the sum: a bias.
    addend: int | None = None
    #: Labels that the op takes a statistic over. `statistics` can write it with sums.
    normalized: frozenset[Hashable] = frozenset()
    #: Whether it is a whole attention, in which no operand counts as a weight.
    attention: bool = False
    #: Whether its second argument is the shape of its result.
    sized: bool = False
    #: The dimension along which it concatenates its operands. That one may be split too, though it has no label.
    joins: int | None = None
    #: Whether it looks up rows of its first operand, which may be split too, as a vocabulary is.
    looks_up: bool = False
    #: The dimension of its first operand that its second holds indices of, if ranks may get different indices.
    indexed: int | None = None
    #: Whether its kernel takes no empty operand, so that each rank must have a share.
    needs_shares: bool = False
    #: Whether its last argument is the number of its result's channels, as a depthwise convolution's groups are.
    grouped: bool = False
    #: The label of a grouped convolution's groups. Its result's features run along that too.
    groups: str | None = None


class Reshape:
    """The same elements in the same order."""


@dataclass(frozen=True)
class Slice:
    dim: int
    span: slice


@dataclass(frozen=True)
class Loss:
    #: For each tensor operand, its dimension of classes.
    class_dims: tuple[int | None, ...]


Rule = Dims | Reshape | Slice | Loss


def carried(node: Node, rule: Rule | None, marks: Marks, operand: int = 0) -> Marks | None:
    """Return one operand's marks on the result, if every dimension on which they vary arrives there."""
    match rule:
        case Reshape():
            return marks.reshaped(shape(node))
        case Slice(dim, span):
            return marks.sliced(dim, span, shape(node))
        case Dims() as dims:
            labels = dims.operands[operand]
            if all(labels[dim] is not None and labels[dim] in dims.result for dim in marks.dims):
                return marks.relabel(labels, dims.result, shape(node))
    return None
