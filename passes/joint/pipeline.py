"""Handing a region to Inductor, with the passes that it is to run."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule

from tpcompile.compat import inductor
from tpcompile.compat.dispatch import SCALED_ADDMM, SCALED_ADDMM_
from tpcompile.ops.products import add_product
from tpcompile.passes.joint import thin_products
from tpcompile.passes.joint.anchors import Recompute, anchor_collectives, choose_what_is_saved
from tpcompile.passes.joint.nodes import aten, products, value
from tpcompile.passes.joint.overlap import beside_products
from tpcompile.passes.joint.sums import accumulate_products
from tpcompile.passes.joint.unsorting import read_sorted_rows
from tpcompile.passes.joint.wide_products import widen_products

_OVERLAP = {"reorder_for_compute_comm_overlap": True, "reorder_for_compute_comm_overlap_passes": [beside_products]}
#: Only CUDA has a product of bf16 operands with a result in fp32, and only there is bf16 always the faster.
ON_A_GPU = (widen_products, thin_products.write_in_bf16, thin_products.read_in_bf16)
EVERYWHERE = (accumulate_products, thin_products.move_scales, read_sorted_rows)


def compile_region(
    module: GraphModule, inputs: list[Any], recompute: Recompute | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile one region with Inductor's `options`. With `recompute`, it saves less for backward."""
    options = options or {}
    if recompute or any(getattr(node.target, "namespace", None) == "tpcompile" for node in module.graph.nodes):
        options = _OVERLAP | options
    inductor.run_in_place(add_product, aten.addmm_.default)
    if SCALED_ADDMM is not None:
        inductor.run_in_place(SCALED_ADDMM, SCALED_ADDMM_)
    passes = JointPasses(inductor.users_joint_pass(options), recompute, inductor.source_digest())
    partitioning = recompute.partitioning if recompute else {}
    return inductor.compile_graph(module, inputs, options | {"joint_custom_post_pass": passes}, partitioning)


class JointPasses(inductor.CustomGraphPass):
    """Inductor has one place for a last joint pass. `earlier` is what the user had put there."""

    def __init__(
        self, earlier: Callable[[Graph], None] | list[Any] | None, recompute: Recompute | None, digest: str
    ) -> None:
        """`digest` is of our source. A backward that is compiled later has only this pass in its cache's key."""
        self.earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []
        self.recompute, self.digest = recompute, digest

    def __call__(self, graph: Graph) -> None:
        is_on_gpu = all(value(node).is_cuda for node in products(graph))
        for each in (*self.earlier, thin_products.drop_round_trips, *(ON_A_GPU if is_on_gpu else ()), *EVERYWHERE):
            each(graph)
        choose_what_is_saved(graph, self.recompute)
        anchor_collectives(graph, self.recompute)

    def uuid(self) -> str | None:
        """Return the cache's key for this pass, or `None`, which turns the cache off, if the user's passes run too."""
        return None if self.earlier else f"tpcompile {self.digest} {self.recompute}"
