"""Methods of transformers' and PEFT's models that must know that they are sharded. They are set on the instance."""

import functools
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from torch import nn

from tpcompile.checkpoint.export import export_for
from tpcompile.compat.adapters import wraps_parameter
from tpcompile.compat.modules import has_input_hooks
from tpcompile.integrations.installed import generation
from tpcompile.runtime.call.model import runtime_of
from tpcompile.runtime.setup.quantized import layers_of
from tpcompile.runtime.setup.refusals import require_filled
from tpcompile.runtime.setup.sharding import make_dense
from tpcompile.tensors import ShardedTensor

#: Keywords of `save_pretrained` that say who writes, and into which kind of files. An export decides both.
_HOW_TO_WRITE = ("is_main_process", "save_function", "max_shard_size", "safe_serialization")
#: Those that go on to the library.
_WHAT_TO_WRITE = ("save_embedding_layers", "selected_adapters", "save_original_format", "save_peft_format")
#: How long a rank that calls `save_pretrained` waits for the others to call it too.
_PATIENCE = timedelta(minutes=1)


def install(module: nn.Module, adopt: Callable[[nn.Module], None]) -> None:
    """`adopt` shards the dense parameters that a method has left in the model."""
    ours: dict[str, tuple[Any, Any]] = {
        **{name: (method, module) for name, method in generation.METHODS.items()},
        "save_pretrained": (_save_pretrained, None),
        "resize_token_embeddings": (_resize, adopt),
        "enable_input_require_grads": (_hook_once, None),
    }
    if wraps_parameter(module):
        ours["merge"] = _merge, None
    for name, (method, given) in ours.items():
        inner: Any = getattr(module, name, None)
        if callable(getattr(type(module), name, None)) and getattr(inner, "func", None) is not method:
            vars(module)[name] = functools.update_wrapper(functools.partial(method, inner, given), inner, updated=())


def _save_pretrained(inner: Any, _: None, /, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    """Export the model, with all ranks. A dense `state_dict` is written as ever, and so also by one rank alone."""
    model, state = inner.__self__, kwargs.get("state_dict")
    if not any(isinstance(each, ShardedTensor) for each in (model.parameters() if state is None else state.values())):
        return inner(save_directory, *args, **kwargs)
    options = {name: kwargs[name] for name in _WHAT_TO_WRITE if name in kwargs}
    others = [name for name, value in kwargs.items() if value and name not in (*_HOW_TO_WRITE, *options, "state_dict")]
    if state is not None and _shards(state) != _shards(model.state_dict()):
        others.append("another state_dict than its own")
    if others or args:
        raise ValueError(
            f"A sharded model's save_pretrained cannot take {', '.join(others) or 'more positional arguments'}. Call "
            "state = tpcompile.full_state_dict(model) on every rank, and then pass state_dict=state too."
        )
    return export_for("save_pretrained", save_directory, model, _PATIENCE, **options)


def _shards(state: Mapping[str, Any]) -> dict[str, int]:
    return {key: id(getattr(value, "shard", None)) for key, value in state.items()}


def _resize(inner: Any, adopt: Callable[[nn.Module], None], /, *args: Any, **kwargs: Any) -> Any:
    """Gather the table and the head, have transformers resize them, and shard them again. A collective."""
    model, runtime = inner.__self__, runtime_of(inner.__self__)
    modules = (each for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each is not None)
    parameters = [parameter for module in modules for parameter in module.parameters()]
    is_sharded = any(isinstance(each, ShardedTensor) for each in parameters)  # it is not in a nested call
    if runtime is None or not is_sharded or all(each is None for each in (*args, *kwargs.values())):
        return inner(*args, **kwargs)
    require_filled(runtime.model)
    make_dense(runtime.model, parameters)
    try:
        return inner(*args, **kwargs)
    finally:
        adopt(runtime.model)


def _merge(inner: Any, _: None, /, *args: Any, **kwargs: Any) -> Any:
    """Refuse to merge into a 4-bit stack. PEFT would add to a copy of its values, and the adapter would be lost."""
    wrapper = inner.__self__
    if wrapper.parameter_name in layers_of(wrapper.get_base_layer()):
        raise ValueError(
            f"{wrapper.parameter_name} is in 4 bits, so no adapter can be merged into it. Call "
            "tpcompile.export(folder, model, merge_lora=True)."
        )
    return inner(*args, **kwargs)


def _hook_once(inner: Any, _: None, /) -> None:
    """transformers adds the hook again whenever checkpointing is turned on, as TRL does each step. That recompiles."""
    if not has_input_hooks(inner.__self__):
        inner()
