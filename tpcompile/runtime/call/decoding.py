"""What the steps of one `generate` share, so that each is a cheap call."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from tpcompile.compat import generation, tracing
from tpcompile.distributed import context


@dataclass
class Decoding:
    #: The module whose calls are the steps.
    module: nn.Module
    #: Whether no code of the user's runs between the steps. Nothing can then change one block behind Dynamo's back.
    is_undisturbed: bool
    #: Each program's `Recording`, if transformers would use CUDA graphs.
    recordings: dict[Any, Any] | None
    #: The guards on repeated blocks that have held in an earlier step, if they need not be checked again.
    passed: set[Any] | None = None
    steps: int = field(default=0, init=False)

    @contextlib.contextmanager
    def step(self, inputs: dict[str, Any]) -> Iterator[None]:
        """Go around one step, inside its open call."""
        call, is_first, self.steps = context.current.call, not self.steps, self.steps + 1
        assert call is not None
        call.recordings = self.recordings
        if is_first:
            generation.mark_what_grows(inputs)
        with tracing.skipping_guards(self.passed):
            yield
        # Behind a graph break, one guard may serve several modules.
        if is_first and self.is_undisturbed and len(call.graphs) == 1:
            self.passed = set()
