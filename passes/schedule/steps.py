"""A rank's schedule: when each segment's weights are gathered and freed, and when its gradients are reduced.

`prefetch` puts the graph's nodes in the order of `forward`. Autograd runs them in reverse, which gives `backward`.
`diff` and `suggest` add up a rank's memory along the same steps.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from torch.fx import Graph, Node

from tpcompile.ops import flat

Segment = TypeVar("Segment")


class Action(enum.Enum):
    #: Make the segment's `flat.Block`.
    OPEN = enum.auto()
    #: Start copying offloaded pieces to the device. In forward, opening does that.
    START_FETCH = enum.auto()
    START_GATHER = enum.auto()
    WAIT_FOR_GATHER = enum.auto()
    RUN = enum.auto()
    FREE = enum.auto()
    START_REDUCE = enum.auto()
    #: Wait for the reduce-scatter over dp, and start the all-reduce over dp_replicate.
    WAIT_FOR_REDUCE = enum.auto()
    WAIT_FOR_REPLICAS = enum.auto()


class Step(NamedTuple):
    action: Action
    #: The segment's place in the graph.
    segment: int


def forward(segments: Sequence[Segment], has_weights: Callable[[Segment], object]) -> Iterator[Step]:
    """Give forward's steps. Each gather starts one segment ahead, so that it has work to run beside.

    A block is opened two segments ahead, so that in backward each of its two reductions has a segment to run beside.
    """
    weighted = [at for at, segment in enumerate(segments) if has_weights(segment)]
    yield from (Step(Action.OPEN, at) for at in weighted[:2])
    yield from (Step(Action.START_GATHER, at) for at in weighted[:1])
    for at in range(len(segments)):
        if at not in weighted:
            yield Step(Action.RUN, at)
            continue
        later = weighted[weighted.index(at) + 1 :]
        yield Step(Action.WAIT_FOR_GATHER, at)
        yield from (Step(Action.OPEN, each) for each in later[1:2])
        yield from (Step(Action.START_GATHER, each) for each in later[:1])
        yield from (Step(Action.RUN, at), Step(Action.FREE, at))


def backward(segments: Sequence[Segment], has_weights: Callable[[Segment], object]) -> Iterator[Step]:
    """Give backward's steps. Each is what autograd does on its way back through one step of forward."""
    weighted = [at for at, segment in enumerate(segments) if has_weights(segment)]
    yield from (Step(Action.START_FETCH, at) for at in weighted[-2:])
    yield from (Step(Action.START_GATHER, at) for at in weighted[-1:])
    for action, at in reversed(list(forward(segments, has_weights))):
        if action is Action.FREE:
            yield Step(Action.WAIT_FOR_GATHER, at)
            earlier = weighted[: weighted.index(at)]
            yield from (Step(Action.START_GATHER, each) for each in earlier[-1:])
            yield from (Step(Action.START_FETCH, each) for each in earlier[-2:-1])
        elif action is Action.WAIT_FOR_GATHER:
            yield from (Step(Action.FREE, at), Step(Action.START_REDUCE, at))
        else:
            yield Step(_REVERSED[action], at)


_REVERSED = {
    Action.RUN: Action.RUN,
    Action.START_GATHER: Action.WAIT_FOR_REDUCE,
    Action.OPEN: Action.WAIT_FOR_REPLICAS,
}


def prefetch(graph: Graph) -> Graph:
    """Move the opening of blocks and the start of their gathers up the graph, to their places in the schedule.

    `flat_shard` leaves them with their own segments, so that equal blocks have equal nodes.
    """
    segments: list[list[Node]] = []
    for block in graph.find_nodes(op="call_function", target=flat.Block):
        # With expert parallelism a segment has a second block, of the rank's own experts, right after the first.
        if segments and block.prev is _last_weight(segments[-1][-1]):
            segments[-1].append(block)
        else:
            segments.append([block])
    place = segments[0][0].next.next if segments else None
    for action, at in forward(segments, bool):
        assert place is not None
        if action is Action.WAIT_FOR_GATHER:
            place = _last_weight(segments[at][-1]).next
        elif action in (Action.OPEN, Action.START_GATHER):
            for block in segments[at]:
                place.prepend(block if action is Action.OPEN else _user(block, flat.Block.prefetch))
    return graph


def _last_weight(block: Node) -> Node:
    return max(_user(block, flat.flat_gather).users)


def _user(block: Node, target: object) -> Node:
    return next(user for user in block.users if user.target is target)
