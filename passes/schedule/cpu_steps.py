"""A decoding step on the CPU has few rows, for which the usual collectives and products are not the fastest."""

import torch
from torch.fx import Graph

from tpcompile.compat.dispatch import onednn_linear
from tpcompile.ops import pairs
from tpcompile.ops.products import linear_by_onednn
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import shape, val
from tpcompile.passes.ir.graph import arg, aten, concrete


def small_sums(graph: Graph, setting: Setting) -> Graph:
    """All-gather the terms of each sum over tp, and add them up. gloo's all-reduce sends twice as many messages."""
    if setting.is_decoding and setting.device.type == "cpu":
        for node in graph.find_nodes(op="call_function", target=pairs.reduce):
            node.target = pairs.reduce_gathered
    return graph


def small_products(graph: Graph, setting: Setting) -> Graph:
    """Multiply in fp32 with oneDNN, as torch does in bf16. On AMD's cores MKL takes half as long again."""
    if setting.is_decoding and setting.device.type == "cpu" and onednn_linear and torch.backends.mkldnn.enabled:
        for node in graph.find_nodes(op="call_function", target=aten.linear.default):
            source, weight, bias = (arg(node, name) for name in ("input", "weight", "bias"))
            is_matrix = len(shape(weight)) == 2 and all(map(concrete, shape(weight))) and val(weight).is_contiguous()
            is_plain = len(shape(source)) > 1 and (bias is None or shape(bias) == shape(weight)[:1])
            if val(node).dtype == torch.float32 and is_matrix and is_plain:
                node.target, node.args, node.kwargs = linear_by_onednn, (source, weight, bias), {}
    return graph
