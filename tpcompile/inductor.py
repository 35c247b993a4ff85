"""Running Inductor on one region."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch._dispatch.python import no_python_dispatcher
from torch._guards import TracingContext, tracing
from torch.fx import GraphModule

from tpcompile.dynamo import fake_mode
from tpcompile.pinning import PinCollectives

#: Start each collective as early, and wait for it as late, as the graph's edges allow. Weight gradients then run beside
#: the input gradient's all-reduce. These two passes read no timings, and keep collectives in the graph's order.
_OVERLAP = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}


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
    """Inductor's cache knows our ops by name alone, so its key must also follow their code."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def compile_region(module: GraphModule, inputs: list[Any], options: dict[str, Any] | None = None) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    options = options or {}
    if any(getattr(node.target, "namespace", None) == "tpcompile" for node in module.graph.nodes):
        earlier = options.get("joint_custom_post_pass", torch._inductor.config.joint_custom_post_pass)
        options = _OVERLAP | options | {"joint_custom_post_pass": PinCollectives(earlier)}
    settings: Any = torch.compiler.config
    with (
        tracing(TracingContext(fake_mode())),
        no_python_dispatcher(),
        settings.patch(cache_key_tag=settings.cache_key_tag + _source_digest()),
        torch._subclasses.fake_tensor.unset_fake_temporarily(),
    ):
        compiled: Any = compile_fx(module, inputs, config_patches=options)
    return compiled


def decorate_backward(results: Sequence[Any], decorator: Callable[..., Any]) -> bool:
    """Wrap the backward of the compiled region that gave `results`, for all its calls. False if it has none."""
    tensors = (tensor if tensor._base is None else tensor._base for tensor in results if torch.is_tensor(tensor))
    for function in (getattr(tensor.grad_fn, "_forward_cls", None) for tensor in tensors):
        if function is not None and function.__name__ == "CompiledFunction":
            function.backward = staticmethod(decorator(function.backward))
            return True
    return False
