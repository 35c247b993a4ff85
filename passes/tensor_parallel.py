"""Rewrite the dense graph into one rank's graph.

The weights' layouts say what is split, and the rules carry that forward. Only the forward graph is rewritten; autograd
derives the backward from the ops in `tpcompile.ops`. Every path from a replicated value into rank-local work crosses
exactly one `copy`. Whatever the layouts are, the result is right: where no rule fits, the operand is gathered.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node, map_arg

from tpcompile import deferred, ops, randomness, scope, split
from tpcompile.layout import Cut, Layout, Pattern, Split, ranges_of
from tpcompile.passes import ownership, statistics
from tpcompile.passes.graph import (
    Emitter,
    Setting,
    arg,
    aten,
    concrete,
    describe,
    is_eager,
    is_pinned,
    is_random,
    is_tensor,
    local_of,
    needs_grad,
    op_name,
    operands,
    remove_dead,
    shape,
    val,
    weight_only,
)
from tpcompile.passes.marks import Marks, concatenated
from tpcompile.passes.meet import Meeting, meet
from tpcompile.passes.rules import Concatenate, Dims, Lookup, Loss, Reshape, Rule, Slice, carried, rule_for
from tpcompile.passes.values import Mover, Value


def tensor_parallel(graph: Graph, setting: Setting) -> Graph:
    """Each node of the result has `meta["kind"]`: "replicated", "split" or "partial"."""
    return remove_dead(_Rewrite(graph, setting).run())


def _stand_in(like: torch.Tensor, sizes: Sequence[Any]) -> torch.Tensor:
    return torch.empty(sizes, dtype=like.dtype, device=like.device, requires_grad=like.requires_grad)


class _Rewrite:
    def __init__(self, dense: Graph, setting: Setting) -> None:
        self.dense, self.setting, self.axis = dense, setting, setting.axes.tp
        self.emit = Emitter(Graph())
        self.move = Mover(self.emit, self.axis)
        self.weight_only = weight_only(dense)
        self.inputs: dict[Node, Node] = {}
        self.values: dict[Node, Value] = {}
        #: Dense nodes in their other kind, so that each is moved once.
        self.wholes: dict[Node, Node] = {}
        self.copies: dict[Node, Value] = {}
        #: Weights with a padded vocabulary, padding included.
        self.padded: dict[Node, Node] = {}
        #: For a value made of weights alone, those that are cut.
        self.cut_weights: dict[Node, list[Node]] = {}

    def run(self) -> Graph:
        for node in self.dense.find_nodes(op="placeholder"):
            self.inputs[node] = self.emit.placeholder(node.name, node.meta)
        for node in self.inputs:
            self._input(node)
        for node in list(self.dense.nodes):
            if node.op == "call_function":
                self._visit(node)
        self.emit.like = None
        results = map_arg(self.dense.output_node().args, self._result)
        self.emit.graph.output(None).args = results
        return self.emit.graph

    def _input(self, node: Node) -> None:
        given, local = node.meta["input"], self.inputs[node]
        cut = given.split.cut if given.split else given.layout.cut if given.layout else None
        owners = None if cut is None else ownership.of_cut(cut, shape(node))
        if given.sharded:
            local = self.emit.eager(_stand_in(val(node), given.layout.slice_shape()), local_of, local)
        elif given.split and owners:
            local = self.emit.eager(
                _stand_in(val(node), ownership.local_shape(owners, self.axis.rank)), split.unwrap, local
            )
        self.cut_weights[node] = [node] if cut and given.kind == "weight" else []
        if cut is None:
            self.values[node] = Value(local)
        else:  # the rest waits for the first use, so that it lands in the block that uses it
            self.inputs[node].meta["local"] = Value(local, owners)

    def _value(self, node: Node) -> Value:
        if node not in self.values:
            given, value = node.meta["input"], self.inputs[node].meta.pop("local")
            cut, local = given.split.cut if given.split else given.layout.cut, value.node
            if not given.sharded and not given.split:
                self.wholes[node] = local
                local = self.move.narrowed(self.move.copied(local), value.owners)
            elif cut.is_shared and needs_grad(local):
                local = self.move.collective(ops.copy, local, cut)
            elif given.sharded and given.layout.padded:
                self.padded[node] = local
                local = self.emit(aten.slice.Tensor, local, 0, 0, cut.widths[self.axis.rank])
            self.values[node] = Value(local, value.owners)
        return self.values[node]

    def _owners(self, node: Node) -> Marks | None:
        return self._value(node).owners

    def _whole(self, node: Node, why: str | None = None) -> Node:
        value = self._value(node)
        if value.owners is None:
            return value.node
        if node not in self.wholes:
            if why is not None and value.owners.dims:
                self._report(node, why)
            self.wholes[node] = self.move.gathered(value)
        return self.wholes[node]

    def _report(self, node: Node, why: str) -> None:
        weights = [w.meta["input"].name for w in self.cut_weights.get(node, []) if w.meta["input"].sharded]
        what = f"the weight {weights[0]}" if weights else "a split activation"
        if weights and self.setting.strict:
            raise scope.FallbackError(
                f"strict=True, but {what} would be gathered, because {why}. "
                f"Keep it whole with overrides={{{weights[0]!r}: 'replicate'}}, or register a rule for the op."
            )
        self.setting.notes.append(f"Gathered {what}, because {why}.")

    def _part(self, node: Node, wanted: Marks, gather: bool = False) -> Node:
        """This rank's part of any value."""
        value = self._value(node)
        if value.owners is None or gather:
            whole = self._whole(node)
            if is_pinned(node):
                value = self.move.copied(self.emit(aten.clone.default, whole))
            else:
                value = self.copies.get(node) or self.copies.setdefault(node, self.move.copied(whole))
        return self.move.narrowed(value, wanted)

    def _call(self, node: Node, locals_: Sequence[Node], **changes: Any) -> Node:
        """The node's op on other operands, with arguments changed by name."""
        supply = iter(locals_)
        args, kwargs = map_arg((node.args, node.kwargs), lambda _: next(supply))
        args, kwargs = list(args), dict(kwargs)
        for name, value in changes.items():
            index = [argument.name for argument in node.target._schema.arguments].index(name)  # type: ignore[union-attr]
            if index < len(args):
                args[index] = value
            else:
                kwargs[name] = value
        if not is_eager(node):
            return self.emit(node.target, *args, **kwargs)  # type: ignore[arg-type]
        return self.emit.eager(val(node), node.target, *args, **kwargs)  # type: ignore[arg-type]

    def _visit(self, node: Node) -> None:
        self.emit.like = node
        sources = operands(node)
        if node in self.weight_only:
            self.cut_weights[node] = [weight for source in sources for weight in self.cut_weights.get(source, [])]
        if node.target is deferred.defer:  # it keeps the weights themselves, for later
            raw = [
                self.inputs[s] if s.meta.get("input") and not s.meta["input"].split else self._whole(s) for s in sources
            ]
            self.values[node] = Value(self._call(node, raw))
            return
        value, rule = None, None
        if any(self._owners(source) for source in sources):
            rule = rule_for(node)
            value = self._split(node, rule)
        if value is None:
            why = f"{describe(node)} " + ("needs it whole" if rule or is_pinned(node) else "has no rule")
            value = Value(self._call(node, [self._whole(source, why) for source in sources]))
            if is_random(node) and not sources and concrete(val(node).numel()) == 1 and self.setting.axes.dp.size > 1:
                arguments = (value.node, self.setting.axes, self.setting.device)
                value = Value(self.emit.eager(val(value.node), randomness.agreed_on_mesh, *arguments))
        elif is_pinned(node):
            why = f"the result of {describe(node)} is written in place"
            self.values[node] = value
            value = Value(self._with_strides_of(val(node), self._whole(node, why)))
        if is_pinned(node):
            value.node.meta["pinned"] = node.meta["pinned"]
        self.values[node] = value
        value.node.meta.setdefault("kind", "replicated" if value.owners is None else "split")

    def _with_strides_of(self, like: torch.Tensor, node: Node) -> Node:
        """Strides decide which later reshapes alias this memory."""
        order = list(like.dim_order())
        dense = self.emit(
            aten.clone.default, self.emit(aten.permute.default, node, order), memory_format=torch.contiguous_format
        )
        return self.emit(aten.permute.default, dense, np.argsort(order).tolist())

    def _split(self, node: Node, rule: Rule | None) -> Value | None:
        """The op on split operands, or `None` if they must be gathered."""
        first = self._value(operands(node)[0])
        match rule:
            case Reshape() if node.target is operator.getitem:
                return Value(self._call(node, [first.node]), first.owners)
            case Reshape() | Slice():
                return self._rearranged(node, rule, first)
            case Concatenate(dim, dims):
                return self._concatenated(node, dim) or self._labelled(node, dims)
            case Lookup(dims):
                return self._lookup(node) or self._labelled(node, dims)
            case Loss(class_dims):
                return self._loss(node, class_dims)
            case Dims():
                return self._labelled(node, rule)
        return None

    def _rearranged(self, node: Node, rule: Reshape | Slice, source: Value) -> Value | None:
        assert source.owners is not None
        owners = carried(node, rule, source.owners)
        if owners is None or not ownership.is_boxes(owners):
            return None
        if isinstance(rule, Reshape):
            return Value(self.move.reshape(source.node, ownership.local_shape(owners, self.axis.rank)), owners)
        if rule.dim not in source.owners.dims:
            return Value(self._call(node, [source.node]), owners)
        spread = source.owners.spread(rule.dim)
        assert spread is not None
        has = ownership.held(spread, rule.dim)[self.axis.rank]
        keep = np.zeros_like(has)
        keep[rule.span] = True
        if ownership.has_idle_rank(owners) and len(source.owners.dims) + len(owners.dims) != 2:
            return None
        return Value(self.move.take(source.node, rule.dim, ranges_of(keep[has])), owners)

    def _concatenated(self, node: Node, dim: int) -> Value | None:
        parts = operands(node)
        each = [self._owners(part) or ownership.everywhere(self.axis.size, shape(part)) for part in parts]
        if not any(dim in marks.dims for marks in each) or (owners := concatenated(each, dim, shape(node))) is None:
            return None
        return Value(self._call(node, [self._part(p, marks) for p, marks in zip(parts, each, strict=True)]), owners)

    def _meeting(self, node: Node, rule: Dims) -> tuple[Meeting, set[int]] | None:
        """With the operands that must be gathered first, because they are split differently from the one that leads."""
        sources = operands(node)
        owners, shapes = [self._owners(source) for source in sources], [shape(source) for source in sources]
        if meeting := meet(rule, owners, shapes, shape(node)):
            return meeting, set()
        split_ones = [index for index, marks in enumerate(owners) if marks is not None]
        for leader in sorted(split_ones, key=lambda at: (not self.cut_weights.get(sources[at]), at == rule.addend)):
            only = [marks if index == leader else None for index, marks in enumerate(owners)]
            if owners[leader].dims and (meeting := meet(rule, only, shapes, shape(node))):  # type: ignore[union-attr]
                return meeting, set(split_ones) - {leader}
        return None

    def _labelled(self, node: Node, rule: Dims) -> Value | None:
        sources = operands(node)
        cut_labels = {
            rule.operands[at][dim] for at, s in enumerate(sources) if (o := self._owners(s)) for dim in o.dims
        }
        if cut_labels & rule.normalized:
            return self._with_sums(
                node, [dim for dim, label in enumerate(rule.operands[0]) if label in rule.normalized]
            )
        found = self._meeting(node, rule)
        if found is None:
            return None
        meeting, gathered = found
        for index in sorted(gathered):
            self._whole(sources[index], f"{describe(node)} meets operands that are split differently")
        if meeting.result is None:
            return self._summed(node, rule, meeting, gathered)
        parts = [self._part(s, meeting.operands[at], at in gathered) for at, s in enumerate(sources)]
        changes: dict[str, Any] = {}
        if op_name(node) == "expand":
            changes["size"] = ownership.local_shape(meeting.result, self.axis.rank)
        local = self._call(node, parts, **changes)
        if is_random(node) and meeting.result.dims:
            local.args = (self.axis.rank, self.setting.device, local.target, *local.args)  # type: ignore[assignment]
            local.target, local.meta["eager"] = randomness.on_own_stream, True
        value = Value(local, meeting.result)
        weights = [weight.meta["input"].layout for source in sources for weight in self.cut_weights.get(source, [])]
        if node not in self.weight_only and any(layout.pattern is Pattern.LONE for layout in weights):
            local.meta["kind"] = "split"
            return Value(self.move.gathered(value))
        return value

    def _summed(self, node: Node, rule: Dims, meeting: Meeting, gathered: set[int]) -> Value:
        """A sum over a cut dimension. A bias joins after the all-reduce, so it counts once."""
        sources = operands(node)
        factors = [
            self._part(s, meeting.operands[at], at in gathered) for at, s in enumerate(sources) if at != rule.addend
        ]
        if rule.addend is None:
            return Value(self._reduced(self._call(node, factors)))
        addend = self._whole(sources[rule.addend], f"{describe(node)} adds it after a sum")
        if node.target is aten.addmm.default:
            partial = self.emit(aten.mm.default, *factors)
        else:
            partial = self._call(node, [*factors, addend], bias=None)
            trailing = len(rule.result) - 1 - rule.result.index("out")
            addend = self.move.reshape(addend, [*shape(addend), *[1] * trailing]) if trailing else addend
        return Value(self.emit(aten.add.Tensor, self._reduced(partial), addend))

    def _reduced(self, partial: Node) -> Node:
        partial.meta["kind"] = "partial"
        return self.move.collective(ops.reduce, partial)

    def _with_sums(self, node: Node, dims: list[int]) -> Value:
        before = node.prev
        with self.dense.inserting_before(node):
            result = statistics.with_sums(Emitter(self.dense, node), node, dims)
        while before is not result:
            before = before.next
            if node in self.weight_only:
                self.weight_only.add(before)
            self._visit(before)
        return self.values[result]

    def _vocabulary_cut(self, node: Node, dim: int) -> Cut | None:
        owners = self._owners(node)
        cut = ownership.as_cut(owners) if owners and owners.dims == [dim] else None
        return cut if cut and cut.is_consecutive else None

    def _lookup(self, node: Node) -> Value | None:
        """Each rank looks up the ids that it holds and leaves zeros for the rest. One all-reduce."""
        table, ids = operands(node)
        cut, emit = self._vocabulary_cut(table, 0), self.emit
        if cut is None or (table not in self.padded and not all(cut.widths)):
            return None
        rows, ids = (
            self.padded.get(table, self._value(table).node),
            self._whole(ids, f"{describe(node)} indexes with it"),
        )
        start, width = sum(cut.widths[: self.axis.rank]), cut.widths[self.axis.rank]

        def outside(low: int, high: int) -> Node:
            return emit(aten.logical_or.default, emit(aten.lt.Scalar, ids, low), emit(aten.ge.Scalar, ids, high))

        foreign = outside(start, start + width)
        index = emit(aten.masked_fill.Scalar, emit(aten.sub.Tensor, ids, start), foreign, 0)
        # An id outside the vocabulary becomes one outside every rank's rows, so each fails as the dense model does.
        index = emit(aten.masked_fill.Scalar, index, outside(0, cut.size), shape(rows)[0])
        padding = arg(node, "padding_idx") - start
        found = emit(aten.embedding.default, rows, index, padding if 0 <= padding < width else -1)
        return Value(self._reduced(emit(aten.masked_fill.Scalar, found, emit(aten.unsqueeze.default, foreign, -1), 0)))

    def _loss(self, node: Node, class_dims: Sequence[int | None]) -> Value | None:
        sources = operands(node)
        cuts = {s: self._vocabulary_cut(s, dim) for s, dim in zip(sources, class_dims, strict=True) if dim is not None}
        cut = next((cut for cut in cuts.values() if cut), None)
        if cut is None:
            return None
        layouts: list[Layout] = [source.meta["input"].layout for source in cuts if source in self.padded]
        # The kernel needs a column on each rank, so a rank without classes gets one of padding.
        widths = list(layouts[0].padded or ()) if layouts else [max(1, width) for width in cut.widths]
        parts = []
        for source, dim in zip(sources, class_dims, strict=True):
            same_cut = dim is not None and (own := cuts[source]) is not None and own.ranges == cut.ranges
            if not same_cut:
                whole = self._whole(source, f"{describe(node)} needs it whole")
            if dim is None:  # hidden states get one term of their gradient from each rank
                parts.append(self._part(source, ownership.everywhere(self.axis.size, shape(whole)), gather=True))
            elif same_cut and source in self.padded:
                parts.append(self.padded[source])
            else:
                wanted = ownership.of_cut(Cut(dim, cut.size, cut.ranges), shape(source))
                part, missing = (
                    self._part(source, wanted, not same_cut),
                    widths[self.axis.rank] - cut.widths[self.axis.rank],
                )
                padding = [0, 0] * (len(shape(part)) - 1 - dim) + [0, missing]
                parts.append(self.emit(aten.constant_pad_nd.default, part, padding) if missing else part)
        return Value(self._call(node, parts, widths=widths, rank=self.axis.rank, group=self.axis.group))

    def _result(self, node: Node) -> Node:
        if node.op == "placeholder":
            return self.inputs[node]
        value = self._value(node)
        cut = ownership.as_cut(value.owners) if value.owners and is_tensor(node) else None
        if cut is None or node in self.weight_only:
            return self._whole(node, "it leaves the graph" if node in self.weight_only else None)
        layouts = [source.meta["input"].layout for source in self.inputs if source.meta["input"].layout]
        vocabulary = any(at.pattern is Pattern.VOCABULARY and at.cut and at.cut.ranges == cut.ranges for at in layouts)
        vocabulary |= any(s.meta["input"].split == Split(cut, self.axis, True) for s in self.inputs)
        stays = torch.is_grad_enabled() and not self.setting.keep_logits if vocabulary else _is_also_used(node)
        if not stays and not self.setting.results_stay_split:
            return self._whole(node)
        local = value.node
        if cut.is_shared and needs_grad(local):
            local = self.emit.eager(val(local), ops.leave, local, *self.move.names(cut))
        return self.emit.eager(val(node), split.wrap, local, Split(cut, self.axis, vocabulary))


def _is_also_used(node: Node) -> bool:
    """A value that is both returned and used, or a slice of one, is taken for a cache entry."""
    return any(user.op != "output" for user in node.users) or (
        op_name(node) == "slice" and len(operands(node)[0].users) > 1
    )
