"""The two `torch.compile` backends, and their options."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from tpcompile.compat import inductor
from tpcompile.distributed import context
from tpcompile.distributed.mesh import axes_of, device_of
from tpcompile.passes.ir.setting import FOR_A_GRAPH, Setting
from tpcompile.runtime.call.compiler import Backend
from tpcompile.runtime.call.program import region_compiler
from tpcompile.runtime.setup import planning
from tpcompile.tensors import ShardedTensor


def inductor_backend(module: GraphModule, inputs: Sequence[Any], **keywords: Any) -> Callable[..., Any]:
    """Compile for `torch.compile(..., backend="tpcompile", options={"mesh": mesh})`. Other options are Inductor's."""
    return _from_options(inputs, compiles=True, **keywords)(module, inputs)


def eager_backend(module: GraphModule, inputs: Sequence[Any], **keywords: Any) -> Callable[..., Any]:
    """Rewrite for `backend="tpcompile_eager"`, and run the result as it is."""
    return _from_options(inputs, compiles=False, **keywords)(module, inputs)


def _from_options(
    inputs: Sequence[Any], compiles: bool, options: dict[str, Any] | None = None, mode: str | None = None
) -> Backend:
    options = dict(options or {})
    mesh, own = options.pop("mesh", None), {key: options.pop(key) for key in FOR_A_GRAPH if key in options}
    if plan := planning.plan_among(inputs):
        setting = plan.setting
        if mesh is not None and axes_of(mesh) != setting.axes:
            name = next(value.shard.name for value in inputs if isinstance(value, ShardedTensor))
            raise ValueError(f"options['mesh'] is {mesh}, but {name} was parallelized over another mesh.")
    elif mesh is not None:
        setting = Setting(axes_of(mesh), device_of(mesh))
    elif context.current.call is not None:
        setting = Setting(context.current.call.axes, context.current.call.device)
    else:
        raise ValueError('The tpcompile backends need a mesh: torch.compile(..., options={"mesh": mesh}).')
    if not compiles:
        return Backend(replace(setting, compile_region=None, **own))
    inductor.require_compiler(setting.device)
    options |= inductor.options_of_mode(mode) if mode else {}
    if options.get("triton.cudagraphs"):  # each count of tokens would record graphs of its own
        own.setdefault("compact_tokens", False)
    return Backend(replace(setting, compile_region=region_compiler(setting.axes.peers, options), **own))
