"""Recording a kind of block, while Dynamo traces the first one.

A block may call a method of one of its arguments, as `cache.update(keys, values, self.layer_idx)`. Such a *callback*
is no part of the kind: Dynamo traces it for each block, with that block's constants. So a kind is a list of steps, in
which bodies and callbacks take turns.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import variables
from torch.fx import Node, Proxy

from tpcompile.compat.blocks import bodies, guards
from tpcompile.compat.blocks.observing import Observer, Reads
from tpcompile.compat.blocks.sources import BLOCK, is_under, reader, rebased
from tpcompile.compat.blocks.values import Metadata, Tree, example, have_attributes, modes, outermost


@dataclass
class Body:
    #: Its name among the attributes of Dynamo's graph.
    name: str
    #: The first block's nodes that it takes and gives.
    operands: list[Node]
    results: list[Node]


@dataclass
class Callback:
    method: Any
    given: Tree
    #: By their places among the arguments, the sources of the block's own constants.
    constants: dict[int, Any]
    result: Tree
    #: The last nodes of the graph before and after it.
    span: tuple[Node | None, Node | None]

    def __post_init__(self) -> None:
        self.metadata = [Metadata(example(each)) for each in self.result.proxies]
        self.read_constants = reader(list(self.constants.values()))


def packed(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return a call's arguments as a flat list of Dynamo's values, with the keywords' names at its end."""
    return [*args, *kwargs.values(), variables.TupleVariable(list(map(variables.ConstantVariable.create, kwargs)))]


def unpacked(values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    *given, names = values
    split = len(given) - len(names.items)
    return given[:split], {name.value: each for name, each in zip(names.items, given[split:], strict=True)}


def own_constant(source: Any, value: Any) -> Any:
    """Return a block's constant for a callback. The block's own value stays unread, and so gets no guard."""
    guards.require_value(source)
    return variables.ConstantVariable.create(value)


class Kind:
    """Made as the first block's call begins. `finish` completes it."""

    def __init__(self, tx: Any, block: Any, arguments: list[Any], observer: Observer) -> None:
        self.output, self.tracer, self.observer = tx.output, tx.output.current_tracer, observer
        self.block, self.root, self.arguments = block.value, block.source, arguments
        self.given, self.modes, self.effects = Tree(*arguments), modes(tx), self._effects()
        self.before = [(each, Metadata(example(each))) for each in self.given.proxies]
        self.reads, self.start = Reads(self.root), self._last_node()
        self.time, self.changes = observer.now, len(observer.changes)
        #: How many calls of modules are open inside it, its own included.
        self.depth = len(tx.nn_module_stack) + 1
        self.callbacks: list[Callback] = []
        self.is_reusable, self.is_in_callback = True, False

    def _last_node(self) -> Node | None:
        return next((node for node in reversed(self.tracer.graph.nodes) if node.op != "placeholder"), None)

    def _effects(self) -> tuple[int, ...]:
        """Return the counts of what Dynamo does around a graph: random numbers, hooks on tensors, and prints."""
        output = self.output
        return len(output.random_calls), len(output.side_effects.tensor_hooks), len(output.root_tx.debug_locals)

    def _is_own_constant(self, value: Any) -> bool:
        return not value.is_realized() and is_under(value.source, self.root) and value.peek_type() in (int, str)

    def calling(self, tx: Any, method: Any, arguments: list[Any], trace: Callable[[list[Any]], Any]) -> Any:
        """Trace a call of a method inside the block, as a callback if it is one."""
        known, owner = {id(each.unwrap()) for each in self.given.objects}, method.self_args()[0].unwrap()
        if self.is_in_callback or id(owner) not in known or isinstance(owner, variables.UnspecializedNNModuleVariable):
            return trace(arguments)
        own = {at: each for at, each in enumerate(arguments) if self._is_own_constant(each)}
        for each in Tree(*(each for at, each in enumerate(arguments) if at not in own)).objects:
            if id(each) not in known:  # such as a keyword's default, which is a constant once it is read
                each.realize()
        others = Tree(*(each for at, each in enumerate(arguments) if at not in own))
        is_as_at_start = (tx.output.current_tracer, modes(tx)) == (self.tracer, self.modes)
        if not (is_as_at_start and known.issuperset(map(id, others.objects))) or have_attributes(tx, others.leaves):
            return trace(arguments)
        for container in others.containers:  # the callback may keep it, so the block may not change it any more
            self.reads.made.pop(id(container.mutation_type), None)
        passed = [own_constant(x.source, x.peek_value()) if at in own else x for at, x in enumerate(arguments)]
        given, start, was_reusable = Tree(*passed), self._last_node(), self.is_reusable
        self.is_in_callback, self.is_reusable = True, False  # unless it returns
        try:
            with self.observer.noting(None):
                result = trace(passed)
        finally:
            self.is_in_callback = False
        sources = {at: rebased(each.source, self.root, BLOCK) for at, each in own.items()}
        self.callbacks.append(Callback(method, given, sources, Tree(result), (start, self._last_node())))
        self.is_reusable = was_reusable and modes(tx) == self.modes and given.is_unchanged(tx)
        return result

    def finish(self, tx: Any, result: Any) -> bool:
        """Return whether other blocks can be of this kind."""
        self.given, self.returned = Tree(*self.arguments), Tree(result)  # Dynamo has read more of the arguments by now
        handed = [leaf for each in self.callbacks for leaf in each.result.leaves]
        is_alone = self.is_reusable and self.reads.finish(self.given, self.output.side_effects, handed)
        if not (is_alone and self._leaves_only_nodes(tx)):
            return False
        self.metadata = [Metadata(example(each)) for each in self.given.proxies]
        #: The proxies that the bodies read and that were there before, or are the block's own tensors.
        self.operands: dict[Node, Proxy] = {}
        #: The fake values that the bodies give.
        self.examples: dict[Node, Any] = {}
        self.steps: list[Body | Callback] = []
        runs = self._runs()
        made = {node for run in runs for node in run}
        inside = set(_nodes_between(self.tracer.graph, self.start, self._last_node()))
        made.update(proxy.node for each in self.callbacks for proxy in each.result.proxies)
        needed = self.returned.proxies + [each for callback in self.callbacks for each in callback.given.proxies]
        read = [outermost(Proxy(each, self.tracer)) for run in runs for node in run for each in node.all_input_nodes]
        self.operands = {each.node: each for each in (*read, *needed) if each.node not in made}
        if not inside.isdisjoint(self.operands) or any("unbacked_bindings" in node.meta for node in inside):
            return False  # it reads what a callback has made and not returned, or a size that depends on data
        if not all(bodies.is_plain_fake(example(each)) for each in needed if each.node in inside and _is_tensor(each)):
            return False
        for run, callback in zip(runs, [*self.callbacks, None], strict=True):
            self.steps += [self._body(run, {each.node for each in needed})] if run else []
            self.steps += [callback] if callback else []
        shared = [way for way, first in self.observer.aliases if is_under(way, self.root) > is_under(first, self.root)]
        shared += [source for source in self.reads.unguarded if is_under(source, self.root)]
        self.guards = guards.BlockGuards(self.output, self.block, self.root, shared)
        self.names = attribute_names(self.block)
        self.parts = self.guards.parts(self.block)
        inputs = {node: node.meta["grapharg"].source for node in self.operands if "grapharg" in node.meta}
        #: The block's tensors among the operands.
        self.own = {node: rebased(each, self.root, BLOCK) for node, each in inputs.items() if is_under(each, self.root)}
        self.read_own = reader(list(self.own.values()))
        # Dynamo makes tensors of NumPy's arrays and of floats that have changed.
        return all(map(operator.is_, self.read_own(self.block), (node.meta["grapharg"].example for node in self.own)))

    def _leaves_only_nodes(self, tx: Any) -> bool:
        """Whether the call has left nothing but nodes and a plain result."""
        own = (node for node in self.output.graph.find_nodes(op="placeholder") if "grapharg" in node.meta)
        own = (node for node in own if is_under(node.meta["grapharg"].source, self.root))
        return (
            (modes(tx), self._effects()) == (self.modes, self.effects)
            and all(metadata.fits(example(each)) for each, metadata in self.before)
            and not (self.returned.objects or have_attributes(tx, self.given.leaves))
            and all(map(self.reads.is_made, self.returned.containers))
            # A symbolic size of its own has no guard, and another block's would be another symbol.
            and all(type(size) is int for node in own for size in Metadata(node.meta["example_value"]).sizes)
        )

    def _runs(self) -> list[list[Node]]:
        """Return the block's nodes before each callback, and those after the last one."""
        borders = [self.start, *(node for each in self.callbacks for node in each.span), self._last_node()]
        return [_nodes_between(self.tracer.graph, *pair) for pair in zip(borders[::2], borders[1::2], strict=True)]

    def _body(self, nodes: list[Node], needed: set[Node]) -> Body:
        inside = set(nodes)
        operands = list({each: None for node in nodes for each in node.all_input_nodes if each not in inside})
        results = [node for node in nodes if node in needed or not inside.issuperset(node.users)]
        self.examples |= {node: fresh(node.meta.get("example_value")) for node in results}
        module = bodies.outlined(nodes, operands, results, self.output.nn_modules, self.depth)
        operands = [outermost(Proxy(node, self.tracer)).node for node in operands]
        return Body(self.output.install_subgraph("block", module), operands, results)


def attribute_names(block: Any) -> list[set[str]]:
    """Dynamo puts no guard on `name in vars(module)`, so the blocks of a kind must have the same attributes."""
    return [set(vars(module)) for module in block.modules()]


def fresh(value: Any) -> Any:
    """Return another fake tensor like this one. Any other value is returned as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    with torch.enable_grad():
        return copy if Metadata(value).fits(copy := value.clone()) else torch.ops.aten.alias(value)


def _is_tensor(proxy: Proxy) -> bool:
    return isinstance(example(proxy), torch.Tensor)


def _nodes_between(graph: Any, before: Node | None, last: Node | None) -> list[Node]:
    """Return the nodes after `before`, up to and with `last`."""
    found = []
    while last is not None and last is not before and last.op not in ("placeholder", "root"):
        found.append(last)
        last = last.prev
    return found[::-1]
