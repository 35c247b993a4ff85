"""Logits in the user's hands: losses and log-probabilities that are taken outside the compiled graph."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcompile.compat.dispatch import tree_leaves, without_torch_function
from tpcompile.compat.modules import legacy_reduction
from tpcompile.distributed import Axes, Axis, VocabLayout, context, name_of
from tpcompile.ops import loss, pairs
from tpcompile.tensors.deferred import DeferredTensor
from tpcompile.tensors.split import SplitTensor, unwrap


def local_logits(logits: Tensor) -> tuple[Tensor, VocabLayout]:
    """Return this rank's columns of a model's logits, and their layout. Differentiable, and nothing is gathered.

    Logits that are already whole come back as they are, with a layout of one width.
    """
    return _columns(logits)[:2]


def token_log_probs(logits: Tensor, tokens: Tensor, *, ignore_index: int = -100) -> Tensor:
    """The log-probability of each token under its row of a model's logits, in fp32 at least, and 0 where ignored.

    Differentiable. The logits are not gathered: one all-gather sends a few numbers per token. Nothing is shifted, so a
    causal model takes `token_log_probs(logits[:, :-1], ids[:, 1:])`. Under `no_grad`, see `split_logits`.
    """
    if tokens.is_floating_point() or tokens.shape != logits.shape[:-1]:
        raise ValueError(
            f"token_log_probs needs integer tokens of shape {tuple(logits.shape[:-1])}, one for each row of the "
            f"logits, but got {tokens.dtype} of shape {tuple(tokens.shape)}."
        )
    return -_row_losses(*_columns(logits), tokens, None, ignore_index, 0.0)


@contextlib.contextmanager
def split_logits() -> Iterator[None]:
    """Have models return their logits split inside this block, also under `no_grad`."""
    with context.changed("splits_logits", True):
        yield


def _columns(logits: Tensor) -> tuple[Tensor, VocabLayout, Axis]:
    if isinstance(logits, DeferredTensor):
        logits = logits.computed()
    if torch.compiler.is_compiling() or not isinstance(logits, SplitTensor):
        return logits, VocabLayout([int(logits.shape[-1])]), Axis("tp")
    cut, axis = logits.sharding.cut, logits.sharding.axis
    if cut.dim != logits.ndim - 1 or not cut.is_consecutive:
        raise ValueError(f"The logits must be split on their last dimension, but are {logits!r}.")
    local, widths = unwrap(logits), [max(1, width) for width in cut.widths]
    missing = widths[axis.rank] - cut.widths[axis.rank]
    return F.pad(local, (0, missing)) if missing else local, VocabLayout(widths, cut.size), axis


def _row_losses(
    local: Tensor, vocab: VocabLayout, axis: Axis, target: Tensor, weight: Tensor | None, ignore: int, smoothing: float
) -> Tensor:
    """Return each row's loss from this rank's columns. `target` and `weight` are whole."""

    def own(whole: Tensor) -> Tensor:
        if whole.shape[-1] != vocab.size:
            raise ValueError(f"The logits have {vocab.size} classes, but the target or weight has {whole.shape[-1]}.")
        whole = pairs.copy(whole, name_of(None), name_of(axis)) if whole.requires_grad else whole
        start, real, _ = loss.columns_of(list(vocab.widths), vocab.size, axis.rank)
        return F.pad(whole[..., start : start + real], (0, local.shape[-1] - real))

    target, weight = own(target) if target.is_floating_point() else target, None if weight is None else own(weight)
    target, valid = loss.checked_arguments(
        local.shape[:-1], local.shape[-1], target, vocab, axis, weight, None, ignore, smoothing
    )
    options = float(smoothing), list(vocab.widths), vocab.size, axis.rank, axis.group
    return loss.cross_entropy_rows(local, target, weight, valid, *options)[0]


def _loss(
    function: Callable[..., Tensor], input: Any, target: Tensor, *, weight: Tensor | None = None,
    size_average: Any = None, ignore_index: int = -100, reduce: Any = None, reduction: str = "mean", **smoothing: float,
) -> Tensor:  # fmt: skip
    """Run `F.cross_entropy` or `F.nll_loss`, on this rank's columns if it can be, with the joined batch's mean."""
    if size_average is not None or reduce is not None:
        reduction = legacy_reduction(size_average, reduce)
    options: dict[str, Any] = {"weight": weight, "ignore_index": ignore_index, **smoothing}
    axes, dim, soft = input.mesh_axes, min(1, input.ndim - 1), target.is_floating_point()
    is_global = reduction == "mean" and axes.data and torch.is_grad_enabled() and input.requires_grad
    logits = input.computed() if isinstance(input, DeferredTensor) else input
    is_split = isinstance(logits, SplitTensor) and logits.sharding.cut.dim == dim and not logits.part.is_dense
    if is_split and function is F.cross_entropy and reduction in ("mean", "sum", "none"):
        last = target.movedim(dim, -1) if soft else target
        rows = _row_losses(
            *_columns(logits.movedim(dim, -1)), last, weight, ignore_index, smoothing.get("label_smoothing", 0.0)
        )
        widened = torch.is_autocast_enabled(logits.device.type) and logits.dtype != torch.float64
        dtype = torch.float32 if widened else torch.promote_types(logits.dtype, target.dtype)
    elif is_global:
        rows = function(logits, target, reduction="none", **options)
        dtype = rows.dtype
    else:
        return function(logits, target, reduction=reduction, **options)
    if reduction != "mean":
        return (rows.sum(dtype=loss.work_dtype(rows)) if reduction == "sum" else rows).to(dtype)
    return loss.mean_of_rows(rows, target, weight, ignore_index, axes if is_global else Axes()).to(dtype)


class _Watched:
    """Logits that notice the loss they are given to. What is computed from them is watched too."""

    mesh_axes: Axes
    classes: int

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            if torch.compiler.is_compiling():  # a graph's losses are the passes' to find
                return function(*args, **(kwargs or {}))
            return _call_watched(function, args, kwargs or {})


def _call_watched(function: Any, args: Any, kwargs: Any) -> Any:
    if function in (F.cross_entropy, F.nll_loss) and isinstance(args[0], _Watched):
        return _loss(function, *args, **kwargs)
    result = function(*args, **kwargs)
    for tensor in result if isinstance(result, tuple | list) else [result]:
        if isinstance(tensor, Tensor):
            source = next((leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Watched)), None)
            if source is not None and source.classes in tensor.shape:
                _watch(tensor, source.mesh_axes, source.classes)
    return result


class Logits(_Watched, Tensor):
    """Whole logits, which are watched so that a mean loss is that of the joined batch. Else a plain tensor."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


class SplitLogits(_Watched, SplitTensor):
    pass


class DeferredLogits(_Watched, DeferredTensor):
    pass


_WATCHED: dict[type, type] = {Tensor: Logits, SplitTensor: SplitLogits, DeferredTensor: DeferredLogits}


def _watch(tensor: Any, axes: Axes, classes: int) -> None:
    if type(tensor) in _WATCHED and (type(tensor) is not Tensor or (axes.data and tensor.grad_fn is not None)):
        tensor.__class__, tensor.mesh_axes, tensor.classes = _WATCHED[type(tensor)], axes, classes


def watch(results: Any, axes: Axes, vocabularies: set[int]) -> None:
    """Have the logits among a call's results notice their loss. They change their class, and stay the same objects."""
    for leaf in tree_leaves(results):
        if isinstance(leaf, Tensor) and leaf.ndim > 1:
            if isinstance(leaf, SplitTensor):
                if leaf.sharding.vocabulary:
                    _watch(leaf, axes, leaf.sharding.cut.size)
            elif leaf.shape[-1] in vocabularies:
                _watch(leaf, axes, leaf.shape[-1])
