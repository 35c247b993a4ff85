"""Spare Dynamo the tracing of a block that has been traced before, by copying that block's nodes.

A block is copied once two traced *twins* have left the same nodes, and changed nothing outside themselves. It must have
their state and their kind of arguments. Its weights are guarded as usual, and the rest of its state by one digest.
"""

from dataclasses import dataclass, field
from typing import Any

from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GetItemSource
from torch._dynamo.variables.builder import VariableBuilder, handle_traced_output
from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx._lazy_graph_module import _LazyGraphModule

from tpcompile.compat.block_calls import (
    Flattened,
    example,
    metadata,
    modes,
    modules_in,
    outermost,
    rebased,
    rebuilt,
    spelled,
)
from tpcompile.compat.observing import BEFORE_TRACE, Observer


def call(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Under Dynamo: `forward.inner(*args, **kwargs)`, where `forward.state` is the `BlockState` of its `module`."""
    result, is_copied = None, False
    comptime(_begin)
    if not is_copied:
        result = forward.inner(*args, **kwargs)
        comptime(_end)
    return result


def _begin(context: Any) -> None:
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    if not hasattr(tx.output, "twins"):
        tx.output.twins = _Twins(tx.output)
    if (result := tx.output.twins.begin(tx)) is not None:
        tx.symbolic_locals.update(result=result, is_copied=variables.ConstantVariable.create(True))


def _end(context: Any) -> None:
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    tx.output.twins.end(tx)


class _Call:
    """A call of a block as it begins and, once it is traced, as it ends."""

    def __init__(self, tx: Any, observer: Observer) -> None:
        self.forward, self.tracer = tx.symbolic_locals["forward"].realize(), tx.output.current_tracer
        self.module, self.state = self.forward.value.module, self.forward.value.state
        self.source = getattr(_tracked(tx, self.module), "source", None)
        self.stack, self.last = dict(tx.nn_module_stack), next(iter(reversed(self.tracer.graph.nodes)), None)
        self.values, self.modes = (tx.symbolic_locals["args"], tx.symbolic_locals["kwargs"]), modes(tx)
        self.time, self.changes, self.modules = observer.now, len(observer.changes), len(observer.modules)
        self.guards, self.effects = len(tx.output.guards), _effects(tx)
        self.attributes = observer.attributes()
        #: The ids of its parts that code outside it holds, and so could tell from another block's.
        self.exposed = {id(tensor) for tensor in self.state.tensors if _tracked(tx, tensor)}
        self.exposed |= modules_in(tx, *self.values) & self.state.modules.keys()
        self.read_arguments()

    def read_arguments(self) -> None:
        """Set `key`, which twins share."""
        self.given = Flattened(*self.values)
        self.arguments = [outermost(leaf.as_proxy()) for leaf in self.given.leaves]
        self.metadata = {proxy.node: metadata(example(proxy)) for proxy in self.arguments}
        nodes = [proxy.node for proxy in self.arguments]
        self.key = (
            self.state.structure, self.modes, self.given.shape, tuple(map(nodes.index, nodes)),
            *self.metadata.values(), *map(metadata, self.state.tensors), frozenset(self.exposed),
            *(node.op == "placeholder" and node for node in nodes),  # it may have attributes, or be a dict's key
        )  # fmt: skip

    def finish(self, tx: Any, observer: Observer) -> None:
        for number in map(id, self.state.tensors):
            if not all(rebased(source, self.source, self.source) for source in observer.sources[number]):
                self.exposed.add(number)
        self.nodes = _nodes_after(self.last, self.tracer.graph)
        self.result = tx.symbolic_locals["result"]
        self.returned = Flattened(self.result)
        results = [self.tracer.maybe_lift_tracked_freevar_to_input(leaf.as_proxy()) for leaf in self.returned.leaves]
        self.results = [proxy.node for proxy in results]
        self.code, self.outside = spelled(self.nodes, tx.output.nn_modules, self.results)
        self.operands = [outermost(Proxy(node, self.tracer)) for node in self.outside]
        self.weights = [_tracked(tx, tensor) for tensor in self.state.tensors]

    @property
    def inputs(self) -> list[Node | None]:
        return [proxy.node for proxy in self.arguments] + [each and each.as_proxy().node for each in self.weights]


@dataclass
class _Template:
    """Two calls that did the same."""

    first: _Call
    second: _Call
    #: For each operand from outside, its place among a call's arguments and weights, unless all calls share it.
    places: list[int | None]


@dataclass
class _Twins:
    output: Any
    open: dict[Any, _Call] = field(default_factory=dict)
    #: By key, from the latest to the first.
    traced: dict[Any, list[_Call]] = field(default_factory=dict)
    templates: dict[Any, list[_Template]] = field(default_factory=dict)
    #: The classes of which a block has done what a copy would not.
    refused: set[type] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.observer = Observer(self.output)

    def begin(self, tx: Any) -> Any:
        """Return the result of a copy, or `None` if the block must be traced."""
        call = _Call(tx, self.observer)
        is_placed = call.stack and next(reversed(call.stack)).partition("@")[0] == str(id(call.module))
        if type(call.module) in self.refused or not (is_placed and call.source and call.forward.source):
            return None
        if _any_changed(tx, [*call.given.leaves, *(_tracked(tx, each) for each in call.state.parts)]):
            return None  # the change is Dynamo's to make after the graph, so the state does not show it
        for template in self.templates.get(call.key, ()):
            if self._are_alike(template.first, call) and (result := self._copied(tx, template, call)) is not None:
                return result
        self.open[tx] = call
        return None

    def end(self, tx: Any) -> None:
        if (call := self.open.pop(tx, None)) is None:
            return
        call.finish(tx, self.observer)
        if not self._is_pure(tx, call):
            self.refused.add(type(call.module))
            return
        call.read_arguments()  # Dynamo now knows those that were read
        earlier = next((each for each in self.traced.get(call.key, ()) if self._are_alike(each, call)), None)
        if earlier and (template := _matched(earlier, call)):
            self.templates.setdefault(call.key, []).insert(0, template)
        self.traced.setdefault(call.key, []).insert(0, call)

    def _names(self, call: _Call) -> str:
        return " ".join(sorted(self.observer.names_read().intersection(call.state.scalars)))

    def _are_alike(self, earlier: _Call, call: _Call) -> bool:
        """Whether they agree in the scalars that are read, and nothing that they can reach has changed between them."""
        reaches_new = call.given.objects or self.observer.has_changed_old_objects
        for made, is_iterator in self.observer.changes[earlier.changes :]:
            if made == BEFORE_TRACE or (reaches_new and made < earlier.time and not is_iterator):
                return False
        names = self._names(call)
        return earlier.attributes == call.attributes and earlier.state[names] == call.state[names]

    def _is_pure(self, tx: Any, call: _Call) -> bool:
        """Whether the nodes are all that the call did, and follow from its state and its arguments alone."""
        own = {each.source for part in call.state.parts if (each := _tracked(tx, part))}
        others = {each for each in self.observer.modules[call.modules :] if id(each) not in call.state.modules}
        guards = self.observer.guards_since(call.guards)
        identities = [guard for guard in guards if guard.create_fn_name() == "ID_MATCH"]
        made = [node.meta["example_value"] for node in call.results if node not in call.outside]
        return (
            (modes(tx), _effects(tx), self.observer.attributes()) == (call.modes, call.effects, call.attributes)
            and all(made >= call.time for made, _ in self.observer.changes[call.changes :])
            and (not others or (None not in others and others.isdisjoint(call.forward.value.runtime.model.modules())))
            and not any(guard.originating_source in own for guard in identities)
            and all(map(_has_fixed_sizes, call.weights))
            and not any(guard.name.endswith(".grad") for guard in guards)  # no part of a block's state
            and all(metadata(node.meta["example_value"]) == before for node, before in call.metadata.items())
            and not (call.returned.objects or _any_changed(tx, call.returned.leaves))
            and all(getattr(each.mutation_type, "made_at", -1) >= call.time for each in call.returned.containers)
            and all(type(value) is FakeTensor and metadata(value.clone()) == metadata(value) for value in made)
            and not any("unbacked_bindings" in node.meta for node in call.nodes)  # each size from data has its symbol
        )

    def _copied(self, tx: Any, template: _Template, call: _Call) -> Any:
        first, second = template.first, template.second
        call.weights = []
        for tensor, like in zip(call.state.tensors, second.weights, strict=True):
            source = like and (
                rebased(like.source, second.source, call.source) or rebased(like.source, first.source, call.source)
            )
            if like and not source:
                return None
            call.weights.append(like and VariableBuilder(tx, source)(tensor))
        if not all(map(_has_fixed_sizes, call.weights)):
            return None
        if any(a is b is not c for a, b, c in zip(first.inputs, second.inputs, call.inputs, strict=True)):
            return None  # the twins shared it, so they may have reached it in another way
        given = [*call.given.leaves, *call.weights]
        operands = [
            each if at is None else given[at].as_proxy()
            for at, each in zip(template.places, second.operands, strict=True)
        ]
        if not all(_is_visible(proxy, call.tracer) for proxy in operands):
            return None
        if any(
            node in second.outside and template.places[second.outside.index(node)] is None for node in second.results
        ):
            return None
        lifted = (call.tracer.maybe_lift_tracked_freevar_to_input(proxy).node for proxy in operands)
        copies = dict(zip(second.outside, lifted, strict=True))
        _copy_nodes(second, call, copies)
        results = {node: given[at] for node, at in zip(second.outside, template.places, strict=True) if at is not None}
        for node in second.results:
            if node not in results:
                value, proxy = copies[node].meta.pop("example_value").clone(), Proxy(copies[node], call.tracer)
                results[node] = handle_traced_output(value, tx, proxy, {}, None, variables.TensorVariable)
        for each in (first, second, call):
            state = GetItemSource(AttrSource(each.forward.source, "state"), self._names(call))
            install_guard(state.make_guard(GuardBuilder.EQUALS_MATCH))
            each.forward.value.pinned.update({id(shared): shared for shared in each.state.shared})
        return rebuilt(second.result, (results[node] for node in second.results))


def _matched(first: _Call, second: _Call) -> _Template | None:
    if (first.code, first.returned.shape) != (second.code, second.returned.shape):
        return None
    pairs = list(zip(first.inputs, second.inputs, strict=True))
    operands = [(a.node, b.node) for a, b in zip(first.operands, second.operands, strict=True)]
    if any(pair not in pairs and pair[0] is not pair[1] for pair in operands):
        return None
    return _Template(first, second, [pairs.index(pair) if pair in pairs else None for pair in operands])


def _copy_nodes(like: _Call, call: _Call, copies: dict[Node, Node]) -> None:
    (old, _), (key, (new, _)) = next(reversed(like.stack.values())), next(reversed(call.stack.items()))
    output = call.tracer.output_graph

    def move(node: Node) -> None:
        inner = list(node.meta.get("nn_module_stack", {}).items())[len(like.stack) :]
        renamed = {f"{key}/{own}": (path.replace(old, new, 1), cls) for own, (path, cls) in inner}
        node.meta["nn_module_stack"] = call.stack | renamed

    def moved(body: Any) -> GraphModule:
        """Copy the body of a checkpoint, whose nodes name their modules too."""
        graph = Graph()
        graph.output(graph.graph_copy(body.graph, {}))
        for node in graph.nodes:
            move(node)
        copy = _LazyGraphModule({name: moved(child) for name, child in body.named_children()}, graph)
        copy.meta = dict(body.meta)
        return copy

    for node in like.nodes:
        if node.op == "get_attr" and isinstance(body := output.nn_modules.get(node.target), GraphModule):
            name = output.install_subgraph("copied_body", moved(body))  # Dynamo finds a body by its node's name
            copies[node] = call.tracer.graph.create_node("get_attr", name)
            copies[node].meta = dict(node.meta)
        else:
            copies[node] = call.tracer.graph.node_copy(node, copies.__getitem__)
        move(copies[node])


def _nodes_after(last: Node | None, graph: Graph) -> list[Node]:
    found = []
    for node in reversed(graph.nodes):
        if node is last or node.op == "placeholder":
            break
        found.append(node)
    return found[::-1]


def _has_fixed_sizes(tensor: Any) -> bool:
    """Whether Dynamo guards the exact sizes of a block's tensor. A copy would read the twins' symbol for any other."""
    return tensor is None or all(type(size) is int for size in example(tensor.as_proxy()).shape)


def _is_visible(proxy: Proxy, tracer: Any) -> bool:
    return tracer is not None and (proxy.tracer is tracer or _is_visible(proxy, tracer.parent))


def _tracked(tx: Any, value: Any) -> Any:
    return tx.output.side_effects.id_to_variable.get(id(value))


def _any_changed(tx: Any, values: list[Any]) -> bool:
    """Whether the trace has set an attribute or an item of one of Dynamo's values."""
    effects = tx.output.side_effects
    changed = (getattr(each.mutation_type, "is_modified", False) for each in values if each is not None)
    return any(changed) or any(effects.store_attr_mutations.get(each) for each in values)


def _effects(tx: Any) -> tuple[int, ...]:
    """Return the counts of what Dynamo does around a graph: random numbers, hooks on tensors, and prints."""
    output = tx.output
    return len(output.random_calls), len(output.side_effects.tensor_hooks), len(output.root_tx.debug_locals)
