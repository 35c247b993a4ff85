"""What Dynamo does while it traces one frame, beside adding nodes: what it reads, and what it changes."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch._dynamo import side_effects, variables
from torch._dynamo.variables import base, builder, functions

_EXISTING = (base.ValueMutationExisting, base.AttributeMutationExisting)
_VARIABLE = re.compile(r"\b[LG]\['\w+'\]")
#: When an object was made that is older than the trace, and one that is only older than the observer.
BEFORE_TRACE, BEFORE_OBSERVER = -2, -1


class Observer:
    """It watches from its making until the trace ends. Times are counts of the objects that the trace has made."""

    def __init__(self, output: Any) -> None:
        self.output, self.now = output, 0
        #: For each change to an object: when that was made, and whether it is an iterator.
        self.changes: list[tuple[int, bool]] = []
        #: The modules that were reached, and `None` for each call that ran outside the trace with a module to read.
        self.modules: list[nn.Module | None] = []
        #: By a tensor's id, the ways by which it was reached.
        self.sources: dict[int, list[Any]] = defaultdict(list)
        self._names: set[str] = set()
        self._guards_read = 0
        tracked = output.side_effects
        changed = (each for each in tracked.id_to_variable.values() if tracked.is_modified(each))
        self._had_changed = any(isinstance(each.mutation_type, _EXISTING) for each in changed)
        self._before(base.MutationType, "__init__", self._made)
        self._before(side_effects.SideEffects, "check_allowed_side_effect", self._changed)
        generator = functions.LocalGeneratorObjectVariable
        self._before(generator, "__init__", self._made)
        self._before(
            generator, "gen_send_ex2" if hasattr(generator, "gen_send_ex2") else "next_variable", self._advanced
        )
        self._before(builder.VariableBuilder, "__call__", self._reached)
        self._before(functions, "invoke_and_store_as_constant", self._ran_outside)

    def _before(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        original = getattr(owner, name)

        def noting(*args: Any, **kwargs: Any) -> Any:
            note(*args)
            return original(*args, **kwargs)

        patch = mock.patch.object(owner, name, noting)
        patch.start()
        self.output.add_cleanup_hook(patch.stop)

    def _made(self, mutation: Any, *others: Any) -> None:
        mutation.made_at, self.now = self.now, self.now + 1

    def _changed(self, tracked: Any, variable: Any) -> None:
        mutation = variable.mutation_type
        if isinstance(mutation, _EXISTING) and type(variable) is variables.UserDefinedObjectVariable:
            return  # `attributes` shows it, unless it is undone
        made = BEFORE_TRACE if isinstance(mutation, _EXISTING) else getattr(mutation, "made_at", BEFORE_OBSERVER)
        is_iterator = isinstance(variable, variables.IteratorVariable | variables.ListIteratorVariable)
        self.changes.append((made, is_iterator and made != BEFORE_TRACE))

    def _advanced(self, generator: Any, *others: Any) -> None:
        self.changes.append((vars(generator).get("made_at", BEFORE_OBSERVER), True))

    def _reached(self, building: Any, value: Any) -> None:
        if isinstance(value, Tensor):
            self.sources[id(value)].append(building.source)
        if isinstance(value, nn.Module):
            self.modules.append(value)

    def _ran_outside(self, tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> None:
        if any(
            isinstance(each.realize(), variables.UnspecializedNNModuleVariable) for each in (*args, *kwargs.values())
        ):
            self.modules.append(None)

    def attributes(self) -> dict[tuple[Any, str], Any]:
        """Return the attributes of objects from before the trace that now differ, as constants or Dynamo's values."""
        found = {}
        for variable, stored in self.output.side_effects.store_attr_mutations.items():
            real = getattr(getattr(variable, "value", None), "__dict__", {})
            for name, value in stored.items() if isinstance(variable.mutation_type, _EXISTING) else ():
                if type(value := value.unwrap()) is not variables.ConstantVariable:
                    found[variable, name] = value
                elif name not in real or real[name] is not value.value:
                    found[variable, name] = repr(value.value)
        return found

    @property
    def has_changed_old_objects(self) -> bool:
        """Whether an object from before the trace has changed. Through it, any code may reach a new one."""
        return self._had_changed or bool(self.attributes()) or any(made == BEFORE_TRACE for made, _ in self.changes)

    def guards_since(self, count: int) -> list[Any]:
        return list(itertools.islice(self.output.guards, count, None))

    def names_read(self) -> set[str]:
        """Return the words in all guards so far, among which is each attribute whose value has counted."""
        fresh = self.guards_since(self._guards_read)
        self._guards_read += len(fresh)
        self._names.update(re.findall(r"\w+", " ".join(_VARIABLE.sub("", guard.name) for guard in fresh)))
        return self._names
