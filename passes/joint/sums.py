"""Products that are added up share one result, to which each adds its term.

That holds for a linear with its adapter, and for the gradient of an input that several linears read. A large product
takes no longer for reading the result too, so the additions and the terms' own memory are saved.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn.functional import ScalingType

from tpcompile.compat.dispatch import SCALED_ADDMM, SCALED_MM, is_surely_contiguous
from tpcompile.ops.products import add_product
from tpcompile.passes.joint.nodes import CAST, PRODUCTS, RESHAPES, Before, aten, factor, has_shape, is_thin, value


class _Term(NamedTuple):
    node: Node
    scale: float
    #: For a product, the view that gives it the sum's shape.
    view: Node | None = None
    is_product: bool = False


def accumulate_products(graph: Graph) -> None:
    for root in reversed(list(graph.nodes)):
        if root.users and root.target in (aten.add.Tensor, CAST) and _is_plain(value(root)):
            terms = list(_terms(root, root, 1.0))
            if len(chain := _chain(terms)) > 1:
                _rewrite(root, chain, [term for term in terms if term not in chain])


def _is_plain(total: Any) -> bool:
    return isinstance(total, Tensor) and total.is_floating_point() and total.ndim > 1 and is_surely_contiguous(total)


def _terms(root: Node, node: Node, scale: float) -> Iterator[_Term]:
    """Give the terms of `node`, as far as nothing but the sum at `root` reads them."""
    dtype, sources = value(root).dtype, node.all_input_nodes
    # A sum that is rounded to 16 bits may have been made in fp32.
    dtypes = (dtype, torch.float32) if dtype.itemsize == 2 else (dtype,)
    is_private = node is root or [user.args.count(node) for user in node.users] == [1]
    is_beside = node.meta.get("partitioner_tag") == root.meta.get("partitioner_tag")
    if not (is_private and is_beside and value(node).dtype in dtypes):
        yield _Term(node, scale)
    elif node.target in PRODUCTS:
        yield _Term(node, scale, is_product=value(node).dtype == dtype)
    elif (
        node.target is aten.add.Tensor
        and len(sources) == 2
        and not node.kwargs
        and all(has_shape(each, value(node).shape) for each in sources)
    ):
        yield from (term for source in sources for term in _terms(root, source, scale))
    elif (node.target is CAST or factor(node)) and value(sources[0]).dtype in dtypes:
        yield from _terms(root, sources[0], scale * (factor(node) or 1))
    elif node.target in RESHAPES and len(inner := list(_terms(root, sources[0], scale))) == 1 and inner[0].is_product:
        yield _Term(inner[0].node, inner[0].scale, node, is_product=True)
    else:
        yield _Term(node, scale)


def _chain(terms: list[_Term]) -> list[_Term]:
    """Return the products that can share a result. A thin one starts, which spares it reading the result."""
    plain = [term for term in terms if term.is_product and _can_add(term.node)]
    plain = [term for term in plain if has_shape(term.node, value(plain[0].node).shape)]
    # One with a bias or a 4-bit weight, for example, cannot add to another's result.
    first = [term for term in terms if term.is_product and not _can_add(term.node)][:1]
    return first + sorted(plain, key=lambda term: not is_thin(value(term.node.args[0]).shape[1]))


def _can_add(product: Node) -> bool:
    return product.target is aten.mm.default or (product.target is SCALED_MM and _adds_in_float8(value(product).device))


def _adds_in_float8(device: torch.device) -> bool:
    return SCALED_ADDMM is not None and device.type == "cuda"


def _added(add: Before, total: Node, product: Node, **factors: float) -> Node:
    if product.target is aten.mm.default:
        return add(add_product, total, *product.args, **factors)
    left, right, *scales = product.args[:4]
    by_tensor = (each for scale in scales for each in ([scale], [ScalingType.TensorWise.value], []))
    return add(SCALED_ADDMM, total, left, right, *by_tensor, use_fast_accum=product.args[7:] == (True,), **factors)


def _rewrite(root: Node, chain: list[_Term], others: list[_Term]) -> None:
    add, (total, beta, *_), last = Before(root), chain[0], chain[-1]
    if not has_shape(total, value(last.node).shape):
        total = add(aten.reshape.default, total, add.sizes_of_product(last.node))
    for term in chain[1:]:
        total, beta = _added(add, total, term.node, beta=beta, alpha=term.scale), 1.0
    if last.view:
        total = add(aten.view.default, total, last.view.args[1])
    for term in others:
        node = add(aten.view.default, term.node, term.view.args[1]) if term.view else term.node
        total = add(aten.add.Tensor, total, add.scaled(node, term.scale))
    add.replace_by(add.cast(total, value(root).dtype))
