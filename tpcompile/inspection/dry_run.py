"""Running the passes for a mesh that does not exist."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.fx import Graph

from tpcompile.compat.dispatch import without_modes
from tpcompile.distributed import Axes, Axis, context
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import facts, input_of, val
from tpcompile.passes.prepare.fuse_head import fuse_head
from tpcompile.passes.tokens import host
from tpcompile.passes.tokens.choosing import Tokens, choose
from tpcompile.passes.tokens.compact import unit_of
from tpcompile.passes.tokens.labelling import CannotSkip
from tpcompile.passes.tokens.reading import Read
from tpcompile.passes.tokens.survey import survey
from tpcompile.runtime.setup.planning import Plan


class Batch(NamedTuple):
    """A real batch, of which the passes may skip tokens."""

    #: The values of the graph's inputs.
    inputs: Sequence[Tensor]
    #: Whether the model also returns values for each token inside an object, which the graph's results leave out.
    has_cache: bool


def axes_like(dp: int | None, cp: int | None, tp: int | None, pp: int | None = None) -> Axes:
    """Return the axes of the first rank of a mesh that does not exist."""
    sizes = {name: 1 if size is None else size for name, size in {"tp": tp, "dp": dp, "cp": cp, "pp": pp}.items()}
    if not all(isinstance(size, int) and size > 0 for size in sizes.values()):
        given = "{tp!r}, {dp!r}, {cp!r} and {pp!r}".format(**sizes)
        raise ValueError(f"tp, dp, cp and pp must be positive integers, but are {given}.")
    return Axes(*(Axis(name, size, group=name) for name, size in sizes.items()))


def rewrite(graph: Graph, plan: Plan, history: pipeline.History, batch: Batch | None = None) -> pipeline.History:
    """Run the passes on a prepared graph, as if its weights were sharded by the plan. Nothing is compiled."""
    for node in graph.find_nodes(op="placeholder"):
        if (given := input_of(node)).kind == "weight":
            facts(node).input = replace(given, layout=plan.layout(given.name, val(node).shape), sharded=True)
    tokens = _tokens(graph, plan.setting, batch) if batch and plan.setting.compact_tokens else Tokens([])
    history.tokens = str(tokens)
    pipeline.run(pipeline.REWRITE[:-1], graph, replace(plan.setting, token_sizes=tuple(tokens.sizes)), history)
    return history


def _tokens(graph: Graph, setting: Setting, batch: Batch) -> Tokens:
    try:
        program = host.extract(copy := fuse_head(subgraph({}, graph.nodes), setting), survey(copy).findings)
    except CannotSkip as reason:
        return Tokens([f"All are computed, because {reason}."])
    values = [batch.inputs[at] for at in program.inputs if at < len(batch.inputs) and not batch.inputs[at].is_meta]
    if len(values) < len(program.inputs):
        return Tokens([])
    with without_modes():
        findings = program.run([each.cpu() for each in values])
        if batch.has_cache:
            findings.reads.append(Read("result", "a KV cache", np.arange(math.prod(findings.grid.shape[:2]))))
        return choose(findings, unit_of(setting), context.current.skips_padding, keeps_logits=False)
