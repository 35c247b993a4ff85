"""Undoing what a traced forward does to Python's objects, so that planning leaves no trace.

The snapshot starts from a model's modules, and follows the model's own code: its classes, their instances, and the
globals and closures that its functions name. It enters no library's objects, which other threads may be changing.
"""

import contextlib
import dis
import functools
import inspect
import io
import operator
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from tpcompile.distributed import rng

#: A larger container or array is data, which no forward rewrites. It is neither saved nor searched.
_MOST_ITEMS = 2**14
#: Packages that keep a layer's state in the layer. Their other objects, such as a trainer, are not the model's.
_FRAMEWORKS = ("torch", "transformers", "peft", "lightning", "pytorch_lightning", "tpcompile")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ABSENT = object()


def can_undo(model: nn.Module) -> bool:
    """Whether the model's code reaches no iterator, which a trace would use up."""
    return not _Snapshot(model).reaches_an_iterator


def python_generators(model: nn.Module) -> list[Any]:
    """Return the generators of `random` and NumPy that the model's code reaches."""
    return [each for each in _Snapshot(model).generators if not isinstance(each, torch.Generator)]


@contextlib.contextmanager
def undoing(model: nn.Module) -> Iterator[None]:
    """Put back, after the block, all that the model's code can have changed in it."""
    snapshot = _Snapshot(model)
    try:
        yield
    finally:
        for undo in snapshot.undos:
            undo()


def _package(name: str | None) -> str:
    return (name or "").partition(".")[0]


def _names_in(code: CodeType, *kinds: str) -> list[str]:
    """Return the names that the code uses in instructions of these kinds, such as `LOAD_GLOBAL` for "GLOBAL"."""
    own = [each.argval for each in dis.get_instructions(code) if each.opname.endswith(kinds)]
    return own + [name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each, *kinds)]


class _Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self.undos: list[Callable[[], Any]] = []
        self.generators: list[Any] = []
        self.reaches_an_iterator = False
        forwards = (type(module).forward for module in model.modules())
        self._packages = {_package(getattr(each, "__module__", None)) for each in forwards} - {"", *_FRAMEWORKS}
        # transformers' warnings that show once would otherwise be spent on the trace, which is silent.
        self._waiting: list[Any] = [
            *model.modules(),
            getattr(sys.modules.get("transformers.utils.logging"), "warning_once", None),
        ]
        seen = {}  # it holds the objects, so that their ids are not used again
        while self._waiting:
            if id(value := self._waiting.pop()) not in seen:
                seen[id(value)] = value
                self._save(value)

    def _is_own(self, module_name: str | None) -> bool:
        """Whether code of this module belongs to the model: it defines one of its layers, or is not installed."""
        file = getattr(sys.modules.get(module_name or ""), "__file__", None)
        is_local = module_name == "__main__" or (file is not None and not file.startswith(_INSTALLED))
        return _package(module_name) in self._packages or (is_local and _package(module_name) not in _FRAMEWORKS)

    def _save(self, value: Any) -> None:
        if isinstance(value, dict | list | set | deque | tuple):
            self._save_items(value)
        elif isinstance(value, type):
            if self._is_own(value.__module__):
                self._save_attributes(value, [name for name in vars(value) if not name.startswith("_abc")], True)
                self._waiting += value.__bases__
        elif isinstance(value, FunctionType):
            self._save_function(value)
        elif isinstance(value, CellType):
            with contextlib.suppress(ValueError):  # it is empty
                self._waiting.append(held := value.cell_contents)
                self.undos.append(functools.partial(setattr, value, "cell_contents", held))
        elif isinstance(value, MethodType | functools.partial | staticmethod | classmethod | property):
            parts = ("__func__", "__self__", "func", "args", "keywords", "fget")
            self._waiting += [getattr(value, name, None) for name in parts]
        elif isinstance(value, nn.Module | SimpleNamespace) or self._is_own(type(value).__module__):
            self._save_attributes(value, _slots(type(value)))
            self._waiting += [getattr(value, "__dict__", None), type(value)]
        elif hasattr(type(value), "cache_clear"):  # `functools.cache`, from which no single entry can be taken
            misses = value.cache_info().misses
            self.undos.append(lambda: value.cache_info().misses == misses or value.cache_clear())
            self._waiting.append(value.__wrapped__)
        else:
            self._save_position(value)

    def _save_items(self, container: Any) -> None:
        if len(container) > _MOST_ITEMS:
            return
        saved = _contents(container)
        self._waiting += saved

        def undo() -> None:
            if len(now := _contents(container)) != len(saved) or not all(map(operator.is_, now, saved)):
                container.clear()
                if isinstance(container, dict):
                    for key, item in zip(saved[: len(saved) // 2], saved[len(saved) // 2 :], strict=True):
                        container[key] = item
                else:
                    (container.update if isinstance(container, set) else container.extend)(saved)

        self.undos.append(undo)

    def _save_attributes(self, owner: Any, names: list[str], and_new_ones: bool = False) -> None:
        """Save some attributes of a class, a Python module or an object with slots."""

        def read(name: str) -> Any:
            if isinstance(owner, type | ModuleType):
                return vars(owner).get(name, _ABSENT)
            return getattr(owner, name, _ABSENT)

        saved, known = {name: read(name) for name in names}, set(vars(owner)) if and_new_ones else set()
        self._waiting += saved.values()

        def undo() -> None:
            added = dict.fromkeys(vars(owner).keys() - known, _ABSENT) if and_new_ones else {}
            for name, before in (saved | added).items():
                if read(name) is not before:
                    delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)

        self.undos.append(undo)

    def _save_function(self, function: FunctionType) -> None:
        """Follow what the function names, in its own module and in those of the model's that it has imported."""
        home = function.__globals__.get("__name__")
        self._waiting.append(getattr(function, "__wrapped__", None))
        if not self._is_own(home):
            return
        self._waiting += [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__, vars(function)]
        names = _names_in(function.__code__, "GLOBAL")
        if (module := sys.modules.get(home or "")) is not None:
            self._save_attributes(module, names)
        for module in map(function.__globals__.get, names):
            if isinstance(module, ModuleType) and self._is_own(module.__name__):
                self._save_attributes(module, _names_in(function.__code__, "ATTR", "METHOD"))

    def _save_position(self, value: Any) -> None:
        """Save the state of an array or a random generator. An iterator's cannot be."""
        if isinstance(value, np.ndarray) and value.size <= _MOST_ITEMS and value.flags.writeable:
            self.undos.append(functools.partial(np.copyto, value, value.copy()))
        elif type(value) in (torch.Generator, np.random.Generator, np.random.RandomState, random.Random):
            self.undos.append(functools.partial(rng.set_state, value, rng.state_of(value)))
            self.generators.append(value)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.reaches_an_iterator = True


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _slots(kind: type) -> list[str]:
    slotted = (cls for cls in kind.__mro__ if "__slots__" in vars(cls))
    return [name for cls in slotted for name, each in vars(cls).items() if inspect.ismemberdescriptor(each)]
