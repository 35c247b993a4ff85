"""`parallelize`, and reading a parallelized model."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from tpcompile.capture.inputs import as_arguments, default_inputs
from tpcompile.capture.snapshot import can_undo
from tpcompile.capture.trace import Trace
from tpcompile.checkpoint import lazy_models
from tpcompile.compat import dynamo
from tpcompile.compat.dispatch import tree_map_only
from tpcompile.compat.modules import uncompiled
from tpcompile.distributed import context
from tpcompile.distributed.agreement import require_agreement, together
from tpcompile.distributed.mesh import axes_of, device_of
from tpcompile.integrations.installed import install
from tpcompile.ops import scaling
from tpcompile.passes.ir.setting import Options, Setting, taking_options
from tpcompile.passes.planner import stages
from tpcompile.passes.planner.overrides import resolve
from tpcompile.passes.planner.plan import Override
from tpcompile.runtime.call import progress
from tpcompile.runtime.call.compiler import Backend
from tpcompile.runtime.call.model import ModelRuntime
from tpcompile.runtime.call.program import region_compiler
from tpcompile.runtime.setup import quantized, refusals
from tpcompile.runtime.setup.planning import Plan, plan_of
from tpcompile.runtime.setup.sharding import fill_quantized, shard_parameters
from tpcompile.tensors.sharded import ShardedTensor, stored_bytes

Model = TypeVar("Model", bound=nn.Module)


@taking_options
def parallelize(
    model: Model,
    mesh: DeviceMesh,
    *,
    example_inputs: tuple[Any, ...] | Mapping[str, Any] | None = None,
    backend: Literal["inductor", "eager"] | None = "inductor",
    overrides: Mapping[str, Override] | None = None,
    **options: Any,
) -> Model:
    """Split a dense model over `mesh` and compile it, in place. Every rank of the mesh must call this.

    The model keeps its class, names and shapes, and takes rank 0's weights and buffers. tp peers must be given the same
    batch, and dp peers different ones. If this raises, the model is as it was.

    Args:
        example_inputs: arguments or keyword arguments to plan on. By default they are made up from a transformers
            config, or else the plan waits for the first call.
        backend: `"eager"` runs the rewritten graph as it is. `None` only shards, and you call `torch.compile`.
        overrides: name patterns, each with `"column"`, `"row"`, `"replicate"` or a `VocabLayout`.
    """
    axes, device, chosen = axes_of(mesh), device_of(mesh), Options(**options)
    given = {"backend": backend, "overrides": overrides} | vars(chosen)
    with lazy_models.on_meta(model, axes) as unread, quantized.standing_in(model) as in_4_bits:
        together(axes, "parallelize", lambda: refusals.check(model, backend, chosen, device))
        blank = {"the 4-bit weights without values": sum(weight.is_meta for *_, weight in in_4_bits.values())}
        require_agreement(given | refusals.description(model) | blank, axes)
        compile_region = region_compiler(axes.peers) if backend == "inductor" else None
        setting = Setting(axes, device, compile_region=compile_region, **options)
        plan = Plan(setting, resolve(model, overrides or {}, axes.tp.size), mesh, given)
        plan.stages = stages.by_module(model, axes.pp.size)
        with progress.doing("planning how to split the model"):
            plan.adopt_together(together(axes, "parallelize", lambda: _early_traces(model, example_inputs, plan)))
        plan.require_same(name for name, _ in model.named_parameters() if name in plan.decisions)
        if setting.offload:
            together(axes, "parallelize", lambda: refusals.require_room_on_host(model, plan))
        with progress.doing("sharding the weights"):
            shard_parameters(model, plan)
            fill_quantized(in_4_bits, plan)
            scaling.store(model.parameters())
        with progress.doing("reading the weights"):
            lazy_models.read_shards(model, unread)
    install(ModelRuntime(model, plan, backend and Backend(setting)))
    refusals.refuse_later_wrappers()
    return model


def full_state_dict(model: nn.Module | Optimizer) -> dict[str, Any]:
    """Return a model's or an optimizer's dense `state_dict`, on every rank. Tied weights stay one. A collective."""
    dense: dict[int, Tensor] = {}

    def gathered(tensor: ShardedTensor) -> Tensor:
        if id(tensor.shard) not in dense:
            dense[id(tensor.shard)] = tensor.full_tensor()
        return dense[id(tensor.shard)]

    state = (uncompiled(model) if isinstance(model, nn.Module) else model).state_dict()
    state.update(tree_map_only(ShardedTensor, gathered, dict(state)))
    return state


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Leave the gradients of the forwards inside this block unaveraged, until the first backward of one outside it.

    For accumulation: it saves a reduce-scatter for each block and micro-batch, and holds each gradient's whole tp slice
    meanwhile. Reading such a gradient averages it then, and is a collective.
    """
    with context.changed("no_sync", (*context.current.no_sync, plan_of(model, "no_sync"))):
        yield


def summary(model: nn.Module) -> str:
    """Return a few lines on how a parallelized model is split. It starts no collective."""
    plan = plan_of(model, "summary")
    sizes: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
    for name, parameter in model.named_parameters():
        decision = plan.decisions.get(name)
        label = "replicated over tp" if decision or plan.setting.axes.tp.size == 1 else "not planned yet"
        if decision and decision.by_experts:
            label = "experts, dealt over dp"
        elif decision and decision.cut:
            label = f"{decision.pattern}, {decision.role}" if decision.role != "vocabulary" else decision.role
        for index, amount in enumerate((1, parameter.numel() * parameter.itemsize, stored_bytes(parameter))):
            sizes[label][index] += amount
    sizes["all"] = [sum(column) for column in zip(*sizes.values(), strict=True)]
    heading = f"plan for {plan.setting.axes.sizes}"
    rows = [
        f"  {label:22}{count:8}{dense / 2**20:12.2f}{own / 2**20:15.2f}" for label, (count, dense, own) in sizes.items()
    ]
    if plan.setting.axes.pp.size > 1:
        rows += _stages(model, plan)
    if (replicas := plan.setting.axes.dp_replicate.size) > 1:
        rows.append(f"  on each of {replicas} replicas")
    return "\n".join([f"{heading:24}{'tensors':>8}{'dense MiB':>12}{'this rank MiB':>15}", *rows])


def _stages(model: nn.Module, plan: Plan) -> Iterator[str]:
    """Give a line for each stage, with the runs of modules that it stores."""
    runs: dict[int, list[str]] = defaultdict(list)
    named = model.named_parameters()
    for stage, run in itertools.groupby(named, lambda pair: plan.layout(pair[0], pair[1].shape).stage):
        first, *others = dict.fromkeys(re.sub(r"(?<=\.\d)(\d*)\..*|\.\w+$", r"\1", name) for name, _ in run)
        runs[stage].append(f"{first} to {others[-1]}" if others else first)
    for stage in sorted(runs):
        yield f"  stage {stage}{' (this rank)' * (stage == plan.setting.axes.pp.rank)}: {', '.join(runs[stage])}"


def _early_traces(model: nn.Module, example_inputs: Any, plan: Plan) -> list[Trace] | None:
    with dynamo.settings(limit_is_error=False):
        try:
            call = default_inputs(model) if example_inputs is None else as_arguments(example_inputs)
            return None if call is None or not can_undo(model) else plan.traces_of(model, call)
        except Exception as error:
            if example_inputs is None:  # the inputs were our guess, so the first call gets its turn
                return None
            raise ValueError(
                f"The model cannot be traced on example_inputs: {type(error).__name__}: {error}"
            ) from error
