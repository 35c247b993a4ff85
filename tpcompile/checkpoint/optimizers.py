"""An optimizer's state by parameter name, as a checkpoint holds it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpcompile.checkpoint.storage import Reader
from tpcompile.tensors import ShardedTensor

#: One optimizer, or several that share a model, as Muon and AdamW do. Their groups are laid end to end.
Optimizers = Optimizer | Sequence[Optimizer] | None
#: It joins the keys of a dict within a parameter's state, as bitsandbytes has one.
_WITHIN = "/"


def as_list(given: Optimizers) -> list[Optimizer]:
    return list(given) if isinstance(given, Sequence) else [given] * (given is not None)  # type: ignore[list-item]


def group_names(model: nn.Module, optimizers: list[Optimizer]) -> list[list[str]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
    if any(parameter not in names for group in groups for parameter in group):
        raise ValueError("The optimizer holds a parameter that is not the model's. Put it in a module of the model.")
    if len(optimizers) > 1 and len(set().union(*groups)) < sum(map(len, groups)):
        raise ValueError("Two optimizers hold the same parameter. Save each in a folder of its own.")
    return [[names[parameter] for parameter in group] for group in groups]


def _kind(optimizers: list[Optimizer]) -> str:
    return " and ".join(type(optimizer).__name__ for optimizer in optimizers)


def _flat(state: dict[str, Any]) -> dict[str, Any]:
    inner = {key: value for key, value in state.items() if isinstance(value, dict) and _holds_shards(value)}
    within = {f"{outer}{_WITHIN}{key}": value for outer, values in inner.items() for key, value in values.items()}
    return {key: value for key, value in state.items() if key not in inner} | within


def _holds_shards(values: dict[str, Any]) -> bool:
    return any(isinstance(value, ShardedTensor) for value in values.values())


def split_state(model: nn.Module, optimizers: list[Optimizer]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the optimizers' tensors by parameter name, and all the rest."""
    entries, options, nested = {}, [], set()
    for optimizer in optimizers:
        state, names = optimizer.state_dict(), [name for group in group_names(model, [optimizer]) for name in group]
        for index, values in state["state"].items():
            entries[names[index]] = _flat(values)
            nested |= values.keys() - entries[names[index]].keys()
        options += state["param_groups"]
    tensors = {name: {k: v for k, v in values.items() if isinstance(v, Tensor)} for name, values in entries.items()}
    groups = zip(options, group_names(model, optimizers), strict=True)
    return tensors, {
        "groups": [group | {"params": members} for group, members in groups],
        "values": {
            name: {k: v for k, v in values.items() if k not in tensors[name]} for name, values in entries.items()
        },
        "sharded": {
            name: {k: isinstance(v, ShardedTensor) for k, v in values.items()} for name, values in tensors.items()
        },
        "nested": sorted(nested),
        "class": _kind(optimizers),
    }


def check(folder: Path, saved: dict[str, Any] | None, model: nn.Module, optimizers: list[Optimizer]) -> None:
    groups = group_names(model, optimizers)
    if saved is None:
        raise ValueError(f"{folder} was saved without an optimizer. Call load without one.")
    if saved["class"] != _kind(optimizers):
        raise ValueError(f"{folder} holds the state of {saved['class']}, but the optimizer is {_kind(optimizers)}.")
    theirs = [set(group["params"]) for group in saved["groups"]]
    if theirs != list(map(set, groups)):
        sizes = [list(map(len, each)) for each in (theirs, groups)]
        raise ValueError(
            f"The optimizer in {folder} has other parameter groups: of {sizes[0]} parameters, where this one's have "
            f"{sizes[1]}. Make the optimizer as before, or call load without it."
        )


def blank_state(reader: Reader, saved: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    parameters = dict(model.named_parameters())

    def blank(name: str, key: str, sharded: bool) -> Tensor:
        parameter = parameters[name].detach()
        if sharded and not parameter.numel():  # format 1 stored nothing of it
            return torch.zeros_like(parameter)
        shape, dtype = reader.described(f"optimizer.{name}.{key}")
        return torch.zeros_like(parameter, dtype=dtype) if sharded else torch.zeros(shape, dtype=dtype)

    return {name: {key: blank(name, key, is_) for key, is_ in keys.items()} for name, keys in saved["sharded"].items()}


def restore(model: nn.Module, optimizers: list[Optimizer], tensors: dict[str, Any], saved: dict[str, Any]) -> None:
    def entry(name: str) -> dict[str, Any]:
        values = saved["values"][name] | tensors[name]
        for key in list(values):
            outer, within, inner = str(key).partition(_WITHIN)
            if within and outer in saved.get("nested", ()):
                values.setdefault(outer, {})[inner] = values.pop(key)
        return values

    options = iter(saved["groups"])
    for optimizer in optimizers:
        groups = group_names(model, [optimizer])
        index = {name: at for at, name in enumerate(name for group in groups for name in group)}
        own = [next(options) | {"params": [index[name] for name in names]} for names in groups]
        state = {at: entry(name) for name, at in index.items() if name in saved["values"]}
        optimizer.load_state_dict({"state": state, "param_groups": own})
