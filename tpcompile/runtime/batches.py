"""tp peers work on one batch together. So they must get the same inputs, and the same gradients of the results."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tpcompile.distributed import Axes, collectives
from tpcompile.tensors import Wrapper

_FIRST_CALLS = 2
#: Relative to a tensor's norm. Gradients come from the user's own kernels, which need not repeat their rounding.
_INPUT_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 2e-2
#: Elements at a time. A gradient of logits may be most of the memory.
_CHUNK = 2**20


@dataclass
class BatchCheck:
    """Compares the batches of tp peers: on the first calls, or on all."""

    peers: Axes
    always: bool
    calls: int = 0
    awaits_results: bool = False

    @property
    def is_early(self) -> bool:
        return self.calls < _FIRST_CALLS

    @property
    def is_due(self) -> bool:
        return self.is_early or self.always

    def run(self, inputs: Mapping[str, Any]) -> None:
        if difference := _first_difference(inputs, self.peers, _INPUT_TOLERANCE):
            raise ValueError(
                f"tp peers were given different batches: {difference}. They work on one batch together, so choose it "
                "by dp rank alone, as tpcompile.sampler and tpcompile.hf.Trainer do, and seed random augmentation "
                "alike."
            )
        self.calls, self.awaits_results = self.calls + 1, bool(self.peers)

    def watch(self, results: Any) -> None:
        """If the call's inputs were compared, compare the gradients that its results get. A loss is left out."""
        for name, tensor in _tensors("output", results) if self.awaits_results else ():
            if tensor.grad_fn is not None and tensor.ndim:
                tensor.register_hook(functools.partial(_require_same_gradient, name, self.peers))
        self.awaits_results = False


@torch.compiler.disable
def _require_same_gradient(name: str, peers: Axes, grad: Tensor | None) -> None:
    if difference := _first_difference({f"the gradient of {name}": grad}, peers, _GRADIENT_TOLERANCE):
        raise ValueError(
            f"tp peers computed different losses from the model's results: {difference}. After the model they must "
            "use the same targets, weights and random numbers. Move that code into the model, or seed it alike."
        )


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Return the whole tensors in a batch. Pytrees would miss dataclasses and a tokenizer's `BatchEncoding`."""
    if isinstance(value, Tensor):
        if not isinstance(value, Wrapper) and value.layout == torch.strided:
            yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{name}[{key!r}]", item)
    elif isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        keys = vars(value) if isinstance(value, SimpleNamespace) else [each.name for each in dataclasses.fields(value)]
        for key in keys:
            yield from _tensors(f"{name}.{key}", getattr(value, key, None))


def _first_difference(values: Mapping[str, Any], peers: Axes, tolerance: float) -> str | None:
    if not peers:
        return None
    prints = {name: _fingerprint(tensor) for each in values.items() for name, tensor in _tensors(*each)}
    first, *others = collectives.gather_objects(prints, peers)
    for rank, theirs in enumerate(others, start=1):
        for name in (*first, *theirs):
            if difference := _difference(first.get(name), theirs.get(name), tolerance):
                return f"{name} {difference} on tp ranks 0 and {rank}"
    return None


def _fingerprint(tensor: Tensor) -> tuple[tuple[int, ...], str | list[float]]:
    flat = tensor.detach().reshape(-1)
    if not (flat.is_floating_point() or flat.is_complex()):
        return tuple(tensor.shape), hashlib.sha256(flat.cpu().numpy().tobytes()).hexdigest()
    generator, sums = torch.Generator(flat.device).manual_seed(0), flat.new_zeros(3, dtype=torch.float64)
    for chunk in flat.split(_CHUNK):
        # Masks hold the most negative number there is, which would drown the rest.
        values = (chunk.abs() if chunk.is_complex() else chunk).double().nan_to_num(1).clamp(-1e4, 1e4)
        weights = torch.rand(2, len(values), generator=generator, device=flat.device) - 0.5
        sums += (torch.cat([values[None], weights]) * values).sum(1)
    squares, *projections = sums.tolist()
    return tuple(tensor.shape), [squares**0.5, *projections]


def _difference(first: Any, second: Any, tolerance: float) -> str | None:
    if first is None or second is None:
        return "is not given to both"
    if first[0] != second[0]:
        return f"has the shapes {first[0]} and {second[0]}"
    if isinstance(first[1], str) or isinstance(second[1], str):
        return None if first[1] == second[1] else "has different values"
    close = all(abs(a - b) <= tolerance * first[1][0] for a, b in zip(first[1], second[1], strict=True))
    return None if close else "has different values"
