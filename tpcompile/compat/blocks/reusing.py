"""Calling a recorded kind in place of tracing another block."""

import operator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.builder import GraphArg, VariableBuilder, handle_traced_output
from torch.fx import Node, Proxy
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tpcompile.compat.blocks.bodies import call_block
from tpcompile.compat.blocks.observing import lasting
from tpcompile.compat.blocks.sources import BLOCK, rebased
from tpcompile.compat.blocks.tracing import Body, Callback, Kind, attribute_names, fresh, own_constant, unpacked
from tpcompile.compat.blocks.values import Metadata, Tree, example, have_attributes, modes


class Differs(Exception):
    """A callback has done something else than for the first block. The trace cannot take that back."""


class Reuse:
    """One call of a block, as a call of `kind`."""

    def __init__(self, tx: Any, kind: Kind, block: Any) -> None:
        self.tx, self.kind, self.block, self.root = tx, kind, block.value, block.source
        self.tracer = tx.output.current_tracer
        #: For the first block's nodes, this block's, and Dynamo's values for those that have one.
        self.proxies: dict[Node, Proxy] = {}
        self.values: dict[Node, Any] = {}

    def is_right(self, given: Tree) -> bool:
        """Whether tracing the block on these arguments would give the kind's nodes."""
        kind = self.kind
        return (
            (given.shape, modes(self.tx)) == (kind.given.shape, kind.modes)
            and kind.guards.accept(kind.block, self.block)
            and attribute_names(self.block) == kind.names
            and self._reads_are_unchanged()
            and self._parts_are_private()
            and all(_is_visible(proxy, self.tracer) for proxy in self._shared(given).values())
            and self._bind(kind.given, kind.metadata, given)
            and self._bind_tensors()
        )

    def _shared(self, given: Tree) -> dict[Node, Proxy]:
        """Return the operands that all blocks of the kind read."""
        arguments = {each.node for each in self.kind.given.proxies}
        return {node: each for node, each in self.kind.operands.items() if node not in (*arguments, *self.kind.own)}

    def _reads_are_unchanged(self) -> bool:
        kind = self.kind
        older = (each for each in kind.observer.changes[kind.changes :] if each.made_at <= kind.time)
        return not lasting((each for each in older if kind.reads.would_notice(each.value)), kind.output.side_effects)

    def _parts_are_private(self) -> bool:
        """Whether the objects in which the two blocks differ are as the guards saw them, and are compared with none."""
        effects, exposed = self.tx.output.side_effects, self.kind.reads.exposed
        pairs = zip(self.kind.parts, self.kind.guards.parts(self.block), strict=True)
        ids = [id(each) for pair in list(pairs) if pair[0] is not pair[1] for each in pair]
        tracked = [effects.id_to_variable[each] for each in ids if each in effects.id_to_variable]
        return exposed.keys().isdisjoint([*ids, *map(id, tracked)]) and not any(map(effects.is_modified, tracked))

    def _bind(self, first: Tree, metadata: list[Metadata], own: Tree, is_result: bool = False) -> bool:
        """Pair the first block's tensors with this one's, if they are alike and the same ones are repeated."""
        for theirs, known, ours, value in zip(first.proxies, metadata, own.proxies, own.leaves, strict=True):
            nodes = theirs.node, ours.node
            is_input = any(node.op == "placeholder" for node in nodes) and not (is_result and _are_bare(nodes))
            is_told_apart = is_input or any(id(node) in self.kind.reads.exposed for node in nodes)
            if (nodes[0] is not nodes[1] and is_told_apart) or not self._paired(theirs.node, ours):
                return False
            if not known.fits(example(ours)):
                return False
            self.values[theirs.node] = value
        return not have_attributes(self.tx, own.leaves)

    def _paired(self, node: Node, proxy: Proxy) -> bool:
        if node not in self.proxies and any(each.node is proxy.node for each in self.proxies.values()):
            return False
        return self.proxies.setdefault(node, proxy).node is proxy.node

    def _bind_tensors(self) -> bool:
        kind, output = self.kind, self.tx.output
        for (node, source), tensor in zip(kind.own.items(), kind.read_own(self.block), strict=True):
            source, like = rebased(source, BLOCK, self.root), node.meta["example_value"]
            if is_traceable_wrapper_subclass(tensor) and tensor not in output.side_effects:
                proxy = _weight_input(output, source, tensor, like)
            else:
                self.values[node] = VariableBuilder(self.tx, source)(tensor)
                proxy = self.values[node].as_proxy()
            if not (self._paired(node, proxy) and (example(proxy) is like or Metadata(like).fits(example(proxy)))):
                return False
        return all(self._paired(node, proxy) for node, proxy in self._shared(kind.given).items())

    def run(self) -> Any:
        self.kind.guards.require_of(self.root)
        for step in self.kind.steps:
            if isinstance(step, Body):
                self._call_body(step)
            else:
                self._call_back(step)
        return self._own(self.kind.returned)[0]

    def _node(self, op: str, target: Any, *args: Any) -> Node:
        node = self.tracer.graph.create_node(op, target, args)
        node.meta["nn_module_stack"] = dict(self.tx.nn_module_stack)
        return node

    def _call_body(self, body: Body) -> None:
        operands = [self.tracer.maybe_lift_tracked_freevar_to_input(self.proxies[each]).node for each in body.operands]
        call = self._node("call_function", call_block, self._node("get_attr", body.name), *operands)
        # Dynamo answers `is` by the fake tensors, so one that an op has returned again must be repeated here too.
        fakes = {id(node.meta.get("example_value")): example(proxy) for node, proxy in self.proxies.items()}
        for at, result in enumerate(body.results):
            node = self._node("call_function", operator.getitem, call, at)
            if (like := self.kind.examples[result]) is not None:
                key = id(result.meta["example_value"])
                node.meta["example_value"] = fakes[key] if key in fakes else fakes.setdefault(key, fresh(like))
            self.proxies[result] = Proxy(node, self.tracer)

    def _own(self, first: Tree) -> list[Any]:
        """Return what this block has in place of the first block's values."""
        for leaf, node in zip(first.leaves, (each.node for each in first.proxies), strict=True):
            if node not in self.values and (proxy := self.proxies[node]).node is not node:
                fake = proxy.node.meta.pop("example_value")
                self.values[node] = handle_traced_output(fake, self.tx, proxy, {}, None, variables.TensorVariable)
            self.values.setdefault(node, leaf)
        return first.with_leaves(self.values[each.node] for each in first.proxies)

    def _call_back(self, callback: Callback) -> None:
        passed = self._own(callback.given)
        for (at, source), value in zip(callback.constants.items(), callback.read_constants(self.block), strict=True):
            if type(value) is not type(passed[at].value):
                raise Differs
            passed[at] = own_constant(rebased(source, BLOCK, self.root), value)
        given = Tree(*passed)
        try:
            result = Tree(callback.method.call_function(self.tx, *unpacked(passed)))
        except torch._dynamo.exc.TorchDynamoException as error:  # the block's code, which is skipped, might catch it
            raise Differs from error
        is_alike = (result.shape, modes(self.tx)) == (callback.result.shape, self.kind.modes)
        is_alike = is_alike and given.is_unchanged(self.tx) and self._reads_are_unchanged()
        if not (is_alike and self._bind(callback.result, callback.metadata, result, is_result=True)):
            raise Differs


def _are_bare(inputs: tuple[Node, Node]) -> bool:
    """Whether these are inputs of one class with no attribute for a block to read, as a static cache's keys are."""
    tensors = [getattr(node.meta.get("grapharg"), "example", None) for node in inputs]
    if not isinstance(tensors[0], torch.Tensor) or type(tensors[0]) is not type(tensors[1]):
        return False
    declared = getattr(type(tensors[0]), "__annotations__", {})
    return all(name in declared or name.startswith("_") for tensor in tensors for name in vars(tensor))


def _weight_input(output: Any, source: Any, weight: Any, like: Any) -> Proxy:
    """Make a sharded weight an input of the graph. The kind's guards cover it, so it needs none of its own."""
    known = vars(output).setdefault("block_weights", {})
    if source.name not in known:
        known[source.name] = output.root_tracer.create_graph_input(f"weight_{len(known)}", None, like, source=source)
        known[source.name].node.meta["grapharg"] = GraphArg(source, weight, False, like)
    return known[source.name]


def _is_visible(proxy: Proxy, tracer: Any) -> bool:
    return tracer is not None and (proxy.tracer is tracer or _is_visible(proxy, tracer.parent))
