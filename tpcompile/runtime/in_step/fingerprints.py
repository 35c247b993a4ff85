"""Comparing values between tp peers: wholly, on the host, or by a sample, on the device and with no wait for it."""

import dataclasses
import functools
import hashlib
import numbers
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpcompile.distributed import Axes, collectives
from tpcompile.distributed.hosts import Hosts
from tpcompile.tensors import Wrapper
from tpcompile.tensors.transfers import to_device

#: Elements at a time. A gradient of logits may be most of the memory.
_CHUNK = 2**20
#: The most elements in a sample: of a floating-point tensor, and of another.
_SAMPLE = {True: 2**14, False: 2**18}
#: The numbers that a rank sends of its samples: hashes of a text, of the shapes and of the integers, and three sums.
LENGTH = 7


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Give the whole tensors and the numbers in a batch. Pytrees would miss dataclasses and a `BatchEncoding`."""
    if isinstance(value, Tensor):
        if not (isinstance(value, Wrapper) or value.is_meta or value.is_nested) and value.layout == torch.strided:
            yield name, value
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf":
            yield name, torch.from_numpy(value.astype(float if value.dtype.kind == "f" else np.int64))
    elif isinstance(value, numbers.Real):
        if not isinstance(value, bool):  # a flag may be for logging. One that changes the work changes the graph.
            yield name, str(value) if isinstance(value, numbers.Integral) else f"{float(value):.6g}"
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(f"{name}[{key!r}]", item)
    elif isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        keys = vars(value) if isinstance(value, SimpleNamespace) else [each.name for each in dataclasses.fields(value)]
        for key in keys:
            yield from leaves(f"{name}.{key}", getattr(value, key, None))


def first_difference(values: Mapping[str, Any], peers: Axes, tolerance: float) -> str | None:
    """Say which value is the first to differ. `tolerance` is relative to a tensor's norm. The host waits."""
    prints = {name: _fingerprint(leaf) for each in values.items() for name, leaf in leaves(*each)}
    (_, first), *others = Hosts(peers, "fingerprints").distinct(prints).items()
    for rank, theirs in others:
        for name in (*first, *theirs):
            if difference := _difference(first.get(name), theirs.get(name), tolerance):
                return f"{name} {difference} on {peers.names} ranks 0 and {rank}"
    return None


def _as_real(values: Tensor) -> Tensor:
    # Masks hold the most negative number there is, which would drown the rest.
    return (values.abs() if values.is_complex() else values).double().nan_to_num(1).clamp(-1e4, 1e4)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _fingerprint(leaf: Tensor | str) -> tuple[tuple[int, ...], str | list[float]]:
    if isinstance(leaf, str):
        return (), leaf
    flat = leaf.detach().reshape(-1)
    if not _is_inexact(flat):
        return tuple(leaf.shape), hashlib.sha256(flat.cpu().numpy().tobytes()).hexdigest()
    generator, sums = torch.Generator(flat.device).manual_seed(0), flat.new_zeros(3, dtype=torch.float64)
    for values in map(_as_real, flat.split(_CHUNK)):
        weights = torch.rand(2, len(values), generator=generator, device=flat.device) - 0.5
        sums += (torch.cat([values[None], weights]) * values).sum(1)
    squares, *projections = sums.tolist()
    return tuple(leaf.shape), [squares**0.5, *projections]


def _difference(first: Any, second: Any, tolerance: float) -> str | None:
    if first is None or second is None:
        return "is not given to both"
    if first[0] != second[0]:
        return f"has the shapes {first[0]} and {second[0]}"
    if isinstance(first[1], str) or isinstance(second[1], str):
        return None if first[1] == second[1] else "has different values"
    close = all(abs(a - b) <= tolerance * first[1][0] for a, b in zip(first[1], second[1], strict=True))
    return None if close else "has different values"


def samples_agree(
    values: Mapping[str, Any], text: str, peers: Axes, device: torch.device, tolerance: float, flag: bool = False
) -> tuple[Tensor, Tensor]:
    """Return whether the peers have the same text and, by a sample, the same values, and each one's `flag`.

    Both are on `device`. It takes one all-gather.
    """
    found = sorted((pair for each in values.items() for pair in leaves(*each)), key=lambda pair: pair[0])
    facts = [(name, leaf if isinstance(leaf, str) else tuple(leaf.shape)) for name, leaf in found]
    own = to_device(
        torch.tensor([_hash(text), _hash(repr(facts)), 0, 0, 0, 0, flag], dtype=torch.float64, device="cpu"), device
    )
    hashed: Any = 0
    for tensor in (leaf.detach() for _, leaf in found if isinstance(leaf, Tensor) and leaf.numel()):
        is_inexact = _is_inexact(tensor)
        sample, weights = _sample(tensor, _SAMPLE[is_inexact]), _weights(is_inexact, tensor.device)
        if is_inexact:
            norm = torch.linalg.vector_norm(sample := _as_real(sample)) + 1e-300
            sums = torch.cat([norm.log()[None], (weights[:, : len(sample)] * sample).sum(1) / norm])
            own[3:-1].add_(to_device(sums, device), alpha=0.5 / tolerance)
        else:
            hashed = hashed * 31 + to_device((weights[: len(sample)] * sample.long()).sum(), device)
    if isinstance(hashed, Tensor):
        own[2] = hashed >> 12  # so that fp64 holds it exactly
    rows = functools.reduce(collectives.all_gather, peers, own).view(-1, LENGTH)
    return (rows - rows[0])[:, :-1].abs().max() <= 0.5, rows[:, -1]


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])


def _sample(tensor: Tensor, most: int) -> Tensor:
    """Return evenly spaced elements. The step is odd, so that it does not stay in one column of a power of two."""
    return tensor.reshape(-1)[:: -(-tensor.numel() // most) | 1]


@functools.cache
def _weights(is_inexact: bool, device: torch.device) -> Tensor:
    generator, count = torch.Generator(device).manual_seed(0), _SAMPLE[is_inexact]
    if is_inexact:
        return torch.rand(2, count, generator=generator, device=device, dtype=torch.float64) - 0.5
    return torch.randint(2**62, (count,), generator=generator, device=device)
