"""Finding the `torch.Generator`s that a model holds, which peers must keep in one state."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

#: How far into containers and plain objects an attribute is searched, and how many items one of those may have.
_DEPTH, _MOST_ITEMS = 2, 256


def _within(value: Any, depth: int = _DEPTH) -> Iterator[torch.Generator]:
    if isinstance(value, torch.Generator):
        yield value
    elif depth and not isinstance(value, nn.Module | Tensor | type):
        items = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        if len(items) <= _MOST_ITEMS:
            for item in items.values() if isinstance(items, Mapping) else items:
                yield from _within(item, depth - 1)


def holders(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return each module and attribute that holds a generator."""
    attributes = ((module, *item) for module in model.modules() for item in vars(module).items())
    return [(module, name) for module, name, value in attributes if value is not None and any(_within(value))]


def held_by(attributes: list[tuple[nn.Module, str]]) -> list[torch.Generator]:
    return list(dict.fromkeys(each for module, name in attributes for each in _within(vars(module).get(name))))
