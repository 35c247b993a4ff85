"""Methods of transformers' and PEFT's models that must know that they are sharded. They are set on the instance."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tpcompile.compat.libraries import remedy
from tpcompile.compat.modules import has_input_hooks, set_generation_vote
from tpcompile.distributed import collectives, rng
from tpcompile.passes.ir import Setting
from tpcompile.tensors import ShardedTensor


def install(module: nn.Module, setting: Setting) -> None:
    if setting.axes.data:
        set_generation_vote(module, functools.partial(_any_unfinished, setting))
    ours = {"generate": _generate, "save_pretrained": _save_pretrained, "enable_input_require_grads": _hook_once}
    for name, method in ours.items():
        inner: Any = getattr(module, name, None)
        if callable(getattr(type(module), name, None)) and getattr(inner, "func", None) is not method:
            vars(module)[name] = functools.update_wrapper(functools.partial(method, inner, setting), inner, updated=())


def _generate(inner: Callable[..., Any], setting: Setting, /, *args: Any, **kwargs: Any) -> Any:
    """Generate so that tp peers sample the same tokens, and dp ranks go on until the last has finished."""
    if setting.axes.data and "synced_gpus" in inspect.signature(inner).parameters:
        kwargs["synced_gpus"] = True
    with rng.shared(setting.axes, setting.device):
        return inner(*args, **kwargs)


def _any_unfinished(setting: Setting, this_peer_finished: Any, *others: Any, **options: Any) -> bool:
    unfinished = torch.full((1,), float(not this_peer_finished), device=setting.device)
    return bool(collectives.total(unfinished, setting.axes.data, "asks who still generates"))


def _save_pretrained(inner: Any, setting: Setting, /, *args: Any, **kwargs: Any) -> Any:
    """Refuse to write sharded weights. People call this on one rank, so it must not gather."""
    state = kwargs.get("state_dict")
    if any(
        isinstance(each, ShardedTensor) for each in (inner.__self__.parameters() if state is None else state.values())
    ):
        raise RuntimeError(
            "save_pretrained cannot write a sharded model, of which this rank holds only a part. "
            "Call tpcompile.export(folder, model) on every rank." + remedy()
        )
    return inner(*args, **kwargs)


def _hook_once(inner: Any, setting: Setting, /) -> None:
    """transformers adds the hook again whenever checkpointing is turned on, as TRL does each step. That recompiles."""
    if not has_input_hooks(inner.__self__):
        inner()
