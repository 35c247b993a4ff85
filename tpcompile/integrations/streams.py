"""Streams over data ranks. Each rank reads the whole stream and takes its share of a batch, so all end together."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset


class UnshardedStream(IterableDataset[Any]):
    """Hides a stream's files from accelerate, which would deal them out to the ranks, however many rows each holds."""

    def __init__(self, rows: Any) -> None:
        self.rows, self.set_epoch = rows, rows.set_epoch

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)


class CountedStream(IterableDataset[tuple[Any, int]]):
    """Gives whole global batches of `size` rows, for evaluation.

    The last is padded, so each row comes with the number of real ones in its batch.
    """

    def __init__(self, rows: IterableDataset[Any], size: int) -> None:
        self.rows, self.size = rows, size

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        rows = iter(self.rows)
        while batch := list(itertools.islice(rows, self.size)):
            yield from ((row, len(batch)) for row in itertools.islice(itertools.cycle(batch), self.size))


@dataclass
class CollateCounted:
    collate: Callable[[list[Any]], Any]

    def __call__(self, pairs: list[tuple[Any, int]]) -> tuple[Any, int]:
        return self.collate([row for row, _ in pairs]), pairs[0][1]


class CountedLoader:
    """Wraps accelerate's loader of a `CountedStream`. It tells the accelerator a padded batch's `real_rows`."""

    def __init__(self, loader: Any, accelerator: Any) -> None:
        self.loader, self.accelerator, self.dataset = loader, accelerator, loader.dataset

    def __iter__(self) -> Iterator[Any]:
        self.dataset.num_examples = 0  # the Trainer reports it
        try:
            for batch, real in self.loader:
                self.dataset.num_examples += real
                self.accelerator.real_rows = real if real < self.dataset.dataset.size else None
                yield batch
        finally:
            self.accelerator.real_rows = None
