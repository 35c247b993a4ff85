"""What `recompute="selective"` keeps: the results of matrix products, attention and collectives."""

import contextlib
import re
from typing import Any, Self

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from tpcompile.compat.dispatch import OpOverload, schema

_COSTLY = re.compile(
    r"(add|b|badd|_grouped_|_scaled_|_scaled_add|_scaled_grouped_)?mm|baddbmm|(add|block|looped|quantized)_product|convolution"
    r"|topk|sort|attention_by_tiles|_scaled_dot_product_\w+|flex_attention"
)


def is_costly(op: Any) -> bool:
    """Whether the kernel is a matrix product, attention or a collective, or chooses, as a router's top-k."""
    name = getattr(op, "__name__", "").partition(".")[0]
    return getattr(op, "namespace", None) == "_c10d_functional" or bool(_COSTLY.fullmatch(name))


def _policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    if not isinstance(op, OpOverload) or not is_costly(op):
        return CheckpointPolicy.PREFER_RECOMPUTE
    # Attention with dropout runs again, or the random ops after it would find another RNG state.
    given = dict(zip((each.name for each in schema(op).arguments), args, strict=False)) | kwargs
    return CheckpointPolicy.PREFER_RECOMPUTE if given.get("dropout_p") else CheckpointPolicy.MUST_SAVE


class _FirstTime(contextlib.ExitStack):
    """Enters a context in its first `with` block alone."""

    def __init__(self, context: Any) -> None:
        super().__init__()
        self.waiting = [context]

    def __enter__(self) -> Self:
        if self.waiting:
            self.enter_context(self.waiting.pop())
        return self


def selective() -> tuple[Any, Any]:
    """The `context_fn` of such a checkpoint, for code that is not compiled.

    The first backward uses up the results that were kept. So a second one, after `retain_graph`, repeats every op.
    """
    keeping, reusing = create_selective_checkpoint_contexts(_policy)
    return keeping, _FirstTime(reusing)
