"""Running Inductor on one region."""

import ast
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch._dispatch.python import no_python_dispatcher
from torch._guards import TracingContext, tracing
from torch._inductor import comms, utils
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass
from torch.fx import GraphModule

from tpcompile.compat import crashes, miscompiles
from tpcompile.compat.autograd import base
from tpcompile.compat.dynamo import fake_mode

#: What our passes on Inductor's own graphs build on.
contains_collective, contains_wait = utils.contains_collective, utils.contains_wait
raise_collectives, sink_waits = comms.raise_comms, comms.sink_waits
#: The folders that define our ops, all that those import, and the passes that Inductor runs. The other passes' work
#: is in the key as the region's graph.
_TRACED = ("compat", "distributed", "tensors", "ops", "passes/joint")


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


def digest_of(package: Path) -> str:
    """Hash the code that can run inside a region, without its comments, docstrings and layout."""
    digest = hashlib.sha256()
    for path in sorted(path for folder in _TRACED for path in (package / folder).rglob("*.py")):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        digest.update(ast.dump(tree).encode())
    return digest.hexdigest()


@functools.cache
def source_digest() -> str:
    """Return our part of the key of Inductor's cache, which knows our ops by name alone."""
    return digest_of(Path(__file__).parents[1])


def users_joint_pass(options: dict[str, Any]) -> Any:
    """Return what the user has asked Inductor to run last on the joint graph, in these options or in its config."""
    return options.get("joint_custom_post_pass", torch._inductor.config.joint_custom_post_pass)


@functools.cache
def run_in_place(op: Any, in_place: Any) -> None:
    """Have Inductor call `in_place` for `op`, wherever nothing else reads the first operand afterwards."""
    from torch._inductor import fx_utils, ir, lowering
    from torch._inductor.fx_passes import reinplace
    from torch._inductor.virtualized import V

    def lower(first: Any, *args: Any, **kwargs: Any) -> Any:
        """Go on with the operand. Inductor would give its memory away while the kernel's result still uses it."""
        first.realize()
        V.graph.mark_buffer_mutated(first.get_name())
        ir.FallbackKernel.create(in_place, first, *args, **kwargs)
        return first

    def reads_it_once(node: Any) -> bool:
        """Inductor looks only for later readers. Merging equal nodes may have made the operand a second one too."""
        first, *others = map(fx_utils.get_node_storage, node.args[:3])
        return first not in others

    reinplace.inplaceable_ops[op] = reinplace.InplaceableOp(in_place, 0, reads_it_once)
    lowering.make_fallback(op, warn=False)  # by default, Inductor would copy transposed operands
    lowering.add_needs_realized_inputs(in_place)
    lowering.register_lowering(in_place, type_promotion_kind=None)(lower)


def compile_graph(
    module: GraphModule, inputs: list[Any], options: dict[str, Any], partitioning: dict[str, Any]
) -> Callable[..., Any]:
    """Compile a graph of ATen ops, with these settings of Inductor and of AOTAutograd's partitioner."""
    from torch._inductor.compile_fx import compile_fx

    crashes.mend_inductor()
    miscompiles.mend_inductor()
    miscompiles.keep_strides_of_lone_cats(module)
    settings: Any = torch.compiler.config
    partitioner: Any = torch._functorch.config
    with (
        tracing(TracingContext(fake_mode())),
        no_python_dispatcher(),
        miscompiles.without_donation(),
        partitioner.patch(partitioning),
        settings.patch(cache_key_tag=settings.cache_key_tag + source_digest()),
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
