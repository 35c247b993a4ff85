"""Graph breaks that Dynamo need not make, and frames behind a break that it need not compile."""

import contextlib
import logging
import operator
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import config, convert_frame
from torch._dynamo.comptime import comptime
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase, tls
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.utils import get_current_node
from torch._dynamo.variables import (
    ConstantVariable,
    StringFormatVariable,
    SymNodeVariable,
    TensorVariable,
    VariableTracker,
)
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tpcompile.compat.tracing import example_value, place_of, trace_again
from tpcompile.compat.versions import patched_if_present

#: Where a boolean mask picks rows for something other than a loss.
_must_break: set[tuple[str, bool]] = set()
RANDOM = re.compile("rand|sample|dropout|bernoulli|multinomial|normal|uniform|poisson|exponential|geometric|cauchy")
_ONLY_ASSERTS = re.compile(
    r"(LOAD_(FAST|CONST) COMPARE_OP )?(TO_BOOL )?POP_JUMP_(FORWARD_)?IF_TRUE LOAD_ASSERTION_ERROR"
)
#: How many objects of a frame's arguments are looked at. A config has a few hundred.
_MOST_OBJECTS = 1000


@contextlib.contextmanager
def avoided() -> Iterator[None]:
    logged = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")} - {None}
    patches: list[Any] = [
        config.patch(ignore_logging_functions=config.ignore_logging_functions | logged),
        patched_if_present(TensorVariable, "method_requires_grad_", _requires_grad),
        patched_if_present(TorchInGraphFunctionVariable, "call_function", _call_torch),
        patched_if_present(TensorVariable, "method_item", _item),
        patched_if_present(InstructionTranslatorBase, "_format_value", _format_value),
        patched_if_present(ShapeEnv, "allow_dynamic_output_shape_ops", property(_allows_picking)),
        patched_if_present(convert_frame.ConvertFrame, "__call__", _convert_frame),
    ]
    table = getattr(TensorVariable, "tp_methods", {})  # torch 2.16 finds these two methods here, and not by name
    ours = {"requires_grad_": _requires_grad, "item": _item}
    patches.append(mock.patch.dict(table, {name: type(table[name])(ours[name]) for name in ours.keys() & table.keys()}))
    if capturing := sys.modules.get("transformers.utils.output_capturing"):
        _originals.setdefault("install_hooks", capturing.maybe_install_capturing_hooks)
        patches.append(mock.patch.object(capturing, "maybe_install_capturing_hooks", _install_output_hooks))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


_originals: dict[str, Any] = {
    "requires_grad": getattr(TensorVariable, "method_requires_grad_", None),
    "torch": getattr(TorchInGraphFunctionVariable, "call_function", None),
    "item": getattr(TensorVariable, "method_item", None),
    "format": getattr(InstructionTranslatorBase, "_format_value", None),
    "convert": convert_frame.ConvertFrame.__call__,
}


def is_for_us() -> bool:
    """Whether Dynamo is tracing for our backend."""
    tracer = getattr(tls, "current_tx", None)
    return tracer is not None and getattr(tracer.output.compiler_fn, "__name__", "").startswith("tpcompile")


def _requires_grad(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep `requires_grad_()` of a new value in the graph, as transformers' hook on a frozen table needs.

    Dynamo would break there, because AOTAutograd loses the new leaf. We run that op between compiled regions.
    """
    value = example_value(self.as_proxy().node)
    flags = [each.as_python_constant() for each in (*args, *kwargs.values()) if isinstance(each, VariableTracker)]
    if not is_for_us() or self.source or value.requires_grad or not value.is_floating_point() or not all(flags):
        return _originals["requires_grad"](self, *args, **kwargs)
    InstructionTranslator.current_tx().output.create_proxy("call_method", "requires_grad_", (self.as_proxy(),), {})
    value.requires_grad = self.requires_grad = True
    return self


def _call_torch(self: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    """Leave `torch._check_tensor_all` to the device. torch reads the answer on the host."""
    if self.value is not torch._check_tensor_all or len(args) != 1 or kwargs or not is_for_us():
        return _originals["torch"](self, tracer, args, kwargs)
    holds = args[0].call_method(tracer, "all", [], {})
    tracer.output.create_proxy("call_function", torch._assert_async, (holds.as_proxy(),), {})
    return ConstantVariable.create(None)


def _item(self: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    """Leave a tensor as it is in `assert x.item() <= n`, which Dynamo then checks on the device."""
    ahead = " ".join(each.opname for each in tracer.instructions[tracer.instruction_pointer :][:8])
    value = example_value(self.as_proxy().node)
    compares_alike = not value.ndim and value.dtype in (torch.int64, torch.bool)
    may_be_caught = tracer.current_instruction.exn_tab_entry is not None
    if is_for_us() and _ONLY_ASSERTS.match(ahead) and compares_alike and not may_be_caught:
        return self
    return _originals["item"](self, tracer, *args, **kwargs)


def _format_value(tracer: Any, spec: Any, flags: int) -> None:
    """Leave a size symbolic in an f-string that also holds a tensor, as a check's message does. Dynamo would fix it."""
    *before, value = tracer.stack[-3:]
    if type(value) is SymNodeVariable and not (flags or spec.value) and StringFormatVariable in map(type, before):
        tracer.stack[-1] = StringFormatVariable("{}", [value], {})
    else:
        _originals["format"](tracer, spec, flags)


def _install_output_hooks(model: torch.nn.Module) -> None:
    """Add transformers' hooks for `output_hidden_states` and the like while Dynamo traces, and not in the graph."""
    if not torch.compiler.is_dynamo_compiling():
        _originals["install_hooks"](model)
    elif not getattr(model, "_output_capturing_hooks_installed", False):
        comptime(_install_now)


def _install_now(frame: Any) -> None:
    _originals["install_hooks"](frame.get_local("model")._i_will_not_complain_if_bc_breaks_VariableTracker().value)
    trace_again()


def picked_by(node: Node) -> Node | None:
    """Return the mask, if a node of Dynamo's graph is `x[mask]`."""
    mask = node.args[1] if node.target is operator.getitem else None
    return mask if isinstance(mask, Node) and getattr(example_value(mask), "dtype", None) == torch.bool else None


def _allows_picking(shapes: Any) -> bool:
    """Trace on past `logits[mask]`, and past `labels[mask]` after it. `masked_losses` then removes both."""
    node = get_current_node()
    if shapes.settings.allow_dynamic_output_shape_ops or node is None or (mask := picked_by(node)) is None:
        return bool(shapes.settings.allow_dynamic_output_shape_ops)
    source = example_value(node.all_input_nodes[0])
    extra_dims = source.ndim - example_value(mask).ndim
    if not is_for_us() or _place(node) in _must_break or node.graph is not tls.current_tx.output.tracers[0].graph:
        return False
    if source.is_floating_point():
        return extra_dims == 1 and _follows_linear(node.all_input_nodes[0])
    earlier = [other for each in node.graph.nodes if each is not node and (other := picked_by(each))]
    if extra_dims or not earlier:
        return False
    if (count := example_value(earlier[-1]).nonzero_memo) is not None:
        example_value(mask).nonzero_memo = count  # the masks will prove equal, or the frame is traced again
    return True


def _place(node: Node) -> tuple[str, bool]:
    """Inference must not change the graphs of training, because one replica may run it alone."""
    return place_of(node)[1], torch.is_grad_enabled()


def _follows_linear(node: Node) -> bool:
    while node.target is not torch.nn.functional.linear and node.all_input_nodes:
        if example_value(node).shape[-1:] != getattr(example_value(node := node.all_input_nodes[0]), "shape", ())[-1:]:
            return False
    return node.target is torch.nn.functional.linear


def break_at(picks: list[Node]) -> None:
    """Trace the frame again, with a graph break at each of these. It returns if the user has asked to capture them."""
    places = set(map(_place, picks))
    if not config.capture_dynamic_output_shape_ops and not places <= _must_break:
        _must_break.update(places)
        trace_again()


def _convert_frame(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    """Run as it is a function that was given only integers, such as one that works out positions from image sizes.

    It has nothing to split, and Dynamo would compile it again for each size that it reads.
    """
    is_random = any(map(RANDOM.search, frame.f_code.co_names))  # a graph would give tp peers one RNG state
    if not is_random and _is_bookkeeping(list(frame.f_locals.values())):
        return ConvertFrameReturn(apply_to_code=False)
    return _originals["convert"](self, frame, *args, **kwargs)


def _is_bookkeeping(values: list[Any]) -> bool:
    has_tensor = False
    for value in values:  # it grows
        if len(values) > _MOST_OBJECTS or callable(value):
            return False
        if isinstance(value, torch.Tensor):
            if type(value) is not torch.Tensor or value.is_floating_point() or value.is_complex():
                return False
            has_tensor = True
        elif isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
        elif not isinstance(value, int | float | str | None | torch.dtype | torch.device):
            if not hasattr(value, "__dict__"):
                return False
            values += vars(value).values()
    return has_tensor
