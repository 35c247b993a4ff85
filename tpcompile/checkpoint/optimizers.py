"""An optimizer's state by parameter name, as a checkpoint holds it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata
from torch.optim import Optimizer

from tpcompile.tensors import ShardedTensor


def group_names(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    if any(parameter not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError("The optimizer holds a parameter that is not the model's. Put it in a module of the model.")
    return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def split_state(model: nn.Module, optimizer: Optimizer) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the optimizer's tensors by parameter name, and all the rest."""
    state, groups = optimizer.state_dict(), group_names(model, optimizer)
    names = [name for group in groups for name in group]
    entries = {names[index]: values for index, values in state["state"].items()}
    tensors = {name: {k: v for k, v in values.items() if isinstance(v, Tensor)} for name, values in entries.items()}
    return tensors, {
        "groups": [group | {"params": members} for group, members in zip(state["param_groups"], groups, strict=True)],
        "values": {
            name: {k: v for k, v in values.items() if k not in tensors[name]} for name, values in entries.items()
        },
        "sharded": {
            name: {k: isinstance(v, ShardedTensor) for k, v in values.items()} for name, values in tensors.items()
        },
        "class": type(optimizer).__name__,
    }


def check(folder: Path, saved: dict[str, Any] | None, optimizer: Optimizer, groups: list[list[str]]) -> None:
    if saved is None:
        raise ValueError(f"{folder} was saved without an optimizer. Call load without one.")
    if saved["class"] != type(optimizer).__name__:
        raise ValueError(
            f"{folder} holds the state of {saved['class']}, but the optimizer is {type(optimizer).__name__}."
        )
    theirs = [set(group["params"]) for group in saved["groups"]]
    if theirs != list(map(set, groups)):
        sizes = [list(map(len, each)) for each in (theirs, groups)]
        raise ValueError(
            f"The optimizer in {folder} has other parameter groups: of {sizes[0]} parameters, where this one's have "
            f"{sizes[1]}. Make the optimizer as before, or call load without it."
        )


def blank_state(metadata: Metadata, saved: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    parameters = dict(model.named_parameters())

    def blank(name: str, key: str, sharded: bool) -> Tensor:
        stored: Any = metadata.state_dict_metadata[f"optimizer.{name}.{key}"]
        if sharded:
            return torch.zeros_like(parameters[name].detach(), dtype=stored.properties.dtype)
        return torch.zeros(stored.size, dtype=stored.properties.dtype)

    return {name: {key: blank(name, key, is_) for key, is_ in keys.items()} for name, keys in saved["sharded"].items()}


def restore(optimizer: Optimizer, groups: list[list[str]], tensors: dict[str, Any], saved: dict[str, Any]) -> None:
    index = {name: at for at, name in enumerate(name for group in groups for name in group)}
    state = {index[name]: values | tensors[name] for name, values in saved["values"].items()}
    options = [
        group | {"params": [index[n] for n in names]} for group, names in zip(saved["groups"], groups, strict=True)
    ]
    optimizer.load_state_dict({"state": state, "param_groups": options})
