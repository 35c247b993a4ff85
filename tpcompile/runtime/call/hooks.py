"""Users' hooks that log, or that only some peers have. They run between graphs, as plain Python.

Any other hook is traced with the model. One that logs would be traced anew for each entry that it adds, and one that
a single peer has would give that peer another graph. So all peers end their graphs at such a hook's module.
"""

import traceback
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpcompile.compat.autograd import version
from tpcompile.compat.dispatch import tree_leaves
from tpcompile.compat.modules import backward_hooks, forward_hooks
from tpcompile.distributed import Axes, collectives, context, fallbacks
from tpcompile.distributed.collectives import CollectiveError
from tpcompile.distributed.hosts import Hosts
from tpcompile.runtime.call.hook_code import function_of, is_users, logs
from tpcompile.runtime.in_step.batches import DifferentOpsError
from tpcompile.tensors import SplitTensor

_SIDES = ("forward pre-hook", "forward hook", "backward pre-hook", "backward hook")


class _Place(NamedTuple):
    path: str
    #: Its place in `_SIDES`.
    side: int

    def named(self, hook: Any) -> str:
        name = getattr(function_of(hook), "__qualname__", type(hook).__qualname__)
        return f"the {_SIDES[self.side]} {name} of {self.path}"


class _Outside:
    """Stands in for a hook, so that Dynamo does not trace it."""

    def __init__(self, hook: Any, name: str, is_alone: bool) -> None:
        self.hook, self.name, self.is_alone = hook, name, is_alone

    @torch.compiler.disable
    def __call__(self, module: nn.Module, *values: Any) -> Any:
        def writes() -> list[int]:
            tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_inference())
            return list(map(version, tensors)) if self.is_alone else []

        with context.changed("hook", self.name):
            before, result = writes(), self.hook(module, *values)
        if self.is_alone and (writes() != before or not any(result is each for each in (None, *values))):
            raise ValueError(f"Only some peers have {self.name}, and it changes the model's values. Add it on all.")
        return result


@torch.compiler.disable
def _end_graph(module: nn.Module, *values: Any) -> None:
    """Gather what the module's hooks are given, and later its gradient, so that one peer alone may read them."""
    for leaf in tree_leaves(values):
        _gather(leaf)
        if isinstance(leaf, SplitTensor) and leaf.requires_grad:
            leaf.register_hook(_gather)


@torch.compiler.disable
def _gather(value: Any) -> None:
    if isinstance(value, SplitTensor):
        value.part.dense(keep=True)


@torch.compiler.disable
def _go_on(module: nn.Module, *values: Any) -> None:
    """Tell a peer that waits in a hook's collective that this rank will not come."""
    if (call := context.current.call) and call.is_with_peers:
        with context.changed("stage", context.Stage("has passed that module's hooks")):
            for axis in call.axes.peers:
                collectives.announce("hooks", axis)


@torch.compiler.disable
def _nothing(*values: Any) -> None:
    pass


class Hooks:
    """Those of one model's submodules. The model's own hooks are outside its graphs anyway."""

    def __init__(self, model: nn.Module, peers: Axes) -> None:
        self.peers, self.modules = peers, {path: module for path, module in model.named_modules() if path}
        self.tables = [
            (_Place(path, side), table)
            for path, module in self.modules.items()
            for side, table in enumerate((*forward_hooks(module), *backward_hooks(module)))
        ]
        #: The keys of the users' hooks, and for each its place and whether it logs: now, and when peers last agreed.
        self.keys: list[int] = []
        self.own: list[tuple[_Place, bool]] = []
        self.agreed: list[tuple[_Place, bool]] = []
        #: The places where graphs end, those of them where peers have different hooks, and those that were warned of.
        self.ends = self.uneven = self.reported = frozenset[_Place]()

    def _users(self) -> Iterator[tuple[_Place, int, Any]]:
        for place, table in self.tables:
            for key, hook in list(table.items()) if table else ():
                hook = hook.hook if isinstance(hook, _Outside) else hook
                if is_users(hook):
                    yield place, key, hook

    def have_changed(self) -> bool:
        """Whether this rank has other hooks than peers know of. One that is added anew for each call is the same."""
        users = list(self._users())
        if (keys := [key for _, key, _ in users]) != self.keys:
            self.keys, self.own = keys, [(place, logs(hook)) for place, _, hook in users]
            self._move_out()
        return self.own != self.agreed

    def arrange(self) -> None:
        """Agree with the peers on where graphs end, and move the hooks there out of them. A collective."""
        every = list(Hosts(self.peers, "hooks").distinct(self.own).values())
        counts = [Counter(place for place, _ in rank) for rank in every]
        self.uneven = frozenset(at for rank in counts for at in rank if len({each[at] for each in counts}) > 1)
        self.ends, self.agreed = (
            self.uneven | {place for rank in every for place, is_logging in rank if is_logging},
            self.own,
        )
        self._move_out()
        fresh, self.reported = self.ends - self.reported, self.reported | self.ends
        if names := [place.named(hook) for place, _, hook in self._users() if place in fresh]:
            what = f"Graphs end at {context.listed(names, 3)}, which logs, or which only some peers have."
            fallbacks.report(fallbacks.Fallback(what, "Remove the hook when it is not needed."))

    def _move_out(self) -> None:
        tables = dict(self.tables)
        for place, key, hook in list(self._users()):
            is_outside = place in self.ends and place.side < 2
            tables[place][key] = _Outside(hook, place.named(hook), place in self.uneven) if is_outside else hook
        for table in filter(None, tables.values()):
            for key in [key for key, hook in table.items() if hook in (_end_graph, _go_on, _nothing)]:
                del table[key]
        for path, side in sorted(self.ends):
            module: Any = self.modules[path]
            register = module.register_forward_hook if side else module.register_forward_pre_hook
            register(_end_graph, prepend=True)
            register(_go_on)
            if side > 1:  # Dynamo ends other graphs at a backward hook
                (module.register_full_backward_hook if side == 3 else module.register_full_backward_pre_hook)(_nothing)

    def refuse_new(self) -> None:
        """For a change that peers have not made, and of which their hosts cannot be told."""
        added = Counter(place for place, _ in self.own) - Counter(place for place, _ in self.agreed)
        if names := [place.named(hook) for place, _, hook in self._users() if place in added]:
            raise ValueError(
                f"Only some peers have added {context.listed(names, 3)}. On GPUs, add such a hook before the model's "
                "first call, or add it on every rank and test the rank inside it, or pass check_batches=True."
            )
        self.agreed = self.own

    def blame(self, kind: Any, error: BaseException | None, frames: Any) -> None:
        """Have a call's error name the hook that raised it or, if ranks have parted, those that may be why."""
        if error is None:
            return
        users = list(self._users())
        running = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        traced = {(frame.filename, frame.name) for frame in getattr(error, "real_stack", None) or ()}
        inside = [
            place.named(hook)
            for place, _, hook in users
            if (code := getattr(function_of(hook), "__code__", None))
            and (code in running or (code.co_filename, code.co_name) in traced)
        ]
        if inside:
            text = f"It was raised in {context.listed(inside, 3)}."
        elif users and isinstance(error, DifferentOpsError | CollectiveError):
            text = f"The cause may be {context.listed([place.named(hook) for place, _, hook in users], 3)}."
        else:
            return
        if isinstance(error, DifferentOpsError | CollectiveError):
            error.args = (f"{error} {text}",)
        else:
            error.add_note(text)
