"""The frame that Dynamo is tracing, and the nodes of its graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch._dynamo
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import Node


def trace_again() -> NoReturn:
    """Have Dynamo start the frame anew, and forget the way that it took. No other restart passes through a backend."""
    InstructionTranslator.current_tx().speculation_log.clear()
    raise torch._dynamo.exc.TensorifyScalarRestartAnalysis


def guard_by(holds: Callable[..., bool], sources: list[Any]) -> None:
    """Run the frame's compiled code only while `holds` accepts the objects at `sources`, which may still grow."""
    install_guard(sources[0].make_guard(functools.partial(_python_guard, holds=holds, sources=sources)))


def _python_guard(builder: Any, guard: Any, holds: Callable[..., bool], sources: list[Any]) -> None:
    def check(*values: Any) -> bool:
        if (is_true := holds(*values)) and _passed is not None:
            _passed.add(check)
        return is_true

    code = [f"___has_passed() or ___holds({', '.join(each.name for each in sources)})"]
    names = {"___holds": check, "___has_passed": lambda: check in (_passed or ())}
    builder.add_python_lambda_leaf_guard_to_root(code, code, _get_closure_vars() | names)


_passed: set[Any] | None = None


@contextlib.contextmanager
def skipping_guards(passed: set[Any] | None) -> Iterator[None]:
    """Within this block, a guard of `guard_by` that holds is added to `passed`, and one in it is not checked."""
    global _passed
    before, _passed = _passed, passed
    try:
        yield
    finally:
        _passed = before


def example_value(node: Node) -> Any:
    """Return the fake value that Dynamo has recorded for a node of its graph, if any."""
    return node.meta.get("example_value")


def place_of(node: Node) -> tuple[dict[str, tuple[str, type]], str]:
    """Return the path and class of each module call around a node of Dynamo's graph, and its stack trace."""
    return node.meta.get("nn_module_stack") or {}, node.meta.get("stack_trace") or ""


def checks_a_size(node: Node) -> bool:
    return node.target is torch.ops.aten._assert_scalar.default


def put_at(node: Node, other: Node) -> Node:
    """Give a new node the other one's place in the model."""
    node.meta.update({key: other.meta[key] for key in ("nn_module_stack", "stack_trace") if key in other.meta})
    return node
