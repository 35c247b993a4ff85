"""The dispatcher: ops and their schemas, modes, fake tensors, pytrees, and kernels with no public name."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor, functional_tensor
from torch.utils import _python_dispatch, _pytree

TorchDispatchMode = _python_dispatch.TorchDispatchMode
FakeTensor, FakeTensorMode, is_fake = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode, fake_tensor.is_fake
#: What a fake tensor raises for an op whose result, or its shape, depends on values.
NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
#: The format that a kernel gives its result.
memory_format_of = torch._prims_common.suggest_memory_format
is_surely_contiguous = torch._prims_common.is_contiguous_or_false
#: `(input, weight, bias, activation, its scalars, its algorithm)`, or `None` in a build without oneDNN.
onednn_linear = torch.ops.mkldnn._linear_pointwise.default if torch.backends.mkldnn.is_available() else None
is_batched = torch._C._functorch.is_functorch_wrapped_tensor

without_modes, without_top_mode = _python_dispatch._disable_current_modes, _python_dispatch._pop_mode_temporarily
without_autocast, without_torch_function = torch._C._DisableAutocast, torch._C.DisableTorchFunctionSubclass

tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_flatten_with_path = _pytree.tree_flatten_with_path
tree_leaves_with_path, keystr = _pytree.tree_leaves_with_path, _pytree.keystr

assert_async, chunk_cat = torch._assert_async, torch._chunk_cat
foreach_copy, foreach_norm = torch._foreach_copy_, torch._foreach_norm
scaled_mm, scaled_grouped_mm = torch._scaled_mm, torch._scaled_grouped_mm
#: The scaled product as an op, and from torch 2.16 on, for CUDA, one that adds to a result and its twin in place.
SCALED_MM = torch.ops.aten._scaled_mm.default
SCALED_ADDMM, SCALED_ADDMM_ = (
    getattr(torch.ops.aten, name).default if hasattr(torch.ops.aten, name) else None
    for name in ("_scaled_addmm", "_scaled_addmm_")
)
unsafe_view = torch.ops.aten._unsafe_view
GROUPED_KERNEL, SCALED_GROUPED_KERNEL = torch.ops.aten._grouped_mm, torch.ops.aten._scaled_grouped_mm


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Let dispatch modes see composite ops, such as `linear`, whole."""
    with enable_python_dispatcher(), torch._C._AutoDispatchBelowAutograd():
        yield


@contextlib.contextmanager
def outside_inference() -> Iterator[None]:
    """Make ordinary tensors within inference mode, and leave autograd and the dispatcher as they are."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    with torch.inference_mode(False), torch.no_grad(), torch._C._ForceDispatchKeyGuard(*keys):
        yield


def autocast_dtype(device: str) -> torch.dtype | None:
    """Return the dtype of autocast on this kind of device, or `None` if it is off."""
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def callers_autocast(device: str) -> torch.dtype | None:
    """In a dispatch mode, where autocast counts as off: return the dtype that it had when the op was called."""
    with torch.overrides.enable_reentrant_dispatch():
        return autocast_dtype(device)


def is_being_compiled(tensor: torch.Tensor) -> bool:
    """Whether AOTAutograd is tracing the op that was given this tensor, so that Inductor will get the result."""
    return isinstance(tensor, functional_tensor.FunctionalTensor)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_mutable(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


@functools.cache
def _written_places(op: OpOverload) -> list[tuple[int, str, int | None]]:
    """Return the place and name of each argument that may be written, and the place of the flag that decides it.

    The norms' schemas do not say that they write their running statistics.
    """
    arguments = list(enumerate(op._schema.arguments))
    flag = next((at for at, each in arguments if each.name in ("training", "use_input_stats")), None)
    if op.namespace == "aten" and flag is not None and not op._schema.is_mutable and "functional" not in op.__name__:
        return [(at, each.name, flag) for at, each in arguments if each.name in ("running_mean", "running_var")]
    return [(at, each.name, None) for at, each in arguments if each.alias_info and each.alias_info.is_write]


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    places = _written_places(op)
    return [args[at] if at < len(args) else kwargs.get(name) for at, name, flag in places if flag is None or args[flag]]


def written_names(op: OpOverload) -> list[str]:
    """Return the names of the arguments that the op's schema says it writes."""
    return [name for _, name, flag in _written_places(op) if flag is None]


def out_of_place(op: OpOverload) -> OpOverload | None:
    """Return the ATen op that has this one's name without its last underscore, if there is one."""
    return getattr(getattr(torch.ops.aten, op.overloadpacket.__name__[:-1], None), op._overloadname, None)


def as_op(op: Any) -> OpOverload | OpOverloadPacket | None:
    """Return the torch op that a `custom_op` stands for, an op as it is, and `None` for anything else."""
    op = getattr(op, "_opoverload", op)
    return op if isinstance(op, OpOverload | OpOverloadPacket) else None


def run_composite(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a composite op as its parts, or return `NotImplemented`. Inference mode hands subclasses such ops whole."""
    if not op._can_decompose():
        return NotImplemented
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False):
        return op.decompose(*args, **kwargs)


def reading_lists() -> contextlib.AbstractContextManager[Any]:
    """Let `torch.tensor` take a list of fake tensors, whose memory it would read."""

    def tensor(data: Any, *args: Any, make: Any = torch.tensor, **kwargs: Any) -> Any:
        return make(
            tree_map_only(torch.Tensor, torch.Tensor.item, data) if isinstance(data, list) else data, *args, **kwargs
        )

    return mock.patch.object(torch, "tensor", tensor)
