"""From the sorted destinations of edges to the degree of every row."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.toolchain import routine

_WINDOW = 1 << 14
_SOURCE = Path(__file__).with_suffix(".c")


class DegreeCounter:
    """Calls `emit` with the int64 degrees of consecutive rows, which are valid during the call.

    It holds one small window of rows, however far apart the keys are.
    """

    def __init__(self, num_rows: int, emit: Callable[[Array], None]) -> None:
        self._num_rows, self._emit = num_rows, emit
        self._first = 0
        self._degrees = np.zeros(min(num_rows, _WINDOW), np.int64)

    def add(self, sorted_keys: Array) -> None:
        keys = np.ascontiguousarray(sorted_keys, np.int64)
        count_keys = routine(_SOURCE, "count_keys")
        while len(keys):
            if not self._first <= keys[0] < self._num_rows:
                raise ValueError(f"row {keys[0]} is out of order or outside {self._num_rows} rows")
            counted = count_keys(keys, len(keys), self._first, self._degrees, len(self._degrees))
            keys = keys[counted:]
            if len(keys):
                self._advance()

    def finish(self) -> None:
        while self._first < self._num_rows:
            self._advance()

    def _advance(self) -> None:
        self._emit(self._degrees)
        self._first += len(self._degrees)
        self._degrees = self._degrees[: self._num_rows - self._first]
        self._degrees[:] = 0
