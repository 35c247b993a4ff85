"""Checks that ranks have what they must have in common. Each raises on every rank that takes part."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from tpcompile import collectives
from tpcompile.layout import Axes, Axis
from tpcompile.wrapper import Wrapper

_FIRST_CALLS = 2
Result = TypeVar("Result")


def together(axes: Axes, doing: str, work: Callable[[], Result]) -> Result:
    """Run `work`, which has no collectives. If it fails on one rank it fails on all, so that none waits in vain."""
    failure: BaseException | None = None
    try:
        result = work()
    except CheckpointException as error:
        failure = next(iter(error.failures.values()))[0]
    except Exception as error:
        failure = error
    reports = collectives.gather_objects(failure and f"{type(failure).__name__}: {failure}", axes)
    if failure is not None:
        raise failure
    for rank, report in enumerate(reports):
        if report:
            raise RuntimeError(f"{doing} failed on rank {rank} of the mesh: {report}")
    return result


def require_agreement(facts: Mapping[str, Any], axes: Axes) -> None:
    """All ranks of the mesh must have the same facts."""
    first, *others = collectives.gather_objects({key: repr(value) for key, value in facts.items()}, axes)
    for rank, theirs in enumerate(others, start=1):
        for key in (*first, *theirs):
            if first.get(key) != theirs.get(key):
                raise ValueError(
                    f"Ranks disagree on {key}: {first.get(key, 'missing')} on the mesh's rank 0, but "
                    f"{theirs.get(key, 'missing')} on its rank {rank}. Give every rank the same model and options."
                )
        if list(first) != list(theirs):
            raise ValueError(f"Rank {rank} of the mesh has its parameters in another order than rank 0.")


@dataclass
class BatchCheck:
    """Compares the batches of tp peers: on the first calls, or on all."""

    axis: Axis
    always: bool
    calls: int = 0

    @property
    def is_early(self) -> bool:
        return self.calls < _FIRST_CALLS

    @property
    def is_due(self) -> bool:
        return self.is_early or self.always

    def run(self, inputs: Mapping[str, Any]) -> None:
        if self.axis.size > 1:
            _require_same_batch(inputs, self.axis)
        self.calls += 1


def _require_same_batch(inputs: Mapping[str, Any], axis: Axis) -> None:
    """The tensors among the inputs must be the same, to within rounding."""
    tensors = {name: t for name, t in inputs.items() if isinstance(t, Tensor) and not isinstance(t, Wrapper)}
    prints = {name: _fingerprint(tensor) for name, tensor in tensors.items() if tensor.layout == torch.strided}
    first, *others = collectives.gather_objects(prints, Axes(axis))
    for rank, theirs in enumerate(others, start=1):
        for name in (*first, *theirs):
            if difference := _difference(first.get(name), theirs.get(name)):
                raise ValueError(
                    f"tp peers were given different batches: {name} {difference} on tp ranks 0 and {rank}. They work "
                    "on one batch together, so choose it by dp rank alone, as tpcompile.sampler and "
                    "tpcompile.hf.Trainer do, and seed random augmentation alike."
                )


def _fingerprint(tensor: Tensor) -> tuple[tuple[int, ...], str | list[float]]:
    flat = tensor.detach().reshape(-1)
    if not (flat.is_floating_point() or flat.is_complex()):
        return tuple(tensor.shape), hashlib.sha256(flat.cpu().numpy().tobytes()).hexdigest()
    # Masks hold the most negative number there is, which would drown the rest.
    values = (flat.abs() if flat.is_complex() else flat).float().nan_to_num(1).clamp(-1e4, 1e4)
    weights = (
        torch.rand(2, len(values), generator=torch.Generator().manual_seed(0), device="cpu").to(values.device) - 0.5
    )
    return tuple(tensor.shape), [values.norm().item(), *(weights * values).sum(1).tolist()]


def _difference(first: Any, second: Any) -> str | None:
    if first is None or second is None:
        return "is not given to both"
    if first[0] != second[0]:
        return f"has the shapes {first[0]} and {second[0]}"
    if isinstance(first[1], str) or isinstance(second[1], str):
        return None if first[1] == second[1] else "has different values"
    close = all(abs(a - b) <= 1e-4 * first[1][0] for a, b in zip(first[1], second[1], strict=True))
    return None if close else "has different values"
