"""transformers' `generate` on a mesh.

The prompt is an ordinary call. After it the weights are gathered, if they fit, and each further call is a *step*.
Peers do not compare their inputs in a step, and data ranks do not wait for each other once the weights are gathered.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat import generation
from tpcompile.distributed import collectives, rng
from tpcompile.runtime.call.gathering import Gathering
from tpcompile.runtime.call.model import ModelRuntime, runtime_of
from tpcompile.runtime.in_step.batches import require_same_tokens
from tpcompile.tensors import SplitTensor

#: For each model that is generating, what is closed when it has finished.
_open: dict[ModelRuntime, contextlib.ExitStack] = {}


def _runtime(method: Any) -> ModelRuntime:
    runtime = runtime_of(method.__self__)
    assert runtime is not None
    return runtime


def _generate(inner: Callable[..., Any], _: None, /, *args: Any, **kwargs: Any) -> Any:
    """Generate so that peers sample the same tokens."""
    runtime = _runtime(inner)
    setting = runtime.plan.setting
    if setting.axes.data and "synced_gpus" in inspect.signature(inner).parameters:
        kwargs["synced_gpus"] = True
    if runtime in _open:  # PEFT's model calls that of transformers
        return inner(*args, **kwargs)
    with rng.shared(setting.axes, setting.device), contextlib.ExitStack() as _open[runtime]:
        try:
            result = inner(*args, **kwargs)
        finally:
            runtime.decoder = None
            del _open[runtime]
    require_same_tokens(getattr(result, "sequences", result), setting.axes.peers, setting.device)
    return result


def _prefill(
    inner: Any, _: None, /, ids: Tensor, config: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Run the prompt, and prepare the steps that follow."""
    model, runtime = inner.__self__, _runtime(inner)
    runtime.decoder = None
    outputs = inner(ids, config, inputs, *args, **kwargs)
    if runtime not in _open:
        return outputs
    if not runtime.is_gathered and config.max_length > ids.shape[1] + 1:
        # A trainer's autocast does not reach an encoder, which is called by itself.
        dtype = runtime.plan.setting.param_dtype if model.config.is_encoder_decoder else runtime.autocast
        if (gathering := Gathering(runtime, dtype)).fits(_growth(inputs, config.max_length - ids.shape[1])):
            _open[runtime].enter_context(gathering.holding())
    runtime.decoder = model
    return outputs


def _growth(inputs: dict[str, Any], tokens: int) -> int:
    """Return the bytes that a dynamic cache will add on this rank."""
    growing = (layer for layer in generation.layers_of(inputs) if not layer.is_compileable)
    parts = [each.local if isinstance(each, SplitTensor) else each for x in growing for each in (x.keys, x.values)]
    return sum(part.nbytes // part.shape[-2] * tokens for part in parts if part.numel())


def _any_unfinished(inner: Any, _: None, /, this_peer_finished: Any, *others: Any, **options: Any) -> bool:
    """Whether to go on. Data ranks that still gather weights for each other must do so until the last has finished."""
    runtime = _runtime(inner)
    setting = runtime.plan.setting
    if runtime.is_gathered or not setting.axes.data:
        return not this_peer_finished
    unfinished = torch.full((1,), float(not this_peer_finished), device=setting.device)
    return bool(collectives.total(unfinished, setting.axes.data, "asks who still generates"))


METHODS = {"generate": _generate, generation.PREFILL: _prefill, generation.VOTE: _any_unfinished}
