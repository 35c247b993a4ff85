"""Handing a region to Inductor, with the passes that it is to run."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from tpcompile.compat import inductor
from tpcompile.passes.joint.anchors import AnchorCollectives, Recompute
from tpcompile.passes.joint.overlap import beside_products

_OVERLAP = {"reorder_for_compute_comm_overlap": True, "reorder_for_compute_comm_overlap_passes": [beside_products]}


def compile_region(
    module: GraphModule, inputs: list[Any], recompute: Recompute | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile one region with Inductor's `options`. With `recompute`, it saves less for backward."""
    options = options or {}
    if recompute or any(getattr(node.target, "namespace", None) == "tpcompile" for node in module.graph.nodes):
        options = _OVERLAP | options
    anchor = AnchorCollectives(inductor.users_joint_pass(options), recompute, inductor.source_digest())
    partitioning = recompute.partitioning if recompute else {}
    return inductor.compile_graph(module, inputs, options | {"joint_custom_post_pass": anchor}, partitioning)
