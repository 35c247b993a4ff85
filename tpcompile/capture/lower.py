"""Lower a Dynamo graph to dense ATen ops, by running it on stand-ins under the recorder."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.capture.lineage import Lineage
from tpcompile.capture.recorder import CannotCapture, Recorder, stand_in
from tpcompile.compat import attention, dispatch
from tpcompile.compat.autograd import version
from tpcompile.compat.blocks.bodies import THE_BLOCK, call_block
from tpcompile.compat.checkpoints import checkpoints_in
from tpcompile.compat.dispatch import HigherOrderOperator, OpOverload, OpOverloadPacket, tree_leaves, tree_map_only
from tpcompile.compat.dynamo import checkpoint_contexts, may_draw
from tpcompile.compat.tracing import example_value, place_of
from tpcompile.distributed.context import LIBRARIES
from tpcompile.passes.ir import kernels
from tpcompile.passes.ir.facts import Input, ModuleCall, facts, input_of, is_mutated, needs_grad
from tpcompile.passes.ir.graph import Opaque, source_line, spelled
from tpcompile.passes.prepare.writes import is_written_back
from tpcompile.passes.rules.table import is_pointwise
from tpcompile.tensors import provenance

#: Calls that record no op. The recording holds their effect, or Dynamo's guards do, or they only label a profile.
_SWITCHES = re.compile(
    r"_set_grad_enabled|_(enter|exit)_autocast|_(enter|exit)_inference_mode|set_autocast_\w+|autocast_(in|de)crement_nesting"
    r"|clear_autocast_cache|_vmap_(in|de)crement_nesting|lazy_load_decompositions|_log_api_usage_once|_sdpa_kernel"
    r"|_backend_from_string|_cur_sdpa_kernel_backends|_check\w*|_assert\w*|sym_constrain_range\w*|_record_function\w+"
    r"|_saved_tensors_hooks_(en|dis)able|set_inplace_requires_grad_allowed|__setitem__|setitem"
)


def lower(module: GraphModule, inputs: Sequence[Input], lineage: Lineage) -> tuple[Graph, list[tuple[Node, str]]]:
    """Return the graph, and those of its nodes that need a gradient according to Dynamo. It completes `lineage`."""
    recorder = Recorder()
    values: list[Any] = []
    for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        example = example_value(node)
        if isinstance(example, Tensor):
            if given.split:  # Dynamo makes a size symbolic once it has changed, but a cut is of one size
                guard_scalar(example.shape[given.split.cut.dim])
            value = stand_in(example).requires_grad_(example.requires_grad)
            values.append(stand_in(example))
            if not (given.sharded or given.split):
                given = replace(given, storage=StorageWeakRef(example.untyped_storage()).cdata)
            recorder.add_input(value if example.is_leaf else value.clone(), given, values[-1])
        elif isinstance(example, torch.SymInt):
            values.append(example)
            recorder.add_input(example, given)
        else:
            raise CannotCapture(f"it takes a {type(example).__name__}")
    for value, known in zip(values, lineage.inputs, strict=False):
        provenance.mark(value, known)
    lowering, modes = _Lowering(module, recorder, [], itertools.count()), _modes()
    try:
        with recorder.recording():
            results = lowering.run(*values)
        if _modes() != modes:
            raise CannotCapture("it leaves gradients, autocast or sdpa_kernel switched")
    finally:
        torch.set_grad_enabled(modes[0])
        attention.restore(recorder.backends_at_start)
    lineage.results = list(map(provenance.of, tree_leaves(results))) if lineage.inputs else []
    return recorder.finish(results), lowering.differentiable


def check(graph: Graph, differentiable: list[tuple[Node, str]]) -> None:
    """Refuse a normalized graph that would not do what Dynamo's does."""
    kept = set(graph.nodes)
    for node, name in differentiable:
        if node in kept and not needs_grad(node):
            raise CannotCapture(f"{name} would lose its gradient")
    inputs = graph.find_nodes(op="placeholder")
    for node in filter(is_mutated, inputs):
        given = input_of(node)
        is_copied_back = all(map(is_written_back, (each for each in node.users if is_mutated(each))))
        if given.sharded or (given.split and not is_copied_back):
            raise CannotCapture(f"it writes to {given.name} in place")
        if not given.split and sum(input_of(other).storage == given.storage for other in inputs) > 1:
            raise CannotCapture(f"it writes to {given.name}, which shares memory with another input")


def _modes() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda")), attention.backends()


def _users_frames(stack_trace: str) -> Iterator[tuple[str, str]]:
    """Give the `file:line` and the function of each frame that is neither ours nor torch's, the innermost first."""
    frames = reversed(re.findall(r'File "([^"]+)", line (\d+)(?:, in (\S+))?', stack_trace))
    return ((source_line(file, line), name) for file, line, name in frames if not file.startswith(LIBRARIES))


def _is_torch(target: Any) -> bool:
    """Whether the call is made of ATen ops alone. Other code may hide a backward of its own."""
    if isinstance(target, OpOverload | OpOverloadPacket):
        return True
    if isinstance(target, HigherOrderOperator):
        return False
    module = getattr(target, "__module__", None) or getattr(getattr(target, "__objclass__", None), "__module__", "")
    return module.partition(".")[0] in ("torch", "_operator", "operator", "builtins", "math", "einops")


class _Lowering(Interpreter):
    def __init__(
        self, module: GraphModule, recorder: Recorder, differentiable: list[tuple[Node, str]], checkpoints: Any,
        around: tuple[ModuleCall, ...] = (),
    ) -> None:  # fmt: skip
        super().__init__(module)
        self.extra_traceback = False
        self.recorder, self.differentiable, self.checkpoints = recorder, differentiable, checkpoints
        #: Inside a block's body, the calls of modules down to that block's.
        self.around = around

    def run_node(self, node: Node) -> Any:
        if node.op in ("placeholder", "output", "get_attr"):
            return super().run_node(node)
        modules, stack_trace = place_of(node)
        calls = tuple(ModuleCall(key, *call) for key, call in modules.items())
        if block := self.around and self.around[-1]:
            inner = (ModuleCall(f"{block.key}/{key}", at.replace(THE_BLOCK, block.path), cls) for key, at, cls in calls)
            calls = (*self.around, *inner)
        if node.target is call_block:
            body, *operands = self.fetch_args_kwargs_from_env(node)[0]
            return _Lowering(body, self.recorder, self.differentiable, self.checkpoints, calls).run(*operands)
        source = next(_users_frames(stack_trace), ("",))[0]
        self.recorder.origin = replace(self.recorder.origin, modules=calls, source=source)
        name, example = getattr(node.target, "__name__", str(node.target)), example_value(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        recorded = len(self.recorder.graph.nodes)
        if node.op == "call_module" or name in ("retain_grad", "register_hook", "grad", "backward"):
            raise CannotCapture(f"it calls {name}")
        if name == "item" and isinstance(example, torch.SymFloat) and example.node.has_hint():
            return guard_scalar(example)  # Dynamo passes a float that has changed as a tensor
        if name == "_assert_async" and len(args) == 1 and not kwargs:
            callers = (f"in {function} ({line})" for line, function in itertools.islice(_users_frames(stack_trace), 2))
            node.args = (*node.args, f"A check of the model's inputs failed {', called '.join(callers)}")
        if name == "requires_grad_":
            return self._requires_grad(*args, **kwargs)
        if name == "tag_activation_checkpoint":
            result = self._checkpoint(args[0], args[1:])
        elif node.op == "call_function" and not _is_torch(node.target):
            result = self._opaque(node.target, name, args, kwargs)
        else:
            result = super().run_node(node)
            if isinstance(example, Tensor) and _misses_a_cast(result, example):
                args, kwargs = tree_map_only(
                    Tensor, lambda t: t.to(example.dtype) if t.is_floating_point() else t, (args, kwargs)
                )
                result = getattr(self, node.op)(node.target, args, kwargs)
        if result is None and len(self.recorder.graph.nodes) == recorded and not _SWITCHES.fullmatch(name):
            raise CannotCapture(f"it calls {name}")
        if name != "tag_activation_checkpoint":
            provenance.follow(node.target, args, kwargs, result)
        is_plain = isinstance(result, Tensor) and not dispatch.is_batched(result)
        if is_plain and isinstance(example, Tensor) and example.requires_grad and torch.is_grad_enabled():
            self.differentiable.append((self.recorder.node_of(result), name))
        return result

    def _requires_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            before = self.recorder.node_of(tensor)  # Dynamo has one example for both, and has changed it
            self.differentiable[:] = [each for each in self.differentiable if each[0] is not before]
            facts(self.recorder.add_call(_REQUIRING_GRAD, (tensor,), {}, tensor)).eager = True
        return tensor

    def _checkpoint(self, body: GraphModule, args: Sequence[Any]) -> Any:
        outer, contexts = self.recorder.origin, checkpoint_contexts(body)
        if outer.checkpoint is None:
            self.recorder.origin = replace(outer, checkpoint=next(self.checkpoints), contexts=contexts)
        elif contexts is not None:
            raise CannotCapture("it has a checkpoint with a context_fn inside another checkpoint")
        results = _Lowering(body, self.recorder, self.differentiable, self.checkpoints, self.around).run(*args)
        self.recorder.origin = outer
        return results

    def _opaque(self, target: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Keep a call whole, with the autocast that it ran under. Tracing a custom function would drop its backward."""
        leaves, spec = dispatch.tree_flatten((args, kwargs))
        varying = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor | torch.SymInt)]
        values, fixed = (
            [leaves[at] for at in varying],
            [None if at in varying else leaf for at, leaf in enumerate(leaves)],
        )
        tensors = [value for value in values if isinstance(value, Tensor)]
        device = tensors[0].device.type if tensors else "cpu"
        autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

        def call(numbering: kernels.Numbering | None, *values: Any) -> Any:
            given = dict(zip(varying, values, strict=True))
            args, kwargs = dispatch.tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(fixed)], spec)
            with torch.autocast(*autocast):
                return target(*kernels.flex_on_own_heads(numbering, args), **kwargs)

        versions = [version(tensor) for tensor in tensors if not tensor.is_inference()]
        with dispatch.without_top_mode():
            result = call(None, *values)
        if result is None or versions != [version(tensor) for tensor in tensors if not tensor.is_inference()]:
            raise CannotCapture(f"{name} writes to its arguments")
        bodies = [leaf for leaf in fixed if isinstance(leaf, GraphModule)]
        if any(map(checkpoints_in, bodies)):
            raise CannotCapture(f"it has a checkpoint inside {name}")
        code = repr((target, autocast, spec, [_code(leaf) if leaf in bodies else leaf for leaf in fixed]))
        sizes = {str(t.shape) for t in (*tensors, *tree_leaves(result)) if isinstance(t, Tensor)}
        pointwise = name == "autograd_function_apply" and len(sizes) == 1 and all(map(_is_pointwise, bodies))
        opaque = Opaque(name, call, code, pointwise, not pointwise and any(map(may_draw, bodies)))
        if name == "flex_attention":
            opaque = replace(opaque, heads=kernels.of_flex(args), numbering=kernels.Numbering())
        elif name == "autograd_function_apply":
            opaque = replace(opaque, heads=kernels.of_function(args[0], args[1], args[2:]))
        self.recorder.add_call(opaque, values, {}, result)
        return result


def _misses_a_cast(result: Any, example: Tensor) -> bool:
    """Whether autocast has passed over an op that is recorded whole, as it does `cross_entropy` on CUDA."""
    if not (isinstance(result, Tensor) and result.is_floating_point()):
        return False
    return result.dtype != example.dtype and torch.is_autocast_enabled(result.device.type)


def _requiring_grad(numbering: None, tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


_REQUIRING_GRAD = Opaque("requires_grad_", _requiring_grad, "requires_grad_", pointwise=True)


def _code(body: GraphModule) -> str:
    children = [_code(child) for child in body.children() if isinstance(child, GraphModule)]
    return repr((spelled(body.graph, lambda node: node.op != "placeholder" and node.target), children))


def _is_pointwise(body: GraphModule) -> bool:
    """Whether a custom function's forward or backward works element by element, and so on any part of its operands."""
    with dispatch.without_top_mode():
        recorder, values = Recorder(), []
        for node in body.graph.find_nodes(op="placeholder"):
            example = example_value(node)
            values.append(stand_in(example) if isinstance(example, Tensor) else example)
            recorder.add_input(example, Input(node.name), values[-1])
        grad = torch.is_grad_enabled()
        try:
            with recorder.recording():
                _Lowering(body, recorder, [], itertools.count()).run(*values)
        except CannotCapture:
            return False
        finally:
            torch.set_grad_enabled(grad)
    sized = any(isinstance(leaf, torch.SymInt) for node in recorder.graph.nodes for leaf in tree_leaves(node.args))
    reads_size = any(node.target in ("size", "numel") and node.users for node in body.graph.nodes)
    calls = [node for node in recorder.graph.nodes if node.op == "call_function"]
    return not sized and not reads_size and all(is_pointwise(node.target) for node in calls)
