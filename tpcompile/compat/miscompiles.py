"""Ways around the cases in which AOTAutograd or Inductor gives wrong numbers with no error."""

import functools
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true


def keep_strides_of_lone_cats(module: GraphModule) -> None:
    """Follow a `cat` of one tensor with a contiguous copy. Inductor gives it that tensor's strides, unlike torch."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        filled = [part for part in node.args[0] if not statically_known_true(part.meta["val"].numel() == 0)]
        if len(filled) == 1 and node.meta["val"].is_contiguous():
            with module.graph.inserting_after(node):
                copy = module.graph.call_function(torch.clone, (node,), {"memory_format": torch.contiguous_format})
            copy.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(copy, lambda user: user is not copy)  # noqa: B023
    module.recompile()


@functools.cache
def mend_inductor() -> None:
    """Patch Inductor for good, because a backward is compiled at its first run."""
    _split_only_loops_that_divide()
    _tile_two_loops_only_where_safe()
    _reduce_bytes_one_by_one()
    if torch.__version__ < "2.14":
        _keep_waits_when_fusing()
        _share_no_row_buffer_between_rows()
        _keep_expm1()
        _pad_values_of_the_same_kernel()


def _keep_waits_when_fusing() -> None:
    """Fusing loops of different ranges forgets that one reads what an all-reduce writes in place."""
    from torch._inductor.scheduler import SchedulerNode

    forgetting = SchedulerNode.recompute_size_and_body

    def recompute(node: Any, *args: Any, **kwargs: Any) -> None:
        forgetting(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    SchedulerNode.recompute_size_and_body = recompute  # type: ignore[method-assign, assignment]


def _split_only_loops_that_divide() -> None:
    """Inductor splits a loop that reads `x[i // n]` into rows of `n`, and drops what is left over.

    A rank's share of a flattened dimension often ends within a row.
    """
    from torch._inductor.codegen.cpp import CppScheduling
    from torch._inductor.virtualized import V
    from torch.utils._sympy.functions import FloorDiv

    dropping = CppScheduling.try_loop_split

    def split(scheduling: Any, nodes: list[Any]) -> Any:
        bodies = [node.node.get_default_sizes_body()[1] for node in nodes if not node.group[1][1]]
        indices = [index for body in bodies for index in body.indexing_exprs.values() if hasattr(index, "find")]
        divisions = {each.args for index in indices for each in index.find(FloorDiv)}
        sizes = [(body.var_ranges[i], n) for i, n in divisions for body in bodies if i in body.var_ranges]
        divides = all(V.graph.sizevars.statically_known_multiple_of(*each) for each in sizes)
        return dropping(scheduling, nodes) if divides else nodes

    CppScheduling.try_loop_split = split  # type: ignore[method-assign, assignment]


def _tile_two_loops_only_where_safe() -> None:
    """Two kernels that Inductor tiles along two loops write past their rows. Tile their innermost loop alone.

    A reduction with a loop between the two stores a whole vector for its last, partial tile. Before torch 2.14, a
    scatter on several threads adds the row within its tile twice.
    """
    from torch._inductor.codegen.cpp import TilingSelect
    from torch._inductor.dependencies import extract_read_writes

    usual = TilingSelect._select_tiling_indices

    def scatters(body: Any, sizes: Any) -> bool:
        return any(getattr(write, "mode", None) == "atomic_add" for write in extract_read_writes(body, *sizes).writes)

    def select(tiling: Any, bodies: list[Any], sizes: list[Any], width: int) -> Any:
        loops = usual(tiling, bodies, sizes, width)
        if len(loops) < 2:
            return loops
        apart = any(reduced and loops[0] + 1 < len(kept) for kept, reduced in sizes)
        return loops[1:] if apart or any(map(scatters, bodies, sizes)) else loops

    TilingSelect._select_tiling_indices = select  # type: ignore[method-assign]


def _reduce_bytes_one_by_one() -> None:
    """A vector of 8-bit integers is loaded only in part, and its other lanes count as zeros in a minimum or maximum."""
    from torch._inductor.codegen import cpp

    usual = cpp._get_dtype_from_loopbodies

    def dtypes(bodies: list[Any]) -> Any:
        """A loop that has a complex dtype gets no vectors."""
        reductions = (node.args[2:4] for body in bodies for node in body.get_nodes() if node.target == "reduction")
        has_bytes = any(dtype in (torch.int8, torch.uint8) and kind != "sum" for dtype, kind in reductions)
        return usual(bodies) | {torch.complex64} if has_bytes else usual(bodies)

    cpp._get_dtype_from_loopbodies = dtypes


def _share_no_row_buffer_between_rows() -> None:
    """Fused loops pass values on in a buffer of one row, even if they take several rows at once."""
    from torch._inductor.codegen.cpp import OuterLoopFusedSchedulerNode
    from torch._inductor.virtualized import V

    alike = OuterLoopFusedSchedulerNode.check_outer_fusion_loop_level_attr

    def may_fuse(node: Any, kernels: list[Any], depth: int) -> bool:
        by_single_rows = all(loop.steps == 1 for loop in kernels[0].loop_nest.loops[:depth])
        return (by_single_rows or not V.local_buffer_context.local_buffers) and alike(node, kernels, depth)

    OuterLoopFusedSchedulerNode.check_outer_fusion_loop_level_attr = may_fuse  # type: ignore[method-assign]


def _keep_expm1() -> None:
    """Inductor writes it as `exp(x) - 1`, which loses every digit of a small `x`."""
    from torch._inductor.codegen.cpp import CppVecOverrides

    CppVecOverrides.expm1 = staticmethod(lambda x: f"{x}.expm1()")  # type: ignore[method-assign]


def _pad_values_of_the_same_kernel() -> None:
    """On a GPU, padding is left to a masked load. A value that the kernel itself made is never loaded, and gets none.

    So the offsets of one long row, `pad(mask.sum(-1).cumsum(0), (1, 0))`, would not start at 0.
    """
    from torch._inductor.codegen.triton import TritonKernelOverrides
    from torch._inductor.virtualized import V

    by_load = TritonKernelOverrides.masked

    def masked(mask: Any, body: Any, fill: Any) -> Any:
        value, source = by_load(mask, body, fill), body.graph.output_node().args[0]
        if source.target == "load" and source.args[1] in V.kernel.cse.store_cache:
            return V.ops.where(mask, value, V.ops.constant(fill, value.dtype))
        return value

    TritonKernelOverrides.masked = staticmethod(masked)  # type: ignore[method-assign]


def without_donation() -> Any:
    """Keep backward from writing into the tensors that it saved, so that it can run twice with `retain_graph`.

    Whether it does is not in the key of Inductor's cache, so a second backward could read garbage with no error.
    With torch's own switch off, the check for such a backward fails instead.
    """
    from torch._functorch._aot_autograd import graph_compile

    return mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *args, **kwargs: [])
