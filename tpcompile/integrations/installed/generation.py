"""transformers' `generate` on a mesh.

The prompt is an ordinary call. After it the weights are gathered, if they fit, and each further call is a *step*.
Peers do not compare their inputs in a step, and data ranks do not wait for each other once the weights are gathered.
"""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat import dynamo, generation
from tpcompile.compat.modules import forward_hooks, without_input_hooks
from tpcompile.distributed import collectives, rng
from tpcompile.runtime.call.decoding import Decoding
from tpcompile.runtime.call.gathering import Gathering, writes_to
from tpcompile.runtime.call.hook_code import is_users
from tpcompile.runtime.call.model import ModelRuntime, runtime_of
from tpcompile.runtime.in_step.batches import require_same_tokens
from tpcompile.tensors.split import SplitTensor, unwrap, wrap


@dataclass
class _Request:
    """A `generate` in progress."""

    #: Whether the user has passed code that runs between its steps, such as a logits processor.
    has_callbacks: bool
    #: What is undone when it has finished.
    stack: contextlib.ExitStack
    has_steps: bool = False


_requests: dict[ModelRuntime, _Request] = {}


def _runtime(model: Any) -> ModelRuntime:
    runtime = runtime_of(model)
    assert runtime is not None
    return runtime


def _generate(inner: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Generate so that peers sample the same tokens."""
    runtime = _runtime(model)
    setting = runtime.plan.setting
    if setting.axes.data and "synced_gpus" in inspect.signature(inner).parameters:
        kwargs["synced_gpus"] = True
    if runtime in _requests:  # PEFT's model calls that of transformers
        return inner(*args, **kwargs)
    has_callbacks = any(map(callable, (*args, *kwargs.values()))) or kwargs.get("streamer") is not None
    with rng.shared(setting.axes, setting.device), contextlib.ExitStack() as stack:
        # With them, the first block's input would ask for a gradient, and that block would be compiled apart.
        stack.enter_context(without_input_hooks(model))
        _requests[runtime] = _Request(has_callbacks, stack)
        try:
            result = inner(*args, **kwargs)
        finally:
            runtime.decoding = None
            del _requests[runtime]
    require_same_tokens(getattr(result, "sequences", result), setting.axes.peers, setting.device)
    return result


def _prefill(
    inner: Any, model: Any, /, ids: Tensor, config: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Run the prompt, and prepare the steps that follow."""
    runtime = _runtime(model)
    runtime.decoding, writes = None, writes_to(model)
    outputs = _run_prompt(model, config, inputs, lambda given: inner(ids, config, given, *args, **kwargs))
    if (request := _requests.get(runtime)) is None:
        return outputs
    setting = runtime.plan.setting
    if not runtime.is_gathered and writes_to(model) == writes:  # a forward that writes would do so in each step
        # A trainer's autocast does not reach an encoder, which is called by itself.
        gathering = Gathering(runtime, setting.param_dtype if model.config.is_encoder_decoder else runtime.autocast)
        if gathering.fits(_growth(inputs, config.max_length - ids.shape[1])):
            request.stack.enter_context(gathering.holding())
    if not request.has_steps:  # speech models run several prompts
        request.stack.enter_context(dynamo.settings(limit_is_error=bool(setting.axes.data)))
        request.stack.enter_context(generation.counts_are_dynamic())
        request.has_steps = True
    has_hooks = runtime.hooks.ends or any(is_users(hook) for table in forward_hooks(model) for hook in table.values())
    recordings: Any = {} if generation.would_use_cuda_graphs(model, inputs, config) else None
    runtime.decoding = Decoding(model, not (request.has_callbacks or has_hooks), recordings)
    return outputs


def _run_prompt(model: Any, config: Any, inputs: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> Any:
    """Give a static cache the result of running the prompt with a dynamic one.

    Its mask is then causal and has no unused columns, so attention is fused, and what rows share is computed once.
    """
    name = generation.cache_name(inputs)
    if name is None or config.prefill_chunk_size or (twin := generation.dynamic_twin(model, inputs[name])) is None:
        return run(inputs)
    outputs = run(inputs | {name: twin})
    for layer in inputs[name].layers:
        if (own := twin.layers.pop(0)).is_initialized:
            _move(own.keys, own.values, layer)
    outputs[name] = inputs[name]
    return outputs


def _move(keys: Tensor, values: Tensor, layer: Any) -> None:
    """Fill a static cache's layer. If keys and values are split by heads, so is it."""
    split, other = (getattr(each, "sharding", None) for each in (keys, values))
    if split is None or split != other or split.cut.dim != 1:
        return generation.fill(layer, keys, values)
    generation.fill(layer, *map(unwrap, (keys, values)))  # type: ignore[arg-type]
    layer.keys, layer.values, layer.num_heads = wrap(layer.keys, split), wrap(layer.values, split), split.cut.size


def _own_call(inner: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keep transformers from compiling the model again, with a backend that would gather every weight."""
    return model.__call__


def _growth(inputs: dict[str, Any], tokens: int) -> int:
    """Return the bytes that a dynamic cache will add on this rank."""
    growing = (layer for layer in generation.layers_of(inputs) if not layer.is_compileable)
    parts = [each.local if isinstance(each, SplitTensor) else each for x in growing for each in (x.keys, x.values)]
    return sum(part.nbytes // part.shape[-2] * tokens for part in parts if part.numel())


def _any_unfinished(inner: Any, model: Any, /, this_peer_finished: Any, *others: Any, **options: Any) -> bool:
    """Whether to go on. Data ranks that still gather weights for each other must do so until the last has finished."""
    runtime = _runtime(model)
    setting = runtime.plan.setting
    sends_tokens = runtime.backend is None and setting.deals_experts  # the user's own graphs still do
    if (runtime.is_gathered and not sends_tokens) or not setting.axes.data:
        return not this_peer_finished
    unfinished = torch.full((1,), float(not this_peer_finished), device=setting.device)
    return bool(collectives.total(unfinished, setting.axes.data, "asks who still generates"))


METHODS = {
    "generate": _generate,
    "get_compiled_call": _own_call,
    generation.PREFILL: _prefill,
    generation.VOTE: _any_unfinished,
}
