"""The parts of a call that are not compiled, as behind a graph break. They are watched for what ranks do together."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tpcompile.compat import dynamo
from tpcompile.distributed import context, rng
from tpcompile.passes.ir import Setting
from tpcompile.runtime.losses.means import JoinMeans


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run models' Python as it is, so that `print` and `breakpoint()` see real, whole values. Every rank must enter it.

    The numbers are the same. No work is split: each op gathers the weights that it reads.
    """
    with context.changed("is_uncompiled", True), torch.compiler.set_stance("force_eager"):
        yield


@torch.compiler.disable
def _begin(setting: Setting) -> contextlib.ExitStack:
    stack, call = contextlib.ExitStack(), context.current.call
    if not context.current.is_watched:
        stack.enter_context(context.changed("is_watched", True))
        if setting.mean_axes:
            stack.enter_context(JoinMeans(setting.mean_axes, call_watched.__code__))
        if call is not None and call.is_with_peers:
            stack.enter_context(rng.ShareGenerators(setting.axes.peers))
    return stack


@torch.compiler.disable
def _end(stack: contextlib.ExitStack) -> None:
    stack.close()


def call_watched(setting: Setting, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function, joining its mean losses over dp and sharing the generators that it draws from among peers.

    Where Dynamo captures it whole, this is not there, and costs nothing.
    """
    if torch.compiler.is_dynamo_compiling():
        return function(*args, **kwargs)
    stack = _begin(setting)
    try:
        return function(*args, **kwargs)
    finally:
        _end(stack)


dynamo.never_compile_frame(call_watched)
