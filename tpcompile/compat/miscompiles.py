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
def mend_cpu_loops() -> None:
    """Patch Inductor for good, because a backward is compiled at its first run."""
    _keep_waits_when_fusing()
    _split_only_loops_that_divide()


def _keep_waits_when_fusing() -> None:
    """Before torch 2.14, fusing loops of different ranges forgets that one reads what an all-reduce writes in place."""
    from torch._inductor.scheduler import SchedulerNode

    forgetting = SchedulerNode.recompute_size_and_body

    def recompute(node: Any, *args: Any, **kwargs: Any) -> None:
        forgetting(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    if torch.__version__ < "2.14":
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


def without_donation() -> Any:
    """Keep backward from writing into the tensors that it saved, so that it can run twice with `retain_graph`.

    Whether it does is not in the key of Inductor's cache, so a second backward could read garbage with no error.
    With torch's own switch off, the check for such a backward fails instead.
    """
    from torch._functorch._aot_autograd import graph_compile

    return mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *args, **kwargs: [])
