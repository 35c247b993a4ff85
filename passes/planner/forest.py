"""Union-find over arrays of ids. networkx's takes one at a time, and a 70B model has millions of features."""

import numpy as np


def _ids(start: int, stop: int) -> np.ndarray:
    """A 405B model has twenty million features, and planning it is mostly moving these arrays."""
    return np.arange(start, stop, dtype=np.int32)


class Forest:
    """Each class is named by its lowest id."""

    def __init__(self, size: int = 0) -> None:
        self._parents, self._size = _ids(0, max(size, 1024)), size

    def __len__(self) -> int:
        return self._size

    def add(self, count: int) -> np.ndarray:
        start, self._size = self._size, self._size + count
        if self._size > len(self._parents):
            self._parents = np.concatenate([self._parents, _ids(len(self._parents), self._size * 3 // 2)])
        return _ids(start, self._size)

    def find(self, ids: np.ndarray) -> np.ndarray:
        roots = self._parents.take(ids)
        while not np.array_equal(above := self._parents.take(roots), roots):
            self._parents[ids] = roots = above
        return roots

    def union(self, first: np.ndarray, second: np.ndarray) -> None:
        first, second = (array.ravel() for array in np.broadcast_arrays(first, second))
        while len(first):
            first, second = self.find(first), self.find(second)
            apart = first != second
            first, second = first[apart], second[apart]
            np.minimum.at(self._parents, np.maximum(first, second), np.minimum(first, second))
