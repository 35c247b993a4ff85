"""The values that enter and leave a block inside Dynamo's trace."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch.fx import Proxy

from tpcompile.compat import attention

_SEQUENCES = (variables.TupleVariable, variables.ListVariable)
_LEAVES = (variables.TensorVariable, variables.SymNodeVariable)


def is_constant(value: Any) -> bool:
    return issubclass(type(value), variables.ConstantVariable)  # `isinstance` would read an unread value


class Tree:
    """Dynamo's values as they are now: nested plain containers, whose leaves are tensors and symbolic sizes."""

    def __init__(self, *values: Any) -> None:
        self.leaves: list[Any] = []
        #: Whatever is no leaf, constant or plain container. Each is equal only to itself.
        self.objects: list[Any] = []
        #: The lists and dicts, which can change.
        self.containers: list[Any] = []
        self._values, self._kept = values, dict[Any, Any]()
        self.shape = tuple(map(self._shape, values))
        #: The leaves' nodes. Dynamo gives a value another one when it leaves a checkpoint.
        self.proxies = [outermost(leaf.as_proxy()) for leaf in self.leaves]

    def _shape(self, value: Any) -> Any:
        value = value.unwrap()  # not `realize`, which would guard an argument that nothing reads
        kind = type(value)
        if kind in _LEAVES:
            self.leaves.append(value)
            return None
        if kind in (variables.ListVariable, variables.ConstDictVariable):
            self.containers.append(value)
        if kind in _SEQUENCES:
            return kind, tuple(map(self._shape, value.items))
        if kind is variables.ConstDictVariable and value.python_type() is dict:
            return kind, tuple((self._shape(key.vt), self._shape(item)) for key, item in value.items.items())
        if not is_constant(value):
            self.objects.append(value)
        name = repr(value.value) if is_constant(value) else id(value)
        self._kept[name] = value
        return name

    def is_unchanged(self, tx: Any) -> bool:
        """Whether the containers still hold what they held, and no leaf has got an attribute."""
        now = Tree(*self._values)
        is_same = now.shape == self.shape and all(map(operator.is_, now.leaves, self.leaves))
        return is_same and not have_attributes(tx, self.leaves)

    def with_leaves(self, leaves: Iterator[Any]) -> list[Any]:
        """Return the values again, in new containers and with other leaves."""

        def built(shape: Any) -> Any:
            if not isinstance(shape, tuple):
                return next(leaves) if shape is None else self._kept[shape]
            kind, items = shape
            items = list(map(built, items)) if kind in _SEQUENCES else {built(key): built(each) for key, each in items}
            return kind(items, mutation_type=variables.base.ValueMutationNew())

        return list(map(built, self.shape))


class Metadata:
    """What the code that reads a tensor or a symbolic size can know of it."""

    def __init__(self, value: Any) -> None:
        is_tensor = isinstance(value, torch.Tensor)
        self.fixed = (type(value), value.dtype, value.device, value.requires_grad, value.ndim) if is_tensor else ()
        self.sizes = (*value.shape, *value.stride()) if is_tensor else (value,)

    def fits(self, value: Any) -> bool:
        """Whether the value is alike. Two symbols that are equal in this call get a guard that they stay so."""
        other = Metadata(value)
        pairs = [(a, b) for a, b in zip(self.sizes, other.sizes, strict=False) if _spelled(a) != _spelled(b)]
        are_symbols = all(isinstance(size, torch.SymInt) and size.node.has_hint() for pair in pairs for size in pair)
        is_alike = self.fixed == other.fixed and are_symbols and all(a.node.hint == b.node.hint for a, b in pairs)
        return is_alike and all(a == b for a, b in pairs)


def _spelled(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def example(proxy: Proxy) -> Any:
    return proxy.node.meta.get("example_value")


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


def have_attributes(tx: Any, leaves: list[Any]) -> bool:
    """Whether the trace has set an attribute on one of these tensors."""
    return any(map(tx.output.side_effects.store_attr_mutations.get, leaves))
