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
from tpcompile.runtime.in_step import batches
from tpcompile.tensors import provenance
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

    if not torch.compiler.is_compiling() and (target.is_floating_point() or weight is not None):
        batches.require_same_targets({"the target": target, "the weight": weight}, Axes(axis), local.device)
    target, weight = own(target) if target.is_floating_point() else target, None if weight is None else own(weight)
    target, valid = loss.checked_arguments(
        local.shape[:-1], local.shape[-1], target, vocab, axis, weight, None, ignore, smoothing
    )
    options = float(smoothing), list(vocab.widths), vocab.size, axis.rank, axis.group
    return loss.cross_entropy_rows(local, target, weight, valid, *options)[0]


def is_mean(options: dict[str, Any]) -> bool:
    """Whether the options of `F.cross_entropy` or `F.nll_loss` ask for a mean."""
    return _reduction(options.get("size_average"), options.get("reduce"), options.get("reduction", "mean")) == "mean"


def _reduction(size_average: Any, reduce: Any, reduction: str) -> str:
    return reduction if size_average is None and reduce is None else legacy_reduction(size_average, reduce, False)


def loss_of(
    function: Callable[..., Tensor], axes: Axes, input: Any, target: Tensor, *, weight: Tensor | None = None,
    size_average: Any = None, ignore_index: int = -100, reduce: Any = None, reduction: str = "mean", **smoothing: float,
) -> Tensor:  # fmt: skip
    """Run `F.cross_entropy` or `F.nll_loss`, on this rank's columns if it can be. A mean is joined over `axes`."""
    reduction = _reduction(size_average, reduce, reduction)
    options: dict[str, Any] = {"weight": weight, "ignore_index": ignore_index, **smoothing}
    dim, soft = min(1, input.ndim - 1), target.is_floating_point()
    logits = input.computed() if isinstance(input, DeferredTensor) else input
    cut = logits.sharding.cut if isinstance(logits, SplitTensor) and not logits.part.is_dense else None
    is_split = cut is not None and cut.dim == dim and cut.is_consecutive
    if is_split and function is F.cross_entropy and reduction in ("mean", "sum", "none"):
        last = target.movedim(dim, -1) if soft else target
        rows = _row_losses(
            *_columns(logits.movedim(dim, -1)), last, weight, ignore_index, smoothing.get("label_smoothing", 0.0)
        )
        widened = torch.is_autocast_enabled(logits.device.type) and logits.dtype != torch.float64
        dtype = torch.float32 if widened else torch.promote_types(logits.dtype, target.dtype)
    elif axes and reduction == "mean":
        rows = function(logits, target, reduction="none", **options)
        dtype = rows.dtype
    else:
        return function(logits, target, reduction=reduction, **options)
    if reduction != "mean":
        return (rows.sum(dtype=loss.work_dtype(rows)) if reduction == "sum" else rows).to(dtype)
    return loss.mean_of_rows(rows, target, weight, ignore_index, axes).to(dtype)


class _Watched:
    """Logits that notice the loss they are given to. What is computed from them is watched too."""

    #: The axes over which their mean is joined, and the sizes of the model's vocabularies.
    mean_axes: Axes
    vocabularies: set[int]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            if torch.compiler.is_compiling():  # a graph's losses are the passes' to find
                return function(*args, **(kwargs or {}))
            return _call_watched(function, args, kwargs or {})


def _call_watched(function: Any, args: Any, kwargs: Any) -> Any:
    if function in (F.cross_entropy, F.nll_loss) and isinstance(logits := args[0], _Watched):
        trains = torch.is_grad_enabled() and args[0].requires_grad
        return loss_of(
            function, logits.mean_axes if trains and not provenance.is_picked(logits) else Axes(), *args, **kwargs
        )
    result = function(*args, **kwargs)
    results = [each for each in (result if isinstance(result, tuple | list) else [result]) if isinstance(each, Tensor)]
    if results and (sources := [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Watched)]):
        provenance.follow(function, args, kwargs, result)
        for tensor in results:
            _watch(tensor, sources[0].mean_axes, sources[0].vocabularies)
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


def _watch(tensor: Any, axes: Axes, vocabularies: set[int]) -> None:
    is_logits = type(tensor) in _WATCHED and tensor.ndim and provenance.of(tensor).widths & vocabularies
    if is_logits and (type(tensor) is not Tensor or (axes and tensor.grad_fn is not None)):
        tensor.__class__, tensor.mean_axes, tensor.vocabularies = _WATCHED[type(tensor)], axes, vocabularies


def watch(results: Any, axes: Axes, vocabularies: set[int]) -> None:
    """Have the logits among a call's results notice their loss. They change their class, and stay the same objects."""
    for leaf in tree_leaves(results):
        if type(leaf) in _WATCHED and leaf.ndim > 1:
            widths = provenance.of(leaf).widths
            if isinstance(leaf, SplitTensor):
                widths = frozenset([leaf.sharding.cut.size] * leaf.sharding.vocabulary)
            elif isinstance(leaf, DeferredTensor):
                widths = frozenset(leaf.shape[-1:])
            if widths & vocabularies or (widths and isinstance(leaf, SplitTensor)):
                provenance.mark(leaf, provenance.Provenance(provenance.of(leaf).rows, widths=widths))
                _watch(leaf, axes, vocabularies | widths if isinstance(leaf, SplitTensor) else vocabularies)
