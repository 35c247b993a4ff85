"""What Dynamo runs in place of a graph: one rank's program, and the compiled regions in it."""

import contextlib
import copy
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tpcompile.capture.lineage import Lineage
from tpcompile.compat import dynamo, inductor
from tpcompile.compat.checkpoints import restore_checkpoints
from tpcompile.compat.dispatch import without_autocast, without_torch_function
from tpcompile.distributed import Axes, collectives, context, rng, turns
from tpcompile.ops import flat, routing, scaling
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import Input, input_of, is_mutated, is_tensor, needs_grad, origin
from tpcompile.passes.ir.graph import args_of, operands
from tpcompile.passes.joint import pipeline as joint
from tpcompile.passes.joint.anchors import Recompute
from tpcompile.passes.schedule.checkpoints import OVER_DATA
from tpcompile.runtime.call import progress, recomputed
from tpcompile.runtime.call.budget import Budget
from tpcompile.runtime.call.calls import Runtime
from tpcompile.runtime.call.recording import Recording
from tpcompile.runtime.call.uncompiled import call_watched
from tpcompile.runtime.in_step import buffers
from tpcompile.runtime.in_step.batches import Steps
from tpcompile.tensors import ShardedTensor
from tpcompile.tensors.deferred import defer
from tpcompile.tensors.split import gives_copies

_OVER_DATA = (flat.Block, routing.Route, *OVER_DATA)


@dataclass(eq=False)
class Program:
    run: Callable[..., Any]
    history: pipeline.History
    budget: Budget | None
    #: It opens the call, unless the graph is part of a parallelized model's.
    runtime: Runtime
    inputs: list[Input]
    #: The places of the buffers that it changes.
    changed: list[int]
    #: Those of them that it only reads, as a BatchNorm in eval mode does.
    statistics: list[int]
    is_random: bool
    #: The widths of logits among its results. `None` if it ends in a graph break, so that the user gets none of them.
    vocabularies: set[int] | None
    steps: Steps
    lineage: Lineage

    @functools.cached_property
    def schedule(self) -> str:
        """A digest of its collectives over the data axes. It is the same for any batch, and names no layer."""
        names = sorted(each.name for each in self.inputs if each.sharded)
        places = {name: at for at, name in enumerate(names)}

        def step(node: Node) -> Any:
            if node.target is not flat.Block:
                return getattr(node.target, "__name__", "")
            spec, weights = args_of(node)[0], [each for each in operands(node) if each.op == "placeholder"]
            return [(places[input_of(each).name], needs_grad(each)) for each in weights], spec.dtypes, spec.regathered

        steps = [step(node) for node in self.history.rewritten.nodes if node.target in _OVER_DATA]
        return hashlib.sha256(repr(steps).encode()).hexdigest()

    @functools.cached_property
    def _is_differentiable(self) -> bool:
        return any(map(needs_grad, self.history.rewritten.output_node().all_input_nodes))

    @functools.cached_property
    def _read_again(self) -> list[int]:
        return [at for at in recomputed.read_again(self.history.rewritten) if at < len(self.inputs)]

    @functools.cached_property
    def inputs_read(self) -> list[int]:
        inputs = self.history.rewritten.find_nodes(op="placeholder")
        return [at for at, node in enumerate(inputs) if node.users or not is_tensor(node)]

    @functools.cached_property
    def _written(self) -> list[int]:
        """The places of the inputs that it writes to."""
        is_any = any(map(is_mutated, self.history.last.find_nodes(op="placeholder")))
        inputs = self.history.rewritten.find_nodes(op="placeholder") if is_any else ()
        return [at for at, node in enumerate(inputs) if is_mutated(node)]

    @functools.cached_property
    def _in_8_bits(self) -> list[int]:
        return [at for at, each in enumerate(self.inputs) if each.layout and each.layout.scale_block]

    @functools.cached_property
    def defers_logits(self) -> bool:
        return bool(self.history.last.find_nodes(op="call_function", target=defer))

    def _prepare(self, values: Sequence[Any]) -> None:
        given = zip(self.inputs, values, strict=True)
        self.runtime.batches.begin({each.name: value for each, value in given if each.kind == "data"})
        buffers.take_first_ranks([values[index] for index in self.changed], self.runtime.setting.axes)

    def _unversioned(self, values: Sequence[Any]) -> list[Any]:
        """torch's BatchNorm updates its statistics unseen by a backward that has saved them. So must our graphs."""
        return [value.data if at in self.statistics else value for at, value in enumerate(values)]

    def __call__(self, *values: Any, further: Sequence[Any] = (), complete: Callable[[Any], Any] | None = None) -> Any:
        """`further` are the inputs that a compact graph adds. `complete` is given results that have deferred logits."""
        setting = self.runtime.setting
        shared_rng = rng.shared(setting.axes, setting.device) if self.is_random else contextlib.nullcontext()
        is_last = self.vocabularies is not None and not context.current.is_watched
        if turns.current():
            # One graph may serve several layers, or several models.
            weights = [value.shard.key for value in values if type(value) is ShardedTensor]
            turns.start_graph((self.schedule, self._is_differentiable, *sorted(weights)), is_last)
        with (
            context.changed("in_graph", True),
            self.runtime.calling(lambda: self._prepare(values)) as by_user,
            shared_rng,
        ):
            call = context.current.call
            assert call is not None
            call.graphs.append(self.history)
            call.before_graph(self.steps)
            self.lineage.require_same_picks(values)
            if self._in_8_bits and not setting.is_gathered:
                scaling.before_reading(scaling.in_8_bits(map(values.__getitem__, self._in_8_bits)))
            run, recomputes = self.run, bool(setting.recompute)
            if self.budget:
                peers = setting.axes.peers if self.steps.ops else Axes()  # or one rank may run it alone
                run, recomputes = self.budget.chosen(run, (*values, *further), peers, is_last)
            if apart := [at for at in self._written if gives_copies(values[at])]:
                run = functools.partial(_writing_through, run, apart)
            elif call.recordings is not None and is_last and setting.is_gathered and not self.is_random:
                if self not in call.recordings:
                    call.recordings[self] = Recording(run, self._written, setting.axes, setting.device)
                run = call.recordings[self]
            # Autocast's casts are in the graph, and so are the losses that watched logits would look for.
            with without_autocast(), without_torch_function():
                results = _with_room(run, (*(self._unversioned(values) if self.statistics else values), *further))
                results = complete(results) if complete and self.defers_logits else results
                self.lineage.mark(results)
                if recomputes and self._read_again:
                    read = {self.inputs[at].name: values[at] for at in self._read_again}
                    recomputed.require_unchanged_until_backward(read, results)
        if by_user and self.vocabularies is not None:
            self.runtime.watch(results, self.vocabularies)
        return results


def _with_room(run: Callable[..., Any], values: Sequence[Any]) -> Any:
    """Call a graph's function with room on Python's stack for all that it calls.

    CPython grows that stack in chunks of 16 KiB, and unmaps one as soon as it is left. A graph's frame often ends
    near a border, and then each call of a region would map memory. This large frame gets a chunk twice its size.
    """
    return run(*values)


_with_room.__code__ = _with_room.__code__.replace(co_stacksize=2**13)


def _writing_through(run: Callable[..., Any], places: list[int], *values: Any) -> Any:
    """Run a graph that writes to split inputs whose parts are only copies, as after a dense view was taken of one."""
    own = {at: copy.deepcopy(values[at]) for at in places}
    results = run(*(own.get(at, value) for at, value in enumerate(values)))
    for at, written in own.items():
        values[at].part.dense(keep=True).copy_(written.part.dense())
    return results


def as_it_is(module: GraphModule, setting: Setting) -> Callable[..., Any]:
    """Return what runs Dynamo's own graph, with its means joined over dp. Sharded weights gather themselves."""
    restore_checkpoints(module)
    is_random = dynamo.may_draw(module)

    def run(*values: Any) -> Any:
        had_gradients = torch.is_grad_enabled()
        try:
            with rng.shared(setting.axes, setting.device) if is_random else contextlib.nullcontext():
                return call_watched(setting, module.forward, values, {})
        except BaseException:  # the graph has switches where the code had `with` blocks
            torch.set_grad_enabled(had_gradients)
            raise

    return run


def region_compiler(peers: Axes, options: dict[str, Any] | None = None) -> Callable[..., Any]:
    """Return `Setting.compile_region` for Inductor. Errors name `peers`, which all a region's collectives use."""

    def compile_region(module: GraphModule, inputs: list[Any], recompute: Recompute | None) -> Callable[..., Any]:
        what = _described(module)
        with progress.doing(f"compiling the forward of {what}"):
            compiled = joint.compile_region(module, inputs, recompute, options)
        is_decorated, had_backward = False, False

        @contextlib.contextmanager
        def in_backward() -> Iterator[None]:
            nonlocal had_backward
            shown = contextlib.nullcontext() if had_backward else progress.doing(f"compiling the backward of {what}")
            with shown, collectives.among_other_work(peers):
                had_backward = True
                yield

        def run(*args: Any) -> Any:
            nonlocal is_decorated
            with collectives.among_other_work(peers):
                results = compiled(*args)
            is_decorated = (
                is_decorated or not torch.is_grad_enabled() or inductor.decorate_backward(results, in_backward())
            )
            return results

        return run

    return compile_region


def _described(region: GraphModule) -> str:
    """Name a region by the innermost module that most of it is in."""
    counts = Counter(call for node in region.graph.nodes for call in origin(node).modules)
    around = [call for call, count in counts.items() if 2 * count > len(region.graph.nodes)]
    return around[-1].cls.__name__ if around else f"{len(region.graph.nodes)} nodes between blocks"
