"""Exporting a stack of experts one expert at a time, under the names that transformers writes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tpcompile.checkpoint.huggingface import is_transformers
from tpcompile.compat.modules import experts_of
from tpcompile.distributed import Axes, collectives
from tpcompile.tensors import ShardedTensor


def _stored(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def stored_names(model: Any, state: dict[str, Tensor]) -> dict[str, list[str]]:
    """Return a mixture's names in transformers' files for each key, if those only rename and take stacks apart."""
    if not is_transformers(model) or not experts_of(model):
        return {}
    blanks, names = {key: torch.empty(tensor.shape, device="meta") for key, tensor in state.items()}, {}
    try:
        every = _stored(model, blanks)
    except NotImplementedError:  # transformers cannot undo all of its conversions
        return {}
    for key, blank in blanks.items():
        stored = _stored(model, {key: blank})
        names[key] = list(stored)
        if [each.shape for each in stored.values()] != [blank.shape] and not (
            blank.ndim == 3 and names[key][:: len(blank)] == list(_stored(model, {key: blank[:1]})) != names[key]
        ):
            return {}
    return names if sorted(every) == sorted(itertools.chain(*names.values())) else {}


def as_stored(
    model: Any, tensors: Iterator[tuple[str, Tensor]], names: dict[str, list[str]], axes: Axes
) -> Iterator[tuple[str, Tensor]]:
    """Rename the tensors, and take stacks apart. Rank 0 gets each expert's values. A collective."""
    for key, tensor in tensors:
        first, *others = names.get(key, [key])
        if not others:
            yield first, tensor
        for expert in range(len(tensor)) if others else ():
            parts = _stored(model, {key: _expert_on_first(tensor, expert, axes)[None]}).values()
            yield from zip(names[key][expert :: len(tensor)], parts, strict=True)


def _expert_on_first(stack: Tensor, expert: int, axes: Axes) -> Tensor:
    """Gather one expert on rank 0. Other ranks get a meta tensor."""
    if not isinstance(stack, ShardedTensor):
        return stack[expert].detach().to("cpu" if axes.rank == 0 else "meta")
    dense = torch.empty(stack.shape[1:], dtype=stack.dtype, device="cpu" if axes.rank == 0 else "meta")
    layout, cut = stack.shard.layout, stack.shard.layout.cut
    for tp in range(axes.tp.size if cut else 1):
        held = [index for start, stop in cut.ranges[tp] for index in range(start, stop)] if cut else []
        if cut and cut.dim == 0 and expert not in held:
            continue
        parts, row = [], held.index(expert) if cut and cut.dim == 0 else expert
        for dp in range(axes.dp.size):
            theirs = layout.at(tp, dp)
            shape, (start, stop) = theirs.slice_shape()[1:], theirs.span
            low, high = max(start, row * math.prod(shape)), min(stop, (row + 1) * math.prod(shape))
            if low < high:
                own = stack.piece[low - start : high - start]
                parts.append(collectives.send_to_first(own, high - low, axes, theirs.axes))
        if axes.rank == 0 and parts:
            index: Any = (*[slice(None)] * (cut.dim - 1), held) if cut and cut.dim else ...
            dense[index] = torch.cat(parts).view(shape).cpu()
    return dense
