"""A weight's gradient that is wanted in fp32 is written so by its product, and not cast in a pass of its own."""

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten


def widen_products(graph: Graph) -> None:
    """Fold each cast of a joint graph's result into the product that makes it."""
    for cast in graph.output_node().all_input_nodes:
        if cast.target is not torch.ops.prims.convert_element_type.default or cast.args[1] != torch.float32:
            continue
        chain: list[Node] = [cast.all_input_nodes[0]]
        while chain[-1].target is aten.permute.default:
            chain += chain[-1].all_input_nodes
        product, value = chain[-1], chain[-1].meta["val"]
        is_gradient = product.target is aten.mm.default and product.meta.get("partitioner_tag") == "is_backward"
        if is_gradient and value.itemsize == 2 and all(len(node.users) == 1 for node in chain):
            product.target, product.args = aten.mm.dtype, (*product.args, torch.float32)
            for node in chain:
                node.meta["val"] = node.meta["val"].float()
                node.meta.pop("tensor_meta", None)
            cast.replace_all_uses_with(chain[0])
            graph.erase_node(cast)
