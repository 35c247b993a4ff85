"""Follow the places through ops that mix them, where it can be proved which of them a result depends on.

Such work stays in the dense layout, and its results enter the tokens again. Two kinds are known: attention that is
written out as products and a softmax under a mask, and work that looks only back along a row, as a causal convolution.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.facts import Size, shape, val
from tpcompile.passes.ir.graph import Opaque, arg, args_of, aten, concrete, is_cast, op_name, operands, touches_mutated
from tpcompile.passes.prepare import comparisons
from tpcompile.passes.prepare.comparisons import Comparisons
from tpcompile.passes.rules import dimensions, parts
from tpcompile.passes.rules.marks import same_shape
from tpcompile.passes.rules.parts import Part, Sizes
from tpcompile.passes.rules.table import Trait, has_trait, rule_for


@dataclass(frozen=True)
class Mixed:
    """What each element of a value depends on: its own row, and there the places that its columns say."""

    #: The rows of the batch, unless there is only one.
    rows: Part | None
    #: The dimensions that run along a row, counted from the end. Attention's scores have two.
    columns: frozenset[int]
    #: If it depends on earlier places too: the latest of them, as its distance from the element's own column.
    lead: int | None = None
    #: The mask that its last two dimensions are under, and whether what that hides is very low or already zero.
    mask: Comparisons | None = None
    is_zero: bool = False


class Mixing:
    def __init__(self, columns: Size) -> None:
        self.length = columns
        self.values: dict[Node, Mixed] = {}
        #: For each op, the operands that run along the rows and are not made of tokens, but for its mask.
        self.others: dict[Node, list[tuple[Node, Sizes, Part]]] = {}
        self.formula_of: Callable[[Node], Comparisons | None] = functools.cache(self._formula_of)

    def _formula_of(self, mask: Node) -> Comparisons | None:
        return comparisons.of_hiding(mask, self.length)

    def follow(self, node: Node, given: dict[int, Mixed]) -> bool:
        """Note what the op's result depends on, if that is known. `given` has its operands that are made of tokens."""
        if touches_mutated(node) or val(node) is None or isinstance(node.target, Opaque):
            return False
        if node.target is operator.getitem:
            self.values[node] = given[0]
            return True
        sources, rule = operands(node), rule_for(node)
        steps = [parts.carried(node, rule, at, each.rows) for at, each in given.items() if each.rows]
        if rule is None or None in steps or len(rows := {step.result for step in steps if step}) > 1:
            return False
        alike = Mixed(rows.pop() if rows else None, frozenset())
        result = _under_mask(node, given, alike) or _along_row(node, given, alike) or _by_column(node, given, alike)
        if result is None:
            return False
        is_scores = result == replace(alike, columns=frozenset({-2, -1})) and len(shape(node)) == 4
        mask = _mask_in(node, given) if is_scores and alike.rows in (None, Part((0,))) else None
        formula = mask and self.formula_of(mask)
        self.values[node] = replace(result, mask=formula) if formula else result
        wishes = enumerate(zip(sources, steps[0].operands, strict=True)) if steps and steps[0] else ()
        others = ((source, *wanted) for at, (source, wanted) in wishes if wanted and at not in given)
        self.others[node] = [each for each in others if not (formula and _is_of(each[0], mask))]
        return True


def _is_of(source: Node, mask: Node | None) -> bool:
    return mask is not None and (source is mask or (mask.target is aten.logical_not.default and source in mask.args))


def _mask_in(node: Node, given: dict[int, Mixed]) -> Node | None:
    """Return the operand with which an op may hide scores: a bias, or where they are kept."""
    name, sources, arguments = op_name(node), operands(node), args_of(node)
    if len(given) != 1 or len(sources) < 2:
        return None
    if name == "add" and arg(node, "alpha") == 1:
        return sources[0 in given]
    if name == "where" and 1 in given and arguments[1] is sources[1] and comparisons.is_low(arguments[2]):
        return sources[0]
    if (
        name == "masked_fill"
        and 0 in given
        and comparisons.is_low(arguments[2])
        and val(sources[1]).dtype == torch.bool
    ):
        known = (user for user in sources[1].users if user.target is aten.logical_not.default)
        with node.graph.inserting_before(sources[1].next if sources[1].op != "placeholder" else node):
            return next(known, None) or Emitter(node.graph, sources[1])(aten.logical_not.default, sources[1])
    return None


def _by_column(node: Node, given: dict[int, Mixed], alike: Mixed) -> Mixed | None:
    """Follow an op in which each column keeps to itself."""
    sources, columns = operands(node), set()
    for at, each in given.items():
        for dim in each.columns:
            if (after := dimensions.destination(node, dim + len(shape(sources[at])), at)) is None:
                return None
            columns.add(after - len(shape(node)))
    leads = [each.lead for each in given.values()]
    lead = None if set(leads) == {None} else max(each or 0 for each in leads)
    return replace(alike, columns=frozenset(columns), lead=lead) if len(columns) <= 1 + (lead is None) else None


def _along_row(node: Node, given: dict[int, Mixed], alike: Mixed) -> Mixed | None:
    """Follow a padding, slice, convolution or running sum along the columns."""
    if given.keys() != {0} or len(given[0].columns) != 1:
        return None
    (dim,), name, count = given[0].columns, op_name(node), len(shape(operands(node)[0]))
    shift: Size | None = None
    if name == "constant_pad_nd" or (name == "pad" and arg(node, "mode") == "constant"):
        before, after = [*arg(node, "pad"), *[0] * 2 * count][-2 * dim - 2 : -2 * dim]
        shift = None if concrete(before) == concrete(after) == 0 else -before
    elif name == "convolution" and count == 3 and dim == -1 and arg(node, "stride") == [1]:
        reach = (shape(arg(node, "weight"))[2] - 1) * arg(node, "dilation")[0]
        shift = None if arg(node, "transposed") else reach - arg(node, "padding")[0]
    elif name == "slice" and arg(node, "dim") % count == dim + count and arg(node, "step") == 1:
        start = arg(node, "start") or 0
        is_whole = same_shape(shape(node), shape(operands(node)[0]))
        shift = start if isinstance(start, int) and start >= 0 and not is_whole else None
    elif name == "cumsum" and arg(node, "dim") % count == dim + count:
        shift = 0
    known = None if shift is None else concrete(shift)
    return None if known is None else replace(alike, columns=frozenset({dim}), lead=(given[0].lead or 0) + known)


def _under_mask(node: Node, given: dict[int, Mixed], alike: Mixed) -> Mixed | None:
    """Follow masked scores to their softmax, and its weights to their sum of values. Hidden keys add nothing there."""
    at, scores = next(((at, each) for at, each in given.items() if each.mask), (0, None))
    if scores is None or any(each.lead is not None for each in given.values()):
        return None
    name, others = op_name(node), [each.columns for place, each in given.items() if place != at]
    kept, queries = replace(scores, rows=alike.rows), replace(alike, columns=frozenset({-2}))
    count = len(shape(operands(node)[at]))
    is_along_keys = at == 0 and bool(name) and arg(node, "dim") in (-1, count - 1, [-1], [count - 1])
    by_column = _by_column(node, given, alike)
    is_same = by_column is not None and by_column.columns == scores.columns
    if is_cast(node) or (has_trait(node.target, Trait.MOVES) and name not in ("transpose", "permute", "slice")):
        return kept if is_same else None
    if scores.is_zero:
        if name in ("matmul", "bmm") and at == 0 and others == [{-2}]:
            return queries
        drops_sinks = name == "slice" and is_along_keys and not arg(node, "start") and arg(node, "step") == 1
        return kept if drops_sinks or (is_same and name in ("mul", "dropout", "native_dropout")) else None
    if name in ("softmax", "_softmax", "_safe_softmax") and is_along_keys:
        return replace(kept, is_zero=True)
    if name in ("max", "amax") and is_along_keys and arg(node, "keepdim"):
        return queries
    adds = name in ("add", "sub") and arg(node, "alpha") == 1 and (at == 0 or name == "add")
    return kept if (adds and is_same) or (name == "cat" and is_along_keys and not others) else None
