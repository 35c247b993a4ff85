"""Running the passes for a mesh that does not exist."""

from dataclasses import replace

from torch.fx import Graph

from tpcompile.distributed import Axes, Axis
from tpcompile.passes import pipeline
from tpcompile.passes.ir.facts import facts, input_of, val
from tpcompile.runtime.setup.planning import Plan


def axes_like(dp: int | None, cp: int | None, tp: int | None) -> Axes:
    """Return the axes of the first rank of a mesh that does not exist."""
    sizes = {name: 1 if size is None else size for name, size in {"tp": tp, "dp": dp, "cp": cp}.items()}
    if not all(isinstance(size, int) and size > 0 for size in sizes.values()):
        raise ValueError("tp, dp and cp must be positive integers, but are {tp!r}, {dp!r} and {cp!r}.".format(**sizes))
    return Axes(*(Axis(name, size, group=name) for name, size in sizes.items()))


def rewrite(graph: Graph, plan: Plan, history: pipeline.History) -> pipeline.History:
    """Run the passes on a prepared graph, as if its weights were sharded by the plan. Nothing is compiled."""
    for node in graph.find_nodes(op="placeholder"):
        if (given := input_of(node)).kind == "weight":
            facts(node).input = replace(given, layout=plan.layout(given.name, val(node).shape), sharded=True)
    pipeline.run(pipeline.REWRITE[:-1], graph, plan.setting, history)
    return history
