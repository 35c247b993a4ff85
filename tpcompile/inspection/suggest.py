"""`suggest`: run the passes for each mesh that could serve, and rank those that fit by their estimated time."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tpcompile.checkpoint import quantized
from tpcompile.compat.modules import experts_of
from tpcompile.inspection import timing
from tpcompile.inspection.estimate import Estimate, estimating
from tpcompile.inspection.facts import human
from tpcompile.inspection.models import MOST_RANK, MOST_TOKENS, ModelSpec, Source
from tpcompile.inspection.pasting import Job
from tpcompile.inspection.suggestion import Suggestion
from tpcompile.passes.memory.choosing import GIB, USABLE, Ladder
from tpcompile.passes.memory.timeline import Held

#: Below this many tokens for a rank, cp is not tried.
_FEWEST_TOKENS = 4096
_MOST_STAGES = 8
MOST_GPUS = 2**16
Model = nn.Module | str | os.PathLike[str]


class NothingFitsError(ValueError):
    pass


def suggest(
    model: Model, gpus: int, per_node: int | None = None, gpu: str = "h100", seq: int = 4096, *, batch: int = 1,
    example_inputs: Any = None, param_dtype: torch.dtype | None = torch.bfloat16, lora: int | None = None,
    quantize: str | None = None, reference: Model | bool | None = None, float8: bool = False, pipelines: bool = True,
    **device: float,
) -> list[Suggestion]:  # fmt: skip
    """Return the meshes and options that fit, the fastest first. It needs one process, no weights and no GPU.

    All are timed on one global batch, of `batch` rows for each GPU. Only if none fits are they tried with
    `offload=True`. If none fits then, a `ValueError` says by how much.

    Args:
        model: a dense model, which may be on the meta device, or a name, for fp32 weights.
        per_node: by default all the GPUs, up to 8.
        batch, seq: the rows and tokens of a micro-batch, unless `example_inputs` gives one.
        lora, quantize: for a name, the rank of adapters on every linear layer, and the 4-bit format of their base,
            such as "nf4". The base is otherwise in bf16.
        reference: a frozen model that also runs forward on each micro-batch: a module, or a name for bf16 weights.
            `True` is a copy of the model or, if that has adapters, its own weights with those switched off.
        float8: estimate every mesh with that option, which is never chosen unasked.
        pipelines: also try meshes with pp. One call must then take the rows of all its micro-batches.
        device: figures in place of the GPU's own, named as the fields of `timing.Device`, such as `memory_gib`.
    """
    _require_counts(MOST_GPUS, gpus=gpus)
    _require_counts(MOST_GPUS, per_node=(per_node := min(gpus, 8) if per_node is None else per_node))
    _require_counts(MOST_TOKENS, seq=seq, batch=batch)
    if gpus > per_node and gpus % per_node:
        raise ValueError(f"{gpus} GPUs are not whole nodes of {per_node}.")
    figures = timing.device_named(gpu, device)
    if float8 and not figures.float8_speedup:
        raise ValueError(f"float8 needs products in 8 bits, which the {gpu} lacks.")
    trained = _trained(model, batch, seq, lora, quantize)
    frozen = _reference(reference, trained, batch, seq)
    inputs = trained.inputs if example_inputs is None else example_inputs
    stages, per_node = _stages(gpus, per_node) if pipelines else [], min(gpus, per_node)
    beside = (frozen.model, frozen.inputs) if frozen else ()
    with estimating(trained.model, inputs, batch, seq, param_dtype, figures, per_node, stages, *beside) as estimate:
        found = _fitting(estimate, gpus, {"float8": True} if float8 else {})
    rows, length = (estimate.rows, None) if estimate.ids is None else estimate.ids.shape
    job = Job(trained, frozen, gpus, per_node, figures.host_gib * GIB, rows, length)
    return [job.with_lines(each) for each in sorted(found, key=lambda each: each.step_seconds)]


def _trained(model: Model, batch: int, seq: int, lora: int | None, quantize: str | None) -> Source:
    if lora is not None:
        _require_counts(MOST_RANK, lora=lora)
    if quantize not in (None, *quantized.NAMES):
        raise ValueError(f"quantize must be one of {', '.join(quantized.NAMES)}, but is {quantize!r}.")
    if isinstance(model, nn.Module):
        if lora or quantize:
            raise ValueError("lora and quantize change a model that is named. Give a module its adapters yourself.")
        return Source(model)
    source = ModelSpec(os.fspath(model), batch, seq, lora, None, quantize).on_meta(
        torch.bfloat16 if lora else torch.float32
    )
    if getattr(source.model, "is_loaded_in_4bit", False) and not lora:
        raise ValueError("A 4-bit model needs --lora, since its weights do not train.")
    return source


def _reference(reference: Model | bool | None, trained: Source, batch: int, seq: int) -> Source | None:
    if reference is None or reference is False:
        return None
    if reference is True:
        return trained
    if isinstance(reference, nn.Module):
        return trained if set(reference.parameters()) <= set(trained.model.parameters()) else Source(reference)
    if not isinstance(reference, str | os.PathLike):
        raise TypeError(f"reference must be True, a module or a model's name, but is {reference!r}.")
    return ModelSpec(os.fspath(reference), batch, seq).on_meta(torch.bfloat16)


def _fitting(estimate: Estimate, gpus: int, asked: dict[str, Any]) -> list[Suggestion]:
    """`asked` are the options that every mesh gets."""
    device, per_node = estimate.device, estimate.per_node
    room, found, closest = int(USABLE * device.memory_gib * GIB), list[Suggestion](), list[Suggestion]()
    has_experts = any(experts_of(each.model) for each in (estimate, estimate.reference or estimate))
    meshes = list(_meshes(gpus, per_node, estimate.tokens))
    for size in estimate.stages:
        inner = _meshes(gpus // size, min(per_node, gpus // size), estimate.tokens)
        meshes += [{"pp": size} | mesh for mesh in inner if not mesh.keys() & {"dp_replicate", "cp"}]
    for mesh, deals in itertools.product(meshes, [False, True][: 1 + has_experts]):
        options = {"sequence_parallel": True} if mesh["tp"] > 1 else {}
        options |= {"expert_parallel": True} if deals else {}
        if (fitting := _within_budget(estimate, mesh, options | asked)) and fitting.peak_bytes <= room:
            found.append(fitting)
        elif fitting and "pp" not in mesh:
            closest.append(fitting)
    if found:
        return found
    offloaded = [estimate(each.mesh, _planned(each) | {"offload": True}) for each in closest]
    if found := [each for each in offloaded if each.peak_bytes <= room and each.host_bytes <= device.host_gib * GIB]:
        return found
    least = (min(each, key=lambda each: each.peak_bytes) for each in (closest, offloaded))
    raise NothingFitsError(_what_would_help(estimate, room, *least))


def _require_counts(most: int, **counts: Any) -> None:
    for name, count in counts.items():
        if type(count) is not int or not 0 < count <= most:
            raise ValueError(f"{name} must be a positive integer, up to {most:,}, but is {count!r}.")


def _stages(gpus: int, per_node: int) -> list[int]:
    """Return the one pp that is tried, if any: the largest that divides the nodes, or else the one node's GPUs."""
    most = gpus // per_node if gpus > per_node else gpus
    return [size for size in range(2, _MOST_STAGES + 1) if most % size == 0][-1:]


def _meshes(gpus: int, per_node: int, seq: int) -> Iterator[dict[str, int]]:
    """tp stays within a node. The weights are sharded over all ranks, or else within each node."""
    sizes = [size for size in range(1, gpus + 1) if gpus % size == 0]
    for tp, cp in itertools.product(sizes, sizes):
        if min(gpus, per_node) % tp or gpus % (tp * cp) or (cp > 1 and seq < cp * _FEWEST_TOKENS):
            continue
        inner = {"cp": cp, "tp": tp} if cp > 1 else {"tp": tp}
        yield {"dp": gpus // tp // cp} | inner
        if gpus > per_node and per_node % (tp * cp) == 0:
            yield {"dp_replicate": gpus // per_node, "dp": per_node // tp // cp} | inner


def _within_budget(estimate: Estimate, mesh: dict[str, int], options: Any) -> Suggestion | None:
    if options.get("expert_parallel") and mesh["dp"] * mesh.get("cp", 1) == 1:
        return None
    try:
        return estimate(mesh, options | {"memory_budget": "auto"})
    except ValueError:
        if options.get("expert_parallel"):  # there are fewer experts than ranks
            return None
        raise


def _planned(suggestion: Suggestion) -> dict[str, Any]:
    """Return the options that it was estimated with."""
    return {name: value for name, value in suggestion.options.items() if name != "param_dtype"}


def _longest_rows(tokens: int, room: int, ladder: Ladder, held: Held) -> int | None:
    parts = (2**power for power in range(1, tokens.bit_length()))
    return next((tokens // each for each in parts if ladder.scaled(1 / each).needs(held) <= room), None)


def _smaller_weights(estimate: Estimate, closest: Suggestion, reference_bytes: int, room: int) -> Iterator[str]:
    """Name each way to hold less of the model with what it leaves, since that may still be too much."""
    weights = [weight for _, weight in estimate.weights if weight.ndim > 1]
    elements = sum(weight.numel() for weight in weights)
    trains = 2 * sum(weight.numel() for weight in weights if weight.requires_grad) > elements
    ways: dict[str, float] = {"adapters (--lora)": torch.bfloat16.itemsize} if trains else {}
    if all(weight.itemsize > 1 for weight in weights):
        ways[f"{'adapters on ' * trains}a 4-bit base ({'--lora and ' * trains}--quantize nf4)"] = 0.5
    shards = math.prod(closest.mesh.values()) // closest.mesh.get("dp_replicate", 1)
    others = 0 if estimate.reference is estimate else reference_bytes  # with adapters, a model needs no copy
    for way, itemsize in ways.items():
        left = elements * itemsize / shards + others
        yield f"{way}, for {human(left)} or more of weights" + ", which must then be offloaded" * (left > room)


def _what_would_help(estimate: Estimate, room: int, closest: Suggestion, offloaded: Suggestion) -> str:
    """Name only what attacks the cause. Rows and GPUs are named with the figure at which the estimate fits."""
    ladder, held = estimate.ladder(closest.mesh, _planned(closest))
    beside, found = estimate.reference_bytes(closest.mesh, _planned(closest)), list[str]()
    if ladder.needs(Held(0, 0)) <= max(room, held.state + held.gradients):  # or the activations are the cause
        found += _smaller_weights(estimate, closest, beside, room)
    to_offload = f"{human(offloaded.host_bytes)} of the host's memory for each GPU, to offload"
    if tokens := _longest_rows(estimate.tokens, room, ladder, held):
        found.append(f"shorter rows, of about {tokens:,} tokens")
    elif offloaded.peak_bytes <= room:
        found.append(to_offload)
    elif tokens := _longest_rows(estimate.tokens, room, *estimate.ladder(offloaded.mesh, _planned(offloaded))):
        found.append(f"both shorter rows, of about {tokens:,} tokens, and up to {to_offload}")
    for times in (2**power for power in range(1, 11)):
        if ladder.needs(replace(held, state=held.state // times, gradients=held.gradients // times)) <= room:
            found.append(f"about {times * math.prod(closest.mesh.values()):,} GPUs")
            break
    found.append(f"GPUs of {human(ladder.needs(held) / USABLE)}")
    mesh = " ".join(f"{axis}={size}" for axis, size in closest.mesh.items())
    return (
        f"Nothing fits. The closest is {mesh} with every block recomputed, at an estimated "
        f"{human(closest.peak_bytes)}, which is {human(closest.peak_bytes - room)} over the {human(room)} that tensors "
        f"may take. Weights, gradients and optimizer state are {human(held.state + held.gradients - beside)} of that"
        f"{f', and the reference {human(beside)}' if beside else ''}. "
        f"It would help to have {'; or '.join(found)}."
    )
