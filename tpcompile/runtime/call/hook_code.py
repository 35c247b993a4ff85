"""What a hook's code says of it: whose it is, and whether it logs."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

#: Their hooks are part of the model.
_LIBRARIES = {"torch", "transformers", "peft", "accelerate", "diffusers", "tpcompile"}
#: Functions and methods by which a hook reads values on the host, or adds to a record.
_LOGGING = {"print", "pprint", "breakpoint", "open", "float", "int"}
_LOGGING_METHODS = {
    "item", "tolist", "numpy", "append", "appendleft", "extend", "put", "write", "save", "log", "log_dict", "debug",
    "info", "warning", "add_scalar", "add_scalars", "add_histogram", "set_trace",
}  # fmt: skip
_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR"}


def function_of(hook: Any) -> Any:
    """Return the function whose code a hook runs."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    if isinstance(hook, nn.Module):
        hook = hook.forward
    hook = hook if inspect.isroutine(hook) else type(hook).__call__
    return getattr(hook, "__func__", hook)


def is_users(hook: Any) -> bool:
    return str(getattr(function_of(hook), "__module__", "")).partition(".")[0] not in _LIBRARIES


def logs(hook: Any, depth: int = 2) -> bool:
    """Whether a hook, or a function of the user's that it calls, seems to log.

    That is read from its code, so that it is the same on all ranks. A wrong answer costs time, and changes no number.
    """
    if not inspect.isfunction(function := function_of(hook)):
        return False
    steps = list(_instructions(function.__code__))
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    methods = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    cells = []
    with contextlib.suppress(ValueError):  # a cell may be empty
        cells += [cell.cell_contents for cell in function.__closure__ or ()]
    known = [getattr(hook, "__self__", hook), *map(function.__globals__.get, names), *cells]
    # It stores with a number that grows, as in `calls += 1` or `seen[step] = value`.
    grows = "len" in names or int in map(type, known) or any("step" in name for name in methods)
    counts = (grows or any(step.argrepr == "+=" for step in steps)) and any(step.opname in _STORES for step in steps)
    if counts or names & _LOGGING or methods & _LOGGING_METHODS:
        return True
    called = [*known[1:], *(getattr(type(each), name, None) for each in known for name in methods)]
    return depth > 0 and any(inspect.isfunction(each) and is_users(each) and logs(each, depth - 1) for each in called)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
