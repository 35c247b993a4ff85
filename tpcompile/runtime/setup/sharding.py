"""Turning a model's parameters into sharded ones, in place."""

import contextlib
import gc
import uuid
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpcompile.compat.autograd import clear_hooks, hooks
from tpcompile.compat.modules import tensor_tables
from tpcompile.distributed import Axes, collectives, context, turns
from tpcompile.distributed.hosts import Hosts
from tpcompile.runtime.setup import quantized
from tpcompile.runtime.setup.planning import Plan
from tpcompile.tensors import Shard, ShardedTensor, coded, hosted, pieces


@torch.no_grad()
def shard_parameters(model: nn.Module, plan: Plan) -> None:
    axes, device, offload = plan.setting.axes, plan.setting.device, plan.setting.offload
    replaced: dict[Tensor | None, Any] = {}
    model_id = Hosts(axes).first(uuid.uuid4().hex)
    for name, parameter in model.named_parameters():
        if isinstance(parameter, ShardedTensor):
            continue
        layout = plan.layout(name, parameter.shape)
        if not parameter.is_meta:
            piece = hosted.placed(pieces.piece_of(_rank_zeros(parameter, axes, device), layout), offload)
        elif layout.scale_block and not parameter.requires_grad:
            piece = coded.blank(layout, parameter.dtype, device, offload)
        else:
            piece = hosted.placed(torch.zeros(layout.piece_numel, dtype=parameter.dtype, device=device), offload)
        shard = Shard(
            piece,
            layout,
            name,
            plan,
            from_meta=parameter.is_meta,
            model_id=model_id,
            is_frozen=not parameter.requires_grad,
        )
        replaced[parameter] = in_place_of(parameter, ShardedTensor(shard))
    hosted.release()
    replace_parameters(model, replaced)
    replace_tensors(model, {each: _rank_zeros(each, axes, device) for each in model.buffers() if not each.is_meta})
    turns.weights.update({each.shard.key: each for each in model.parameters() if isinstance(each, ShardedTensor)})


def replace_parameters(model: nn.Module, made: Mapping[Any, Tensor]) -> None:
    """Give the model and all optimizers those results of `in_place_of` that are new objects."""
    if not (replaced := {old: new for old, new in made.items() if new is not old}):
        return
    replace_tensors(model, replaced)
    for optimizer in [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]:
        for group in vars(optimizer).get("param_groups", ()):  # a wrapper has none of its own
            group["params"][:] = [replaced.get(each, each) for each in group["params"]]
        for old in replaced.keys() & vars(optimizer).get("state", {}).keys():
            optimizer.state[replaced[old]] = optimizer.state.pop(old)
    context.warn_user(
        f"{len(replaced)} parameters are held by a view, an autograd graph or torch.compile, so they were replaced by "
        "new objects, also in optimizers. Any other reference to one is stale."
    )


def replace_tensors(model: nn.Module, replaced: Mapping[Any, Tensor]) -> None:
    """Put other parameters and buffers wherever the model has these."""
    for module in model.modules():
        for table in tensor_tables(module):
            table.update({name: replaced[tensor] for name, tensor in table.items() if tensor in replaced})


def fill_quantized(before: dict[Any, Any], plan: Plan) -> None:
    """Give the layers of `quantized.standing_in` rank 0's codes, and let go of their old weights one by one."""
    while before:
        layer, earlier = before.popitem()
        if (stored := quantized.stored_form(layer, earlier)) is not None:
            shard = layer.weight.shard
            shard.piece.copy_(
                pieces.piece_of(_rank_zeros(stored, plan.setting.axes, plan.setting.device), shard.layout)
            )
            shard.writes += 1


def in_place_of(parameter: nn.Parameter, values: Tensor, without: Collection[str] = ()) -> Any:
    """Return a parameter of `values` with this one's hooks and attributes: the same object, if nothing else holds it.

    `without` names the attributes that belong to the old values.
    """
    trains, (before, after) = parameter.requires_grad, hooks(parameter)
    new: Any = nn.Parameter(values, trains or bool(before or after))  # a frozen one takes no hooks
    vars(new).update({key: value for key, value in vars(parameter).items() if key not in (*vars(new), *without)})
    parameter.grad = None
    with contextlib.suppress(RuntimeError):  # so that an optimizer made earlier still holds it
        torch.utils.swap_tensors(parameter, new)
        new = parameter
        clear_hooks(new)
    if isinstance(new, ShardedTensor):
        new.average_dense_gradients()
    for hook in before:
        new.register_hook(hook)
    for hook in after:
        new.register_post_accumulate_grad_hook(hook)
    new.requires_grad = trains
    return new


def make_dense(model: nn.Module, parameters: Iterable[Any]) -> None:
    """Turn some of a model's sharded parameters back into dense ones. A collective."""
    replaced = {}
    for parameter in dict.fromkeys(parameters):
        if isinstance(parameter, ShardedTensor):
            if averaging := vars(parameter).pop("averaging", None):
                averaging.remove()
            replaced[parameter] = in_place_of(parameter, parameter.full_tensor().clone(), ["shard"])  # type: ignore[arg-type]
    replace_parameters(model, replaced)


def _rank_zeros(tensor: Tensor, axes: Axes, device: torch.device) -> Tensor:
    return collectives.broadcast(tensor.to(device), *axes)
