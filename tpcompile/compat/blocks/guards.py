"""The guards that Dynamo has put on one block, made into a check that any block can be given."""

import dataclasses
import functools
from typing import Any

from torch import nn
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraphCommon
from torch._dynamo.utils import maybe_disable_inference_mode
from torch._guards import GuardsSet

from tpcompile.compat.blocks.sources import BLOCK, FIRST, is_under, reader, rebased, with_bases
from tpcompile.compat.tracing import guard_by


class BlockGuards:
    """It holds no block, because Dynamo's cache keeps it for as long as the compiled code.

    Args:
        root: the source of `first`, the block that was traced.
        shared: sources under `root` of objects that Dynamo knows by another source, which then has their guards.
    """

    def __init__(self, output: Any, first: nn.Module, root: Any, shared: list[Any]) -> None:
        def moved(source: Any) -> Any:
            return rebased(source, root, BLOCK)

        guards, shared = GuardsSet(), list(shared)
        for guard in (each for each in output.guards if is_under(each.originating_source, root)):
            source, create = guard.originating_source, guard.create_fn
            if guard.inner_create_fn() is GuardBuilder.DUPLICATE_INPUT:
                if not is_under(other := create.keywords["source_b"], root):
                    shared.append(source)
                    continue
                create = _same_as(moved(other))
            if guard.inner_create_fn() is not _own_value:
                guards.add(moved(source).make_guard(create), collect_debug_stack=False)
        for source in dict.fromkeys(shared):
            guards.add(moved(source).make_guard(_same_as(rebased(source, root, FIRST))), collect_debug_stack=False)
        sizes = output.input_source_to_sizes_strides
        state = dataclasses.replace(
            output.dump_guards_state(),
            local_scope={BLOCK.local_name: first, FIRST.local_name: first},
            guard_on_key_order={moved(each) for each in output.guard_on_key_order if is_under(each, root)},
            input_source_to_sizes_strides={moved(each): sizes[each] for each in sizes if is_under(each, root)},
            _guards=guards,
            _aotautograd_guards=[],
            skip_guards_check=True,
        )
        graph = OutputGraphCommon(state, shape_env=output.shape_env)
        self._manager = CheckFunctionManager((lambda block, first: None).__code__, graph).guard_manager
        # Before torch 2.13, the source of a guard on `hasattr` is the attribute, which may not be there.
        read = (list(with_bases(each.originating_source))[each.create_fn is GuardBuilder.HASATTR :] for each in guards)
        self._sources = [root]
        sources = {each.name: each for chain in read for each in chain}
        #: Returns the objects of a block that the trace has read.
        self.parts = reader(list(sources.values()))

    def accept(self, first: nn.Module, *blocks: nn.Module) -> bool:
        with maybe_disable_inference_mode():  # as it was while Dynamo traced, and these guards were made
            return all(self._manager.check({BLOCK.local_name: block, FIRST.local_name: first}) for block in blocks)

    def require_of(self, block: Any) -> None:
        """Make the frame's own guards repeat `accept` before each run, for the block at this source too."""
        if len(self._sources) == 1:
            guard_by(self.accept, self._sources)
        self._sources.append(block)


def require_value(source: Any) -> None:
    """Guard a constant in which the blocks of a kind may differ, such as a layer's index."""
    install_guard(source.make_guard(_own_value))


def _own_value(builder: Any, guard: Any) -> None:
    builder.CONSTANT_MATCH(guard)


def _same_as(other: Any) -> Any:
    return functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=other)
