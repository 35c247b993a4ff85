"""Running Inductor on one region."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch._dispatch.python import no_python_dispatcher
from torch._guards import TracingContext, tracing
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile.compat.autograd import base
from tpcompile.compat.dynamo import fake_mode
from tpcompile.compat.joint_graph import AnchorCollectives, Recompute
from tpcompile.compat.overlap import beside_products

_OVERLAP = {"reorder_for_compute_comm_overlap": True, "reorder_for_compute_comm_overlap_passes": [beside_products]}


def options_of_mode(mode: str) -> dict[str, Any]:
    return torch._inductor.list_mode_options(mode)


def require_compiler(device: torch.device) -> None:
    if device.type == "cpu":
        from torch._inductor import cpp_builder, exc

        try:
            cpp_builder.get_cpp_compiler()
        except exc.InvalidCxxCompiler as error:
            raise RuntimeError(
                "Inductor needs a C++ compiler on the CPU, and none was found. Install g++ or name one in CXX, "
                "or use backend='eager', which splits the model without compiling it."
            ) from error


@functools.cache
def _source_digest() -> str:
    """Hash our source for the key of Inductor's cache, which knows our ops by name alone."""
    package = Path(__file__).parents[1]  # in a checkout `passes` is a link, which `rglob` does not follow
    sources = sorted({*package.rglob("*.py"), *(package / "passes").rglob("*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _keep_strides_of_lone_cats(module: GraphModule) -> None:
    """Follow a `cat` of one tensor with a contiguous copy. Inductor gives it that tensor's strides, unlike torch."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        filled = [part for part in node.args[0] if not statically_known_true(part.meta["val"].numel() == 0)]
        if len(filled) == 1 and node.meta["val"].is_contiguous():
            with module.graph.inserting_after(node):
                copy = module.graph.call_function(torch.clone, (node,), {"memory_format": torch.contiguous_format})
            copy.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(copy, lambda user: user is not copy)  # noqa: B023
    module.recompile()


@functools.cache
def _keep_waits_when_fusing() -> None:
    """Mend Inductor before torch 2.14, for good, because a backward is compiled at its first run.

    Fusing CPU loops of different ranges there forgets that a loop reads what an all-reduce writes in place.
    """
    from torch._inductor.scheduler import SchedulerNode

    forgetting = SchedulerNode.recompute_size_and_body

    def recompute(node: Any, *args: Any, **kwargs: Any) -> None:
        forgetting(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    if torch.__version__ < "2.14":
        SchedulerNode.recompute_size_and_body = recompute  # type: ignore[method-assign, assignment]


def _without_donation() -> Any:
    """Keep backward from writing into the tensors that it saved, so that it can run twice with `retain_graph`.

    Whether it does is not in the key of Inductor's cache, so a second backward could read garbage with no error.
    With torch's own switch off, the check for such a backward fails instead.
    """
    from torch._functorch._aot_autograd import graph_compile

    return mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *args, **kwargs: [])


def compile_region(
    module: GraphModule, inputs: list[Any], recompute: Recompute | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile one region with Inductor. With `recompute`, it saves less for backward."""
    from torch._inductor.compile_fx import compile_fx

    options = options or {}
    _keep_waits_when_fusing()
    _keep_strides_of_lone_cats(module)
    if recompute or any(getattr(node.target, "namespace", None) == "tpcompile" for node in module.graph.nodes):
        options = _OVERLAP | options
    earlier: Any = options.get("joint_custom_post_pass", torch._inductor.config.joint_custom_post_pass)
    options = options | {"joint_custom_post_pass": AnchorCollectives(earlier, recompute, _source_digest())}
    settings: Any = torch.compiler.config
    partitioner: Any = torch._functorch.config
    with (
        tracing(TracingContext(fake_mode())),
        no_python_dispatcher(),
        _without_donation(),
        partitioner.patch({} if recompute is None else recompute.partitioning),
        settings.patch(cache_key_tag=settings.cache_key_tag + _source_digest()),
        torch._subclasses.fake_tensor.unset_fake_temporarily(),
    ):
        compiled: Any = compile_fx(module, inputs, config_patches=options)
    return compiled


def decorate_backward(results: Sequence[Any], decorator: Callable[..., Any]) -> bool:
    """Wrap the backward of the compiled region that gave `results`, for all its calls. False if it has none."""
    tensors = map(base, filter(torch.is_tensor, results))
    for function in (getattr(tensor.grad_fn, "_forward_cls", None) for tensor in tensors):
        if function is not None and function.__name__ == "CompiledFunction":
            function.backward = staticmethod(decorator(function.backward))
            return True
    return False
