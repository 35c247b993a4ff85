"""One rank's graph as it is built: what each dense node has become, and its inputs and results."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from tpcompile.compat.dispatch import OpOverload, schema
from tpcompile.distributed import Pattern, Split
from tpcompile.distributed.fallbacks import KEEP_IT_WHOLE, Fallback, FallbackError
from tpcompile.ops import pairs
from tpcompile.ops.pairs import PARTIAL, REPLICATED, SPLIT
from tpcompile.passes.ir import Emitter, Setting, with_operands
from tpcompile.passes.ir.facts import facts, input_of, is_mutated, is_tensor, layout_of, needs_grad, placed, shape, val
from tpcompile.passes.ir.graph import aten, local_of, op_name, operands, weight_only
from tpcompile.passes.parallel.values import Mover, Value
from tpcompile.passes.prepare.strides import order_of, with_strides_of
from tpcompile.passes.rules import ownership
from tpcompile.passes.rules.marks import Marks, same_shape
from tpcompile.tensors import split


def _stand_in(like: torch.Tensor, sizes: Sequence[Any]) -> torch.Tensor:
    return torch.empty(sizes, dtype=like.dtype, device=like.device, requires_grad=like.requires_grad)


class RankGraph:
    def __init__(self, dense: Graph, setting: Setting) -> None:
        self.dense, self.setting, self.axis = dense, setting, setting.axes.tp
        self.emit = Emitter(Graph())
        self.move = Mover(self.emit, self.axis)
        self.weight_only = weight_only(dense)
        self.inputs: dict[Node, Node] = {}
        self.values: dict[Node, Value] = {}
        #: Dense nodes in their other placement, so that each is moved once.
        self.wholes: dict[Node, Node] = {}
        self.copies: dict[Node, Value] = {}
        #: Weights with a padded vocabulary, and their casts: the slice with its padding, and every rank's length.
        self.padded: dict[Node, tuple[Node, tuple[int, ...]]] = {}
        #: For a value made of weights alone, those that are split.
        self.cut_weights: dict[Node, list[Node]] = {}
        #: Split inputs before their first use, which emits the rest so that it lands in the block that uses them.
        self.unused: dict[Node, Value] = {}
        for node in dense.find_nodes(op="placeholder"):
            self.inputs[node] = self.emit.placeholder(node.name, val(node), replace(facts(node)))
        for node in sorted(self.inputs, key=lambda node: not input_of(node).sharded):  # `local_of` precedes all work
            self._input(node)

    def finish(self) -> Graph:
        self.emit.like = None
        results = map_arg(self.dense.output_node().args, self.result)
        self.emit.graph.output(None).args = results
        return self.emit.graph

    def _input(self, node: Node) -> None:
        given, local = input_of(node), self.inputs[node]
        cut = given.split.cut if given.split else given.layout.cut if given.layout else None
        owners = None if cut is None else ownership.of_cut(cut, shape(node))
        if given.sharded:
            local = self.emit.eager(_stand_in(val(node), layout_of(node).slice_shape()), local_of, local)
        elif given.split and owners:
            local = self.emit.eager(
                _stand_in(val(node), ownership.local_shape(owners, self.axis.rank)), split.unwrap, local
            )
        self.cut_weights[node] = [node] if cut and given.kind == "weight" else []
        if cut is None:
            self.values[node] = Value(local)
        else:
            self.unused[node] = Value(local if local.op == "placeholder" else placed(local, self.axis, SPLIT), owners)

    def value(self, node: Node) -> Value:
        if node not in self.values:
            given, value = input_of(node), self.unused.pop(node)
            cut, local = given.split.cut if given.split else layout_of(node).cut, value.node
            assert cut is not None and value.owners is not None
            if not given.sharded and not given.split:
                self.wholes[node] = local
                local = self.move.narrowed(self.move.copied(local), value.owners)
            elif cut.is_shared and needs_grad(local):
                local = self.move.collective(pairs.copy, local, cut)
            elif given.sharded and (padded := layout_of(node).padded):
                self.padded[node] = local, padded
                local = self.emit(aten.slice.Tensor, local, 0, 0, cut.widths[self.axis.rank])
            self.values[node] = Value(local, value.owners)
        return self.values[node]

    def owners(self, node: Node) -> Marks | None:
        return self.value(node).owners

    def whole(self, node: Node, why: str | None = None, advice: str = KEEP_IT_WHOLE) -> Node:
        value = self.value(node)
        if value.owners is None:
            return value.node
        if node not in self.wholes:
            self.wholes[node] = self.move.gathered(value)
            if why is not None and value.owners.dims:
                facts(self.wholes[node]).fallbacks = (Fallback(self._gathering(node, why), advice),)
        return self.wholes[node]

    def _gathering(self, node: Node, why: str) -> str:
        """Say what is gathered and why or, under `strict`, refuse to gather a weight."""
        weights = [input_of(w).name for w in self.cut_weights.get(node, []) if input_of(w).sharded]
        what = f"the weight {weights[0]}" if weights else "a split activation"
        if weights and self.setting.strict:
            raise FallbackError(
                f"strict=True, but {what} would be gathered, because {why}. "
                f"Keep it whole with overrides={{{weights[0]!r}: 'replicate'}}, or register a rule for the op."
            )
        return f"Gathered {what}, because {why}."

    def part(self, node: Node, wanted: Marks, gather: bool = False) -> Node:
        """Return this rank's part of any value."""
        value = self.value(node)
        if value.owners is None or gather:
            whole = self.whole(node)
            if is_mutated(node):
                value = self.move.copied(self.emit(aten.clone.default, whole))
            else:
                value = self.copies.get(node) or self.copies.setdefault(node, self.move.copied(whole))
        return self.move.narrowed(value, wanted)

    def call(self, node: Node, locals_: Sequence[Node], **changes: Any) -> Node:
        """Return the node's op on other operands, with arguments changed by name."""
        args, kwargs = with_operands(node, locals_)
        for name, value in changes.items():
            assert isinstance(node.target, OpOverload)
            index = [argument.name for argument in schema(node.target).arguments].index(name)
            if index < len(args):
                args[index] = value
            else:
                kwargs[name] = value
        if not facts(node).eager:
            return self.emit(node.target, *args, **kwargs)
        return self.emit.eager(val(node), node.target, *args, **kwargs)

    def reduced(self, partial: Node) -> Node:
        return self.move.collective(pairs.reduce, placed(partial, self.axis, PARTIAL))

    def _whole_result(self, node: Node, why: str | None = None) -> Node:
        """Return a result whole and in the dense model's order, because the code that follows may read its memory."""
        whole = self.whole(node, why)
        if not is_tensor(node) or is_mutated(node) or val(node).layout != torch.strided:
            return whole
        is_alike = same_shape(val(node).stride(), val(whole).stride()) or order_of(val(node)) == order_of(val(whole))
        return whole if is_alike else with_strides_of(self.emit, val(node), whole)

    def result(self, node: Node) -> Node:
        if node.op == "placeholder":
            return self.inputs[node]
        value = self.value(node)
        cut = ownership.as_cut(value.owners) if value.owners and is_tensor(node) else None
        if cut is None:
            return self._whole_result(node, "it leaves the graph" if node in self.weight_only else None)
        layouts = [layout_of(source) for source in self.inputs if input_of(source).layout]
        vocabulary = any(at.pattern is Pattern.VOCABULARY and at.cut and at.cut.ranges == cut.ranges for at in layouts)
        vocabulary |= any(input_of(s).split == Split(cut, self.axis, True) for s in self.inputs)
        stays = torch.is_grad_enabled() and not self.setting.keep_logits if vocabulary else _is_also_used(node)
        if not stays and not self.setting.results_stay_split:
            return self._whole_result(node)
        local = value.node
        if cut.is_shared and needs_grad(local):
            local = self.emit.eager(val(local), pairs.leave, local, *self.move.names(cut))
        wrapped = self.emit.eager(val(node), split.wrap, local, Split(cut, self.axis, vocabulary), order_of(val(node)))
        return placed(wrapped, self.axis, REPLICATED)


def _is_also_used(node: Node) -> bool:
    """Whether a result looks like a cache entry: the graph also uses it, or the value that it is a slice of."""
    return any(user.op != "output" for user in node.users) or (
        op_name(node) == "slice" and len(operands(node)[0].users) > 1
    )
