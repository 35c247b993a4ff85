"""What Dynamo reads and changes while it traces a block, beside the block's own state.

Guards judge objects as they were before the trace. They do not see what the trace itself has made or changed, nor
whether two objects that the code compares are one. Those are noted here.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from torch import nn
from torch._dynamo import side_effects, symbolic_convert, variables
from torch._dynamo.variables import base, builder, functions

from tpcompile.compat.blocks.sources import is_under
from tpcompile.compat.blocks.values import Tree, is_constant, outermost

_EXISTING = (base.ValueMutationExisting, base.AttributeMutationExisting)
_GENERATOR = functions.LocalGeneratorObjectVariable
#: Code can read these only by holding them. It reads globals, cells and classes without.
_HELD = (
    variables.UserDefinedObjectVariable, variables.BaseListVariable, variables.ConstDictVariable,
    variables.IteratorVariable, variables.ListIteratorVariable,
)  # fmt: skip


class Change(NamedTuple):
    value: Any
    #: When the value was made, as a count of the objects that the trace has made. 0 if that is not known.
    made_at: int
    #: The attributes that the trace had set on it before.
    before: dict[str, Any]


def lasting(changes: Iterable[Change], effects: Any) -> list[Any]:
    """Return the values that these changes have left changed. A context variable that was set and reset is not."""
    first = {id(each.value): each for each in reversed(list(changes))}
    return [each.value for each in first.values() if not _is_undone(each, effects)]


def _is_undone(change: Change, effects: Any) -> bool:
    if type(change.value) is not variables.UserDefinedObjectVariable:
        return False
    real = getattr(change.value.value, "__dict__", {}) if isinstance(change.value.mutation_type, _EXISTING) else {}
    before = real | {name: _meant(each) for name, each in change.before.items()}
    now = effects.store_attr_mutations.get(change.value, {})
    return bool(now) and all(name in before and before[name] is _meant(each) for name, each in now.items())


def _meant(value: Any) -> Any:
    return value.value if is_constant(value := value.unwrap()) else value


class Reads:
    """What the trace of one block has met. Ids are kept with their objects, so that none is used again."""

    def __init__(self, root: Any) -> None:
        self.root = root
        #: Dynamo's values, and those of them that came from outside the block.
        self.values: dict[int, Any] = {}
        self.from_outside: list[Any] = []
        #: The generators, and the records of mutation, that the block has made itself.
        self.made: dict[int, Any] = {}
        self.changes: list[Change] = []
        #: The sources of values such as `Tensor.sin`, on which Dynamo puts no guard.
        self.unguarded: list[Any] = []
        #: Whether a function that Dynamo does not trace was given a module.
        self.has_unseen_reads = False

    def is_made(self, value: Any) -> bool:
        mutation = value.mutation_type
        return id(value) in self.made or (id(mutation) in self.made and not isinstance(mutation, _EXISTING))

    def finish(self, given: Tree, effects: Any, handed: list[Any]) -> bool:
        """Work out `held` and `exposed`. Return whether the block has left all but its own objects as they were.

        `handed` are the tensors that callbacks have returned. A block that has not held their owner cannot have read
        one from there.
        """
        values = list(self.values.values())
        reached = _within(values)
        sources = {each.source for each in values}
        private = {id(each) for each in handed if getattr(each.source, "base", None) not in sources}
        others = [each for each in values if self._has_other_source(each) and id(each.unwrap()) not in private]
        outside = _within(self.from_outside + given.objects + others)
        #: The values, nodes, modules and weights that the block has reached by another way than through itself.
        self.exposed = {id(each): each for value in outside for each in (value, *_stood_for(value))}
        compared = {id(each) for each in given.containers} - self.exposed.keys()  # at each call, item by item
        self.held = {id(each.mutation_type): each for each in reached if id(each) not in compared}
        advances = any(isinstance(each, _GENERATOR) and not self.is_made(each) for each in reached)
        older = (each for each in self.changes if not self.is_made(each.value) or each.value.is_tensor())
        return not lasting(older, effects) and not advances and not self.has_unseen_reads

    def _has_other_source(self, value: Any) -> bool:
        return value.source is not None and not is_under(value.source, self.root)

    def would_notice(self, changed: Any) -> bool:
        """Whether a change to this value might make the block do something else."""
        return id(changed.mutation_type) in self.held or not isinstance(changed, _HELD)


def _within(values: list[Any]) -> list[Any]:
    """Return the values and all that they hold, but for those that Dynamo has not read."""
    found: list[Any] = []
    seen: dict[int, Any] = {}

    def note(value: Any) -> None:
        if value.is_realized():
            found.append(value)
            if isinstance(items := vars(value).get("items"), dict):
                base.VariableTracker.visit(note, [key.vt for key in items if hasattr(key, "vt")], seen)

    base.VariableTracker.visit(note, values, seen)
    return found


def _stood_for(value: Any) -> list[Any]:
    if isinstance(value, variables.TensorVariable):
        return [outermost(value.as_proxy()).node]
    module = vars(value).get("value")
    return [*module.modules(), *module.parameters(), *module.buffers()] if isinstance(module, nn.Module) else []


class Observer:
    """It watches one frame's trace, from the first call of a block to the end."""

    def __init__(self, output: Any) -> None:
        self.output = output
        self.changes: list[Change] = []
        self.now = 0
        #: For each object that was reached in a second way, that source and the first.
        self.aliases: list[tuple[Any, Any]] = []
        self._reads: Reads | None = None
        self._after(base.MutationType, "__init__", self._made)
        self._after(_GENERATOR, "__init__", self._made)
        self._after(side_effects.SideEffects, "check_allowed_side_effect", self._changed)
        self._after(side_effects.SideEffects, "load_attr", self._loaded)
        self._after(symbolic_convert.InstructionTranslatorBase, "push", self._pushed)
        self._after(builder.VariableBuilder, "__call__", self._built)
        self._after(functions, "invoke_and_store_as_constant", self._ran_outside)

    @contextlib.contextmanager
    def noting(self, reads: Reads | None) -> Iterator[None]:
        before, self._reads = self._reads, reads
        try:
            yield
        finally:
            self._reads = before

    def _after(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        original = getattr(owner, name)

        def noted(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            note(result, *args)
            return result

        patch = mock.patch.object(owner, name, noted)
        patch.start()
        self.output.add_cleanup_hook(patch.stop)

    def _made(self, result: None, made: Any, *others: Any) -> None:
        self.now += 1
        if isinstance(made, base.MutationType) and not isinstance(made, _EXISTING):
            vars(made)["made_at"] = self.now
        if self._reads:
            self._reads.made[id(made)] = made

    def _changed(self, result: Any, effects: Any, value: Any) -> None:
        before = dict(effects.store_attr_mutations.get(value, {}))  # Dynamo asks before it makes the change
        self.changes.append(Change(value, getattr(value.mutation_type, "made_at", 0), before))
        if self._reads:
            self._reads.changes.append(self.changes[-1])

    def _pushed(self, result: None, tx: Any, value: Any) -> None:
        if self._reads:
            self._reads.values[id(value)] = value

    def _loaded(self, value: Any, effects: Any, owner: Any, name: str, *others: Any) -> None:
        if reads := self._reads:
            reads.values[id(value)] = value
            before = next((each.before for each in reads.changes if each.value is owner), {name: value})
            reads.from_outside += [value] if before.get(name) is value and not reads.is_made(owner) else []

    def _built(self, value: Any, building: Any, real: Any) -> None:
        if value.source is not None and value.source is not building.source:
            self.aliases.append((building.source, value.source))
        if self._reads:
            is_builtin = inspect.ismethoddescriptor(real) or inspect.isgetsetdescriptor(real)
            self._reads.unguarded += [building.source] if is_builtin else []
            self._reads.values[id(value)] = value
            self._reads.from_outside += [] if is_under(building.source, self._reads.root) else [value]

    def _ran_outside(self, result: Any, tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> None:
        given = (each.realize() for each in (*args, *kwargs.values()))
        if self._reads and any(isinstance(each, variables.UnspecializedNNModuleVariable) for each in given):
            self._reads.has_unseen_reads = True
