"""Giving values to a model that was built on the meta device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tpcompile.compat.autograd import version
from tpcompile.compat.modules import swapped, tensor_tables
from tpcompile.distributed import collectives
from tpcompile.distributed.context import listed
from tpcompile.ops import scaling
from tpcompile.runtime.setup import planning
from tpcompile.runtime.setup.quantized import QuantizedLinear, layers_of
from tpcompile.runtime.setup.refusals import blank_parameters


def init_weights(model: nn.Module, init: Callable[[nn.Module], None] | None = None) -> None:
    """Initialise a parallelized model for training from scratch. A collective.

    By default it runs transformers' `initialize_weights`, or else each module's `reset_parameters`. `init` is applied
    to every module after that, for parameters that they leave out. Each tensor is initialised whole, one at a time, so
    it has the dense model's distribution on any mesh.
    """
    setting = planning.plan_of(model, "init_weights").setting
    if layers_of(model):
        raise ValueError("Quantized weights cannot be initialised. Load them with tpcompile.load_weights.")
    with _real_buffers(model, setting.device) as unset, torch.no_grad():
        _run_initializers(model)
        if init is not None:
            model.apply(init)
    left = blank_parameters(model) + unset
    if left:
        raise ValueError(f"Nothing initialises {listed(left)}. Pass init=, a function of a module that fills them.")
    scaling.store(model.parameters())
    for buffer in model.buffers():
        buffer.copy_(collectives.broadcast(buffer, *setting.axes))


def fill_buffers(model: nn.Module) -> None:
    """Make meta buffers real, and compute those that no file holds, such as rotary frequencies."""
    if not any(buffer.is_meta for buffer in model.buffers()):
        return
    device, persistent = planning.plan_of(model, "load_weights").setting.device, set(model.state_dict())
    blank: Any = {  # initialisers then cost nothing, and reach only buffers
        name: nn.Parameter(torch.empty(old.shape, dtype=None if old.itemsize == 1 else old.dtype, device="meta"), False)
        for name, old in model.named_parameters()
    }
    with torch.random.fork_rng([]), _real_buffers(model, device, persistent) as unset, swapped(model, blank):
        _run_initializers(model)
    if unset:
        raise ValueError(
            f"{listed(unset)} is a non-persistent buffer on the meta device, so no file holds its values. Assign it "
            "before loading, or give its module a reset_parameters method that fills it."
        )


def _run_initializers(module: Any) -> None:
    if hasattr(type(module), "initialize_weights"):  # transformers: it covers all below it, and skips what is flagged
        for each in (*module.modules(), *module.parameters(), *module.buffers()):
            vars(each).pop("_is_hf_initialized", None)
        module.initialize_weights()
        for each in module.modules():
            reset_adapters(each)
        return
    for child in module.children():
        _run_initializers(child)
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(type(module), name):
            getattr(module, name)()
    reset_adapters(module)


@torch.no_grad()
def reset_adapters(module: Any) -> None:
    """Give a PEFT layer's adapters the values with which it computes what its base layer does."""
    if not hasattr(type(module), "reset_lora_parameters"):
        return
    for name in (*module.lora_A, *module.lora_embedding_A):
        module.reset_lora_parameters(name, True)
    for magnitude in module.lora_magnitude_vector.values():
        base = module.get_base_layer()
        is_quantized = isinstance(base, QuantizedLinear) and not base.weight.is_meta
        weight = base.dequantize() if is_quantized else base.weight.detach()
        if weight.is_meta:  # only buffers are being filled
            continue
        by_columns = getattr(module, "fan_in_fan_out", False) or bool(module.lora_embedding_A)
        magnitude.weight.copy_(torch.linalg.vector_norm(weight, dim=0 if by_columns else 1))


@contextlib.contextmanager
def _real_buffers(model: nn.Module, device: torch.device, keep: set[str] | None = None) -> Iterator[list[str]]:
    """Give meta buffers memory. On exit, those that nothing wrote go back and are listed, unless in `keep`."""
    unset: list[str] = []
    made: dict[Tensor, Tensor] = {}
    places = []
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer.is_meta:
                _, table = tensor_tables(module)
                table[name] = made.setdefault(buffer, torch.zeros_like(buffer, device=device))
                places.append((f"{path}.{name}".lstrip("."), table, name, buffer))
    yield unset
    for key, table, name, meta in places:
        now = table[name]
        if now is made[meta] and version(now) == 0 and key not in (keep or ()):
            table[name] = meta
            unset.append(key)
        else:
            table[name] = now.to(device)
