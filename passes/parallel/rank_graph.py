"""One rank's graph as it is built: what each dense node has become, and its inputs and results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from tpcompile.compat.dispatch import OpOverload, schema
from tpcompile.distributed import context
from tpcompile.distributed.layout import Pattern, Split
from tpcompile.ops import pairs
from tpcompile.passes.ir.emitter import Emitter
from tpcompile.passes.ir.graph import (
    aten,
    is_eager,
    is_pinned,
    is_tensor,
    local_of,
    needs_grad,
    op_name,
    operands,
    shape,
    val,
    weight_only,
)
from tpcompile.passes.ir.setting import Setting
from tpcompile.passes.parallel.values import Mover, Value
from tpcompile.passes.rules import ownership
from tpcompile.passes.rules.marks import Marks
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
        #: Dense nodes in their other kind, so that each is moved once.
        self.wholes: dict[Node, Node] = {}
        self.copies: dict[Node, Value] = {}
        #: Weights with a padded vocabulary, and their casts: the slice with its padding, and every rank's length.
        self.padded: dict[Node, tuple[Node, tuple[int, ...]]] = {}
        #: For a value made of weights alone, those that are cut.
        self.cut_weights: dict[Node, list[Node]] = {}
        for node in dense.find_nodes(op="placeholder"):
            self.inputs[node] = self.emit.placeholder(node.name, node.meta)
        for node in self.inputs:
            self._input(node)

    def finish(self) -> Graph:
        self.emit.like = None
        results = map_arg(self.dense.output_node().args, self.result)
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

    def value(self, node: Node) -> Value:
        if node not in self.values:
            given, value = node.meta["input"], self.inputs[node].meta.pop("local")
            cut, local = given.split.cut if given.split else given.layout.cut, value.node
            if not given.sharded and not given.split:
                self.wholes[node] = local
                local = self.move.narrowed(self.move.copied(local), value.owners)
            elif cut.is_shared and needs_grad(local):
                local = self.move.collective(pairs.copy, local, cut)
            elif given.sharded and given.layout.padded:
                self.padded[node] = local, given.layout.padded
                local = self.emit(aten.slice.Tensor, local, 0, 0, cut.widths[self.axis.rank])
            self.values[node] = Value(local, value.owners)
        return self.values[node]

    def owners(self, node: Node) -> Marks | None:
        return self.value(node).owners

    def whole(self, node: Node, why: str | None = None) -> Node:
        value = self.value(node)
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
            raise context.FallbackError(
                f"strict=True, but {what} would be gathered, because {why}. "
                f"Keep it whole with overrides={{{weights[0]!r}: 'replicate'}}, or register a rule for the op."
            )
        self.setting.notes.append(f"Gathered {what}, because {why}.")

    def part(self, node: Node, wanted: Marks, gather: bool = False) -> Node:
        """This rank's part of any value."""
        value = self.value(node)
        if value.owners is None or gather:
            whole = self.whole(node)
            if is_pinned(node):
                value = self.move.copied(self.emit(aten.clone.default, whole))
            else:
                value = self.copies.get(node) or self.copies.setdefault(node, self.move.copied(whole))
        return self.move.narrowed(value, wanted)

    def call(self, node: Node, locals_: Sequence[Node], **changes: Any) -> Node:
        """The node's op on other operands, with arguments changed by name."""
        supply = iter(locals_)
        args: list[Any] = list(map_arg(node.args, lambda _: next(supply)))
        kwargs: dict[str, Any] = dict(map_arg(node.kwargs, lambda _: next(supply)))
        for name, value in changes.items():
            assert isinstance(node.target, OpOverload)
            index = [argument.name for argument in schema(node.target).arguments].index(name)
            if index < len(args):
                args[index] = value
            else:
                kwargs[name] = value
        if not is_eager(node):
            return self.emit(node.target, *args, **kwargs)
        return self.emit.eager(val(node), node.target, *args, **kwargs)

    def reduced(self, partial: Node) -> Node:
        partial.meta["kind"] = "partial"
        return self.move.collective(pairs.reduce, partial)

    def result(self, node: Node) -> Node:
        if node.op == "placeholder":
            return self.inputs[node]
        value = self.value(node)
        cut = ownership.as_cut(value.owners) if value.owners and is_tensor(node) else None
        if cut is None:
            return self.whole(node, "it leaves the graph" if node in self.weight_only else None)
        layouts = [source.meta["input"].layout for source in self.inputs if source.meta["input"].layout]
        vocabulary = any(at.pattern is Pattern.VOCABULARY and at.cut and at.cut.ranges == cut.ranges for at in layouts)
        vocabulary |= any(s.meta["input"].split == Split(cut, self.axis, True) for s in self.inputs)
        stays = torch.is_grad_enabled() and not self.setting.keep_logits if vocabulary else _is_also_used(node)
        if not stays and not self.setting.results_stay_split:
            return self.whole(node)
        local = value.node
        if cut.is_shared and needs_grad(local):
            local = self.emit.eager(val(local), pairs.leave, local, *self.move.names(cut))
        return self.emit.eager(val(node), split.wrap, local, Split(cut, self.axis, vocabulary))


def _is_also_used(node: Node) -> bool:
    """A value that is both returned and used, or a slice of one, is taken for a cache entry."""
    return any(user.op != "output" for user in node.users) or (
        op_name(node) == "slice" and len(operands(node)[0].users) > 1
    )
