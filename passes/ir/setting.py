"""The options that the user chooses, and what a pass is given beside the graph."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch.fx import GraphModule

from tpcompile.distributed import Axes
from tpcompile.passes.joint.anchors import Recompute

P = ParamSpec("P")
Result = TypeVar("Result")
RecomputeMode = Literal["selective", "full"] | None
#: The default number of a pipeline's micro-batches, for each stage.
MICRO_BATCHES = 4
_FOR_THE_MODEL = {"is_for_the_model": True}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `parallelize`, which `explain`, the backends and the integrations take too.

    Args:
        param_dtype: gather and multiply weights in this dtype. They are stored and stepped in their own.
        reduce_dtype: average gradients over the data axes in this dtype.
        float8: gather the large linears of blocks in 8 bits, and multiply them so. It changes the numbers. A weight
            that is frozen now is stored in 8 bits alone.
        sequence_parallel: split norms, dropout and the residual stream by tokens over tp, which saves activations.
        expert_parallel: keep each expert on one dp rank and send it its tokens, so that no expert is gathered.
        micro_batches: into how many parts a pipeline cuts the rows of a batch. By default it is four for each stage.
        recompute: save less for backward, and compute it again there. `"full"` saves each block's inputs alone, and
            `"selective"` also the results of matrix products, attention and collectives.
        memory_budget: the GiB that a rank's tensors may take, or `"auto"` for what is free. Each call then recomputes
            as few blocks as it must, and keeps gathered weights in the room that is left.
        offload: keep weights, gradients and optimizer state in the host's pinned memory. The device still computes.
        compact_tokens: skip padding that no result reads, and compute a prefix that rows share once.
        keep_weights: keep gathered weights from forward to backward, which saves one gather over dp and costs memory.
        keep_logits: always return plain logits, at the cost of gathering them. A mean that is taken of them outside
            the model is the rank's own, as under DDP.
        strict: make it an error to gather a weight that is split over tp.
        check_batches: compare tp peers wholly on every call, as on the first two, and not by a sample.
        joined_loss: take a mean cross-entropy over all dp ranks' batches. `False` leaves it each rank's, as in DDP.
        same_path: promise that all dp ranks run the same modules, which spares two exchanges between hosts in a call.
    """

    param_dtype: torch.dtype | None = field(default=None, metadata=_FOR_THE_MODEL)
    reduce_dtype: torch.dtype = field(default=torch.float32, metadata=_FOR_THE_MODEL)
    float8: bool = field(default=False, metadata=_FOR_THE_MODEL)
    sequence_parallel: bool = False
    expert_parallel: bool = field(default=False, metadata=_FOR_THE_MODEL)
    micro_batches: int | None = field(default=None, metadata=_FOR_THE_MODEL)
    recompute: RecomputeMode = None
    memory_budget: float | Literal["auto"] | None = field(default=None, metadata=_FOR_THE_MODEL)
    offload: bool = field(default=False, metadata=_FOR_THE_MODEL)
    compact_tokens: bool = True
    keep_weights: bool = False
    keep_logits: bool = False
    strict: bool = False
    check_batches: bool = False
    joined_loss: bool = True
    same_path: bool = field(default=False, metadata=_FOR_THE_MODEL)

    def __post_init__(self) -> None:
        if self.recompute not in (None, "selective", "full"):
            raise ValueError(f"recompute must be None, 'selective' or 'full', but is {self.recompute!r}.")
        if self.micro_batches is not None and (type(self.micro_batches) is not int or self.micro_batches < 1):
            raise ValueError(f"micro_batches must be a positive integer, but is {self.micro_batches!r}.")
        budget = self.memory_budget
        is_size = isinstance(budget, int | float) and not isinstance(budget, bool) and 0 < budget < math.inf
        if not is_size and budget not in (None, "auto"):
            raise ValueError(f"memory_budget must be a positive number of GiB or 'auto', but is {budget!r}.")
        if not isinstance(self.float8, bool):
            raise ValueError(f"float8 must be True or False, but is {self.float8!r}. Its scaling is tensorwise.")
        if self.reduce_dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"reduce_dtype must be torch.float32 or torch.bfloat16, but is {self.reduce_dtype!r}.")

    @property
    def changed(self) -> dict[str, Any]:
        """The options that do not have their defaults."""
        values = ((each, getattr(self, each.name)) for each in fields(Options))
        return {each.name: value for each, value in values if value != each.default}


#: The options that a backend may set for one graph. The others shape the model, and only `parallelize` takes them.
FOR_A_GRAPH = [each.name for each in fields(Options) if not each.metadata]


@dataclass(frozen=True)
class Setting(Options):
    axes: Axes
    device: torch.device
    #: Whether code of ours receives the results, so that every split one may stay split.
    results_stay_split: bool = True
    #: Whether plain weights have their gradients averaged over dp.
    average_plain_weights: bool = False
    #: Whether random ops stay out of the compiled regions. A reentrant checkpoint runs one graph without gradients and
    #: another with them, and Inductor's masks depend on the graph.
    eager_draws: bool = False
    #: Whether the graph records no gradients and runs inside `gathered`. Then `axes` has no data axis.
    is_gathered: bool = False
    #: Whether it is a step of `generate` after the prompt.
    is_decoding: bool = False
    #: If the graph is to run on a batch's tokens: their count and those of its heads' rows, in units.
    token_sizes: tuple[int | torch.SymInt, ...] = ()
    #: Compiles a region, given fake inputs. `None` runs the graph as it is.
    compile_region: Callable[[GraphModule, list[Any], Recompute | None], Callable[..., Any]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.param_dtype not in (torch.bfloat16, torch.float16):  # it names the weights' own dtype
            object.__setattr__(self, "param_dtype", None)

    @property
    def deals_experts(self) -> bool:
        return self.expert_parallel and self.axes.storage.dp.size > 1

    @property
    def gathers(self) -> bool:
        """Whether weights are whole on the device only while their block runs."""
        return self.axes.storage.dp.size > 1 or self.offload

    @property
    def most_micro_batches(self) -> int:
        """Into how many parts a batch with enough rows is cut."""
        return 1 if self.axes.pp.size == 1 else self.micro_batches or MICRO_BATCHES * self.axes.pp.size

    @property
    def mean_axes(self) -> Axes:
        """The axes over which a mean loss is joined."""
        return self.axes.data if self.joined_loss else Axes()


def taking_options(function: Callable[P, Result]) -> Callable[P, Result]:
    """Show `Options` in the signature and the docstring of a function that takes them as `**options`."""
    *own, _ = inspect.signature(function).parameters.values()
    signature = inspect.signature(function).replace(parameters=[*own, *inspect.signature(Options).parameters.values()])
    described = inspect.cleandoc(Options.__doc__ or "").partition("Args:")[2]
    function.__doc__, vars(function)["__signature__"] = inspect.cleandoc(function.__doc__ or "") + described, signature
    return function
