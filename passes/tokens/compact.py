"""Rewrite a dense graph to run on a batch's tokens, as if they were one row.

It runs before any work is split, so the other passes see an ordinary graph with a smaller batch. A value that enters
the tokens is *picked* from the dense layout. One that leaves them is *spread* over it, and backward sums the gradients
of equal places. The indices for both come from `choosing`, as further inputs.
"""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.ops.head_loss import head_loss
from tpcompile.ops.sparse_attention import sparse_attention, visible_tiles
from tpcompile.passes.ir import Emitter, Setting, remove_dead, with_operands
from tpcompile.passes.ir.facts import (
    Input,
    NodeFacts,
    Size,
    facts,
    input_of,
    is_tensor,
    needs_grad,
    shape,
    val,
    with_value,
)
from tpcompile.passes.ir.graph import arg, args_of, aten, op_name, operands
from tpcompile.passes.prepare.attention_masks import fits_sparse_attention, scale_of
from tpcompile.passes.prepare.strides import as_kernel_takes, order_of, with_strides_of
from tpcompile.passes.rules import dimensions
from tpcompile.passes.rules.parts import Part, Sizes, Step
from tpcompile.passes.tokens.survey import survey
from tpcompile.tensors import deferred


def unit_of(setting: Setting) -> int:
    """Return what counts of tokens are rounded up to. Ranks that split them get equal parts, and a GPU aligned ones."""
    ranks = setting.axes.cp.size * (setting.axes.tp.size if setting.sequence_parallel else 1)
    return ranks * (1 if setting.device.type == "cpu" else 8)


def compact_tokens(graph: Graph, setting: Setting) -> Graph:
    if setting.token_sizes:
        _Rewrite(graph, setting).run()
        remove_dead(graph)
    return graph


def _input(graph: Graph, name: str, value: Tensor | Size) -> Node:
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        return Emitter(graph).placeholder(name, value, NodeFacts(input=Input(name)))


def _first_call(graph: Graph) -> Node:
    return next(node for node in graph.nodes if node.op != "placeholder")


class _Tokens:
    """Emits the moves between the dense layout and the tokens."""

    def __init__(self, emit: Emitter, count: Size, places: Size) -> None:
        self.emit, self.count, self.places = emit, count, places

    def local(self, sizes: Sizes, part: Part) -> list[Size]:
        own = dict.fromkeys(part.dims, 1) | {part.dims[-1]: self.count * part.inner}
        return [own.get(dim, size) for dim, size in enumerate(sizes)]

    def picked(self, node: Node, index: Node, sizes: Sizes, part: Part) -> Node:
        whole = self.emit(aten.expand.default, node, list(sizes))
        return self._indexed(whole, index, part, self.places, self.local(sizes, part), False)

    def spread(self, own: Node, index: Node, sizes: Sizes, part: Part, is_exact: bool) -> Node:
        return self._indexed(own, index, part, self.count, sizes, is_exact)

    def rows(self, table: Node, index: Node, is_exact: bool) -> Node:
        """With `is_exact`, backward adds in a fixed order, so that tp peers get the same bits. Inductor's does not."""
        if not (is_exact and needs_grad(table)) or val(table).is_cpu:
            return self.emit(aten.index_select.default, table, 0, index)
        facts(rows := self.emit(aten.index.Tensor, table, [index])).eager = True
        return rows

    def _indexed(self, node: Node, index: Node, part: Part, count: Size, sizes: Sizes, is_exact: bool) -> Node:
        order = [*part.dims, *(dim for dim in range(len(sizes)) if dim not in part.dims)]
        features = [*[part.inner] * (part.inner > 1), *(sizes[dim] for dim in order[len(part.dims) :])]
        table = self.emit(aten.reshape.default, self._permuted(node, order), [count, *features])
        rows = self.emit(aten.reshape.default, self.rows(table, index, is_exact), [sizes[dim] for dim in order])
        return self._permuted(rows, [order.index(dim) for dim in range(len(order))])

    def _permuted(self, node: Node, order: list[int]) -> Node:
        return node if order == sorted(order) else self.emit(aten.permute.default, node, order)


class _Rewrite:
    def __init__(self, graph: Graph, setting: Setting) -> None:
        self.graph, self.setting, self.emit, self.found = graph, setting, Emitter(graph), survey(graph)
        self.steps, findings = self.found.labelling.steps, self.found.findings
        count, *head_rows = (size * unit_of(setting) for size in setting.token_sizes)
        self.tokens = _Tokens(self.emit, count, self.found.labelling.rows * self.found.labelling.columns)
        self.device = next(val(node).device for node in reversed(self.steps) if is_tensor(node))
        self.symbols = [_input(graph, "units", size) for size in setting.token_sizes if not isinstance(size, int)]
        self.picked, self.spread = self._indices("picked", count), self._indices("spread", self.tokens.places)
        #: By the mask's number: its numbers and its limits on the tokens.
        self.masks = {
            number: [self._indices(name, shape(mask.numbers)[0] + 2, 1, count) for name in ("numbers", "limits")]
            for number, mask in enumerate(findings.masks)
            if not mask.is_soft
        }
        self.heads = {
            node: [
                *(self._indices("rows", rows) for _ in head.places),
                *(self._indices(name, rows) for name in ("labels", "times")),
                self._indices("numbers", *shape(head.valid)),
            ]
            for node, head, rows in zip(self.found.heads, findings.heads, head_rows, strict=True)
        }
        #: What each op has become, and the other forms of values, so that each is made once.
        self.own: dict[Node, Node] = {}
        self.entries: dict[tuple[Node, Part, str], Node] = {}
        self.wholes: dict[tuple[Node, bool], Node] = {}
        self.tiles: dict[int, list[Node]] = {}

    def _indices(self, name: str, *sizes: Size) -> Node:
        return _input(self.graph, name, torch.empty(sizes, dtype=torch.int64, device=self.device))

    def run(self) -> None:
        output = self.graph.output_node()
        for node in list(remove_dead(self.graph).nodes):
            self.emit.like = None if node.op == "output" else node
            with self.graph.inserting_before(node):
                if node in self.steps:
                    self.own[node] = self._on_tokens(node, self.steps[node])
                elif node in self.found.heads:
                    self._head(node)
                elif node.target is deferred.defer:
                    self._spread_when_read(node)
                elif node in self.found.labelling.counts:
                    args, kwargs = with_operands(node, (self.own.get(each, each) for each in operands(node)))
                    self.own[node] = self.emit(node.target, *args, **kwargs)
                else:
                    for source in filter(self.own.__contains__, node.all_input_nodes):
                        node.replace_input_with(source, self._whole(source, node))
                # A cache's entry is spread in its own block, so that the blocks stay alike.
                if node in self.steps and output in node.users and len(node.users) > 1 and not needs_grad(node):
                    self._whole(node, output)

    def _on_tokens(self, node: Node, step: Step) -> Node:
        if node in self.found.masks or node in self.found.labelling.cross_attentions:
            return self._attention(node, step)
        given = [
            as_kernel_takes(self.emit, node, source, self.own.get(source) or self._entry(source, *wanted))
            if wanted
            else self.own.get(source, source)
            for source, wanted in zip(operands(node), step.operands, strict=True)
        ]
        args, kwargs = with_operands(node, given)
        op, sized, kwargs = dimensions.resized(node, args, kwargs, self.tokens.local(shape(node), step.result))
        if node.target is operator.getitem:
            op, sized = node.target, args
        if op_name(node) == "cat" and len(given) == 1:
            return given[0]
        own = self.emit(op, *sized, **kwargs)
        facts(own).eager = facts(node).eager
        return own

    def _entry(self, source: Node, sizes: Sizes, part: Part) -> Node:
        """Pick the tokens of a value, where it is made, so that all blocks that read it stay alike."""
        if (key := (source, part, repr(sizes))) not in self.entries:
            reader = self.emit.like
            assert reader is not None
            if source.op != "placeholder":
                place, self.emit.like = source.next, source
            elif input_of(source).kind == "data":
                place, self.emit.like = _first_call(self.graph), None
            else:
                place = reader
            with self.graph.inserting_before(place):
                self.entries[key] = self.tokens.picked(source, self.picked, sizes, part)
            self.emit.like = reader
        return self.entries[key]

    def _whole(self, source: Node, reader: Node) -> Node:
        if (key := (source, reader.op == "output")) not in self.wholes:
            part, is_last = self.steps[source].result, reader not in self.found.labelling.mixed
            whole = self.tokens.spread(self.own[source], self.spread, shape(source), part, is_last)
            is_alike = order_of(val(source)) == order_of(val(whole))
            self.wholes[key] = whole if is_alike else with_strides_of(self.emit, val(source), whole)
        return self.wholes[key]

    def _attention(self, node: Node, step: Step) -> Node:
        """Attend among the tokens if there is a kernel for it, and else in the dense layout."""
        sources, part = operands(node), step.result
        has_kernel = node.target is sparse_attention or (not arg(node, "attn_mask") and fits_sparse_attention(node))
        # Uncompiled, a GPU would write out a mask of all tokens against all.
        if node in self.found.masks and has_kernel and (self.device.type == "cpu" or self.setting.compile_region):
            numbers, limits = self.masks[number := self.found.masks[node]]
            last = len(val(numbers))  # the last two say that a key stands for the query's row
            clauses = [*self.found.findings.masks[number].clauses, last - 1, 0, last, 0]
            tokens = (self.own.get(each) or self._entry(each, shape(each), part) for each in sources[:3])
            given = *tokens, numbers, limits, self._tiles(number, clauses)
            return self.emit(sparse_attention, *given, clauses, scale_of(node))
        wholes = [
            self.tokens.spread(self.own[each], self.spread, shape(each), part, False) if each in self.own else each
            for each in sources
        ]
        args, kwargs = with_operands(node, wholes)
        return self.tokens.picked(self.emit(node.target, *args, **kwargs), self.picked, shape(node), part)

    def _tiles(self, number: int, clauses: Sequence[int]) -> list[Node]:
        if self.device.type != "cpu" and number not in self.tiles:
            emit = Emitter(self.graph)
            with self.graph.inserting_before(_first_call(self.graph)):
                self.tiles[number] = emit.items(emit(visible_tiles, *self.masks[number], clauses))
        return self.tiles.get(number, [])

    def _head(self, node: Node) -> None:
        """Give a fused head one row for each distinct pair of a token and a label that counts."""
        *rows, labels, times, numbers = self.heads[node]
        factors, *others = args_of(node)
        factors, emit = list(factors), self.emit
        for at, (start, index) in enumerate(zip(self.found.heads[node], rows, strict=True)):
            table = emit(aten.reshape.default, self.own[start], [self.tokens.count, shape(start)[-1]])
            factors[2 * at] = emit.cast(self.tokens.rows(table, index, True), val(factors[2 * at]).dtype)
        valid = arg(node, "valid")
        counts = times if node.target is head_loss else emit(aten.ne.Scalar, times, 0)
        others = [labels if each is arg(node, "target") else counts if each is valid else each for each in others]
        facts(own := emit(node.target, factors, *others)).eager = True
        items = emit.items(own)
        for item in list(node.users):
            result = items[args_of(item)[1]]
            if node.target is not head_loss:
                zero = emit(aten.zeros.default, [], dtype=val(result).dtype, device=self.device)
                result = emit(aten.where.self, valid, self.tokens.rows(result, numbers, True), zero)
            item.replace_all_uses_with(result)

    def _spread_when_read(self, node: Node) -> None:
        """Give deferred logits the tokens' hidden states, and have their computation start by spreading those."""
        computation, size, *inputs = args_of(node)
        later: Graph = computation.graph
        placeholders, first = later.find_nodes(op="placeholder"), _first_call(later)
        added = [*self.symbols[:1], self.spread]
        *_, spread = (_input(later, input_of(each).name, val(each)) for each in added)
        tokens = _Tokens(Emitter(later), self.tokens.count, self.tokens.places)
        for source, placeholder in zip(inputs, placeholders, strict=True):
            if source in self.own:
                users = list(with_value(placeholder, val(self.own[source])).users)
                with later.inserting_before(first):
                    whole = tokens.spread(placeholder, spread, shape(source), self.steps[source].result, True)
                placeholder.replace_all_uses_with(whole, users.__contains__)
        node.args = (computation, size, *(self.own.get(each, each) for each in inputs), *added)
