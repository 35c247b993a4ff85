"""Trace a whole model once, on fake tensors, to plan on.

The plan decides only where weights are stored, and any plan gives the right numbers. So this trace may cut corners: it
runs plain Python across what would be graph breaks, and guesses at data-dependent values.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx import Graph, Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tpcompile.capture.recorder import Recorder, stand_in
from tpcompile.passes import pipeline
from tpcompile.passes.graph import Input, Setting, aten

Call = tuple[tuple[Any, ...], dict[str, Any]]


def default_inputs(model: nn.Module) -> Call | None:
    """Inputs for a model that describes them as transformers' models do."""
    config, name = getattr(model, "config", None), getattr(model, "main_input_name", None)
    ids = torch.zeros(2, 7, dtype=torch.int64)
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    if name == "input_ids":
        inputs = {name: ids}
    elif name == "pixel_values" and isinstance(size := getattr(config, "image_size", None), int):
        inputs = {name: torch.zeros(2, getattr(config, "num_channels", 3), size, size, dtype=dtype)}
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        inputs = {name: torch.zeros(2, config.num_mel_bins, 2 * config.max_source_positions, dtype=dtype)}  # type: ignore[union-attr]
    else:
        return None
    return (), inputs | ({"decoder_input_ids": ids.clone()} if getattr(config, "is_encoder_decoder", False) else {})


class _Guessing(Recorder):
    def __init__(self, guess: bool, device: torch.device) -> None:
        super().__init__()
        self.guess, self.device, self.guessed = guess, device, False

    def node_of(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:  # a tensor attribute, or a global
            with self.paused():
                self.add_input(stand_in(tensor, self.device), Input("constant", "buffer"), tensor)
        return super().node_of(tensor)

    def run_op(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            self.guessed = True
        if op in (aten._local_scalar_dense.default, aten.item.default):
            return (
                self.guess
                if args[0].dtype == torch.bool
                else (float if args[0].is_floating_point() else int)(self.guess)
            )
        if op in (aten.is_nonzero.default, aten.equal.default, aten.allclose.default):
            return self.guess
        with _disable_current_modes():
            ones = tree_map_only(FakeTensor, lambda t: torch.ones(t.shape, dtype=t.dtype), (args, kwargs))
            result = op(*ones[0], **ones[1])
        return tree_map_only(Tensor, lambda tensor: stand_in(tensor, self.device), result)

    def add_call(self, target: Any, args: Any, kwargs: Any, result: Any) -> Node:
        node = super().add_call(target, args, kwargs, result)
        if isinstance(target, OpOverload) and torch.Tag.dynamic_output_shape in target.tags:
            node.meta["val"] = result
        return node


@contextlib.contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    """Give every module containers of its own and no hooks, so that nothing of the trace stays behind."""
    states = [(module, vars(module).copy()) for module in model.modules()]
    for module, state in states:
        for name, value in state.items():
            if isinstance(value, dict | list | set):
                vars(module)[name] = type(value)() if "_hooks" in name else copy.copy(value)
    try:
        yield
    finally:
        for module, state in states:
            vars(module).clear()
            vars(module).update(state)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Whatever is worth saying, the real call will say."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def _as_if_compiling() -> Iterator[None]:
    """Models then take the paths that they will take under Dynamo, which avoid reading data."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def trace(model: nn.Module, call: Call, setting: Setting) -> list[Graph]:
    """Dense graphs of the model in training mode: one, or two if it branches on data."""
    graphs, errors = [], []
    for guess in (False, True):
        with _quiet(), torch.inference_mode(False), torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
            recorder = _Guessing(guess, setting.device)
            try:
                graph = _record(model, call, recorder)
                with torch._C._DisableAutocast():
                    graphs.append(pipeline.run(pipeline.PREPARE, graph, setting))
            except Exception as error:
                errors.append(error)
        if not recorder.guessed:
            break
    if not graphs:
        raise errors[0]
    return graphs


def _record(model: nn.Module, call: Call, recorder: _Guessing) -> Graph:
    fakes: dict[int, Any] = {}

    def fake(tensor: Tensor, given: Input) -> Tensor:
        if id(tensor) not in fakes:
            fakes[id(tensor)] = stand_in(tensor, recorder.device)
            recorder.add_input(stand_in(tensor, recorder.device), given, fakes[id(tensor)])
        return fakes[id(tensor)]

    for name, parameter in model.named_parameters():
        fake(parameter, Input(name, "weight"))
    for name, buffer in model.named_buffers():
        fake(buffer, Input(name, "buffer"))
    for leaf in tree_leaves(call):
        if isinstance(leaf, Tensor):
            fake(leaf, Input("argument"))
    with _disable_current_modes():  # an argument such as a cache is changed by the call
        args, kwargs = copy.deepcopy(call, dict(fakes))
    with _unchanged(model):
        for module in model.modules():
            module.training = True
            for table in (module._parameters, module._buffers):
                table.update({name: fakes[id(tensor)] for name, tensor in table.items() if tensor is not None})
        with _as_if_compiling(), recorder.recording():
            results = model.forward(*args, **kwargs)
    # Whatever nothing uses counts as a result, since results may be returned in objects of any class.
    graph = recorder.finish([leaf for leaf in tree_leaves(results) if isinstance(leaf, Tensor)])
    unused = [node for node in graph.nodes if node.op == "call_function" and not node.users]
    graph.output_node().args = ([*graph.output_node().args[0], *unused],)
    return graph
