"""Which nodes of a segment are in an activation checkpoint: those that `recompute` adds, less each one's tail.

Under a memory budget every block gets a full checkpoint, which is *optional*: a call may make it selective, or drop it.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from torch.fx import Node

from tpcompile.distributed import rng
from tpcompile.ops import flat, loss, recomputing
from tpcompile.ops.grouped import grouped_product
from tpcompile.ops.pairs import PARTIAL, REPLICATED
from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.facts import facts, input_of, is_mutated, is_tensor, layout_of, needs_grad, origin, val
from tpcompile.passes.ir.graph import aten, concrete, has_policy, local_of, operands, pair_of, touches_mutated
from tpcompile.passes.ir.setting import RecomputeMode
from tpcompile.passes.rules.table import Trait, has_trait, is_product
from tpcompile.passes.schedule.tiles import find_span, new_checkpoints

#: What a memory budget may choose for a block. "tiles" is "full", with a part of the block in tiles.
Mode = RecomputeMode | Literal["tiles"]
#: A larger buffer, such as a table, is not copied.
_SMALL_BUFFER = 2**16
#: The ops, apart from those on weights and experts, that send something over the data axes.
OVER_DATA = (loss.global_mean, loss.mean_of_rows, rng.agreed_on_mesh)


def add_checkpoints(segments: Iterable[tuple[list[Node], bool]], mode: str) -> None:
    """Put a checkpoint around each segment that is a block, or has several products. Each comes with whether it is one.

    What must run once stays outside, and so does all that is in a checkpoint of the model's own.
    """
    numbers, contexts = itertools.count(-1, -1), recomputing.selective if mode == "selective" else None
    copies: dict[Node, Node] = {}
    for nodes, is_block in list(segments):
        for repeats, members in itertools.groupby(nodes, _may_run_again):
            run = list(members)
            if repeats and any(map(needs_grad, run)) and sum(map(_is_product, run)) >= (1 if is_block else 2):
                number = next(numbers)
                for node in run:
                    facts(node).origin = replace(origin(node), checkpoint=number, contexts=contexts)
                    _read_copies_of_buffers(node, copies)


def make_optional(nodes: list[Node], is_block: bool, deals_experts: bool) -> None:
    """Leave a segment's checkpoints to the memory budget: those that were added, and the model's own around a block.

    The model's own stays if it has a policy, writes to a buffer, or has a collective over dp.
    """

    def must_stay(node: Node) -> bool:
        is_over_dp = node.target in OVER_DATA or (deals_experts and node.target is grouped_product)
        return has_policy(node) or is_over_dp or any(map(is_written_buffer, node.all_input_nodes))

    takes_own = is_block and not any(map(must_stay, nodes))
    # Peers with uneven shares have different graphs, and might tile different collectives.
    weights = (operands(each)[0] for node in nodes for each in node.all_input_nodes if each.target is local_of)
    is_even = all(cut is None or len(set(cut.widths)) == 1 for cut in (layout_of(each).cut for each in weights))
    for node in nodes:
        if is_in_added_checkpoint(node) or (takes_own and origin(node).checkpoint is not None):
            facts(node).origin = replace(origin(node), is_optional=True, may_tile=is_even)


def is_optional(node: Node) -> bool:
    return origin(node).checkpoint is not None and origin(node).is_optional


def settle(nodes: Iterable[Node], mode: Mode, is_on_host: bool = False) -> None:
    """Make the optional checkpoints among `nodes` what the mode says."""
    contexts, optional = recomputing.selective if mode == "selective" else None, list(filter(is_optional, nodes))
    for node in optional:
        at = replace(origin(node), contexts=contexts, is_optional=False, is_on_host=is_on_host)
        facts(node).origin = at if mode else replace(at, checkpoint=None)
    if mode == "tiles" and optional:
        numbers = new_checkpoints(optional[0].graph)
        for members in [list(run) for _, run in itertools.groupby(optional, lambda node: origin(node).checkpoint)]:
            if all(origin(node).may_tile for node in members) and (span := find_span(members)):
                _set_apart(members, span, next(numbers), next(numbers))


def _set_apart(members: list[Node], span: dict[Node, int | None], own: int, following: int) -> None:
    """Give a checkpoint's span, and what follows it, checkpoints of their own."""
    for node in itertools.dropwhile(lambda node: node not in span, members):
        tiled = None if node not in span else () if (dim := span[node]) is None else (dim,)
        facts(node).origin = replace(origin(node), checkpoint=own if node in span else following, tiled=tiled)
    trim_checkpoints(members)


def own_inputs(nodes: list[Node]) -> list[Node]:
    """Return the activations that an earlier segment makes for this one alone. Sending them away frees their memory."""
    inside = set(nodes)
    sources = {source: None for node in nodes for source in node.all_input_nodes if source not in inside}
    made = (each for each in sources if facts(each).segment is not None and is_tensor(each) and not is_mutated(each))
    return [each for each in made if all(user in inside or user.target is flat.Block.release for user in each.users)]


def is_written_buffer(node: Node) -> bool:
    return node.op == "placeholder" and is_mutated(node) and input_of(node).kind == "buffer"


def is_in_added_checkpoint(node: Node) -> bool:
    return (origin(node).checkpoint or 0) < 0


def _read_copies_of_buffers(node: Node, copies: dict[Node, Node]) -> None:
    """A scale or a statistic may be written between forward and backward, which must repeat what forward did."""
    for source in node.all_input_nodes:
        if source.op == "placeholder" and input_of(source).kind == "buffer" and is_tensor(source):
            if source not in copies and (concrete(val(source).numel()) or math.inf) <= _SMALL_BUFFER:
                with node.graph.inserting_before(next(each for each in node.graph.nodes if each.op != "placeholder")):
                    copies[source] = Emitter(node.graph).eager(val(source).clone(), aten.clone.default, source)
            node.replace_input_with(source, copies.get(source, source))


def _is_product(node: Node) -> bool:
    return node.target is rng.with_rank_rng or is_product(node)


def _may_run_again(node: Node) -> bool:
    is_plain = node.target is rng.with_rank_rng or not (facts(node).eager or node.target is loss.cross_entropy_rows)
    return is_plain and origin(node).checkpoint is None and not touches_mutated(node)


def saves_nothing(node: Node) -> bool:
    """Whether the node's backward needs nothing from forward."""
    pair = pair_of(node)
    moves = pair.takes in (REPLICATED, PARTIAL) if pair else has_trait(node.target, Trait.SAVES_NOTHING)
    return moves and not is_mutated(node)


def is_sum_over_ranks(node: Node) -> bool:
    return (pair := pair_of(node)) is not None and pair.takes is PARTIAL


def tail_of(nodes: list[Node]) -> list[Node]:
    """Return the nodes that end a block and save nothing: its last all-reduce and residual add."""
    return list(itertools.takewhile(saves_nothing, reversed(nodes)))[::-1]


def trim_checkpoints(nodes: list[Node]) -> None:
    """Take each checkpoint's tail out of it, because that need not run again."""
    for checkpoint, members in itertools.groupby(nodes, lambda node: origin(node).checkpoint):
        for node in tail_of(list(members)) if checkpoint is not None else ():
            facts(node).origin = replace(origin(node), checkpoint=None)
