"""Rewrite the dense graph into one rank's graph.

The weights' layouts say what is split, and the rules carry that forward. Only the forward graph is rewritten; autograd
derives the backward from the ops in `tpcompile.ops`. Every path from a replicated value into rank-local work crosses
exactly one `copy`. Whatever the layouts are, the result is right: where no rule fits, the operand is gathered.
"""

import operator
from dataclasses import replace

import numpy as np
from torch.fx import Graph, Node

from tpcompile.distributed import rng
from tpcompile.distributed.fallbacks import KEEP_IT_WHOLE, how_to_add_a_rule
from tpcompile.distributed.layout import Pattern, ranges_of
from tpcompile.ops.pairs import REPLICATED, SPLIT
from tpcompile.passes.ir import Emitter, Setting, remove_dead, with_operands
from tpcompile.passes.ir.facts import differing, facts, input_of, is_mutated, is_tensor, layout_of, placed, shape, val
from tpcompile.passes.ir.graph import Opaque, aten, describe, is_cast, is_random, operands, steering_numbers, written
from tpcompile.passes.ir.kernels import Numbering
from tpcompile.passes.parallel import statistics, vocabulary
from tpcompile.passes.parallel.rank_graph import RankGraph
from tpcompile.passes.parallel.values import Value, use_rank_rng
from tpcompile.passes.prepare.strides import as_kernel_takes, with_strides_of
from tpcompile.passes.prepare.writes import is_written_back
from tpcompile.passes.rules import dimensions, ownership
from tpcompile.passes.rules.kinds import Dims, Loss, Reshape, Rule, Slice, carried
from tpcompile.passes.rules.marks import concatenated
from tpcompile.passes.rules.meet import Meeting, meet
from tpcompile.passes.rules.table import rule_for
from tpcompile.tensors import deferred


def tensor_parallel(graph: Graph, setting: Setting) -> Graph:
    return remove_dead(_Rewrite(graph, setting).run())


def _starts_memory(node: Node) -> bool:
    """Whether the value is new memory, whose strides follow its operands'. Those may no longer be the dense ones."""
    sources = operands(node)
    is_alias = any(facts(each).mutated == facts(node).mutated for each in sources)
    return is_tensor(node) and bool(sources) and not is_alias


class _Rewrite(RankGraph):
    def run(self) -> Graph:
        self.steering = steering_numbers(self.dense) if self.setting.axes.data else set()
        for node in list(self.dense.nodes):
            if node.op == "call_function":
                self._visit(node)
        return self.finish()

    def _visit(self, node: Node) -> None:
        self.emit.like = node
        sources = operands(node)
        if node in self.weight_only:
            self.cut_weights[node] = [weight for source in sources for weight in self.cut_weights.get(source, [])]
        if node.target is deferred.defer:  # it keeps the weights themselves, for later
            raw = [
                self.inputs[s] if s.op == "placeholder" and not input_of(s).split else self.whole(s) for s in sources
            ]
            self.values[node] = Value(deferring := self.call(node, raw))
            facts(deferring).fallbacks = facts(node).fallbacks
            return
        if is_written_back(node):
            return self._write_back(node, *sources)
        value, rule = None, None
        if any(self.owners(source) for source in sources):
            rule = rule_for(node)
            value = self._split(node, rule)
        if value is None:
            lacks_rule = not (rule or is_mutated(node))
            why = f"{describe(node)} " + ("has no rule" if lacks_rule else "needs it whole")
            advice = how_to_add_a_rule(node.target) if lacks_rule else KEEP_IT_WHOLE
            # A statistic for each channel goes into a buffer.
            is_expected = written(node) and len(shape(written(node)[0] if val(node) is None else node)) == 1
            wholes = [self.whole(source, None if is_expected else why, advice) for source in sources]
            value = Value(self.call(node, wholes))
            if node in self.steering:
                arguments = (value.node, self.setting.axes, self.setting.device)
                value = Value(self.emit.eager(val(value.node), rng.agreed_on_mesh, *arguments))
            if is_mutated(node) and _starts_memory(node):
                value = Value(with_strides_of(self.emit, val(node), value.node))
        elif is_mutated(node):
            why = f"the result of {describe(node)} is written in place"
            self.values[node] = value
            value = Value(with_strides_of(self.emit, val(node), self.whole(node, why)))
        if is_mutated(node):
            facts(value.node).mutated = facts(node).mutated
        elif is_cast(node) and sources[0] in self.padded:  # the loss takes a padded head as it is, also under autocast
            rows, widths = self.padded[sources[0]]
            self.padded[node] = self.call(node, [rows]), widths
        self.values[node] = value
        placed(value.node, self.axis, REPLICATED if value.owners is None else SPLIT)
        if value.owners is not None:
            differing(value.node, self.axis, not value.owners.array.all())

    def _write_back(self, node: Node, target: Node, source: Node) -> None:
        """Copy this rank's part of a new value into its part of a split input."""
        own, owners = self.value(target), self.owners(source)
        assert own.owners is not None
        is_alike = owners is None or ownership.as_cut(owners) == ownership.as_cut(own.owners)
        write = self.call(node, [own.node, self.part(source, own.owners, gather=not is_alike)])
        facts(write).mutated = facts(own.node).mutated = facts(node).mutated

    def _split(self, node: Node, rule: Rule | None) -> Value | None:
        """Emit the op on split operands, or return `None` if they must be gathered."""
        first = self.value(operands(node)[0])
        match rule:
            case Reshape() if node.target is operator.getitem:
                return Value(self.call(node, [first.node]), first.owners)
            case Reshape() | Slice():
                return self._rearranged(node, rule, first)
            case Dims(joins=int(dim)):
                return self._concatenated(node, dim) or self._labelled(node, rule)
            case Dims(looks_up=True):
                return vocabulary.lookup(self, node) or self._labelled(node, rule)
            case Loss(class_dims):
                return vocabulary.loss(self, node, class_dims)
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
            return Value(self.call(node, [source.node]), owners)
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
        each = [self.owners(part) or ownership.everywhere(self.axis.size, shape(part)) for part in parts]
        if not any(dim in marks.dims for marks in each) or (owners := concatenated(each, dim, shape(node))) is None:
            return None
        return Value(self.call(node, [self.part(p, marks) for p, marks in zip(parts, each, strict=True)]), owners)

    def _meeting(self, node: Node, rule: Dims) -> tuple[Meeting, set[int]] | None:
        """Return how the operands meet, and which must be gathered first, being split unlike the leading one."""
        sources = operands(node)
        owners, shapes = [self.owners(source) for source in sources], [shape(source) for source in sources]
        if meeting := meet(rule, owners, shapes, shape(node)):
            return meeting, set()
        split_ones = [index for index, marks in enumerate(owners) if marks is not None]
        for leader in sorted(split_ones, key=lambda at: (not self.cut_weights.get(sources[at]), at == rule.addend)):
            only = [marks if index == leader else None for index, marks in enumerate(owners)]
            if any(marks and marks.dims for marks in only) and (meeting := meet(rule, only, shapes, shape(node))):
                return meeting, set(split_ones) - {leader}
        return None

    def _labelled(self, node: Node, rule: Dims) -> Value | None:
        sources = operands(node)
        cut_labels = {rule.operands[at][dim] for at, s in enumerate(sources) if (o := self.owners(s)) for dim in o.dims}
        if cut_labels & rule.normalized:
            return self._with_sums(
                node, [dim for dim, label in enumerate(rule.operands[0]) if label in rule.normalized]
            )
        found = self._meeting(node, rule)
        if found is None:
            return None
        meeting, gathered = found
        if rule.needs_shares and not all(map(ownership.leaves_no_rank_empty, meeting.operands)):
            return None
        if is_random(node) and meeting.result and meeting.result.dims and ownership.has_shared_part(meeting.result):
            return None  # the ranks that share an element would draw it differently
        target = node.target
        if isinstance(target, Opaque) and target.numbering is not None:
            cut = ownership.as_cut(meeting.result) if meeting.result else None
            if cut is None or any(len(ranges) != 1 for ranges in cut.ranges):
                return None
            node.target = replace(target, numbering=Numbering(cut.ranges[self.axis.rank][0][0]))
        for index in sorted(gathered):
            self.whole(sources[index], f"{describe(node)} meets operands that are split differently")
        if meeting.result is None:
            return self._summed(node, rule, meeting, gathered)
        parts = self._parts(node, rule, meeting, gathered)
        sizes = ownership.local_shape(meeting.result, self.axis.rank)
        op, args, kwargs = dimensions.resized(node, *with_operands(node, parts), sizes)
        local = self.emit(op, *args, **kwargs)
        facts(local).eager = facts(node).eager
        if is_random(node) and meeting.result.dims:
            use_rank_rng(local, self.axis, self.setting.device)
        value = Value(local, meeting.result)
        weights = [layout_of(weight) for source in sources for weight in self.cut_weights.get(source, [])]
        if node not in self.weight_only and any(layout.pattern is Pattern.LONE for layout in weights):
            placed(local, self.axis, SPLIT)
            return Value(self.move.gathered(value))
        return value

    def _parts(
        self, node: Node, rule: Dims, meeting: Meeting, gathered: set[int], but: int | None = None
    ) -> list[Node]:
        """Return this rank's part of each operand but one."""
        sources, parts = operands(node), []
        for at, (source, wanted) in enumerate(zip(sources, meeting.operands, strict=True)):
            if at == but:
                continue
            if at != 1 or rule.indexed is None or not wanted.dims:
                part = self.part(source, wanted, at in gathered)
            elif at in gathered or not self.owners(source):
                checked = self.move.checked(self.whole(source), shape(sources[0])[rule.indexed])
                part = self.move.narrowed(self.move.copied(checked), wanted)
            else:
                part = self.move.checked_part(source, self.part(source, wanted, False), shape(sources[0])[rule.indexed])
            parts.append(as_kernel_takes(self.emit, node, source, part))
        return parts

    def _summed(self, node: Node, rule: Dims, meeting: Meeting, gathered: set[int]) -> Value:
        """Emit a sum over a split dimension, as in a row-parallel linear. A bias joins after the all-reduce."""
        sources, factors = operands(node), self._parts(node, rule, meeting, gathered, but=rule.addend)
        if rule.addend is None:
            return Value(self.reduced(self.call(node, factors)))
        addend = self.whole(sources[rule.addend], f"{describe(node)} adds it after a sum")
        if node.target is aten.addmm.default:
            partial = self.emit(aten.mm.default, *factors)
        else:
            partial = self.call(node, [*factors, addend], bias=None)
            trailing = len(rule.result) - 1 - rule.result.index("out")
            addend = self.move.reshape(addend, [*shape(addend), *[1] * trailing]) if trailing else addend
        return Value(self.emit(aten.add.Tensor, self.reduced(partial), addend))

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
