"""`verify`: run a model dense and sharded on one batch, and compare."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.api import parallelize
from tpcompile.capture.inputs import as_arguments
from tpcompile.capture.trace import Arguments
from tpcompile.compat.dispatch import keystr, tree_leaves_with_path, tree_map_only
from tpcompile.distributed import collectives
from tpcompile.distributed.hosts import Hosts
from tpcompile.distributed.mesh import axes_of, device_of
from tpcompile.runtime.call.model import runtime_of

#: Relative to a tensor's largest element, for the narrowest dtype in use.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


class MismatchError(AssertionError):
    """The sharded model's numbers are not the dense model's. `module` is the first that differs."""

    def __init__(self, module: str, message: str) -> None:
        super().__init__(f"{module or 'The model itself'} is the first module that differs: {message}")
        self.module, self._message = module, message

    def __reduce__(self) -> Any:
        return type(self), (self.module, self._message), vars(self)


@dataclass(frozen=True)
class Verified:
    outputs: int
    gradients: int
    #: The largest difference, relative to the largest element of its tensor.
    error: float

    def __str__(self) -> str:
        return f"{self.outputs} outputs and {self.gradients} gradients equal the dense ones, to {self.error:.1e}."


def verify(
    model: nn.Module, mesh: DeviceMesh, example_inputs: tuple[Any, ...] | Mapping[str, Any], **options: Any
) -> Verified:
    """Compare the outputs and every gradient of a dense model with those of a parallelized copy. A collective.

    The model is not changed, and must fit on one rank twice. All ranks use rank 0's weights and inputs, in eval mode,
    so that nothing is random. `options` are those of `parallelize`. Raises `MismatchError` on every rank.
    """
    if runtime_of(model) is not None:
        raise ValueError("verify needs the dense model, and parallelizes a copy of it. Call it before parallelize.")
    if options.get("float8"):
        raise ValueError("float8 changes the numbers by more than a mistake might. Verify the model without it.")
    axes, device = axes_of(mesh), device_of(mesh)
    call = tree_map_only(Tensor, lambda t: collectives.broadcast(t.to(device), *axes), as_arguments(example_inputs))
    dense = copy.deepcopy(model).to(device).eval()
    for tensor in (*dense.parameters(), *dense.buffers()):
        tensor.data, tensor.grad = collectives.broadcast(tensor.detach(), *axes), None
    sharded = parallelize(copy.deepcopy(dense), mesh, **{"backend": "eager", **options})
    dtypes: set[Any] = {options.get("param_dtype"), *(parameter.dtype for parameter in dense.parameters())}
    tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in dtypes)

    expected, actual = (_step(each, call) for each in (dense, sharded))
    outputs = {f"output{key}": _error(actual.get(key), value) for key, value in expected.items()}
    largest = max((float(p.grad.abs().max()) for p in dense.parameters() if p.grad is not None), default=0)
    gradients = {  # some, like a key's bias, are zero but for rounding
        name: _error(ours.grad, theirs.grad, largest / 100)
        for (name, theirs), ours in zip(dense.named_parameters(), sharded.parameters(), strict=True)
        if theirs.grad is not None or ours.grad is not None
    }
    errors = _worst(outputs | gradients, mesh)
    wrong = {name: error for name, error in errors.items() if error > tolerance}
    if not wrong:
        return Verified(len(outputs), len(gradients), max(errors.values(), default=0))

    theirs, ours = (_module_outputs(each, call) for each in (dense, sharded))
    for (path, _), error in _worst({key: _error(ours.get(key), value) for key, value in theirs.items()}, mesh).items():
        if error > tolerance:
            raise MismatchError(path, f"its output is off by {error:.2g} of its largest element.")
    # Forward agrees, so the fault shows first in the module that backward reaches first.
    order = {path: index for index, (path, _) in reversed(list(enumerate(theirs)))}
    name = max(wrong, key=lambda name: order.get(name.rpartition(".")[0], -1))
    what = name if name in outputs else f"the gradient of {name}"
    raise MismatchError(name.rpartition(".")[0] if name in gradients else "", f"{what} is off by {wrong[name]:.2g}.")


def _floats(result: Any) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in tree_leaves_with_path(result):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            yield keystr(path), leaf


def _step(model: nn.Module, call: Arguments) -> dict[str, Tensor]:
    """Run forward, and backward from the scalar outputs or else from all, with fixed weights on their elements."""
    outputs = dict(_floats(model(*call[0], **call[1])))
    differentiable = [tensor for tensor in outputs.values() if tensor.requires_grad]
    if roots := [tensor for tensor in differentiable if not tensor.ndim] or differentiable:
        weights = [
            torch.arange(root.numel(), device=root.device).cos().view(root.shape).to(root.dtype) for root in roots
        ]
        torch.autograd.backward(roots, weights)
    return outputs


def _module_outputs(model: nn.Module, call: Arguments) -> dict[tuple[str, str], Tensor]:
    """Return every module's outputs, in the order in which the modules finish."""
    seen: list[tuple[str, Any]] = []
    for path, module in model.named_modules():
        module.register_forward_hook(lambda _, args, result, path=path: seen.append((path, result)))
    with torch.no_grad():
        model(*call[0], **call[1])
    return {(path, f"{at}{key}"): leaf for at, (path, result) in enumerate(seen) for key, leaf in _floats(result)}


def _error(actual: Any, expected: Tensor | None, floor: float = 0) -> float:
    if actual is None or expected is None or actual.shape != expected.shape:
        return torch.inf
    actual = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
    if not expected.numel():
        return 0
    actual, expected = actual.detach().double(), expected.detach().double()
    agree = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = torch.where(agree, 0, actual - expected).abs().nan_to_num(torch.inf, torch.inf).max()
    return float(difference) / (max(floor, float(expected.nan_to_num(0, 0, 0).abs().max())) or 1)


def _worst(errors: dict[Any, float], mesh: DeviceMesh) -> dict[Any, float]:
    every_rank = Hosts(axes_of(mesh)).gather(errors)
    return {key: max(theirs.get(key, 0) for theirs in every_rank) for key in every_rank[0]}
