"""One graph as a rank of a pipeline has it: its own chunks compiled, and the forms of all values that travel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, Node, map_arg

from tpcompile.compat import dynamo
from tpcompile.distributed.messages import Form
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import needs_grad, val
from tpcompile.passes.ir.graph import args_of
from tpcompile.passes.ir.module import as_module
from tpcompile.passes.ir.resizing import given_symbols
from tpcompile.passes.schedule.regions import into_regions
from tpcompile.passes.stages.chunks import Chunks
from tpcompile.runtime.call import recomputed

#: A gather's spec and the places of its parameters among the inputs. The programs of one call share equal gathers.
Gather = tuple[Any, tuple[int, ...]]


class Staged:
    def __init__(self, graph: Graph, setting: Setting, history: pipeline.History) -> None:
        """`graph` has been through all passes but `regions`. Call it in that graph's fake mode."""
        self.plan = plan = Chunks(graph)
        self.history, self.symbols, self.reached = history, given_symbols(graph), plan.reached()
        #: The places of the inputs that a checkpoint reads again in backward.
        self.read_again = recomputed.read_again(graph)
        self.places = {node: at for at, node in enumerate(plan.inputs)}
        self.route = tuple(chunk.stage for chunk in plan.chunks)
        blocks = {gather: args_of(args_of(gather)[0]) for gather in plan.gathers}
        self.gathers: dict[Node, Gather] = {
            gather: (spec, tuple(map(self.places.__getitem__, parameters)))
            for gather, (spec, _, *parameters) in blocks.items()
        }
        #: For each chunk, what it passes to later ones, each with the reader's number.
        self.passed: list[list[tuple[Node, int]]] = [[] for _ in plan.chunks]
        for at, chunk in enumerate(plan.chunks):
            for node in filter(plan.makers.__contains__, chunk.inputs):
                self.passed[plan.makers[node]].append((node, at))
        self.differentiable = [node for node in plan.shared if needs_grad(node)]
        # Read before anything is compiled, which may rename a symbol.
        travelling: dict[Any, Any] = {
            node: val(node) for node in (*plan.shared, *(x for own in self.passed for x, _ in own))
        }
        travelling |= {(gather, at): each for gather in plan.gathers for at, each in enumerate(val(gather))}
        self._symbolic = {key: _in_symbols(each) for key, each in travelling.items()}
        self._form = functools.lru_cache(1024)(self._evaluated)
        own = {at: chunk.graph() for at, chunk in enumerate(plan.chunks) if chunk.stage == setting.axes.pp.rank}
        tail = plan.tail.graph()
        tail.output_node().args = _results(graph, plan.tail.outputs, tail)
        into_regions([*own.values(), tail], setting)
        self.runs: dict[int, Callable[..., Any]] = {at: as_module(each).forward for at, each in own.items()}
        self.tail = as_module(tail).forward

    def form(self, node: Node | tuple[Node, int], values: Sequence[Any]) -> Form:
        """Return the form of a value, or of one of a gather's results, in a call with these inputs."""
        return self._form(node, *(values[at] for at in self.symbols.values()))

    def _evaluated(self, node: Any, *sizes: int) -> Form:
        known, form = dict(zip(self.symbols, sizes, strict=True)), self._symbolic[node]
        shape, strides = (
            tuple(size if isinstance(size, int) else int(dynamo.evaluate(size, known)) for size in each)
            for each in (form.shape, form.strides)
        )
        return Form(shape, strides, form.dtype, form.device)


def _in_symbols(tensor: Any) -> Form:
    shape, strides = (
        tuple(size if isinstance(size, int) else size.node.expr for size in each)
        for each in (tensor.shape, tensor.stride())
    )
    return Form(shape, strides, tensor.dtype, tensor.device)


def _results(whole: Graph, outputs: list[Node], tail: Graph) -> Any:
    """Return the whole graph's results, which may repeat or be sizes, as the tail's own nodes."""
    copies = dict(zip(outputs, args_of(tail.output_node())[0], strict=True))
    return map_arg(whole.output_node().args, copies.__getitem__)
