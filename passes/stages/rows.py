"""Find the ops that treat each row of the batch by itself, and so can run on any micro-batch.

The number of rows is a symbol of the graph. So the shapes say which values run along the rows, and only each op's rule
must show that it keeps them apart. An op with no such rule *mixes* them, and gets the whole batch.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import tree_leaves
from tpcompile.ops import loss
from tpcompile.ops.head_scores import head_scores
from tpcompile.ops.sparse_attention import sparse_attention, visible_tiles
from tpcompile.passes.ir.facts import Size, input_of, needs_grad, shape, val
from tpcompile.passes.ir.graph import Opaque, arg, concrete, is_random, op_name, operands
from tpcompile.passes.ir.module import SYMBOLIC
from tpcompile.passes.rules.kinds import Dims, Reshape, Slice
from tpcompile.passes.rules.marks import same
from tpcompile.passes.rules.table import reduced_dims, rule_for
from tpcompile.passes.tokens.labelling import CannotSkip, is_lookup, label

#: Ops that fill a new tensor with one number, or with independent random ones.
_FILLS = ("full", "zeros", "ones", "empty", "rand", "randn", "new_full", "new_zeros", "new_ones", "new_empty")
#: Ops that have the rows first in their first operand and in their result, and whose rules do not say so.
_BY_EXAMPLE = ("convolution", "batch_norm", "group_norm", "native_group_norm")


class Rows(NamedTuple):
    """Where a value has the rows: `dim` is `[outer, rows, anything]`, flattened."""

    dim: int
    outer: sympy.Expr = sympy.S.One


@dataclass
class Labels:
    symbol: sympy.Symbol
    #: Where each value has the rows, if it can be cut into micro-batches.
    rows: dict[Node, Rows] = field(default_factory=dict)
    #: The ops that can run on a micro-batch, and those that must run once, on the whole batch.
    apart: set[Node] = field(default_factory=set)
    mixing: set[Node] = field(default_factory=set)
    #: The mixing ops whose result is the sum of the micro-batches' results.
    totals: set[Node] = field(default_factory=set)
    #: The tokens in the order of their experts, with their numbers and counts. They can be neither cut nor joined.
    sorted: set[Node] = field(default_factory=set)

    def counts_rows(self, value: Any) -> bool:
        return isinstance(value, SYMBOLIC) and self.symbol in value.node.expr.free_symbols

    def has_rows(self, node: Node) -> bool:
        return any(self.counts_rows(size) for each in tree_leaves(val(node)) for size in getattr(each, "shape", ()))

    def outermost(self, node: Node) -> Rows | None:
        """Return the rows as the outer factor of the one dimension whose size is a multiple of theirs."""
        dims = [dim for dim, size in enumerate(shape(node)) if self.counts_rows(size)] if self.has_rows(node) else []
        inner = _quotient(_expr(shape(node)[dims[0]]), self.symbol) if len(dims) == 1 else None
        return None if inner is None or self.symbol in inner.free_symbols else Rows(dims[0])


def label_rows(graph: Graph, symbol: sympy.Symbol) -> Labels:
    found = Labels(symbol)
    with contextlib.suppress(CannotSkip):  # it proves that sorting, the experts and unsorting keep the tokens apart
        tokens = label(graph)
        found.sorted = {*tokens.sorts, *tokens.counts}
    for node in graph.nodes:
        sources, own = operands(node), found.outermost(node)
        given = {at: found.rows.get(each) for at, each in enumerate(sources) if found.has_rows(each)}
        known = {at: rows for at, rows in given.items() if rows}
        if node.op != "call_function":
            own = None if node.op == "placeholder" and input_of(node).split else own
        elif node.target is operator.getitem:
            for kind in (kind for kind in (found.apart, found.mixing) if sources[0] in kind):
                kind.add(node)
            own = Rows(own.dim, known[0].outer) if own and known else own
        elif not (given or found.has_rows(node) or _numbers(node, found) or node in found.sorted):
            found.mixing.update([node] * (is_random(node) or has_own_backward(node)))
        elif own and known == given and (kept := _kept(node, own, known, found)):
            found.apart.add(node)
            own = kept
        elif not found.sorted.isdisjoint((node, *sources)) and list(given.values()) == [Rows(0)] * len(given):
            found.apart.add(node)
        else:
            found.mixing.add(node)
            if op_name(node) == "sum" and known and known[0].dim in reduced_dims(node) and not found.has_rows(node):
                found.totals.add(node)
        if own:
            found.rows[node] = own
    return found


def has_own_backward(node: Node) -> bool:
    """Whether the op's backward is the user's code. That need not be linear, so it must see the real gradient."""
    return isinstance(node.target, Opaque) and node.target.name != "requires_grad_" and needs_grad(node)


def _numbers(node: Node, found: Labels) -> list[Any]:
    """Return the op's arguments that depend on the number of rows."""
    return [each for each in (*node.args, *node.kwargs.values()) if any(map(found.counts_rows, tree_leaves(each)))]


def _kept(node: Node, own: Rows, given: Mapping[int, Rows], found: Labels) -> Rows | None:
    """Return where the result has the rows, if each comes from the same row of the operands."""
    rule, sources, name = rule_for(node), operands(node), op_name(node)
    is_sized = isinstance(rule, Reshape) or (isinstance(rule, Dims) and rule.sized) or name in (*_FILLS, "repeat")
    if any(not (is_sized and isinstance(each, list | tuple)) for each in _numbers(node, found)):
        return None
    if name in _FILLS:
        return own
    if isinstance(rule, Reshape):
        return _reshaped(given[0], shape(sources[0]), own.dim, shape(node), found.symbol) if given else None
    outers = {rows.outer for rows in given.values()}
    is_aligned = all(same(shape(sources[at])[rows.dim], shape(node)[own.dim]) for at, rows in given.items())
    if len(outers) > 1 or not is_aligned or not _keeps(node, own.dim, {at: rows.dim for at, rows in given.items()}):
        return None
    return Rows(own.dim, *outers)


def _keeps(node: Node, dim: int, given: Mapping[int, int]) -> bool:
    """Whether each index of the result's `dim` depends only on that index of the operands' `given` dimensions."""
    rule, sources = rule_for(node), operands(node)
    if node.target in (sparse_attention, visible_tiles):
        comparisons = (3, 4) if node.target is sparse_attention else (0, 1)
        return dim == 0 and all(own == (at in comparisons) for at, own in given.items())
    if node.target is loss.cross_entropy_rows:
        return set(given.values()) == {dim} and arg(node, "weight") not in map(sources.__getitem__, given)
    if node.target is head_scores:
        weights = arg(node, "operands")[1::2]
        return set(given.values()) == {0} and not any(sources[at] in weights for at in given)
    if is_lookup(node) and 0 not in given:
        return given == {1: dim}
    if op_name(node) in _BY_EXAMPLE:
        return dim == 0 and given == {0: 0} and not arg(node, "training")
    if op_name(node) == "repeat" and not given:  # as a class token is for each row
        return concrete([*[1] * len(shape(node)), *shape(sources[0])][dim - len(shape(node))]) == 1
    if isinstance(rule, Slice):
        return given == {0: dim}
    if not isinstance(rule, Dims) or rule.result[dim] in (None, *rule.normalized):
        return False
    return all(rule.operands[at][own] == rule.result[dim] for at, own in given.items())


def _reshaped(rows: Rows, before: tuple[Size, ...], dim: int, after: tuple[Size, ...], symbol: Any) -> Rows | None:
    outside = rows.outer * math.prod(map(_expr, before[: rows.dim]))
    outer = _quotient(outside, sympy.Mul(*map(_expr, after[:dim])))
    return None if outer is None or _quotient(_expr(after[dim]), outer * symbol) is None else Rows(dim, outer)


def _expr(size: Size) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


@functools.lru_cache(maxsize=1024)
def _quotient(whole: sympy.Expr, factor: sympy.Expr) -> sympy.Expr | None:
    """Return `whole / factor`, if that is an integer for all sizes."""
    quotient = sympy.cancel(whole / factor)
    return quotient if quotient.is_integer else None
