"""Union-find over arrays of ids. networkx's takes one at a time, and a 70B model has millions of features."""

import numpy as np


class Forest:
    """Each class is named by its lowest id."""

    def __init__(self, size: int = 0) -> None:
        self._parents, self._size = np.arange(max(size, 1024)), size

    def __len__(self) -> int:
        return self._size

    def add(self, count: int) -> np.ndarray:
        start, self._size = self._size, self._size + count
        if self._size > len(self._parents):
            self._parents = np.concatenate([self._parents, np.arange(len(self._parents), 2 * self._size)])
        return np.arange(start, self._size)

    def find(self, ids: np.ndarray) -> np.ndarray:
        roots = self._parents[ids]
        while not np.array_equal(above := self._parents[roots], roots):
            self._parents[ids] = roots = above
        return roots

    def union(self, first: np.ndarray, second: np.ndarray) -> None:
        first, second = (array.ravel() for array in np.broadcast_arrays(first, second))
        while len(first):
            first, second = self.find(first), self.find(second)
            apart = first != second
            first, second = first[apart], second[apart]
            np.minimum.at(self._parents, np.maximum(first, second), np.minimum(first, second))
