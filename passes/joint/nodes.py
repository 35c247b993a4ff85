"""Reading and adding the nodes of AOTAutograd's joint graph, in which a linear is `mm` between views."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from tpcompile.compat.dispatch import SCALED_MM
from tpcompile.ops.float8_blocks import block_product
from tpcompile.ops.quantized import quantized_product

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
#: Matrix products that give a new tensor.
PRODUCTS = (aten.mm.default, aten.addmm.default, SCALED_MM, block_product, quantized_product)
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
#: A product with a side of at most this many elements takes the time of its bytes, and not of its arithmetic.
_THIN = 128


def value(node: Any) -> Any:
    return node.meta["val"]


def arguments(node: Node) -> Any:
    return node.args


def is_thin(size: Any) -> bool:
    return isinstance(size, int) and 0 < size <= _THIN


def has_shape(node: Node, shape: Any) -> bool:
    """Whether that is so in every call. It adds no guard."""
    return isinstance(value(node), torch.Tensor) and statically_known_true(
        sym_eq(tuple(value(node).shape), tuple(shape))
    )


def products(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=aten.mm.default)


def factor(node: Node) -> float | None:
    """Return the constant by which the node multiplies its first operand. Zero and infinity cannot be moved."""
    number = node.args[1] if node.target in (aten.mul.Tensor, aten.mul.Scalar) else None
    return float(number) if isinstance(number, int | float) and number and math.isfinite(number) else None


class Before:
    """Adds nodes before a given one. They belong to forward or backward as that one does."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        graph, meta = self.node.graph, self.node.meta
        with graph.inserting_before(self.node):
            added = graph.call_function(op, args, kwargs)
        added.meta = {key: each for key, each in meta.items() if key not in ("tensor_meta", "eager_input_vals")}
        with value(self.node).fake_mode:
            added.meta["val"] = op(*map_arg(args, value), **kwargs)
        return added

    def size(self, node: Node, dim: int) -> Any:
        size = value(node).shape[dim]
        return size if isinstance(size, int) else self(aten.sym_size.int, node, dim)

    def sizes_of_product(self, product: Node) -> list[Any]:
        return [self.size(operand, dim) for dim, operand in enumerate(arguments(product)[:2])]

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self(CAST, node, dtype)

    def scaled(self, node: Node, scale: float) -> Node:
        return node if scale == 1 else self(aten.mul.Tensor, node, scale)

    def replace_by(self, new: Node) -> None:
        """Have the given node's readers read `new`, and erase all that only it has needed."""
        self.node.replace_all_uses_with(new)
        _erase(self.node)


def _erase(node: Node) -> None:
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in [each for each in sources if each.op == "call_function" and not each.users]:
        _erase(source)
