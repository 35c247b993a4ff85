"""On the CPU, have a decoding step all-gather the terms of each sum over tp, and add them up on every rank.

Its values are so small that only the number of messages counts, and gloo's all-reduce sends twice as many.
"""

from torch.fx import Graph

from tpcompile.ops import pairs
from tpcompile.passes.ir import Setting


def small_sums(graph: Graph, setting: Setting) -> Graph:
    if setting.is_decoding and setting.device.type == "cpu":
        for node in graph.find_nodes(op="call_function", target=pairs.reduce):
            node.target = pairs.reduce_gathered
    return graph
