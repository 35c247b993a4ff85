"""Activation checkpoints that no compiler gets."""

import inspect
import traceback
from types import CodeType
from typing import Any

from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn, set_checkpoint_early_stop

from tpcompile.compat.autograd import in_backward, in_custom_function
from tpcompile.compat.dynamo import checkpoint_contexts


def restore_checkpoints(module: GraphModule) -> None:
    """Turn Dynamo's checkpoints back into torch's plain ones.

    Dynamo's leave the RNG state to a compiler, so uncompiled they would recompute with other dropout masks.
    """
    for each, node in checkpoints_in(module):
        body, *args = node.args
        buffers = [at for at, arg in enumerate(args) if "_buffers_" in getattr(arg, "name", "")]
        node.target, node.args, node.kwargs = _checkpointed, (body, buffers, *args), {}
        each.recompile()


def checkpoints_in(module: GraphModule) -> list[tuple[GraphModule, Node]]:
    """Return Dynamo's checkpoints at any depth, each with the module whose graph has it."""
    nodes = ((each, node) for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes)
    return [(each, node) for each, node in nodes if getattr(node.target, "__name__", "") == "tag_activation_checkpoint"]


def _checkpointed(body: GraphModule, buffers: list[int], *args: Any) -> Any:
    with set_checkpoint_early_stop(False):  # the body has switches, as of autocast, where the code had `with` blocks
        return around_buffers(body.forward, checkpoint_contexts(body) or noop_context_fn, buffers, *args)


def around_buffers(run: Any, contexts: Any, buffers: list[int], *args: Any) -> Any:
    """Run under torch's checkpoint. It refuses an argument that is written, so those at `buffers` go around it."""
    held = {at: args[at] for at in buffers}

    def with_buffers(*args: Any) -> Any:
        return run(*(held.get(at, value) for at, value in enumerate(args)))

    others = (None if at in held else value for at, value in enumerate(args))
    return checkpoint(with_buffers, *others, use_reentrant=False, context_fn=contexts)


def in_checkpoint(since: CodeType | None = None) -> bool:
    """Whether a checkpoint runs this, in forward or again. With `since`, one that began after that code was called."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is since:
            break
        if frame.f_globals.get("__name__") == checkpoint.__module__:
            return True
    return False


def in_reentrant_checkpoint() -> bool:
    """Whether a custom function's forward or backward has called this, and not only to unpack a saved tensor."""
    if not in_backward():
        return in_custom_function()
    unpacks = False
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        name = frame.f_code.co_qualname
        if name.startswith("BackwardCFunction.apply") and not unpacks:
            return True
        unpacks = name.endswith(".unpack_hook") or (unpacks and name != "_engine_run_backward")
    return in_custom_function()
