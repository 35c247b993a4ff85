"""Find the integers that decide what enters a place, such as its id and its position. Equal places agree on all."""

import re

from torch.fx import Node

from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.facts import input_of, is_tensor, shape, val
from tpcompile.passes.ir.graph import aten, concrete, describe, is_random, op_name, operands, touches_mutated
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.marks import same_shape
from tpcompile.passes.rules.parts import Part, Sizes
from tpcompile.passes.rules.table import rule_for
from tpcompile.passes.tokens.host import Known
from tpcompile.passes.tokens.labelling import CannotSkip, Labelling, is_lookup

#: A value, its dimension of rows, and its dimension of columns if each element belongs to one column.
Key = tuple[Node, int, int | None]


def keys_of(emit: Emitter, found: Labelling, known: Known) -> list[Node]:
    """Emit each key as `[rows, columns, n]`, or as `[rows, 1, n]` if it bears on all of a row."""
    if concrete(found.rows) == 1:
        raise CannotSkip("the batch has one row")
    if random := next(filter(is_random, emit.graph.nodes), None):
        raise CannotSkip(f"{describe(random)} is random")
    if found.cross_attentions:
        raise CannotSkip(f"{describe(found.cross_attentions[0])} reads other tokens")
    keys: dict[Key, bool] = {}
    for source, sizes, part in found.by_row:
        if part.inner != 1 or len(part.dims) != 1:
            raise CannotSkip(f"{_named(source)} may differ between rows")
        row = part.dims[0] - len(sizes) + len(shape(source))
        _follow(None if row < 0 else (source, row, None), known, keys)
    for node, step in found.steps.items():
        for source, wanted in zip(operands(node), step.operands, strict=True):
            if wanted and source not in found.steps and source not in found.mixed:
                _follow(_at_entry(emit, found, known, source, *wanted), known, keys)
    return [_arranged(emit, *key) for key, is_last in keys.items() if is_last]


def _at_entry(emit: Emitter, found: Labelling, known: Known, source: Node, sizes: Sizes, part: Part) -> Key | None:
    grid, added = (found.rows, found.columns), len(sizes) - len(shape(source))
    if part.inner == 1 and same_shape([sizes[dim] for dim in part.dims], grid):
        row, column = (dim - added for dim in part.dims)
        return None if row < 0 else (source, row, None if column < 0 else column)
    if _is_constant(source):
        return None
    if not known[source] or part.dims != (0,):
        raise CannotSkip(f"{_named(source)} may differ between rows")
    return emit(aten.reshape.default, emit(aten.expand.default, source, list(sizes)), [*grid, -1]), 0, 1


def _is_constant(node: Node) -> bool:
    return op_name(node).removeprefix("new_").removesuffix("_like") in ("zeros", "ones", "full")


def _follow(key: Key | None, known: Known, keys: dict[Key, bool]) -> None:
    """Go back from a value to those that the host knows. `keys` says of each on the way whether it is such a one."""
    if key is None or key in keys:
        return
    node, row, column = key
    if concrete(shape(node)[row]) == 1 or _is_constant(node):
        return
    keys[key] = known[node] and op_name(node) != "expand" and not (operands(node) and val(node).is_floating_point())
    if keys[key]:
        return
    rule = rule_for(node)
    if is_lookup(node) and not touches_mutated(node) and row < (count := len(shape(ids := operands(node)[1]))):
        return _follow((ids, row, column if column is not None and column < count else None), known, keys)
    if not is_tensor(node) or rule is None or touches_mutated(node):
        raise CannotSkip(f"{_named(node)} may differ between rows")
    for at, source in enumerate(operands(node)):
        if (before := dimensions.source(node, row, at)) is not None:
            _follow((source, before, None if column is None else dimensions.source(node, column, at)), known, keys)
        elif not (isinstance(rule, Dims) and _is_alike_for_all(rule, row, at, source)):
            raise CannotSkip(f"{_named(node)} may differ between rows")
    return None


def _is_alike_for_all(rule: Dims, dim: int, at: int, source: Node) -> bool:
    """Whether each index of a dimension of the result gets the same of an operand, and does the same with it."""
    label = rule.result[dim]
    sizes = [size for own, size in zip(rule.operands[at], shape(source), strict=True) if own == label]
    return label is not None and label not in rule.normalized and all(concrete(size) == 1 for size in sizes)


def _arranged(emit: Emitter, node: Node, row: int, column: int | None) -> Node:
    first = [row] if column is None else [row, column]
    order = [*first, *(dim for dim in range(len(shape(node))) if dim not in first)]
    sizes = [shape(node)[row], 1 if column is None else shape(node)[column], -1]
    wide = emit.cast(node, val(node).double().dtype) if val(node).is_floating_point() else node
    return emit(aten.reshape.default, emit(aten.permute.default, wide, order), sizes)


def _named(node: Node) -> str:
    if node.op != "placeholder":
        return f"the result of {describe(node)}"
    return "the input " + re.sub(r"^L_(args_\d+_)?", "", input_of(node).name)
