"""Split the tokens over cp, from the lookups and products where activations begin.

Peers have the whole batch, so masks, positions and shifted labels are the dense ones. An op that mixes tokens runs on
some of the heads or channels instead, after an all-to-all. Where its rule allows neither, its operands are gathered.

`flat_shard` sums the sharded weights' gradients over cp. So those weights, and what is made of them alone, are *terms*:
split work reads them with no `copy`, and replicated work through a `leave`.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from tpcompile.distributed import rng
from tpcompile.distributed.fallbacks import Fallback
from tpcompile.ops import loss, pairs
from tpcompile.ops.grouped import grouped_product
from tpcompile.ops.head_loss import head_loss
from tpcompile.ops.head_scores import head_scores
from tpcompile.ops.pairs import PARTIAL, SPLIT
from tpcompile.passes.ir import Setting, remove_dead, with_operands
from tpcompile.passes.ir.facts import NodeFacts, Size, facts, is_mutated, needs_grad, placed, placement, shape, val
from tpcompile.passes.ir.graph import (
    Opaque,
    arg,
    args_of,
    aten,
    concrete,
    describe,
    is_random,
    local_of,
    op_name,
    operands,
    weight_only,
)
from tpcompile.passes.ir.module import as_module
from tpcompile.passes.parallel.context_steps import GATHER, Chooser, extends_cache, is_result
from tpcompile.passes.parallel.routes import routes_in
from tpcompile.passes.parallel.splitter import Splitter
from tpcompile.passes.parallel.values import use_rank_rng
from tpcompile.passes.prepare.strides import order_of, with_strides_of
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.marks import same_shape
from tpcompile.passes.rules.parts import Part, Sizes, Step
from tpcompile.passes.rules.table import reduced_dims, rule_for
from tpcompile.tensors import deferred


def context_parallel(graph: Graph, setting: Setting) -> Graph:
    return remove_dead(_Rewrite(graph, setting).finish()) if setting.axes.cp.size > 1 else graph


def token_streams(graph: Graph, setting: Setting) -> Graph:
    """Give each cp rank random numbers of its own for its tokens. That hides the op, so it follows the token splits."""
    tp, cp = setting.axes.tp, setting.axes.cp
    weights = weight_only(graph) if cp.size > 1 else set()
    for node in graph.nodes:
        if placement(node, cp) is SPLIT and node not in weights:
            if is_random(node):
                use_rank_rng(node, replace(cp, rank=0), setting.device)
            if node.target is rng.with_rank_rng:
                node.update_arg(0, args_of(node)[0] + tp.size * cp.rank)
    return graph


class _Rewrite(Splitter):
    def __init__(self, graph: Graph, setting: Setting) -> None:
        super().__init__(graph, setting.axes.cp)
        self.setting, self.weights = setting, weight_only(graph)
        self.terms: set[Node] = set()
        self.wholes: dict[Node, Node] = {}
        #: Other parts of split nodes, and this rank's offsets of grouped products.
        self.moved: dict[tuple[Node, Part], Node] = {}
        self.chooser = Chooser(self.weights, self.parts, self.moved)
        self.routes = routes_in(graph, self.weights)

    def finish(self) -> Graph:
        for node in list(self.graph.nodes):
            if node.op != "placeholder" and (node.users or not self._is_item_of_fused_loss(node)):
                self._visit(node)
        for node in reversed(self.own):
            for item in list(node.users):  # of the fused loss
                self.graph.erase_node(item)
            self.graph.erase_node(node)
        return self.graph

    def _is_item_of_fused_loss(self, node: Node) -> bool:
        return node.target is operator.getitem and operands(node)[0].target is head_loss

    def _visit(self, node: Node) -> None:
        if self._is_term(node):
            self.terms.add(placed(node, self.axis, SPLIT))
            return
        if node.target is deferred.defer:
            self._gather_when_read(node)
        stream = None
        if node.target is rng.with_rank_rng:  # so that its rule shows
            stream, _, node.target, *others = args_of(node)
            node.args, facts(node).eager = tuple(others), False
        self._repeat_kv_heads(node)
        self.emit.like = node
        with self.graph.inserting_before(node):
            if node in self.routes:
                node = self.routes[node].split(self, node)
            elif step := self.chooser.step(node):
                node = self._split(node, step)
            elif self._sums_parts(node):
                self._sum(node)
            else:
                for source in node.all_input_nodes:
                    if source in self.own or (source in self.terms and (needs_grad(node) or node.op == "output")):
                        node.replace_input_with(source, self._whole(source, node))
        if stream is not None:
            use_rank_rng(node, replace(self.axis, rank=stream), self.setting.device)

    def _gather_when_read(self, node: Node) -> None:
        """Give deferred logits this rank's hidden states, and have their computation start by gathering those."""
        computation, size, *inputs = args_of(node)
        later, own = Splitter(Graph(), self.axis), [self.own.get(each, each) for each in inputs]
        given = [later.emit.placeholder(f"input_{at}", val(each), NodeFacts()) for at, each in enumerate(own)]
        later.own, later.parts = dict(zip(inputs, given, strict=True)), self.parts
        later.graph.output([later.gathered(each) if each in self.own else later.own[each] for each in inputs])
        gather, run = as_module(later.graph).forward, computation.run
        computation.run, node.args = lambda *values: run(*gather(*values)), (computation, size, *own)

    def _is_term(self, node: Node) -> bool:
        if node not in self.weights or not needs_grad(node):
            return False
        is_linear = not (facts(node).eager or isinstance(node.target, Opaque))
        trained = {source for source in operands(node) if needs_grad(source)}
        return node.target is local_of or (is_linear and trained <= self.terms)

    def _split(self, node: Node, step: Step) -> Node:
        self._check_indices(node)
        given = self.operands_of(node, step)
        if node.target is grouped_product:
            # Products that read the same rows share them, so that expert parallelism sends them once on every rank.
            given[0] = self.moved.setdefault((operands(node)[0], step.result), given[0])
            given[2] = self._own_offsets(operands(node)[2], step.result, shape(node)[0])
        elif node.target in (head_loss, head_scores):
            is_real = self._is_real(given[-1], 0, shape(arg(node, "valid"))[0])
            given[-1] = self.emit(aten.mul.Tensor, given[-1], is_real)
        if node.target is not head_loss:
            return self.run(node, step.result, given)
        args, kwargs = with_operands(node, given)
        facts(own := self.emit(head_loss, *args, **kwargs)).eager = True
        self.own[node], terms = own, self.emit.items(placed(own, self.axis, PARTIAL))
        for item in node.users:
            term = terms[args_of(item)[1]]
            facts(term).placements = {self.axis.name: PARTIAL}
            item.replace_all_uses_with(self.move.collective(pairs.reduce, term))
        return own

    def _sums_parts(self, node: Node) -> bool:
        """Whether it is a sum or mean over all the split dimensions of an activation, as a squared error ends with."""
        if op_name(node) not in ("sum", "mean") or (source := operands(node)[0]) not in self.parts:
            return False
        is_over_all = set(self.parts[source].dims) <= set(reduced_dims(node))
        return is_over_all and self._is_activation(source) and val(node).is_floating_point() and not is_mutated(node)

    def _sum(self, node: Node) -> None:
        """Replace the node by an all-reduce of the ranks' sums."""
        (source,), dims = operands(node), reduced_dims(node)
        own, part = self.own[source], self.parts[source]
        is_real = self._is_real(own, part.dims[-1], part.count(shape(source)))
        wide = self.emit.cast(own, torch.promote_types(val(node).dtype, torch.float32))
        term = self.emit(aten.sum.dim_IntList, self.emit(aten.where.ScalarOther, is_real, wide, 0), dims)
        total = self.move.collective(pairs.reduce, placed(term, self.axis, PARTIAL))
        if op_name(node) == "mean":
            total = self.emit(aten.div.Tensor, total, math.prod(shape(source)[dim] for dim in dims))
        total, tp = self.emit.cast(self.move.reshape(total, list(shape(node))), val(node).dtype), self.setting.axes.tp
        node.replace_all_uses_with(placed(total, tp, placement(node, tp)))
        self.graph.erase_node(node)

    def _check_indices(self, node: Node) -> None:
        """Have every rank check all ids and labels. Else one alone would raise, and the others wait."""
        if op_name(node) == "embedding":
            ids = arg(node, "indices")
            node.replace_input_with(ids, self.move.checked(self._whole(ids, None), shape(arg(node, "weight"))[0]))
        elif node.target in (head_loss, head_scores, loss.cross_entropy_rows):
            target, valid = arg(node, "target"), arg(node, "valid")
            if not val(target).is_floating_point():
                counts = self.emit.cast(self._whole(valid, None), torch.bool)
                counted = self.emit(aten.mul.Tensor, self._whole(target, None), counts)
                node.replace_input_with(target, self.move.checked(counted, arg(node, "classes")))

    def _is_real(self, own: Node, dim: int, count: Size) -> Node:
        """Return where along `dim` a rank's part of `count` indices is not padding, shaped to broadcast."""
        each, *after = shape(own)[dim:]
        places = placed(self.emit(aten.arange.default, each, device=val(own).device), self.axis, SPLIT)
        is_real = self.emit(aten.lt.Scalar, places, count - self.axis.rank * each)
        return self.move.reshape(is_real, [each, *[1] * len(after)])

    def _own_offsets(self, offsets: Node, part: Part, count: Size) -> Node:
        """Return where the experts' rows end among this rank's. Padding goes to the last expert that has any."""
        if (offsets, part) not in self.moved:
            whole, each = self.shared(offsets), part.each([count], self.axis.size)
            ends = self.move.local(
                aten.clamp.default, self.emit(aten.sub.Scalar, whole, self.axis.rank * each), 0, each
            )
            is_last = self.emit(aten.ge.Scalar, whole, count)
            self.moved[offsets, part] = self.emit(aten.masked_fill.Scalar, ends, is_last, each)
        return self.moved[offsets, part]

    def _repeat_kv_heads(self, node: Node) -> None:
        """Repeat an attention's KV heads as often as evens out the ranks' query heads, which go in whole groups."""
        if not (isinstance(rule := rule_for(node), Dims) and rule.attention and operands(node)[0] in self.own):
            return
        label = next((label for label in reversed(rule.operands[0]) if label is not None), None)
        given = zip(operands(node)[:3], rule.operands, strict=False)
        dims = [(source, own.index(label)) for source, own in given if label is not None and label in own]
        counts = [concrete(shape(source)[dim]) or 0 for source, dim in dims]
        if len(dims) < 3 or not 0 < counts[1] == counts[2] < counts[0]:
            return
        group = counts[0] // counts[1]
        only_broadcasts = bool(op_name(node)) and arg(node, "enable_gqa") is False
        choices = [group] if only_broadcasts else [times for times in range(1, group + 1) if group % times == 0]
        times = min(choices, key=lambda times: -(-counts[1] * times // self.axis.size) * group // times)
        for source, dim in dict(dims[1:]).items() if times > 1 else ():
            for each in self._repeated(node, source, dim, times):
                self._visit(each)

    def _repeated(self, reader: Node, source: Node, dim: int, times: int) -> Iterator[Node]:
        before, (heads, *after), self.emit.like = shape(source)[:dim], shape(source)[dim:], reader
        with self.graph.inserting_before(reader):
            single = self.move.reshape(source, [*before, heads, 1, *after])
            spread = self.emit(aten.expand.default, single, [*before, heads, times, *after])
            joined = self.move.reshape(spread, [*before, heads * times, *after])
        reader.replace_input_with(source, joined)
        yield from (single, spread, joined)

    def shared(self, source: Node) -> Node:
        return source if source in self.terms else super().shared(self._whole(source, self.emit.like))

    def part_of(self, source: Node, sizes: Sizes, part: Part) -> Node:
        distance = self.chooser.distance(source, (sizes, part)) if source in self.parts else GATHER
        if distance == GATHER:
            is_small = not same_shape(sizes, shape(source))
            return self.scattered(self._whole(source, None if is_small else self.emit.like), sizes, part)
        if distance:
            self.moved[source, part] = self.exchanged(source, part)
        return self.moved.get((source, part), self.own[source])

    def _whole(self, source: Node, reader: Node | None) -> Node:
        if source in self.terms:
            return self.move.collective(pairs.leave, source, None)
        if source not in self.own:
            return source
        if source not in self.wholes:
            like, self.emit.like = self.emit.like, source
            with self.graph.inserting_before(source):
                whole = self.gathered(source)
                is_alike = order_of(val(source)) == order_of(val(whole))
                self.wholes[source] = whole if is_alike else with_strides_of(self.emit, val(source), whole)
            self.emit.like = like
        is_expected = reader is None or is_result(reader) or extends_cache(reader)
        if reader and not is_expected and self._is_activation(source):
            what = f"Gathered an activation over cp, because {describe(reader)} needs all its tokens."
            advice = "Nothing, unless it is large. With a rule from tpcompile.register_rule, a custom op runs on parts."
            facts(self.wholes[source]).fallbacks = (Fallback(what, advice),)
        return self.wholes[source]

    def _is_activation(self, source: Node) -> bool:
        """Whether a split value is more than one number for each token, and so is costly to gather."""
        has_features = concrete(val(source).numel() // self.parts[source].count(shape(source))) != 1
        return has_features and bool(val(source).is_floating_point())
