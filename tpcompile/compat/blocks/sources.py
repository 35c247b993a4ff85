"""Dynamo's sources, which say how a frame reaches an object, moved from one block to another."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import guards
from torch._dynamo.source import LocalSource
from torch._guards import Source

#: The block that is being checked, and the first block of its kind.
BLOCK, FIRST = LocalSource("block"), LocalSource("first")


def with_bases(source: Any) -> Iterator[Any]:
    while isinstance(source, Source):
        yield source
        source = getattr(source, "base", None)


def is_under(source: Any, root: Any) -> bool:
    """Whether `source` leads through `root`. Sources that only label their base share its name."""
    return any(each.name == root.name for each in with_bases(source))


def rebased(source: Any, old: Any, new: Any) -> Any:
    """Return the source that leads from `new` as this one leads from `old`."""
    if source.name == old.name:
        return new
    inner = {name: each for name in ("base", "index") if isinstance(each := getattr(source, name, None), Source)}
    return dataclasses.replace(source, **{name: rebased(each, old, new) for name, each in inner.items()})


def reader(sources: list[Any]) -> Callable[[Any], list[Any]]:
    """Return a function from a block to the objects at these sources, which lead from `BLOCK`."""
    read = eval(f"lambda L: [{', '.join(each.name for each in sources)}]", dict(guards._get_closure_vars()))
    return lambda block: read({BLOCK.local_name: block})
