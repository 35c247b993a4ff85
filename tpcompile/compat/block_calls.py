"""One call of a block inside Dynamo's trace: what it was given, and the nodes that it left."""

import dataclasses
import itertools
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.source import ChainedSource
from torch.fx import GraphModule, Node, Proxy, map_arg

from tpcompile.compat import attention

_SEQUENCES = (variables.TupleVariable, variables.ListVariable)
_MODULE = variables.UnspecializedNNModuleVariable
#: In the shape of an argument: a tensor or a symbolic size.
LEAF = "leaf"


class Flattened:
    """Dynamo's values as a tree's shape and its leaves. Any object but a plain container is equal only to itself."""

    def __init__(self, *values: Any) -> None:
        self.leaves: list[Any] = []
        self.objects: list[Any] = []
        #: The lists and dicts, which can change.
        self.containers: list[Any] = []
        self.shape = tuple(map(self._shape, values))

    def _shape(self, value: Any) -> Any:
        value = value.unwrap()  # not `realize`, which would guard an argument that nothing reads
        kind = type(value)
        if kind in (variables.TensorVariable, variables.SymNodeVariable):
            self.leaves.append(value)
            return LEAF
        if kind in (variables.ListVariable, variables.ConstDictVariable):
            self.containers.append(value)
        if kind in _SEQUENCES:
            return kind, tuple(map(self._shape, value.items))
        if kind is variables.ConstDictVariable and value.python_type() is dict:
            return kind, tuple((self._shape(key.vt), self._shape(item)) for key, item in value.items.items())
        if kind is variables.ConstantVariable:
            return kind, repr(value.value)
        self.objects.append(value)
        return id(value)


def modules_in(tx: Any, *values: Any) -> set[int]:
    """Return the ids of the modules that Dynamo's values hold, also in the attributes that the trace has set."""
    objects = {id(each): each for each in Flattened(*values).objects}
    waiting, stored = list(objects.values()), tx.output.side_effects.store_attr_mutations
    while waiting:
        found = Flattened(*stored.get(waiting.pop(), {}).values()).objects
        waiting += [objects.setdefault(id(each), each) for each in found if id(each) not in objects]
    return {id(each.value) for each in objects.values() if issubclass(type(each), _MODULE)}


def rebuilt(like: Any, leaves: Any) -> Any:
    """Return a result made of sequences and constants again, with the next `leaves`."""
    kind = type(like := like.unwrap())
    if kind in _SEQUENCES:
        return kind([rebuilt(item, leaves) for item in like.items], mutation_type=variables.base.ValueMutationNew())
    if kind is variables.ConstDictVariable:
        items = {key.vt: rebuilt(item, leaves) for key, item in like.items.items()}
        return kind(items, mutation_type=variables.base.ValueMutationNew())
    return like if kind is variables.ConstantVariable else next(leaves)


def metadata(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return str(value)
    return str((type(value), value.shape, value.stride(), value.dtype, value.device, value.requires_grad))


def example(proxy: Proxy) -> Any:
    return proxy.node.meta["example_value"]


def modes(tx: Any) -> tuple[Any, ...]:
    """Return the switches that ops run under. Dynamo sets them for real as it traces."""
    casts = [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")]
    functions = tx.symbolic_torch_function_state
    return (
        torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), *casts,
        *attention.backends(), tuple(map(id, functions.mode_stack)), functions.torch_function_mode_enabled,
        functions.torch_function_subclass_enabled, torch._C._functorch.maybe_current_level(),
    )  # fmt: skip


def outermost(proxy: Proxy) -> Proxy:
    """Return the value that an input of a checkpoint's body stands for, and any other as it is."""
    while proxy.node.op == "placeholder":
        lifted = proxy.tracer.lifted_freevars.items()  # type: ignore[attr-defined]
        if (outer := next((outer for outer, inner in lifted if inner.node is proxy.node), None)) is None:
            break
        proxy = outer
    return proxy


def spelled(nodes: list[Node], modules: dict[str, Any], results: list[Node]) -> tuple[str, list[Node]]:
    """Return a text that is equal for runs of nodes that do the same, and their operands from outside, in order."""
    names, outside = {node: f"%{at}" for at, node in enumerate(nodes)}, itertools.count()

    def name(node: Node) -> str:
        return names.get(node) or names.setdefault(node, f"outside {next(outside)}")

    def target(node: Node) -> Any:
        if node.op == "get_attr" and isinstance(body := modules.get(str(node.target)), GraphModule):
            return spelled(list(body.graph.nodes), dict(body.named_children()), [])[0]
        if node.op == "placeholder":
            return None
        return node.target if isinstance(node.target, str) else id(node.target)

    steps = [(node.op, target(node), map_arg((node.args, node.kwargs), name)) for node in nodes]
    return repr((steps, list(map(name, results)))), list(names)[len(nodes) :]


def rebased(source: Any, old: Any, new: Any) -> Any:
    """Return the way from `new` that leads from `old` to `source`, if one does."""
    if source == old:
        return new
    base = rebased(source.base, old, new) if isinstance(source, ChainedSource) else None
    return None if base is None else dataclasses.replace(source, base=base)
