"""Split the graph into *segments*: the model's blocks, and what lies between them.

A segment's weights are gathered together, its small gradients are summed together, and it is compiled by itself.
Nothing here depends on sizes, so dp ranks with different batches find the same segments.
"""

import itertools
from collections.abc import Hashable, Iterator

from torch.fx import Graph, Node

from tpcompile.ops import head_loss, head_scores, loss
from tpcompile.ops.pairs import scatter_tokens
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.blocks import block_of, find_blocks
from tpcompile.passes.ir.facts import facts, input_of, needs_grad, origin
from tpcompile.passes.ir.graph import is_weight, local_of, written
from tpcompile.passes.ir.resizing import symbols_of
from tpcompile.passes.schedule.checkpoints import (
    add_checkpoints,
    is_optional,
    is_sum_over_ranks,
    make_optional,
    tail_of,
    trim_checkpoints,
)
from tpcompile.tensors.split import unwrap

_LOSSES = (loss.global_mean, loss.mean_of_rows, loss.cross_entropy_rows, head_loss.head_loss, head_scores.head_scores)


def segments(graph: Graph, setting: Setting) -> Graph:
    """Give each node its segment's number."""
    nodes = [node for node in graph.nodes if node.op == "call_function" and node.target is not local_of]
    blocks, audiences = find_blocks(nodes), _audiences(graph)
    main = _main_result(graph, audiences)
    keys: list[Hashable] = []
    for node in nodes:
        block = block_of(node, blocks)
        if origin(node).checkpoint is not None:
            keys.append(origin(node).checkpoint)
        elif block is not None and (blocks[block] or _reads_weight(node)):
            keys.append(block)
        elif keys and isinstance(keys[-1], tuple) and not blocks[keys[-1]] and not _reads_weight(node):
            keys.append(keys[-1])  # an activation goes with the layer before it
        else:
            keys.append(audiences[node] or (keys[-1] if keys and isinstance(keys[-1], frozenset) else frozenset()))
    joined = _inside_writes(nodes)
    number, has_weight, was_aside = 0, False, False
    for index, node in enumerate(nodes):
        starts_glue = index and keys[index - 1] == frozenset() and isinstance(keys[index], frozenset) and not has_weight
        # Even inside a block, weights that the main result does not depend on go apart.
        aside = any(not served & main for served in audiences[node]) if needs_grad(node) else was_aside
        starts = (keys[index] != keys[index - 1] and not starts_glue) or aside != was_aside
        if index and starts and index not in joined:
            number, has_weight = number + 1, False
        was_aside = aside
        has_weight |= _reads_weight(node)
        facts(node).segment = number
    if mode := "full" if setting.memory_budget else setting.recompute:
        found = [(each, any(blocks.get(block_of(node, blocks) or ()) for node in each)) for each in by_segment(graph)]
        add_checkpoints(found, mode)
        for members, is_block in found if setting.memory_budget and symbols_of(graph) is not None else ():
            make_optional(members, is_block, setting.deals_experts)
    if setting.sequence_parallel:
        _pass_on_last_sums(list(by_segment(graph)))
    trim_checkpoints(nodes)
    return graph


def _pass_on_last_sums(members: list[list[Node]]) -> None:
    """Give a segment's last reduce-scatter to the next segment, unless either is a checkpoint.

    Its backward is an all-gather. All of this segment's backward would wait for that, where the next segment has weight
    gradients to compute meanwhile.
    """
    for own, following in itertools.pairwise(members):
        tail = list(itertools.dropwhile(lambda node: not is_sum_over_ranks(node), tail_of(own)))
        if not tail or tail[0].target is not scatter_tokens or any(facts(node).eager for node in tail):
            continue
        is_plain = all(origin(node).checkpoint is None for node in (tail[0], following[0]))
        readers = {user for node in tail for user in node.users}
        if is_plain and readers <= {*tail, *following} and not any(map(_reads_weight, tail)):
            for node in tail:
                facts(node).segment = facts(following[0]).segment


def by_segment(graph: Graph) -> Iterator[list[Node]]:
    numbered = [node for node in graph.nodes if facts(node).segment is not None]
    return (list(nodes) for _, nodes in itertools.groupby(numbered, lambda node: facts(node).segment))


def optional_segments(graph: Graph) -> list[list[Node]]:
    return [nodes for nodes in by_segment(graph) if any(map(is_optional, nodes))]


def _reads_weight(node: Node) -> bool:
    return any(map(is_weight, node.all_input_nodes))


def served_results(graph: Graph) -> dict[Node, int]:
    """Return for each value a bit for each result whose gradient reaches it."""
    results = {node: 1 << index for index, node in enumerate(graph.output_node().all_input_nodes)}
    reaches: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        reaches[node] = results.get(node, 0)
        for user in filter(needs_grad, node.users):
            reaches[node] |= reaches[user]
    return reaches


def _audiences(graph: Graph) -> dict[Node, frozenset[int]]:
    """Return for each value the sets of results that the weights upstream of it serve.

    A compiled region gives zeros to a weight that only an unused result depends on, where dense gives `None`. So
    weights that serve different results, like two heads on one trunk, must not share a region.
    """
    reaches = served_results(graph)
    for weight in graph.find_nodes(op="call_function", target=local_of):  # deferred logits read the weight itself
        reaches[weight] |= reaches[weight.args[0]]
    audiences: dict[Node, frozenset[int]] = {}
    for node in graph.nodes:
        upstream = [audiences[source] for source in node.all_input_nodes] if needs_grad(node) else []
        is_raw = node.op == "placeholder" and input_of(node).sharded
        own = [reaches[node]] if is_weight(node) and needs_grad(node) and not is_raw else []
        audiences[node] = frozenset(own).union(*upstream)
    return audiences


def _main_result(graph: Graph, audiences: dict[Node, frozenset[int]]) -> int:
    """Return the bit of the result that backward likely starts from: a cross-entropy, or the one of most weights."""
    reaches = served_results(graph)
    of_losses = [reaches[node] for node in graph.nodes if node.target in _LOSSES]
    of_weights = [each for node in graph.nodes if is_weight(node) for each in audiences[node]]
    bits = [1 << index for index, node in enumerate(graph.output_node().all_input_nodes) if needs_grad(node)]

    def likelihood(bit: int) -> tuple[bool, int]:
        return any(each & bit for each in of_losses), sum(bool(each & bit) for each in of_weights)

    return max(bits, key=likelihood, default=-1)


def _inside_writes(nodes: list[Node]) -> set[int]:
    """Return the places where a segment's border would part an alias from a write to its memory."""
    first: dict[int, int] = {}
    inside: set[int] = set()
    for index, node in enumerate(nodes):
        if (memory := facts(node).mutated) is not None and node.target is not unwrap:  # that stands for an input
            start = first.setdefault(memory, index)
            if written(node):
                inside.update(range(start + 1, index + 1))
    return inside
