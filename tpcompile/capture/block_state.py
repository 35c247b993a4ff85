"""What a block's forward can read of the block itself. Blocks whose states are alike trace alike."""

import enum
import functools
import gc
import hashlib
import itertools
import operator
from collections import OrderedDict, defaultdict
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tpcompile.tensors import Wrapper

_SCALARS = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, enum.Enum)
#: A longer container is alike only to itself.
_MOST_ITEMS = 1024
_FEWEST_TWINS = 3


def repeated(model: nn.Module) -> set[nn.Module]:
    """Return the modules that have enough siblings of their class for one trace to serve several."""
    groups: dict[tuple[nn.Module, type], list[nn.Module]] = defaultdict(list)
    for parent in model.modules():
        for child in parent.children():
            if next(child.children(), None) is not None and isinstance(parent, nn.ModuleList | nn.Sequential):
                groups[parent, type(child)].append(child)
    return {child for group in groups.values() if len(group) >= _FEWEST_TWINS for child in group}


class BlockState:
    """A block's submodules and attributes, at one time. A `wrapper` among them counts as its `inner`."""

    def __init__(self, block: nn.Module, wrapper: type) -> None:
        self.modules: dict[int, nn.Module] = {id(module): module for module in block.modules()}
        self.tensors: list[Tensor] = []
        #: The objects that are compared by identity, such as functions and configs.
        self.shared: list[Any] = []
        #: By attribute name. Blocks may differ in those that are not read, such as a layer's index.
        self.scalars: dict[str, list[Any]] = defaultdict(list)
        self.containers: list[Any] = []
        self._wrapper = wrapper
        self._first_names: dict[int, str] = {}
        self._lists: list[Any] = []
        self._keyed: list[dict[Any, Any]] = []
        self._seen: dict[int, int] = {}
        self._digests: dict[str, str] = {}
        self.structure = _digest(self._described(block, ""))
        self._contents, self._lengths = self._read(), self._measure()

    def __getitem__(self, names: str) -> str:
        """Return a digest of the structure, and of the scalars with these names. Dynamo guards it."""
        if names not in self._digests:
            self._digests[names] = _digest((self.structure, [self.scalars.get(name) for name in names.split()]))
        return self._digests[names]

    @property
    def parts(self) -> list[Any]:
        """Its modules, containers and tensors."""
        return self.containers + self.tensors

    def is_current(self) -> bool:
        """Whether nothing has changed. Each call of the model asks, so no Python runs for each element."""
        contents = self._read()
        is_as_long = (len(contents), self._measure()) == (len(self._contents), self._lengths)
        return is_as_long and all(map(operator.is_, contents, self._contents))

    def _measure(self) -> list[int]:
        return list(map(len, self._lists))

    def _read(self) -> list[Any]:
        return gc.get_referents(*self.containers) + list(itertools.chain.from_iterable(self._keyed))

    def _described(self, value: Any, name: str) -> Any:
        kind = type(value)
        if isinstance(value, _SCALARS):
            self.scalars[name].append(value)
            return None if name.isidentifier() else value  # a guard's words would not show that it was read
        if kind is tuple:
            return [self._described(item, name) for item in value]
        if kind is MethodType and type(value.__self__) is self._wrapper:
            return self._described(value.__self__, name)
        if kind is MethodType:
            return "method", self._described((value.__func__, value.__self__), name)
        if id(value) in self._seen:
            self.scalars[name].append(self.scalars[self._first_names[id(value)]])  # it may be read by either name
            return self._seen[id(value)]
        self._seen[id(value)], self._first_names[id(value)] = len(self._seen), name
        if isinstance(value, Tensor):
            self.tensors.append(value)
            own = ("_dynamo", "shard", "_averages") if isinstance(value, Wrapper) else "_dynamo"
            return "tensor", self._attributes(value, [key for key in vars(value) if not key.startswith(own)])
        if isinstance(value, nn.Module) and next(value.parameters(), None) is None:
            self.modules[id(value)] = value  # a helper that is kept in a plain container
        if id(value) in self.modules:
            self.containers.append(value)
            return self._itself(kind), self._attributes(value, list(vars(value)))
        if kind is self._wrapper:
            return "wrapper", self._described(value.inner, name)
        if kind is functools.partial:
            return "partial", self._described((value.func, value.args, value.keywords), name)
        if kind not in (list, set, dict, OrderedDict) or len(value) > _MOST_ITEMS:
            return self._itself(value)
        self.containers.append(value)
        if kind in (list, set):
            self._lists.append(value)
            return kind.__name__, [self._described(item, name) for item in value]
        self._keyed += [value] * bool(value)
        keys = [key if isinstance(key, _SCALARS) else self._described(key, name) for key in value]
        return kind.__name__, keys, [self._described(item, name) for item in value.values()]

    def _attributes(self, owner: Any, names: list[str]) -> Any:
        self.containers.append(attributes := vars(owner))
        return [(name, self._described(attributes[name], name)) for name in sorted(names)]

    def _itself(self, value: Any) -> str:
        self.shared.append(value)
        return f"at {id(value)}"


def _digest(description: Any) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()
