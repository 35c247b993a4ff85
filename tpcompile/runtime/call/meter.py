"""Counting what a model's calls are given and what they compile. It reads shapes alone, so the host never waits."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tpcompile.compat import dynamo
from tpcompile.compat.dispatch import tree_leaves
from tpcompile.distributed import context
from tpcompile.runtime.call import progress


@dataclass
class Reading:
    """What one reader has yet to be told."""

    #: When it began, and how long the process had compiled by then.
    since: float = field(default_factory=time.monotonic)
    compiled: float = field(default_factory=lambda: progress.spent)
    tokens: int = 0
    skipped: int = 0
    #: With gradients and without: the computed tokens, and the sum of their rows' lengths.
    computed: Counter[bool] = field(default_factory=Counter)
    attended: Counter[bool] = field(default_factory=Counter)
    peak_bytes: int = 0
    recompiles: list[str] = field(default_factory=list)


class Meter:
    def __init__(self) -> None:
        #: The user's, and a trainer's, so that neither takes the other's steps. They begin at the first call.
        self.readings: dict[str, Reading] = {}

    def take(self, reader: str) -> Reading:
        reading = self.readings.get(reader) or Reading()
        if self.readings:
            self.readings[reader] = Reading()
        return reading

    @contextlib.contextmanager
    def counting(self, args: Any, kwargs: Any) -> Iterator[None]:
        """Count the open call."""
        call, trains, is_first = context.current.call, torch.is_grad_enabled(), not self.readings
        assert call is not None
        self.readings = self.readings or {"user": Reading(), "trainer": Reading()}
        with dynamo.noting_recompiles(call.rewrites.append):
            yield
        rows, length = _batch_of(args, kwargs)
        computed = max(0, rows * length - call.skipped)
        for reading in self.readings.values():
            reading.tokens += rows * length
            reading.skipped += call.skipped
            reading.computed[trains] += computed
            reading.attended[trains] += computed * length
            reading.recompiles += [] if is_first else call.rewrites


def _batch_of(args: Any, kwargs: Any) -> tuple[int, int]:
    """Return the rows and the length of the first tensor among the inputs. An image counts as one token."""
    given = tree_leaves((kwargs.get("input_ids"), kwargs.get("inputs_embeds"), args, kwargs))
    first = next((each for each in given if isinstance(each, torch.Tensor) and each.ndim and not each.is_nested), None)
    if first is None:
        return 0, 0
    return first.shape[0], first.shape[1] if first.ndim == 2 + first.is_floating_point() else 1
