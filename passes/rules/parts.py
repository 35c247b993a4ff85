"""Values that ranks share out evenly along some of their dimensions, and how such a part follows an op's rule.

Sequence and context parallelism split tokens so, and context parallelism also heads and channels.
"""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from tpcompile.passes.ir.facts import Size, is_tensor, shape
from tpcompile.passes.ir.graph import concrete, operands
from tpcompile.passes.rules.kinds import Dims, Reshape, Rule, Slice
from tpcompile.passes.rules.marks import Labels, same, same_shape
from tpcompile.passes.rules.table import Trait, has_trait, is_product, rule_for

Sizes = Sequence[Size]


@dataclass(frozen=True)
class Part:
    """`dims` are flattened, in this order, and each rank holds equally many runs of `inner` of those indices.

    The last ranks' may be padding, which repeats real values and gets no gradient.
    """

    dims: tuple[int, ...]
    inner: int = 1

    def count(self, sizes: Sizes) -> Any:
        return math.prod(sizes[dim] for dim in self.dims)

    def each(self, sizes: Sizes, ranks: int) -> Any:
        return (self.count(sizes) // self.inner + ranks - 1) // ranks * self.inner

    def local(self, sizes: Sizes, ranks: int) -> list[Size]:
        """Return a rank's shape. All its indices lie along the last of `dims`."""
        own = dict.fromkeys(self.dims, 1) | {self.dims[-1]: self.each(sizes, ranks)}
        return [own.get(dim, size) for dim, size in enumerate(sizes)]


@dataclass(frozen=True)
class Step:
    """How an op runs on parts."""

    result: Part
    #: For each operand: the shape that it is broadcast to and its part of that, or `None` if it is needed whole.
    operands: tuple[tuple[Sizes, Part] | None, ...]


def _varying(sizes: Sizes, dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(dim for dim in dims if concrete(sizes[dim]) != 1)


def rows_of(node: Node, trailing: int = 1) -> Part | None:
    """Return the part that splits all dimensions but the last, if they have several indices."""
    dims = _varying(shape(node), range(len(shape(node)) - trailing))
    return Part(dims) if dims else None


def choices(node: Node, rule: Rule | None, given: Mapping[int, Part]) -> Iterator[Step | None]:
    """Give the ways to split an op, some of whose operands are `given` as parts. Tokens come first."""
    if isinstance(rule, Dims) and (rows := rows_of(node)) and (given or not rule.attention):
        yield along(node, rule, [rule.result[dim] for dim in rows.dims])
    yield from (carried(node, rule, *each) for each in given.items())
    if isinstance(rule, Dims) and given:
        taken = {None, *rule.normalized, *(rule.operands[at][dim] for at, part in given.items() for dim in part.dims)}
        labels = [rule.result[dim] for dim in _varying(shape(node), range(len(rule.result)))]
        free = [label for label in labels if label not in taken]
        yield from (along(node, rule, each) for each in [free, *([label] for label in free)])
    elif 0 in given:
        before = shape(operands(node)[0])
        dims = tuple(dim for dim in _varying(before, range(len(before))) if dim not in given[0].dims)
        yield from (carried(node, rule, 0, Part(each)) for each in [dims, dims[:-1], *zip(dims, strict=True)] if each)


def reach(node: Node, part: Part, weights: Collection[Node]) -> int:
    """Return how many later ops run on a part of the node as it is, before the next products with weights."""
    found, waiting = {node: part}, [node]
    while waiting:
        source = waiting.pop()
        for user in (user for user in source.users if user not in found and is_tensor(user)):
            sources, rule = operands(user), rule_for(user)
            ends = is_product(user) and any(each in weights for each in sources)
            if not ends and (step := carried(user, rule, sources.index(source), found[source])):
                found[user] = step.result
                waiting.append(user)
    return len(found) - 1


def carried(node: Node, rule: Rule | None, at: int, part: Part) -> Step | None:
    """Return the step that takes the operand `at` as this part."""
    before = shape(operands(node)[at])
    if isinstance(rule, Dims):
        return along(node, rule, [rule.operands[at][dim] for dim in part.dims], part.inner)
    if isinstance(rule, Slice):
        result = part if rule.dim not in part.dims or same_shape(before, shape(node)) else None
    else:
        result = _reshaped(part, before, shape(node)) if isinstance(rule, Reshape) else None
    return Step(result, ((before, part),)) if result else None


def along(node: Node, rule: Dims, labels: Sequence[Hashable], inner: int = 1) -> Step | None:
    """Return the step that splits these labels, if each of their indices keeps to itself."""
    if not labels or any(label is None or label not in rule.result or label in rule.normalized for label in labels):
        return None
    dims = tuple(map(rule.result.index, labels))
    wanted, given = [shape(node)[dim] for dim in dims], list(zip(operands(node), rule.operands, strict=True))
    groups = _groups(given, labels[0]) if rule.attention and len(labels) == 1 else None
    steps: list[tuple[Sizes, Part] | None] = []
    for operand, own in given:
        sizes = list(shape(operand))
        found = [size for label, size in zip(own, sizes, strict=True) if label in labels]
        if all(concrete(size) == 1 for size in found) and not same_shape(found, wanted):
            steps.append(None)
            continue
        lines_up = own[:-1] == rule.result[-len(own) : -1] and own[-1] in (None, rule.result[-1])
        broadcasts = lines_up and not (rule.product or has_trait(node.target, Trait.USERS))
        if broadcasts and not set(labels) <= set(own):
            own = (*rule.result[: -len(own)], *own)
            sizes = [*[1] * (len(own) - len(sizes)), *sizes]
        if not set(labels) <= set(own):
            return None
        places = tuple(map(own.index, labels))
        if groups:
            steps.append((sizes, Part(places, int(sizes[places[0]]) // groups)))
            continue
        for place, size in zip(places, wanted, strict=True):
            if not same(sizes[place], size) and concrete(sizes[place]) != 1:
                return None
            sizes[place] = size
        steps.append((sizes, Part(places, inner)))
    return Step(Part(dims, int(wanted[0]) // groups if groups else inner), tuple(steps))


def _groups(given: list[tuple[Node, Labels]], label: Hashable) -> int | None:
    """Return the number of KV heads, if an attention has several and more query heads."""
    counts = {concrete(shape(operand)[own.index(label)]) or 1 for operand, own in given if label in own} - {1}
    return min(counts) if len(counts) > 1 else None


def _reshaped(part: Part, before: Sizes, after: Sizes) -> Part | None:
    """Find each run of neighbouring dimensions in the new shape. The last may take in what follows it."""
    runs: list[list[int]] = []
    for dim in part.dims:
        if runs and runs[-1][-1] < dim and not _varying(before, range(runs[-1][-1] + 1, dim)):
            runs[-1].append(dim)
        else:
            runs.append([dim])
    dims: list[int] = []
    inner = part.inner
    for run in runs:
        outer, size = math.prod(before[: run[0]]), math.prod(before[dim] for dim in run)
        start = next((at for at in range(len(after)) if same(math.prod(after[:at]), outer)), len(after))
        for stop in range(start + 1, len(after) + 1):
            found = math.prod(after[start:stop])
            times = concrete(found // size) or 1 if run is runs[-1] else 1
            if same(found, size * times):
                break
        else:
            return None
        dims, inner = [*dims, *_varying(after, range(start, stop))], inner * times
    while len(dims) > 1 and dims[-2] >= start and (last := concrete(after[dims[-1]])) and inner % last == 0:
        dims, inner = dims[:-1], inner // last  # a rank has all of that dimension
    return Part(tuple(dims), inner) if len(set(dims)) == len(dims) else None
