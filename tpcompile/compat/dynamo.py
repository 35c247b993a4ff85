"""Running Dynamo, and reading its graphs."""

import contextlib
import gc
import inspect
import itertools
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, Self
from unittest import mock

import torch
import torch._dynamo
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config, convert_frame
from torch._dynamo.variables.torch_function import SymbolicTorchFunctionState
from torch._guards import CompileContext, TracingContext
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tpcompile.compat import breaks, shortcuts, trl_head
from tpcompile.compat.versions import patched_if_present

#: A model with a graph break in its layer loop compiles each layer's frame once for every layer and kind of input.
_HARD_RECOMPILE_LIMIT = 1024
#: The code of torch's that stands between a compiled module or function and its frame.
_PLUMBING = ("_dynamo", "nn/modules/module.py")
#: It has one entry while `settings` is in force.
_users_limits: list[int] = []
graph_breaks = torch._dynamo.utils.graph_break_reasons
mark_dynamic = torch._dynamo.maybe_mark_dynamic


def is_marked_dynamic(tensor: torch.Tensor, dim: int) -> bool:
    return dim in getattr(tensor, "_dynamo_weak_dynamic_indices", ())


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def with_own_code(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Copy a function with its code object, by which Dynamo keeps its caches and its recompile count."""
    return FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)


def new_entry_point(backend: Callable[..., Any]) -> Callable[..., Any]:
    """Return a compiled `(function, args, kwargs) -> result`."""
    return torch.compile(with_own_code(_call, f"call_{id(backend):x}"), backend=backend)


def never_compile_frame(function: Callable[..., Any]) -> None:
    """Have Dynamo skip the function's own frame. It may still inline it, and still compiles what it calls."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


class UncompiledMode(TorchFunctionMode):
    """A mode for code that is not compiled. Dynamo passes over it: it would break at Tensor's Python methods."""

    def __enter__(self) -> Self:
        self.patch = mock.patch.object(SymbolicTorchFunctionState, "in_torch_function_mode", _has_other_mode)
        self.patch.start()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.patch.stop()
        super().__exit__(*error)


def _has_other_mode(state: SymbolicTorchFunctionState) -> bool:
    return not all(issubclass(mode.python_type(), UncompiledMode) for mode in state.mode_stack)


def recompile_limit() -> int:
    """Return the user's limit, also while `settings` has raised it."""
    return int(_users_limits[0] if _users_limits else config.recompile_limit)


def recompile_limit_note(limit: int) -> str:
    return (
        f"Compiling has reached Dynamo's recompile limit of {limit}. It goes on, up to {_HARD_RECOMPILE_LIMIT} times "
        "for one function. Run with TORCH_LOGS=recompiles to see what keeps changing."
    )


def _raised_limits(limit_is_error: bool) -> dict[str, Any]:
    return {
        "recompile_limit": max(config.recompile_limit, _HARD_RECOMPILE_LIMIT),
        "accumulated_recompile_limit": max(config.accumulated_recompile_limit, _HARD_RECOMPILE_LIMIT),
        "fail_on_recompile_limit_hit": limit_is_error or config.fail_on_recompile_limit_hit,
    }


def raise_limits_if_reached(limit_is_error: bool) -> bool:
    """Raise the recompile limits for the process, under the user's own `torch.compile`, which `settings` misses.

    After its last compile Dynamo would run the function as it is, and no graph would average its gradients.
    """
    compile_id = CompileContext.current_compile_id()
    count = 1 + ((compile_id and compile_id.frame_compile_id) or 0)
    reached = count >= min(config.recompile_limit, config.accumulated_recompile_limit)
    for name, value in _raised_limits(limit_is_error).items() if reached else ():
        setattr(config, name, value)
    return reached


@contextlib.contextmanager
def settings(limit_is_error: bool) -> Iterator[None]:
    """Set what Dynamo needs to capture a model in one graph, for one call of ours, or all steps of a `generate`."""
    if _users_limits:
        yield
        return
    changes = {
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
        "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
        "specialize_float": True,
        "use_lamba_guard_for_object_aliasing": False,  # there is one for each module, and Python ones are slow
        **_raised_limits(limit_is_error),
    }
    fast_path, thresholds = torch.backends.mha.get_fastpath_enabled(), gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 100_000))  # tracing makes millions of objects that it keeps
    torch.backends.mha.set_fastpath_enabled(False)  # it runs a whole layer as one op
    _users_limits.append(config.recompile_limit)
    try:
        with (
            config.patch(changes),
            _without_config_log(),
            _without_aliasing_log(),
            breaks.avoided(),
            shortcuts.taken(),
            trl_head.replaced(),
        ):
            yield
    finally:
        _users_limits.clear()
        gc.set_threshold(*thresholds)
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _without_config_log() -> contextlib.AbstractContextManager[Any]:
    """Skip the log of Dynamo's config before torch 2.13, which fails on `ignore_logging_functions` at each compile."""
    if torch.__version__ >= "2.13":
        return contextlib.nullcontext()
    return mock.patch.object(torch._dynamo.utils, "_get_dynamo_config_for_logging", lambda: None)


def _without_aliasing_log() -> contextlib.AbstractContextManager[Any]:
    """Skip naming the tensors that alias in a recompile's log, which fails if the new module lacks one of them."""
    reason = "recompilation_reason_for_no_tensor_aliasing_guard"
    return patched_if_present(torch._dynamo.guards, reason, lambda *_: ["Duplicate tensors found"])


@contextlib.contextmanager
def around_tracing(make: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Within this block, enter a context whenever Dynamo compiles a frame."""
    handler = torch._dynamo.callback_handler
    with contextlib.ExitStack() as entered:
        start = handler.register_start_callback(lambda _: entered.enter_context(make()))
        end = handler.register_end_callback(lambda _: entered.close())
        try:
            yield
        finally:
            handler.start_callbacks[:] = [each for each in handler.start_callbacks if each is not start]
            handler.end_callbacks[:] = [each for each in handler.end_callbacks if each is not end]


def fake_mode() -> Any:
    return TracingContext.get().fake_mode


@contextlib.contextmanager
def running_passes() -> Iterator[None]:
    """Disable autocast, whose casts are in the graph, and C++ kernels that fix symbolic sizes (`linear` in 2.11).

    Hooks on saved tensors go too, or a checkpoint around the first call would count the passes' fake tensors.
    """
    without_hooks = torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing
    with torch._C._DisableAutocast(), enable_python_dispatcher(), without_hooks():
        yield


def ends_in_break(module: GraphModule) -> bool:
    reason = getattr(module, "compile_subgraph_reason", None)
    return reason is not None and reason.graph_break


def runs_outermost_frame() -> bool:
    """Whether the graph that calls this is of the function that `torch.compile` was given, and not of one inside it."""
    plumbing = (str(Path(__file__).parents[1]), *(str(Path(torch.__file__).parent / each) for each in _PLUMBING))
    frames = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = itertools.takewhile(lambda code: code.co_name != "compile_wrapper", frames)
    return sum(not code.co_filename.startswith(plumbing) for code in inside) <= 1


def breaks_since(count: int) -> list[str]:
    """Return where and why Dynamo has broken a graph since `graph_breaks` had `count` entries."""
    return [
        (f"at {each.user_stack[-1].filename}:{each.user_stack[-1].lineno} " if each.user_stack else "")
        + f"({each.reason.strip().splitlines()[0]})"
        for each in graph_breaks[count:]
    ]


@contextlib.contextmanager
def noting_recompiles(note: Callable[[str], None]) -> Iterator[None]:
    """Within this block, tell `note` which guard has failed whenever Dynamo compiles a frame again."""
    stock = convert_frame.get_and_maybe_log_recompilation_reasons

    def reasons(*args: Any, **options: Any) -> list[str]:
        if (found := stock(*args, **options)) and not options.get("skip_logging"):
            # Each earlier version gives one, after its number. The newest is the nearest to this call.
            newest = max(found, key=lambda each: [int(n) for n in re.findall(r"\d+", each.partition(":")[0])])
            note(newest.partition(": ")[2].partition("\n")[0].strip())
        return found

    with mock.patch.object(convert_frame, "get_and_maybe_log_recompilation_reasons", reasons):
        yield


def cause_of(error: BaseException) -> BaseException | None:
    """Return what a backend raised, if Dynamo has wrapped it in `error`."""
    return error.inner_exception if isinstance(error, torch._dynamo.exc.BackendCompilerFailed) else None


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """Make models take the paths that they take under Dynamo, which avoid reading data."""
    if torch.__version__ >= "2.13":
        session: Any = torch.compiler._compile_session_context()
    else:
        session = mock.patch.object(torch.compiler, "_is_compiling_flag", True)
    with session, torch.compiler.set_stance("force_eager"):  # for parts that compile themselves, as flex_attention does
        yield


def may_draw(module: GraphModule) -> bool:
    """Whether a graph of Dynamo's, or one inside it, calls a function that by its name may use random numbers."""
    nodes = (node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes)
    names = (getattr(node.target, "__name__", str(node.target)) for node in nodes if node.op.startswith("call"))
    return any(breaks.RANDOM.search(name) or name.endswith(("attention", "attention_forward")) for name in names)


def checkpoint_contexts(body: GraphModule) -> Callable[[], Any] | None:
    """Return the `context_fn` of the checkpoint whose body this is, such as a selective one's."""
    return body.meta.get("_checkpoint_context_fn")


def evaluate(expression: Any, known: dict[Any, Any]) -> Any:
    """Compute a symbolic size with Python's operators, from the values or FX proxies of its symbols."""
    return sympy_interp(PythonReferenceAnalysis, known, expression)
