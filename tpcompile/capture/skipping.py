"""Planning on a short model: of many equal blocks the trace runs three, and the others are split as one of those is."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from tpcompile.compat.dispatch import tree_leaves
from tpcompile.compat.modules import repeated_blocks


class Skipping:
    """The first two blocks of a group run, and so does the last, in which a rising rate of dropout is not zero.

    A block that has buffers always runs, because the trace must find those that it changes.
    """

    def __init__(self, model: nn.Module) -> None:
        self.groups = [group for blocks in repeated_blocks(model) for group in _by_settings(blocks)]
        #: For each weight of a block that was skipped, the name of the one that stands for it.
        self.like: dict[str, str] = {}
        self._unread: list[Tensor] = []

    def install(self) -> list[Tensor]:
        """Replace the blocks' `forward` until the snapshot is restored. The list gets the skipped blocks' inputs."""
        self._unread = []
        for group in self.groups:
            latest: dict[str, tuple[str, Any]] = {}
            for at, (path, block) in enumerate(group.items()):
                may_skip = 2 <= at < len(group) - 1 and next(block.buffers(), None) is None
                block.forward = functools.partial(self._call, block.forward, block, path, may_skip, latest)
        return self._unread

    def _call(
        self, forward: Any, block: nn.Module, path: str, may_skip: bool, latest: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        key = str([(each.shape, each.dtype) for each in tensors])
        if not (may_skip and key in latest):
            latest[key] = path, forward(*args, **kwargs)
        else:
            self.like |= {f"{path}.{name}": f"{latest[key][0]}.{name}" for name, _ in block.named_parameters()}
            self._unread += tensors
        return latest[key][1]


def _by_settings(blocks: dict[str, nn.Module]) -> Iterator[dict[str, nn.Module]]:
    """Group the blocks by their modules' scalar attributes, but for one that differs in all, such as an index."""
    settings = {path: dict(_scalars(block)) for path, block in blocks.items()}
    names = {name for each in settings.values() for name in each}
    compared = sorted(name for name in names if len({each.get(name) for each in settings.values()}) < len(blocks))
    groups: dict[Any, dict[str, nn.Module]] = defaultdict(dict)
    for path, block in blocks.items():
        groups[tuple(map(settings[path].get, compared))][path] = block
    yield from groups.values()


def _scalars(block: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in block.named_modules():
        yield path, type(module)
        yield from (
            (f"{path}/{name}", each) for name, each in vars(module).items() if isinstance(each, int | float | str)
        )
