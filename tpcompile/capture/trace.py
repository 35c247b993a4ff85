"""Trace a whole model once, on fake tensors, to plan on.

The plan decides only where weights are stored, and any plan gives the right numbers. So this trace may cut corners: it
runs plain Python across what would be graph breaks, and guesses at data-dependent values.
"""

import contextlib
import copy
import functools
import inspect
import io
import logging
import operator
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.fx import Graph, Node

from tpcompile.capture import buffers, snapshot
from tpcompile.capture.guessing import Guessing
from tpcompile.capture.recorder import stand_in
from tpcompile.capture.skipping import Skipping
from tpcompile.compat import dispatch, dynamo
from tpcompile.compat.autograd import in_custom_function
from tpcompile.compat.dispatch import tree_leaves
from tpcompile.compat.modules import (
    called_in,
    pin_grouped_experts,
    tensor_tables,
    traceable_forward,
    without_kernel_packages,
)
from tpcompile.distributed import context, rng
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import Input, ModuleCall, Origin, facts, input_of
from tpcompile.passes.ir.graph import args_of, heads_of, source_line

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Trace:
    graph: Graph
    #: Whether the model reads data on the host, and whether it chooses by that.
    reads_data: bool
    branches: bool
    #: Whether the model used the generators of `random` or NumPy.
    uses_python_rng: bool
    #: The values that the model returns, also inside objects, and those that steer it.
    results: list[Node]
    #: The buffers that the model changes, if a result depends on them, in training or in evaluation.
    changed_buffers: set[str] = field(default_factory=set)
    #: For each weight of a block that the trace has skipped, the one that stands for it.
    like: dict[str, str] = field(default_factory=dict)


class _Locating(Guessing):
    """It reads from Python's stack what Dynamo would tell: modules, source line and checkpoint."""

    def __init__(self, model: nn.Module, contrary: bool, device: torch.device) -> None:
        super().__init__(contrary, device)
        self.paths = {module: path for path, module in model.named_modules()}
        # Holding a frame keeps its id from being used again.
        self.frames: dict[int, tuple[FrameType, int]] = {}

    def add_call(self, target: Any, args: Any, kwargs: Any, result: Any) -> Node:
        calls, source, checkpoint = [], "", None
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            code = frame.f_code
            if code is _record.__code__:
                break
            if (module := called_in(frame)) is not None and module in self.paths:
                calls.append(ModuleCall(str(self._number(frame)), self.paths[module], type(module)))
            elif code.co_filename == torch.utils.checkpoint.__file__:
                checkpoint = self._number(frame)
            elif not source and not code.co_filename.startswith(context.LIBRARIES):
                source = source_line(code.co_filename, line)
        self.origin = Origin(tuple(reversed(calls)), source, checkpoint)
        passes_gradients = self.grad_at_start and in_custom_function()
        with torch.set_grad_enabled(torch.is_grad_enabled() or passes_gradients):
            return super().add_call(target, args, kwargs, result)

    def _number(self, frame: FrameType) -> int:
        return self.frames.setdefault(id(frame), (frame, len(self.frames)))[1]


@contextlib.contextmanager
def _unchanged(model: nn.Module, setting: Setting) -> Iterator[None]:
    """Take the modules' hooks off for a block, and afterwards undo all that it has done to the model."""
    with snapshot.undoing(model):
        for attributes in map(vars, model.modules()):
            for name, value in list(attributes.items()):
                if isinstance(value, dict | list | set) or name.endswith("_hooks_installed"):
                    attributes[name] = type(value)() if "_hooks" in name else copy.copy(value)
        unpin = pin_grouped_experts(model, every=setting.deals_experts)
        try:
            yield
        finally:
            unpin()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence warnings, logs and prints. The real call will repeat those that matter, with real values."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)


def trace(model: nn.Module, call: Arguments, setting: Setting, skips: bool = False) -> list[Trace]:
    """Return prepared, dense graphs of the model in training mode: one, or two if it branches on data.

    With `skips`, they have only a few of each group of equal blocks, unless the model cannot run without the others.
    """
    if skips:
        with contextlib.suppress(Exception):
            return _traces(model, call, setting, Skipping(model))
    return _traces(model, call, setting, None)


def _traces(model: nn.Module, call: Arguments, setting: Setting, skipping: Skipping | None) -> list[Trace]:
    traces, errors = [], []
    for contrary in (False, True):
        locates = setting.float8 or setting.axes.pp.size > 1  # reading which block a node is in takes time
        recorder = (functools.partial(_Locating, model) if locates else Guessing)(contrary, setting.device)
        try:
            traces.append(trace_with(recorder, model, call, setting, skipping))
        except Exception as error:
            if skipping and skipping.like:
                raise
            errors.append(error)
        if not recorder.branched:
            break
    if not traces:
        raise errors[0]
    changed = {input_of(node).name for each in traces for node in buffers.changed_in(each.graph)}
    if unread := changed - _read_buffers(traces):
        with contextlib.suppress(Exception):  # without that trace, evaluation may read any of them
            evaluation = trace_with(Guessing(False, setting.device), model, call, setting, skipping, training=False)
            changed -= unread - _read_buffers([evaluation])
    like = skipping.like if skipping else {}
    return [replace(each, changed_buffers=changed, like=like) for each in traces]


def _read_buffers(traces: list[Trace]) -> set[str]:
    return {input_of(node).name for each in traces for node in buffers.read_in(each.graph, each.results)}


def trace_with(
    recorder: Guessing, model: nn.Module, call: Arguments, setting: Setting, skipping: Skipping | None = None,
    training: bool = True,
) -> Trace:  # fmt: skip
    with _quiet(), torch.inference_mode(False), torch.no_grad(), dispatch.FakeTensorMode(allow_non_fake_inputs=True):
        recorder.grad_at_start = False
        traced = _record(model, call, recorder, setting, skipping, training)
        graph = traced.graph
        # Whatever nothing uses counts as a result, since results may be returned in objects of any class.
        unused = [node for node in graph.nodes if node.op == "call_function" and not node.users]
        unused = [node for node in unused if not _is_extra_of_a_kernel(node)]
        outputs = list(dict.fromkeys([*graph.output_node().all_input_nodes, *unused, *traced.results]))
        graph.output_node().args = (outputs,)
        places = list(map(outputs.index, traced.results))
        with dispatch.without_autocast():
            graph = pipeline.run(pipeline.PREPARE, graph, setting)
        return replace(traced, graph=graph, results=[tree_leaves(graph.output_node().args)[at] for at in places])


def _is_extra_of_a_kernel(node: Node) -> bool:
    """Whether the node is a further result of an attention kernel, such as its RNG state, which has no heads."""
    return node.target is operator.getitem and args_of(node)[1] > 0 and heads_of(args_of(node)[0]) is not None


def trace_step(model: nn.Module, call: Arguments, setting: Setting) -> Trace:
    """Capture a training step in the fake mode in force, with each node's place in the model."""
    with _quiet():
        return _record(model, call, _Locating(model, False, setting.device), setting)


def _record(
    model: nn.Module, call: Arguments, recorder: Guessing, setting: Setting, skipping: Skipping | None = None,
    training: bool = True,
) -> Trace:  # fmt: skip
    fakes: dict[int, Any] = {}

    def fake(tensor: Tensor, given: Input) -> Tensor:
        if id(tensor) not in fakes:
            fakes[id(tensor)] = stand_in(tensor, recorder.device)
            recorder.add_input(
                stand_in(tensor, recorder.device).requires_grad_(tensor.requires_grad), given, fakes[id(tensor)]
            )
        return fakes[id(tensor)]

    for name, parameter in model.named_parameters():
        fake(parameter, Input(name, "weight"))
    for name, buffer in model.named_buffers():
        fake(buffer, Input(name, "buffer"))
    for leaf in tree_leaves(call):
        if isinstance(leaf, Tensor):
            stand = fake(leaf, Input("argument"))
            if not leaf.is_floating_point():
                recorder.know(stand, leaf)
    with dispatch.without_modes():  # an argument such as a cache is changed by the call
        args, kwargs = copy.deepcopy(call, dict(fakes))
    inputs = {name: (fakes[id(buffer)], recorder.node_of(fakes[id(buffer)])) for name, buffer in model.named_buffers()}
    with _unchanged(model, setting):
        for module in model.modules():
            module.training = training
            if forward := traceable_forward(module):
                module.forward = forward
            for table in tensor_tables(module):
                table.update({name: fakes[id(tensor)] for name, tensor in table.items() if tensor is not None})
        unread = skipping.install() if skipping else []
        with dynamo.as_if_compiling(), rng.python_fixed() as was_used, recorder.recording():
            with dispatch.reading_lists(), without_kernel_packages():
                results = model.forward(*args, **kwargs)
            uses_python_rng = was_used()
        returned = list(map(recorder.node_of, _tensors_within([results, unread])))
        for name, buffer in model.named_buffers():
            if name in inputs and buffer is not inputs[name][0]:
                facts(inputs[name][1]).input = Input(name, "buffer", replaced=True)
    graph = recorder.finish([leaf for leaf in tree_leaves(results) if isinstance(leaf, Tensor)])
    return Trace(graph, recorder.reads > 0, recorder.branched, uses_python_rng, returned + recorder.steering)


def _tensors_within(value: Any, depth: int = 4) -> Iterator[Tensor]:
    """Give the fake tensors in containers, and in the attributes of objects such as a cache."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, dispatch.FakeTensor):
            yield leaf
        elif depth and not isinstance(leaf, Tensor | nn.Module | type):
            yield from _tensors_within(list(getattr(leaf, "__dict__", {}).values()), depth - 1)
