"""A *lazy model* is a dense model that transformers has loaded, and whose weights are still in their files.

Its user may add adapters, resize it or cast it. `parallelize` then has each rank read only its shards. A lazy model
that is called first reads all its weights, and is an ordinary one from then on.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tpcompile.checkpoint import files, lazy, quantized, weights
from tpcompile.checkpoint.lazy import Lazy
from tpcompile.compat import saved_models
from tpcompile.compat.modules import forward_hooks
from tpcompile.distributed import Axes, context
from tpcompile.distributed.hosts import Hosts
from tpcompile.runtime.setup.quantized import layers_of, standing_in
from tpcompile.runtime.setup.refusals import require_same_tensors
from tpcompile.runtime.setup.sharding import in_place_of, replace_parameters, replace_tensors

#: The keywords with which transformers would split the model itself.
_SPLITTING = ("tp_plan", "tp_size", "distributed_config", "device_mesh")


def loading(check: Callable[[Any, Any], None] | None = None) -> contextlib.AbstractContextManager[None]:
    """Have transformers' `from_pretrained` give lazy models in this block. `check` gets a model and its report."""
    return saved_models.loading_by(functools.partial(_load, check))


def _load(check: Callable[[Any, Any], None] | None, stock: Callable[..., Any], /, **keywords: Any) -> Any:
    if refused := [name for name in _SPLITTING if keywords.get(name)]:
        raise ValueError(f"{refused[0]} cannot be used with tpcompile, whose mesh splits the model. Leave it out.")
    if keywords.get("gguf_file") or keywords.get("state_dict"):
        return stock(**keywords)
    device_map = keywords.pop("device_map", None)
    in_4_bits, is_quantized = None, False

    def take_quantization(config: Any, wanted: Any) -> None:
        nonlocal in_4_bits, is_quantized
        is_quantized = any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
        in_4_bits = quantized.take_config(config, wanted)

    def check_report(model: Any, report: Any) -> None:
        if check is not None:
            check(model, report)
        state, extra = model.state_dict(), saved_models.not_ignorable(model, [], sorted(report.unexpected_keys))[1]
        if is_quantized and any(quantized.is_needed_scale(key, state) for key in extra):
            require_same_tensors(model.name_or_path, [], extra, [])

    with (
        saved_models.reading_by(files.tensors_in, check_report, take_quantization),
        torch.device("cpu"),
        torch.inference_mode(False),
    ):
        loaded = stock(**keywords | {"use_kernels": keywords.get("use_kernels") or False})
    model = loaded[0] if keywords.get("output_loading_info") else loaded
    with torch.inference_mode(False):
        _finish(model, in_4_bits)
    if device_map not in (None, "cpu", {"": "cpu"}) and torch.cuda.is_available():
        model.to(torch.cuda.current_device())
    return loaded


def _finish(model: Any, in_4_bits: Any) -> None:
    """Give the model lazy weights that share no memory, and real buffers."""
    named = model.named_parameters(remove_duplicate=False)
    sources: dict[str, Tensor] = {key: each for key, each in named if isinstance(each, Lazy)}
    replaced = {each: _weight(each.detach(), each.requires_grad) for each in sources.values()}
    if in_4_bits is not None:
        quantized.with_4_bit_linears(model, in_4_bits, model.config.dtype, quantized.staying_dense(model, sources))
        with standing_in(model) as layers:
            layers.clear()
        for key, layer in layers_of(model).items():
            layer.weight = _weight(quantized.for_layer(layer, sources[key].detach(), key), False)
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                layer.bias = replaced[sources[key.removesuffix("weight") + "bias"]]
    replace_tensors(
        model, replaced | {each: each.whole().clone() for each in model.buffers() if isinstance(each, Lazy)}
    )
    for module in model.modules():
        if any(isinstance(each, Lazy) for each in module.parameters()):
            module.register_forward_pre_hook(_read_all)


def _weight(source: Any, trains: bool) -> Any:
    """One element is read at once. It is contiguous, so a library would take its value from its address."""
    return nn.Parameter(lazy.weight(source) if source.numel() > 1 else source.whole().clone(), trains)


@torch.compiler.disable
def _read_all(module: nn.Module, args: Any) -> None:
    if named := _lazy_parameters(module):
        if context.current.before_reading_whole is not None:
            context.current.before_reading_whole()
        context.warn_user(
            f"A {type(module).__name__} is called that no trainer has parallelized, so this rank reads all its weights."
        )
    with torch.inference_mode(False):
        for parameter in named.values():
            in_place_of(parameter, parameter.made_whole(), lazy.ATTRIBUTES)  # if that fails, ops still find the values
    _unhook(module)


def _lazy_parameters(model: Any) -> dict[str, Any]:
    named = model.named_parameters() if isinstance(model, nn.Module) else ()
    return {name: parameter for name, parameter in named if isinstance(parameter, Lazy)}


def _unhook(model: nn.Module) -> None:
    for before, _ in map(forward_hooks, model.modules()):
        for key in [key for key, hook in before.items() if hook is _read_all]:
            del before[key]


@contextlib.contextmanager
def on_meta(model: Any, axes: Axes | None = None) -> Iterator[dict[str, Tensor]]:
    """Put the unread weights on the meta device, and give their values by name. Those left in the dict turn back.

    A lazy weight that has been written to may differ between ranks, and so becomes an ordinary one. With `axes` this is
    a collective, and so does one that any other rank has written to or read for good.
    """
    sources: dict[str, Tensor] = {}
    named, values = _lazy_parameters(model), {}
    own = [name for name, parameter in named.items() if parameter.settled() is parameter]
    unread = set(own).intersection(*Hosts(axes or Axes(), "unread weights").distinct(own).values())
    for name, parameter in named.items():
        if name in unread:
            sources[name] = lazy.weight(parameter.detach())
            values[name] = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        else:
            values[name] = parameter.made_whole()
    _assign(model, values)
    try:
        yield sources
    finally:
        _assign(model, sources)


def _assign(model: nn.Module, values: dict[str, Any]) -> None:
    if values:
        named = dict(model.named_parameters())
        new = {named[name]: in_place_of(named[name], value, lazy.ATTRIBUTES) for name, value in values.items()}
        replace_parameters(model, new)


def read_shards(model: nn.Module, sources: dict[str, Tensor]) -> None:
    """Fill a model that was sharded inside `on_meta`, and empty `sources`. A collective."""
    taken = dict(sources)
    sources.clear()
    _unhook(model)
    if taken:
        weights.read(model, dict(model.named_parameters()), taken)
