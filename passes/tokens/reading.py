"""Find the places that are read in the dense layout: by a loss, by pooling, or as results.

Each value that leaves the tokens gets a twin, which holds the number of each element's place and has its features cut
to one. Slices and picks are done to the twin too. Where a label is ignored or a mask is zero, the twin gets -1.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from tpcompile.ops import loss
from tpcompile.ops.head_loss import head_loss
from tpcompile.ops.head_scores import head_scores
from tpcompile.passes.ir import Emitter, with_operands
from tpcompile.passes.ir.facts import is_mutated, is_tensor, shape, val
from tpcompile.passes.ir.graph import (
    arg,
    args_of,
    aten,
    concrete,
    describe,
    is_cast,
    is_random,
    op_name,
    operands,
    touches_mutated,
    weight_only,
)
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.marks import same_shape
from tpcompile.passes.rules.parts import Part
from tpcompile.passes.rules.table import Trait, has_trait, rule_for
from tpcompile.passes.tokens.host import Known
from tpcompile.passes.tokens.labelling import Labelling
from tpcompile.tensors import deferred

#: Whether an op reads the places, the caller gets them, or logits hold them that are computed only when read.
Kind = Literal["op", "result", "deferred"]


class Read(NamedTuple):
    kind: Kind
    #: The reader, for messages.
    reader: str
    #: The numbers of the places, or -1.
    places: Any


@dataclass
class Reads:
    emit: Emitter
    found: Labelling
    known: Known
    reads: dict[tuple[str, Node], Read] = field(default_factory=dict)
    #: For hidden states that only move on their way to a fused head: the value that they start as, and their twin.
    hiddens: dict[Node, tuple[Node, Node]] = field(default_factory=dict)
    _twins: dict[str, Node] = field(default_factory=dict)
    #: The twins of values that were picked from their rows. The caller cannot tell which places those hold.
    _pooled: set[Node] = field(default_factory=set)
    _followed: set[tuple[Node, Node, Node]] = field(default_factory=set)

    def follow_exits(self) -> None:
        for node, step in self.found.steps.items():
            for user in self.found.exits(node):
                self._follow(user, node, self._twin(node, step.result), node)
        if reader := next((user for node in self.found.mixed for user in self.found.exits(node)), None):
            every = self.emit(aten.arange.default, self.found.rows * self.found.columns, device=torch.device("cpu"))
            self._note("op", "a result of attention" if reader.op == "output" else describe(reader), every)

    def _twin(self, node: Node, part: Part) -> Node:
        sizes, emit = shape(node), self.emit
        if (key := repr((part, sizes[:-1], [sizes[dim] for dim in part.dims]))) not in self._twins:
            places = emit(aten.arange.default, part.count(sizes), device=torch.device("cpu"))
            places = emit(aten.floor_divide.default, places, part.inner) if part.inner > 1 else places
            order = [*part.dims, *(dim for dim in range(len(sizes)) if dim not in part.dims)]
            places = emit(aten.reshape.default, places, [sizes[dim] if dim in part.dims else 1 for dim in order])
            places = emit(aten.permute.default, places, [order.index(dim) for dim in range(len(sizes))])
            places = emit(aten.expand.default, places, [*sizes[:-1], shape(places)[-1]])
            self._twins[key] = emit(aten._to_copy.default, places, device=val(node).device)
        return self._twins[key]

    def _follow(self, node: Node, source: Node, twin: Node, start: Node | None) -> None:
        """Note what `node` reads of `source`. `start` is the value on the tokens, if `source` is a move of it."""
        if (node, source, twin) in self._followed:
            return
        self._followed.add((node, source, twin))
        if node.op == "output":
            kind: Kind = "op" if twin in self._pooled else "result"
            return self._note(kind, f"a result of the shape {_shape_in_words(source)}", twin)
        if node.target is deferred.defer:
            return self._note("deferred" if self._can_complete(node, source) else "result", "the logits", twin)
        if touches_mutated(node):
            return self._note("op", describe(node), twin)
        if (counts := self._where_read(node, source, twin)) is not None:
            if start and node.target in (head_loss, head_scores):
                self.hiddens[source] = start, twin
            return self._note("op", "a loss or a mask", self.emit(aten.where.ScalarOther, counts, twin, -1))
        moved = twin if is_cast(node) else self._moved(node, source, twin)
        if moved is None and not _keeps_places(node, source, twin):
            return self._note("op", describe(node), twin)
        for user in node.users:
            self._follow(user, node, moved or twin, moved and start)
        return None

    def _can_complete(self, logits: Node, hidden: Node) -> bool:
        """Whether a second run can add the dead places. With dropout it is merged in, so logits must be the grid."""
        if any(map(is_mutated, logits.graph.find_nodes(op="placeholder"))):  # it would write to them again
            return False
        if not any(map(is_random, logits.graph.nodes)):
            return True
        later, part = args_of(logits)[0].graph, self.found.grid_at(logits, 0, 1)
        is_turned = any(op_name(node) in ("transpose", "permute") for node in set(later.nodes) - weight_only(later))
        return len(shape(logits)) == 3 and part is not None and self.found.part(hidden) == part and not is_turned

    def _note(self, kind: Kind, reader: str, places: Node) -> None:
        self.reads.setdefault((kind, places), Read(kind, reader, places))

    def _moved(self, node: Node, source: Node, twin: Node) -> Node | None:
        """Emit the twin of the result of an op that slices, reshapes or picks, by indices that the host knows."""
        first, *indices = operands(node)
        moves = has_trait(node.target, Trait.MOVES) or op_name(node) in ("index", "index_select")
        if not moves or first is not source or not all(self.known[each] for each in indices):
            return None
        sizes = list(shape(node))
        if not same_shape(shape(twin), shape(source)):
            if dimensions.destination(node, len(shape(source)) - 1) != len(sizes) - 1:
                return None
            sizes[-1] = 1
        op, args, kwargs = dimensions.resized(node, *with_operands(node, [twin, *indices]), sizes)
        moved = self.emit(op, *args, **kwargs)
        if twin in self._pooled or op_name(node) in ("select", "index", "index_select"):
            self._pooled.add(moved)
        return moved

    def _where_read(self, node: Node, source: Node, twin: Node) -> Node | None:
        """Emit where an op reads its operand, if labels or a mask that the host knows decide that."""
        name, sources, emit = op_name(node), operands(node), self.emit
        if sources.count(source) > 1:
            return None
        if node.target in (head_loss, head_scores, loss.cross_entropy_rows):
            rows = arg(node, "operands")[:-1:2] if node.target is not loss.cross_entropy_rows else sources[:1]
            valid = arg(node, "valid")
            is_by_row = source in rows and concrete(shape(twin)[-1]) == 1
            return emit(aten.unsqueeze.default, valid, -1) if is_by_row and self.known[valid] else None
        if name == "scatter_add" and source is sources[1] and same_shape(shape(source), shape(sources[2])):
            mask, is_read = sources[2], aten.ne.Scalar
        elif name == "mul" and len(sources) == 2:
            mask, is_read = sources[sources[0] is source], aten.ne.Scalar
        elif name == "masked_fill" and source is sources[0]:
            mask, is_read = sources[1], aten.eq.Scalar
        elif name == "where" and source is not sources[0]:
            mask, is_read = sources[0], aten.ne.Scalar if source is node.args[1] else aten.eq.Scalar
        else:
            return None
        # Zero stays zero under a cast, so a read is never missed where the op reads what is not zero.
        while op_name(mask) in ("expand", "clone") or (op_name(mask) == "_to_copy" and is_read is aten.ne.Scalar):
            mask = operands(mask)[0]
        is_thin = not shape(mask) or concrete(shape(mask)[-1]) == 1 or same_shape(shape(twin), shape(source))
        return emit(is_read, mask, 0) if is_thin and self.known[mask] else None


def _keeps_places(node: Node, source: Node, twin: Node) -> bool:
    """Whether the op works on each place's features by themselves, and leaves the places where they are."""
    last = len(shape(source)) - 1
    if not is_tensor(node) or not isinstance(rule_for(node), Dims) or len(shape(node)) != last + 1:
        return False
    if last < 0 or concrete(shape(twin)[-1]) != 1 or op_name(node) == "autograd_function_apply":
        return False
    uses = [at for at, each in enumerate(operands(node)) if each is source]
    return all(dimensions.destination(node, dim, at) == dim for at in uses for dim in range(last))


def _shape_in_words(node: Node) -> str:
    return " × ".join(str(concrete(size) or "n") for size in shape(node))
