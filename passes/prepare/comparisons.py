"""Read a tokens × tokens mask as a formula of comparisons between vectors, which `ops.sparse_attention` runs."""

import math
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from sympy.logic import boolalg
from torch.fx import Node

from tpcompile.ops.sparse_attention import visible_tiles
from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.facts import is_mutated, is_tensor, shape, val
from tpcompile.passes.ir.graph import arg, args_of, aten, concrete, is_cast, op_name, operands
from tpcompile.passes.prepare import formulas
from tpcompile.passes.prepare.formulas import Unknown
from tpcompile.passes.rules.marks import same_shape

_ROW, _HEAD, _QUERY, _KEY = range(4)
_MOST_COMPARISONS, _LARGEST = 12, 2**63 - 1
_MIRRORED = {"le": "ge", "lt": "gt", "ge": "le", "gt": "lt", "eq": "eq", "ne": "ne"}
#: For each dimension of a value, the mask's dimension that it becomes, or `None` if it has one element.
Roles = tuple[int | None, ...]
#: An integer as the sum of a query's term and a key's, each `[rows, tokens]`. `None` is zero.
Terms = tuple[Node | None, Node | None]


@dataclass(frozen=True)
class Comparisons:
    """The mask's arguments of `sparse_attention`."""

    numbers: Node
    limits: Node
    tiles: list[Node]
    clauses: list[int]
    #: For a bias, whether it adds more than the formula says, and that may differ between rows.
    has_other_rows: bool = False


def of_mask(mask: Node) -> Comparisons | None:
    """Emit the comparisons just after a mask that is made of any. It is boolean, or adds only 0 and -inf."""
    sizes = shape(mask)
    if not 2 <= len(sizes) <= 4 or 1 in map(concrete, sizes[-2:]):
        return None
    reader = _Reader(Emitter(mask.graph, mask))
    with mask.graph.inserting_before(mask.next):
        try:
            read = reader.truth if val(mask).dtype == torch.bool else reader.is_zero
            return reader.finish(read(mask, _broadcast(mask, (_ROW, _HEAD, _QUERY, _KEY))), *sizes[-2:])
        except Unknown:
            return None


def of_hiding(mask: Node, tokens: Any) -> Comparisons | None:
    """Emit the comparisons outside of which a mask, or a bias of any kind, hides a score from a softmax."""
    if not 1 <= len(shape(mask)) <= 4:
        return None
    reader = _BiasReader(Emitter(mask.graph, mask))
    with mask.graph.inserting_before(mask.graph.output_node()):
        try:
            read = reader.truth if val(mask).dtype == torch.bool else reader.is_zero
            found = reader.finish(read(mask, _broadcast(mask, (_ROW, _HEAD, _QUERY, _KEY))), tokens, tokens)
        except Unknown:
            return None
    return replace(found, has_other_rows=reader.has_other_rows)


def is_low(number: Any) -> bool:
    """Whether a number, or a tensor that is filled with one, is the lowest of some floating-point dtype or below."""
    while isinstance(number, Node) and (is_cast(number) or op_name(number) in ("full", "scalar_tensor")):
        number = number.args[0 if is_cast(number) else -1]
    return isinstance(number, int | float) and number <= torch.finfo(torch.float16).min


def _broadcast(node: Node, roles: Roles) -> Roles:
    own = zip(shape(node), roles[len(roles) - len(shape(node)) :], strict=True)
    return tuple(None if concrete(size) == 1 else role for size, role in own)


def _is_square(roles: Roles) -> bool:
    return _QUERY in roles and _KEY in roles


def _before_moves(node: Node, roles: Roles) -> tuple[Node, Roles]:
    """Look through broadcasts, copies, and views that keep the tokens apart."""
    while not is_mutated(node):
        name = op_name(node)
        if name not in ("expand", "clone", "_to_copy", "slice", "reshape", "unsqueeze", "squeeze", "transpose"):
            return node, roles
        source = operands(node)[0]
        sizes = [[size for size in shape(each) if concrete(size) != 1] for each in (source, node)]
        if val(source).device != val(node).device or (val(source).dtype != val(node).dtype and not is_cast(node)):
            return node, roles
        if name == "transpose":
            swapped, (first, second) = list(roles), args_of(node)[1:]
            swapped[first], swapped[second] = roles[second], roles[first]
            node, roles = source, tuple(swapped)
        elif name == "expand":
            node, roles = source, _broadcast(source, roles)
        elif same_shape(*sizes):
            supply = (role for role in roles if role is not None)
            node, roles = source, tuple(None if concrete(size) == 1 else next(supply) for size in shape(source))
        else:
            return node, roles
    raise Unknown


class _Reader:
    """Formulas are sympy's, with the symbol `n` for the n-th comparison."""

    def __init__(self, emit: Emitter) -> None:
        assert emit.like is not None
        self.emit, self.device = emit, val(emit.like).device
        #: For each comparison, the queries' limits and the keys' numbers.
        self.found: list[tuple[Node, Node]] = []

    def truth(self, node: Node, roles: Roles) -> Any:
        node, roles = _before_moves(node, roles)
        if val(node).dtype != torch.bool:
            raise Unknown
        if (known := formulas.constant(node)) is not None:
            return known
        if not _is_square(roles):
            return self._compared("gt", self._terms(node, roles), (None, None))
        name, sources = op_name(node), operands(node)
        if name in formulas.LOGIC and len(sources) == len(node.args):
            return formulas.LOGIC[name](*(self.truth(each, _broadcast(each, roles)) for each in sources))
        if name in ("tril", "triu") and set(roles[-2:]) == {_QUERY, _KEY}:
            down, across = (self._places(size, role) for size, role in zip(shape(node)[-2:], roles[-2:], strict=True))
            edge = self._joined(aten.add.Tensor, down, self._terms(arg(node, "diagonal"), ()))
            return self.truth(sources[0], roles) & self._compared("le" if name == "tril" else "ge", across, edge)
        if name not in _MIRRORED:
            raise Unknown
        left, right = args_of(node)[:2]
        if op_name(left) == "abs" and name in ("le", "lt", "ge", "gt"):
            inner, bound = self._terms(left.args[0], roles), self._terms(right, roles)
            sides = inner, self._joined(aten.sub.Tensor, (None, None), inner)
            return (sympy.And if name[0] == "l" else sympy.Or)(*(self._compared(name, side, bound) for side in sides))
        return self._compared(name, self._terms(left, roles), self._terms(right, roles))

    def is_zero(self, node: Any, roles: Roles) -> Any:
        """Return where an additive mask lets a score through."""
        if not isinstance(node, Node):
            if not isinstance(node, int | float) or node not in (0, -math.inf):
                raise Unknown
            return sympy.sympify(node == 0)
        node, roles = _before_moves(node, _broadcast(node, roles))
        name, given = op_name(node), args_of(node)
        if name in ("zeros", "zeros_like", "full", "full_like", "scalar_tensor"):
            return self.is_zero(given[-1] if "full" in name or "scalar" in name else 0, ())
        if name == "add" and arg(node, "alpha") == 1:
            return self.is_zero(given[0], roles) & self.is_zero(given[1], roles)
        if name not in ("where", "masked_fill") or len(given) != 3:
            raise Unknown
        condition, then, otherwise = given if name == "where" else (*given[1:], given[0])
        chosen = self.truth(condition, _broadcast(condition, roles))
        return (chosen & self.is_zero(then, roles)) | (~chosen & self.is_zero(otherwise, roles))

    def finish(self, formula: Any, queries: Any, keys: Any) -> Comparisons:
        normal = boolalg.to_cnf(formula)
        used = sorted(normal.free_symbols, key=lambda symbol: int(symbol.name))
        if not used:
            raise Unknown
        literals = {each: sign * at for at, symbol in enumerate(used, 1) for each, sign in ((symbol, 1), (~symbol, -1))}
        clauses = sorted(sorted(map(literals.__getitem__, sympy.Or.make_args(c))) for c in sympy.And.make_args(normal))
        flat = [literal for clause in clauses for literal in (*clause, 0)]
        pairs = [self.found[int(symbol.name)] for symbol in used]
        rows = next((shape(each)[0] for pair in pairs for each in pair if concrete(shape(each)[0]) != 1), 1)
        limits, numbers = (
            self.emit(aten.cat.default, [self.emit(aten.expand.default, each, [1, rows, length]) for each in vectors])
            for vectors, length in zip(zip(*pairs, strict=True), (queries, keys), strict=True)
        )
        tiles = [] if self.device.type == "cpu" else self.emit.items(self.emit(visible_tiles, numbers, limits, flat))
        return Comparisons(numbers, limits, tiles, flat)

    def _terms(self, node: Any, roles: Roles) -> Terms:
        if isinstance(node, int | torch.SymInt):
            return self._filled(node), None
        if not isinstance(node, Node) or not is_tensor(node) or val(node).is_floating_point():
            raise Unknown
        node, roles = _before_moves(node, _broadcast(node, roles))
        if _HEAD in roles or val(node).device != self.device:
            raise Unknown
        if not _is_square(roles):
            sizes = dict(zip(roles, shape(node), strict=True))
            order = sorted(range(len(roles)), key=lambda dim: roles[dim] != _ROW)
            vector = self.emit(aten.permute.default, self.emit.cast(node, torch.int64), order)
            vector = self.emit(
                aten.reshape.default, vector, [sizes.get(_ROW, 1), sizes.get(_KEY, sizes.get(_QUERY, 1))]
            )
            return (None, vector) if _KEY in roles else (vector, None)
        if op_name(node) not in ("add", "sub") or arg(node, "alpha") != 1 or val(node).dtype.itemsize < 4:
            raise Unknown
        op = aten.add.Tensor if op_name(node) == "add" else aten.sub.Tensor
        return self._joined(op, *(self._terms(each, roles) for each in node.args[:2]))

    def _filled(self, number: Any) -> Node:
        return self.emit(aten.full.default, [1, 1], number, dtype=torch.int64, device=self.device)

    def _places(self, size: Any, role: int | None) -> Terms:
        return self._terms(self.emit(aten.arange.default, size, device=self.device), (role,))

    def _joined(self, op: Any, left: Terms, right: Terms) -> Terms:
        query, key = (
            (b and self._saturating(op, a or self._filled(0), b)) or a for a, b in zip(left, right, strict=True)
        )
        return query, key

    def _saturating(self, op: Any, left: Node, right: Node) -> Node:
        """Add or subtract, and stop at int64's ends. A window of `sys.maxsize` would wrap once a position is added."""
        below, above = self.emit(aten.clamp.default, right, None, 0), self.emit(aten.clamp.default, right, 0)
        if op is aten.add.Tensor:
            bounds = self.emit(aten.rsub.Scalar, below, -_LARGEST), self.emit(aten.rsub.Scalar, above, _LARGEST)
        else:
            bounds = self.emit(aten.sub.Tensor, above, _LARGEST), self.emit(aten.add.Tensor, below, _LARGEST)
        return self.emit(op, self.emit(aten.clamp.Tensor, left, *bounds), right)

    def _compared(self, name: str, left: Terms, right: Terms) -> Any:
        if left[1] is None and right[1] is not None:
            return self._compared(_MIRRORED[name], right, left)
        terms = self._joined(aten.sub.Tensor, (right[0], left[1]), (left[0], right[1]))
        limits, numbers = (each or self._filled(0) for each in terms)
        parts = []
        if name not in ("ge", "lt"):
            parts.append(self._at_most(limits, numbers))
        if name not in ("le", "gt"):  # flipping the bits reverses the order, and cannot overflow
            parts.append(self._at_most(*(self.emit(aten.bitwise_not.default, each) for each in (limits, numbers))))
        return sympy.And(*parts) if name in ("le", "ge", "eq") else ~sympy.And(*parts)

    def _at_most(self, limits: Node, numbers: Node) -> Any:
        if len(self.found) == _MOST_COMPARISONS:
            raise Unknown
        self.found.append((limits, numbers))
        return sympy.Symbol(str(len(self.found) - 1))


class _BiasReader(_Reader):
    """It takes any bias for one that lets a score through, unless that is sure to be very low."""

    has_other_rows = False

    def is_zero(self, node: Any, roles: Roles) -> Any:
        if is_low(node) or not isinstance(node, Node):
            return sympy.sympify(not is_low(node))
        try:
            source, own = _before_moves(node, _broadcast(node, roles))
            if (
                op_name(source) == "mul"
                and is_low(source.args[1])
                and op_name(flipped := operands(source)[0]) == "rsub"
            ):
                return self._is_one(flipped, own)
            return super().is_zero(node, roles)
        except Unknown:
            self.has_other_rows |= _ROW in _broadcast(node, roles)
            return sympy.true

    def truth(self, node: Node, roles: Roles) -> Any:
        """Also read a product of two masks of integers, one for the queries and one for the keys."""
        source, own = _before_moves(node, roles)
        if op_name(source) == "_to_copy" and _is_square(own):
            product, own = _before_moves(operands(source)[0], own)
            if op_name(product) == "mul" and val(source).dtype == torch.bool:
                return sympy.And(*(self._is_nonzero(each, own) for each in product.args))
        return super().truth(node, roles)

    def _is_nonzero(self, mask: Any, roles: Roles) -> Any:
        return self._compared("ne", self._terms(mask, roles), (None, None))

    def _is_one(self, flipped: Node, roles: Roles) -> Any:
        """Read `1 - mask`, of a mask of integers."""
        mask = operands(flipped)[0]
        while mask.target is aten._to_copy.default:
            mask = operands(mask)[0]
        if flipped.args[1:] != (1,) or val(mask).is_floating_point():
            raise Unknown
        return self._is_nonzero(mask, roles)
