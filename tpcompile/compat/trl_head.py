"""TRL's chunked head, which is Triton kernels or loops with writes, as our op `head_scores`."""

import contextlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def replaced() -> contextlib.AbstractContextManager[Any]:
    """Return a block in which the forward that TRL gives a model scores all rows, and does so with our op."""
    utils = sys.modules.get("trl.trainer.utils")
    if not hasattr(utils, "_ChunkedLogProbFunction"):
        return contextlib.nullcontext()
    return mock.patch.multiple(
        utils,
        _ChunkedLogProbFunction=_Scores,
        _use_triton=_never,
        maybe_gather_lm_head_ctx=_nothing,
        align_module_device=_nothing,
    )


def divergence_of(prepared: Callable[[Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Return a block in which TRL's loss for distillation takes `prepared(operand)` for each of its operands."""
    module = sys.modules["trl.trainer.distillation_trainer"]
    apply = module.ChunkedDivergenceFunction.apply
    ours = SimpleNamespace(apply=lambda *operands: apply(*map(prepared, operands)))
    return mock.patch.object(module, "ChunkedDivergenceFunction", ours)


def _never(device: torch.device) -> bool:
    return False


def _nothing(*given: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


class _Scores:
    @staticmethod
    def apply(
        hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float, chunk: int,
        cap: float | None, scale: float, outputs: tuple[str, ...], *ids: Tensor | None,
    ) -> Any:  # fmt: skip
        """`ids` restrict the vocabulary or ask for more tokens' scores. TRL's own code does that, on the whole head."""
        if any(each is not None for each in ids):
            own = sys.modules["trl.kernels.chunked_logprob"].ChunkedLogProbFunction
            return own.apply(hidden, weight, bias, targets, temperature, chunk, cap, scale, outputs, *ids)
        device, classes = hidden.device.type, weight.shape[0]
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        operands = [each.to(dtype) for each in (hidden, weight, bias) if each is not None]
        tail = [scale / temperature] if cap is None else [scale / cap, cap / temperature]
        valid = torch.ones_like(targets, dtype=torch.bool)
        log_probs, *others = torch.ops.tpcompile.head_scores(
            operands, targets, valid, tail, [classes], classes, 0, "", False
        )
        names = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
        return log_probs, *(each if name in outputs else None for name, each in zip(names, others, strict=True)), None
