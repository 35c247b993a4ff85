"""The schedule of a rank's gathers over dp: each starts one segment before its weights are read.

`flat_shard` leaves each segment with its own steps, so that equal blocks have equal nodes: make a `Block`, start its
gather, wait for it, run, and release. This moves the first two up the graph. Backward takes the steps in reverse.
"""

from torch.fx import Graph, Node

from tpcompile.ops import flat
from tpcompile.passes.ir.graph import args_of


def prefetch(graph: Graph) -> Graph:
    blocks = graph.find_nodes(op="call_function", target=flat.Block)
    ranks = max((args_of(block)[0].axes.dp.size for block in blocks), default=1)
    # With expert parallelism a segment has a second block, of the rank's own experts, which follows the first's wait.
    steps = [(block, _user(block, flat.Block.prefetch), max(_user(block, flat.flat_gather).users)) for block in blocks]
    continues = [block.prev is waited for (block, *_), (*_, waited) in zip(steps[1:], steps, strict=False)]
    last_start = last_wait = making = starting = None
    for (block, start, waited), is_second in zip(steps, [False, *continues], strict=False):
        if not is_second:
            making, starting = last_start or start, last_wait and last_wait.next
        # One segment earlier for each collective that its gradients take. Each then has a backward to run beside.
        making.prepend(block)  # type: ignore[union-attr]
        if starting:
            starting.prepend(start)
        last_start = start if args_of(block)[0].axes.dp.size == ranks or not last_start else last_start
        last_wait = waited
    return graph


def _user(block: Node, target: object) -> Node:
    return next(user for user in block.users if user.target is target)
