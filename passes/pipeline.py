"""The passes, in order."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch.fx import Graph

from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import facts
from tpcompile.passes.ir.graph import fallbacks
from tpcompile.passes.ir.module import as_module
from tpcompile.passes.ir.verify import verify
from tpcompile.passes.memory.choosing import Choice
from tpcompile.passes.parallel.agree_routes import agree_routes
from tpcompile.passes.parallel.context_parallel import context_parallel, token_streams
from tpcompile.passes.parallel.merge_reduces import merge_reduces
from tpcompile.passes.parallel.place_copies import place_copies
from tpcompile.passes.parallel.sequence_parallel import sequence_parallel
from tpcompile.passes.parallel.tensor_parallel import tensor_parallel
from tpcompile.passes.prepare.attention_masks import attention_masks, attention_strides, group_queries
from tpcompile.passes.prepare.cross_entropy import cross_entropy
from tpcompile.passes.prepare.factor_stacks import factor_stacks
from tpcompile.passes.prepare.fuse_head import fuse_head
from tpcompile.passes.prepare.group_batches import group_batches
from tpcompile.passes.prepare.normalize import normalize
from tpcompile.passes.prepare.sorted_rows import sorted_rows
from tpcompile.passes.schedule.bucket_copies import bucket_copies
from tpcompile.passes.schedule.count_labels import count_labels
from tpcompile.passes.schedule.cpu_steps import small_products, small_sums
from tpcompile.passes.schedule.expert_parallel import expert_parallel
from tpcompile.passes.schedule.flat_shard import flat_shard
from tpcompile.passes.schedule.float8_products import float8_products
from tpcompile.passes.schedule.fuse_siblings import fuse_siblings
from tpcompile.passes.schedule.quantized_products import quantized_products
from tpcompile.passes.schedule.regions import regions
from tpcompile.passes.schedule.segments import segments
from tpcompile.passes.schedule.steps import prefetch
from tpcompile.passes.tokens.compact import compact_tokens
from tpcompile.tensors import deferred

#: A pass may change the graph that it is given. It runs in the fake mode of the graph's values, and reports
#: through the facts of the nodes that it returns.
Pass = Callable[[Graph, Setting], Graph]


def deferred_logits(graph: Graph, setting: Setting) -> Graph:
    """Run the passes on the graphs that compute deferred logits."""
    for node in graph.find_nodes(op="call_function", target=deferred.defer):
        computation = node.args[0]
        own = replace(setting, compile_region=None, results_stay_split=True, token_sizes=(), memory_budget=None)
        rewritten = run(REWRITE, computation.graph, own)
        facts(node).fallbacks = tuple(fallbacks(rewritten))
        computation.run = as_module(prefetch(rewritten)).forward
    return graph


#: From a captured graph to the dense one that the plan is made on.
PREPARE: Sequence[Pass] = (normalize, attention_masks, cross_entropy, group_batches, factor_stacks, sorted_rows)
#: From there to one rank's program.
REWRITE: Sequence[Pass] = (
    fuse_head,
    compact_tokens,
    deferred_logits,
    tensor_parallel,
    merge_reduces,
    place_copies,
    context_parallel,
    sequence_parallel,
    token_streams,
    count_labels,
    agree_routes,
    group_queries,
    attention_strides,
    segments,
    bucket_copies,
    small_sums,
    expert_parallel,
    float8_products,
    quantized_products,
    flat_shard,
    fuse_siblings,
    small_products,
    regions,
)


_HIDDEN = (
    count_labels, deferred_logits, token_streams, group_queries, attention_strides, segments, small_sums, fuse_siblings,
    small_products, regions,
)  # fmt: skip
#: The passes whose change can be looked at.
SHOWN = [each.__name__ for each in (*PREPARE[1:], *REWRITE) if each not in _HIDDEN]


@dataclass(eq=False)
class History:
    """Copies of a graph on its way through the passes: the first and the last, or else all."""

    every_pass: bool = False
    #: Given the graph of a folded model, it returns a function that builds the whole model's.
    unfolding: Callable[[Graph], Callable[[], Graph]] = lambda graph: lambda: graph
    _graphs: dict[str, Callable[[], Graph]] = field(default_factory=dict)
    #: As the passes have seen it, so with no repeats of a folded model's blocks.
    last: Graph = field(default_factory=Graph)
    #: How many tokens the graph's last batch had computed, and why no fewer.
    tokens: str = ""
    #: What the memory budget has chosen for that batch.
    choice: Choice | None = None
    #: Into how many micro-batches a pipeline has cut it. The graph is that of the first.
    micro_batches: int = 1

    def branch(self) -> "History":
        return replace(self, _graphs=dict(self._graphs))

    @property
    def dense(self) -> Graph:
        return self._graphs[normalize.__name__]()

    @property
    def rewritten(self) -> Graph:
        return self._graphs[flat_shard.__name__]()

    def around(self, name: str) -> tuple[Graph, Graph]:
        names = list(self._graphs)
        return self._graphs[names[names.index(name) - 1]](), self._graphs[name]()

    def record(self, done: Pass, graph: Graph) -> None:
        if self.every_pass or done in (normalize, flat_shard):
            self.last = subgraph({}, graph.nodes)
            whole = self.unfolding(self.last)
            self._graphs[done.__name__] = functools.cache(lambda: prefetch(whole()))


def run(passes: Sequence[Pass], graph: Graph, setting: Setting, history: History | None = None) -> Graph:
    for each in passes:
        graph = each(graph, setting)
        if os.environ.get("TPCOMPILE_VERIFY_PASSES"):
            verify(graph, setting.axes, each.__name__)
        if history is not None:
            history.record(each, graph)
    return graph
