"""Sum the gradients of a segment's replicated weights, such as adapter factors and q/k norms, in one collective."""

from torch.fx import Graph

from tpcompile.distributed import name_of, named
from tpcompile.ops import pairs
from tpcompile.passes.ir import Emitter, Setting, remove_dead
from tpcompile.passes.ir.facts import facts
from tpcompile.passes.ir.graph import arg, is_pair, is_weight, operands
from tpcompile.passes.schedule.segments import by_segment


def bucket_copies(graph: Graph, setting: Setting) -> Graph:
    axis = setting.axes.tp
    copies = {node for node in graph.nodes if is_pair(node, pairs.copy, axis) and is_weight(operands(node)[0])}
    for segment in by_segment(graph):
        used = list({source: None for node in segment for source in node.all_input_nodes if source in copies})
        if not used:
            continue
        # Each rank has the same copies, but may first use them in another order.
        used.sort(key=lambda copy: operands(copy)[0])
        emit = Emitter(graph, segment[0])
        with graph.inserting_before(segment[0]):
            cuts = name_of(tuple(named(arg(copy, "cut")) for copy in used))
            bucket = emit(pairs.copy_bucket, [copy.args[0] for copy in used], cuts, name_of(axis))
            for copy, item in zip(used, emit.items(bucket), strict=True):
                copy.replace_all_uses_with(item, lambda user: facts(user).segment == facts(bucket).segment)  # noqa: B023
    return remove_dead(graph)
