"""Mean losses in the parts of a call that are not compiled, as behind a graph break. They follow the graphs' rule."""

from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F

from tpcompile.compat import dynamo
from tpcompile.compat.autograd import in_custom_function
from tpcompile.compat.checkpoints import in_checkpoint
from tpcompile.compat.dispatch import without_torch_function
from tpcompile.distributed import Axes, context
from tpcompile.runtime.losses import logits
from tpcompile.tensors import provenance


class JoinMeans(dynamo.UncompiledMode):
    """`entry` is the code that enters this mode. A checkpoint that begins after it is recomputed without the mode."""

    def __init__(self, axes: Axes, entry: CodeType) -> None:
        super().__init__()
        self.axes, self.entry = axes, entry

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or context.current.in_graph:  # a graph's losses are the passes' to find
            return function(*args, **(kwargs or {}))
        if function in (F.cross_entropy, F.nll_loss):
            return _loss(function, self.axes, self.entry, *args, **(kwargs or {}))
        result = function(*args, **(kwargs or {}))
        _follow(function, args, kwargs or {}, result)
        return result


@torch.compiler.disable
def _follow(function: Any, args: Any, kwargs: Any, result: Any) -> None:
    with without_torch_function():
        provenance.follow(function, args, kwargs, result)


@torch.compiler.disable
def _loss(function: Any, axes: Axes, entry: CodeType, input: Any, target: Any, **options: Any) -> Any:
    is_joined = logits.is_mean(options) and not provenance.is_picked(target)
    if is_joined and in_checkpoint(since=entry):
        raise ValueError(
            "A mean cross-entropy stands in a checkpointed function that is not compiled, so its recomputation could "
            "not be joined over dp. Take the loss outside the checkpoint, or use joined_loss=False."
        )
    with without_torch_function():  # a custom function's backward knows nothing of the other ranks
        return logits.loss_of(
            function, axes if is_joined and not in_custom_function() else Axes(), input, target, **options
        )


dynamo.never_compile_frame(JoinMeans.__torch_function__)
