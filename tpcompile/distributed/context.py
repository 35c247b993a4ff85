"""The context in which a model runs."""

import contextlib
import copy
import inspect
import itertools
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from tpcompile.compat.autograd import in_backward
from tpcompile.distributed.axes import Axes

#: The starts of the paths of code that is not the user's.
LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__,
    "<eval_with_key>",
)  # fmt: skip


@dataclass
class Call:
    """One outermost call: of a parallelized module, or of a graph under the user's own `torch.compile`."""

    axes: Axes
    device: torch.device
    strict: bool
    #: Raises if the model has gained parameters that are not sharded.
    check_parameters: Callable[[], None]
    #: Told the `Steps` of each graph that is about to run.
    before_graph: Callable[[Any], None]
    #: `BatchCheck.same_tokens`.
    same_tokens: Callable[[Any, int], bool]
    #: The `Turns` of its data ranks, if they may run different modules.
    turns: Any = None
    #: The `Fallback`s to warn of at its end.
    fallbacks: list[Any] = field(default_factory=list)
    #: Parameters that uncompiled code has gathered.
    gathered: dict[str, None] = field(default_factory=dict)
    #: Those that it has picked an expert from since the last block began, by name, with their counts of writes.
    stacks: dict[str, tuple[torch.Tensor, int]] = field(default_factory=dict)
    #: The `History` of each graph that has run.
    graphs: list[Any] = field(default_factory=list)
    #: In a step of `generate` that may use CUDA graphs, each program's `Recording`.
    recordings: dict[Any, Any] | None = None
    compiled: bool = False
    #: Why it has rewritten a graph again, and the most places of the batch that one of its graphs has skipped.
    rewrites: list[str] = field(default_factory=list)
    skipped: int = 0
    #: Whether all peers make this call. One of them may call a module that is not split.
    is_with_peers: bool = False
    #: Whether a backward can start from its results. Only a call that takes turns knows.
    is_differentiable: bool = True


@dataclass(eq=False)
class Stage:
    """A call, a backward, a read of an output, or the code between them. The user may skip any on some ranks."""

    #: For errors.
    doing: str
    is_read: bool = False


_BETWEEN, _BACKWARD = Stage("works on weights, gradients or a loss"), Stage("runs backward")


@dataclass
class Context:
    """All that our code may need to know of the calls and `with` blocks around it."""

    call: Call | None = None
    stage: Stage = _BETWEEN
    #: How many calls the user has made.
    calls: int = 0
    #: Whether the default generators hold the RNG state that peers share.
    rng_is_shared: bool = False
    #: Whether a rewritten graph is running, and whether `call_watched` watches other code.
    in_graph: bool = False
    is_watched: bool = False
    #: The name of the user's hook that is running between two graphs.
    hook: str = ""
    #: Whether `split_logits` is in force.
    splits_logits: bool = False
    #: Whether `skip_padding` is.
    skips_padding: bool = False
    #: Whether `uncompiled` is.
    is_uncompiled: bool = False
    #: The plans of the models for which `no_sync` is in force.
    no_sync: tuple[Any, ...] = ()
    #: What the memory budget has chosen for the running graph: the functions of its blocks, in order, and a `Kept` for
    #: each block whose gathered weights stay.
    variants: Iterator[Callable[..., Any]] = field(default_factory=lambda: iter(()))
    kept: dict[Any, Any] = field(default_factory=dict)
    #: The blocks whose weights the backward in progress has gathered again, or begun to.
    regathered: list[Any] = field(default_factory=list)
    #: The `Turns` of the last call that a backward may follow.
    trained: Any = None
    #: The `Turns` of a block of code in which data ranks may call different models.
    among_models: Any = None
    #: The weights whose addresses kernels have taken in this step, each with its count of writes and dense copy.
    lent: dict[int, tuple[Any, int, torch.Tensor]] = field(default_factory=dict)
    #: Called before a lazy model reads all its weights. The launcher refuses there what it cannot take over.
    before_reading_whole: Callable[[], None] | None = None
    #: Called with a model and a folder before a library exports it. The launcher has the other ranks join in.
    invite_to_export: Callable[[Any, str], None] | None = None
    #: The last `save` with `wait=False`.
    saving: Future[None] | None = None


#: One for the process and not for the thread, because a GPU's backward and recomputation run in a thread of autograd's.
current = Context()


@contextlib.contextmanager
def changed(name: str, value: Any) -> Iterator[None]:
    """Give one field of `current` another value inside a block."""
    before = getattr(current, name)
    setattr(current, name, value)
    try:
        yield
    finally:
        setattr(current, name, before)


def computing() -> bool:
    """Whether a forward or backward is running. Its operands may differ between dp ranks; an optimizer's do not."""
    return current.call is not None or in_backward()


def stage() -> Stage:
    return _BACKWARD if in_backward() else current.stage


def reading() -> contextlib.AbstractContextManager[None]:
    """Mark the collectives that make an output whole, if it is the user's code between calls that reads it."""
    doing = "reads logits or a KV cache (all ranks must, or pass keep_logits=True for logits)"
    return changed("stage", Stage(doing, is_read=True) if current.stage is _BETWEEN else current.stage)


def listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def listed_ranks(ranks: list[int]) -> str:
    """Write `[0, 2, 3, 4]` as "0, 2-4"."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda at: at[1] - at[0])]
    return listed([f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs], 16)


def users_line() -> str:
    """Return the function and the line of the innermost code that is neither ours, torch's nor the `copy` module's."""
    frames = traceback.walk_stack(inspect.currentframe())
    own = (
        (frame, line) for frame, line in frames if not frame.f_code.co_filename.startswith((*LIBRARIES, copy.__file__))
    )
    return next((f"{frame.f_code.co_name}:{line}" for frame, line in own), "")


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the innermost line that is neither ours nor torch's."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    level = next((at for at, file in enumerate(files, start=1) if not file.startswith(LIBRARIES)), 1)
    warnings.warn(message, category, stacklevel=level)
