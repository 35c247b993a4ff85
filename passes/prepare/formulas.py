"""An integer or boolean value that depends on no input, such as a causal mask, as a formula of its indices."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from tpcompile.passes.ir.facts import is_mutated, is_tensor, shape, val
from tpcompile.passes.ir.graph import arg, concrete, op_name, operands
from tpcompile.passes.rules.marks import same_shape

Index = Sequence[Any]


class Unknown(Exception):
    """The value reads an input, or uses an op that has no formula here."""


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "eq": sympy.Eq, "ne": sympy.Ne,
    "le": sympy.Le, "lt": sympy.Lt, "ge": sympy.Ge, "gt": sympy.Gt,
}  # fmt: skip
LOGIC = {
    **dict.fromkeys(["__and__", "bitwise_and", "logical_and"], sympy.And),
    **dict.fromkeys(["__or__", "bitwise_or", "logical_or"], sympy.Or),
    **dict.fromkeys(["bitwise_not", "logical_not"], sympy.Not),
}


def element(value: Any, index: Index) -> Any:
    """Return the element at `index`, which is broadcast to the value's dimensions."""
    if isinstance(value, int | torch.SymInt):
        return value.node.expr if isinstance(value, torch.SymInt) else sympy.sympify(value)
    if not isinstance(value, Node) or not is_tensor(value) or is_mutated(value):
        raise Unknown
    if val(value).dtype not in (torch.bool, torch.int64):
        raise Unknown
    own = zip(shape(value), index[len(index) - len(shape(value)) :], strict=True)
    return _element(value, [sympy.Integer(0) if concrete(size) == 1 else at for size, at in own])


def constant(node: Node) -> Any:
    """Return sympy's true or false if all elements provably are that, and else `None`."""
    try:
        found = element(node, [sympy.Dummy(integer=True, nonnegative=True) for _ in shape(node)])
    except Unknown:
        return None
    return found if found in (sympy.true, sympy.false) else None


def _element(node: Node, index: list[Any]) -> Any:
    name, sources = op_name(node), operands(node)
    truths = [val(source).dtype == torch.bool for source in sources if is_tensor(source)]
    if name in _ARITHMETIC and not any(truths) and arg(node, "alpha") in (None, 1):
        left, right = (element(each, index) for each in node.args[:2])
        if isinstance(node.args[1], bool):
            raise Unknown
        return _ARITHMETIC[name](left, right) if name in ("add", "sub") else _ARITHMETIC[name](left - right, 0)
    if name in LOGIC and all(truths) and len(sources) == len(node.args):
        return LOGIC[name](*(element(each, index) for each in sources))
    if name in ("expand", "clone") or (name == "_to_copy" and val(node).dtype == val(sources[0]).dtype):
        return element(sources[0], index)
    if name in ("full", "ones"):
        fill = True if name == "ones" else arg(node, "fill_value")
        if val(node).dtype == torch.bool and isinstance(fill, int):
            return sympy.sympify(bool(fill))
    elif name == "arange" and arg(node, "step") in (None, 1):
        return element(arg(node, "start") or 0, ()) + index[0]
    elif name == "tril" and truths == [True]:
        return sympy.And(element(sources[0], index), index[-1] - index[-2] <= element(arg(node, "diagonal"), ()))
    elif name in _MOVES:
        return _MOVES[name](node, index)
    raise Unknown


def _replaced(index: Index, dim: int, at: Any) -> list[Any]:
    return [at if place == dim % len(index) else each for place, each in enumerate(index)]


def _reshaped(node: Node, index: Index) -> Any:
    """Follow a reshape in which only dimensions of size one come and go."""
    source = operands(node)[0]
    kept = [(size, at) for size, at in zip(shape(node), index, strict=True) if concrete(size) != 1]
    sizes = [size for size in shape(source) if concrete(size) != 1]
    if not same_shape(sizes, [size for size, _ in kept]):
        raise Unknown
    supply = (at for _, at in kept)
    return element(source, [0 if concrete(size) == 1 else next(supply) for size in shape(source)])


def _sliced(node: Node, index: Index) -> Any:
    dim, start = arg(node, "dim"), element(arg(node, "start") or 0, ())
    if not start.is_nonnegative or arg(node, "step") != 1:
        raise Unknown
    return element(arg(node, "self"), _replaced(index, dim, index[dim] + start))


def _indexed(node: Node, index: Index) -> Any:
    indices = arg(node, "indices")
    if len(indices) != len(shape(arg(node, "self"))) or any(i is None or val(i).dtype == torch.bool for i in indices):
        raise Unknown
    places = [element(each, index) for each in indices]
    if not all(place.is_nonnegative for place in places):
        raise Unknown
    return element(arg(node, "self"), places)


def _difference(node: Node, index: Index) -> Any:
    """Follow a `diff` whose steps are all alike, the one from the prepended element too."""
    source, first, dim = (arg(node, name) for name in ("self", "prepend", "dim"))
    step = sympy.Dummy(integer=True, nonnegative=True)
    if first is None or concrete(shape(first)[dim]) != 1 or arg(node, "n") != 1 or arg(node, "append") is not None:
        raise Unknown
    if val(node).dtype == torch.bool:
        raise Unknown
    start, here, ahead = (element(source, _replaced(index, dim, at)) for at in (sympy.Integer(0), step, step + 1))
    result = start - element(first, index)
    if concrete(shape(source)[dim]) != 1 and ahead - here != result:
        raise Unknown
    return result


def _summed(node: Node, index: Index) -> Any:
    """Follow a `cumsum` that has nothing to sum."""
    anywhere = _replaced(index, arg(node, "dim"), sympy.Dummy(integer=True, nonnegative=True))
    if val(node).dtype != torch.int64 or element(arg(node, "self"), anywhere) not in (sympy.false, sympy.Integer(0)):
        raise Unknown
    return sympy.Integer(0)


_MOVES: dict[str, Callable[[Node, Index], Any]] = {
    **dict.fromkeys(["reshape", "unsqueeze", "squeeze"], _reshaped),
    "slice": _sliced, "index": _indexed, "diff": _difference, "cumsum": _summed,
}  # fmt: skip
