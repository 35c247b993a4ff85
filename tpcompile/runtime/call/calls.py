"""What surrounds each outermost call: of a parallelized module, or of a graph under the user's own `torch.compile`."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tpcompile.compat import dynamo, subclasses
from tpcompile.compat.autograd import in_backward
from tpcompile.compat.dispatch import tree_leaves
from tpcompile.distributed import context, fallbacks
from tpcompile.distributed.fallbacks import REMOVE_THE_BREAK, Fallback
from tpcompile.distributed.turns import Turns
from tpcompile.passes.ir import Setting
from tpcompile.passes.pipeline import History
from tpcompile.runtime.call import progress
from tpcompile.runtime.in_step.batches import BatchCheck
from tpcompile.runtime.losses import logits
from tpcompile.tensors import ShardedTensor, Wrapper
from tpcompile.tensors.sharded import require_lent_unchanged


class Runtime:
    """Opens the calls of one model or one graph, and keeps what lasts from one to the next."""

    def __init__(self, setting: Setting) -> None:
        subclasses.register(Wrapper, ShardedTensor)
        self.setting, self.batches = setting, BatchCheck(setting.axes.peers, setting.device, setting.check_batches)
        #: The fallbacks that it has warned of.
        self.reported: dict[Fallback, None] = {}
        self.last_graphs: list[History] = []
        #: With gradients and without, which are counted apart, since generating alone needs several graphs.
        self.compiling_calls: Counter[bool] = Counter()

    def check_parameters(self) -> None:
        """Raise if a graph that is about to be compiled must not be."""

    def is_training(self) -> bool:
        return torch.is_grad_enabled()

    def may_take_other_paths(self) -> bool:
        """Whether the data ranks may run different modules. If not, they take turns in backward alone."""
        return False

    def turns(self) -> Turns | None:
        """Return what lets the data ranks of a new call start their collectives in different orders, if they can."""
        return None

    @contextlib.contextmanager
    def calling(self, prepare: Callable[[], None], name: str = "a graph") -> Iterator[bool]:
        """Open a call, unless one is open, and warn of its fallbacks at the end.

        It gives whether the call is the user's own, and so neither nested nor a recomputation. Then `prepare` has run.
        """
        if context.current.call is not None:
            yield False
            return
        axes, by_user, limit = self.setting.axes, not in_backward(), dynamo.recompile_limit()
        call = context.Call(
            axes,
            self.setting.device,
            self.setting.strict,
            self.check_parameters,
            self.batches.before_graph,
            self.batches.same_tokens,
        )

        def ending() -> str:
            return f"ends a call of {name}" + " with no gradient" * (not call.is_differentiable)

        with dynamo.settings(limit_is_error=bool(axes.data)), context.changed("stage", context.Stage(f"calls {name}")):
            self.batches.is_whole = None
            if by_user:
                context.current.calls += 1
                context.current.lent.clear()
                prepare()
                call.is_with_peers = self.batches.is_whole is not None
                call.turns = context.current.among_models or (self.turns() if self.may_take_other_paths() else None)
                if self.is_training():
                    context.current.trained = context.current.among_models or self.turns()
                if context.current.trained:
                    context.current.trained.ends_backward = False  # a backward may have failed
            breaks = len(dynamo.graph_breaks)
            with (
                context.changed("call", call),
                dynamo.around_tracing(lambda: progress.doing("tracing the model")),
                call.turns.forward(ending) if call.turns else contextlib.nullcontext(),
            ):
                yield by_user
        self.batches.end()
        require_lent_unchanged()
        if axes:
            call.fallbacks[:0] = map(fallbacks.graph_break, dynamo.breaks_since(breaks))
        if by_user:
            self.last_graphs = call.graphs
            self.compiling_calls[torch.is_grad_enabled()] += call.compiled
        if self.compiling_calls[torch.is_grad_enabled()] > limit:
            call.fallbacks.append(fallbacks.recompile_limit(dynamo.recompile_limit_note(limit)))
        if names := context.listed(list(call.gathered), 3):
            what = f"Gathered {names}, because code that is not compiled reads them."
            call.fallbacks.append(Fallback(what, REMOVE_THE_BREAK))
        fresh = dict.fromkeys(each for each in call.fallbacks if each not in self.reported)
        self.reported |= fresh
        fallbacks.warn(fresh)

    @property
    def logits_stay_split(self) -> bool:
        return context.current.splits_logits or (torch.is_grad_enabled() and not self.setting.keep_logits)

    def watch(self, results: Any, vocabularies: set[int]) -> None:
        """Have the results that the user gets compare their gradients among peers, and notice a loss."""
        self.batches.watch(results)
        if self.logits_stay_split:
            logits.watch(results, self.setting.mean_axes, vocabularies)


def call_any_models(runtime: Runtime, loss_of: Callable[[], Any]) -> Any:
    """Return `loss_of()`, in which each data rank may call other models than the others, and read other weights.

    They must be on the mesh of `runtime`'s model, and all ranks must call that one alike.
    """
    if (turns := runtime.turns() if runtime.may_take_other_paths() else None) is None:
        return loss_of()
    with context.changed("among_models", turns), turns.forward(lambda: "ends a loss"):
        results = loss_of()
        turns.tie([leaf for leaf in tree_leaves(results) if torch.is_tensor(leaf) and leaf.requires_grad])
    return results
