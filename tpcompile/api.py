"""`parallelize`, and reading a parallelized model."""

from __future__ import annotations

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tpcompile import collectives, pieces
from tpcompile.backend import Backend, region_compiler
from tpcompile.calls import Runtime
from tpcompile.capture import dynamo
from tpcompile.capture.trace import as_call, default_inputs, trace
from tpcompile.deferred import DeferredTensor
from tpcompile.layout import Axes, VocabLayout
from tpcompile.mesh import axes_of, device_of
from tpcompile.overrides import resolve
from tpcompile.passes.graph import Setting
from tpcompile.passes.plan import Override
from tpcompile.planning import Plan, plan_of, require_agreement
from tpcompile.sharded import Shard, ShardedTensor, stored_bytes
from tpcompile.split import SplitTensor, unwrap

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    *,
    example_inputs: tuple[Any, ...] | Mapping[str, Any] | None = None,
    backend: Literal["inductor", "eager"] | None = "inductor",
    overrides: Mapping[str, Override] | None = None,
    param_dtype: torch.dtype | None = None,
    sequence_parallel: bool = False,
    keep_weights: bool = False,
    keep_logits: bool = False,
    strict: bool = False,
) -> Model:
    """Split a dense model over `mesh` and compile it, in place. Every rank of the mesh must call this.

    The model keeps its class, names and shapes, and takes rank 0's weights and buffers. tp peers must be given the same
    batch, and dp peers different ones. If this raises, the model is as it was.

    Args:
        example_inputs: arguments or keyword arguments to plan on. By default they are made up from a transformers
            config, or else the plan waits for the first call.
        backend: `"eager"` runs the rewritten graph as it is. `None` only shards, and you call `torch.compile`.
        overrides: name patterns, each with `"column"`, `"row"`, `"replicate"` or a `VocabLayout`.
        param_dtype: gather and multiply weights in this dtype. They are stored, reduced and stepped in their own.
        sequence_parallel: cut norms, dropout and the residual stream by tokens over tp, which saves activations.
        keep_weights: keep gathered weights from forward to backward, which saves one gather over dp and costs memory.
        keep_logits: always return plain logits, at the cost of gathering them.
        strict: make it an error to gather a weight that is split over tp.
    """
    axes, device = axes_of(mesh), device_of(mesh)
    _check_options(model, backend, param_dtype, device)
    options = {"backend": backend, "overrides": overrides, "param_dtype": param_dtype}
    flags: dict[str, Any] = {
        "sequence_parallel": sequence_parallel,
        "keep_weights": keep_weights,
        "keep_logits": keep_logits,
        "strict": strict,
    }
    require_agreement(options | flags | _description(model), axes)
    setting = Setting(axes, device, compile_region=region_compiler(axes) if backend == "inductor" else None, **flags)
    plan = Plan(setting, resolve(model, overrides or {}, axes.tp.size))
    _plan_early(plan, model, example_inputs)
    require_agreement({f"the cut of {name}": decision.cut for name, decision in plan.decisions.items()}, axes)
    _shard(model, plan)
    half = param_dtype if param_dtype in (torch.bfloat16, torch.float16) else None
    Runtime(model, plan, backend and Backend(setting), half).install()
    return model


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The dense `state_dict`, on every rank. Tied weights stay one tensor. A collective."""
    state, dense = model.state_dict(), {}
    for key, value in state.items():
        if isinstance(value, ShardedTensor):
            if id(value.shard) not in dense:
                dense[id(value.shard)] = value.full_tensor()
            state[key] = dense[id(value.shard)]
    return state


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Leave the gradients of the forwards inside this block unaveraged, until the first backward of one outside it.

    For accumulation: it saves a reduce-scatter for each block and micro-batch, and holds each gradient's whole tp slice
    meanwhile. Reading such a gradient averages it then, and is a collective.
    """
    plan = plan_of(model, "no_sync")
    before, plan.defers_averaging = plan.defers_averaging, True
    try:
        yield
    finally:
        plan.defers_averaging = before


def summary(model: nn.Module) -> str:
    """A few lines on how a parallelized model is split. It starts no collective."""
    plan = plan_of(model, "summary")
    sizes: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
    for name, parameter in model.named_parameters():
        decision = plan.decisions.get(name)
        label = "replicated over tp" if decision or plan.setting.axes.tp.size == 1 else "not planned yet"
        if decision and decision.cut:
            label = f"{decision.pattern}, {decision.role}" if decision.role != "vocabulary" else decision.role
        for index, amount in enumerate((1, parameter.numel() * parameter.itemsize, stored_bytes(parameter))):
            sizes[label][index] += amount
    sizes["all"] = [sum(column) for column in zip(*sizes.values(), strict=True)]
    heading = f"plan for dp={plan.setting.axes.dp.size} × tp={plan.setting.axes.tp.size}"
    replicas = plan.setting.axes.dp_replicate.size
    rows = [
        f"  {label:22}{count:8}{dense / 2**20:12.2f}{own / 2**20:15.2f}" for label, (count, dense, own) in sizes.items()
    ]
    return "\n".join(
        [f"{heading:24}{'tensors':>8}{'dense MB':>12}{'this rank MB':>15}", *rows]
        + [f"  on each of {replicas} replicas"] * (replicas > 1)
    )


def local_logits(logits: Tensor) -> tuple[Tensor, VocabLayout]:
    """This rank's columns of a model's logits, and their layout. Differentiable, and nothing is gathered.

    Logits that are already whole come back as they are, with a layout of one width.
    """
    if isinstance(logits, DeferredTensor):
        logits = logits.computed()
    if not isinstance(logits, SplitTensor):
        return logits, VocabLayout([logits.shape[-1]])
    cut, rank = logits.placement.cut, logits.placement.axis.rank
    if cut.dim != logits.ndim - 1 or not cut.is_consecutive:
        raise ValueError(f"local_logits needs logits that are split on their last dimension, but got {logits!r}.")
    local = unwrap(logits)
    if all(cut.widths):
        return local, VocabLayout(cut.widths)
    widths = [max(1, width) for width in cut.widths]
    return torch.nn.functional.pad(local, (0, widths[rank] - cut.widths[rank])), VocabLayout(widths, cut.size)


def _check_options(
    model: nn.Module, backend: str | None, param_dtype: torch.dtype | None, device: torch.device
) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"parallelize needs an nn.Module, but got {type(model).__name__}. Call parallelize(model, mesh)."
        )
    if backend not in ("inductor", "eager", None):
        raise ValueError(f"backend must be 'inductor', 'eager' or None, but is {backend!r}.")
    for name, module in model.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) or hasattr(module, "_orig_mod"):
            raise ValueError(f"{name or 'The model'} is wrapped in {type(module).__name__}. Pass the plain model.")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, ShardedTensor):
            raise ValueError(
                f"The model is already parallelized: {name} is sharded. To change the mesh, load "
                "tpcompile.full_state_dict(model) into a new dense model and parallelize that."
            )
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided or parameter.is_quantized:
            raise ValueError(
                f"{name} is a {type(parameter).__name__} with layout {parameter.layout} and dtype {parameter.dtype}. "
                "Only plain, dense parameters can be sharded: not quantized, sparse, lazy or already distributed ones."
            )
        if param_dtype not in (None, torch.bfloat16, torch.float16, parameter.dtype) and parameter.is_floating_point():
            raise ValueError(
                f"param_dtype must be bfloat16, float16 or {name}'s own {parameter.dtype}, not {param_dtype}."
            )
    if backend == "inductor":
        dynamo.check_inductor(device)


def _description(model: nn.Module) -> dict[str, Any]:
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {
        name: (tuple(t.shape), t.dtype, "trainable" if t.requires_grad else "frozen", "meta" if t.is_meta else "real")
        for name, t in tensors
    }


def _plan_early(plan: Plan, model: nn.Module, example_inputs: Any) -> None:
    call = default_inputs(model) if example_inputs is None else as_call(example_inputs)
    if call is None:
        return
    with dynamo.settings(limit_is_error=False):
        try:
            graphs = trace(model, call, plan.setting)
        except Exception as error:
            if example_inputs is None:  # the inputs were our guess, so the first call gets its turn
                return
            raise ValueError(
                f"The model cannot be traced on example_inputs: {type(error).__name__}: {error}"
            ) from error
    plan.adopt(graphs)


@torch.no_grad()
def _shard(model: nn.Module, plan: Plan) -> None:
    axes, device = plan.setting.axes, plan.setting.device
    replaced: dict[Tensor | None, Any] = {}
    for name, parameter in model.named_parameters():
        layout = plan.layout(name, parameter.shape)
        if parameter.is_meta:
            piece = torch.zeros(layout.piece_numel, dtype=parameter.dtype, device=device)
        else:
            piece = pieces.piece_of(_rank_zeros(parameter, axes, device), layout)
        shard = Shard(piece, layout, name, plan, from_meta=parameter.is_meta)
        sharded: Any = nn.Parameter(ShardedTensor(shard), parameter.requires_grad)
        vars(sharded).update({key: value for key, value in vars(parameter).items() if key not in vars(sharded)})
        hooks = parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}
        parameter.grad = None
        with contextlib.suppress(RuntimeError):  # the same object, so that an optimizer made earlier still holds it
            torch.utils.swap_tensors(parameter, sharded)
            sharded = parameter
            sharded._backward_hooks = sharded._post_accumulate_grad_hooks = None
        if sharded is not parameter:
            replaced[parameter] = sharded
        sharded.average_dense_gradients()
        for register, old in zip(
            (sharded.register_hook, sharded.register_post_accumulate_grad_hook), hooks, strict=True
        ):
            for hook in old.values():
                register(hook)
    if replaced:
        warnings.warn(
            f"{len(replaced)} parameters are held by an autograd graph or by torch.compile, so they were replaced "
            "by new objects. Make the optimizer after parallelize.",
            stacklevel=4,
        )
    replaced |= {buffer: _rank_zeros(buffer, axes, device) for buffer in model.buffers() if not buffer.is_meta}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: replaced[tensor] for name, tensor in table.items() if tensor in replaced})


def _rank_zeros(tensor: Tensor, axes: Axes, device: torch.device) -> Tensor:
    return collectives.broadcast(tensor.to(device), *axes.active)
