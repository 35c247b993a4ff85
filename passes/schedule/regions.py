"""The last pass: make each distinct run of nodes one function, compile it once, and wrap checkpointed segments."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_aggregate
from torch.utils.checkpoint import noop_context_fn

from tpcompile.compat import any_rows, dynamo
from tpcompile.compat.checkpoints import around_buffers
from tpcompile.compat.dispatch import without_autocast
from tpcompile.compat.tracing import example_value
from tpcompile.distributed import context
from tpcompile.ops import pairs, routing
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.emitter import Emitter, subgraph
from tpcompile.passes.ir.facts import (
    Input,
    NodeFacts,
    facts,
    is_mutated,
    is_tensor,
    needs_grad,
    origin,
    val,
    with_value,
)
from tpcompile.passes.ir.graph import (
    Opaque,
    fallbacks,
    has_policy,
    is_cast,
    is_random,
    is_selective,
    is_view,
    op_name,
    operands,
    readers_past,
    spelled,
    touches_mutated,
)
from tpcompile.passes.ir.module import SYMBOLIC, as_module, bind_sizes
from tpcompile.passes.ir.setting import RecomputeMode
from tpcompile.passes.joint.anchors import Recompute
from tpcompile.passes.rules.experts import is_choice
from tpcompile.passes.rules.table import is_product
from tpcompile.passes.schedule.checkpoints import (
    Mode,
    is_in_added_checkpoint,
    is_optional,
    is_sum_over_ranks,
    is_written_buffer,
    own_inputs,
    saves_nothing,
    settle,
)
from tpcompile.passes.schedule.segments import by_segment, optional_segments
from tpcompile.passes.schedule.tiles import unroll

#: A run with no product in it and fewer working nodes than this is not worth a compile.
_FEW_NODES = 10
_JOINS = ("cat", "constant_pad_nd")


def regions(graph: Graph, setting: Setting) -> Graph:
    into_regions([graph], setting)
    return graph


def into_regions(graphs: list[Graph], setting: Setting) -> None:
    """Do `regions` to several graphs, such as the chunks of a stage, which share their equal regions."""
    distinct: dict[Any, _Region] = {}
    called = [_outline_all(graph, setting, distinct) for graph in graphs]
    for region in dict.fromkeys(itertools.chain(*called)) if setting.compile_region else ():
        if region.varying:
            backend = _after_dynamo(region.recompute, setting)
            region.run = any_rows.compile_for_any_rows(region.module, region.varying, backend)
        else:
            region.run = _compiled(region.module, region.recompute, setting)


def _outline_all(graph: Graph, setting: Setting, distinct: "dict[Any, _Region]") -> "list[_Region]":
    """Put calls in place of a graph's regions and checkpoints. Return the regions that are to be compiled."""
    symbols = {
        val(node).node.expr: node for node in graph.find_nodes(op="placeholder") if isinstance(val(node), SYMBOLIC)
    }
    _outline_optional(graph, symbols, setting)

    def shared(inner: Graph, recompute: Recompute | None = None, varying: tuple[int, ...] = ()) -> _Region:
        key = spelled(inner, _identity), recompute, varying
        return distinct.get(key) or distinct.setdefault(key, _Region(inner, recompute, varying))

    compiles = setting.compile_region is not None
    for node in filter(is_random, graph.nodes) if setting.eager_draws else ():
        for each in (node, *(() if is_tensor(node) else node.users)):
            facts(each).eager = True
    for nodes, recompute in find_regions(graph, compiles):
        call, inner = _outline(graph, nodes, symbols)
        varying = tuple(at for at, source in enumerate(operands(call)) if source.target is routing.dispatch)
        call.target = shared(inner, recompute, varying)
    to_compile = [node.target for node in graph.nodes if isinstance(node.target, _Region)]
    for nodes in _runs(graph, lambda node: origin(node).checkpoint if facts(node).segment is not None else None):
        call, inner = _outline(graph, nodes, symbols)
        buffers = [at for at, source in enumerate(call.all_input_nodes) if is_written_buffer(source)]
        functions: Any = shared(inner), origin(call).contexts or noop_context_fn, buffers
        call.args = (*functions, *call.args)
    # Sizes are bound before anything is compiled, because compiling may solve for a symbol and so rename it.
    bind_sizes(graph)
    return to_compile


def find_regions(graph: Graph, compiles: bool) -> Iterator[tuple[list[Node], Recompute | None]]:
    """Give each region's nodes, and what its backward makes again. A checkpoint that it takes over loses its mark."""
    recomputed = _take_over_checkpoints(graph) if compiles else {}
    for nodes in filter(_is_worth_compiling, _runs(graph, _place)):
        yield nodes, _with_gathers(recomputed.get(facts(nodes[0]).segment), nodes)


@dataclass(eq=False)
class Variants:
    """The target of every call to one distinct segment with an optional checkpoint.

    Before a graph runs, the memory budget puts a function for each such call into `context.current.variants`.
    """

    graph: Graph
    setting: Setting
    #: The places of the arguments that may wait on the host.
    sendable: tuple[int, ...]
    __name__ = "variant"

    @cached_property
    def as_written(self) -> RecomputeMode:
        """What it would recompute without a budget."""
        is_own = any(is_optional(node) and not is_in_added_checkpoint(node) for node in self.graph.nodes)
        return "full" if is_own else self.setting.recompute

    def compiled(self, copy: Graph, mode: Mode) -> Callable[..., Any]:
        """Make one variant from a copy of `graph`, in the copy's fake mode."""
        settle(copy.nodes, mode)
        return as_module(regions(unroll(copy) if mode == "tiles" else copy, self.setting)).forward

    def __call__(self, *args: Any) -> Any:
        return next(context.current.variants)(*args)


def _outline_optional(graph: Graph, symbols: dict[sympy.Expr, Node], setting: Setting) -> None:
    distinct: dict[str, Variants] = {}
    # From the last to the first, so that the segments before one are still as they were.
    for nodes in reversed(optional_segments(graph)):
        inputs = own_inputs(nodes)
        marks = list(map(_marks, nodes))
        call, inner = _outline(graph, nodes, symbols)
        for node in (call, *call.users):
            facts(node).origin = replace(origin(node), checkpoint=None)
        sendable = tuple(map(call.args.index, inputs))
        key = spelled(inner, _identity) + repr((marks, sendable))
        call.target = distinct.setdefault(key, Variants(inner, setting, sendable))


def _marks(node: Node) -> tuple[bool, ...]:
    """Return what decides how a segment is cut into regions and checkpoints."""
    return (
        origin(node).checkpoint is None,
        is_optional(node),
        origin(node).may_tile,
        is_in_added_checkpoint(node),
        facts(node).eager,
        touches_mutated(node),
    )


def _compiled(module: GraphModule, recompute: Recompute | None, setting: Setting) -> Callable[..., Any]:
    assert setting.compile_region is not None
    inputs = [_fresh(val(node), is_mutated(node)) for node in module.graph.find_nodes(op="placeholder")]
    return setting.compile_region(module, inputs, recompute)


def _after_dynamo(recompute: Recompute | None, setting: Setting) -> Callable[..., Any]:
    """Return a backend for a region that Dynamo has traced again."""

    def backend(module: GraphModule, values: Any) -> Callable[..., Any]:
        for node in module.graph.nodes:
            with_value(node, example_value(node))
        with dynamo.fake_mode():
            return _compiled(module, recompute, setting)

    return backend


def _take_over_checkpoints(graph: Graph) -> dict[int | None, Recompute]:
    """Find the checkpoints that are one region each, by segment, and clear their nodes' mark.

    The compiler recomputes those itself. It then repeats only what backward reads, which spares a block's last
    product, and can run the gradient's collectives beside the rest. Others need torch's checkpoint around them, which
    also restores the RNG state. A selective checkpoint only tells the compiler what to save, in any number of regions.
    """
    found: dict[int | None, Recompute] = {}
    for node in filter(is_selective, graph.nodes):
        found[facts(node).segment] = Recompute("cheap")
        facts(node).origin = replace(origin(node), checkpoint=None)
    sizes = Counter(origin(node).checkpoint for node in graph.nodes)
    for nodes in by_segment(graph):
        number = origin(nodes[0]).checkpoint
        inside = list(itertools.takewhile(lambda node: origin(node).checkpoint == number, nodes))  # noqa: B023
        tail = nodes[len(inside) :]
        if number is None or len(inside) != sizes[number] or not all(map(saves_nothing, tail)):
            continue
        if _is_worth_compiling(nodes) and all(map(_is_repeatable, nodes)):
            found[facts(nodes[0]).segment] = Recompute("all", sum(map(is_sum_over_ranks, tail)))
            for node in inside:
                facts(node).origin = replace(origin(node), checkpoint=None)
    return found


def _with_gathers(recompute: Recompute | None, nodes: list[Node]) -> Recompute | None:
    """Have backward gather again the tokens that a weight's gradient reads, as Megatron's sequence parallelism does."""

    def is_saved(gather: Node) -> bool:
        between, readers = readers_past(gather.users, lambda node: is_view(node) or is_cast(node))
        products = (reader for reader in readers if reader in nodes and is_product(reader))
        return any(needs_grad(each) for node in products for each in operands(node) if each not in (gather, *between))

    is_checkpoint = origin(nodes[0]).checkpoint is not None or (recompute and recompute.ops == "all")
    chosen = tuple(is_saved(node) for node in nodes if node.target is pairs.gather_tokens)
    if is_checkpoint or not any(chosen) or any(node.target is pairs.gather for node in nodes):
        return recompute
    return replace(recompute or Recompute(), gathers=chosen)


def _is_repeatable(node: Node) -> bool:
    """Whether backward's own kernels would give what forward's gave. With other rounding, a router may choose anew."""
    varies = is_random(node) or is_choice(node) or isinstance(node.target, Opaque)
    return not (varies or touches_mutated(node) or _is_eager(node))


def _is_eager(node: Node) -> bool:
    return facts(node).eager or has_policy(node)


def _is_worth_compiling(nodes: list[Node]) -> bool:
    """Whether a run has enough work to compile. All tp ranks must agree, as a compiled backward sends more.

    It also runs the collectives of unused results. So slicing, joining and padding, which vary by rank, do not count.
    """
    working = [n for n in nodes if not is_view(n) and op_name(n) not in _JOINS]
    has_norm_on_gpu = any(op_name(node) == "rsqrt" and not val(node).is_cpu for node in nodes)  # a pass for each op
    return len(working) >= _FEW_NODES or has_norm_on_gpu or any(map(is_product, nodes))


class _Region:
    """The target of every call to one distinct region."""

    __name__ = "region"

    def __init__(self, graph: Graph, recompute: Recompute | None, varying: tuple[int, ...]) -> None:
        self.module, self.recompute = as_module(graph), recompute
        #: The inputs that are rows which have arrived for this rank's experts.
        self.varying = varying
        self.run: Callable[..., Any] = self.module.forward

    def __call__(self, *args: Any) -> Any:
        return self.run(*args)


def _recomputed(run: Callable[..., Any], contexts: Callable[[], Any], buffers: list[int], *args: Any) -> Any:
    def as_it_is(*args: Any) -> Any:  # casts are in the graph, and backward may run under autocast
        with without_autocast():
            return run(*args)

    return around_buffers(as_it_is, contexts, buffers, *args) if torch.is_grad_enabled() else run(*args)


def _fresh(value: Any, written: bool) -> Any:
    """Return a fake input that aliases nothing. Autograd forbids writes to a leaf."""
    if not isinstance(value, (torch.Tensor, *SYMBOLIC)):
        return value
    if not isinstance(value, torch.Tensor):  # Inductor would use a size's first name, though a guard has renamed it
        return value.node.shape_env.create_symintnode(value.node.expr, hint=value.node.hint)
    blank = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return blank.requires_grad_(value.requires_grad).clone() if written else blank.requires_grad_(value.requires_grad)


def _outline(graph: Graph, nodes: list[Node], symbols: dict[sympy.Expr, Node]) -> tuple[Node, Graph]:
    """Move `nodes` into a graph of their own, and put one call in their place. The caller completes that call."""
    inside = set(nodes)
    sources = list({source: None for node in nodes for source in node.all_input_nodes if source not in inside})
    results = [node for node in nodes if set(node.users) - inside]
    sizes: list[Any] = [val(source) for source in sources if is_tensor(source)]
    for node in nodes:
        map_aggregate((node.args, node.kwargs), lambda a: sizes.append(a) if isinstance(a, SYMBOLIC) else None)
    used = {symbol for size in sizes for symbol in free_symbols(size)}
    inputs = list(dict.fromkeys([*(node for symbol, node in symbols.items() if symbol in used), *sources]))
    inner = subgraph(
        {node: NodeFacts(input=facts(node).input or Input(node.name), mutated=facts(node).mutated) for node in inputs},
        nodes,
        results,
    )
    emit = Emitter(graph, nodes[0])
    with graph.inserting_before(nodes[0]):
        call = emit.eager([val(node) for node in results], _recomputed, *inputs)
        facts(call).fallbacks = tuple(fallbacks(inner))
        for node, item in zip(results, emit.items(call, replacing=results), strict=True):
            facts(item).mutated = facts(node).mutated
            node.replace_all_uses_with(item, lambda user: user not in inside)
    for node in reversed(nodes):
        graph.erase_node(node)
    return call, inner


def _identity(node: Node) -> Any:
    """Return what must be equal for two regions' nodes, if one compiled function is to serve both."""
    if node.op != "placeholder":
        return (node.target.code, node.target.numbering) if isinstance(node.target, Opaque) else node.target
    value = val(node)
    return (value.dtype, value.device, value.shape, value.stride(), value.requires_grad) if is_tensor(node) else value


def _place(node: Node) -> tuple[int | None, int | None] | None:
    return None if _is_eager(node) or facts(node).segment is None else (facts(node).segment, origin(node).checkpoint)


def _runs(graph: Graph, key: Callable[[Node], Any]) -> list[list[Node]]:
    calls = [node for node in graph.nodes if node.op == "call_function"]
    return [list(nodes) for value, nodes in itertools.groupby(calls, key) if value is not None]
