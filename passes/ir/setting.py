"""What a pass is given beside the graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import GraphModule

from tpcompile.distributed import Axes
from tpcompile.passes.joint.anchors import Recompute

RecomputeMode = Literal["selective", "full"] | None


@dataclass(frozen=True)
class Setting:
    axes: Axes
    device: torch.device
    strict: bool = False
    check_batches: bool = False
    joined_loss: bool = True
    keep_logits: bool = False
    keep_weights: bool = False
    sequence_parallel: bool = False
    expert_parallel: bool = False
    recompute: RecomputeMode = None
    #: Whether the data ranks always run the same modules, and so need not compare their graphs.
    same_path: bool = False
    #: The two-byte dtype in which the model is to be gathered and multiplied, if any.
    param_dtype: torch.dtype | None = None
    #: Whether code of ours receives the results, so that every split one may stay split.
    results_stay_split: bool = True
    #: Whether plain weights have their gradients averaged over dp.
    average_plain_weights: bool = False
    #: Whether random ops stay out of the compiled regions. A reentrant checkpoint runs one graph without gradients and
    #: another with them, and Inductor's masks depend on the graph.
    eager_draws: bool = False
    #: Compiles a region, given fake inputs. `None` runs the graph as it is.
    compile_region: Callable[[GraphModule, list[Any], Recompute | None], Callable[..., Any]] | None = None

    def __post_init__(self) -> None:
        if self.recompute not in (None, "selective", "full"):
            raise ValueError(f"recompute must be None, 'selective' or 'full', but is {self.recompute!r}.")

    @property
    def deals_experts(self) -> bool:
        return self.expert_parallel and self.axes.storage.dp.size > 1

    @property
    def mean_axes(self) -> Axes:
        """The axes over which a mean loss is joined."""
        return self.axes.data if self.joined_loss else Axes()


def as_half(param_dtype: torch.dtype | None) -> torch.dtype | None:
    """Return `Setting.param_dtype` for the user's option, which may also name the weights' own dtype."""
    return param_dtype if param_dtype in (torch.bfloat16, torch.float16) else None
