"""Compiling a region whose rows differ from call to call, as an expert's do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch.fx import GraphModule

from tpcompile.compat.dynamo import mark_dynamic, with_own_code


def _if_compiled(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    return function(*inputs) if torch.compiler.is_dynamo_compiling() else None


def _without_global_state(guards: Sequence[Any]) -> list[bool]:
    """The graph that holds the region has those guards. A recomputation runs under other torch function modes."""
    return [guard.guard_type not in ("GLOBAL_STATE", "TORCH_FUNCTION_STATE") for guard in guards]


def compile_for_any_rows(
    module: GraphModule, varying: Sequence[int], backend: Callable[..., Any]
) -> Callable[..., Any]:
    """Compile a graph whose `varying` inputs have other rows in each call. Dynamo guards what that assumes.

    Two versions of it may save different tensors, so a checkpoint's recomputation must take the one that forward took.
    That is the oldest that fits, where Dynamo would take the one that was last used.
    """
    by_grad_mode: dict[bool, list[Callable[..., Any]]] = {False: [], True: []}
    options: dict[str, Any] = {"guard_filter_fn": _without_global_state}

    def run(*inputs: Any) -> Any:
        if len(inputs[varying[0]]) < 2:  # Dynamo would compile for each of these sizes
            return module.forward(*inputs)
        for at in varying:
            mark_dynamic(inputs[at], 0)
        versions = by_grad_mode[torch.is_grad_enabled()]
        for version in versions:
            if (results := version(module.forward, inputs)) is not None:
                return results
        new = with_own_code(_if_compiled, f"rows_{id(module):x}")
        compiled = torch.compile(new, backend=backend, fullgraph=True, dynamic=False, options=dict(options))
        if (results := compiled(module.forward, inputs)) is None:  # the user's stance forbids compiling
            return module.forward(*inputs)
        versions.append(torch._dynamo.run(new))
        return results

    return run
