"""Trace a whole model once, on fake tensors, to plan on.

The plan decides only where weights are stored, and any plan gives the right numbers. So this trace may cut corners: it
runs plain Python across what would be graph breaks, and guesses at data-dependent values.
"""

import contextlib
import copy
import inspect
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.fx import Graph, Node

from tpcompile.capture.recorder import CannotCapture, Recorder, stand_in
from tpcompile.compat import adapters, dispatch, dynamo
from tpcompile.compat.autograd import in_custom_function
from tpcompile.compat.dispatch import FakeTensor, HigherOrderOperator, OpOverload, tree_leaves, tree_map_only
from tpcompile.compat.modules import called_in, pin_grouped_experts, tensor_tables
from tpcompile.distributed import context, rng
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import Input, ModuleCall, Origin, facts, with_value
from tpcompile.passes.ir.graph import aten, source_line

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Trace:
    graph: Graph
    #: Whether a value that depends on data was guessed.
    guessed: bool
    #: Whether the model used the generators of `random` or NumPy.
    uses_python_rng: bool


def as_arguments(inputs: Any) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def default_inputs(model: Any, rows: int = 2, tokens: int = 7, labels: bool = False) -> Arguments | None:
    """Make up inputs for a model that describes them as transformers' models do. They use no global RNG state."""
    config: Any = getattr(model, "config", None)
    name, generator = getattr(model, "main_input_name", None), torch.Generator().manual_seed(0)
    ids = torch.randint(getattr(config, "vocab_size", 2), (rows, tokens), generator=generator, device="cpu")
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    sizes: tuple[int, ...] | None
    if name == "input_ids":
        sizes = None
    elif name == "pixel_values" and isinstance(side := getattr(config, "image_size", None), int):
        sizes = (getattr(config, "num_channels", 3), side, side)
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        sizes = (config.num_mel_bins, 2 * config.max_source_positions)
    else:
        return None
    inputs = {name: ids if sizes is None else torch.randn(rows, *sizes, generator=generator, dtype=dtype, device="cpu")}
    if getattr(config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = ids.clone()
    if labels and hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None:
        inputs["labels"] = ids.clone()
    return (), inputs


class _Guessing(Recorder):
    supports_higher_order_operators = True

    def __init__(self, guess: bool, device: torch.device) -> None:
        super().__init__()
        self.guess, self.device, self.guessed = guess, device, False

    def node_of(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:  # a tensor attribute, or a global
            self.add_input(stand_in(tensor, self.device), Input("constant", "buffer"), tensor)
        return super().node_of(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, HigherOrderOperator):
            return super().__torch_dispatch__(op, types, args, kwargs)
        if op.name() != "flex_attention":
            raise CannotCapture(f"it calls {op.name()}")
        with self.recording():  # it has the same heads and the same products
            result = aten.scaled_dot_product_attention.default(*args[:3], enable_gqa=True)
            return result, result[..., 0].float(), result[..., 0].float()

    def run_op(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except dispatch.NEEDS_DATA:
            self.guessed = True
        if op in (aten._local_scalar_dense.default, aten.item.default):
            return (
                self.guess
                if args[0].dtype == torch.bool
                else (float if args[0].is_floating_point() else int)(self.guess)
            )
        if op in (aten.is_nonzero.default, aten.equal.default, aten.allclose.default):
            return self.guess
        with dispatch.without_modes():
            ones = tree_map_only(FakeTensor, lambda t: torch.ones(t.shape, dtype=t.dtype), (args, kwargs))
            result = op(*ones[0], **ones[1])
        return tree_map_only(Tensor, lambda tensor: stand_in(tensor, self.device), result)

    def add_call(self, target: Any, args: Any, kwargs: Any, result: Any) -> Node:
        node = super().add_call(target, args, kwargs, result)
        if isinstance(target, OpOverload) and torch.Tag.dynamic_output_shape in target.tags:
            with_value(node, result)
        return node


class _Locating(_Guessing):
    """It reads from Python's stack what Dynamo would tell: modules, source line and checkpoint."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__(False, device)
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
        with torch.set_grad_enabled(torch.is_grad_enabled() or in_custom_function()):  # which passes gradients
            return super().add_call(target, args, kwargs, result)

    def _number(self, frame: FrameType) -> int:
        return self.frames.setdefault(id(frame), (frame, len(self.frames)))[1]


@contextlib.contextmanager
def _unchanged(model: nn.Module, setting: Setting) -> Iterator[None]:
    """Give every module containers of its own and no hooks, so that nothing of the trace stays behind."""
    states = [(module, vars(module).copy()) for module in model.modules()]
    for module, state in states:
        for name, value in state.items():
            if isinstance(value, dict | list | set):
                vars(module)[name] = type(value)() if "_hooks" in name else copy.copy(value)
    unpin = pin_grouped_experts(model, every=setting.deals_experts)
    try:
        yield
    finally:
        unpin()
        for module, state in states:
            vars(module).clear()
            vars(module).update(state)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence warnings and logs. The real call will repeat those that matter."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def trace(model: nn.Module, call: Arguments, setting: Setting) -> list[Trace]:
    """Return prepared, dense graphs of the model in training mode: one, or two if it branches on data."""
    traces, errors = [], []
    for guess in (False, True):
        with (
            _quiet(),
            torch.inference_mode(False),
            torch.no_grad(),
            dispatch.FakeTensorMode(allow_non_fake_inputs=True),
        ):
            recorder = _Guessing(guess, setting.device)
            try:
                traced = _record(model, call, recorder, setting)
                graph = traced.graph
                # Whatever nothing uses counts as a result, since results may be returned in objects of any class.
                unused = [node for node in graph.nodes if node.op == "call_function" and not node.users]
                graph.output_node().args = ([*graph.output_node().all_input_nodes, *unused],)
                with dispatch.without_autocast():
                    traces.append(replace(traced, graph=pipeline.run(pipeline.PREPARE, graph, setting)))
            except Exception as error:
                errors.append(error)
        if not recorder.guessed:
            break
    if not traces:
        raise errors[0]
    return traces


def trace_step(model: nn.Module, call: Arguments, setting: Setting) -> Trace:
    """Capture a training step in the fake mode in force, with each node's place in the model."""
    with _quiet():
        return _record(model, call, _Locating(model, setting.device), setting)


def _record(model: nn.Module, call: Arguments, recorder: _Guessing, setting: Setting) -> Trace:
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
            fake(leaf, Input("argument"))
    with dispatch.without_modes():  # an argument such as a cache is changed by the call
        args, kwargs = copy.deepcopy(call, dict(fakes))
    inputs = {name: (fakes[id(buffer)], recorder.node_of(fakes[id(buffer)])) for name, buffer in model.named_buffers()}
    with _unchanged(model, setting):
        for module in model.modules():
            module.training = True
            if adapters.wraps_parameter(module):
                module.forward = adapters.forward_of(module)
            for table in tensor_tables(module):
                table.update({name: fakes[id(tensor)] for name, tensor in table.items() if tensor is not None})
        with dynamo.as_if_compiling(), rng.python_fixed() as was_used, recorder.recording():
            results = model.forward(*args, **kwargs)
            uses_python_rng = was_used()
        for name, buffer in model.named_buffers():
            if name in inputs and buffer is not inputs[name][0]:
                facts(inputs[name][1]).input = Input(name, "buffer", replaced=True)
    graph = recorder.finish([leaf for leaf in tree_leaves(results) if isinstance(leaf, Tensor)])
    return Trace(graph, recorder.guessed, uses_python_rng)
