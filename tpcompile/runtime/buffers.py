"""Buffers that forward changes, such as BatchNorm's statistics, behave as under DDP.

Each data rank updates them from its own batch, and all take the first one's before the next call.
"""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import OpOverload
from tpcompile.compat.modules import is_persistent
from tpcompile.distributed import Axes, collectives
from tpcompile.passes.ir.facts import input_of, is_mutated
from tpcompile.passes.ir.graph import arg


def changed_in(graph: Graph) -> list[Node]:
    def is_statistic(node: Node) -> bool:  # also in evaluation, which reads what training wrote
        users = (user for user in node.users if isinstance(user.target, OpOverload))
        return any(node in (arg(user, "running_mean"), arg(user, "running_var")) for user in users)

    held = (node for node in graph.find_nodes(op="placeholder") if input_of(node).kind == "buffer")
    return [node for node in held if is_mutated(node) or input_of(node).replaced or is_statistic(node)]


def kept_in_step(model: nn.Module, changed: set[str] | None) -> list[Tensor]:
    """Return the changed buffers but for non-persistent ones. Those are caches, which may follow a rank's length."""
    if changed is not None and not changed:
        return []
    return [
        buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(path, recurse=False)
        if is_persistent(module, name.rpartition(".")[2]) and (changed is None or name in changed)
    ]


def take_first_ranks(buffers: Iterable[Tensor], axes: Axes) -> None:
    """Give every data rank the first one's values, with one broadcast for each dtype and data axis."""
    stored = [buffer.data for buffer in buffers]  # an earlier forward may have saved a buffer, and must see no write
    firsts = collectives.in_buckets(stored, lambda flat: collectives.broadcast(flat, *axes.data)) if axes.data else ()
    for buffer, first in zip(stored, firsts, strict=False):
        buffer.copy_(first)
