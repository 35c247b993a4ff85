"""The two places at which Dynamo hands over to us: the call of a module, and of a method."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import nn
from torch._dynamo import variables
from torch._dynamo.variables.nn_module import record_nn_module_stack

from tpcompile.compat import breaks
from tpcompile.compat.blocks.observing import Observer
from tpcompile.compat.blocks.reusing import Differs, Reuse
from tpcompile.compat.blocks.tracing import Kind, packed, unpacked
from tpcompile.compat.blocks.values import Tree
from tpcompile.compat.tracing import trace_again

#: After so many traced blocks of a class in a row, its blocks are taken to be all different.
_MOST_MISSES = 4


@functools.cache
def install(is_block: Callable[[nn.Module], bool]) -> None:
    """From now on, share the traces of these modules whenever Dynamo traces for our backends."""
    call_module = variables.UnspecializedNNModuleVariable.call_function

    def call(module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if not (module.source and is_block(module.value) and breaks.is_for_us()):
            return call_module(module, tx, args, kwargs)
        if not hasattr(tx.output, "block_kinds"):
            tx.output.block_kinds = _Kinds(tx.output)
        return tx.output.block_kinds.call(
            tx, module, packed(args, kwargs), lambda: call_module(module, tx, args, kwargs)
        )

    variables.UnspecializedNNModuleVariable.call_function = call  # type: ignore[method-assign, assignment]


class _Kinds:
    """The kinds of block in one frame's trace."""

    def __init__(self, output: Any) -> None:
        self.observer, self.is_busy = Observer(output), False
        self.kinds: dict[type, list[Kind]] = defaultdict(list)
        # Dynamo's log outlasts a restart of the frame.
        self.refused: set[type] = vars(output.root_tx.speculation_log).setdefault("blocks_that_differ", set())
        self.misses: dict[type, int] = defaultdict(int)

    def call(self, tx: Any, block: Any, arguments: list[Any], trace: Callable[[], Any]) -> Any:
        cls = type(block.value)
        if self.is_busy or cls in self.refused:
            return trace()
        self.is_busy = True
        try:
            for kind in self.kinds[cls]:
                if (reuse := Reuse(tx, kind, block)).is_right(Tree(*arguments)):
                    self.misses[cls] = 0
                    with record_nn_module_stack(
                        str(id(block.value)), block.get_nn_module_stack_source(), tx, block.value
                    ):
                        return reuse.run()
            self.misses[cls] += 1
            return trace() if self.misses[cls] > _MOST_MISSES else self._recorded(tx, block, arguments, trace)
        except Differs:
            self.refused.add(cls)
            trace_again()
        finally:
            self.is_busy = False

    def _recorded(self, tx: Any, block: Any, arguments: list[Any], trace: Callable[[], Any]) -> Any:
        kind, call_method = Kind(tx, block, arguments, self.observer), variables.UserMethodVariable.call_function

        def call(method: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            return kind.calling(tx, method, packed(args, kwargs), lambda each: call_method(method, tx, *unpacked(each)))

        with self.observer.noting(kind.reads), mock.patch.object(variables.UserMethodVariable, "call_function", call):
            result = trace()
        if not tx.output.should_exit and kind.finish(tx, result):  # it may have ended the graph inside the block
            self.kinds[type(block.value)].insert(0, kind)
        return result
